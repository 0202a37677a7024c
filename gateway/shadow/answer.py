"""What a target said, whatever the API: reasoning, text and tool calls, or its own token ids."""

from dataclasses import dataclass

from spectre.gateway.shadow.limits import MAX_CHARACTERS, MAX_TOKENS

MAX_CALLS = 64


@dataclass(repr=False)
class ToolCall:
    name: str = ""
    arguments: str = ""  # JSON, unless the answer was cut


class Answer:
    """An answer's first choice. It keeps the first MAX_CHARACTERS, and counts the rest."""

    def __init__(self) -> None:
        self.text = self.reasoning = ""
        self.calls: dict[object, ToolCall] = {}  # by the API's index
        self.ids: list[int] = []  # the target's own, where it gives them
        self.characters = 0
        self.tokens: int | None = None  # by the engine's count, which includes a stop token
        self.acceptance_length: float | None = None  # where a speculating engine says
        self.finished = False

    @property
    def full(self) -> bool:
        """Whether it has all that would be replayed."""
        return self.characters >= MAX_CHARACTERS or len(self.ids) >= MAX_TOKENS

    def timed_share(self, streamed: bool) -> float:
        """The part that was timed, over the part that was kept: a stream's calls are not timed."""
        prose = len(self.text) + len(self.reasoning)
        kept = prose + sum(len(call.name) + len(call.arguments) for call in self.calls.values())
        return (prose if streamed else self.characters) / kept if kept else 1.0

    def add_text(self, text: str | None) -> None:
        self.text += self._fitting(text)

    def add_reasoning(self, text: str | None) -> None:
        self.reasoning += self._fitting(text)

    def add_call(self, index: object, name: str | None, arguments: str | None) -> None:
        """A stream gives a call in pieces, each with the same index."""
        if index not in self.calls and not self.full and len(self.calls) < MAX_CALLS:
            self.calls[index] = ToolCall()
        call = self.calls.get(index, ToolCall())
        call.name = call.name or self._fitting(name)
        call.arguments += self._fitting(arguments)

    def _fitting(self, text: str | None) -> str:
        room = max(0, MAX_CHARACTERS - self.characters)
        self.characters += len(text or "")
        return (text or "")[:room]

"""Which of a link's sequences the gateway follows, within its limits, and their prompts."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import asdict

from spectre.engine_patches.protocol import Opened
from spectre.gateway.runtime.link import Announced
from spectre.gateway.runtime.prompt_store import Prompt, PromptStore
from spectre.gateway.speculation.messages import MAX_SEQUENCES
from spectre.gateway.speculation.reasons import Reason
from spectre.gateway.speculation.sequence import SequenceState


class Sequences:
    def __init__(self, store: PromptStore) -> None:
        self.prompts: dict[int, tuple[Sequence[int], str | None]] = {}  # with their cache salts
        self._store = store
        self._held: dict[int, Prompt] = {}
        self._refused: dict[int, Reason] = {}

    async def admit(self, announced: Announced) -> Opened | None:
        """None if it has to go without drafts."""
        sequence = announced.sequence
        full = len(self._held) >= MAX_SEQUENCES
        prompt: Prompt | Reason = (
            "sequence_limit" if full else await self._store.acquire(announced.prompt)
        )
        if not isinstance(prompt, Prompt):
            self.refuse(sequence, prompt)
            return None
        self._held[sequence] = prompt
        self.prompts[sequence] = prompt.tokens, announced.cache_salt
        fields = asdict(announced)
        fields["prompt"] = prompt.tokens
        return Opened(**fields)

    def refuse(self, sequence: int, reason: Reason) -> None:
        if len(self._refused) < MAX_SEQUENCES:
            self._refused[sequence] = reason

    def close(self, sequence: int) -> None:
        self._refused.pop(sequence, None)
        if prompt := self._held.pop(sequence, None):
            del self.prompts[sequence]
            self._store.release(prompt)

    def over_limit(self, sequences: dict[int, SequenceState]) -> int | None:
        """Counts the answers as they are now. Returns the newest sequence if they do not fit."""
        self._store.set_answers(self, sum(len(each.output) for each in sequences.values()))
        return next(reversed(sequences), None) if self._store.room < 0 else None

    def without_drafts(self) -> Counter[Reason]:
        return Counter(self._refused.values())

    def end(self) -> None:
        for sequence in list(self._held):
            self.close(sequence)
        self._store.set_answers(self, 0)

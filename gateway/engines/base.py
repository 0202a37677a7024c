"""The interfaces of a drafter, and of the engine behind it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from spectre.gateway.speculation.drafts import DraftRequest, DraftResult, Usage

DRAFT_PRIORITY = 1 << 30  # on SGLang the larger wins
STILL_PREFILLING = DraftResult((), prefilling=True)

Messages = Sequence[Mapping[str, Any]]
DraftSteps = Callable[[], int]  # reads the `draft_steps` setting, which a reload may change
Kind = Literal["sglang", "vllm", "llama.cpp", "ollama", "openai"]


class DrafterError(Exception):
    """The text names the cause, and holds nothing of any prompt."""


class DraftRejected(DrafterError):
    """The tail is well, but refuses this request."""


@dataclass(frozen=True)
class EngineFacts:
    """What a probe has found out about a server."""

    fingerprint: str | None  # None: it takes only text
    vocab_size: int  # ids that it can both decode and embed; 0 where it takes only text
    window: int  # prompt and answer together, in its own tokens
    settings: dict[str, Any] = field(repr=False)
    kind: Kind = "sglang"
    model: str = ""  # the hub name, folder or file that it says it serves
    slots: int | None = None  # requests that it runs at once
    cache_tokens: int | None = None  # its KV pool
    prefix_cache: bool = True  # False where it has none, or where that is unknown
    plugin: bool = False  # it has our drafter plugin
    max_rows: int = 0  # sequences and branches that the plugin drafts in one pass; 0: no branches
    # Sentences that say how a draft could harm its own users, and what to change.
    hazards: tuple[str, ...] = ()
    ranks: int = 1  # data-parallel ranks that a call can name, each with its own cache
    cache_step: int = 1  # a cached prefix ends only at a multiple of so many tokens
    recurrent: bool = False  # it has recurrent state, so `cache_step` is between checkpoints
    unembedded_ids: bool = False  # its tokenizer has ids past its embedding


@dataclass(frozen=True, slots=True)
class Load:
    """Requests in an engine now, whoever sent them."""

    running: int
    waiting: int = 0
    drafts: int | None = None  # how many of all those are draft calls, where it can tell


class Drafter(Protocol):
    """Makes drafts, which may be empty. A wrapper passes on `prefilling` and `usage`.

    They are greedy, unless the tail can use a request's `sampling`.
    """

    def open(self, sequence: int, prompt: Sequence[int], cache_salt: str | None) -> None:
        """Opens a sequence, or replaces its prompt. A call may be running meanwhile."""

    async def draft(self, requests: Sequence[DraftRequest]) -> list[DraftResult]:
        """Returns a result for each request, in order. Cancelling the task cancels the work."""

    def close(self, sequence: int) -> None:
        """Frees a sequence. It need not be open, and may be in a running call."""


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    # The same text in the tail's tokens, each with its probability, where the engine gives them.
    pieces: tuple[tuple[str, float], ...] = ()
    usage: Usage = field(default=Usage(), compare=False)


class Engine(Protocol):
    """One probed server. Every method raises DrafterError, and nothing else, when it fails.

    The defaults are those of a server that takes only text, and has no other route.
    """

    facts: EngineFacts

    def drafter(self, draft_steps: DraftSteps | None = None) -> Drafter:
        """Makes a drafter in its own token ids, for one target. It needs a fingerprint.

        Only an engine with the drafter plugin uses `draft_steps`.
        """
        raise DrafterError("it takes only text")

    async def complete(self, text: str, count: int, cache_salt: str | None) -> Completion:
        """A greedy continuation of at most `count` tokens, marked as a draft call."""

    async def unchanged(self) -> bool:
        """Checks cheaply whether `facts` still hold."""

    async def load(self) -> Load | None:
        """Returns its running and waiting requests, or None where it does not report them."""
        return None

    async def tokenize(self, text: str) -> list[int]:
        """Adds no special tokens, and reads those that are written out."""
        raise DrafterError("it has no route that tokenizes: give this model a `tokenizer`")

    async def detokenize(self, runs: Sequence[Sequence[int]]) -> list[str]:
        """The text of each run, with special tokens written out."""
        raise DrafterError("it has no route that detokenizes: give this model a `tokenizer`")

    async def render(self, messages: Messages, thinking: bool | None = None) -> str | None:
        """Its chat template's prompt for the next answer. None if it has none or will not say.

        `thinking` turns the template's reasoning on or off; None leaves its default.
        """
        return None

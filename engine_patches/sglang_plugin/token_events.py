"""In the HTTP process: gives a tagged request's stream handler every output, one at a time.

SGLang merges the outputs that a handler has not taken yet, and those of one accepted run arrive
together. Its tool-call parsers and Ollama routes lose text when an event holds several tokens.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from ..target.endpoint import current_tag

BACKLOG = "spectre_backlog"  # on SGLang's state of a request
# In cumulative streams, these are lists that go on growing.
_BY_TOKEN = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")

Output = dict[str, Any]
Stream = AsyncGenerator[Output, None]


class _Held(NamedTuple):
    """Lengths, not copies, so that a slow client's backlog grows only linearly."""

    output: Output
    characters: int
    tokens: int


def hold_back(append_text: Callable[..., None], state: Any, text: str) -> None:
    """Wraps the arrival of an output, and sets aside the one before it if that is still there."""
    if state.out_list and (backlog := getattr(state, BACKLOG, None)) is not None:
        backlog.append(_hold(state.out_list.pop(), state))
    append_text(state, text)


def one_at_a_time(
    stream: Callable[..., Stream], manager: Any, obj: Any, state: Any, request: Any = None
) -> Stream:
    """Wraps a request's stream of outputs."""
    outputs = stream(manager, obj, state, request)
    if not (current_tag.get() and getattr(obj, "stream", False)):
        return outputs
    backlog: list[_Held] = []
    setattr(state, BACKLOG, backlog)
    return _with_backlog(outputs, backlog, state, manager.incremental_streaming_output)


async def _with_backlog(
    outputs: Stream, backlog: list[_Held], state: Any, incremental: bool
) -> Stream:
    async with aclosing(outputs):
        async for newest in outputs:
            due = [*backlog, _hold(newest, state)]
            backlog.clear()
            for held in due:
                current = held.output is newest and held.tokens == len(state.output_ids)
                yield held.output if incremental or current else _as_it_was(held, state)


def _hold(output: Output, state: Any) -> _Held:
    return _Held(output, len(state.get_text()), len(state.output_ids))


def _as_it_was(held: _Held, state: Any) -> Output:
    output = held.output
    output["text"] = state.get_text()[: held.characters]
    output["output_ids"] = state.output_ids[: held.tokens]
    meta_info = output["meta_info"]
    for name in _BY_TOKEN:
        if name in meta_info:
            meta_info[name] = meta_info[name][: meta_info["output_token_logprobs_length"]]
    return output

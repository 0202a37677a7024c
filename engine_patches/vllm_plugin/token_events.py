"""In the API server: gives a tagged stream's parsers one token at a time.

A step's accepted tokens arrive as one output, and vLLM merges the outputs that a handler has not
taken yet. Its tool-call and reasoning parsers cut the text differently when a delta holds several.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import RequestOutputCollector

from ..target.endpoint import current_tag


class Unmerged(RequestOutputCollector):  # type: ignore[misc]
    """Holds at most an output for each token of the answer."""

    def __init__(self, output_kind: Any, request_id: str) -> None:
        super().__init__(output_kind, request_id)
        self._later: deque[Any] = deque()

    def put(self, output: Any) -> None:
        if self.output is None or isinstance(output, Exception):
            super().put(output)
        else:
            self._later.append(output)

    async def get(self) -> Any:
        return self._advance(await super().get())

    def get_nowait(self) -> Any:
        return self._advance(super().get_nowait())

    def _advance(self, taken: Any) -> Any:
        if self._later:
            super().put(self._later.popleft())
        return taken


def new_collector(usual: Callable[..., Any], output_kind: Any, request_id: str) -> Any:
    unmerged = current_tag.get() and output_kind == RequestOutputKind.DELTA
    return (Unmerged if unmerged else usual)(output_kind, request_id)


def split_runs(
    process: Callable[..., Any], processor: Any, outputs: list[Any], *args: Any, **kwargs: Any
) -> Any:
    """Wraps the detokenizing of a step's outputs."""
    pieces: list[Any] = []
    for core_output in outputs:
        state = processor.request_states.get(core_output.request_id)
        splits = state and isinstance(state.queue, Unmerged) and len(core_output.new_token_ids) > 1
        # Those two have a row for each token too, in forms that no parser reads.
        if splits and core_output.new_sampling_mask is None and core_output.routed_experts is None:
            pieces += _by_token(core_output)
        else:
            pieces.append(core_output)
    return process(processor, pieces, *args, **kwargs)


def _by_token(core_output: Any) -> Iterator[Any]:
    """The last piece keeps all else. A run is never a request's first output."""
    *earlier, last = core_output.new_token_ids
    logprobs = core_output.new_logprobs
    for at, token in enumerate(earlier):
        own = logprobs and logprobs.slice_request(at, 1)
        yield EngineCoreOutput(core_output.request_id, [token], new_logprobs=own)
    own = logprobs and logprobs.slice_request(len(earlier), 1)
    yield replace(core_output, new_token_ids=[last], new_logprobs=own)

"""In the scheduler: sends an accepted run to the detokenizer as plain decoding would have sent it.

Where SGLang cuts its output decides what a client gets: its detokenizer, its hold-back of stop
strings and its stream handlers all expect one token a step. So its own streamer is shown the
request after each token of a run. `token_events` keeps those cuts in the HTTP process.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from .requests import constants_of


class RunSplitter:
    def __init__(self) -> None:
        # For each n: the requests whose run in this step has more than n tokens.
        self._longer_than: dict[int, list[Any]] = defaultdict(list)

    def note(self, runs: list[list[int]], batch: Any) -> None:
        """Comes after the runs are cut, and before they are added to their requests."""
        for req, run in zip(batch.reqs, runs, strict=True):
            # An untagged request's runs are the engine's own, and go out as they would without us.
            if len(run) > 1 and constants_of(req).tag and not (req.finished() or req.is_retracted):
                for later in range(1, len(run)):
                    self._longer_than[later].append(req)

    def stream(self, stream: Callable[..., None], streamer: Any, *args: Any, **kwargs: Any) -> None:
        """Wraps the step's output, which then holds only the last token of each run."""
        for later in range(len(self._longer_than), 0, -1):
            reqs = self._longer_than.pop(later)
            saved = [_rewind(req, later) for req in reqs]
            stream(streamer, reqs, any(req.return_logprob for req in reqs))
            for req, progress in zip(reqs, saved, strict=True):
                _restore(req, progress)
        stream(streamer, *args, **kwargs)


class _Progress(NamedTuple):
    later_tokens: "array[int]"
    reasoning_tokens: int
    finished_reason: Any
    finished_len: int | None


def _rewind(req: Any, count: int) -> _Progress:
    """Makes the request what it was `count` tokens ago. Only a run's last token can finish it."""
    progress = _Progress(
        req.output_ids[-count:], req.reasoning_tokens, req.finished_reason, req.finished_len
    )
    del req.output_ids[-count:]
    req.reasoning_tokens = min(req.reasoning_tokens, len(req.output_ids))  # reasoning comes first
    req.finished_reason = None
    req.finished_len = None
    return progress


def _restore(req: Any, progress: _Progress) -> None:
    req.output_ids.extend(progress.later_tokens)
    req.reasoning_tokens = progress.reasoning_tokens
    req.finished_reason = progress.finished_reason
    req.finished_len = progress.finished_len

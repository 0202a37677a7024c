"""Ends an answer inside an accepted run exactly where plain decoding would have ended it.

SGLang checks a whole run at once, stop strings first, so a stop string wins over an earlier
end-of-sequence token, and tokens past the end reach the reasoning count and the hidden states.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.speculative.spec_utils import mamba_track_grid

from .requests import constants_of


def cut_runs(runs: list[list[int]], processor: Any, result: Any, batch: Any) -> None:
    for req, run in zip(batch.reqs, runs, strict=True):
        if len(run) > 1 and _may_end(req, run) and not (req.finished() or req.is_retracted):
            surplus = len(run) - _length_until_finished(req, run)
            if surplus:
                del run[-surplus:]
                req.kv.kv_committed_len -= surplus
                if req.kv.holds_mamba and not _has_sound_checkpoint(
                    req, processor.tree_cache, len(run), surplus
                ):
                    req.skip_radix_cache_insert = True


def check_last_token(check_stops: Callable[..., bool], req: Any, _run_length: int = 1) -> bool:
    """`cut_runs` has checked the others. For a run SGLang would search a longer text, which can
    hold another match."""
    return check_stops(req, 1)


def _may_end(req: Any, run: list[int]) -> bool:
    """A quick test that spares most runs the check of each token."""
    params = req.sampling_params
    return bool(
        params.stop_strs
        or params.stop_regex_strs
        or req.to_finish
        or len(req.output_ids) + len(run) > params.max_new_tokens
        or not constants_of(req).stop_tokens.isdisjoint(run)
    )


def _has_sound_checkpoint(req: Any, cache: Any, kept: int, surplus: int) -> bool:
    """The live recurrent state has run past the end, so only an earlier checkpoint can be cached.

    SGLang finds this step's checkpoint from the cut length and the uncut count. So none may lie
    within the surplus of either end of the run.
    """
    if req.kv.mamba_ping_pong_track_buffer is None:
        return False
    start, interval = req.seqlen - 1, mamba_track_grid(cache.page_size)
    return bool((start - surplus) // interval == (start + kept + surplus) // interval)


def _length_until_finished(req: Any, run: list[int]) -> int:
    """Feeds SGLang's own check one token at a time, and puts the request back as it was."""
    saved = req.grammar, req.to_finish, req.finished_len
    length = len(req.output_ids)
    req.grammar = None  # it is already at the run's end, and the run is cut where it terminates
    try:
        for token in run[:-1]:
            req.output_ids.append(token)
            req.update_finish_state(1)
            if req.finished():
                return len(req.output_ids) - length
        return len(run)
    finally:
        del req.output_ids[length:]
        req.grammar, req.to_finish, req.finished_len = saved
        req.finished_reason = None

"""Keeps a streaming session from counting KV that no forward pass has written.

At the end of a turn SGLang takes all allocated KV, up to the answer's end, for written. Under
speculation KV is allocated ahead, and the last token has none unless a further step has read it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .verifier import Verifier


def keep_written_kv(
    verifier: "Verifier", keep: Callable[..., bool], sessions: Any, req: Any
) -> bool:
    """Wraps the hand-over of a finished or retracted turn's KV to its session."""
    if req.session is None:
        return keep(sessions, req)
    kv = req.kv
    written = kv.kv_committed_len + verifier.is_decoding(kv.req_pool_idx)
    kept = keep(sessions, req)
    if kept:
        kv.kv_committed_len = min(kv.kv_committed_len, written)
    return kept


def keeps_recurrent_state(req: Any) -> bool:
    """Such a session goes on from the live state, which a run may have taken past the answer."""
    return bool(req.session is not None and req.session.streaming and req.kv.holds_mamba)

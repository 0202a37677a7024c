"""What the plugin sends between SGLang's processes. Every rank gets the same, in the same order."""

from sglang.srt.managers.io_struct import BaseReq

from ..draft_protocol import Call, Drafted


class DraftCall(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """HTTP process to the scheduler: a call whose ids have been checked."""

    number: int
    call: Call


class DraftCancel(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """HTTP process to the scheduler: the caller has left."""

    number: int


class DraftTick(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """HTTP process to the scheduler. By their own clocks, ranks would expire different streams."""


class DraftAnswer(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """Rank 0 to the HTTP process."""

    number: int
    drafts: list[Drafted]
    max_rows: int = 0
    refusal: tuple[int, str, str] | None = None  # status, code and message


TYPES = (DraftCall, DraftCancel, DraftTick, DraftAnswer)

TICK_SECONDS = 5.0
IDLE_TICKS = 6  # a stream that no call names for this long is closed

"""What the plugin sends between SGLang's processes, on SGLang's own sockets."""

from sglang.srt.managers.io_struct import BaseReq

from ..target.drafts import PackedDrafts, Plan
from ..target.links import Outgoing


class LinkChanged(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """HTTP process to rank 0."""

    gateway: str
    link: int | None  # the number of the gateway's new link; None when it has none


class LinkInput(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """HTTP process to rank 0: drafts whose ids have been checked."""

    gateway: str
    drafts: PackedDrafts


class LinkOutput(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """Rank 0 to the HTTP process."""

    output: Outgoing


class Fault(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """Rank 0 to the HTTP process: speculation is off."""

    cause: str


class NextStep(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """Rank 0 to all ranks."""

    plan: Plan


class Drain(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """Rank 0 to all ranks: process the step in flight before scheduling the next."""


FROM_LINKS = (LinkChanged, LinkInput)
TYPES = (*FROM_LINKS, LinkOutput, Fault)

"""What the plugin sends between SGLang's processes, on SGLang's own sockets."""

from sglang.srt.managers.io_struct import BaseReq

from ..protocol import Draft


class LinkChanged(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """HTTP process to rank 0."""

    gateway: str
    link: int | None  # the number of the gateway's new link; None when it has none


class LinkInput(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """HTTP process to rank 0: drafts whose ids have been checked."""

    gateway: str
    drafts: list[Draft]


class LinkOutput(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """Rank 0 to the HTTP process: frames to pass on, and the sequences that they concern."""

    gateway: str
    link: int
    frames: bytes
    running: list[int]
    closed: list[int]


class Fault(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """Rank 0 to the HTTP process: speculation is off."""

    cause: str


class Plan(BaseReq, kw_only=True):  # type: ignore[misc,call-arg]
    """Rank 0 to all ranks: the position and the draft of each request id, for the next step."""

    drafts: dict[str, tuple[int, tuple[int, ...]]]


TYPES = (LinkChanged, LinkInput, LinkOutput, Fault)

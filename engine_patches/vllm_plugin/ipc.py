"""What the plugin sends between vLLM's processes.

API servers and engine cores talk in utility calls and replies, on vLLM's own sockets. Between a
scheduler and its workers, an attribute rides on a step's scheduler output and on its result.
"""

from typing import NamedTuple

from msgspec import Struct, msgpack

from ..target.drafts import Ints, PackedDrafts, Plan
from ..target.links import Outgoing

CALL_ID = -0x5350  # marks ours. vLLM's calls have positive ids, and its notices -1 and -2
ATTRIBUTE = "spectre"


class LinkChanged(Struct, tag=True):
    gateway: str
    link: int | None  # the number of the gateway's new link; None when it has none


class LinkInput(Struct, tag=True):
    gateway: str
    drafts: PackedDrafts


class LinkOutput(Struct, tag=True):
    output: Outgoing


class Fault(Struct, tag=True):
    cause: str


ToCore = LinkChanged | LinkInput
FromCore = LinkOutput | Fault
encode = msgpack.Encoder().encode
to_core: "msgpack.Decoder[ToCore]" = msgpack.Decoder(ToCore)
from_core: "msgpack.Decoder[FromCore]" = msgpack.Decoder(FromCore)


class StepInput(NamedTuple):
    """Scheduler to workers, while any request is tracked."""

    slots: dict[str, int]  # in the table of drafts, by request id; only with a plan
    plan: Plan | None
    width: int


class StepResult(NamedTuple):
    """Worker to scheduler, in answer to a `StepInput`."""

    chains: Ints | None  # a row for each request, for `read_checked`; None with no draft at all
    launch_seconds: float
    late: bool  # the step before had ended when this one was launched
    fault: str = ""

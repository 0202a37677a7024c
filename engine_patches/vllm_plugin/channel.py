"""In an engine core: the messages to and from the API servers that hold the links."""

from collections.abc import Callable
from typing import Any, TypeVar

from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType, UtilityOutput
from vllm.v1.serial_utils import UtilityResult

from ..target.draft_table import DraftTable
from ..target.links import log_fault, take_outgoing
from . import ipc

T = TypeVar("T")


class Channel:
    def __init__(self, core: Any, table: DraftTable) -> None:
        self._core, self._table = core, table
        self._servers: dict[str, int] = {}  # the API server of each gateway's newest link
        self._fault = ""

    def receive(self, handle: Callable[..., None], core: Any, kind: Any, message: Any) -> None:
        """Wraps the handling of one input. Ours get no reply."""
        if kind != EngineCoreRequestType.UTILITY or message[1] != ipc.CALL_ID:
            return handle(core, kind, message)
        server, _, _, body = message
        if self._fault:
            self._send(server, ipc.Fault(self._fault))
        self.guarded(self._take, server, body)

    def guarded(self, work: Callable[..., T], *args: Any) -> T | None:
        """Does work on the table, and sends what that posts. None once there has been a fault."""
        if not self._fault:
            try:
                outcome = work(*args)
                for output in take_outgoing(self._table):
                    self._send(self._servers[output.gateway], ipc.LinkOutput(output))
                return outcome
            except Exception as error:
                self.fail(log_fault(error))
        return None

    def fail(self, cause: str) -> None:
        self._fault = cause
        for server in set(self._servers.values()) or {0}:
            self._send(server, ipc.Fault(cause))

    def _take(self, server: int, body: bytes) -> None:
        match ipc.to_core.decode(body):
            case ipc.LinkInput(gateway, drafts):
                self._table.offer(gateway, drafts)
            case ipc.LinkChanged(gateway, int(link)):
                self._servers[gateway] = server
                self._table.link_changed(gateway, link)
            # One server may report the end of a link after another has reported the next.
            case ipc.LinkChanged(gateway, None) if self._servers.get(gateway) == server:
                del self._servers[gateway]
                self._table.link_changed(gateway, None)

    def _send(self, server: int, message: ipc.FromCore) -> None:
        reply = UtilityOutput(ipc.CALL_ID, result=UtilityResult(ipc.encode(message)))
        self._core.output_queue.put_nowait((server, EngineCoreOutputs(utility_output=reply)))

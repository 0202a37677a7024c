"""A target engine with known answers in place of a model, around the plugin's table of drafts."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from spectre.engine_patches.protocol import Draft, Message, Sampling, Step
from spectre.engine_patches.target.draft_table import DraftTable, TrackedRequest
from spectre.engine_patches.target.drafts import Checked, pack
from spectre.gateway.speculation.drafts import DraftRequest, DraftResult
from spectre.gateway.speculation.lookup import common_length

_GATEWAY = "gateway"


class Script(Protocol):
    """One request: its answer, and what a tail would draft for it."""

    prompt: Sequence[int]
    tokens: list[int]

    def draft(self, request: DraftRequest) -> DraftResult: ...


class Engine:
    """It keeps no time: `table.wait_timeout`, `begin` and `end` are one step."""

    def __init__(self, widths: Sequence[int], padded: bool, slots: int) -> None:
        self.table = DraftTable(slots, max(widths))
        self.table.link_changed(_GATEWAY, 0)
        self.scripts: dict[int, Script] = {}  # by sequence
        self.running: dict[int, Script] = {}  # by slot
        self._widths, self._padded = widths, padded
        self._free = list(reversed(range(slots)))
        self._drafts: dict[int, list[int]] = {}  # that the running step verifies, by slot

    def open(self, script: Script, position: int = 0) -> int:
        """Begins its prefill, with so many tokens of the answer made. Returns its slot."""
        slot, sampling = self._free.pop(), Sampling(0, len(script.tokens))
        request = TrackedRequest(f"{_GATEWAY}.1", script.prompt, script.tokens[:position], sampling)
        if not self.table.open(slot, request):
            raise ValueError("the table takes no drafts for this request")
        self.scripts[request.number] = script
        return slot

    def prefilled(self, slots: Iterable[int], now: float) -> None:
        joined = {slot: self.scripts[self.table.requests[slot].number] for slot in slots}
        self.running |= joined
        self._commit(joined, {}, None, now)

    def offer(self, drafts: Iterable[Draft]) -> None:
        if newest := {draft.sequence: draft for draft in drafts}:
            self.table.offer(_GATEWAY, pack(newest.values()))

    def begin(self, max_width: int = 0) -> tuple[int, int]:
        """Returns the step's width and its rows."""
        self._drafts = {}
        if plan := self.table.plan():
            counts = np.minimum(plan.expected, (max_width or self._widths[-1]) - 1).tolist()
            rows = zip(plan.slots.tolist(), plan.rows[:, 2:].tolist(), counts, strict=True)
            self._drafts = {slot: row[:count] for slot, row, count in rows if slot in self.running}
        lengths = list(map(len, self._drafts.values()))
        width = next(width for width in self._widths if width > max(lengths, default=0))
        batch = len(self.running)
        return width, batch * width if self._padded else batch + sum(lengths)

    def end(self, step: Step, now: float) -> int:
        """Returns how many tokens the step commits."""
        return self._commit(self.running, self._drafts, step, now)

    def messages(self) -> list[Message]:
        """Takes what the link has to be sent."""
        return self.table.outbox.pop(_GATEWAY, [])

    def _commit(
        self, batch: dict[int, Script], drafts: dict[int, list[int]], step: Step | None, now: float
    ) -> int:
        width, requests = step.width if step else 1, self.table.requests
        tokens, counts, verified, ended = [], [], [], []
        for slot, script in batch.items():
            start, draft = len(requests[slot].output), drafts.get(slot, [])
            truth = script.tokens[start : start + width]
            tokens.append(truth + [0] * (width - len(truth)))
            counts.append(1 + common_length(draft, truth))
            verified.append(len(draft))
            if start + counts[-1] == len(script.tokens):
                ended.append(slot)
        slots, checked = np.array(list(batch)), Checked(np.array(verified))
        self.table.commit(slots, np.array(tokens), np.array(counts), checked, step, now)
        for slot in ended:
            del self.running[slot], self.scripts[requests[slot].number]
            self.table.close(slot, "length")
            self._free.append(slot)
        return sum(counts)

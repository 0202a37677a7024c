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
    local_hits: Sequence[bool]  # whether the target's own drafter would have each token right

    def draft(self, request: DraftRequest) -> DraftResult: ...


class Engine:
    """It keeps no time: `table.wait_timeout`, `begin` and `end` are one step."""

    def __init__(
        self, widths: Sequence[int], padded: bool, slots: int, local_length: int = 0
    ) -> None:
        self.table = DraftTable(slots, max(widths), local_length=local_length)
        self._local_length = local_length
        self._overrides: dict[int, list[int]] = {}  # of the running step's drafts, by slot
        self.table.link_changed(_GATEWAY, 0)
        self.scripts: dict[int, Script] = {}  # by sequence
        self.running: dict[int, Script] = {}  # by slot
        self.plain_steps = 0  # that the last step's tokens would have taken without us
        self._plain_ends: dict[int, int] = {}  # by slot: where the last of those ends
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
            if plan.overrides is not None:
                self._overrides = dict(
                    zip(plan.slots.tolist(), plan.overrides.tolist(), strict=True)
                )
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
        tokens, counts, checks, ended = [], [], [], []
        for slot, script in batch.items():
            start, draft = len(requests[slot].output), drafts.get(slot, [])
            truth = script.tokens[start : start + width]
            tokens.append(truth + [0] * (width - len(truth)))
            if step and self._local_length:
                hits = script.local_hits[start : start + self._local_length]
                local = [token if hit else -1 for token, hit in zip(truth, hits, strict=False)]
                draft, verified, own = _stack(draft, local, self._overrides.get(slot, []))
                counts.append(min(len(truth), 1 + common_length(draft, truth)))
                checks.append((verified, own, min(counts[-1], common_length(local, truth))))
            else:
                counts.append(1 + common_length(draft, truth))
                checks.append((len(draft), 0, 0))
            if start + counts[-1] == len(script.tokens):
                ended.append(slot)
        self.plain_steps = sum(map(self._count_plain_steps, batch, counts)) if step else 0
        slots, checked = np.array(list(batch)), Checked(*np.array(checks).T)
        self.table.commit(slots, np.array(tokens), np.array(counts), checked, step, now)
        for slot in ended:
            del self.running[slot], self.scripts[requests[slot].number]
            self.table.close(slot, "length")
            self._free.append(slot)
            self._plain_ends.pop(slot, None)
        return sum(counts)

    def _count_plain_steps(self, slot: int, count: int) -> int:
        """The steps that the target alone would begin within a sequence's next tokens."""
        if not self._local_length:
            return count
        start, hits, steps = len(self.table.requests[slot].output), self.running[slot].local_hits, 0
        end = self._plain_ends.get(slot, start)
        while end < start + count:
            end += 1 + [*hits[end : end + self._local_length], False].index(False)
            steps += 1
        self._plain_ends[slot] = end
        return steps


def _stack(draft: list[int], local: list[int], overrides: list[int]) -> tuple[list[int], int, int]:
    """The chain that the plugin verifies, and how many tokens of each draft it starts with."""
    agreed = common_length(draft, local)
    if agreed == min(len(draft), len(local)):
        return max(draft, local, key=len), len(draft), len(local)
    return (draft, len(draft), agreed) if overrides[agreed] else (local, agreed, len(local))

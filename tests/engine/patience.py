"""A second plugin, for tests: a target that waits for its drafts, however long they take.

A real target never waits for a request's first draft, and for a later one only a few steps' time.
So on a busy machine a short answer may rightly end with no draft at all. A patient target waits for
a request's first draft, and sits out every wait that the gateway asks for. Nothing else changes.

It is patient with a gateway whose id starts with `PATIENT`, and with all of them in `for_all`.
"""

import contextlib
import os
import shutil
from pathlib import Path

GROUPS = "sglang.srt.plugins", "vllm.general_plugins"
FOLDER = "PATIENCE_FOLDER"  # the variable that says where the switches are
PATIENT = "patient-"
SECONDS = 30.0  # that a wait may last, so that a draft which never comes hangs no other test
BRIEF = 0.02  # a wait of just this length runs out as usual
POLL_SECONDS = 0.05  # between two looks at the switches


class Patience:
    """The test's side. An engine that is started with `environment` loads the plugin."""

    def __init__(self, folder):
        self.folder = folder
        info = folder / "patience-0.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: patience\nVersion: 0\n")
        points = (f"[{group}]\nwait = patience:register\n" for group in GROUPS)
        (info / "entry_points.txt").write_text("".join(points))
        shutil.copy(__file__, folder)

    def environment(self, other):
        """The variables to add to the `other` ones."""
        paths = filter(None, [str(self.folder), other.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths), FOLDER: str(self.folder)}

    def for_all(self):
        """Patient with every gateway, for the requests that start meanwhile."""
        return self._switch("all")

    def holding(self):
        """Takes no decode step for a gateway's requests, but drafts and calls as usual."""
        return self._switch("hold")

    @contextlib.contextmanager
    def _switch(self, name):
        (self.folder / name).touch(exist_ok=False)
        try:
            yield
        finally:
            (self.folder / name).unlink()


def register():
    from spectre.engine_patches.target.draft_table import DraftTable

    folder = Path(os.environ[FOLDER])
    open_, wait_timeout = DraftTable.open, DraftTable.wait_timeout
    asked_to_wait = DraftTable.asked_to_wait

    def patient_slots(table, slots):
        with_all = (folder / "all").exists()
        gateways = {name for name in table.links if with_all or name.startswith(PATIENT)}
        return [slot for slot in slots if table.requests[slot].gateway in gateways]

    def held(table):
        return bool(table.requests) and (folder / "hold").exists()

    def open_and_wait(table, slot, request):
        if opened := open_(table, slot, request):
            table._wait[patient_slots(table, [slot])] = SECONDS
        return opened

    def longer_timeout(table, now):
        if held(table):
            return POLL_SECONDS
        waiting = ((table._wait > 0) & (table._wait != BRIEF)).nonzero()[0].tolist()
        committed_at = table._committed_at
        table._committed_at = committed_at.copy()
        table._committed_at[patient_slots(table, waiting)] += SECONDS
        try:
            return min(wait_timeout(table, now), POLL_SECONDS)
        finally:
            table._committed_at = committed_at

    DraftTable.open, DraftTable.wait_timeout = open_and_wait, longer_timeout
    DraftTable.asked_to_wait = lambda table: asked_to_wait(table) or held(table)

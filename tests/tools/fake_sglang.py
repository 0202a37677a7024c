"""Stands in for `sglang.cli.main`, with the faults that FAKE_<ROLE> names."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from aiohttp import web

from tests.tools.chat_server import ChatServer


def main():
    flags = dict(zip(sys.argv[2::2], sys.argv[3::2], strict=False))
    role = flags["--served-model-name"]
    fault = os.environ.get(f"FAKE_{role.upper()}")
    # The hardest child to find: an orphan in a session of its own, deaf to SIGTERM.
    orphan = "trap '' TERM; sleep 600 >/dev/null & echo $!"
    started = subprocess.check_output(["sh", "-c", orphan], start_new_session=True)
    Path(f"{role}.tmp").write_bytes(started)
    Path(f"{role}.tmp").rename(f"{role}.orphan")
    if fault == "crash":
        print(*range(100), "no kernel for this \x1b[31mmodel", sep="\n", flush=True)
        sys.exit(3)
    if fault == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if fault in ("deaf", "slow"):
        Path(f"{role}.stuck").touch()
        time.sleep(600)

    async def ready(request):
        return web.json_response({})

    app = ChatServer(role, []).app
    app.add_routes([web.get(path, ready) for path in ("/ready", "/health", "/v1/models")])
    web.run_app(app, host=flags["--host"], port=int(flags["--port"]))

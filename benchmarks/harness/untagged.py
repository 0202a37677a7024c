"""Runs a gateway whose draft calls have no priority tag, which no setting of the product does.

    python -P benchmarks/harness/untagged.py serve --config ...

Calls to the drafter plugin's streams are not changed.
"""

import sys
from typing import Any

import aiohttp
import msgspec

from spectre.gateway import cli

DRAFT_ROUTES = ("/generate", "/completion")

send = aiohttp.ClientSession._request


async def send_untagged(session: Any, method: str, url: Any, **options: Any) -> Any:
    if str(url).endswith(DRAFT_ROUTES):
        body = msgspec.json.decode(options["data"])
        body.pop("priority", None)
        options["data"] = msgspec.json.encode(body)
    return await send(session, method, url, **options)


if __name__ == "__main__":
    aiohttp.ClientSession._request = send_untagged
    sys.exit(cli.main(sys.argv[1:]))

"""Runs a gateway, and logs how long each of its draft calls takes.

    python -P benchmarks/harness/observed.py FILE tagged|untagged serve --config ...

`untagged` also takes the priority tag off those calls, which no setting of the product does.
Calls to the drafter plugin's streams are not seen.
"""

import sys
import time
from typing import Any

import aiohttp
import msgspec

from spectre.gateway import cli

DRAFT_ROUTES = ("/generate", "/completion")


def main() -> int:
    path, tag, *argv = sys.argv[1:]
    send = aiohttp.ClientSession._request
    with open(path, "a", buffering=1) as call_log:

        async def observe(session: Any, method: str, url: Any, **options: Any) -> Any:
            if not str(url).endswith(DRAFT_ROUTES):
                return await send(session, method, url, **options)
            if tag == "untagged":
                body = msgspec.json.decode(options["data"])
                body.pop("priority", None)
                options["data"] = msgspec.json.encode(body)
            began = time.monotonic()
            try:
                return await send(session, method, url, **options)
            finally:  # a cancelled call counts too
                print(began, time.monotonic() - began, file=call_log)

        aiohttp.ClientSession._request = observe
        return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())

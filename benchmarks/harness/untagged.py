"""Runs a gateway whose draft calls have no priority tag, which no setting of the product does.

    python -P benchmarks/harness/untagged.py serve --config ...

Calls to the drafter plugin's streams are not changed.
"""

import sys
from typing import Any

from spectre.gateway import cli
from spectre.gateway.engines.http import Api

read = Api.read


async def read_untagged(api: Api, path: str, body: Any, *rest: Any) -> bytearray:
    if path in ("/generate", "/completion"):
        body = {name: value for name, value in body.items() if name != "priority"}
    return await read(api, path, body, *rest)


if __name__ == "__main__":
    Api.read = read_untagged
    sys.exit(cli.main(sys.argv[1:]))

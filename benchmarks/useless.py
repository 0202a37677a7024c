"""Runs a gateway whose drafter takes its usual time, is as sure as ever, and is always wrong.

python -P benchmarks/useless.py serve --config ...
"""

import sys

from msgspec.structs import replace

from spectre.gateway import cli
from spectre.gateway.runtime.pair import DrafterPair

draft = DrafterPair.draft


async def draft_wrongly(pair, requests):
    return [
        replace(guess, tokens=tuple(token ^ 0x1555 for token in guess.tokens), runners_up=())
        for guess in await draft(pair, requests)
    ]


if __name__ == "__main__":
    DrafterPair.draft = draft_wrongly
    sys.exit(cli.main(sys.argv[1:]))

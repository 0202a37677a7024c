"""How far bf16 rounding moves a greedy answer with the verify width, and with the batch size.

python -m benchmarks.rounding
"""

import asyncio
import statistics
import tempfile
from pathlib import Path

from spectre.gateway.tools.bench import prompts
from tests.engine.cases import ask, chat
from tests.engine.scripted import Scripted
from tests.engine.servers import PLUGIN, SMALL, Engine, gpus

TOKENS = 48


async def answers(url, kind, script=None, *, together=False):
    """For each prompt, its answer's tokens and logprobs; and the script that this recorded."""
    cases = {
        str(index): chat(messages=prompt.messages, max_tokens=TOKENS, logprobs=True)
        for index, prompt in enumerate(prompts.load(None)[:8])
    }
    async with Scripted(url, kind, script) as drafter:
        asks = [ask(drafter.http, case, drafter.headers(name)) for name, case in cases.items()]
        replies = await asyncio.gather(*asks) if together else [await one for one in asks]
        await drafter.all_closed()
    return [reply["choices"][0]["logprobs"]["content"] for reply in replies], drafter.answers


def compare(plain, other):
    gaps, parted = [], 0
    for one, two in zip(plain, other, strict=True):
        for ours, theirs in zip(one, two, strict=False):
            if ours["token"] != theirs["token"]:
                parted += 1
                break
            gaps.append(abs(ours["logprob"] - theirs["logprob"]))
    return (
        f"{parted} of {len(plain)} answers part; over the {len(gaps)} tokens before that,"
        f" logprobs differ by {statistics.mean(gaps):.4f} on average and {max(gaps):.4f} at most"
    )


async def measure(name, url):
    plain, script = await answers(url, "silent")
    drafted, _ = await answers(url, "right", script)
    print(f"{name}, drafts of 3 to 7: {compare(plain, drafted)}", flush=True)
    batched, _ = await answers(url, "silent", together=True)
    print(f"{name}, no drafts, a batch of {len(plain)}: {compare(plain, batched)}", flush=True)


def main():
    kernels = {"GPU": {}} if gpus() else {"our CPU kernels": {}, "torch's": {"CC": "false"}}
    flags = *PLUGIN, "--dtype", "bfloat16", "--disable-radix-cache"
    with tempfile.TemporaryDirectory() as logs:
        for name, env in kernels.items():
            with Engine(SMALL, *flags, log=Path(logs) / "engine.log", env=env) as engine:
                asyncio.run(measure(name, engine.wait().url))


if __name__ == "__main__":
    main()

"""Records what the target answers, and what the tail would have guessed at each token.

    python -m benchmarks.traces --prompts question.jsonl --out traces.json

`benchmarks.replay` and `benchmarks.compression` read the file. It holds the prompts' token ids.
"""

import argparse
import asyncio
import json
from pathlib import Path

from benchmarks.harness import hindsight, long_texts, rig
from benchmarks.harness.results import TUNING_PROMPTS
from spectre.gateway.tools.bench import prompts
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import models
from spectre.gateway.tools.terminal import log


async def answer(held, engine, ids, tokens):
    sampling = {"max_new_tokens": tokens, "temperature": 0}
    body = {"input_ids": ids, "cache_salt": rig.SALT, "sampling_params": sampling}
    async with held.session.post(f"{engine.url}/generate", json=body) as response:
        response.raise_for_status()
        return (await response.json())["output_ids"]


async def record(args: argparse.Namespace, held: rig.Rig) -> None:
    tail = models.find(demo.DRAFTER)
    models.download(tail)
    source = rig.load_prompts(args)
    if args.long:
        chosen = await long_texts.build(source, 2 * args.per_group, args.long, held.count_tokens)
    else:
        chosen = prompts.choose(source, args.per_group)
    encoded = hindsight.encode(chosen, held.state.target)

    async def trace(at, prompt):
        ids = encoded[at]
        output = await answer(held, (held.stock, held.plugin)[at % 2], ids, args.max_tokens)
        return {"group": prompt.group, "prompt": ids, "answer": output}

    log(f"Answering {len(chosen)} prompts")
    held.pin(held.stock, held.state.other_cores)
    try:
        traces = await asyncio.gather(*(trace(at, prompt) for at, prompt in enumerate(chosen)))
    finally:
        held.pin(held.stock, held.state.target_cores)
    hindsight.add_guesses(traces, tail.folder)
    args.out.write_text(json.dumps(traces))


def main() -> None:
    parser = rig.parser(__doc__)
    add = parser.add_argument
    add("--prompts", type=Path, help="default: those built into spectre bench")
    add("--out", type=Path, required=True)
    add("--per-group", type=int, default=TUNING_PROMPTS - 2, help="more reach published ones")
    add("--skip", type=int, default=2, help="prompts of each group that are left out first")
    add("--long", type=int, metavar="TOKENS", help="the groups are long retrievals and summaries")
    add("--max-tokens", type=int, default=96)
    rig.run(parser.parse_args(), record)


if __name__ == "__main__":
    main()

"""Records what the target answers, and what the tail would have guessed at each token.

    python -m benchmarks.traces --prompts question.jsonl --out traces.json

`benchmarks.replay` tries policies on the file, with no engine. It holds the prompts' token ids.
"""

import argparse
import asyncio
import json
import os
from pathlib import Path

from benchmarks.harness import rig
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


def add_guesses(traces, folder):
    """Adds the tail's two likeliest tokens at each position, with their log-probabilities."""
    import torch
    from transformers import AutoModelForCausalLM

    os.sched_setaffinity(0, range(os.cpu_count()))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for trace in traces:
        ids, count = torch.tensor([trace["prompt"] + trace["answer"][:-1]]), len(trace["answer"])
        with torch.inference_mode():
            logprobs = model(ids, logits_to_keep=count).logits[0].log_softmax(-1)
        top = logprobs.topk(2)
        rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        trace["tail"] = [list(zip(*row, strict=True)) for row in rows]


async def record(args: argparse.Namespace, held: rig.Rig) -> None:
    from transformers import AutoTokenizer

    tail = models.find(demo.DRAFTER)
    models.download(tail)
    tokenizer = AutoTokenizer.from_pretrained(models.find(held.state.target).folder)
    loaded = prompts.load(args.prompts)
    # Never those that the other benchmarks measure, so that nothing is tuned to them.
    measured = prompts.choose(loaded, args.skip)
    chosen = [p for p in prompts.choose(loaded, args.skip + args.per_group) if p not in measured]

    async def trace(at, prompt):
        text = tokenizer.apply_chat_template(
            prompt.messages, add_generation_prompt=True, tokenize=False
        )
        ids = tokenizer.encode(text, add_special_tokens=False)
        output = await answer(held, (held.stock, held.plugin)[at % 2], ids, args.max_tokens)
        return {"group": prompt.group, "prompt": ids, "answer": output}

    log(f"Answering {len(chosen)} prompts")
    held.pin(held.stock, held.state.other_cores)
    try:
        traces = await asyncio.gather(*(trace(at, prompt) for at, prompt in enumerate(chosen)))
    finally:
        held.pin(held.stock, held.state.target_cores)
    add_guesses(traces, tail.folder)
    args.out.write_text(json.dumps(traces))


def main() -> None:
    parser = rig.parser(__doc__)
    add = parser.add_argument
    add("--prompts", type=Path, help="default: those built into spectre bench")
    add("--out", type=Path, required=True)
    add("--per-group", type=int, default=4)
    add("--skip", type=int, default=2, help="prompts of each group that are left out first")
    add("--max-tokens", type=int, default=96)
    rig.run(parser.parse_args(), record)


if __name__ == "__main__":
    main()

"""The ceiling: how fast a controller would be that knew which draft tokens are right.

A trace has a `prompt`, an `answer` and, once `add_guesses` has run, the `tail`'s choices.
"""

import os
from pathlib import Path
from typing import Any

from spectre.gateway.speculation.lookup import Lookup
from spectre.gateway.speculation.profile import Profile
from spectre.gateway.tools.bench.prompts import Prompt
from spectre.gateway.tools.demo import models

Trace = dict[str, Any]


def encode(prompts: list[Prompt], model: str) -> list[list[int]]:
    """The ids that this model's server makes of each."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(models.find(model).folder)
    chats = [prompt.messages for prompt in prompts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def add_guesses(traces: list[Trace], folder: Path) -> None:
    """Adds the tail's two likeliest tokens at each position, with their log-probabilities."""
    import torch
    from transformers import AutoModelForCausalLM

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(os.cpu_count()))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for trace in traces:
        ids, count = torch.tensor([trace["prompt"] + trace["answer"][:-1]]), len(trace["answer"])
        with torch.inference_mode():
            logprobs = model(ids, logits_to_keep=count).logits[0].log_softmax(-1)
        top = logprobs.topk(2)
        rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        trace["tail"] = [list(zip(*row, strict=True)) for row in rows]
    os.sched_setaffinity(0, cores)


def decode_rate(traces: list[Trace], profile: Profile, *, free_drafts: bool) -> float:
    """Of one greedy stream that verifies only right tokens, from the lookup where it has them.

    Unless drafts are free, the target waits for one call with the tail's tokens of each step.
    """
    tokens = sum(len(trace["answer"]) - 1 for trace in traces)
    return tokens / sum(_seconds(trace, profile, free_drafts) for trace in traces)


def _seconds(trace: Trace, profile: Profile, free_drafts: bool) -> float:
    answer, looked_up = trace["answer"], copied(trace)
    left = [0.0] * (len(answer) + 1)  # seconds from each position on
    for start in range(len(answer) - 1, 0, -1):
        options, drafted = [profile.step(1) + left[start + 1]], 0
        for at in range(start, min(start + max(profile.widths), len(answer)) - 1):
            if not looked_up[at]:
                if trace["tail"][at][0][0] != answer[at]:
                    break
                drafted += 1
            wait = profile.call(1, drafted) if drafted and not free_drafts else 0
            width = min(each for each in profile.widths if each >= at - start + 2)
            options.append(wait + profile.step(width) + left[at + 2])
        left[start] = min(options)
    return left[1]


def copied(trace: Trace) -> list[bool]:
    """For each token of the answer, whether prompt lookup has it right."""
    lookup = Lookup(trace["prompt"], [])
    return [any(run.agreed for run in lookup.commit([token])) for token in trace["answer"]]

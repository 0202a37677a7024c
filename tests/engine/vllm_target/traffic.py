"""Mixed requests for the tiny models, with stock vLLM's answers to them."""

import asyncio
import random

from tests.engine.cases import Case, ask, completion, roughly, seen
from tests.engine.miniature.traffic import prompt

CONTEXT = 256


def request(ids, count, **params):
    return completion(ids, max_tokens=count, return_token_ids=True, **params)


def mixed():
    rand = random.Random(0)
    shared = prompt(rand, 40)
    settings = [
        {"ignore_eos": True},
        {"logprobs": 2},
        {"frequency_penalty": 0.8, "presence_penalty": 0.4, "repetition_penalty": 1.2},
        {"stop_token_ids": list(range(12)), "min_tokens": 5},
        {"stop": ["e", "T", "7"]},
        {"structured_outputs": {"regex": "[a-m]{12,20}-[0-9]{3}"}},
        {"logit_bias": {"256": 3}},
        {"temperature": 1.0, "seed": 1, "logprobs": 1},
        {"temperature": 0.8, "seed": 2, "top_p": 0.9, "min_p": 0.05},
    ]
    cases = {}
    for index, setting in enumerate(settings):
        ids = shared[: rand.choice([0, 17, 40])] + prompt(rand, rand.choice([1, 8, 50]))
        cases[f"r{index}"] = request(ids, 28, **setting)
    return cases


class Known:
    """Requests by name, the reference's answers, and those as a script for a drafter."""

    def __init__(self, reference, cases: dict[str, Case]):
        self.cases = cases
        bodies = [case.body for case in cases.values()]
        answers = reference.wait().post_all("/v1/completions", bodies)
        self.answers = dict(zip(cases, map(seen, answers), strict=True))
        self.script = {
            (name, tuple(case.body["prompt"])): [self.ids(name)] for name, case in cases.items()
        }

    def ids(self, name):
        return self.answers[name]["choices"][0]["token_ids"]

    async def replay(self, drafter, names=None, headers=None):
        """Sends them all at once, and checks each answer."""
        names = list(names or self.cases)
        asked = (
            ask(drafter.http, self.cases[name], drafter.headers(name) | (headers or {}))
            for name in names
        )
        for name, answer in zip(names, await asyncio.gather(*asked), strict=True):
            assert answer == roughly(self.answers[name]), name
        await drafter.all_closed()

"""Mixed requests for the tiny models, with a stock engine's answers to them."""

import asyncio
import random

from tests.engine.cases import roughly, seen

CONTEXT, POOL = 512, 2048


def prompt(rand, length):
    return [rand.randrange(256) for _ in range(length)]


def request(ids, count, *, logprobs=False, **params):
    params = {"temperature": 0, "max_new_tokens": count, **params}
    return {"input_ids": ids, "sampling_params": params, "return_logprob": logprobs}


def mixed(count):
    rand = random.Random(0)
    shared = prompt(rand, 40)
    settings = [
        {},
        {"ignore_eos": True},
        {"logprobs": True},
        {"frequency_penalty": 0.8, "presence_penalty": 0.4, "logprobs": True},
        {"repetition_penalty": 1.5},
        {"stop_token_ids": list(range(12)), "min_new_tokens": 5},
        {"stop": ["e", "T", "7"]},
        {"regex": "[a-m]{4,20}-[0-9]{3}"},
        {"logit_bias": {"256": 3}},
    ]
    bodies = {}
    for index in range(count):
        ids = shared[: rand.choice([0, 0, 17, 40])] + prompt(rand, rand.choice([1, 3, 8, 8, 70]))
        setting = settings[index % len(settings)]
        bodies[f"r{index}"] = request(ids, rand.choice([8, 20, 40, 72]), **setting)
    return bodies


class Known:
    """Requests by name, the reference's answers, and those as a script for a drafter."""

    def __init__(self, reference, bodies):
        self.bodies = bodies
        answers = reference.wait().post_all("/generate", bodies.values())
        self.answers = dict(zip(bodies, answers, strict=True))
        self.script = {
            (name, tuple(body["input_ids"])): [self.answers[name]["output_ids"]]
            for name, body in bodies.items()
        }

    def check(self, name, answer):
        assert seen(answer) == roughly(seen(self.answers[name])), self.bodies[name]

    async def replay(self, drafter, names=None):
        """Sends them all at once, and checks each answer."""
        names = list(names or self.bodies)
        answers = await asyncio.gather(*(drafter.generate(n, self.bodies[n]) for n in names))
        for name, answer in zip(names, answers, strict=True):
            self.check(name, answer)
        await drafter.all_closed()
        return answers

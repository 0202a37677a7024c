"""Steps wider than the default, up to the end of the context."""

import random

import pytest

from tests.engine.miniature import sabotage
from tests.engine.miniature.traffic import CONTEXT, Known, prompt, request
from tests.engine.scripted import Scripted


@pytest.fixture(scope="module")
def engine(start):
    flags = "--speculative-num-draft-tokens", 32, "--max-total-tokens", 8192
    with start(*flags, env={sabotage.CAPTURED_WIDTHS: "1"}) as engine:
        yield engine.wait()


def test_a_request_at_the_context_limit_leaves_the_next_slot_alone(engine, reference):
    rand = random.Random(0)
    prompts = [prompt(rand, length) for length in (20, CONTEXT - 30) * 3]
    params = [{"temperature": 0, "ignore_eos": True, "max_new_tokens": n} for n in (200, None) * 3]
    body = {"input_ids": prompts, "sampling_params": params}
    ours, stock = (server.wait().post("/generate", body) for server in (engine, reference))
    assert [answer["output_ids"] for answer in ours] == [answer["output_ids"] for answer in stock]


async def test_no_padding_goes_past_the_context(engine, reference):
    length = CONTEXT - 200
    known = Known(
        reference, {"r": request(prompt(random.Random(1), length), None, ignore_eos=True)}
    )
    async with Scripted(engine.url, "right", known.script) as drafter:
        await known.replay(drafter)
    ends = [length + v.commits[0].position - 1 + v.step.width for v in drafter.steps]
    assert {5, 32} <= {verdict.step.width for verdict in drafter.steps}
    assert max(ends) <= CONTEXT

"""Two tensor-parallel ranks, with LoRA."""

import pytest

from tests.engine.miniature.checks import HardCases, fault_turns_speculation_off
from tests.engine.miniature.traffic import Known
from tests.engine.scripted import KINDS, Scripted
from tests.engine.servers import gpus, two_cores

pytestmark = pytest.mark.skipif(gpus() == 1, reason="needs two GPUs")


@pytest.fixture(scope="module")
def engine(start, lora_flags):
    with start("--tp-size", 2, *lora_flags, env=two_cores()) as engine:
        yield engine.wait()


class TestHardCases(HardCases):
    pass


@pytest.mark.parametrize("kind", KINDS)
async def test_lora_and_base_requests_in_one_batch(engine, reference, known, kind):
    base = dict(list(known.bodies.items())[:6])
    adapted = {f"{name}-lora": body | {"lora_path": "adapter"} for name, body in base.items()}
    both = Known(reference, base | adapted)
    assert both.answers["r1"]["output_ids"] != both.answers["r1-lora"]["output_ids"]
    async with Scripted(engine.url, kind, both.script) as drafter:
        await both.replay(drafter)
    assert (sum(drafter.accepted[name] for name in adapted) > 0) == (kind != "wrong")


async def test_a_fault_on_rank_0_ends_speculation_on_both(engine, known):
    await fault_turns_speculation_off(engine, known, "offer")

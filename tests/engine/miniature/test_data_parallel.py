"""Two replicas behind one port, with a link key, and ragged steps on a CPU."""

import aiohttp
import pytest

from spectre.engine_patches.protocol import LINK_KEY_VARIABLE
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.runtime.link import LinkError, probe_link
from tests.engine.miniature.checks import HardCases, fault_turns_speculation_off
from tests.engine.scripted import Scripted
from tests.engine.servers import gpus, two_cores

pytestmark = pytest.mark.skipif(gpus() == 1, reason="needs two GPUs")


@pytest.fixture(scope="module")
def engine(start):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(LINK_KEY_VARIABLE, "only-for-links")  # for the engine and our links alike
        with start("--dp-size", 2, env=two_cores()) as engine:
            yield engine.wait()


class TestHardCases(HardCases):
    replicas = 2


async def test_one_link_feeds_both_replicas(engine, known):
    names = [name for name, answer in known.answers.items() if len(answer["output_ids"]) > 30][:6]
    async with Scripted(engine.url, "right", known.script) as drafter:
        answers = await known.replay(drafter, names)
    assert {answer["meta_info"]["dp_rank"] for answer in answers} == {0, 1}
    assert all(drafter.accepted[name] for name in names)


@pytest.mark.parametrize("key", [None, "only-for-link"])
async def test_a_link_needs_the_link_key(engine, monkeypatch, key):
    monkeypatch.delenv(LINK_KEY_VARIABLE)
    async with aiohttp.ClientSession() as session:
        with pytest.raises(LinkError, match="refuses the gateway's key"):
            await probe_link(session, Endpoint(engine.url, key))


async def test_a_fault_in_a_link_ends_speculation_on_both(engine, known):
    await fault_turns_speculation_off(engine, known, "link")

"""Tensor parallelism, and data parallelism with several API servers and keys."""

import urllib.error

import pytest

from spectre.engine_patches import protocol
from spectre.engine_patches.target.draft_table import replica_of
from tests.engine.miniature import sabotage
from tests.engine.miniature.checks import Ahead
from tests.engine.scripted import Scripted
from tests.engine.servers import gpus

pytestmark = pytest.mark.skipif(gpus() == 1, reason="it takes two GPUs")


async def test_two_ranks_verify_the_same_drafts(start, known):
    with start("--tensor-parallel-size", 2, env={sabotage.WARM_UP: "1"}) as engine:
        for make in (Scripted, Ahead):
            async with make(engine.wait().url, "right", known.script) as drafter:
                await known.replay(drafter)
            assert sum(drafter.accepted.values()) > 50


class TestTwoEnginesAndTwoApiServers:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start):
        flags = "--data-parallel-size", 2, "--api-server-count", 2, "--api-key", "old", "new"
        with start(*flags) as engine:
            yield engine.wait()

    async def test_one_link_drafts_for_both_engines(self, engine, known):
        async with Scripted(engine.url, "right", known.script, key="new") as drafter:
            for rank in "01":
                headers = {"Authorization": "Bearer old", "X-data-parallel-rank": rank}
                await known.replay(drafter, headers=headers)
        commits = [commit for verdict in drafter.steps for commit in verdict.commits]
        for rank in (0, 1):
            own = [each for each in commits if replica_of(each.sequence) == rank]
            assert sum(len(each.tokens) - 1 for each in own) > 50

    @pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
    def test_a_wrong_key_is_refused(self, engine, headers):
        body = {"context_ids": [1, 2]}
        with pytest.raises(urllib.error.HTTPError, match="401"):
            engine.post(protocol.PATH, body, headers)
        assert engine.post(protocol.PATH, body, {"Authorization": "Bearer old"})["accepted"] == 0

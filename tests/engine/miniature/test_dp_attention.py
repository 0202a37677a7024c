"""Two attention groups, with a head and without, in the normal loop and as on a GPU."""

import asyncio
import contextlib
import copy
import functools
import os
import random
import re
import socket
from typing import NamedTuple

import pytest

from spectre.engine_patches.protocol import NEVER_WAITS, Draft
from spectre.engine_patches.target.draft_table import replica_of
from tests.engine import patience
from tests.engine.gpu import emulation
from tests.engine.gpu.test_backends import GRAPHS, TRITON, WITH_GRAPHS
from tests.engine.miniature import families, heads, sabotage, traffic
from tests.engine.miniature.checks import Ahead
from tests.engine.miniature.disaggregated import Pair
from tests.engine.miniature.traffic import CONTEXT, Known, prompt, request
from tests.engine.scripted import ALL, Scripted
from tests.engine.servers import PLUGIN, STACKED, Engine, gpus, two_cores

pytestmark = pytest.mark.skipif(gpus() == 1, reason="needs two GPUs")

GROUPS = 0, 1
LIMITS = "--context-length", CONTEXT, "--max-running-requests", 32
CHUNKS = "--chunked-prefill-size", 64  # 32 for each group
OWN_HEADS = "--enable-dp-lm-head"  # SGLang's --speculative-token-map needs a whole output head
MIXED = list(traffic.mixed(18))


class Setup(NamedTuple):
    family: str
    head: bool
    as_on_a_gpu: bool
    flags: tuple


SETUPS = {
    "deepseek": Setup("deepseek-v3", False, False, ("--attn-dp-size", 2)),
    "deepseek-nextn-overlap": Setup("deepseek-v3", True, True, ("--attn-dp-size", 2, OWN_HEADS)),
    "qwen-overlap": Setup("qwen3-moe", False, True, ("--attn-dp-size", 2)),
    "qwen-eagle3": Setup("qwen3-moe", True, False, ("--dp-size", 2, "--enable-dp-attention")),
}


def bodies():
    rand = random.Random(4)
    return traffic.mixed(len(MIXED)) | {
        "long": request(prompt(rand, 9), 96, logprobs=True, ignore_eos=True),
        "short": request(prompt(rand, 5), 12, logprobs=True, ignore_eos=True),
        "hot": request(prompt(rand, 9), 48, ignore_eos=True, **heads.HOT_ONLY),
        "chunked": request(prompt(rand, 70), 2, logprobs=True),
        "last": request(prompt(rand, CONTEXT - 28), None, ignore_eos=True),
    }


def free_ports():
    """The first of the ports that SGLang counts up from. The kernel hands out only higher ones."""
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)
        with contextlib.suppress(OSError):
            for port in range(first, first + 14):
                socket.create_server(("127.0.0.1", port)).close()
            return first


@pytest.fixture(scope="module")
def prepare(new_log, tmp_path_factory):
    """Gives a family's model, the flags of its head, and the answers of a stock single rank."""

    @functools.cache
    def prepare(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "deepseek-v3":
            model, head = heads.mtp(folder)
        else:
            model, head = heads.eagle3(families.save(family, folder / "model"), folder / "head")
        with Engine(model, *LIMITS, "--enable-metrics", log=new_log("stock")) as reference:
            return model, head, Known(reference, bodies())

    return prepare


@pytest.fixture(scope="module", params=SETUPS)
def setup(request):
    return SETUPS[request.param]


@pytest.fixture(scope="module")
def known(setup, prepare):
    return prepare(setup.family)[2]


@pytest.fixture(scope="module")
def two_ranks(new_log, tmp_path_factory):
    sabotaged = sabotage.environment(tmp_path_factory.mktemp("plugin"))

    def two_ranks(model, *flags, env):
        common = *LIMITS, *CHUNKS, "--max-total-tokens", 1024, "--tp-size", 2
        common += "--enable-metrics", "--dist-init-addr", f"127.0.0.1:{free_ports()}"
        paths = os.pathsep.join(filter(None, [sabotaged["PYTHONPATH"], env.get("PYTHONPATH")]))
        env = env | two_cores() | {"PYTHONPATH": paths, sabotage.FIRST_DRAFTS: "1"}
        return Engine(model, *common, *flags, log=new_log("dp-attention"), env=env)

    return two_ranks


@pytest.fixture(scope="module")
def engine(setup, prepare, two_ranks):
    model, head, _ = prepare(setup.family)
    flags, env = (head, STACKED) if setup.head else (PLUGIN, {})
    if setup.as_on_a_gpu:
        flags, env = (*flags, "--page-size", 16), env | sabotage.AS_ON_A_GPU
    with two_ranks(model, *setup.flags, *flags, env=env) as engine:
        yield engine.wait()


class Whole(Scripted):
    """Drafts each answer once and whole, so that no later draft has to be on time."""

    def __init__(self, url, known, without=(), limit=7):
        super().__init__(url, "right", known.script)
        self._known, self._without, self._limit = known, without, limit
        self._drafted = set()

    def _drafts(self, sequence):
        if sequence in self._drafted:
            return []
        self._drafted.add(sequence)
        name = self.open[sequence].name
        tokens = () if name in self._without else self._known.answers[name]["output_ids"]
        return [Draft(sequence, 0, tuple(tokens), self._limit, overrides=ALL)]

    async def ask(self, name, group, **more):
        body = self._known.bodies[name] | {"routed_dp_rank": group, **more}
        answer = await self.generate(name, body)
        self._known.check(name, answer)
        assert answer["meta_info"]["dp_rank"] == group
        return answer


def groups_with_drafts(drafter, names, answers):
    """Those that accepted some."""
    pairs = zip(names, answers, strict=True)
    return {answer["meta_info"]["dp_rank"] for name, answer in pairs if drafter.accepted[name]}


@pytest.mark.skipif(gpus() > 0, reason="the other tests run the real thing")
async def test_an_idle_group_replays_the_same_graph(prepare, two_ranks, tmp_path):
    model, _, known = prepare("qwen3-moe")
    flags = *PLUGIN, "--attn-dp-size", 2, *TRITON, *GRAPHS, "--skip-server-warmup"
    env = emulation.environment(tmp_path) | WITH_GRAPHS | {"SPECTRE_CPU_OVERLAP": "1"}
    with two_ranks(model, *flags, "--speculative-num-draft-tokens", 3, env=env) as engine:
        async with Whole(engine.wait().url, known, without=["r0"]) as drafter:
            await drafter.ask("short", 1)
            await asyncio.gather(
                drafter.ask("short", 0), drafter.ask("r0", 1), drafter.ask("r0", 1)
            )
            await drafter.all_closed()
    assert drafter.accepted["short"] >= 12
    replays = re.findall(r"DP(\d) .* key_size=(\d+) \(bs\) mode=(\w+)", engine.output())
    sizes = [[size for rank, size, _ in replays if rank == str(group)] for group in GROUPS]
    assert all(ours == theirs for ours, theirs in zip(*sizes, strict=False))  # one may log last
    assert {mode for *_, mode in replays} == {"IDLE", "DECODE", "TARGET_VERIFY"}


@pytest.mark.skipif(gpus() > 0, reason="its Mooncake is built without CUDA")
@pytest.mark.parametrize("with_head", [False, True])
async def test_a_decode_server_with_two_groups(prepare, new_log, tmp_path, with_head):
    model, head, known = prepare("qwen3-moe")
    known = copy.deepcopy(known)
    for answer in known.answers.values():  # timings that come with --enable-metrics
        answer["meta_info"] = {k: v for k, v in answer["meta_info"].items() if "storage_" not in k}
    flags = *(head if with_head else PLUGIN), *LIMITS, "--page-size", 16
    groups = "--tp-size", 2, "--attn-dp-size", 2, "--dist-init-addr", f"127.0.0.1:{free_ports()}"
    env = sabotage.environment(tmp_path) | sabotage.AS_ON_A_GPU | {sabotage.FIRST_DRAFTS: "1"}
    env |= STACKED | two_cores()
    with Pair(model, *flags, decode_flags=groups, new_log=new_log, env=env) as pair:
        async with pair.wait().drafter(Ahead, "right", known.script) as drafter:
            answers = await known.replay(drafter, MIXED)
    assert groups_with_drafts(drafter, MIXED, answers) == {*GROUPS}


@pytest.mark.parametrize("group", GROUPS)
async def test_one_group_takes_drafts_while_the_other_is_idle(engine, known, group):
    async with Whole(engine.url, known) as drafter:
        await drafter.ask("long", group)
        await drafter.all_closed()
    assert drafter.accepted["long"] >= 80  # all but each step's own token
    assert max(verdict.step.width for verdict in drafter.steps) == 8


async def test_one_group_takes_drafts_while_the_other_prefills(engine, known):
    async with Whole(engine.url, known, limit=4) as drafter:
        decoding = asyncio.create_task(drafter.ask("long", 1))
        while not decoding.done():
            await drafter.ask("chunked", 0, cache_salt=str(random.random()))
        await decoding
        await drafter.all_closed()
    assert drafter.accepted["long"] >= 72


@pytest.mark.parametrize("kind", ["ahead", "erratic"])
async def test_mixed_requests_in_both_groups(engine, known, kind):
    names = MIXED[: 6 if kind == "erratic" else None]  # its steps are many, and short
    async with (Ahead if kind == "ahead" else Scripted)(engine.url, kind, known.script) as drafter:
        answers = await known.replay(drafter, names)
    assert groups_with_drafts(drafter, names, answers) == {*GROUPS}


async def test_steps_without_drafts_are_as_narrow_as_without_the_plugin(engine, known, setup):
    async with Whole(engine.url, known, without=["hot", "short"]) as drafter:
        await asyncio.gather(drafter.ask("short", 0), drafter.ask("hot", 1))
        await drafter.all_closed()
    assert {verdict.step.width for verdict in drafter.steps} == {1 + setup.head * heads.STEPS}
    assert bool(drafter.local_accepted["hot"]) == setup.head


async def test_a_group_is_padded_to_the_others_width_but_not_past_the_context(engine, known):
    start = len(known.bodies["last"]["input_ids"])
    async with Whole(engine.url, known, without=["last"]) as drafter:

        def steps_of_last():
            """The tokens that had KV, and the width."""
            commits = ((v.commits[0], v.step.width) for v in drafter.steps)
            return [
                (start + c.position - 1, width)
                for c, width in commits
                if not replica_of(c.sequence)
            ]

        async with asyncio.timeout(300):
            while not any(width == 8 for _, width in steps_of_last()):
                short = asyncio.create_task(drafter.ask("last", 0))
                while not short.done():
                    await drafter.ask("long", 1)
                await short
                await drafter.all_closed()
    assert all(length + width <= CONTEXT for length, width in steps_of_last())


async def test_the_target_says_that_it_never_waits_and_does_not(engine, known):
    """Any other patient target would sit out a long wait for the first draft."""
    with engine.patience.for_all():
        async with Scripted(engine.url, "silent") as drafter:
            await known.replay(drafter, ["short", "r0"])
    assert NEVER_WAITS in drafter.hello.capabilities
    assert max(verdict.step.waited for verdict in drafter.steps) < patience.SECONDS / 2


def test_control_messages_still_reach_every_group_once(engine):
    assert len(engine.settings()["internal_states"]) == len(GROUPS)


async def test_a_fault_in_one_group_ends_speculation_in_both(engine, known):
    """For good, so this is the last test."""
    async with (
        Whole(engine.url, known) as sound,
        Whole(engine.url, known, limit=sabotage.LIMITS["plan"]) as saboteur,
    ):
        await asyncio.gather(sound.ask("hot", 0), saboteur.ask("r0", 1))
        async with asyncio.timeout(60):
            while not sound.refusals:
                await asyncio.sleep(0.05)
        await asyncio.gather(*(sound.ask("r0", group) for group in GROUPS))
    assert {error.code for error in sound.refusals} == {"disabled"}
    assert engine.metric("spectre_plugin_faults_total") == 1

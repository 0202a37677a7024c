"""On top of the engine's own drafter: a tiny EAGLE3 head, a tiny MTP layer, and STANDALONE."""

import json
import random
from collections import Counter

import pytest

from spectre.engine_patches.protocol import Draft
from tests.engine.miniature import families, heads, late_device, sabotage, sessions
from tests.engine.miniature.checks import Ahead, Following, HardCases, fault_turns_speculation_off
from tests.engine.miniature.conftest import CRAMPED, LIMITS
from tests.engine.miniature.distribution import p_value
from tests.engine.miniature.heads import HOT_ONLY, STEPS
from tests.engine.miniature.traffic import CONTEXT, Known, mixed, prompt, request
from tests.engine.scripted import KINDS, Scripted
from tests.engine.servers import STACKED, Engine, gpus

PLAIN = (), {}
LATE = ("--page-size", 16), sabotage.AS_ON_A_GPU  # which has the overlap scheduler
HOST_LENGTHS = ("--page-size", 16), sabotage.AS_ON_A_GPU | {sabotage.HOST_LENGTHS: "1"}


@pytest.fixture(scope="module")
def stacked(llama, new_log, tmp_path_factory):
    """Starts the tiny Llama, or for MTP another model, with that drafter."""

    def stacked(kind, device, *flags, env=None):
        folder = tmp_path_factory.mktemp(kind)
        make = getattr(heads, kind)
        model, theirs = make(folder) if kind == "mtp" else make(llama / "model", folder)
        env = STACKED | sabotage.environment(folder) | device[1] | (env or {})
        flags = *theirs, *LIMITS, "--chunked-prefill-size", 64, *device[0], *flags
        return Engine(model, *flags, log=new_log(kind), env=env)

    return stacked


@pytest.fixture(scope="module")
def known(reference):
    return Known(reference, mixed(128))


def steps_of(drafter):
    return [commit for verdict in drafter.steps for commit in verdict.commits]


class TestStandaloneOnALateDevice(HardCases):
    @pytest.fixture(scope="class")
    @classmethod
    def log(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("steps") / "log"

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, stacked, log):
        flags = *CRAMPED, sessions.FLAG, "--enable-custom-logit-processor"
        with stacked("standalone", LATE, *flags, env={late_device.LOG: str(log)}) as engine:
            yield engine.wait()

    @pytest.fixture(scope="class")
    @classmethod
    def long(cls, reference):
        return Known(reference, {"r": request(prompt(random.Random(5), 9), 200, ignore_eos=True)})

    async def commits(self, drafter, known):
        async with drafter:
            await known.replay(drafter)
        return steps_of(drafter)

    async def test_without_drafts_every_step_is_the_engines_own(self, engine, long):
        silent = Scripted(engine.url, "silent")
        commits = await self.commits(silent, long)
        assert (silent.hello.local_length, silent.hello.widths) == (STEPS, (STEPS + 1, 8, 16))
        assert {verdict.step.width for verdict in silent.steps} == {STEPS + 1}
        assert {(each.verified, each.local_verified) for each in commits} == {(0, STEPS)}
        assert all(each.local_right == len(each.tokens) - 1 for each in commits)
        assert 1.5 < 200 / len(commits) < STEPS

    async def test_a_draft_that_does_not_override_never_costs_a_token(self, engine, long):
        alone = await self.commits(Scripted(engine.url, "silent"), long)
        misled = await self.commits(Following(engine.url, long.script, 0, misled=True), long)
        assert [each.tokens for each in misled[:20]] == [each.tokens for each in alone[:20]]

    async def test_a_long_draft_goes_on_where_the_local_one_was_right(self, engine, long):
        commits = (await self.commits(Following(engine.url, long.script, 15), long))[:-3]
        extended = [each for each in commits if each.local_right == STEPS]
        others = [each for each in commits if each.local_right < STEPS]
        assert max(len(each.tokens) for each in extended) == 16
        assert all(len(each.tokens) == 1 + max(STEPS, each.verified) for each in extended)
        assert others and all(each.verified <= each.local_right for each in others)

    async def test_the_local_draft_is_scored_though_it_was_overridden(self, engine, long):
        drafter = Following(engine.url, long.script, 0, misled=True, overrides=b"\1")
        commits = (await self.commits(drafter, long))[:190]
        assert sum((len(each.tokens), each.local_verified) == (1, 0) for each in commits) > 180
        assert 0.4 < sum(each.local_right for each in commits) / len(commits) < 0.95

    async def test_a_gateway_that_knows_of_no_local_drafter_is_not_waited_for(
        self, engine, long, monkeypatch
    ):
        monkeypatch.setattr("spectre.engine_patches.protocol.LOCAL_DRAFTS", "something else")

        class Stalling(Scripted):
            patient = False

            def _drafts(self, sequence):
                return [Draft(sequence, 0, (), wait=1.0)]

        drafter = Stalling(engine.url, "right", long.script)
        commits = await self.commits(drafter, long)
        assert sum(verdict.step.waited > 0.09 for verdict in drafter.steps) < len(commits) / 2

    @pytest.mark.skipif(gpus() > 0, reason="it stands in for a GPU")
    async def test_no_step_is_read_before_the_next_is_launched(self, engine, long, log):
        log.write_text("")
        drafter = Ahead(engine.url, "right", long.script)
        drafter._id = "impatient"
        await self.commits(drafter, long)
        steps = [json.loads(line) for line in log.read_text().splitlines()]
        assert len(steps) > 10
        assert all(step["overlapped"] for step in steps if step["mode"] != "EXTEND")

    async def test_sampled_answers_have_the_stock_distribution(self, engine, reference):
        params = {"temperature": 0.7, "min_p": 0.4, "frequency_penalty": 1.0}
        body = request([[40, 41, 42]] * 600, 5, ignore_eos=True, **params)
        theirs = [answer["output_ids"] for answer in reference.post("/generate", body)]
        likeliest = [list(answer) for answer, _ in Counter(map(tuple, theirs)).most_common()]
        async with Scripted(engine.url, "right", {("s", (40, 41, 42)): likeliest}) as drafter:
            ours = [answer["output_ids"] for answer in await drafter.generate("s", body)]
        assert drafter.accepted["s"] > 300
        assert p_value(ours, theirs) > 1e-6

    async def test_a_seed_fixes_the_answer_whoever_drafts(self, engine):
        body = request([40, 41, 42], 40, temperature=0.9, top_k=5, sampling_seed=3, ignore_eos=True)
        async with Scripted(engine.url, "silent") as recorder:
            plain = (await recorder.generate("s", body))["output_ids"]
            await recorder.all_closed()
        assert engine.post("/generate", body)["output_ids"] == plain
        for kind in KINDS:
            async with Scripted(engine.url, kind, recorder.answers) as drafter:
                assert (await drafter.generate("s", body))["output_ids"] == plain

    def test_a_custom_logit_processor_sees_every_token(self, engine):
        from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

        body = request([1, 2, 3], 30, custom_params={"token_ids": list(range(250))})
        body["custom_logit_processor"] = DisallowedTokensLogitsProcessor.to_str()
        assert min(engine.post("/generate", body)["output_ids"]) >= 250

    async def test_a_fault_leaves_the_local_drafter_running(self, engine, known):
        await fault_turns_speculation_off(engine, known, "plan")
        answer = engine.post("/generate", request([1, 2, 3], 60, ignore_eos=True))
        assert answer["meta_info"]["spec_accept_length"] > 1.5


CASES = {
    "standalone": ("standalone", PLAIN),
    "standalone-host-lengths": ("standalone", HOST_LENGTHS),
    "eagle3": ("eagle3", PLAIN),
    "eagle3-late": ("eagle3", LATE),
    "mtp": ("mtp", PLAIN),
    "mtp-late": ("mtp", LATE),
}


@pytest.mark.parametrize("case", CASES, scope="class")
class TestEachDrafter:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, case, stacked):
        with stacked(*CASES[case]) as engine:
            yield engine

    @pytest.fixture(scope="class")
    @classmethod
    def stock(cls, case, engine, reference, new_log):
        if not case.startswith("mtp"):
            yield reference
            return
        model = engine._command[engine._command.index("--model-path") + 1]
        with Engine(model, *LIMITS, log=new_log("stock")) as stock:
            yield stock

    async def test_answers_equal_stocks(self, engine, stock):
        known = Known(stock, mixed(27))
        for kind in (*KINDS, "ahead"):
            drafter = (Ahead, "right") if kind == "ahead" else (Scripted, kind)
            async with drafter[0](engine.wait().url, drafter[1], known.script) as drafter:
                await known.replay(drafter)
            assert sum(drafter.verified.values()) > 50
            assert (sum(drafter.accepted.values()) > 50) == (kind != "wrong")

    async def test_the_local_drafter_is_as_good_after_our_drafts(self, case, engine, stock):
        """Its KV and hidden state have to follow runs that it did not draft, and longer ones."""
        rand, hot = random.Random(1), {} if case.startswith("standalone") else HOT_ONLY
        bodies = {f"r{n}": request(prompt(rand, 6), 120, ignore_eos=True, **hot) for n in range(3)}
        known, rights = Known(stock, bodies), []
        for length, misled in ((0, True), (6, False)):
            drafter = Following(engine.wait().url, known.script, length, misled, b"\1" * 7)
            async with drafter:
                for name in bodies:
                    await known.replay(drafter, [name])
            first = min(each.sequence for each in steps_of(drafter))
            places = {(each.sequence - first, each.position): each for each in steps_of(drafter)}
            rights.append({at: each.local_right > 0 for at, each in places.items() if at[1] < 118})
        token_by_token, in_runs = rights
        assert in_runs.items() <= token_by_token.items()
        assert set(in_runs.values()) == {False, True}

    def test_a_prompt_may_be_as_long_as_without_the_plugin(self, engine, stock):
        known = Known(stock, {"r": request([7] * (CONTEXT - 13), 8, ignore_eos=True)})
        known.check("r", engine.wait().post("/generate", known.bodies["r"]))


async def test_a_recurrent_model_keeps_the_local_width(new_log, tmp_path):
    model = families.save("qwen3-next", tmp_path / "target")
    _, flags = heads.eagle3(model, tmp_path / "head")
    with (
        Engine(model, *LIMITS[:2], log=new_log("stock")) as stock,
        Engine(model, *flags, *LIMITS[:2], log=new_log("recurrent"), env=STACKED) as engine,
    ):
        known = Known(stock, mixed(9))
        for kind in ("right", "erratic"):
            async with Scripted(engine.wait().url, kind, known.script) as drafter:
                await known.replay(drafter)
            assert drafter.hello.widths == (STEPS + 1,)
            assert sum(drafter.accepted.values()) > 0

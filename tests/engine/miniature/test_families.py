"""Each family of models as a target: stock equals transformers, and the plugin equals stock."""

import asyncio
import functools
import itertools
import random
import secrets

import pytest
import torch

from spectre.engine_patches.protocol import Draft
from tests.engine.miniature import families, sabotage, sessions
from tests.engine.miniature.checks import Ahead
from tests.engine.miniature.families import FAMILIES, RECURRENT, WINDOW
from tests.engine.miniature.models import SIZES
from tests.engine.miniature.traffic import CONTEXT, Known, prompt, request
from tests.engine.scripted import KINDS, Scripted
from tests.engine.servers import PLUGIN, Engine

CHUNK = 64  # tokens in a chunk of a prefill, and between two checkpoints of recurrent state
FLAGS = (
    *("--context-length", CONTEXT, "--max-running-requests", 16, "--max-mamba-cache-size", 128),
    *("--mamba-track-interval", CHUNK, "--max-total-tokens", 1536),  # so that slots are reused
)
# By default a sliding-window pool takes slots back only every 128 tokens.
ENVIRONMENT = {"SGLANG_SWA_EVICTION_INTERVAL": "4"}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family, tmp_path_factory):
    return families.save(family, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reference(family, model, new_log):
    """It reads every prompt whole, so that its answers owe nothing to the prefix cache."""
    with Engine(model, *FLAGS, "--disable-radix-cache", log=new_log(f"{family}-stock")) as engine:
        yield engine


@pytest.fixture(scope="class")
def engine(request, family, model, reference, new_log, tmp_path_factory):
    flags, env = request.cls.flags, request.cls.env
    flags = *PLUGIN, *FLAGS, sessions.FLAG, "--chunked-prefill-size", CHUNK, *flags
    env = ENVIRONMENT | sabotage.environment(tmp_path_factory.mktemp("plugin")) | (env or {})
    with Engine(model, *flags, log=new_log(f"{family}-{request.cls.__name__}"), env=env) as engine:
        yield engine.wait()


@pytest.fixture(scope="module")
def known(reference):
    """Answers that cross the window and a checkpoint, after prompts of one to three chunks."""
    rand = random.Random(0)
    lengths = 1, 5, WINDOW - 3, WINDOW + 1, CHUNK - 5, CHUNK, CHUNK + 40, 2 * CHUNK + 30
    bodies = {
        f"r{length}": request(prompt(rand, length), WINDOW + 8, logprobs=True, ignore_eos=True)
        for length in lengths
    }
    return Known(reference, bodies)


@pytest.fixture(scope="module")
def long(reference):
    return Known(
        reference, {"long": request([1, 2, 3], CHUNK + 20, logprobs=True, ignore_eos=True)}
    )


def test_stock_agrees_with_transformers(family, known):
    """The plugin and its reference share the CPU platform's kernels. This shares nothing."""
    model = families.build(family)
    for name, answer in known.answers.items():
        ids, output = known.bodies[name]["input_ids"], answer["output_ids"]
        with torch.no_grad():
            logits = model(torch.tensor([ids + output])).logits[0, len(ids) - 1 : -1]
        best = logits.log_softmax(-1).max(-1)
        assert output == best.indices.tolist()
        logprobs = [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]
        assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
    tokens = {token for answer in known.answers.values() for token in answer["output_ids"]}
    assert len(tokens) > 50  # a model that repeats itself would hide a wrong context


def scripted(engine, kind, script):
    return (Ahead if kind == "ahead" else Scripted)(engine.url, kind, script)


def uncached(body):
    return body | {"cache_salt": secrets.token_hex(8)}


async def post(drafter, path, body):
    """With no tag."""
    async with drafter.http.post(path, json=body) as response:
        assert response.status == 200, await response.text()
        return await response.json()


class Intermittent(Scripted):
    """Drafts four right tokens and a wrong one, then nothing for three steps, and so on."""

    def _drafts(self, sequence):
        followed = self.open[sequence]
        at = len(followed.output)
        (answer,) = self.answers[followed.name, followed.prompt]
        end = at - at % 8 + 5
        tokens = (*answer[at:end], 0) if at < end else (0,)
        # With a limit of 0 the engine takes one step, and waits for the next draft.
        return [Draft(sequence, at, tokens, len(tokens) if at < end else 0, 1.0)]


OPENING = prompt(random.Random(1), 2 * CHUNK - 20)


@pytest.fixture(scope="module")
def conversations(reference):
    """First turns that cross a checkpoint or stop around it, their script, and second turns."""
    endless = functools.partial(request, OPENING, 48, logit_bias={SIZES["eos_token_id"]: -100})
    whole = endless()
    turns = {"drafted": whole, "undrafted": whole}
    output = reference.wait().post("/generate", whole)["output_ids"]
    new = [at for at, token in enumerate(output) if token not in output[:at]]
    near = sorted(new, key=lambda at: abs(len(OPENING) + at - 2 * CHUNK))[:4]
    # Two, so that at least one nearly always falls inside a run.
    later = [at for at in new if len(OPENING) + at >= 2 * CHUNK + 16][:2]
    for name, places in {"near": near, "later": later}.items():
        assert places
        turns |= {f"{name}{at}": endless(stop_token_ids=[output[at]]) for at in places}
    firsts = Known(reference, turns)
    script = {(name, tuple(OPENING)): [output] for name in turns}
    script["undrafted", tuple(OPENING)] = [[]]
    script["drafted", tuple(OPENING)] = [output[:-3]]  # no run goes past the end of this one
    seconds = {
        name: request([*OPENING, *answer["output_ids"], 5], 8, logprobs=True, ignore_eos=True)
        for name, answer in firsts.answers.items()
    }
    return firsts, script, Known(reference, seconds)


class Cases:
    """A subclass gives the plugin's flags and variables."""

    @pytest.mark.parametrize("kind", [*KINDS, "ahead"])
    async def test_answers_equal_stock_beside_untagged_requests(self, engine, known, kind):
        others = list(known.bodies)[1::3]
        async with scripted(engine, kind, known.script) as drafter:
            answers = await asyncio.gather(
                *(post(drafter, "/generate", uncached(known.bodies[name])) for name in others),
                *(drafter.generate(name, uncached(body)) for name, body in known.bodies.items()),
            )
            await drafter.all_closed()
        for name, answer in zip([*others, *known.bodies], answers, strict=True):
            known.check(name, answer)
        accepted = sum(drafter.accepted.values())
        rejected = sum(drafter.verified.values()) - accepted
        assert (accepted > 0) == (kind != "wrong")
        assert rejected > 0 or kind == "right"
        assert any(verdict.step.batch > len(verdict.commits) for verdict in drafter.steps)

    async def test_retracted_requests_go_on_where_they_were(self, engine, long):
        async with Scripted(engine.url, "right", long.script) as drafter:
            bodies = [uncached(long.bodies["long"]) for _ in range(3)]
            running = asyncio.gather(*(drafter.generate("long", body) for body in bodies))
            due = 2
            while not running.done():
                await asyncio.sleep(0.001)
                if len(drafter.steps) >= due:
                    await post(drafter, "/pause_generation", {"mode": "retract"})
                    await post(drafter, "/continue_generation", {})
                    due = len(drafter.steps) + 4
            answers = await running
        for answer in answers:
            long.check("long", answer)
        assert any(answer["meta_info"]["num_retractions"] for answer in answers)

    async def test_steps_with_and_without_drafts_alternate(self, engine, known):
        name = f"r{CHUNK - 5}"
        async with Intermittent(engine.url, "right", known.script) as drafter:
            known.check(name, await drafter.generate(name, uncached(known.bodies[name])))
            await drafter.all_closed()
        drafted = [verdict.step.width > 1 for verdict in drafter.steps]
        assert len(list(itertools.groupby(drafted))) >= 4
        assert 0 < drafter.accepted[name] < drafter.verified[name]

    @pytest.mark.parametrize("kind", ["right", "ahead"])
    async def test_a_second_turn_reuses_what_speculation_left_in_the_cache(
        self, family, engine, conversations, kind
    ):
        """Past a stop inside an accepted run, KV and recurrent state have run ahead."""
        firsts, script, seconds = conversations
        overlap = not engine.settings()["disable_overlap_schedule"]
        # Without overlap, SGLang takes no checkpoints of recurrent state during an answer.
        prompt_only = ("near",) if overlap else ("near", "later")
        async with scripted(engine, kind, script | seconds.script) as drafter:
            for name, body in firsts.bodies.items():
                salt = uncached({})
                firsts.check(name, await drafter.generate(name, body | salt))
                await drafter.all_closed()
                if kind == "right":
                    assert (drafter.accepted[name] > 0) == (name != "undrafted")
                answer = await drafter.generate(name, seconds.bodies[name] | salt)
                seconds.check(name, answer)
                least = len(OPENING) if name.startswith("near") else 2 * CHUNK
                if family in RECURRENT and name.startswith(prompt_only):
                    least = CHUNK
                assert answer["meta_info"]["cached_tokens"] >= least, name
        assert sum(drafter.accepted.values()) > 0

    async def test_a_streaming_session_keeps_only_state_that_belongs_to_its_answers(
        self, family, engine, reference
    ):
        await sessions.check_turns(engine, reference, "right", drafted=family not in RECURRENT)


class TestWithCpuDefaults(Cases):
    flags, env = (), None


class TestAsOnAGpu(Cases):
    flags, env = ("--page-size", 16), sabotage.AS_ON_A_GPU


@pytest.mark.parametrize("family", ["qwen3-next"], indirect=True)
class TestWithLazyCheckpoints(TestAsOnAGpu):
    flags = (*TestAsOnAGpu.flags, "--mamba-radix-cache-strategy", "extra_buffer_lazy")

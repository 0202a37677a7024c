"""The step keeps the overlap: what the host reads and launches, on a device with streams."""

import asyncio
import itertools
import json
import random
from statistics import median_low

import pytest
import torch

from spectre.engine_patches.protocol import Draft
from tests.engine.miniature import late_device, sabotage
from tests.engine.miniature.checks import Ahead
from tests.engine.miniature.traffic import Known, mixed, prompt, request
from tests.engine.scripted import Scripted
from tests.engine.servers import gpus

pytestmark = pytest.mark.skipif(gpus() > 0, reason="it stands in for a GPU")

ATTEMPTS = 20  # where a busy machine could make every draft of a request late
EVERY_SETTING = {
    "temperature": 0.8,
    "top_p": 0.9,
    "sampling_seed": 1,
    "frequency_penalty": 0.3,
    "min_new_tokens": 60,
    "logit_bias": {"7": 1.0},
    "logprobs": True,
}


@pytest.fixture
def device(monkeypatch):
    for owner in (torch.cpu.Event, torch.cpu.Stream):  # so that `install` is undone
        for name, value in vars(owner).items():
            if not name.startswith("_"):
                monkeypatch.setattr(owner, name, value)
    return late_device.install()


def test_a_result_is_garbage_until_its_event_is_waited_for(device):
    forward, other, event = torch.cpu.Stream(), torch.cpu.Stream(), torch.cpu.Event()
    result = torch.tensor([5, 6])
    with device:
        with torch.cpu.stream(forward):
            device.launch(result)
            doubled = result * 2
            copy = doubled.to("cpu", non_blocking=True)
            event.record()
            assert copy.tolist() != [10, 12]
        with torch.cpu.stream(other):
            raced = doubled + 1
            assert doubled.tolist() != [10, 12]
            event.synchronize()
            assert copy.tolist() == doubled.tolist() == [10, 12]
            assert raced.tolist() != [11, 13]


async def test_an_early_read_fails_the_comparison_with_stock(start, reference):
    known = Known(reference, {"r": request([1, 2, 3], 12, ignore_eos=True)})
    with start("--page-size", 16, env=sabotage.AS_ON_A_GPU | {sabotage.EARLY_READ: "1"}) as engine:
        answer = engine.wait().post("/generate", known.bodies["r"])
    with pytest.raises(AssertionError):
        known.check("r", answer)


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ((), {sabotage.HOST_LENGTHS: "1"}),
        (("--scheduler-recv-interval", 3, "--enable-forward-pass-metrics"), {}),
    ],
    ids=["host-lengths", "other-readers-of-the-loop"],
)
async def test_drafts_are_taken_with_and_without_a_wait(start, reference, flags, env):
    known = Known(reference, mixed(36))
    with start("--page-size", 16, *flags, env=sabotage.AS_ON_A_GPU | env) as engine:
        for kind in (Scripted, Ahead):
            async with kind(engine.wait().url, "right", known.script) as drafter:
                await known.replay(drafter)
            assert sum(drafter.accepted.values()) > 0


class Once(Scripted):
    """Sends each whole answer as one draft, and never asks to wait."""

    patient = False  # a wait would end the overlap

    def _drafts(self, sequence):
        followed = self.open[sequence]
        if followed.output:
            return []
        (answer, *_) = self.answers[followed.name, followed.prompt]
        return [Draft(sequence, 0, tuple(answer), 2)]


@pytest.fixture(scope="class")
def counted(start, tmp_path_factory):
    """A function that runs requests, and returns the counts of their decode steps."""
    log = tmp_path_factory.mktemp("counts") / "log"
    env = sabotage.AS_ON_A_GPU | {late_device.LOG: str(log)}
    roomy = "--max-total-tokens", 32768, "--chunked-prefill-size", 4096
    with start("--page-size", 16, *roomy, env=env) as engine:

        async def counted(drafter, body, mode):
            """Repeats them if the drafts came too late for many steps to be of this mode."""
            for _ in range(ATTEMPTS):
                log.write_text("")
                await drafter.generate("r", body)
                await drafter.all_closed()
                lines = log.read_text().split("\n")[:-1]
                steps = [step for step in map(json.loads, lines) if step["mode"] != "EXTEND"]
                size = len(body["input_ids"])
                if sum((step["mode"], step["batch"]) == (mode, size) for step in steps) >= 9:
                    return steps
            pytest.fail(f"too few {mode} steps")

        counted.url = engine.wait().url
        yield counted


class TestCounts:
    @pytest.mark.parametrize("settings", [{}, EVERY_SETTING], ids=["greedy", "every-setting"])
    async def test_a_step_takes_as_many_operations_and_reads_at_8_as_at_128(
        self, counted, settings
    ):
        usual = {}
        for size in (8, 128):
            body = request([[1, 2, 3]] * size, 100, ignore_eos=True, **settings)
            async with Scripted(counted.url, "silent") as recorder:
                plain = await counted(recorder, body, "DECODE")
            async with Once(counted.url, "right", recorder.answers) as drafter:
                drafted = await counted(drafter, body, "TARGET_VERIFY")
            assert all(step["overlapped"] for step in plain + drafted)
            for mode, steps in (("DECODE", plain), ("TARGET_VERIFY", drafted)):
                full = [step for step in steps if (step["mode"], step["batch"]) == (mode, size)]
                # Over two steps, since the penalties copy their sizes out at every other one. The
                # median, since a step costs more when the batch has just changed.
                usual[size, mode] = [
                    median_low(one[count] + two[count] for one, two in itertools.pairwise(full))
                    for count in ("operations", "reads")
                ]
        for mode in ("DECODE", "TARGET_VERIFY"):
            assert usual[8, mode] == usual[128, mode]
            assert min(usual[8, mode]) > 0

    async def test_a_grammar_keeps_the_overlap(self, counted):
        body = request([[1, 2, 3]], 200, regex="[a-m]{150}")
        async with Scripted(counted.url, "silent") as recorder:
            plain = await counted(recorder, body, "DECODE")
        async with Once(counted.url, "right", recorder.answers) as drafter:
            drafted = await counted(drafter, body, "TARGET_VERIFY")
        assert drafter.accepted["r"] > 0
        assert all(step["overlapped"] for step in plain + drafted)

    async def test_the_host_waits_for_a_step_when_a_gateway_asks(self, counted):
        body = request([[1, 2, 3]], 200, ignore_eos=True)
        async with Scripted(counted.url, "silent") as recorder:
            await counted(recorder, body, "DECODE")
        async with Scripted(counted.url, "right", recorder.answers) as drafter:
            assert not all(
                step["overlapped"] for step in await counted(drafter, body, "TARGET_VERIFY")
            )


class Deferred(Scripted):
    """Answers each verdict with `size` right tokens, once `ready` has returned."""

    def __init__(self, url, script, ready, size, wait):
        self.patient = wait > 0
        super().__init__(url, "right", script)
        self._ready, self._size, self._wait, self._tasks = ready, size, wait, []

    def _drafts(self, sequence):
        followed = self.open[sequence]
        (answer,), at = self.answers[followed.name, followed.prompt], len(followed.output)

        async def send():
            await self._ready(at)
            tokens = tuple(answer[at : at + self._size])
            self.link.send((Draft(sequence, at, tokens, wait=self._wait),))

        self._tasks.append(asyncio.create_task(send()))
        return []

    async def __aexit__(self, *details):
        for task in self._tasks:
            task.cancel()
        await super().__aexit__(*details)


@pytest.fixture(scope="class")
def engine(start):
    with start("--page-size", 16, env=sabotage.AS_ON_A_GPU | {late_device.PACE: "0.25"}) as e:
        yield e.wait()


@pytest.fixture(scope="class")
def known(reference):
    return Known(reference, {"r": request(prompt(random.Random(0), 5), 30, ignore_eos=True)})


class TestSlowSteps:
    """One draft in time is enough to pass, and an engine at fault takes none in any attempt."""

    async def test_a_draft_that_comes_during_a_step_is_verified_in_the_next(self, engine, known):
        """It has a token for the step in flight and one for the next, and is used up after that."""
        for _ in range(ATTEMPTS):
            async with Deferred(
                engine.url, known.script, lambda _: asyncio.sleep(0.05), 2, 0
            ) as late:
                await known.replay(late)
            if late.accepted["r"]:
                break
        assert late.accepted["r"] > 0
        assert not any(verdict.step.waited for verdict in late.steps)

    async def test_finished_tokens_do_not_sit_out_a_wait(self, engine, known):
        """The drafter answers a verdict only once the client has its tokens."""
        received = 0

        async def streamed(count):
            while received < count:
                await asyncio.sleep(0.01)

        async with Deferred(engine.url, known.script, streamed, 1, 1.0) as drafter:
            body = known.bodies["r"] | {"stream": True}
            async with drafter.http.post("/generate", json=body, headers=drafter.headers("r")) as r:
                async for line in r.content:
                    if line.startswith(b"data: {"):
                        received = json.loads(line[6:])["meta_info"]["completion_tokens"]
            await drafter.all_closed()
        verified = [verdict.commits[0].verified for verdict in drafter.steps if verdict.commits]
        assert (1, 1) in itertools.pairwise(verified)

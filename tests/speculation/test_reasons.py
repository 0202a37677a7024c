"""Each state in which a sequence has no drafts is named."""

import pytest

from spectre.engine_patches.protocol import Commit, Step, Verdict
from spectre.gateway.speculation.messages import CallFailed, Settings, TailCapacity
from spectre.gateway.speculation.planner import Planner
from tests.speculation.test_controller import Listing, drafted, offers, opened, start, verdict
from tests.speculation.world import Script, World


def step(position, max_width=0):
    return Verdict(commits=(Commit(1, position, (50,)),), step=Step(0.02, 1, 1, 1, 0, max_width))


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([], "prefilling"),
        ([drafted(1, 10)], None),
        ([drafted(1)], "no_guess"),
        ([drafted(1, 100)], "no_guess"),
        ([CallFailed(1, rejected=True)], "rejected"),
        ([offers()], "no_drafter"),
        ([offers(TailCapacity("a", max_sequences=0))], "no_seat"),
        ([offers(TailCapacity("a", busy=True))], "tail_busy"),
        ([step(0, max_width=1)], "batch_too_large"),
        ([drafted(1, 10), verdict(0, *range(20))], "late"),
        ([drafted(1, 10), verdict(0, *range(20)), verdict(20, 5, verified=1)], None),
    ],
)
def test_the_reason(events, reason):
    controller = start("parallel")
    for event in (opened(), *events):
        controller.handle(event)
        controller.learn()
    assert controller.without_drafts() == ({reason: 1} if reason else {})


@pytest.mark.parametrize(("tails", "reason"), [((), "no_match"), (("a",), "no_drafter")])
def test_the_lookup_is_blamed_only_where_the_model_has_no_tail(tails, reason):
    planner = Planner(Settings())
    planner.configure(Settings(), tails)
    controller = Listing(planner, vocab_size=100)
    controller.handle(opened())
    assert controller.without_drafts() == {reason: 1}


@pytest.mark.parametrize("streams", [2, 32])
@pytest.mark.parametrize(("acceptance", "reason"), [(0.02, "not_worth_it"), (0.9, None)])
def test_the_reason_in_a_steady_state(streams, acceptance, reason):
    world = World("auto", step=lambda rows: 0.02 + 0.0004 * rows, call=lambda n: 0.001 * n)
    controller, seen = world.controller, []

    def note(_):
        if len(controller.sequences) == streams:
            seen.append(controller.without_drafts())

    world.watchers.append(note)
    world.run([Script(400, acceptance, seed) for seed in range(streams)])
    assert seen[-1] == ({reason: streams} if reason else {})

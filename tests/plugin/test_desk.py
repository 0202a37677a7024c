"""Rank 0's books: drafts by position, the capped wait, and what each link may see."""

import gc
import weakref

import pytest

from spectre.engine_patches.protocol import Closed, Draft, Opened, Step
from spectre.engine_patches.sglang_plugin.desk import Desk
from spectre.engine_patches.sglang_plugin.sequence import sequence_of
from tests.speculation.world import NONSENSE, Req


def following(output=(10, 11), length=50):
    desk, req = Desk(0, max_width=5), Req("r", length)
    for gateway in ("gateway", "other"):
        desk.link_changed(gateway, 0)
    desk.open(req)
    sequence_of(req).output.extend(output)
    desk.commit([(sequence_of(req), list(output), 0)], Step(0.1, 1, 1, 1), now=100.0)
    return desk, req


@pytest.mark.parametrize(
    ("draft", "verified"),
    [
        (Draft(1, 2, (12, 13)), (12, 13)),
        (Draft(1, 0, (10, 11, 12)), (12,)),
        (Draft(1, 0, (10, 99, 12)), None),
        (Draft(1, 0, (10, 11)), None),
        (Draft(1, 3, (13,)), None),
        (Draft(1, 2, (12, 13), limit=1), (12,)),
        (Draft(1, 2, (1, 2, 3, 4, 5, 6)), (1, 2, 3, 4)),
        (Draft(1, 1, (11, 12, 13, 14), limit=1, limits=(3, 2)), (12, 13)),
        (Draft(1, 1, (11, 12, 13, 14), limit=1, limits=(3,)), (12,)),
        (Draft(2, 2, (12,)), None),
    ],
)
def test_a_draft_is_lined_up_against_what_was_committed(draft, verified):
    desk, _ = following()
    desk.offer("gateway", [draft])
    assert dict(desk.plan()) == ({"r": (2, verified)} if verified else {})


def test_a_draft_leaves_room_for_the_steps_own_token():
    desk, _ = following(length=4)
    desk.offer("gateway", [Draft(1, 2, (12, 13))])
    assert dict(desk.plan()) == {"r": (2, (12,))}


def test_a_link_neither_hears_of_nor_drafts_for_anothers_requests():
    desk, _ = following()
    desk.open(Req("untagged", 50, tag=""))
    desk.offer("other", [Draft(1, 2, (12,))])
    assert (list(desk.outbox), dict(desk.plan()), desk.following) == (["gateway"], {}, 1)


def test_the_wait_is_capped_and_a_frozen_drafter_costs_only_one():
    desk, req = following()
    desk.offer("gateway", [Draft(1, 0, (), wait=3600)])
    assert desk.patience(100.0) == pytest.approx(0.4)
    assert desk.patience(100.5) == 0
    desk.commit([(sequence_of(req), [], 0)], None, now=101.0)
    assert desk.patience(101.0) == 0


def test_a_draft_that_is_not_worth_verifying_is_not_waited_on():
    desk, _ = following()
    desk.offer("gateway", [Draft(1, 2, (12,), wait=1, limits=(0,))])
    assert (desk.patience(100.0), dict(desk.plan())) == (0, {})


def test_a_new_link_is_told_the_answer_so_far():
    desk, _ = following()
    desk.link_changed("gateway", 1)
    (message,) = desk.outbox["gateway"]
    assert isinstance(message, Opened)
    assert (message.prompt, message.output) == ((NONSENSE - 1,), (10, 11))


def test_nothing_of_a_finished_request_is_kept():
    desk, req = following(length=2)
    alive = weakref.ref(req)
    del req
    desk.sweep()
    gc.collect()
    assert alive() is None
    assert desk.outbox["gateway"][-1] == Closed(sequence=1, reason="length")

"""Which tail a sequence is drafted on."""

from spectre.gateway.speculation.messages import Settings, TailCapacity
from spectre.gateway.speculation.placement import place
from spectre.gateway.speculation.planner import Planner
from spectre.gateway.speculation.sequence import Track


def planner_knowing(**tails):
    """Each tail's acceptance, and its seconds a token."""
    planner = Planner(Settings())
    planner.step_time.observe(1, 0.1)
    for name, (acceptance, seconds) in tails.items():
        for at in range(200):
            planner.tail(name).acceptance.observe(at % 10 < 10 * acceptance)
        planner.tail(name).time.observe(1, 4, 4 * seconds)
    return planner


ALIKE = {"a": (0.7, 0.01), "b": (0.7, 0.01)}


def placed(tracks, planner, *offers):
    for track in tracks:
        track.unsettled = 0
    place(tracks, {offer.tail: offer for offer in offers}, planner)
    return [track.tail for track in tracks]


def on(tail, sequence=1, **fields):
    return Track(sequence, [], tail=tail, warm=tail is not None, **fields)


def test_a_sequence_stays_with_its_prefix_though_another_replica_is_emptier():
    tracks = [on("a", n) for n in range(3)]
    assert (
        placed(tracks, planner_knowing(**ALIKE), TailCapacity("a"), TailCapacity("b")) == ["a"] * 3
    )
    assert all(track.warm for track in tracks)


def test_it_moves_when_its_tail_is_busy_or_gone_and_starts_cold():
    for offers in ([TailCapacity("a", busy=True), TailCapacity("b")], [TailCapacity("b")]):
        track = on("a")
        assert placed([track], planner_knowing(**ALIKE), *offers) == ["b"]
        assert not track.warm
    both = TailCapacity("a", busy=True), TailCapacity("b", busy=True)
    assert placed([on("a")], planner_knowing(**ALIKE), *both) == ["a"]


def test_the_most_accepted_tokens_a_second_win_over_the_best_guesser_and_the_fastest():
    planner = planner_knowing(wise=(0.9, 0.2), quick=(0.3, 0.001), good=(0.8, 0.01))
    assert placed([on(None)], planner, *map(TailCapacity, planner.tails)) == ["good"]


def test_a_sequence_that_its_drafter_guesses_badly_tries_another():
    planner, tracks = planner_knowing(a=(0.8, 0.01), b=(0.7, 0.01)), [on("a", 1), on("a", 2)]
    tracks[1].acceptance["a"] = type(planner.tail("a").acceptance)(32, right=3, judged=30)
    assert placed(tracks, planner, TailCapacity("a"), TailCapacity("b")) == ["a", "b"]


def test_a_new_drafter_gets_tried():
    assert placed(
        [on(None)], planner_knowing(a=(0.9, 0.01)), TailCapacity("a"), TailCapacity("new")
    ) == ["new"]


def test_a_draining_tail_keeps_its_sequences_and_takes_no_more():
    tracks = [on("a", 1), on(None, 2)]
    assert placed(tracks, planner_knowing(**ALIKE), TailCapacity("a", draining=True)) == ["a", None]


def test_the_oldest_keep_the_seats_and_the_cache_room():
    planner = planner_knowing(**ALIKE)
    for offer in (TailCapacity("a", max_sequences=2), TailCapacity("a", tokens=250)):
        tracks = [on("a", n, prompt_tokens=100) for n in range(3)]
        assert placed(tracks, planner, offer) == ["a", "a", None]
        assert placed(tracks[1:], planner, offer) == ["a", "a"]


def test_a_conversations_turns_meet_on_one_replica_and_conversations_spread():
    planner, offers = planner_knowing(**ALIKE), (TailCapacity("a"), TailCapacity("b"))
    homes = [placed([on(None, n, affinity=n % 20)], planner, *offers)[0] for n in range(40)]
    assert homes[:20] == homes[20:]
    assert set(homes) == {"a", "b"}

import pytest
from msgspec.structs import replace

from spectre.gateway.simulation import predict, sweeps
from spectre.gateway.simulation.answers import answers
from spectre.gateway.simulation.predict import Fleet, simulate
from spectre.gateway.simulation.sweeps import NO_GAIN, Sweeps
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.speculation.lookup import Lookup
from spectre.gateway.speculation.messages import Settings
from spectre.gateway.speculation.profile import CallTime, Profile
from spectre.gateway.speculation.profiling import measured_profile
from tests.speculation.world import World

FLAT = Profile(step_ms={1: 100}, call_ms={1: CallTime(4, 8)}, acceptance=0.75)


def first_choice(answer, at):
    return answer.draft(DraftRequest.of(1, answer.tokens[:at], 1, at)).tokens[0]


def test_times_are_interpolated_and_go_on_at_the_last_slope():
    profile = replace(FLAT, step_ms={2: 100, 4: 120, 8: 200})
    assert [profile.step(rows) for rows in (1, 3, 8, 16)] == pytest.approx([0.1, 0.11, 0.2, 0.36])


@pytest.mark.parametrize(("acceptance", "copied"), [(0.75, 0), (0.75, 0.3), (0.4, 0.2), (0.9, 0.7)])
def test_answers_are_guessed_as_often_as_the_profile_says(acceptance, copied):
    drafted, found = [], []
    for answer in answers(acceptance, copied, 0):
        lookup = Lookup(answer.prompt, ())
        for at, token in enumerate(answer.tokens):
            drafted.append(first_choice(answer, at) == token)
            found.append(sum(run.agreed for run in lookup.commit([token])))
    assert sum(drafted) / len(drafted) == pytest.approx(acceptance, abs=0.03)
    assert sum(found) / len(found) == pytest.approx(copied, rel=0.15)  # long copies are cut short


def test_ordinary_mode_at_a_fixed_length_gives_the_papers_rate(monkeypatch):
    monkeypatch.setattr(predict, "STREAM_ROUNDS", 2000)
    outcome = simulate(FLAT, Fleet(settings=Settings("ordinary", length=4)))
    tokens = sum(0.75**depth for depth in range(5))
    assert outcome.speed_up == pytest.approx(tokens * 100 / (100 + 4 + 4 * 8 + 1), rel=0.04)


def test_it_agrees_with_the_profile_that_the_controller_learns():
    world = World("auto", step=FLAT.step, call=lambda n: FLAT.call(1, n), acceptance=0.75)
    measured = world.rate(1000) * FLAT.step(1)
    learned = measured_profile(world.planner, "tail")
    assert learned.acceptance == pytest.approx(0.75, abs=0.04)
    assert (learned.step(4), learned.call(1, 4)) == pytest.approx((0.1, 0.036), rel=0.1)
    assert predict.speed_up(learned) == pytest.approx(measured, rel=0.1)


def test_a_busy_tail_is_lent_less_and_keeps_its_budget(monkeypatch):
    monkeypatch.setattr(predict, "NATIVE_SECONDS", 10)
    idle, busy = (simulate(FLAT, Fleet(native_load=load)) for load in (0, 1))
    assert idle.slowdown is None
    assert 0.02 < busy.slowdown <= 0.1
    assert 0.97 < busy.speed_up < 0.7 * idle.speed_up


def test_a_tail_that_slows_its_target_gains_less_by_the_time_that_it_works():
    apart, beside = (simulate(replace(FLAT, interference=share), Fleet()) for share in (0, 0.2))
    assert apart.speed_up / beside.speed_up == pytest.approx(1 + 0.2 * apart.lent)
    assert apart.lent > 0.5


def test_a_gateway_that_starts_under_a_steady_batch_tries_wider_steps():
    gpu = replace(FLAT, step_ms={1: 20}, call_ms={1: CallTime(3, 2)}, widths=(1, 3, 5, 8))
    assert simulate(gpu, Fleet(tails=3, streams=8)).speed_up > 1.5


def test_every_target_of_a_fleet_gains_and_the_same_seed_gives_the_same():
    outcome = simulate(FLAT, fleet := Fleet(targets=3, tails=2, streams=2))
    assert outcome.worst_speed_up > 1.8
    assert simulate(FLAT, fleet) == outcome


def test_more_tails_are_needed_where_each_has_few_seats():
    assert Sweeps(replace(FLAT, seats=2), Fleet(streams=6)).tails_needed().found == 3
    assert Sweeps(FLAT, Fleet(streams=6)).tails_needed().found < 1
    assert Sweeps(replace(FLAT, acceptance=0), Fleet()).tails_needed().found is None


def test_the_gain_ends_at_a_delay_of_a_few_steps():
    limit = Sweeps(FLAT, Fleet()).delay_limit().found
    near, far = (simulate(FLAT, Fleet(delay_ms=limit * share)).speed_up for share in (0.4, 2))
    assert 50 < limit < 400
    assert near > NO_GAIN > far > 0.97


def test_no_gain_is_promised_at_a_batch_in_which_the_plugin_takes_no_drafts():
    gpu = replace(FLAT, call_ms={1: CallTime(3, 2)}, widths=(1, 3, 5, 8))
    assert simulate(gpu, Fleet(streams=213), length=0.3).speed_up > 1.5
    assert simulate(gpu, Fleet(streams=214), length=0.3).speed_up == pytest.approx(1, abs=0.03)


def test_a_short_run_has_the_profiles_acceptance_whatever_its_seed():
    for seed in range(3):
        answer = answers(0.75, 0, seed)[0]
        drafts = [first_choice(answer, at) for at in range(256)]
        assert sum(map(int.__eq__, drafts, answer.tokens)) == pytest.approx(192, abs=1)


def test_a_row_of_a_plan_takes_few_simulations_and_none_twice(monkeypatch):
    runs = []

    def counted(profile, fleet, length=1.0):
        runs.append((fleet, length))
        return simulate(profile, fleet, length=length)

    monkeypatch.setattr(sweeps, "simulate", counted)
    row = Sweeps(replace(FLAT, seats=1, acceptance=0.85), Fleet(streams=16))
    assert row.tails_needed().found >= 11 and row.delay_limit().found
    assert len({fleet for fleet, _ in runs}) == len(runs)
    assert sum(length for _, length in runs) <= 6

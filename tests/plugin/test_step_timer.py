"""What a step is said to take, and how late the next one is launched."""

import pytest

from spectre.engine_patches.target.step_timer import StepTimer


def test_a_step_counts_all_the_time_since_the_last_one_but_its_wait():
    timer = StepTimer()
    timer.restart(10.0)
    timer.waited(0.25)
    first, second = timer.ended(11.0, 4, 3, 12), timer.ended(11.5, 4, 1, 4)
    assert (first.seconds, first.waited, second.seconds, second.waited) == (0.75, 0.25, 0.5, 0)


def test_nothing_is_put_off_behind_a_width_that_was_never_timed():
    timer = StepTimer()
    timer.launched(0.001)
    timer.ended(0.03, 1, 1, 1)
    assert timer.slack(0.03, 1) > 0
    assert timer.slack(0.03, 3) == 0


def run(durations, launch=0.002):
    """A device that is kept a step ahead. Returns each launch's delay, and the device's idling."""
    timer, now, ends, delays, idle = StepTimer(), 0.0, durations[0], [], []
    for seconds in durations[1:]:
        delays.append(timer.slack(now, 1))
        now += delays[-1]
        timer.planned(now)
        now += launch
        timer.launched(now)
        idle.append(max(0.0, now - ends))
        now = max(now, ends)
        timer.ended(now, 1, 1, 1)
        ends = now + seconds
    return delays, idle


def test_the_launch_comes_late_in_the_running_step_and_never_after_it():
    delays, idle = run([0.030, 0.031, 0.029, 0.030] * 10)
    assert min(delays[2:]) > 0.024
    assert max(idle) == 0


def test_a_late_launch_is_not_taken_for_a_long_step():
    _, idle = run([0.030] * 10 + [0.020] * 20)
    assert idle[10] > 0
    assert idle[-10:] == pytest.approx([0] * 10)


def test_after_a_late_launch_nothing_is_put_off_until_a_step_is_timed_again():
    """Or a step's time, with our delay in it, would keep that delay going."""
    timer = StepTimer()
    timer.launch_took(0.002)
    timer.ended(0.5, 1, 1, 1)
    assert timer.slack(0.5, 1) > 0.4
    timer.came_late()
    assert timer.slack(0.5, 1) == 0
    timer.ended(0.51, 1, 1, 1)
    assert 0 < timer.slack(0.51, 1) < 0.01

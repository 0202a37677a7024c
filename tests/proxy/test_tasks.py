"""No background task dies unseen."""

import asyncio
import contextlib

import pytest
import uvloop

from spectre.gateway.failures import tasks
from spectre.gateway.proxy.metrics import Metrics


def failures(name):
    return Metrics().registry.get_sample_value("spectre_task_failures_total", {"task": name})


async def test_a_task_that_raises_is_logged_and_counted(caplog):
    async def broken():
        raise KeyError("gone")

    await asyncio.wait([tasks.spawn(broken(), "broken")])
    assert "'broken' failed" in caplog.text and "KeyError" in caplog.text
    assert failures("broken") == 1


async def test_a_cancelled_task_is_no_failure():
    task = tasks.keep_running(asyncio.Event().wait, "cancelled")
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert failures("cancelled") is None


async def test_a_task_is_restarted_until_it_returns(monkeypatch):
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 0)
    errors = [ValueError(), OSError(), MemoryError()]

    async def flaky():
        if errors:
            raise errors.pop()

    await tasks.keep_running(flaky, "flaky")
    assert (errors, failures("flaky")) == ([], 3)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_an_eager_task_starts_at_once_as_a_task_of_its_own(run):
    seen = []

    async def wait():
        seen.append(asyncio.current_task())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        return "timed out"

    async def main():
        caller = asyncio.current_task()
        task = tasks.spawn(wait(), "eager", eager=True)
        assert (seen, asyncio.current_task()) == ([task], caller)
        assert await task == "timed out"
        task = tasks.spawn(asyncio.Event().wait(), "eager", eager=True)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    run(main())

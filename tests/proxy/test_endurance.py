"""The benchmarks' checks that count, at a size that takes seconds. Nothing here is timed."""

from benchmarks.proxy import load, reloads, servers, soak
from benchmarks.proxy.users import WHOLE

# Only a request whose backend is killed under it may fail, and then it has to say so.
EXCUSED = {WHOLE, "left", "visibly cut", "status 502"}


async def test_100_reloads_under_load_lose_no_request():
    outcomes, delays = await reloads.measure(100, by_signal=True)
    assert len(delays) == 100
    assert set(outcomes) == {WHOLE}


async def test_disconnects_slow_readers_and_restarts_leave_nothing_behind():
    needed = {WHOLE, "left", "visibly cut"}
    result = await soak.measure(seconds=5, period=2, awaited=needed)
    assert result.restarts
    assert needed <= set(result.outcomes) <= EXCUSED | {"status 503"}
    assert not any(result.left_over.values()), result.left_over
    assert not result.errors


async def test_2000_open_streams_take_under_300_mb():
    with servers.workspace() as (folder, stack):
        backend = stack.enter_context(servers.backend(folder)).wait()
        gateway = stack.enter_context(servers.Gateway(folder, [backend])).wait()
        async with load.streams(gateway, 2000, step=0.5):
            assert gateway.status()["in_flight"] == 2000
            assert gateway.megabytes() < 300

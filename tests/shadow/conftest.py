import pytest

from tests.shadow.servers import Server


@pytest.fixture
async def servers():
    started = []

    async def start(**traits):
        started.append(await Server(**traits).start())
        return started[-1]

    yield start
    for each in started:
        await each.stop()


@pytest.fixture
async def target(servers):
    return await servers()


@pytest.fixture
async def tail(servers):
    return await servers()

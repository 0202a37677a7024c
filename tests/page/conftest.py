import asyncio
import os
import shutil

import pytest
from aiohttp import web

from spectre.engine_patches import protocol
from tests.proxy.conftest import engine, engines, launch, lookalikes, serve  # noqa: F401
from tests.proxy.lookalike import Lookalike
from tests.proxy.scripted import until
from tests.shadow.conftest import servers  # noqa: F401


class Stepper(Lookalike):
    """A target that reports the steps that a test dictates, on every link."""

    def __init__(self):
        super().__init__(plugin=True, model_path="/nowhere")  # no hub is asked for its tokenizer
        self.open_links, self.sent = [], 0
        self.local_length = 0  # of its own drafter, which has all that a step accepts

    async def _link(self, request):
        response = web.StreamResponse(headers={"Content-Type": protocol.LINK_CONTENT_TYPE})
        await response.prepare(request)
        fingerprint = protocol.fingerprint([self.vocabulary])
        message = protocol.EngineHello(
            versions=protocol.VERSIONS,
            fingerprint=fingerprint,
            vocab_size=100,
            widths=(1 + self.local_length, 8),
            local_length=self.local_length,
        )
        self.open_links.append(response)
        try:
            while True:
                await response.write(protocol.frame(message))
                message = protocol.Verdict()
                await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
        finally:
            self.open_links.remove(response)

    async def open(self, sequence):
        opened = protocol.Opened(tag="any", sequence=sequence, prompt=(1, 2, 3))
        await self.open_links[0].write(protocol.frame(opened))

    async def steps(self, front, count, tokens, seconds, link=0):
        """Returns once the gateway has counted them."""
        local = min(self.local_length, tokens - 1)
        commit = protocol.Commit(1, 0, (7,) * tokens, tokens - 1 - local, local, local)
        step = protocol.Step(seconds=seconds, batch=1, width=tokens, rows=tokens)
        verdict = protocol.Verdict(commits=(commit,), step=step)
        await self.open_links[link].write(protocol.frame(verdict) * count)
        self.sent += count

        async def counted():
            return await front.metric("spectre_target_steps_total") == self.sent

        await until(counted)


@pytest.fixture
async def stepper():
    target = await Stepper().start()
    yield target
    await target.stop()


@pytest.fixture
async def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse("the page's tests need chromium on PATH (on Debian: apt-get install chromium)")
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        started = await playwright.chromium.launch(executable_path=program)
        yield started
        await started.close()

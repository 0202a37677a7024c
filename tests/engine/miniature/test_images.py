"""A vision model on each engine: requests with and without an image, in one batch."""

import asyncio
import base64
import io
import random

import aiohttp
import pytest
from PIL import Image

from tests.engine.cases import ask, chat, roughly
from tests.engine.miniature import models
from tests.engine.scripted import KINDS, Scripted
from tests.engine.servers import PLUGIN, Engine, Vllm


def looking_at(seed, size):
    file = io.BytesIO()
    Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1])).save(
        file, "PNG"
    )
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return chat(parts, logprobs=True, ignore_eos=True)


CASES = {
    "square": looking_at(0, (112, 112)),
    "other-square": looking_at(1, (112, 112)),
    "wide": looking_at(2, (168, 56)),
    "text": chat("What?", logprobs=True, ignore_eos=True),
}


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def engines(request, tmp_path_factory, new_log):
    folder = models.save_qwen_vl(tmp_path_factory.mktemp("qwen-vl"))
    if request.param == "sglang":
        target = Engine(folder, *PLUGIN, log=new_log("vision"))
        stock = Engine(folder, log=new_log("vision-stock"))
    else:
        flags = "--skip-mm-profiling", "--async-scheduling"
        target = Vllm(folder, *flags, log=new_log("vision"), plugin=True)
        stock = Vllm(folder, *flags, log=new_log("vision-stock"))
    with target, stock:
        yield target.wait(), stock.wait()


async def test_answers_about_images_equal_the_stock_engines(engines):
    target, stock = engines

    async def ask_all(http, headers=lambda name: None):
        return await asyncio.gather(*(ask(http, CASES[name], headers(name)) for name in CASES))

    async with aiohttp.ClientSession(stock.url) as http:
        expected = await ask_all(http)
    assert expected[0]["choices"] != expected[1]["choices"]
    script = None
    for kind in ("silent", *KINDS):
        async with Scripted(target.url, kind, script) as drafter:
            assert await ask_all(drafter.http, drafter.headers) == roughly(expected)
            await drafter.all_closed()
        script = drafter.answers
        if kind == "right":
            assert all(drafter.accepted[name] > 8 for name in CASES)

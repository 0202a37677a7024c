"""/verify_tokens on each real engine: the one-shot form, and all that it has to refuse."""

import random

import aiohttp
import msgspec
import pytest

from spectre.engine_patches import protocol
from spectre.engine_patches.protocol import Draft, Drafts, GatewayHello, Refusal, frame
from tests.engine.cases import COUNTING, STORY
from tests.engine.servers import SMALL, snapshot

HELLO = frame(GatewayHello(versions=protocol.VERSIONS, gateway="test"))
VOCAB_SIZE = 49152


@pytest.fixture
def target(each_pair):
    return each_pair[0]


def drafting(*tokens):
    return HELLO + frame(Drafts(drafts=(Draft(1, 0, tokens),)))


def framed(body):
    return len(body).to_bytes(4, "big") + body


async def post(engine, body, content_type="application/json"):
    async with (
        aiohttp.ClientSession(engine.url) as http,
        http.post(protocol.PATH, data=body, headers={"Content-Type": content_type}) as response,
    ):
        return response.status, await response.read()


def still_serving(engine):
    assert engine.metric("spectre_plugin_faults_total") == 0
    assert engine.post(protocol.PATH, {"context_ids": [1, 2]})["accepted"] == 0


def test_one_shot_agrees_with_a_transformers_forward_pass(target):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(snapshot(SMALL), dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot(SMALL))
    for text in (COUNTING, STORY, "x"):
        context = tokenizer.encode(text)
        greedy = model.generate(
            torch.tensor([context]), do_sample=False, max_new_tokens=5, eos_token_id=VOCAB_SIZE
        )
        right = greedy[0, len(context) :].tolist()
        for kept in (0, 2, len(right)):
            draft = [token + (at == kept) for at, token in enumerate(right)]
            choices = model(torch.tensor([context + draft])).logits[0].argmax(-1)
            expected = {"accepted": kept, "next_token": int(choices[len(context) - 1 + kept])}
            body = {"context_ids": context, "draft_ids": draft}
            assert target.post(protocol.PATH, body) == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"context_ids": [1], "draft_ids": [VOCAB_SIZE]}, "token id 49152, out of the range"),
        ({"context_ids": [-1]}, "token id -1, out of the range"),
        ({"context_ids": []}, "length >= 1"),
        ({"context_ids": [1.5]}, "Expected `int`"),
        ({"context_ids": [1] * 3000}, "3000 tokens are too many"),
        ({"draft_ids": [1]}, "missing required field `context_ids`"),
    ],
)
async def test_one_shot_refuses(target, body, cause):
    status, reply = await post(target, msgspec.json.encode(body))
    assert status == 400
    assert cause in msgspec.json.decode(reply)["error"]["message"]
    still_serving(target)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (drafting(VOCAB_SIZE), "token id 49152, out of the range"),
        (drafting(5, -1), "token id -1, out of the range"),
        (drafting(*[1] * 257), "length <= 256"),
        (HELLO + (1 << 30).to_bytes(4, "big"), "over the limit"),
        (HELLO + framed(b"\xc1"), "malformed frame"),
        (HELLO + framed(b"\x80"), "malformed frame"),
        (HELLO[:-1], "the body ends inside it"),
        (HELLO + HELLO, "has only one"),
        (frame(Drafts()), "starts with a hello"),
        (frame(GatewayHello(versions=(99,), gateway="test")), "no common protocol version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_link_refuses(target, body, cause):
    _, reply = await post(target, body, protocol.LINK_CONTENT_TYPE)
    *_, last = protocol.engine_frames().feed(reply)
    assert isinstance(last, Refusal)
    assert cause in last.message
    still_serving(target)


async def test_mangled_bodies_are_answered_and_do_no_harm(target):
    rand = random.Random(0)
    forms = {
        protocol.LINK_CONTENT_TYPE: drafting(1, 300, 40000),
        "application/json": b'{"context_ids": [1, 22], "draft_ids": [333]}',
    }
    for content_type, sound in forms.items():
        for _ in range(100):
            body = bytearray(sound)
            for _ in range(rand.randint(1, 3)):
                at = rand.randrange(len(body))
                body[at : at + rand.randint(0, 2)] = rand.randbytes(rand.randint(0, 2))
            status, _ = await post(target, bytes(body), content_type)
            assert status in (200, 400)
    still_serving(target)


def test_sglangs_plugin_keeps_the_default_capacity(_pair):
    target, stock = _pair

    def capacity(engine):
        settings = engine.settings()
        running = settings["internal_states"][0]["effective_max_running_requests_per_dp"]
        return running, settings["max_total_num_tokens"]

    assert capacity(target) == capacity(stock)


async def test_without_the_flag_the_installed_plugin_adds_nothing(each_pair):
    stock = each_pair[1]
    assert (await post(stock, b"{}"))[0] == 404
    assert "spectre_" not in stock.get("/metrics")

"""A tail with another vocabulary and no chat template, and one that is made to draft by text."""

from dataclasses import replace

import aiohttp
import pytest

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.engines import openai
from spectre.gateway.engines.http import Api
from spectre.gateway.engines.probe import probe
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.vocabulary.load import load_vocabulary
from tests.engine.servers import Engine, Gateway, snapshot

GPT2 = "distilbert/distilgpt2"
QUESTION = (
    "Repeat this exactly: The old harbour lighthouse was built in 1874 by the people of the town."
)
CHAT = {"model": "target", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}


@pytest.fixture(scope="module")
def gpt2(new_log):
    with Engine(GPT2, "--context-length", 1024, log=new_log("gpt2")) as engine:
        yield engine.wait()


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session


def test_gpt2s_drafts_are_accepted_and_change_nothing(target, stock, gpt2, patient, new_log):
    body = CHAT | {"max_tokens": 24}
    expected = stock.post("/v1/chat/completions", body)["choices"]
    with Gateway(target.url, gpt2.url, mode="ordinary", log=new_log("gateway")) as gateway:
        assert gateway.wait_for_drafts().post("/v1/chat/completions", body)["choices"] == expected
        gateway.settled()
        assert gateway.metric("spectre_draft_tokens_accepted_total", source="drafter") >= 5


def test_gpt2s_logits_are_those_of_transformers(gpt2):
    """The CPU platform runs its blocks in C."""
    import torch
    from transformers import GPT2LMHeadModel

    prompt = gpt2.post("/tokenize", {"prompt": QUESTION})["tokens"]
    sampling = {"temperature": 0, "max_new_tokens": 6}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    entries = gpt2.post("/generate", body)["meta_info"]["output_token_logprobs"]
    logprobs, ids, _ = zip(*entries, strict=True)
    with torch.no_grad():
        logits = GPT2LMHeadModel.from_pretrained(snapshot(GPT2))(torch.tensor([[*prompt, *ids]]))[0]
    best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    assert list(ids) == best.indices.tolist()
    assert list(logprobs) == pytest.approx(best.values.tolist(), abs=2e-3)


async def test_the_routes_give_the_vocabulary_that_the_files_have(gpt2, session):
    engine = await probe(session, Endpoint(gpt2.url))
    local = await load_vocabulary(None, engine)
    engine.facts = replace(engine.facts, model="")
    routed = await load_vocabulary(None, engine)
    differing = {a for a, b in zip(local.pieces, routed.pieces, strict=True) if a != b}
    assert differing == {bytes([byte]) for byte in (0xC0, 0xC1, *range(0xF5, 0x100))}  # not UTF-8
    assert routed.special == local.special


async def test_by_text_a_model_drafts_its_own_answer(stock, session):
    engine = await probe(session, Endpoint(stock.url))
    prompt = await engine.tokenize(await engine.render(CHAT["messages"]))
    body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 20}}
    answer = stock.post("/generate", body)["output_ids"]
    generic = await openai.probe(Api(session, Endpoint(stock.url)), "")
    drafter, places = ByText(generic, await load_vocabulary(None, engine)), range(0, len(answer), 3)
    for place in places:
        drafter.open(place, prompt, None)
    guesses = await drafter.draft([DraftRequest.of(place, answer[:place], 4) for place in places])
    for place, guess in zip(places, guesses, strict=True):
        expected = answer[place : place + 4]
        assert list(guess.tokens[: len(expected)]) == expected

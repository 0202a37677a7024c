"""A tail with the target's fingerprint and weights, but other ids and names for a turn's ends."""

import json
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.drafters.mapped import Mapped
from spectre.gateway.engines.probe import probe
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.vocabulary.load import load_vocabulary
from tests.engine.servers import SMALL, Engine, Gateway, snapshot, until

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
NAMES = {
    "<|im_start|>": "<|spare_a|>",
    "<|im_end|>": "<|spare_b|>",
    "<file_sep>": "<|turn|>",
    "<filename>": "<|done|>",
}


def write_relative(folder):
    """The start and the end of a turn move from ids 1 and 2 to ids 5 and 6."""
    from safetensors.torch import load_file, save_file

    source = Path(snapshot(SMALL))
    weights = load_file(source / "model.safetensors")
    table = weights["model.embed_tokens.weight"]  # also the output layer
    table[[1, 2, 5, 6]] = table[[5, 6, 1, 2]]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = (source / "tokenizer.json").read_text()
    for old, new in NAMES.items():
        tokenizer = tokenizer.replace(f'"{old}"', f'"{new}"')
    (folder / "tokenizer.json").write_text(tokenizer)
    template = json.loads((source / "tokenizer_config.json").read_text())["chat_template"]
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|done|>",
        "chat_template": template.replace("im_start", "turn").replace("im_end", "done"),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": 5, "eos_token_id": 6}))
    return folder


@pytest.fixture(scope="module")
def relative(tmp_path_factory, new_log):
    with Engine(write_relative(tmp_path_factory.mktemp("relative")), log=new_log("tail")) as engine:
        yield engine.wait()


@pytest.mark.parametrize("source", ["files", "routes"])
async def test_it_drafts_the_whole_answer_only_when_its_ids_are_mapped(source, stock, relative):
    async with aiohttp.ClientSession() as session:
        ours, theirs = [await probe(session, Endpoint(server.url)) for server in (stock, relative)]
        assert ours.facts.fingerprint == theirs.facts.fingerprint
        if source == "routes":
            theirs.facts = replace(theirs.facts, model="")
        target, tail = [await load_vocabulary(None, engine) for engine in (ours, theirs)]
        assert tail.template.headers[b"<|turn|>tool"] == "user"
        prompt = await ours.tokenize(await ours.render(MESSAGES))
        body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 40}}
        answer = stock.post("/generate", body)["output_ids"]
        assert target.spell(answer[-1:]) == [b"<|im_end|>"]
        drafts = []
        for drafter in (Mapped(theirs.drafter(), target, tail), theirs.drafter()):
            drafter.open(0, prompt, None)
            (guess,) = await drafter.draft(
                [DraftRequest.of(0, answer[:1], len(answer) - 1, settled=1)]
            )
            drafts.append(list(guess.tokens))
        assert drafts[0] == answer[1:] != drafts[1]


@pytest.mark.usefixtures("patient")
def test_the_gateway_maps_the_pair_and_the_answer_is_stocks(target, stock, relative, new_log):
    body = {"model": "target", "messages": MESSAGES, "temperature": 0, "max_tokens": 24}
    with Gateway(target.url, relative.url, mode="ordinary", log=new_log("gateway")) as gateway:
        gateway.wait_for_drafts()
        until(lambda: gateway.speculation()["drafters"][0]["path"] == "mapped", "both vocabularies")
        assert "id 1 is '<|im_start|>'" in gateway.speculation()["drafters"][0]["path_reason"]
        answers = [server.post("/v1/chat/completions", body) for server in (gateway, stock)]
        assert answers[0]["choices"] == answers[1]["choices"]
        gateway.settled()
        assert gateway.metric("spectre_draft_tokens_accepted_total", source="drafter") > 0

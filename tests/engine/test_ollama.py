"""A real Ollama as a drafter, with a Modelfile whose defaults would spoil drafts."""

import os
import shutil
import subprocess
from pathlib import Path

import aiohttp
import pytest

from benchmarks.harness.servers import free_port
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.engines.base import DraftRejected
from spectre.gateway.engines.probe import probe
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.tools.demo.gguf import convert
from spectre.gateway.vocabulary.load import load_vocabulary
from tests.engine.servers import SMALL, Server, need, snapshot

COUNTING = "1, 2, 3, 4, 5, 6,"
MODELFILE = """FROM {model}
TEMPLATE "{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"
PARAMETER num_ctx 512
PARAMETER num_thread 1
PARAMETER repeat_penalty 3
PARAMETER presence_penalty 2
PARAMETER frequency_penalty 2
PARAMETER stop 8
"""


class Ollama(Server):
    ready_path = "/api/version"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory, new_log):
    program = need(shutil.which("ollama"), "ollama")
    home, port = tmp_path_factory.mktemp("ollama"), free_port()
    env = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_MODELS"] = str(home / "models")
    (home / "Modelfile").write_text(MODELFILE.format(model=convert(Path(snapshot(SMALL)))))
    with Ollama([program, "serve"], port, new_log("ollama"), env) as server:
        server.wait()
        command = [program, "create", "small", "--file", home / "Modelfile"]
        subprocess.run(command, env=os.environ | env, check=True, capture_output=True)
        yield server


@pytest.fixture
async def engine(ollama):
    async with aiohttp.ClientSession() as session:
        yield await probe(session, Endpoint(ollama.url), "auto", "small")


async def test_it_continues_a_text_whatever_the_modelfile_says(engine, ollama):
    facts = engine.facts
    assert (facts.kind, facts.model, facts.window) == ("ollama", "small:latest", 512)
    for _ in range(2):  # the second time from its cache
        completion = await engine.complete(COUNTING, 8, None)
        assert completion.text == " 7, 8, 9"
        assert (completion.usage.prompt, completion.usage.generated) == (17, 8)
        assert len(completion.pieces) == 8 and all(0.5 < p <= 1 for _, p in completion.pieces)
    assert await engine.unchanged()
    options = {"temperature": 0, "num_predict": 8}
    own = {"model": "small", "prompt": COUNTING, "raw": True, "stream": False, "options": options}
    assert ollama.post("/api/generate", own)["response"] != completion.text


async def test_a_context_past_its_window_is_refused(engine):
    with pytest.raises(DraftRejected):
        await engine.complete(COUNTING * 40, 1, None)


async def test_it_drafts_an_answer_to_its_end_in_the_targets_ids(engine):
    prompt = await engine.render([{"role": "user", "content": "Say hi."}])
    assert prompt == "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n"
    target = await load_vocabulary(snapshot(SMALL), engine)
    prompt = await target.render([{"role": "user", "content": "Say hi."}])
    drafter = ByText(engine, target)
    drafter.open(1, await target.tokenize(prompt), None)
    answer = await target.tokenize("Hello! How can I help you")
    (guess,) = await drafter.draft([DraftRequest.of(1, answer, 5)])
    assert b"".join(target.spell(guess.tokens)) == b" today?<|im_end|>"

"""A vLLM target that speculates already. tests/engine/vllm_target has real ones that do not."""

import json

import msgspec
import pytest
from aiohttp import web

from spectre.gateway.engines import vllm_metrics
from spectre.gateway.shadow import baseline, vllm_target
from spectre.gateway.tools.stream import Recording
from tests.drafters.tail import refusal_of_bias
from tests.shadow.servers import TOKENS, Server
from tests.shadow.test_baseline import baseline_in
from tests.shadow.test_live import front  # noqa: F401
from tests.shadow.test_offline import REPLY

# On each of two engines: 80 tokens decoded in 50 steps, of which 20 had a draft.
SPECULATING = "".join(
    f'vllm:{name}{{engine="{engine}",model_name="m"{more}}} {value}\n'
    for engine in (0, 1)
    for name, more, value in [
        ("generation_tokens_total", "", "8.4e+01"),
        ("time_to_first_token_seconds_count", "", 4.0),
        ("spec_decode_num_drafts_total", "", 20.0),
        ("spec_decode_num_accepted_tokens_total", "", 30.0),
        ("spec_decode_num_accepted_tokens_per_pos_total", ',position="2"', 10.0),
    ]
)
COUNTED = {
    "usage": {"completion_tokens": TOKENS + 1},
    "metrics": {"speculative_decoding": {"num_spec_steps": 5, "num_accepted_draft_tokens": 12}},
}


class Vllm(Server):
    async def _handle(self, request):
        if "Via" not in request.headers:
            match request.path:
                case "/server_info":
                    return web.Response(status=404)
                case "/metrics":
                    return web.Response(text=SPECULATING)
                case "/v1/models":
                    card = {"id": "m", "owned_by": "vllm", "max_model_len": 4096}
                    return web.json_response({"data": [card, {"id": "sql", "parent": "m"}]})
                case "/v1/completions":
                    return refusal_of_bias(await request.json(), 128)
                case "/detokenize":
                    text = self.text((await request.json())["tokens"])
                    return web.json_response({"prompt": text})
        return await super()._handle(request)


@pytest.fixture
async def target():
    server = await Vllm().start()
    yield server
    await server.stop()


async def test_the_baseline_is_the_servers_average_unless_answers_count(front):  # noqa: F811
    await front.ask()
    pair = await front.replayed(1)
    assert baseline_in(pair) == (1.6, "server_average")
    profile = pair["profile"]
    assert (profile["local_length"], list(profile["widths"])) == (3, [1, 4, 5, 8])
    front.target.reply = json.dumps(REPLY | COUNTED).encode()
    await front.ask()
    assert baseline_in(await front.replayed(2)) == (2.5, "step_counts")


async def test_an_adapter_is_named_as_the_model(front):  # noqa: F811
    await front.ask(model="sql")
    await front.ask(model="m", lora_path="ignored")
    groups = (await front.replayed(2))["groups"]
    assert {each["name"] for each in groups if each["by"] == "adapter"} == {"sql", "(none)"}


def test_with_the_plugin_or_adapters_the_widths_follow_its_own_drafter():
    page = f"\n{SPECULATING}".encode()
    assert vllm_metrics.local_speculation(page, 0) is None
    assert baseline.widths(vllm_metrics.local_speculation(page, 1)) == (2, 3, 5, 8)
    with_adapters = page + b"# TYPE vllm:lora_requests_info gauge\n"
    assert baseline.widths(vllm_metrics.local_speculation(with_adapters)) == (4,)


def test_bench_reads_the_same_counts():
    recording = Recording()
    for tokens in range(1, TOKENS + 2):
        choice = {"delta": {"content": "a"}, "finish_reason": "length" if tokens > TOKENS else None}
        event = {"choices": [choice], "usage": {"completion_tokens": tokens}}
        recording.add(tokens, json.dumps(event).encode())
    recording.add(TOKENS + 1, json.dumps(COUNTED).encode())
    assert recording.answer().step_counts() == (TOKENS, 8)


@pytest.mark.parametrize(
    ("given", "variables"),
    [({}, {"enable_thinking": True}), ({"enable_thinking": False}, {"enable_thinking": False})],
)
def test_the_template_gets_the_reasoning_effort_as_on_the_chat_route(given, variables):
    chat = {"messages": [], "reasoning_effort": "low", "chat_template_kwargs": given}
    body = json.loads(msgspec.json.encode(vllm_target.tokenize_body(json.dumps(chat).encode())))
    assert body["chat_template_kwargs"] == variables | {"reasoning_effort": "low"}
    assert "tools" not in body

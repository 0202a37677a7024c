"""Streams and a session that SGLang gets wrong under speculation, on SmolLM2.

The model repeats what it has said twice before. The right values are a stock engine's, and are
written out here because a busy stock engine merges events, and then gets them wrong too.
"""

import json

import pytest

from spectre.engine_patches.protocol import Draft
from tests.engine.miniature.formats import TOOLS
from tests.engine.scripted import Scripted
from tests.engine.servers import PLUGIN, SMALL, Engine

TIDE = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>'
CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
SENTENCE = "The tide comes in twice a day, and goes out twice."


@pytest.fixture(scope="module")
def engines(target, new_log):
    """By tool-call parser."""
    flags = *PLUGIN, "--max-total-tokens", 1024, "--enable-streaming-session", "--tool-call-parser"
    incremental, overlap = "--incremental-streaming-output", {"SPECTRE_CPU_OVERLAP": "1"}
    with (
        Engine(SMALL, *flags, "llama3", incremental, log=new_log("llama3")) as llama3,
        Engine(SMALL, *flags, "hermes", log=new_log("hermes"), env=overlap) as hermes,
    ):
        yield {"qwen25": target, "llama3": llama3.wait(), "hermes": hermes.wait()}


class Longest(Scripted):
    """Every run is as long as the engine allows."""

    def _drafts(self, sequence):
        return [
            Draft(d.sequence, d.position, d.tokens, 7, d.wait) for d in super()._drafts(sequence)
        ]


def again(said):
    ask, answer = {"role": "user", "content": "Again."}, {"role": "assistant", "content": said}
    return [ask, answer, ask, answer, ask]


async def plain_and_drafted(engine, path, body):
    """The events of the stream with no drafts, and of the one with right drafts."""
    streams, answers = [], None
    for kind in ("silent", "right"):
        async with Longest(engine.url, kind, answers) as drafter:
            request = {"json": {"model": "model", "stream": True, **body}}
            async with drafter.http.post(path, **request, headers=drafter.headers("r")) as response:
                assert response.status == 200
                lines = (await response.text()).replace("data: ", "").splitlines()
            await drafter.all_closed()
        streams.append([json.loads(line) for line in lines if line.startswith("{")])
        answers = drafter.answers
    assert drafter.accepted["r"] > 6
    return streams


@pytest.mark.parametrize(
    ("parser", "said", "text", "calls"),
    [
        ("qwen25", f"I will look it up.\n{TIDE}", "I will look it up.\n", 'tide{"port": "Oslo"}'),
        ("llama3", '{"name": "get_local_time", "parameters": {}}', "", "get_local_time{}"),
        ("hermes", f"{CLOCK}\n{TIDE}", "\n\n\n", 'clock{}tide{"port": "Oslo"}'),
    ],
    ids=["text-before-a-call", "empty-arguments", "closing-tag"],
)
async def test_a_tool_call_stream_is_stocks(engines, parser, said, text, calls):
    schemas = TOOLS | {"get_local_time": TOOLS["clock"]}
    functions = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": again(said), "tools": tools, "temperature": 0, "max_tokens": 90}
    for events in await plain_and_drafted(engines[parser], "/v1/chat/completions", body):
        deltas = [event["choices"][0]["delta"] for event in events]
        pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls") or []]
        assert "".join(delta.get("content") or "" for delta in deltas) == text
        assert "".join((piece["name"] or "") + piece["arguments"] for piece in pieces) == calls
        assert events[-1]["choices"][0]["finish_reason"] == "tool_calls"


async def test_ollamas_chat_keeps_its_last_run(target):
    body = {"messages": again(SENTENCE), "options": {"temperature": 0, "num_predict": 20}}
    for events in await plain_and_drafted(target, "/api/chat", body):
        assert "".join(event["message"]["content"] for event in events) == SENTENCE


async def test_ollamas_generate_keeps_its_last_run(target):
    body = {"prompt": "1, 2, 3, 4,", "options": {"temperature": 0, "num_predict": 15}}
    for events in await plain_and_drafted(target, "/api/generate", body):
        # Stock SGLang drops the last token here too.
        assert "".join(event["response"] for event in events) == " 5, 6, 7, 8, 9"


@pytest.mark.parametrize("parser", ["llama3", "hermes"], ids=["no-overlap", "overlap"])
def test_the_second_turn_of_a_streaming_session_is_stocks(engines, parser):
    engine = engines[parser]
    session = engine.post("/open_session", {"capacity_of_str_len": 2000, "streaming": True})

    def turn(text, tokens):
        params = {"temperature": 0, "max_new_tokens": tokens}
        body = {"text": text, "sampling_params": params, "return_logprob": True}
        return engine.post("/generate", body | {"session_params": {"id": session}})

    turn("The secret word is", 3)
    second = turn("\nI repeat: the secret word is", 6)
    assert second["text"] == ' "Echo"\n\n'
    assert second["meta_info"]["output_token_logprobs"][0][0] == pytest.approx(-0.1937, abs=1e-3)
    assert second["meta_info"]["cached_tokens"] == 6

"""From what an API gives of an agent's turn, back to what the target read and wrote."""

import asyncio
import json

import aiohttp
import pytest

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.shadow import tokens
from spectre.gateway.shadow.limits import MAX_CHARACTERS, MAX_TOKENS, Skip
from spectre.gateway.shadow.parser_process import ParserProcess
from spectre.gateway.shadow.prompt import parse_prompt, read_prompt
from spectre.gateway.shadow.tap import Tap
from spectre.gateway.shadow.tokens import TargetTokens, TokenizerSource
from tests.shadow import wires
from tests.shadow.servers import event
from tests.shadow.wires import CHAT, MESSAGES, PATHS, RESPONSES

TIDE, CLOCK = ("tide", '{"port": "Oslo"}'), ("clock", "{}")
HERMES = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>'


def template(turn, ask="<model>"):
    """`turn` writes a message `m` that has calls."""
    return (
        "{% for m in messages %}{% if m.tool_calls %}<model>" + turn + "{% else %}"
        "<{{ 'model' if m.role == 'assistant' else m.role }}>{{ m.content }}<end>{% endif %}"
        "{% endfor %}" + ask
    )


XML = template(
    "{{ m.content }}{% for c in m.tool_calls %}\n<call={{ c.function.name }}>"
    "{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}</call>"
    "{% endfor %}<end>"
)
NO_TEXT = template(  # as Llama 3, it drops the text and ends the turn in another way
    "{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}<|eom_id|>"
)


def listen(reply, stream):
    tap = Tap("", b"", lambda _: None)
    tap.on_head(b"text/event-stream" if stream else b"application/json")
    tap.on_content(reply, 1)
    tap.on_end(True)
    if tap.skip:
        raise tap.skip
    return tap


@pytest.fixture
async def written(servers):
    """What would be replayed of a reply from a target with these traits."""
    async with aiohttp.ClientSession() as session:
        helper = ParserProcess()

        async def write(reply, stream=False, **traits):
            target = await servers(**traits)
            source = TokenizerSource("big", (Endpoint(target.url, None),))
            reader = TargetTokens(source, session, helper, lambda: None)
            await reader.loader.task
            prompt = read_prompt(CHAT, wires.request(CHAT, "Tide?"))
            sample, _ = await reader.sample(prompt, listen(reply, stream).read())
            return target.text(sample.output)

        yield write
        await helper.aclose()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", PATHS)
async def test_every_api_gives_the_same_tokens(written, path, stream):
    reply = wires.reply(path, stream, "\nHm\n", "\n\nLook.\n", [TIDE, CLOCK])
    calls = "<call=tide><port>Oslo</call>\n<call=clock></call>"
    assert await written(reply, stream, template=XML) == f"<think>\nHm\n</think>\n\nLook.\n{calls}"


@pytest.mark.parametrize(
    ("traits", "said", "text"),
    [
        ({"template": XML}, {}, "<call=tide><port>Oslo</call>"),
        ({"template": XML}, {"text": "Look."}, "Look.\n<call=tide><port>Oslo</call>"),
        ({"template": XML}, {"calls": [("tide", '{"port": "Os')]}, "<call=tide><port>Os</call>"),
        ({"template": NO_TEXT}, {}, 'tide{"port": "Oslo"}'),
        ({"template": NO_TEXT}, {"tokens": 19}, 'tide{"port":"Oslo"}'),
        ({"template": NO_TEXT}, {"calls": [("f", '{ "a":1 }')]}, 'f{ "a":1 }'),
        ({}, {}, HERMES),  # its template writes no calls
        (
            {"tool_call_parser": "llama3"},
            {},
            '<|python_tag|>{"name": "tide", "parameters": {"port": "Oslo"}}',
        ),
    ],
)
async def test_a_call_is_written_as_the_model_writes_it(written, traits, said, text):
    assert await written(wires.reply(CHAT, False, **{"calls": [TIDE]} | said), **traits) == text


ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
OSS = {"reasoning_parser": "gpt-oss"}


@pytest.mark.parametrize(
    ("traits", "said", "text"),
    [
        ({}, {}, "<think>\nHm\n</think>\n\nYes"),
        ({}, {"text": ""}, "<think>Hm"),
        ({"template": template("", "<model><think>\n")}, {}, "Hm\n</think>\n\nYes"),
        ({}, {"text": "", "tokens": 2}, "Hm"),  # its parser takes any answer for reasoning
        ({"reasoning_parser": "mistral"}, {}, "[THINK]Hm[/THINK]Yes"),
        ({"reasoning_parser": "gemma4"}, {}, "<|channel>thought\nHm<channel|>Yes"),
        (OSS, {}, f"{ANALYSIS}<|channel|>final<|message|>Yes"),
        (OSS, {"reasoning": ""}, "<|channel|>final<|message|>Yes"),
        (
            OSS,
            {"text": "", "calls": [TIDE]},
            f"{ANALYSIS}<|channel|>commentary to=functions.tide <|constrain|>json<|message|>"
            '{"port":"Oslo"}',
        ),
    ],
)
async def test_reasoning_gets_the_models_own_markers_back(written, traits, said, text):
    reply = wires.reply(CHAT, False, **{"reasoning": "Hm", "text": "Yes"} | said)
    assert await written(reply, **traits) == text


@pytest.mark.parametrize(
    "events",
    [
        [{"choices": [{"delta": {"content": "x"}, "token_ids": [n]}]} for n in (72, 105)],
        [
            {"choices": [{"delta": {"content": "x"}}]},
            {"choices": [], "sglext": {"output_ids": [[72, 105]]}},
        ],
    ],
)
async def test_the_targets_own_ids_come_first(written, events):
    assert await written(b"".join(map(event, events)), stream=True) == "Hi"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", PATHS)
async def test_only_the_start_of_a_long_call_is_kept(written, path, stream):
    calls = [("write", json.dumps({"text": "a" * 500_000})), *[CLOCK] * 100]
    reply = wires.reply(path, stream, calls=calls)
    (kept,) = listen(reply, stream).read().calls.values()
    assert len(kept.arguments) < MAX_CHARACTERS
    text = await written(reply, stream, template=XML)
    assert text == "<call=write><text>".ljust(MAX_TOKENS, "a")


@pytest.mark.parametrize("path", PATHS)
def test_a_streams_calls_are_left_out_of_its_step_time(path):
    tap = listen(wires.reply(path, True, text="Look here.", calls=[("a" * 28, "{}")]), True)
    assert (tap.timing.events, tap.read().timed_share(streamed=True)) == (2, 0.25)


def test_a_conversation_with_tools_is_the_same_chat_in_every_api():
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": TIDE[1]}}
    expected = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "content": "Look.", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "High"},
        {"role": "user", "content": "And?"},
    ]
    said = [
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        {"type": "text", "text": "Look."},
        {"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "High"}
    anthropic = wires.request(MESSAGES, "Tide?", said, [result, {"type": "text", "text": "And?"}])
    anthropic |= {"system": [{"type": "text", "text": "Be brief."}], "tool_choice": {"type": "any"}}
    anthropic["thinking"] = {"type": "disabled"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Look."}]},
        {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": TIDE[1]},
        {"type": "function_call_output", "call_id": "c1", "output": "High"},
        {"role": "user", "content": "And?"},
    ]
    responses = wires.request(RESPONSES) | {"input": items, "instructions": "Be brief."}
    responses |= {"tool_choice": "required", "chat_template_kwargs": {"enable_thinking": False}}
    for path, body in ((MESSAGES, anthropic), (RESPONSES, responses)):
        chat = json.loads(read_prompt(path, body).chat)
        assert chat["messages"] == expected
        assert chat["tools"][0]["function"]["parameters"] == wires.SCHEMA
        assert chat["tool_choice"] == "required"
        assert chat["chat_template_kwargs"]["enable_thinking"] is False


def result_of(*content):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [*content]}
    return {"messages": [{"role": "user", "content": [result]}]}


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, "stored"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "stored"),
        ("/generate", {"text": "a", "session_params": {"id": "1"}}, "stored"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "tools"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "media"),
        (MESSAGES, result_of({"type": "image", "source": {}}), "media"),
        (MESSAGES, result_of(7), "unreadable"),
        (MESSAGES, {"messages": [{"role": "user", "content": [7]}]}, "unreadable"),
        (RESPONSES, {"input": [7]}, "unreadable"),
        (RESPONSES, {}, "unreadable"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, "untokenized"),
    ],
)
def test_a_request_that_cannot_be_replayed_names_its_reason(path, body, reason):
    with pytest.raises(Skip) as caught:
        parse_prompt(path, json.dumps(body).encode())
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"output": [{"type": "web_search_call"}]}, "tools"),
        ({"output": [{"type": "reasoning", "summary": []}]}, "reasoning"),
        ({"type": "message", "content": [{"type": "redacted_thinking"}]}, "reasoning"),
        ({"type": "response.failed", "response": {"status": "failed"}}, "failed"),
        ({"type": "error", "error": {"type": "api_error"}}, "failed"),
    ],
)
def test_an_answer_that_cannot_be_replayed_names_its_reason(body, reason):
    with pytest.raises(Skip) as caught:
        listen(event(body), stream=True)
    assert caught.value.reason == reason


async def test_the_lookups_searches_let_other_tasks_run(monkeypatch):
    monkeypatch.setattr(tokens, "SLICE_SECONDS", -1)
    counting, turns = asyncio.create_task(tokens._copied([1, 2, 3, 4], [1, 2, 3, 9, 9])), 0
    while not counting.done():
        turns += 1
        await asyncio.sleep(0)
    assert counting.result() == 2 and turns > 4

"""For every parser and streaming route, a stream's events do not depend on the accepted runs."""

import functools
import random

import pytest
from sglang.srt.function_call.parser_names import TOOL_CALL_PARSER_NAMES
from sglang.srt.parser.reasoning_parser_names import REASONING_PARSER_NAMES

from tests.engine.miniature.formats import ANSWER, CALLS, THOUGHT, TOOLS
from tests.engine.miniature.isolated import modelless_engine

CHAT = "/v1/chat/completions"
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
MESSAGES = [{"role": "user", "content": "When?"}]
FUNCTIONS = [{"name": name, "parameters": schema} for name, schema in TOOLS.items()]
THINKING = {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}
PARSED_ROUTES = {
    CHAT: {
        "messages": MESSAGES,
        "tools": [{"type": "function", "function": function} for function in FUNCTIONS],
        "logprobs": True,
        **THINKING,
        **USAGE,
    },
    "/v1/responses": {
        "input": "When?",
        "tools": [{"type": "function", **function} for function in FUNCTIONS],
        "store": False,
    },
    "/v1/messages": {
        "messages": MESSAGES,
        "tools": [{"name": name, "input_schema": schema} for name, schema in TOOLS.items()],
        "max_tokens": 500,
    },
}
SERVERS = {
    "default": {},
    "incremental": {"incremental_streaming_output": True},
    "interval": {"stream_interval": 3},
}
PROSE = "I will look. It is ebb in Tromsø, 潮 🌊🌊 and ebb is not flood.\nIt is ebb."
# How each route spells a limit and stop strings.
PLAIN_ROUTES = {
    "/generate": lambda limit, stop: {
        "text": "When?",
        "sampling_params": {"max_new_tokens": limit, "stop": stop},
        "return_logprob": True,
        "top_logprobs_num": 1,
    },
    "/v1/completions": lambda limit, stop: (
        {"prompt": "When?", "max_tokens": limit, "stop": stop, "return_token_ids": True, **USAGE}
    ),
    CHAT: lambda limit, stop: (
        {"messages": MESSAGES, "max_tokens": limit, "stop": stop, "logprobs": True, **USAGE}
    ),
    "/v1/responses": lambda limit, stop: (
        {"input": "When?", "max_output_tokens": limit, "stop": stop, "store": False}
    ),
    "/v1/messages": lambda limit, stop: (
        {"messages": MESSAGES, "max_tokens": limit, "stop_sequences": stop}
    ),
    "/api/chat": lambda limit, stop: (
        {"messages": MESSAGES, "options": {"num_predict": limit, "stop": stop}}
    ),
    "/api/generate": lambda limit, stop: (
        {"prompt": "When?", "options": {"num_predict": limit, "stop": stop}}
    ),
}
# Stop strings that begin and do not come, that span tokens, and that end inside a character's run.
STOPS = [[], ["ebb is not"], ["in Tromsø!", "flood"], [", 潮"], ["🌊 a"]]


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    with modelless_engine(tmp_path_factory.mktemp("model")) as call:
        yield call


def streaming(call, path, body, text, settings):
    """A function from a seed, or from none for plain decoding, to the stream's events."""
    body = {"model": "model", "stream": True, **body}
    return functools.partial(call, "events", path, body, text, settings)


def deltas(events, field):
    return [c["delta"][field] for e in events for c in e["choices"] if c["delta"].get(field)]


def called(events):
    return "".join(
        (call["function"]["name"] or "") + (call["function"]["arguments"] or "")
        for calls in deltas(events, "tool_calls")
        for call in calls
    )


def check_routes(call, text, parsers):
    """Returns plain decoding's chat stream."""
    rand = random.Random(repr(parsers))
    chat = streaming(call, CHAT, PARSED_ROUTES[CHAT], text, parsers)
    plain = chat()
    for _ in range(2):
        assert chat(seed=rand.random()) == plain
    for path, body in PARSED_ROUTES.items():
        events = streaming(call, path, body, text, parsers | rand.choice(list(SERVERS.values())))
        assert events(seed=rand.random()) == events(), path
    return plain


@pytest.mark.parametrize("parser", TOOL_CALL_PARSER_NAMES)
def test_a_tool_call_parser(call, parser):
    plain = check_routes(call, CALLS[parser], {"tool_call_parser": parser})
    assert called(plain).startswith(("clock{", "clocktide{", "tide{")), (
        "the text is not in this parser's format"
    )


@pytest.mark.parametrize("parser", REASONING_PARSER_NAMES)
def test_a_reasoning_parser(call, parser):
    plain = check_routes(call, call("thought_for", parser), {"reasoning_parser": parser})
    assert ANSWER in "".join(deltas(plain, "content"))
    if parser != "minimax-append-think":  # it leaves the thought in the content
        assert THOUGHT in "".join(deltas(plain, "reasoning_content"))


def test_reasoning_and_then_tool_calls(call):
    text = call("thought_for", "qwen3") + CALLS["qwen25"]
    plain = check_routes(call, text, {"reasoning_parser": "qwen3", "tool_call_parser": "qwen25"})
    assert THOUGHT in "".join(deltas(plain, "reasoning_content"))
    assert "tide{" in called(plain)


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("path", PLAIN_ROUTES)
def test_a_route_with_stop_strings_limits_and_split_characters(call, path, server):
    rand = random.Random(path + server)
    for stop in STOPS:
        body = PLAIN_ROUTES[path](rand.choice([rand.randrange(12, 30), 200]), stop)
        events = streaming(call, path, body, PROSE, SERVERS[server])
        plain = events()
        assert len(plain) > 3
        assert events(seed=rand.random()) == plain, body


@pytest.mark.parametrize("pattern", ["^ is", "^ ebb", "^ not"])
def test_a_stop_is_searched_in_the_same_text_whatever_the_runs(call, pattern):
    """SGLang searches the last few tokens, so an anchor matches where those begin."""
    body = {"prompt": "When?", "max_tokens": 200, "stop_regex": pattern}
    events = streaming(call, "/v1/completions", body, PROSE * 2, {})
    plain = events()
    assert plain[-1]["choices"][0]["matched_stop"] == pattern
    assert all(events(seed=seed) == plain for seed in range(6))


@pytest.mark.parametrize("server", SERVERS)
def test_samples_of_one_request_each_keep_their_order(call, server):
    settings = SERVERS[server] | {"tool_call_parser": "hermes"}
    body = PARSED_ROUTES[CHAT] | {"n": 3, "stream_options": None}
    events = streaming(call, CHAT, body, CALLS["hermes"], settings)

    def by_sample(events):
        return sorted(events, key=lambda event: event["choices"][0]["index"])

    assert by_sample(events(seed=1)) == by_sample(events())


@pytest.mark.parametrize("parser", ["qwen25", "llama3", "mistral", "hermes", "glm47"])
def test_whole_runs_would_change_what_these_parsers_give(call, parser):
    events = streaming(call, CHAT, PARSED_ROUTES[CHAT], CALLS[parser], {"tool_call_parser": parser})

    def joined(events):
        return "".join(deltas(events, "content")), called(events)

    plain = joined(events())
    assert any(joined(events(seed=seed, plugin=False)) != plain for seed in range(20))

"""The built-in requests. Each takes a path of its own through a step with drafts."""

from collections.abc import Iterator
from dataclasses import dataclass

from spectre.gateway.tools.check.answers.client import Body
from spectre.gateway.tools.check.answers.reply import Reply

TOKENS = 32
STOP_AT = 11  # inside a run of accepted tokens, whichever widths an engine has
SEEDS = 32  # with fewer, 16-bit rounding would explain it even if every answer parted
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "job": {"enum": ["baker", "sailor"]},
        "retired": {"type": "boolean"},
    },
    "required": ["name", "job", "retired"],
    "additionalProperties": False,
}
_TOOL = {
    "type": "function",
    "function": {"name": "add_person", "description": "Adds a person.", "parameters": _PERSON},
}


@dataclass(frozen=True)
class Case:
    name: str
    body: Body
    penalized: bool = False

    @property
    def changes_logits(self) -> bool:
        """By a penalty, a bias or a grammar's mask."""
        return self.penalized or bool({"logit_bias", "response_format", "tools"} & self.body.keys())


def _chat(text: str, thinking: bool = False, **settings: object) -> Body:
    """States all that a model's generation_config.json could set."""
    return {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": TOKENS,
        "temperature": 0,
        "top_p": 1,
        "top_k": -1,
        "min_p": 0,
        "repetition_penalty": 1,
        # A reasoning model would not reach its schema or its tool call in so few tokens.
        "chat_template_kwargs": {"enable_thinking": thinking, "thinking": thinking},
        **settings,
    }


# A model is sure of most of these tokens, so rounding seldom turns one, and many of them recur.
_COUNT = "Count from 1 to 30, with commas between the numbers."
_STORY = "Tell a short story about a lighthouse keeper."
COUNTING = _chat(_COUNT, ignore_eos=True)
STORY = _chat(_STORY, ignore_eos=True)


def without_first_token(counting: Reply) -> Body:
    """Its reply shows whether a server's logprobs are from before or after a bias."""
    return COUNTING | {"max_tokens": 1, "logit_bias": {str(counting.ids[0]): -100}}


def greedy(counting: Reply) -> Iterator[Case]:
    """`counting` is the plain answer to COUNTING, in which the stops are found."""
    yield Case("a plain answer", STORY)
    yield Case("reasoning", _chat("What is 17 times 23?", thinking=True, ignore_eos=True))
    yield Case("max_tokens", COUNTING | {"max_tokens": STOP_AT + 1})
    yield from _stops(counting)
    both = {"frequency_penalty": 0.7, "presence_penalty": 1.5}
    yield Case("frequency and presence penalties", COUNTING | both, penalized=True)
    # Alone: stock SGLang's order for the three penalties can change from start to start.
    yield Case("repetition penalty", COUNTING | {"repetition_penalty": 1.3}, penalized=True)
    yield Case("logit bias", COUNTING | {"logit_bias": {str(counting.ids[-1]): -100}})
    ask = "Add Ann, a retired sailor."
    schema = {"type": "json_schema", "json_schema": {"name": "person", "schema": _PERSON}}
    yield Case("a JSON schema", _chat(f"{ask} Use JSON.", response_format=schema, max_tokens=64))
    tools = _chat(ask, tools=[_TOOL], max_tokens=80, parallel_tool_calls=False)
    yield Case("a required tool call", tools | {"tool_choice": "required"})
    yield Case("an optional tool call", tools | {"max_tokens": 48})


def sampled() -> Iterator[Case]:
    """The plugin keys its noise by seed and position, so drafts do not change these either."""
    filtered = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
    for seed in range(SEEDS):
        settings: Body = filtered if seed % 2 else {"temperature": 1}
        yield Case("sampling", STORY | settings | {"seed": seed, "max_tokens": TOKENS // 4})


def _stops(counting: Reply) -> Iterator[Case]:
    ids = counting.ids
    texts = [score.token for score in counting.scores or ()]
    places = sorted(range(3, len(ids) - 1), key=lambda at: (at < STOP_AT, abs(at - STOP_AT)))
    for at in places:
        stop = texts[at - 1] + texts[at]
        if stop.strip() and stop in counting.seen.text and stop not in "".join(texts[:at]):
            yield Case("a stop string", COUNTING | {"stop": [stop]})
            break
    for at in places:
        if ids[at] not in ids[:at]:
            stopped = _chat(_COUNT, stop_token_ids=[ids[at]])  # ignore_eos would ignore it too
            yield Case("a stop token", stopped)
            yield Case("min_tokens", stopped | {"min_tokens": at + 4}, penalized=True)
            break

"""Requests of every kind, and what a client sees of each answer."""

import json
from dataclasses import dataclass, replace

import pytest

STORY = "Tell a short story about a lighthouse keeper."
COUNTING = "Counting up: 1, 2, 3, 4,"
GREETING = "Say hello."
LONG = "The harbour office keeps a ledger of ships, tides and storms. " * 25 + "What is kept?"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "job": {"enum": ["baker", "sailor"]},
        "retired": {"type": "boolean"},
    },
    "required": ["name", "job", "retired"],
    "additionalProperties": False,
}
TOOL = {
    "type": "function",
    "function": {"name": "add_person", "parameters": PERSON, "strict": True},
}


@dataclass
class Case:
    path: str
    body: dict
    drafted: bool = True  # the right drafter's tokens get accepted

    def running_on(self):
        """The same request without its stops, so that a script can draft past the end."""
        body = json.loads(json.dumps(self.body))
        params = body.get("sampling_params", body)
        for key in ("stop", "stop_token_ids", "stop_regex"):
            params.pop(key, None)
        params["ignore_eos"] = True
        return Case(self.path, body)


def chat(text=STORY, **extra):
    body = {"model": "model", "messages": [{"role": "user", "content": text}]}
    return Case("/v1/chat/completions", {**body, "temperature": 0, "max_tokens": 24, **extra})


def completion(prompt=COUNTING, **extra):
    body = {"model": "model", "prompt": prompt, "temperature": 0, "max_tokens": 24}
    return Case("/v1/completions", body | extra)


def native(text=COUNTING, params=None, drafted=True, **extra):
    params = {"temperature": 0, "max_new_tokens": 24, **(params or {})}
    return Case("/generate", {"text": text, "sampling_params": params, **extra}, drafted)


def _processor():
    from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

    return DisallowedTokensLogitsProcessor.to_str()


STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
PHONE = r"\d{3}-\d{4} \((home|work)\)"
YES_OR_NO = 'root ::= ("yes, " | "no, "){4} "and that is all"'
COMMA, SEVEN = 28, 39


def common_cases():
    """Greedy requests that both engines take."""
    tool = {
        "tools": [TOOL],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 80,
    }
    return {
        "plain": chat(),
        "streamed": chat(**STREAMED),
        "end-of-sequence": chat(GREETING, max_tokens=40),
        "ignore-eos": chat(GREETING, ignore_eos=True, max_tokens=32),
        "min-tokens": chat(GREETING, min_tokens=30, max_tokens=40),
        # The stop string lies past the end of sequence, in the same run.
        "end-before-stop": chat(GREETING, stop=["\n"], max_tokens=40, skip_special_tokens=False),
        "stop-string": completion(stop=[" 8"]),
        "stop-across-tokens": completion(stop=["7, 8"], **STREAMED),
        "two-stops": completion(stop=["8", "7,"]),
        "stop-token": completion(stop_token_ids=[SEVEN], logprobs=2),
        "token-before-string": completion(stop_token_ids=[SEVEN], stop=["8"]),
        "min-tokens-stop-token": completion(stop_token_ids=[COMMA], min_tokens=9),
        **{f"max-tokens-{n}": completion(max_tokens=n) for n in (6, 7, 8)},
        "one-token": replace(completion(max_tokens=1), drafted=False),
        "frequency-penalty": completion(frequency_penalty=1.5, logprobs=1),
        "presence-penalty": completion(presence_penalty=2.0, logprobs=1),
        "repetition-penalty": completion(repetition_penalty=1.6, logprobs=1),
        # Not with the third: stock SGLang's order for those can change from start to start.
        "two-penalties": chat(frequency_penalty=-0.4, presence_penalty=0.7, logprobs=True),
        "logit-bias": completion(logit_bias={str(COMMA): -100, "30": 4}),
        "logprobs": chat(logprobs=True, top_logprobs=3),
        "logprobs-streamed": chat(logprobs=True, top_logprobs=2, **STREAMED),
        "logprobs-echo": completion(logprobs=2, echo=True),
        "top-k-one": chat(temperature=1.0, top_k=1),
        "batch": completion([COUNTING, "The capital of France is", "def add(a, b):"]),
        "json-schema": chat("Describe a person in JSON.", response_format=SCHEMA, max_tokens=48),
        "json-penalized": chat(
            "A person:",
            response_format=SCHEMA,
            repetition_penalty=1.3,
            logprobs=True,
            max_tokens=48,
        ),
        "tool-call": chat("Add Ann.", **tool),
        "tool-call-streamed": chat("Add Ann.", **tool, **STREAMED),
        "emoji": completion("🦒🦒🦒🦒🦒🦒", max_tokens=18, **STREAMED),
        "chunked-prefill": chat(LONG),
    }


def sglang_cases():
    return common_cases() | {
        "stop-kept": completion(stop=["9,"], no_stop_trim=True),
        "stop-regex": native(params={"stop_regex": [r"[78], \d"]}),
        "no-token": native(params={"max_new_tokens": 0}, drafted=False, return_logprob=True),
        "logprobs-of-ids": native(
            return_logprob=True, logprob_start_len=0, token_ids_logprob=[1, COMMA]
        ),
        "samples": chat(n=3),
        "regex": native("My number is ", {"regex": PHONE}),
        "ebnf": native("Is it? ", {"ebnf": YES_OR_NO}),
        "custom-processor": native(
            params={"custom_params": {"token_ids": [COMMA]}},
            custom_logit_processor=_processor(),
            drafted=False,
        ),
    }


def vllm_cases():
    """Stock vLLM keeps to a seed, so sampled answers are compared too. All have their ids."""
    seeded = {"temperature": 0.9, "seed": 7}
    cases = common_cases() | {
        "stop-kept": completion(stop=["9,"], include_stop_str_in_output=True),
        "logprobs-of-ids": chat(logprobs=True, logprob_token_ids=[1, COMMA]),
        "regex": completion("My number is ", structured_outputs={"regex": PHONE}),
        "ebnf": completion("Is it? ", structured_outputs={"grammar": YES_OR_NO}),
        "bad-words": completion(bad_words=["6,"]),
        "seeded": chat(logprobs=True, **seeded),
        "seeded-samples": chat(n=2, **seeded),
        "top-k-and-p": chat(top_k=20, top_p=0.8, **seeded),
        "min-p": chat(min_p=0.2, **seeded),
        "seeded-json": chat("A person:", response_format=SCHEMA, **seeded, **STREAMED),
    }
    return {
        name: replace(case, body=case.body | {"return_token_ids": True})
        for name, case in cases.items()
    }


async def ask(http, case, headers=None):
    async with http.post(case.path, json=case.body, headers=headers) as response:
        text = await response.text()
        assert response.status == 200, text
    if not case.body.get("stream"):
        return seen(json.loads(text))
    lines = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
    return seen(_joined(map(json.loads, lines)))


def _joined(events):
    """A stream as one answer. How it is cut into events is a matter of timing."""
    whole = {"text": "", "logprobs": [], "tool": "", "ids": [], "reasoning": ""}
    for event in events:
        assert "error" not in event, event
        whole["usage"] = event.get("usage")
        for choice in event["choices"]:
            delta = choice.get("delta", {})
            piece = choice.get("text") or delta.get("content") or ""
            assert "\ufffd" not in piece or choice.get("finish_reason"), "a character was split"
            whole["text"] += piece
            whole["reasoning"] += delta.get("reasoning") or ""
            whole["ids"] += choice.get("token_ids") or []
            whole["logprobs"] += (choice.get("logprobs") or {}).get("content") or []
            for call in delta.get("tool_calls") or []:
                whole["tool"] += "".join(
                    call["function"].get(k) or "" for k in ("name", "arguments")
                )
            if choice.get("finish_reason"):
                whole["finish"] = ending(choice)
    return whole


def ending(choice):
    """The finish reason, and the stop that was met. vLLM names no end of sequence."""
    return choice["finish_reason"], choice.get("matched_stop", choice.get("stop_reason"))


def seen(value):
    """Without ids, times, what depends on the cache, and SGLang's speculation counters."""
    if isinstance(value, list | tuple):
        return [seen(item) for item in value]
    if not isinstance(value, dict):
        return value
    unstable = ("cached_tokens", "prompt_tokens_details", "spec_", "num_retractions", "dp_rank")
    return {
        key: seen(item)
        for key, item in value.items()
        if key not in ("id", "created", "system_fingerprint")
        and not key.startswith(unstable)
        and not key.endswith(("_ts", "_time", "_latency", "_throughput"))
    }


def roughly(value):
    """For comparing with `==`: logprobs may differ in their last float32 digits."""
    if isinstance(value, float):
        return pytest.approx(value, abs=1e-3)
    if isinstance(value, list):
        return [roughly(item) for item in value]
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    return value

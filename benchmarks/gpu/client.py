"""Requests to SGLang's /generate, directly or through a gateway."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from spectre.engine_patches.protocol import TAG_HEADER

# /generate repeats the whole answer in each event, so an event a token would time the HTTP process.
STREAM_INTERVAL = 16


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[float]  # if they were asked for
    decoded: int  # tokens after the first event
    seconds: float  # from the first event to the last
    steps: int  # that verified a draft; 0 if the engine does not speculate


async def generate(
    session: aiohttp.ClientSession,
    url: str,
    prompt: list[int],
    tokens: int,
    tag: str | None = None,
    **sampling: Any,
) -> Answer:
    """Greedy, unless `sampling` says otherwise. `logprobs=True` among them asks for logprobs."""
    body = {"input_ids": prompt, "stream": True, "return_logprob": sampling.pop("logprobs", False)}
    fixed = {"max_new_tokens": tokens, "ignore_eos": True, "stream_interval": STREAM_INTERVAL}
    body["sampling_params"] = {"temperature": 0} | fixed | sampling
    options = {"headers": {TAG_HEADER: tag} if tag else {}, "raise_for_status": _check}
    async with session.post(f"{url}/generate", json=body, **options) as response:
        events = [
            (time.perf_counter(), line.removeprefix(b"data: "))
            async for line in response.content
            if line.startswith(b"data: {")
        ]
    first, last = (msgspec.json.decode(data) for _, data in (events[0], events[-1]))
    if len(last.get("output_ids", ())) != tokens:
        raise RuntimeError(f"an answer from {url} does not have {tokens} tokens: {last}")
    return Answer(
        last["output_ids"],
        [entry[0] for entry in last["meta_info"].get("output_token_logprobs", ())],
        tokens - len(first["output_ids"]),
        events[-1][0] - events[0][0],
        last["meta_info"].get("spec_verify_ct", 0),
    )


def rate(answers: list[Answer]) -> float:
    """Of a stream, in tokens/s."""
    return sum(a.decoded for a in answers) / (sum(a.seconds for a in answers) or 1)


async def generate_all(
    session: aiohttp.ClientSession, url: str, prompts: list[list[int]], tokens: int, **sampling: Any
) -> list[Answer]:
    return await asyncio.gather(*(generate(session, url, p, tokens, **sampling) for p in prompts))


async def score(
    session: aiohttp.ClientSession, url: str, prompt: list[int], answer: list[int]
) -> list[tuple[float, float]]:
    """From one prefill, for each token of the answer: its logprob, and the best at its position."""
    body = {
        "input_ids": prompt + answer,
        "sampling_params": {"temperature": 0, "max_new_tokens": 1},
        "return_logprob": True,
        "logprob_start_len": len(prompt) - 1,
        "top_logprobs_num": 1,
    }
    async with session.post(f"{url}/generate", json=body, raise_for_status=_check) as response:
        meta = (await response.json())["meta_info"]
    own, best = meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:]
    if [entry[1] for entry in own] != answer:
        raise RuntimeError(f"{url} scored other tokens than the answer's")
    return [(entry[0], top[0][0]) for entry, top in zip(own, best, strict=True)]


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise RuntimeError(f"{response.url} answered {response.status}: {await response.text()}")

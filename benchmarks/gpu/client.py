"""Requests in token ids to an engine, directly or through a gateway."""

import asyncio
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from spectre.engine_patches.protocol import TAG_HEADER

MODEL = "target"
# An event for each token would time the HTTP process: /generate repeats the whole answer in each.
STREAM_INTERVAL = 16


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[float]  # if they were asked for
    decoded: int  # tokens after the first event
    seconds: float  # from the first event to the last
    steps: int = 0  # that verified a draft, where the engine says


def rate(answers: list[Answer]) -> float:
    """Of a stream, in tokens/s."""
    return sum(a.decoded for a in answers) / (sum(a.seconds for a in answers) or 1)


class Client(ABC):
    path: str

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session = session

    async def generate(
        self, url: str, prompt: list[int], tokens: int, tag: str | None = None, **sampling: Any
    ) -> Answer:
        """Greedy, unless `sampling` says otherwise. `logprobs=True` there asks for logprobs."""
        logprobs = sampling.pop("logprobs", False)
        fixed = {"temperature": 0, "ignore_eos": True, "stream_interval": STREAM_INTERVAL}
        body = self._body(prompt, tokens, logprobs, fixed | sampling) | {"stream": True}
        options = {"headers": {TAG_HEADER: tag} if tag else {}, "raise_for_status": _check}
        async with self.session.post(url + self.path, json=body, **options) as response:
            timed = [
                (time.perf_counter(), line.removeprefix(b"data: "))
                async for line in response.content
                if line.startswith(b"data: {")
            ]
        answer = self._answer([event for _, event in timed], timed[-1][0] - timed[0][0])
        if len(answer.tokens) != tokens:
            raise RuntimeError(f"an answer from {url} does not have {tokens} tokens: {timed[-1]}")
        return answer

    async def generate_all(
        self, url: str, prompts: list[list[int]], tokens: int, **sampling: Any
    ) -> list[Answer]:
        return await asyncio.gather(*(self.generate(url, p, tokens, **sampling) for p in prompts))

    async def post(self, url: str, body: dict[str, Any]) -> Any:
        async with self.session.post(url, json=body, raise_for_status=_check) as response:
            return await response.json()

    @abstractmethod
    async def score(
        self, url: str, prompt: list[int], answer: list[int]
    ) -> list[tuple[float, float]]:
        """From one prefill, for each token of the answer: its logprob, and the best there."""

    @abstractmethod
    def _body(
        self, prompt: list[int], tokens: int, logprobs: bool, sampling: dict[str, Any]
    ) -> dict[str, Any]: ...

    @abstractmethod
    def _answer(self, events: list[bytes], seconds: float) -> Answer: ...


class SglangClient(Client):
    path = "/generate"

    async def score(
        self, url: str, prompt: list[int], answer: list[int]
    ) -> list[tuple[float, float]]:
        body = self._body(prompt + answer, 1, True, {"temperature": 0})
        body |= {"logprob_start_len": len(prompt) - 1, "top_logprobs_num": 1}
        meta = (await self.post(url + self.path, body))["meta_info"]
        own, best = meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:]
        if [entry[1] for entry in own] != answer:
            raise RuntimeError(f"{url} scored other tokens than the answer's")
        return [(entry[0], top[0][0]) for entry, top in zip(own, best, strict=True)]

    def _body(
        self, prompt: list[int], tokens: int, logprobs: bool, sampling: dict[str, Any]
    ) -> dict[str, Any]:
        params = sampling | {"max_new_tokens": tokens}
        return {"input_ids": prompt, "return_logprob": logprobs, "sampling_params": params}

    def _answer(self, events: list[bytes], seconds: float) -> Answer:
        first, last = (msgspec.json.decode(event) for event in (events[0], events[-1]))
        tokens, meta = last.get("output_ids", []), last.get("meta_info", {})
        logprobs = [entry[0] for entry in meta.get("output_token_logprobs", ())]
        decoded = len(tokens) - len(first.get("output_ids", ()))
        return Answer(tokens, logprobs, decoded, seconds, meta.get("spec_verify_ct", 0))


class VllmClient(Client):
    path = "/v1/completions"

    async def score(
        self, url: str, prompt: list[int], answer: list[int]
    ) -> list[tuple[float, float]]:
        body = self._body(prompt + answer, 1, False, {"temperature": 0, "prompt_logprobs": 1})
        (choice,) = (await self.post(url + self.path, body))["choices"]
        # An entry holds the prompt's own token and the likeliest.
        entries = choice["prompt_logprobs"][len(prompt) :]
        return [
            (entry[str(token)]["logprob"], max(each["logprob"] for each in entry.values()))
            for token, entry in zip(answer, entries, strict=True)
        ]

    def _body(
        self, prompt: list[int], tokens: int, logprobs: bool, sampling: dict[str, Any]
    ) -> dict[str, Any]:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "return_token_ids": True}
        return body | sampling | ({"logprobs": 0} if logprobs else {})

    def _answer(self, events: list[bytes], seconds: float) -> Answer:
        choices = [each for e in events for each in msgspec.json.decode(e).get("choices", ())]
        runs = [choice["token_ids"] or [] for choice in choices]
        scored = (choice["logprobs"]["token_logprobs"] for choice in choices if choice["logprobs"])
        tokens, logprobs = ([each for run in lists for each in run] for lists in (runs, scored))
        return Answer(tokens, logprobs, sum(map(len, runs[1:])), seconds)


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise RuntimeError(f"{response.url} answered {response.status}: {await response.text()}")

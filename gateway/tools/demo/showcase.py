"""The demo's one request, with and without drafts."""

import os
import secrets
import sys
from itertools import groupby
from typing import Any

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.speculation.lookup import common_length
from spectre.gateway.tools.demo.launch import Launch
from spectre.gateway.tools.stream import Answer, ask
from spectre.gateway.tools.terminal import log, printable

QUESTION = "How do I keep my houseplants alive while I am away for two weeks?"
WARM_UP = "What should I pack for a day of hiking?"
MAX_TOKENS = 96
# The two answers, by whether the target runs a drafter of its own.
LABELS = {False: ("Without drafts", "With drafts"), True: ("Own drafter", "With ours too")}
UNTIMED = "Times mean nothing here: on a CPU, a vLLM target's kernels run in Triton's interpreter."


async def compare(session: aiohttp.ClientSession, launch: Launch) -> None:
    local = launch.local_drafter is not None
    without, with_drafts = LABELS[local]
    log("Warming up")
    await _ask(session, launch, WARM_UP, 4, drafts=False)
    await _ask(session, launch, WARM_UP, 32)

    print(f"\n> {QUESTION}")
    print(f"\n{without}:", flush=True)
    plain = await _ask(session, launch, QUESTION, MAX_TOKENS, drafts=False, show=_echo)
    print(f"\n\n{with_drafts}:", flush=True)
    fast = await _ask(session, launch, QUESTION, MAX_TOKENS, show=_echo)

    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    pieces = split(fast, await _drafted_ends(session, launch, fast))
    legend = mark([("accepted drafts", True)], colour) + " of either drafter" * local
    print(f"\n\nThe same again, with {legend} marked:")
    print(mark(pieces, colour), end="\n\n")
    exact, timed = launch.dtype == "float32", not launch.interpreted
    print(summary(plain, fast, exact=exact, local=local, timed=timed), flush=True)


async def _ask(
    session: aiohttp.ClientSession, launch: Launch, question: str, max_tokens: int, **options: Any
) -> Answer:
    with_ids = (
        "return_token_ids" if launch.target_engine == "vllm" else "return_output_ids_in_sglext"
    )
    body = {
        "model": "target",
        "messages": [{"role": "user", "content": question}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "cache_salt": secrets.token_hex(16),  # or the second answer would skip its prefill
        with_ids: True,
    }
    return await ask(session, Endpoint(launch.url("gateway")), body, **options)


async def _post(session: aiohttp.ClientSession, launch: Launch, path: str, **fields: Any) -> Any:
    url, body = launch.url("target") + path, {"model": "target", **fields}
    async with session.post(url, json=body, raise_for_status=True) as response:
        return await response.json()


def _echo(text: str) -> None:
    print(printable(text, keep="\n\t"), end="", flush=True)


async def _drafted_ends(
    session: aiohttp.ClientSession, launch: Launch, answer: Answer
) -> list[int]:
    """A step's last token is the target's own. This is where that token starts, for each step."""
    prefixes = [answer.ids[: arrival.tokens - 1] for arrival in answer.arrivals[1:]]
    if not prefixes:
        return [0]
    if launch.target_engine == "vllm":
        replies = [await _post(session, launch, "/detokenize", tokens=each) for each in prefixes]
        texts = [reply["prompt"] for reply in replies]
    else:
        texts = (await _post(session, launch, "/v1/detokenize", tokens=prefixes))["text"]
    # A prefix that ends inside a character decodes to something else there.
    return [0, *(common_length(text, answer.text) for text in texts)]


def split(answer: Answer, drafted_ends: list[int]) -> list[tuple[str, bool]]:
    """The answer in runs of text, each with whether it was drafted."""
    flags: list[bool] = []
    for arrival, end in zip(answer.arrivals, drafted_ends, strict=True):
        flags += [at < end for at in range(len(flags), len(flags) + len(arrival.text))]
    runs = groupby(zip(answer.text, flags, strict=True), key=lambda pair: pair[1])
    return [("".join(char for char, _ in run), drafted) for drafted, run in runs]


def mark(pieces: list[tuple[str, bool]], colour: bool) -> str:
    start, end = ("\x1b[4;32m", "\x1b[0m") if colour else ("[", "]")
    marked = []
    for raw, drafted in pieces:
        text = printable(raw, keep="\n\t")
        word = text.lstrip(" ") or text  # a token's leading space reads better outside
        marked.append(text.removesuffix(word) + start + word + end if drafted else text)
    return "".join(marked)


def summary(
    plain: Answer, fast: Answer, *, exact: bool, local: bool = False, timed: bool = True
) -> str:
    """`exact`: the engine computes in float32, where the answers have to be equal.

    `local`: the target runs a drafter of its own, for both answers.
    """
    without, with_drafts = LABELS[local]
    lines = [f"{without:<16}{_speed(plain)}", f"{with_drafts:<16}{_speed(fast)}"] if timed else []
    if plain.decode_tokens and (steps := fast.steps()):
        drafted = fast.decode_tokens - len(steps)
        over = " over the target's own drafter" * local
        if timed:
            lines.append(f"Speed-up        {_rate(fast) / _rate(plain):7.2f}x{over}")
        lines.append(
            f"Drafted         {drafted} of {fast.tokens} tokens,"
            f" {fast.decode_tokens / len(steps):.2f} tokens a step"
        )
        if local:
            tokens, count = plain.step_counts()
            lines[-1] += f", against {tokens / count:.2f} with its own drafter alone"
    if plain.ids == fast.ids and plain.text == fast.text:
        lines.append("The answers are equal, token for token.")
    else:
        cause = (
            "In float32 they should not: please report this."
            if exact
            else "In 16 bits, rounding depends on how many tokens a step checks, and can tip a"
            " near tie; --dtype float32 avoids that."
        )
        same = common_length(plain.ids, fast.ids)
        lines.append(f"The answers part after {same} tokens. {cause}")
    return "\n".join(lines if timed else [*lines, UNTIMED])


def _rate(answer: Answer) -> float:
    return answer.decode_tokens / answer.decode_seconds if answer.decode_tokens else 0.0


def _speed(answer: Answer) -> str:
    return (
        f"{_rate(answer):7.2f} tokens/s; first token after {answer.first_token_seconds:.2f} s,"
        f" all {answer.tokens} after {answer.seconds:.2f} s"
    )

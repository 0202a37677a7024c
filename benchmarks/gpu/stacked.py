"""The plugin on top of an EAGLE3 head, against stock SGLang with the same head."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu import client, exactness, host, link, model, speed
from benchmarks.gpu.client import Answer
from benchmarks.gpu.servers import Pair, start_pair
from benchmarks.harness import results
from spectre.engine_patches.protocol import Commit

WAIT_SECONDS = 1.0  # the engine has a far lower cap
EXACTNESS_COLUMNS = ["Drafts", "Tokens", "Equal to stock", "Widths", "Ours accepted"]
EXACTNESS_COLUMNS += ["The head's accepted", "Largest error", "Verdict"]
SPEED_COLUMNS = ["Batch", "Side", "Tokens/s", "Over stock", "Step, ms", "Acceptance length"]
STOCK, UNTAGGED, DRAFTED = "stock", "plugin, untagged", "plugin, long right drafts"


class Case(NamedTuple):
    kind: link.Kind
    wait: float = WAIT_SECONDS
    streams: int | None = None  # None: all
    settings: tuple[dict[str, Any], ...] = ({},)


CASES = {
    "none": Case("silent"),
    "right": Case("right"),
    "right, not waited for": Case("right", wait=0),
    "right, not waited for, four streams": Case("right", wait=0, streams=4),
    "wrong": Case("wrong"),
    "erratic": Case("erratic"),
    "erratic, four streams": Case("erratic", streams=4),
    "erratic, not waited for": Case("erratic", wait=0),
    "erratic, with logprobs, top-p and penalties": Case("erratic", settings=exactness.SETTINGS),
}


async def check(pair: Pair) -> bool:
    """Prints a table. True if all answers pass, and all corrupted ones fail."""
    judge, prompts, stock, limit = await exactness.calibrate(pair)
    results.head(None, EXACTNESS_COLUMNS)
    verdicts = []
    for name, case in CASES.items():
        asked = prompts[: case.streams]
        async with link.linked(pair.session, pair.urls["plugin"], case.kind, case.wait) as drafter:
            requests = zip(asked, stock, itertools.cycle(case.settings), strict=False)
            answers = await asyncio.gather(
                *(drafter.generate(prompt, known.tokens, **own) for prompt, known, own in requests)
            )
        error = await judge.error(asked, answers)
        if error > limit:
            verdicts.append("**wrong**")
        else:
            verdicts.append(
                f"**{lack}**" if (lack := _not_shown(case, drafter.commits)) else "right"
            )
        equal = sum(a.tokens == b.tokens for a, b in zip(answers, stock, strict=False))
        cells = [sum(len(answer.tokens) for answer in answers), f"{equal} of {len(asked)}"]
        cells.append(", ".join(map(str, sorted(drafter.widths))))
        for count in (link.accepted, link.accepted_local):
            cells.append("{} of {}".format(*count(drafter.commits)))
        results.row([name, *cells, f"{error:.2g}", verdicts[-1]])

    verdicts += await exactness.controls(judge, prompts, stock, limit, len(EXACTNESS_COLUMNS))
    return exactness.conclude(pair, verdicts)


def _not_shown(case: Case, commits: list[Commit]) -> str | None:
    """Why right answers would say little about this kind of draft."""
    kind = case.kind
    if kind == "erratic" and not case.wait and not host.on_gpu():
        return None  # a tiny model may be past each of them before it has come
    accepted, verified = (
        link.accepted_local(commits) if kind == "silent" else link.accepted(commits)
    )
    if kind != "wrong" and not accepted:
        return "no draft was accepted"
    if kind != "right" and accepted == verified:
        return "no draft was rejected"
    if kind == "right" and max(len(each.tokens) for each in commits) <= model.HEAD_STEPS + 1:
        return "no step committed more than the head could"
    return None


async def measure(pair: Pair, batches: Iterable[int]) -> bool:
    """Prints a table. True if every answer was the known one."""
    warm_ups, rounds = (2, 5) if host.on_gpu() else (1, 2)
    print(f"\nMedians of {rounds} interleaved rounds, with the least and the most.")
    print(
        "The drafts cost nothing and are all right, so their row is the most that any can give.\n"
    )
    results.head(None, SPEED_COLUMNS)
    sides, wrong = [STOCK, UNTAGGED, DRAFTED], set()
    for batch in batches:
        prompt_tokens, tokens = speed.lengths(batch)
        prompts = model.prompts(pair.shape, [prompt_tokens] * batch, tokens, by_context=False)
        known = [model.known_answer(prompt, tokens) for prompt in prompts]
        timed: dict[str, list[list[Answer]]] = defaultdict(list)
        for number in range(warm_ups + rounds):  # the warm-ups also fill the prefix caches
            first = number % len(sides)
            for side in sides[first:] + sides[:first]:
                answers = await _round(pair, side, prompts, known)
                if [answer.tokens for answer in answers] != known:
                    wrong.add(f"{side}, at batch {batch}")
                if number >= warm_ups:
                    timed[side].append(answers)
        for side in sides:
            results.row([batch, side, *_cells(timed[side], timed[STOCK], batch)])
    if wrong:
        print(f"\n**Wrong answers from: {'; '.join(sorted(wrong))}.**")
    return not wrong


async def _round(
    pair: Pair, side: str, prompts: list[list[int]], known: list[list[int]]
) -> list[Answer]:
    url = pair.urls["stock" if side == STOCK else "plugin"]
    if side != DRAFTED:
        return await client.generate_all(pair.session, url, prompts, len(known[0]))
    async with link.linked(pair.session, url, "right") as drafter:
        return await asyncio.gather(*map(drafter.generate, prompts, known))


def _cells(rounds: list[list[Answer]], stock: list[list[Answer]], batch: int) -> list[str]:
    rates, bases = ([client.rate(answers) for answers in side] for side in (rounds, stock))
    lengths = [
        sum(len(answer.tokens) - 1 for answer in answers) / sum(answer.steps for answer in answers)
        for answers in rounds
    ]
    ratios = [own / base for own, base in zip(rates, bases, strict=True) if base]
    steps = [1000 * length / rate for length, rate in zip(lengths, rates, strict=True) if rate]
    return [
        results.spread([batch * rate for rate in rates]),
        "-" if rounds is stock else results.spread(ratios, 3, "x"),
        results.spread(steps, 2),
        results.spread(lengths, 2),
    ]


async def run(what: str, logs: Path) -> bool:
    """`what` is exactness or speed."""
    if what == "exactness":
        kv_tokens, requests = exactness.KV_TOKENS, exactness.STREAMS
    else:
        kv_tokens = max(speed.kv_tokens(batch, speed.lengths(batch)) for batch in speed.LENGTHS)
        requests = max(speed.LENGTHS)
    async with start_pair("bfloat16", kv_tokens, logs, head_requests=requests) as pair:
        pair.describe()
        return await (check(pair) if what == "exactness" else measure(pair, speed.LENGTHS))

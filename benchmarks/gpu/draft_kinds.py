"""The plugin's answers under right, wrong and erratic drafts, which come on a link of our own."""

import asyncio
import itertools
from typing import Any, NamedTuple

from benchmarks.gpu import exactness, host, link
from benchmarks.gpu.servers import Pair
from benchmarks.harness import results
from spectre.engine_patches.protocol import Commit

WAIT_SECONDS = 1.0  # the engine has a far lower cap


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
    counts = {"Ours accepted": link.accepted}
    if pair.head_steps:
        counts["The head's accepted"] = link.accepted_local
    columns = ["Drafts", "Tokens", "Equal to stock", "Widths", *counts, "Largest error", "Verdict"]
    results.head(None, columns)
    verdicts = []
    for name, case in CASES.items():
        asked = prompts[: case.streams]
        async with link.linked(pair.client, pair.urls["plugin"], case.kind, case.wait) as drafter:
            requests = zip(asked, stock, itertools.cycle(case.settings), strict=False)
            answers = await asyncio.gather(
                *(drafter.generate(prompt, known.tokens, **own) for prompt, known, own in requests)
            )
        error = await judge.error(asked, answers)
        if error > limit:
            verdicts.append("**wrong**")
        else:
            lack = _not_shown(case, drafter.commits, pair.head_steps)
            verdicts.append(f"**{lack}**" if lack else "right")
        equal = sum(a.tokens == b.tokens for a, b in zip(answers, stock, strict=False))
        cells = [sum(len(answer.tokens) for answer in answers), f"{equal} of {len(asked)}"]
        cells.append(", ".join(map(str, sorted(drafter.widths))))
        for count in counts.values():
            cells.append("{} of {}".format(*count(drafter.commits)))
        results.row([name, *cells, f"{error:.2g}", verdicts[-1]])

    verdicts += await exactness.controls(judge, prompts, stock, limit, len(columns))
    return exactness.conclude(pair, verdicts)


def _not_shown(case: Case, commits: list[Commit], head_steps: int) -> str | None:
    """Why right answers would say little about this kind of draft."""
    kind = case.kind
    if kind == "silent" and not head_steps:
        return None
    if kind == "erratic" and not case.wait and not host.on_gpu():
        return None  # a tiny model may be past each of them before it has come
    accepted, verified = (
        link.accepted_local(commits) if kind == "silent" else link.accepted(commits)
    )
    if kind != "wrong" and not accepted:
        return "no draft was accepted"
    if kind != "right" and accepted == verified:
        return "no draft was rejected"
    if kind == "right" and max(len(each.tokens) for each in commits) <= head_steps + 1:
        return "no step committed more than the head could"
    return None

"""Prompts of about 3,000 tokens, with each way to shorten them for a llama.cpp tail.

    python -m benchmarks.long_prompts --prompts question.jsonl [SIDE ...]

A side is `default`, `none`, METHOD or METHOD:KEEP. Each gets a new gateway and a new tail, so its
cache is cold. For each prompt a cold pass times the first draft, and a warm pass the decoding.
The passes are apart because the rig has the prompt cached: a tail reads a new prompt while the
target does. Stock SGLang decodes a few tokens just before each warm pass, for the ratio.
"""

import argparse
import asyncio
import statistics
import time
from dataclasses import dataclass, field, replace
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import long_texts, results, rig
from benchmarks.harness.servers import cpu_seconds
from benchmarks.harness.sides import PACE_TOKENS, POLL_SECONDS, TAILS, Gateway, Servers
from spectre.gateway.tools import stream
from spectre.gateway.tools.bench.report import SideReport, report
from spectre.gateway.tools.bench.trials import Run, Side, Workload
from spectre.gateway.tools.formatting import format_number
from spectre.gateway.tools.terminal import ToolError

METHODS, KEEPS = ("head_tail", "query", "llmlingua"), (0.5, 0.25, 0.1)
SIDES: dict[str, dict[str, Any]] = {
    "default": {},
    "none": {"method": "none"},
    **{f"{m}:{keep}": {"method": m, "keep": keep} for m in METHODS for keep in KEEPS},
}
QUIET_SECONDS = 1.0  # with no CPU time: LLMLingua's worker has finished
COLUMNS = [
    *("Side", "Tail read, tokens", "Read again", "First draft, cold, s"),
    *("Target's prefill, s", "LLMLingua, s"),
    *("Tokens a step", "Tokens/s", "Speed-up (worst to best prompt)", "Equal"),
]


@dataclass
class Cold:
    """One entry for each prompt."""

    tokens_read: list[float] = field(default_factory=list)  # by the tail's own count
    tokens_read_again: list[float] = field(default_factory=list)  # before the warm pass
    first_draft_seconds: list[float | None] = field(default_factory=list)
    llmlingua_seconds: list[float] = field(default_factory=list)  # from the request's start


@dataclass(frozen=True)
class Row:
    side: SideReport
    baseline: SideReport
    cold: Cold
    equal: int  # to the baseline's whole answers
    warnings: list[str]


async def tokens_read(held: rig.Rig, gateway: Gateway) -> float:
    async with held.session.get(f"{gateway.tail.endpoint.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    name = "llamacpp:prompt_tokens_total"
    return sum(s.value for family in families for s in family.samples if s.name == name)


async def await_worker(gateway: Gateway) -> float:
    """Returns when the gateway's children last used the CPU."""
    workers = gateway.server.descendants()[1:]
    used, last = cpu_seconds(workers), time.monotonic()
    while time.monotonic() - last < QUIET_SECONDS:
        await asyncio.sleep(POLL_SECONDS)
        if (now := cpu_seconds(workers)) != used:
            used, last = now, time.monotonic()
    return last


async def measure_side(
    name: str, held: rig.Rig, gateway: Gateway, work: Workload, answers: list[str]
) -> Row:
    stock, side, cold = Side("stock", held.stock), gateway.side(name), Cold()
    pace = replace(work, body=work.body | {"max_tokens": PACE_TOKENS, "ignore_eos": True})
    has_worker = SIDES[name].get("method") == "llmlingua"
    if has_worker:
        await await_worker(gateway)  # it loads its model at the start
    for prompt in work.prompts:
        read, began = await tokens_read(held, gateway), time.monotonic()
        cold.first_draft_seconds.append(await gateway.prime([prompt]))
        cold.tokens_read.append(await tokens_read(held, gateway) - read)
        if has_worker:
            cold.llmlingua_seconds.append(await await_worker(gateway) - began)
        await gateway.prime([prompt])  # the tail may now be shown another version
        cold.tokens_read_again.append(
            await tokens_read(held, gateway) - read - cold.tokens_read[-1]
        )
        for each, workload in ((stock, pace), (side, work)):
            await Run(held.session, workload).time(each, [prompt], [rig.SALT], 0, None)
    baseline, measured = report(work, [stock, side], interrupted=False).sides
    equal = sum(t.answer.text == answers[work.prompts.index(t.prompt)] for t in side.trials)
    log = gateway.server.log.read_text(errors="replace").splitlines()
    warnings = [line for line in log if "compression by" in line]
    warnings += [failure.error for failure in (*stock.failures, *side.failures)]
    row = Row(measured, baseline, cold, equal, warnings)
    show(row, statistics.fmean(map(held.prefill_seconds, work.prompts)))
    return row


def mean(values: list[Any]) -> float | None:
    return statistics.fmean(values) if values and None not in values else None


def show(row: Row, prefill_seconds: float) -> None:
    overall = row.side.overall
    results.row(
        [
            row.side.name + (" **(see below)**" if row.warnings else ""),
            format_number(mean(row.cold.tokens_read), 0),
            format_number(mean(row.cold.tokens_read_again), 0),
            format_number(mean(row.cold.first_draft_seconds)),
            format_number(prefill_seconds, 1),
            format_number(mean(row.cold.llmlingua_seconds), 1),
            format_number(overall.tokens_per_step),
            format_number(overall.decode_rate),
            results.speed_up(overall),
            f"{row.equal}/{overall.answers}",
        ]
    )


async def measure(args: argparse.Namespace, held: rig.Rig) -> None:
    source = rig.load_prompts(args)
    chosen = await long_texts.build(source, args.count, args.tokens, held.count_tokens)
    await held.prefill(chosen)
    work = Workload(chosen, rig.BODY | {"max_tokens": args.max_tokens})
    results.head(
        "Long prompts", ["Prompt", "Tokens", "Cold prefill, s", "Answer", "Stock tokens/s"]
    )
    answers, saved = [], {"prompts": [], "sides": []}
    for prompt in chosen:
        body = rig.body(prompt.messages, args.max_tokens)
        answer = await stream.ask(held.session, held.stock, body)
        answers.append(answer.text)
        facts = [prompt.place, answer.prompt_tokens, round(held.prefill_seconds(prompt), 1)]
        facts += [answer.tokens, round(answer.decode_tokens / (answer.decode_seconds or 1), 2)]
        results.row(facts)
        saved["prompts"].append(facts)

    warnings = []
    with Servers(held, args.set) as servers:
        results.head("Compression", COLUMNS)
        for name in SIDES:
            if args.sides and not {name, name.partition(":")[0]} & set(args.sides):
                continue
            (tail,) = await servers.tails(TAILS["llama.cpp"])
            try:
                gateway = await servers.gateway(tail, {"compression": SIDES[name]})
                if name == "default":
                    await gateway.time_prefills(source)
                row = await measure_side(name, held, gateway, work, answers)
                saved["sides"].append(row)
                warnings += [f"{name}: {warning}" for warning in row.warnings]
                results.save(args.json, "-".join(["long-prompts", *args.sides]), saved)
            except (ToolError, stream.AnswerError) as error:
                results.row([f"{name} **failed**"])
                warnings.append(f"{name}: {error}")
            servers.stop()
    for warning in warnings:
        print(f"\n**Warning.** {warning}")


def main() -> None:
    parser = rig.parser(__doc__)
    results.add_options(parser, max_tokens=64)
    parser.add_argument("sides", nargs="*", metavar="SIDE", help=", ".join(SIDES))
    parser.add_argument("--count", type=int, default=3, help="of prompts (default: 3)")
    parser.add_argument("--tokens", type=int, default=2950, help="of each, at least")
    args = parser.parse_args()
    if unknown := set(args.sides) - {*SIDES, *METHODS}:
        parser.error(f"no such side: {', '.join(sorted(unknown))}")
    if not args.prompts:
        parser.error("--prompts is needed: the long prompts are made from that file")
    rig.run(args, measure)


if __name__ == "__main__":
    main()

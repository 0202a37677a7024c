"""`spectre shadow`: replays a log of answers against drafters, and predicts their gain."""

import argparse
import asyncio
import math
import random
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from spectre.gateway.config import loader, values
from spectre.gateway.config.schema import Config, Model
from spectre.gateway.server.command import flag_type, url_flag
from spectre.gateway.shadow.limits import Skip
from spectre.gateway.speculation.profile import Profile
from spectre.gateway.tools import profiles
from spectre.gateway.tools.shadow import answer_log, tables
from spectre.gateway.tools.shadow.answer_log import Entry
from spectre.gateway.tools.shadow.run import Result, replay
from spectre.gateway.tools.signals import run_until_signalled
from spectre.gateway.tools.terminal import ToolError, log, printable, run_tool

ANSWERS = 200
MAX_SHOWN = 10  # bad lines


def _step_times(text: str) -> dict[int, float]:
    times = {}
    for part in text.split(","):
        rows, equals, value = (word.strip() for word in part.rpartition("="))
        try:
            milliseconds = float(value.removesuffix("ms"))
        except ValueError:
            milliseconds = math.nan
        if not 0.001 <= milliseconds <= 3_600_000 or ("," in text and not equals):
            raise ValueError(f"{text!r} is not a time such as 25, or times by rows: 1=25,64=40")
        times[min(values.count(rows), 1 << 20) if equals else 1] = milliseconds
    return dict(sorted(times.items()))


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="spectre shadow",
        description="Replays logged answers against drafters, in their idle time, and reports how"
        " much of them each would have guessed. The target generates nothing.",
    )
    add = parser.add_argument
    add("log", type=Path, nargs="?", metavar="LOG.jsonl", help="prompts with their answers")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--config", type=Path, metavar="FILE", help="each model with `drafters`")
    source.add_argument("--target", type=url_flag, metavar="URL", help="asked only to tokenize")
    add("--drafter", action="extend", nargs="+", default=[], metavar="URL", help="with --target")
    add(
        "--step-ms",
        type=flag_type(_step_times),
        metavar="MS",
        help="the target's time for a token (TPOT) as it runs now, which a prediction needs. By"
        " requests in flight: 1=25,64=40",
    )
    add(
        "--answers",
        type=flag_type(values.count),
        default=ANSWERS,
        metavar="N",
        help=f"drawn from a longer log, for each target; default {ANSWERS}",
    )
    add("--profile", type=Path, metavar="FOLDER", help="write profiles for `spectre plan`")
    args = parser.parse_args(argv)
    if args.log is None and len(args.drafter) > 1:  # --drafter took it
        args.log = Path(args.drafter.pop())
    if args.log is None:
        parser.error("name the log, as the last argument")
    if bool(args.target) != bool(args.drafter):
        parser.error("--target and --drafter go together; a config has `drafters`")
    if args.profile and not args.step_ms:
        parser.error("a profile needs the target's step time: add --step-ms")
    try:
        args.drafter = [values.url(text) for text in args.drafter]
    except ValueError as error:
        parser.error(f"argument --drafter: {error}")
    return args


def _config(args: argparse.Namespace) -> Config:
    if args.config:
        config = loader.load(args.config)
        if not any(model.drafters for model in config.models.values()):
            raise ToolError(f"no model in {args.config} has `drafters`")
        return config
    numbers = [""] if len(args.drafter) == 1 else [f"-{n + 1}" for n in range(len(args.drafter))]
    tails = {f"drafter{n}": Model((url,)) for n, url in zip(numbers, args.drafter, strict=True)}
    return Config({"target": Model((args.target,), tuple(tails))} | tails)


@dataclass
class _Losses:
    log: Path
    counts: Counter[str] = field(default_factory=Counter)
    shown: int = 0

    def add(self, number: int, skip: Skip) -> None:
        self.counts[skip.reason] += 1
        if str(skip) != skip.reason and self.shown < MAX_SHOWN:
            self.shown += 1
            log(f"{self.log}:{number}: {skip}")


def _draw(config: Config, most: int, losses: _Losses) -> dict[str, list[tuple[int, Entry]]]:
    """An even sample for each target, the same in every run. Lines go where the gateway would."""
    models = config.models
    names = {alias: name for name in models for alias in (name, *models[name].aliases)}
    targets = [name for name in models if models[name].drafters]
    drawn: dict[str, list[tuple[int, Entry]]] = {}
    seen, chance = Counter[str](), random.Random(0)
    for number, entry in answer_log.read(losses.log):
        if isinstance(entry, Skip):
            losses.add(number, entry)
            continue
        name = names.get(entry.model, config.fallback) if entry.model else targets[0]
        if name is None:
            why = 'its "model" is not in the config: add it to `aliases`, or set `default`'
            losses.add(number, Skip("unreadable", why))
        elif name not in targets:
            losses.counts["of a model with no drafters"] += 1
        else:
            seen[name] += 1
            if seen[name] <= most:
                drawn.setdefault(name, []).append((number, entry))
            elif (place := chance.randrange(seen[name])) < most:
                drawn[name][place] = number, entry
    return drawn


def _write(found: list[Profile], folder: Path) -> None:
    taken = Counter[str]()
    for profile in found:
        stem = re.sub(r"[^\w.-]", "_", f"{profile.target[:50]}--{profile.tail[:50]}").lstrip(".")
        taken[stem.lower()] += 1
        path = folder / (stem + "_" * (taken[stem.lower()] - 1) + ".json")
        profiles.write(path, profile)
        print(printable(f"Wrote {path}"))


def _run(args: argparse.Namespace) -> int:
    config, losses = _config(args), _Losses(args.log)
    drawn = _draw(config, args.answers, losses)
    if args.profile:
        args.profile.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []

    async def work() -> None:
        for name, entries in drawn.items():
            await replay(config, name, entries, args.step_ms, losses.add, results.append)

    signal = run_until_signalled(work())
    if results:
        print(*map(printable, asyncio.run(tables.render(results))), sep="\n")
        for name in drawn:
            if config.models[name].tokenizer:
                unasked = f"{name} has a `tokenizer`, so it was not asked whether it speculates"
                print(printable(f"{unasked}: the baseline is plain decoding."))
        if not args.step_ms:
            print("\nFor a predicted speed-up, state the target's time for a token: --step-ms")
    if losses.counts:
        print("Skipped:", ", ".join(f"{n} {why}" for why, n in losses.counts.most_common()))
    if args.profile:
        _write([each.profiles[None] for each in results if None in each.profiles], args.profile)
    for result in results:
        if result.problem:
            log(f"spectre shadow: {result.target} with {result.tail}: {result.problem}")
    if signal:
        return 128 + signal
    if not any(result.stats.total.tokens or result.problem for result in results):
        raise ToolError(f"{args.log} has no answer that can be replayed")
    return int(any(result.problem for result in results))


def main(argv: list[str]) -> int:
    try:
        return run_tool("shadow", _run, _arguments(argv))
    except OSError as error:
        log(f"spectre shadow: cannot write {error.filename}: {error.strerror}")
        return 1

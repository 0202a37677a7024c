"""What the replays of a log found, for a terminal."""

from collections.abc import Iterator

from spectre.gateway.shadow.forecast import LEAST_TOKENS, predict
from spectre.gateway.shadow.groups import Group, Tally
from spectre.gateway.shadow.measures import baseline_of
from spectre.gateway.tools.formatting import format_milliseconds, format_percent, format_table
from spectre.gateway.tools.shadow.run import Result

_Predicted = list[tuple[Result, dict[Group | None, float]]]


async def render(results: list[Result]) -> list[str]:
    predicted = [(result, await predict(result.profiles, 1)) for result in results]
    lines = [*_totals(predicted), *_groups(predicted), *_baselines(results)]
    whole = (result.profiles[None] for result in results if None in result.profiles)
    if assumed := dict.fromkeys(each for profile in whole for each in profile.assumptions):
        lines += ["", "The speed-up is simulated, for one stream. Assumed:"]
        lines += [f"  {each}" for each in assumed]
    return lines


def _totals(predicted: _Predicted) -> list[str]:
    rows = [["target", "drafter", "answers", "tokens", "acceptance", "lookup", "call ms"]]
    rows[0] += ["ms a token", "baseline", "predicted"]
    for result, speed_ups in predicted:
        total = result.stats.total
        call = next(iter(result.stats.call_ms().values()), None)
        rows.append(
            [
                *(result.target, result.tail, *_counts(total)),
                format_milliseconds(call.overhead_ms / 1000 if call else None),
                format_milliseconds(call.token_ms / 1000 if call else None),
                *_gain(result, total, speed_ups.get(None)),
            ]
        )
    return format_table(rows, names=2)


def _groups(predicted: _Predicted) -> list[str]:
    rows = [["target", "drafter", "group", "answers", "tokens", "acceptance", "lookup"]]
    rows[0] += ["baseline", "predicted"]
    for result, speed_ups in predicted:
        tallies = result.stats.groups.tallies()
        for group, tally in tallies.items() if len(tallies) > 1 else ():
            name = f"{group.by.replace('_', ' ')} {group.name}"
            gain = _gain(result, tally, speed_ups.get(group))
            rows.append([result.target, result.tail, name, *_counts(tally), *gain])
    note = f"A group needs {LEAST_TOKENS} tokens for a prediction, which takes the times of all."
    return ["", *format_table(rows, names=3), note] if rows[1:] else []


def _counts(tally: Tally) -> list[str]:
    copied = format_percent(tally.copied / tally.tokens if tally.tokens else None)
    return [str(tally.answers), str(tally.tokens), format_percent(tally.acceptance), copied]


def _gain(result: Result, tally: Tally, speed_up: float | None) -> list[str]:
    present = "unknown" if result.local else "plain"
    if own := baseline_of(tally, result.local):
        present = f"{own.length:.2f}" + "*" * (own.basis == "server_average")
    return [present, f"{speed_up:.2f}x" if speed_up else "-"]


def _baselines(results: list[Result]) -> Iterator[str]:
    for result in {result.target: result for result in results}.values():
        if local := result.local:
            yield ""
            yield (
                f"{result.target} runs its own {local.name}. The baseline is its"
                " acceptance length, and the prediction is the gain over it."
            )
            tallies = result.stats.total, *result.stats.groups.tallies().values()
            baselines = [baseline_of(tally, local) for tally in tallies]
            if any(each and each.basis == "server_average" for each in baselines):
                yield (
                    "* The server's average since it started, not that of these answers. For"
                    " theirs, log responses to requests with return_spec_tokens_details, or on vLLM"
                    " those of a server with --per-request-spec-decode-metrics summary."
                )
            if None in baselines and not local.acceptance_length:
                yield "It has run too few steps to have an average: send it some requests first."

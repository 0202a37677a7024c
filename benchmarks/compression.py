"""How often the tail has the target's token right, when it is shown a shortened prompt.

    python -m benchmarks.compression TRACES ...

The files are from `benchmarks.traces`. No engine runs, and nothing is timed. Prompt lookup sees
the whole prompt, so it makes up for a part of the loss. The controller's `Proposer` chooses
between its token and the tail's, with estimates that it learns from one answer after another.
"""

import argparse
import json
import math
from array import array
from pathlib import Path

from benchmarks.harness import hindsight, results
from spectre.compression.shorten import Lexicon, shorten
from spectre.gateway.speculation.calibration import Calibration
from spectre.gateway.speculation.drafts import DraftResult
from spectre.gateway.speculation.lookup import Lookup
from spectre.gateway.speculation.proposal import EMPTY
from spectre.gateway.speculation.proposer import Proposer
from spectre.gateway.speculation.scoring import judge
from spectre.gateway.speculation.sequence import SequenceState
from spectre.gateway.tools.bench.figures import interval
from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import models
from spectre.gateway.vocabulary import files

METHODS, KEEPS = ("auto", "head_tail"), (0.5, 0.25, 0.1)
COLUMNS = ["Method", "Kept", "Tail right", "Over the whole prompt's"]
COLUMNS += ["Right with lookup", "Over the whole prompt's"]


def right_tokens(trace: hindsight.Trace, calibration: Calibration) -> tuple[int, int]:
    """Of the tail alone, and with the lookup."""
    proposer = Proposer()
    sequence = SequenceState(0, array("q"), calibration, lookup=Lookup(trace["prompt"], []))
    alone = with_lookup = 0
    for token, ((guess, logprob), _) in zip(trace["answer"], trace["tail"], strict=True):
        drafted = proposer.read(DraftResult((guess,), (math.exp(logprob),)), 1)
        draft = proposer.merge(sequence, EMPTY, drafted)
        alone += guess == token
        with_lookup += draft.tokens[0] == token
        judge(sequence, draft, (token,), len(sequence.output))
        sequence.commit((token,))
        calibration.learn()
    return alone, with_lookup


def count_right(traces: list[hindsight.Trace], shown: list[list[int]], folder: Path):
    """Those two counts, each by answer."""
    guessed = [trace | {"prompt": prompt} for trace, prompt in zip(traces, shown, strict=True)]
    hindsight.add_guesses(guessed, folder)
    calibration = Calibration()
    counts = [
        right_tokens(trace | {"tail": each["tail"]}, calibration)
        for trace, each in zip(traces, guessed, strict=True)
    ]
    return list(zip(*counts, strict=True))


def cells(right: list[int], whole: list[int], tokens: int) -> list[str]:
    ratio = f"{sum(right) / sum(whole):.3f}"
    rows = [(ours, 1, theirs, 1) for ours, theirs in zip(right, whole, strict=True)]
    if bounds := interval(rows):
        ratio += " ({:.2f} to {:.2f})".format(*bounds)
    return [f"{sum(right) / tokens:.1%}", ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    traces = [each for path in parser.parse_args().traces for each in json.loads(path.read_text())]
    folder = models.find(demo.DRAFTER).folder
    found = files.read(files.Wanted(str(folder), None, download=False))
    lexicon = Lexicon(found.pieces, found.special)
    prompts, tokens = [t["prompt"] for t in traces], sum(len(t["answer"]) for t in traces)
    whole = count_right(traces, prompts, folder)

    def row(method: str, keep: float, counts) -> None:
        alone, with_lookup = (cells(*pair, tokens) for pair in zip(counts, whole, strict=True))
        results.row([method, f"{keep:.0%}", *alone, *with_lookup])

    results.head(f"{len(traces)} prompts, {tokens} tokens of answers", COLUMNS)
    row("none", 1, whole)
    for method in METHODS:
        for keep in KEEPS:
            shown = [
                list(shorten(each, int(keep * len(each)), lexicon, method)) for each in prompts
            ]
            row(method, keep, count_right(traces, shown, folder))


if __name__ == "__main__":
    main()

"""One draft step: which jobs get rows in the next forward pass, and what they gain from it."""

from collections.abc import Sequence

from .passes import Passes, Run
from .streams import Job


def read(passes: Passes, jobs: Sequence[Job]) -> None:
    """Reads one chunk of prompts, the oldest first."""
    room = passes.limits.chunk
    runs: list[Run] = []
    for job in jobs:
        stream = job.stream
        if tokens := stream.tokens[stream.read : stream.read + room].tolist():
            runs.append(Run(stream, tokens))
            room -= len(tokens)
    for job, (stream, tokens, _), choice in zip(jobs, runs, passes.prefill(runs), strict=False):
        if len(tokens) == stream.unread:
            job.take([], [choice])
        else:
            stream.read += len(tokens)


def draft(passes: Passes, jobs: Sequence[Job]) -> None:
    """Each job that fits gains a token, and one more for each token of its hunch that holds."""
    spare = passes.limits.free_rows - sum(job.stream.unread for job in jobs)
    runs: list[Run] = []
    hunches: list[tuple[Job, list[int]]] = []
    rows = 0
    for job in jobs:
        stream = job.stream
        if rows + stream.unread <= passes.limits.rows:
            hunch = stream.hunch(min(spare // len(jobs), job.missing - 1))
            runs.append(Run(stream, [*stream.tokens[stream.read :], *hunch], len(hunch) + 1))
            hunches.append((job, hunch))
            rows += stream.unread + len(hunch)
    forward = passes.decode if rows == len(runs) or passes.has_graphs else passes.prefill
    choices = iter(forward(runs))
    for job, hunch in hunches:
        job.take(hunch, [next(choices) for _ in range(len(hunch) + 1)])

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
            runs.append(Run(stream, tokens, job.draws(1)))
            room -= len(tokens)
    for job, (stream, tokens, _), choice in zip(jobs, runs, passes.prefill(runs), strict=False):
        if len(tokens) == stream.unread:
            job.take([], [choice])
        else:
            stream.read += len(tokens)


def draft(passes: Passes, jobs: Sequence[Job]) -> None:
    """Each job that fits gains a token, and one more for each accepted n-gram draft token."""
    spare = passes.limits.free_rows - sum(job.stream.unread for job in jobs)
    runs: list[Run] = []
    ngram_drafts: list[tuple[Job, list[int]]] = []
    rows = 0
    for job in jobs:
        stream = job.stream
        if rows + stream.unread <= passes.limits.rows:
            ngram_draft = stream.ngram_draft(min(spare // len(jobs), job.missing - 1))
            tokens = [*stream.tokens[stream.read :], *ngram_draft]
            runs.append(Run(stream, tokens, job.draws(len(ngram_draft) + 1)))
            ngram_drafts.append((job, ngram_draft))
            rows += stream.unread + len(ngram_draft)
    forward = passes.decode if rows == len(runs) or passes.has_graphs else passes.prefill
    choices = iter(forward(runs))
    for job, ngram_draft in ngram_drafts:
        job.take(ngram_draft, [next(choices) for _ in range(len(ngram_draft) + 1)])

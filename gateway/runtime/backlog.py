"""Splits what has piled up on a link into parts that hold the event loop only briefly."""

from collections.abc import Iterator, Sequence

from spectre.engine_patches.protocol import Closed, Verdict
from spectre.gateway.runtime.link import Announced

PART_COMMITS = 160  # a step of 128 sequences and a few prefills, in about 10 ms
PROMPT_BYTES = 256  # count as one commit, so that no verdict waits for a long prompt's decoding

Message = Announced | Verdict | Closed


def parts(messages: Sequence[Message]) -> Iterator[tuple[Sequence[Message], bool]]:
    """Each part, and whether a later one has a newer step."""
    start = work = 0
    steps = [at for at, m in enumerate(messages) if isinstance(m, Verdict) and m.step]
    for at, message in enumerate(messages):
        if isinstance(message, Closed):
            continue  # it stays with its last verdict, so that nothing is drafted for it
        if isinstance(message, Verdict):
            more = 1 + len(message.commits)
        else:
            more = 1 + len(message.prompt) // PROMPT_BYTES
        if work and work + more > PART_COMMITS:
            yield messages[start:at], bool(steps) and steps[-1] >= at
            start, work = at, 0
        work += more
    yield messages[start:], False

"""Head and tail, cut at boundaries, and in the same places from one turn to the next."""

import numpy as np

from .head_tail import HEAD_SHARE
from .prompt import Mask, Prompt

REACH = 96  # tokens given up, at most, for a better place to cut


def select(prompt: Prompt, budget: int) -> Mask:
    """The head, the opening of the message in which the tail starts, and the tail.

    The tail starts on a grid that is counted from the prompt's start. So while the prompt grows
    by less than a cell, the result only grows at its end, and a prefix cache keeps hitting.
    """
    length = len(prompt)
    # A power of two, so that a budget that is a share of a growing prompt seldom moves it.
    cell = 1 << max(int(budget * HEAD_SHARE).bit_length() - 1, 0)
    reach = min(cell // 2, REACH)
    head = prompt.cut(cell, -reach)
    first = -((budget - cell - length) // cell) * cell
    for line in range(first, min(first + 2 * cell, length), cell):
        tail = prompt.cut(line, reach)
        message = prompt.message_at(tail)
        body = int(prompt.bodies[message])
        keep = np.zeros(length, np.bool_)
        keep[:head] = keep[tail:] = True
        keep[body : prompt.cut(body + reach, -reach // 2)] = True  # a question may stand here
        keep = prompt.framed(keep)
        if np.count_nonzero(keep) <= budget:
            return keep
    return _by_position(length, budget)


def _by_position(length: int, budget: int) -> Mask:
    """For a budget that the frames alone would break."""
    head = int(budget * HEAD_SHARE)
    keep = np.ones(length, np.bool_)
    keep[head : length - (budget - head)] = False
    return keep

"""Keeps the passages that the question needs, ranked by BM25 over tokens and pairs of them."""

import numpy as np
from numpy.typing import NDArray

from . import ends
from .lexicon import ASKS
from .prompt import Mask, Positions, Prompt

Scores = NDArray[np.float64]

EDGE = 64  # tokens at each end of the last message, in which the question is looked for
HEAD = 256  # the most that is kept of the prompt's start, whatever it says
LONGEST = 64  # tokens; a longer sentence is split
ASIDE = 0.1  # the weight of the edges' other sentences
K1, B = 1.2, 0.75  # BM25's usual constants
# An answer often stands beside the sentence that matches, so neighbours share in its score.
SPREAD = 0.5 ** np.abs(np.arange(-3, 4))


def select(prompt: Prompt, budget: int) -> Mask:
    starts = _sentences(prompt)
    sizes = np.diff(starts, append=len(prompt))
    edges = prompt.edges(min(budget // 8, HEAD), min(budget // 6, EDGE))
    costs = sizes - np.add.reduceat(edges, starts, dtype=np.int64)
    scores = _scores(prompt, starts, sizes, *_question(prompt, starts))
    scores[costs == 0] = 0  # the question matches itself, which says nothing of its neighbours
    scores = np.convolve(scores, SPREAD)[len(SPREAD) // 2 :][: len(starts)]
    # Among weak matches the earlier one wins: a summary, which matches little, starts at the top.
    scores += scores.mean() * (1 - starts / len(prompt))
    order = np.argsort(-scores, kind="stable")
    spent = np.cumsum(costs[order])
    room = budget - int(np.count_nonzero(prompt.framed(edges)))
    for attempt in range(1, 5):  # what the frames will cost is known only afterwards
        chosen = np.zeros(len(starts), np.bool_)
        chosen[order[: np.searchsorted(spent, room, "right")]] = True
        keep = prompt.framed(edges | np.repeat(chosen, sizes))
        excess = int(np.count_nonzero(keep)) - budget
        if excess <= 0:
            return keep
        room = max(room - excess * attempt, room * budget // (budget + excess) // attempt)
    return ends.select(prompt, budget)


def _sentences(prompt: Prompt) -> Positions:
    """Where each starts. Every token is in one, and none crosses a frame's edge."""
    marks = np.concatenate(([True], prompt.sentences(1, len(prompt)), [True]))
    marks[prompt.opens] = marks[prompt.bodies] = True
    found = np.flatnonzero(marks)
    # Long ones are split on a grid, at the first word (or else character) after each line.
    lines = np.arange(LONGEST, len(prompt) - LONGEST, LONGEST)
    lines = lines[np.diff(found)[np.searchsorted(found, lines, "right") - 1] > 3 * LONGEST // 2]
    marks[prompt.words_after(lines)] = True
    return np.flatnonzero(marks[:-1])


def _question(prompt: Prompt, starts: Positions) -> tuple[Positions, Scores]:
    """The positions of its tokens, and the weight of each."""
    start, end = prompt.last_body()
    opening = min(start + EDGE, end)
    positions = np.append(np.arange(start, opening), np.arange(max(end - EDGE, opening), end))
    sentences = np.searchsorted(starts, positions, "right")
    asking = np.isin(sentences, sentences[prompt.flags[positions] & ASKS != 0])
    if not asking.any():  # an instruction is the first sentence or the last
        asking = np.isin(sentences, [sentences[:1], sentences[-1:]])
    return positions, np.where(asking, 1.0, ASIDE)


def _scores(
    prompt: Prompt, starts: Positions, sizes: Positions, question: Positions, weights: Scores
) -> Scores:
    # The question's terms are numbered from 1, and a pair of them is first * base + second.
    terms = prompt.lexicon.terms
    asked = np.setdiff1d(terms.take(prompt.ids[question], mode="clip"), [0])
    base = len(asked) + 1
    numbers = np.zeros(len(terms), np.int32)
    numbers[asked] = np.arange(1, base)
    singles = numbers.take(terms).take(prompt.ids, mode="clip")
    pairs = np.append(singles[:-1] * base + singles[1:], np.int32(0))
    pairs *= (singles > 0) & (pairs != singles * base)
    weight = np.zeros(base * base)
    for keys in (singles, pairs):
        np.maximum.at(weight, keys[question], weights)
    weight[0] = 0

    norms = K1 * (1 - B + B * sizes / sizes.mean())
    scores = np.zeros(len(starts))
    for keys in (singles, pairs):
        hits = np.flatnonzero((weight > 0).take(keys))
        sentences = np.searchsorted(starts, hits, "right") - 1
        cells, counts = np.unique(sentences * len(weight) + keys[hits], return_counts=True)
        where, key = np.divmod(cells, len(weight))
        holding = np.bincount(key, minlength=len(weight))
        worth = weight * np.log1p((len(starts) - holding + 0.5) / (holding + 0.5))
        scores += np.bincount(where, worth[key] * counts / (counts + norms[where]), len(starts))
    return scores

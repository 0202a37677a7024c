"""For `replay`: the ceiling of a perfect controller, and ideas that are not built."""

import copy
import heapq
import math
import random

from benchmarks import results
from benchmarks.traces import TEMPERATURE
from spectre.gateway.speculation.lookup import Lookup

LONGEST = 7


def ceiling(traces, machine, free_drafts):
    """Every length chosen with hindsight, and lookup used exactly where it is right.

    Unless drafts are free, the target waits for the tail's tokens, and for none that is wrong.
    """
    plain = best = 0.0
    for trace in traces:
        lookup, looked_up = Lookup(trace.prompt, []), []
        for token in trace.answer:
            looked_up.append(lookup.match is not None and lookup.token(lookup.match) == token)
            lookup.commit(token)
        end = len(trace.answer)
        left = [0.0] * (end + 1)  # seconds from each position on
        for at in range(end - 1, 0, -1):
            options, drafted = [machine.step(1) + left[at + 1]], 0
            for n in range(1, min(LONGEST, end - at - 1) + 1):
                if not looked_up[at + n - 1]:
                    if trace.tail[at + n - 1][0][0] != trace.answer[at + n - 1]:
                        break
                    drafted += 1
                wait = machine.call(drafted) if drafted and not free_drafts else 0
                options.append(wait + machine.step(n + 1) + left[at + n + 1])
            left[at] = min(options)
        plain, best = plain + (end - 1) * machine.step(1), best + left[1]
    return plain / best


def shaped(traces, machine, branches):
    """Each step verifies the likeliest nodes of a chain or a tree, at the best cut-off.

    The target waits for the drafts. Generously to trees, all branches are drafted as one batch.
    """

    def speed_up(least):
        plain = seconds = 0.0
        for trace in traces:
            at, end = 1, len(trace.answer)
            plain += (end - 1) * machine.step(1)
            while at < end:
                rows, accepted, depth = _grow(trace, at, least, branches)
                seconds += machine.step(1 + rows) + machine.call(min(depth + 1, LONGEST))
                at += accepted + 1
        return plain / seconds

    return max(speed_up(least) for least in (0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4))


def _grow(trace, start, least, branches):
    rows = accepted = deepest = 0
    heap = [(-1.0, 0, True)]  # a node's chance, its depth, and whether it is on the answer's path
    while heap and rows <= LONGEST and (not rows or -heap[0][0] >= least):
        chance, depth, right = heapq.heappop(heap)
        rows, deepest = rows + 1, max(deepest, depth)
        accepted = max(accepted, depth * right)
        if start + depth < len(trace.answer) - 1:
            for token, confidence in trace.choices(start + depth, not right)[:branches]:
                on_path = right and token == trace.answer[start + depth]
                heapq.heappush(heap, (chance * confidence, depth + 1, on_path))
    return rows - 1, accepted, deepest


def tempered(top):
    total = sum(math.exp(logprob / TEMPERATURE) for _, logprob in top)
    return {token: math.exp(logprob / TEMPERATURE) / total for token, logprob in top}


def sharing_noise(trace, rand):
    """The trace as if the tail drew with the target's Gumbel noise, given what the target drew."""

    def gumbel():
        return -math.log(rand.expovariate(1))

    shared = copy.copy(trace)
    shared.tail = []
    for drawn, target, tail in zip(trace.answer, trace.target, trace.logprobs, strict=True):
        theirs, ours, top = tempered(target), tempered(tail), gumbel()
        scores = {}
        for token, share in ours.items():
            noise = gumbel()
            if token in theirs:  # the drawn token had the top score, and all others less
                logprob = math.log(theirs[token])
                below = -math.log(math.exp(-top) + math.exp(-logprob - noise))
                noise = (top if token == drawn else below) - logprob
            scores[token] = math.log(share) + noise
        total = sum(map(math.exp, scores.values()))
        first_two = sorted(scores, key=scores.get, reverse=True)[:2]
        shared.tail.append([(token, math.exp(scores[token]) / total) for token in first_two])
    return shared


def halves(traces, machine, streams):
    """Two half-batches take turns, at the best fixed length: one is drafted, the other verified."""
    rights = [
        top[0][0] == token for t in traces for top, token in zip(t.tail, t.answer, strict=True)
    ]

    def speed_up(length):
        at = steps = 0
        while at < len(rights):
            at, steps = at + 1 + [*rights[at : at + length], False].index(False), steps + 1
        call = machine.call(length) * (1 + machine.crowd * (streams // 2 - 1))
        turn = max(machine.step(streams // 2 * (length + 1)), call)
        return len(rights) / steps * machine.step(streams) / (2 * turn)

    return max(speed_up(width - 1) for width in machine.widths[1:])


def show(greedy, sampled, machines, replay):
    def ours(traces, machine, streams=1):
        return replay(traces, machine, streams)[0]["all"]

    def against(new, old):
        return f"{new:.2f}x against {old:.2f}x ({new / old - 1:+.0%})"

    results.head("Ceilings and ideas (simulated)", ["", *(machine.name for machine in machines)])
    for name, free in (("the target waits for drafts", False), ("drafts are free", True)):
        results.row([f"Hindsight; {name}", *(f"{ceiling(greedy, m, free):.2f}x" for m in machines)])
    trees = (against(shaped(greedy, m, 2), shaped(greedy, m, 1)) for m in machines)
    results.row(["Trees, against chains", *trees])
    rand = random.Random(0)
    shared = [sharing_noise(trace, rand) for trace in sampled]
    noise = (against(ours(shared, m), ours(sampled, m)) for m in machines)
    results.row([f"Shared noise at temperature {TEMPERATURE}, against greedy drafts", *noise])
    for streams in (4, 32, 128):
        turns = (against(halves(greedy, m, streams), ours(greedy, m, streams)) for m in machines)
        results.row([f"Half-batches at {streams} streams, against the controller", *turns])

"""Makes a sequence's guess from a tail's tokens and the lookup's, and keeps it in step."""

from collections.abc import Sequence

from spectre.gateway.speculation.calibration import Chances
from spectre.gateway.speculation.drafts import DraftResult
from spectre.gateway.speculation.estimates import LONG_MEMORY, Acceptance
from spectre.gateway.speculation.lookup import Match
from spectre.gateway.speculation.records import TailRecord
from spectre.gateway.speculation.sequence import LOOKUP, Hint, Track, judge, rest_of

FIRM = 0.8  # a looked-up token this sure is not worth a tail's time
LEAST_CHANCE = 0.15  # of a run of looked-up tokens


class Proposer:
    """One for each target."""

    def __init__(self) -> None:
        self._lookups = Chances(LOOKUP), Chances(LOOKUP)  # for greedy and for sampled answers
        self.vocab_size = 1 << 63  # the target's; a prompt's ids can be larger, as an image's are
        self.copied = Acceptance(LONG_MEMORY)  # tokens that the lookup had right

    def commit(self, track: Track, tokens: Sequence[int]) -> Hint | None:
        """Returns the hint that these tokens prove wrong."""
        wrong = judge(track.guess, tokens)
        lines = (rest_of(line, tokens) for line in (track.guess, *track.branches))
        track.guess, track.branches = next(filter(None, lines), []), []
        track.offered = rest_of(track.offered, tokens) or []
        track.output.extend(tokens)
        track.stumped = False
        if lookup := track.lookup:
            for token in tokens:
                if found := self._found(track, lookup.match):
                    found.judge(token)
                self.copied.observe(bool(found and found.token == token))
                lookup.commit(token)
        return wrong

    def extend(self, track: Track, line: list[Hint], most: int) -> list[Hint]:
        """A firm guess, and as many looked-up tokens after it as are likely."""
        if not (lookup := track.lookup):
            return line
        match, run, firm = line[-1].match if line else lookup.match, 1.0, True
        line, tokens = [*line], [hint.token for hint in line]
        while len(line) < most and (hint := self._found(track, match)):
            if (run := run * hint.chance) < LEAST_CHANCE:
                break
            tokens.append(hint.token)
            hint.match = match = lookup.after(match, tokens)
            hint.firm = firm = firm and hint.chance >= FIRM
            hint.estimates = ()  # `commit` judges the lookup at every token
            line.append(hint)
        return line

    def weave(
        self,
        track: Track,
        tail: TailRecord,
        stem: list[Hint],
        reply: DraftResult,
        passed: Sequence[int],
    ) -> list[Hint]:
        """The stem and the reply after it, less the tokens that the target has `passed`."""
        choices = self._choices(track, tail, reply)
        if judge(choices, passed):
            return []
        choices, lookup = choices[len(passed) :], track.lookup
        if not lookup:
            return stem + choices
        chances = tail.chances[track.sampled]
        match = stem[-1].match if stem else lookup.match
        line, tokens = [*stem], [hint.token for hint in stem]
        for choice in choices:
            found = self._found(track, match)
            hint = chances.weigh(choice, found) if found else choice
            tokens.append(hint.token)
            hint.match = match = lookup.after(match, tokens)
            line.append(hint)
            if hint is not choice:
                break  # the tail went on from its own token
        return line

    def branch(self, track: Track, at: int, rival: Hint) -> list[Hint]:
        """The guess up to that place, then the rival."""
        stem = track.guess[:at]
        if lookup := track.lookup:
            match = stem[-1].match if stem else lookup.match
            rival.match = lookup.after(match, [*(hint.token for hint in stem), rival.token])
        return [*stem, rival]

    def _choices(self, track: Track, tail: TailRecord, reply: DraftResult) -> list[Hint]:
        chances, count = tail.chances[track.sampled], len(reply.tokens)
        overall = tail.acceptance, track.acceptance.setdefault(tail.name, Acceptance(memory=32))
        confidences = reply.confidences[:count]
        tail.confides = len(confidences) == count and all(0 <= each <= 1 for each in confidences)
        if not tail.confides:
            confidences = (tail.usual_acceptance,) * count
        hints = list(map(chances.of_choice, reply.tokens, confidences))
        for hint in hints:
            hint.estimates += overall
        for hint, (token, confidence) in zip(hints, reply.runners_up, strict=False):
            if 0 < confidence <= 1 and token != hint.token:
                hint.rivals = (chances.of_choice(token, confidence, second=True),)
        return hints

    def _found(self, track: Track, match: Match | None) -> Hint | None:
        if match is None or track.lookup is None:
            return None
        if (token := track.lookup.token(match)) >= self.vocab_size:
            return None
        return self._lookups[track.sampled].of_match(token, match)

"""What one target has learned about one tail. It outlives links, reloads and the tail's faults."""

from math import inf

import numpy as np

from spectre.gateway.speculation.calibration import FIRST_ACCEPTANCE, ONE, Calibration
from spectre.gateway.speculation.estimates import Acceptance, DraftTime
from spectre.gateway.speculation.local_drafter import LocalDrafter
from spectre.gateway.speculation.sequence import SequenceState

MEMORY = 1024  # tokens, over which acceptance is known to about 0.01
PRIOR_WEIGHT = 24  # tokens of a sequence's own that count as much as all other sequences
FIRST_WEIGHT = 8  # tokens that FIRST_ACCEPTANCE counts for: two calls outweigh it
FIRST_SECOND_CHOICE = 0.4  # as for SmolLM2-135M against 1.7B
SLOW_CALLS = 2  # given up in a row, that count towards a tail's call time
PROBATION = 4  # calls that have to be on time before a tail that was late is waited for again
JITTER_SECONDS = 0.02  # that any call may lose to the network and the two event loops


class TailRecord:
    def __init__(self, name: str) -> None:
        self.name = name
        self.acceptance = Acceptance(MEMORY)
        self._second_choices = Acceptance(MEMORY)
        self.calibrations = Calibration(), Calibration()  # for greedy and for sampled answers
        self.time = DraftTime()
        self.probation = 0
        self.has_confidences = False
        self.drafts_branches = False
        self.most_branches = inf  # in a call, since it last had no room for those asked of it
        self._unanswered = 0  # calls given up in a row

    @property
    def usual_acceptance(self) -> float:
        return self.acceptance.rate(FIRST_ACCEPTANCE, FIRST_WEIGHT)

    @property
    def second_choice(self) -> float:
        """How often it is right where the first is wrong."""
        return self._second_choices.rate(FIRST_SECOND_CHOICE, FIRST_WEIGHT)

    @property
    def tried(self) -> bool:
        return self.acceptance.judged >= PRIOR_WEIGHT

    @property
    def local_agreement(self) -> float | None:
        """How often the target's own drafter has a token that this tail has right."""
        agreements = [each for one in self.calibrations for each in one.agreements.values()]
        both, right = np.sum([(0, 0), *(each.shared_tokens for each in agreements)], axis=0)
        return float(both / right) if right else None

    def acceptance_for(self, sequence: SequenceState) -> float:
        own = sequence.acceptance.get(self.name)
        return own.rate(self.usual_acceptance, PRIOR_WEIGHT) if own else self.usual_acceptance

    def learn(self, local: LocalDrafter) -> None:
        for calibration in self.calibrations:
            right, wrong, rescued = calibration.learn()
            self.acceptance.observe_many(right, wrong)
            if rescued is not None:
                self._second_choices.observe_many(rescued, max(0, wrong - rescued))
            for level, agreement in calibration.agreements.items():
                probs = np.frombuffer(calibration.table, np.uint8) / ONE
                agreement.learn(probs, local.acceptance_at(level), local.length)

    def before_probe(self, drafting: bool) -> None:
        """Probes are few and small, so what led to drafting being off has to fade.

        `drafting`: it is off only for the sequences that are left to a local drafter.
        """
        for calibration in self.calibrations:
            for agreement in calibration.agreements.values():
                if not (drafting and agreement.helps):
                    agreement.forget()
        if drafting:
            return
        self.acceptance.forget(PRIOR_WEIGHT)
        if self.time.age():  # what takes its place is a hope, which the target should not wait on
            self.probation = max(self.probation, 1)

    def answered(self, sequences: int, tokens: int, seconds: float, branches: int = 0) -> None:
        on_time = seconds <= JITTER_SECONDS + 2 * self.time.predict(sequences, tokens, branches)
        if self.probation:
            self.probation = self.probation - 1 if on_time else PROBATION
        self.time.observe(sequences, tokens, seconds, branches)
        self._unanswered = 0

    def observe_branches(self, asked: int, drafted: int) -> None:
        """Other gateways' streams and a full KV pool take room that its capacity does not show."""
        self.drafts_branches |= drafted > 0
        if drafted < 0.75 * asked:  # a few are always lost to sequences that have ended
            self.most_branches = drafted
        else:  # it doubles in about 7 calls, so that room which has come free is found
            self.most_branches = 1.1 * self.most_branches + 0.1

    def gave_up(self, sequences: int, tokens: int, seconds: float, branches: int = 0) -> None:
        """A few in a row show a slow tail. More are an outage, which says nothing of its speed."""
        if self.probation:
            self.probation = PROBATION
        if self._unanswered < SLOW_CALLS:
            self.time.observe(sequences, tokens, seconds, branches)
        self._unanswered += 1

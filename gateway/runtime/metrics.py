"""The metrics of speculation and shadow mode. Label values come from the config or a fixed set."""

from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge

MODES = ("ordinary", "parallel", "off")
_OverWorkers = Literal["livesum", "livemin"]


class DraftMetrics:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"spectre_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str, mode: _OverWorkers = "livesum") -> Gauge:
            return Gauge(f"spectre_{name}", text, labels, registry=registry, multiprocess_mode=mode)

        pair = "model", "source"
        self.offered = counter("draft_tokens_offered", "Draft tokens that were verified", *pair)
        self.accepted = counter("draft_tokens_accepted", "Draft tokens that were kept", *pair)
        self.late = counter("draft_tokens_late", "Draft tokens that came after their step", *pair)
        self.rollbacks = counter("rollbacks", "Guesses that turned out wrong", *pair)
        self.calls = counter("draft_calls", "Calls to drafters", "source", "outcome")
        self.call_seconds = counter("draft_call_seconds", "Time in calls that succeeded", "source")
        self.tail_tokens = counter("draft_tail_tokens", "As the tail counts them", "source", "kind")
        self.first_drafts = counter("first_drafts", "Sequences that got a tail's draft", "model")
        self.first_draft_seconds = counter("first_draft_seconds", "Time until then", "model")
        self.native_seconds = counter("tail_native_seconds", "With native requests", "source")
        self.delay_seconds = counter("tail_delay_seconds", "Of those, lost to drafts", "source")
        self.steps = counter("target_steps", "Decode steps, once for each sequence", "model")
        self.tokens = counter("target_tokens", "Tokens that those steps committed", "model")
        self.step_seconds = counter("target_step_seconds", "Time in those steps", "model")
        self.wait_seconds = counter("target_wait_seconds", "Waiting before those steps", "model")
        self.link_failures = counter("link_failures", "Links refused or lost", "model", "cause")
        self.shadow_answers = counter(
            "shadow_answers", "Answers that were replayed to their end", *pair
        )
        self.shadow_tokens = counter(
            "shadow_tokens", "Tokens of those that the drafter had to guess", *pair
        )
        self.shadow_accepted = counter("shadow_tokens_right", "Tokens that it guessed right", *pair)
        self.shadow_skipped = counter(
            "shadow_skipped", "Sampled answers not replayed", "model", "reason"
        )
        self.links = gauge("link_up", "Open links", "model")
        self.sequences = gauge("sequences", "Sequences that are followed", "model")
        self.mode = gauge("speculation_mode", "Open links by their last mode", "model", "mode")
        text = "1 while every replica can get drafts."
        self.drafting = gauge("drafting", text, "model", mode="livemin")

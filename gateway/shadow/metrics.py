"""The metrics of shadow mode. Every label value comes from the config or from a fixed set."""

from prometheus_client import CollectorRegistry, Counter


class ShadowMetrics:
    def __init__(self, registry: CollectorRegistry | None) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"spectre_shadow_{name}", text, labels, registry=registry)

        pair = "model", "source"
        self.answers = counter("answers", "Answers that were replayed to their end", *pair)
        self.tokens = counter("tokens", "Tokens of those that the drafter had to guess", *pair)
        self.accepted = counter("tokens_right", "Tokens that it guessed right", *pair)
        self.skipped = counter("skipped", "Sampled answers not replayed", "model", "reason")

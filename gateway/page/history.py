"""The last ten minutes, as counts in slots of time. They add up over slots and workers."""

from collections.abc import Iterable, Mapping

from spectre.gateway.runtime.link_metrics import Counts, no_counts

SLOT_SECONDS, SLOTS = 10, 60

Series = dict[int, dict[str, float]]  # by slot; one in which nothing happened is left out


def slot_at(monotonic: float) -> int:
    """The slot of a time. The workers of a gateway share this clock."""
    return int(monotonic // SLOT_SECONDS)


def model_key(model: str) -> str:
    return f"model {model}"


def pair_key(model: str, replica: str, source: str) -> str:
    return f"pair {replica} {source} {model}"


def tail_key(url: str) -> str:
    return f"tail {url}"


def total(slots: Iterable[Mapping[str, float]]) -> Counts:
    counts = no_counts()
    for slot in slots:
        for name, count in slot.items():
            counts[name] += count
    return counts


class History:
    def __init__(self) -> None:
        self.series: dict[str, Series] = {}

    def add(self, key: str, slot: int, counts: Mapping[str, float]) -> None:
        for name, count in counts.items():
            if count > 0:
                kept = self.series.setdefault(key, {}).setdefault(slot, {})
                kept[name] = kept.get(name, 0.0) + count

    def merge(self, key: str, series: Series) -> None:
        """Add another worker's series. A tail's `native` seconds are shared, so count once."""
        for slot, counts in series.items():
            seen = self.series.get(key, {}).get(slot, {}).get("native", 0.0)
            self.add(key, slot, counts | {"native": counts.get("native", 0.0) - seen})

    def forget(self, now: int) -> None:
        for key, series in list(self.series.items()):
            for slot in [slot for slot in series if slot <= now - SLOTS]:
                del series[slot]
            if not series:
                del self.series[key]

    def slots(self, key: str, now: int) -> list[dict[str, float]]:
        """The counts of each slot up to `now`, the oldest first."""
        series = self.series.get(key, {})
        return [series.get(slot, {}) for slot in range(now - SLOTS + 1, now + 1)]

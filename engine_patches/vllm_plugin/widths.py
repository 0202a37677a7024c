"""The widths that a step can have, and how many requests each of them takes."""

from typing import Any, NamedTuple

from ..target.widths import NARROW_WIDTHS, ROW_BUDGET

SETUP = "spectre"  # the key in `additional_config`, which every process gets


class Setup(NamedTuple):
    """What the config no longer says once the plugin and vLLM have changed it."""

    local_length: int  # of the local drafter's drafts; 0 if there is none
    replicas: int  # data-parallel engines
    lockstep: bool  # they share experts, and take each step together

    @classmethod
    def of(cls, config: Any) -> "Setup":
        return cls(*config.additional_config[SETUP])


def has_full_graphs(config: Any) -> bool:
    return bool(config.compilation_config.cudagraph_mode.has_full_cudagraphs())


def _largest_batch(width: int, rows: int, capture_sizes: list[int] | None) -> int:
    """vLLM rounds each size up to whole requests, and drops those that pass the largest."""
    if not capture_sizes:
        return rows // width
    batches = (-(-size // width) for size in capture_sizes)
    captured = max((each for each in batches if each * width <= max(capture_sizes)), default=0)
    return min(rows // width, captured)


class Widths:
    def __init__(self, config: Any) -> None:
        self.narrowest: int = 1 + Setup.of(config).local_length
        self.widest: int = 1 + config.num_speculative_tokens
        self.padded = has_full_graphs(config)  # which take only requests of one width
        every = range(self.narrowest, self.widest + 1)
        captured = self.narrowest, *NARROW_WIDTHS, self.widest
        self.all = tuple(width for width in every if width in captured or not self.padded)
        budget = min(ROW_BUDGET, config.scheduler_config.max_num_batched_tokens)
        sizes = config.compilation_config.cudagraph_capture_sizes if self.padded else None
        self._batches = {width: _largest_batch(width, budget, sizes) for width in self.all}

    def limit(self, batch_size: int) -> int:
        """The widest step that a batch of this size may take."""
        fitting = (width for width, largest in self._batches.items() if batch_size <= largest)
        return max(fitting, default=self.narrowest)

    def fitting(self, batch_size: int, wanted: int) -> int:
        """The narrowest width that holds `wanted` tokens, or else the limit."""
        wanted = min(wanted, self.limit(batch_size))
        return next(width for width in self.all if width >= wanted)

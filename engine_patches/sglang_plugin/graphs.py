"""For each width with drafts, its attention back end and CUDA graphs.

The model runner's own are stock's, and serve prefills and steps without drafts.
"""

import copy
import functools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.runtime_context import get_exec, get_memory, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils import get_available_gpu_memory

from . import memory, widths

logger = logging.getLogger(__name__)

# Where SGLang's LoRA back ends keep the buffers that one set of graphs reads.
_LORA_BUFFERS = (
    "cuda_graph_batch_info",
    "cuda_graph_sgemm_batch_info",
    "decode_cuda_graph_batch_info",
)


class Attribute(NamedTuple):
    owner: Any
    name: str
    value: Any


class VerifyGraphs:
    usage_name = "target_verify"  # in SGLang's accounts of graphs

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.widths = widths.verify_widths(runner.model_config)
        self._attributes: dict[int, list[Attribute]] = {}
        self.batch_limits: dict[int, int] = {}  # by width; a width that is absent has no limit

    def capture(self) -> None:
        """Comes after stock's graphs are captured, and again whenever they are renewed."""
        runner = self._runner
        if runner.device != "cpu":
            logger.warning(
                "SPECTRE's GPU path has not run on a GPU yet: its tests ran on CPUs."
                " Run `make gpu-report` before you rely on it."
            )
        self._attributes.clear()
        slots = memory.state_slots(runner)
        if len(self.widths) == 1 or not widths.verifies() or (widths.any_width() and slots is None):
            return
        self.batch_limits = widths.batch_limits(runner.model_config, slots)
        started, free = time.perf_counter(), get_available_gpu_memory(runner.device, runner.gpu_id)
        for width in sorted(self.batch_limits, reverse=True):
            with setting(self._current()):
                self._capture_width(width)
                self._attributes[width] = self._current()
        logger.info("SPECTRE's largest batch for each width: %s", self.batch_limits)
        if runner.decode_cuda_graph_runner is not None:
            used = free - get_available_gpu_memory(runner.device, runner.gpu_id)
            runner.graph_memory_usage[self.usage_name] = used
            runner.graph_time_usage[self.usage_name] = time.perf_counter() - started
            logger.info("SPECTRE's graphs and attention buffers take %.2f GB", used)

    @contextmanager
    def using(self, width: int) -> Iterator[None]:
        with setting(self._attributes.get(width, [])):
            yield

    def width_limit(self, batch_size: int) -> int:
        """The widest step that a batch of this size may take."""
        limits = self.batch_limits
        return max(width for width in self.widths if batch_size <= limits.get(width, batch_size))

    def fitting_width(self, batch_size: int, rows: int, longest: int) -> int:
        """The width of a padded step whose longest sequence wants `rows`.

        It is less than `rows` where the batch is too large for that many, or where padding would
        take a sequence of `longest` tokens past the context, at which the graphs' page tables end.
        """
        most = min(self.width_limit(batch_size), self._runner.model_config.context_len - longest)
        allowed = [width for width in self.widths if width <= most] or self.widths[:1]
        return next((width for width in allowed if width >= rows), allowed[-1])

    def _capture_width(self, width: int) -> None:
        runner, stock = self._runner, self._runner.decode_cuda_graph_runner
        config = copy.deepcopy(get_exec().graph.cuda_graph_config)
        if stock is not None:
            config.decode.bs = widths.graph_sizes(self.batch_limits[width])
        # GPU back ends read the width once, when they are made.
        spec = {"speculative_num_steps": width - 1, "speculative_num_draft_tokens": width}
        with get_spec().override(**spec), get_exec().graph.override(cuda_graph_config=config):
            self.fill_places()
        # SGLang drops sizes whose rows do not divide among the ranks.
        graphs = runner.decode_cuda_graph_runner
        if stock is not None and graphs.max_bs < min(config.decode.bs[-1], stock.max_bs):
            self.batch_limits[width] = graphs.max_bs

    def fill_places(self) -> None:
        """Fills the `places`, for the width and the batch sizes that SGLang's settings now say."""
        runner, stock = self._runner, self._runner.decode_cuda_graph_runner
        runner.attn_backend = build_verify_backend(runner)
        if stock is not None:
            runner.decode_cuda_graph_runner = type(stock)(runner)

    def places(self) -> list[tuple[Any, str]]:
        runner, lora = self._runner, self._runner.lora_manager
        places = [(runner, "attn_backend"), (runner, "decode_cuda_graph_runner")]
        if lora is not None:
            places.append((lora, "max_bs_in_decode_cuda_graph"))
            places += [(lora.lora_backend, name) for name in _LORA_BUFFERS]
        return places

    def _current(self) -> list[Attribute]:
        return [Attribute(*place, getattr(*place)) for place in self.places() if hasattr(*place)]


@functools.cache
def of(runner: Any) -> VerifyGraphs:
    return VerifyGraphs(runner)


def build_verify_backend(runner: Any) -> Any:
    with (
        # One split: only Triton's decode kernel reads the splits' scratch, gigabytes under MLA.
        get_exec().kernel.override(
            triton_attention_split_tile_size=runner.model_config.context_len
        ),
        # Without a prefix cache, KDA would leave its state where a DECODE step does not look.
        get_memory().override(disable_radix_cache=False),
    ):
        backend = attention_backend_setup.build_attention_backends(model_runner=runner).attn_backend
    runner.kv_index_translator.bind_and_verify_backends([backend])
    return backend


@contextmanager
def as_stock(runner: Any) -> Iterator[None]:
    """The runner warms up and captures in DECODE mode."""
    with setting([Attribute(runner, "spec_algorithm", SpeculativeAlgorithm.NONE)]):
        yield


@contextmanager
def stock_settings() -> Iterator[None]:
    """Attention back ends are made as on a server that does not speculate."""
    with get_spec().override(
        speculative_algorithm=None,
        speculative_attention_mode="decode",
        speculative_eagle_topk=None,
        speculative_num_draft_tokens=None,
        speculative_num_steps=None,
    ):
        yield


@contextmanager
def setting(attributes: list[Attribute]) -> Iterator[None]:
    before = [Attribute(owner, name, getattr(owner, name)) for owner, name, _ in attributes]
    for attribute in attributes:
        setattr(*attribute)
    try:
        yield
    finally:
        for attribute in before:
            setattr(*attribute)

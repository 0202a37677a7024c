"""Forward passes for draft streams, on the scheduler's own model worker but outside its batches."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner.eager_runner import EagerRunner
from sglang.srt.utils.common import is_pin_memory_available

from .choices import Choice, Draw, candidate_count, choose
from .limits import limits_of
from .streams import Stream


class Run(NamedTuple):
    stream: Stream
    tokens: list[int]  # to put through the model, from the stream's `read` on
    draws: list[Draw | None]  # a choice is wanted after each of that many last tokens

    @property
    def wanted(self) -> int:
        return len(self.draws)


def graph_rows(runner: Any) -> int | None:
    """The batch size of the largest decode graph. A larger pass would run eagerly."""
    graphs = runner.decode_cuda_graph_runner
    return None if graphs is None or isinstance(graphs, EagerRunner) else int(graphs.max_bs)


class Passes:
    """A pass makes one upload and one read of its own."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        rows = graph_rows(scheduler.tp_worker.model_runner)
        self.has_graphs = rows is not None
        self.limits = limits_of(scheduler, rows)
        self._native_steps = -1  # the scheduler's count, when the device was last waited for

    def decode(self, runs: Sequence[Run]) -> list[Choice]:
        """Every token is a sequence of a decode batch, so it fits the graphs captured for those.

        A stream's rows share its KV, and each layer stores all rows' KV before it attends, so a
        row sees those before it. Each row reads that KV again, which a prefill does not.
        """
        reqs = [run.stream.req for run in runs for _ in run.tokens]
        lengths = [run.stream.read + 1 + i for run in runs for i in range(len(run.tokens))]
        ends = zip(runs, accumulate(len(run.tokens) for run in runs), strict=True)
        rows = [row for run, end in ends for row in range(end - run.wanted, end)]
        batch, wanted = self._batch(ForwardMode.DECODE, reqs, lengths, runs, rows)
        logits = self._forward(batch).next_token_logits
        return _choices(logits[wanted] if len(rows) < len(logits) else logits, _draws(runs))

    def prefill(self, runs: Sequence[Run]) -> list[Choice]:
        lengths = [run.stream.read + len(run.tokens) for run in runs]
        for (stream, _, _), length in zip(runs, lengths, strict=True):
            req = stream.req
            req.origin_input_ids = req.full_untruncated_fill_ids = stream.tokens
            req.prefix_len, req.extend_end = stream.read, min(length, len(stream.tokens))
        reqs = [run.stream.req for run in runs]
        batch, _ = self._batch(ForwardMode.EXTEND, reqs, lengths, runs)
        batch.prefix_lens = [run.stream.read for run in runs]
        batch.extend_lens = [len(run.tokens) for run in runs]
        batch.extend_logprob_start_lens = [len(run.tokens) - run.wanted for run in runs]
        batch.extend_num_tokens = sum(batch.extend_lens)
        draws = _draws(runs)
        if len(draws) == len(runs):
            return _choices(self._forward(batch).next_token_logits[: len(draws)], draws)
        # Of a prefill's other rows, SGLang gives only logprobs.
        batch.return_logprob = True
        batch.top_logprobs_nums = [candidate_count(draws)] * len(runs)
        batch.token_ids_logprobs = [None] * len(runs)
        batch.extend_input_logprob_token_ids = torch.zeros(len(draws), dtype=torch.int64)
        output = self._forward(batch)
        tops = output.input_top_logprobs_idx, output.input_top_logprobs_val
        tokens, logprobs = (torch.tensor([*chain.from_iterable(each)]) for each in tops)
        return choose(tokens, logprobs, draws)

    def _batch(
        self,
        mode: Any,
        reqs: list[Any],
        lengths: list[int],
        runs: Sequence[Run],
        rows: Sequence[int] = (),
    ) -> tuple[Any, torch.Tensor]:
        """The batch, and `rows` on the device."""
        scheduler = self._scheduler
        table, device = scheduler.req_to_token_pool, scheduler.req_to_token_pool.device
        batch = ScheduleBatch.init_new(
            reqs,
            table,
            scheduler.token_to_kv_pool_allocator,
            scheduler.tree_cache,
            scheduler.model_config,
            False,
            scheduler.spec_algorithm,
        )
        cells = [
            (stream.req.kv.req_pool_idx, stream.read + offset, token)
            for stream, tokens, _ in runs
            for offset, token in enumerate(tokens)
        ]
        sequences = [req.kv.req_pool_idx for req in reqs]
        on_host, on_device = _upload([sequences, lengths, rows, *zip(*cells, strict=True)], device)
        batch.req_pool_indices_cpu, batch.seq_lens_cpu = on_host[:2]
        batch.req_pool_indices, batch.seq_lens, wanted, slots, positions, tokens = on_device
        batch.input_ids, batch.out_cache_loc = tokens, table.req_to_token[slots, positions].long()
        batch.orig_seq_lens, batch.seq_lens_sum = batch.seq_lens.int(), sum(lengths)
        batch.forward_mode, batch.multimodal_inputs = mode, [None] * len(reqs)
        return batch, wanted

    def _forward(self, batch: Any) -> Any:
        scheduler = self._scheduler
        if scheduler.enable_overlap and self._native_steps != scheduler.forward_ct:
            scheduler.device_module.synchronize()  # a native step in flight uses the same buffers
            self._native_steps = scheduler.forward_ct
        result = scheduler.tp_worker.forward_batch_generation(batch, is_verify=True)
        if scheduler.enable_overlap:  # or the next native step could take this pass's event
            scheduler._apply_war_barrier()
        return result.logits_output


def _upload(
    vectors: Sequence[Sequence[int]], device: str
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Each vector on the host and on the device, by one copy that the host does not wait for."""
    flat: list[int] = []
    spans = []
    for vector in vectors:
        spans.append(slice(len(flat), len(flat) + len(vector)))
        flat += vector
        flat += [0] * (len(flat) % 2)  # kernels are compiled for 16-byte aligned starts
    host = torch.tensor(flat, dtype=torch.int64, pin_memory=is_pin_memory_available(device))
    copy = host.to(device, non_blocking=True)
    return [host[span] for span in spans], [copy[span] for span in spans]


def _draws(runs: Sequence[Run]) -> list[Draw | None]:
    return [draw for run in runs for draw in run.draws]


def _choices(logits: torch.Tensor, draws: list[Draw | None]) -> list[Choice]:
    if any(draws):
        logprobs, tokens = logits.float().log_softmax(-1).topk(candidate_count(draws))
        tokens, logprobs = torch.stack([tokens.float(), logprobs]).cpu()
        return choose(tokens.long(), logprobs, draws)
    chances = logits.float().softmax(-1).nan_to_num()
    # Twice, since `topk` would not break a tie as the stock route's `argmax` does.
    first, tokens = chances.max(-1, keepdim=True)
    second, others = chances.scatter_(-1, tokens, 0).max(-1, keepdim=True)
    choices = torch.cat([tokens, first, others, second], 1)  # float32 holds ids up to 2^24
    return [Choice(int(token), p, int(other), its_p) for token, p, other, its_p in choices.tolist()]

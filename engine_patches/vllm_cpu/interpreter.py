"""Makes vLLM's kernels run in Triton's interpreter, which pays for each block and each call."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction


def install() -> None:
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu import structured_outputs
    from vllm.v1.worker.gpu.sample import gumbel, logit_bias, logprob, min_p, penalties

    # vLLM imports Triton before it asks for a platform, so `tl.max` and its like are compiled ones.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda own, *args, **kwargs: interpreted(own.fn)(*args, **kwargs)
    _patch_language_once()
    topk_topp_sampler.HAS_TRITON = False  # that kernel crashes here, and vLLM has it in torch too
    # These two would take half of a step in which any request wants logprobs.
    logprob.compute_token_logprobs = _logprobs
    logprob._ranks_kernel = defaultdict(lambda: _ranks)  # for any grid
    for module, name, block in (
        (gumbel, "_gumbel_sample_kernel", "BLOCK_SIZE"),
        (gumbel, "_temperature_kernel", "BLOCK_SIZE"),
        (logit_bias, "_bias_kernel", "LOGITS_BLOCK_SIZE"),
        (min_p, "_min_p_kernel", "BLOCK_SIZE"),
        (penalties, "_penalties_kernel", "BLOCK_SIZE"),
        (structured_outputs, "_apply_grammar_bitmask_kernel", "BLOCK_SIZE"),
    ):
        setattr(module, name, _WholeRows(getattr(module, name), block))


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(1, tokens.long())


def _ranks(ranks: Tensor, logits: Tensor, stride: int, tokens: Tensor, *_: Any, **__: Any) -> None:
    ranks.copy_((logits >= logits.gather(1, tokens.long()[:, None])).sum(1))


def _patch_language_once() -> None:
    """The interpreter would patch `triton.language` anew for each call of each function."""
    patch = interpreter._patch_lang
    scopes: dict[tuple[bool, bool], Any] = {}

    @functools.cache
    def patch_for(function: Any) -> Any:
        names = function.__globals__.values()
        sees = any(each is tl for each in names), any(each is tl.core for each in names)
        if sees not in scopes:
            scopes[sees] = patch(function)
            scopes[sees].restore = lambda: None
        return scopes[sees]

    interpreter._patch_lang = patch_for


class _WholeRows:
    """A kernel over the vocabulary, with one block for each row."""

    def __init__(self, kernel: Any, block: str) -> None:
        self._kernel, self._block = kernel, block

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **options: Any) -> None:
            named = dict(zip(self._kernel.arg_names, args, strict=False)) | options
            options[self._block] = next_power_of_2(named["vocab_size"])
            if "local_max_ptr" in named:  # Gumbel's maximum of each block, also of those not run
                named["local_max_ptr"].fill_(-torch.inf)
            self._kernel[grid[:1]](*args, **options)

        return launch

"""The logprobs of a step's tokens, from the rows of only those requests that ask for them."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from sglang.srt.layers.logprob_processor import compute_spec_logprobs

from ..verify import Accepted
from ..verify.layout import Layout
from ..verify.transfer import to_device

# Lists on SGLang's logits output, with an entry for each row. SGLang calls `tolist` on every entry.
BY_ROW = (
    "next_token_top_logprobs_val",
    "next_token_top_logprobs_idx",
    "next_token_token_ids_logprobs_val",
    "next_token_token_ids_logprobs_idx",
)
NOT_ASKED = np.empty(0)


def add_logprobs(batch: Any, output: Any, layout: Layout, accepted: Accepted) -> None:
    """Sets them on SGLang's logits output, as if all sequences were `layout.width` wide."""
    asking = [index for index, req in enumerate(batch.reqs) if req.return_logprob]
    if not asking:
        return
    index = to_device(np.array(asking), layout.device)
    width = layout.width
    info = batch.sampling_info
    theirs = SimpleNamespace(
        seq_lens=asking,
        sampling_info=SimpleNamespace(
            is_all_greedy=info.is_all_greedy, temperatures=info.temperatures[index]
        ),
        top_logprobs_nums=[batch.top_logprobs_nums[each] for each in asking],
        token_ids_logprobs=[batch.token_ids_logprobs[each] for each in asking],
    )
    logits = output.next_token_logits
    if len(logits) != len(asking) * width or not layout.padded:
        logits = logits[layout.grid()[index].flatten()]
    computed = SimpleNamespace(next_token_logits=logits)
    compute_spec_logprobs(theirs, computed, accepted.tokens[index].flatten(), chain_stride=width)

    values = computed.next_token_logprobs
    output.next_token_logprobs = values.new_zeros(accepted.tokens.shape).index_copy_(
        0, index, values
    )
    for name in BY_ROW:
        if entries := getattr(computed, name, None):
            spread = [NOT_ASKED] * (len(batch.reqs) * width)
            for place, each in enumerate(asking):
                spread[each * width : (each + 1) * width] = entries[
                    place * width : (place + 1) * width
                ]
            setattr(output, name, spread)

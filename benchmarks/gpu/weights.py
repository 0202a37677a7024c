"""Random weights that give the answers that model.py describes.

SGLang's own dummy weights give nearly equal logits and loops of one token. These are as dense, and
cost the same to multiply.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LEAD = 14.0  # the logit of a token that may come next; all others stay under about 7
SCORE_DEVIATION = 2.0  # of attention scores: each head then attends to a few tokens
# The variance that each function gives for inputs of variance 1.
ATTENTION_VARIANCE = 0.2
SWIGLU_VARIANCE = 0.355
HEAD_GAIN = 30.0  # of the head's attention, which then outweighs its other inputs


@torch.no_grad()
def initialize(model: Any) -> None:
    """For the target, or for its EAGLE3 head, which gets the same embedding."""
    config, embedding = model.config, model.model.embed_tokens.weight
    generator = torch.Generator(embedding.device).manual_seed(0)

    def normal(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device=like.device, dtype=torch.float32)

    # A token, or a pair, has a code in its embedding. The output rows for the next one match it.
    ids = torch.arange(len(embedding), device=embedding.device)
    paired = ids >= config.vocab_size // 2
    group = torch.where(paired, ids - ids % 2, ids)
    previous = torch.where(paired, group - 2, ids - 1)
    codes, size = normal(embedding), config.hidden_size
    embedding.copy_(normal(embedding).add_(codes[group]))
    _fill_layers(model, normal)
    if hasattr(config, "draft_vocab_size"):
        known = normal(ids).argsort()[: config.draft_vocab_size]
        model.hot_token_id = known
        model.lm_head.weight[: len(known)] = embedding[previous[known]] * size**-0.5
        _attend_to_own_token(model, normal)
    else:
        rows = normal(embedding).mul_(paired[:, None] * size**-0.5)
        model.lm_head.weight.copy_(rows.add_(codes[previous], alpha=2 * LEAD / size))


def _fill_layers(model: Any, normal: Callable[[Tensor], Tensor]) -> None:
    """The target's last hidden state has a variance of about 4, of which the embedding gives 2."""
    config = model.config
    layers = config.num_hidden_layers
    gains = {
        "fc": 1.0,
        "qkv_proj": 1.0,
        "o_proj": (ATTENTION_VARIANCE * layers) ** -0.5,
        "gate_up_proj": 1.0,
        "down_proj": (SWIGLU_VARIANCE * layers) ** -0.5,
    }
    for name, weight in model.named_parameters():
        kind = name.split(".")[-2]
        if kind.endswith("norm"):
            weight.fill_(1)
        elif kind in gains:
            weight.copy_(normal(weight) * gains[kind] * weight.shape[1] ** -0.5)
        if kind == "qkv_proj":
            weight[: config.num_attention_heads * config.head_dim] *= SCORE_DEVIATION


def _attend_to_own_token(head: Any, normal: Callable[[Tensor], Tensor]) -> None:
    """An EAGLE3 head sees a token only through attention. Queries that equal the keys pass it on.

    So it drafts the next token wherever it knows that token, or one of the next pair.
    """
    config, attention = head.config, head.model.layers[0].self_attn
    size, group = config.hidden_size, config.num_attention_heads // config.num_key_value_heads
    qkv = attention.qkv_proj.weight  # its input is the embedding, then the hidden state
    keys = normal(qkv[: config.num_key_value_heads * config.head_dim, :size]) * size**-0.5
    queries = keys.unflatten(0, (-1, config.head_dim)).repeat_interleave(group, 0).flatten(0, 1)
    qkv[:, :size] = torch.cat((SCORE_DEVIATION * queries, keys, keys))
    qkv[:, size:] = 0
    attention.o_proj.weight.copy_(queries.T * HEAD_GAIN / group)

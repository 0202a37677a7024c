"""Random weights that give the answers that model.py describes.

SGLang's own dummy weights give nearly equal logits and loops of one token. These are as dense, and
cost the same to multiply.
"""

from typing import Any

import torch

LEAD = 14.0  # the logit of a token that may come next; all others stay under about 7
SCORE_DEVIATION = 2.0  # of attention scores: each head then attends to a few tokens
# The variance that each function gives for inputs of variance 1.
ATTENTION_VARIANCE = 0.2
SWIGLU_VARIANCE = 0.355


@torch.no_grad()
def initialize(model: Any) -> None:
    """The last hidden state has a variance of about 4, of which the embedding gives 2."""
    config, embedding = model.config, model.model.embed_tokens.weight
    generator = torch.Generator(embedding.device).manual_seed(0)

    def normal(like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=generator, device=like.device, dtype=torch.float32)

    layers = config.num_hidden_layers
    gains = {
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

    # A token, or a pair, has a code in its embedding. The head's rows for the next one match it.
    ids = torch.arange(len(embedding), device=embedding.device)
    paired = ids >= config.vocab_size // 2
    group = torch.where(paired, ids - ids % 2, ids)
    previous = torch.where(paired, group - 2, ids - 1)
    codes, size = normal(embedding), config.hidden_size
    embedding.copy_(normal(embedding).add_(codes[group]))
    head = normal(embedding).mul_(paired[:, None] * size**-0.5)
    model.lm_head.weight.copy_(head.add_(codes[previous], alpha=2 * LEAD / size))

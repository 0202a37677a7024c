"""The model without its weights: a shape, a tokenizer, and prompts whose answers are known.

The weights make an answer count upwards through the vocabulary, so that it never repeats. In the
lower half the next token is the next id, at any precision. In the upper half it is one of the next
pair of ids, and the whole context decides which.
"""

import json
import random
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|end_of_text|>"
FIRST_WORD = 257  # after the bytes and END
GIB = 1 << 30
ENGINE_BYTES = 9 * GIB  # an engine's CUDA context, graphs and activations; an estimate
HEAD_BYTES = 3 * GIB  # likewise: an EAGLE3 head's weights, KV and graphs
HEAD_STEPS = 3
HEAD_KNOWS = 0.75  # the share of the tokens that the head can draft


@dataclass(frozen=True)
class Shape:
    """As in a Transformers config."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int

    @property
    def parameters(self) -> int:
        heads = 2 * (self.num_attention_heads + self.num_key_value_heads)
        layer = heads * self.head_dim + 3 * self.intermediate_size
        return self.hidden_size * (2 * self.vocab_size + self.num_hidden_layers * layer)

    def kv_values(self, tokens: int) -> int:
        return tokens * self.num_hidden_layers * 2 * self.num_key_value_heads * self.head_dim

    def fitted(self, memory: int, value_bytes: int, kv_tokens: int) -> "Shape":
        """With as many of its layers as let two engines share this much GPU memory."""
        for layers in range(self.num_hidden_layers, 0, -1):
            shape = replace(self, num_hidden_layers=layers)
            kv = shape.kv_values(kv_tokens)
            if 2 * ((shape.parameters + kv) * value_bytes + ENGINE_BYTES) <= memory:
                return shape
        raise SystemExit(f"two engines do not fit in {memory / GIB:.0f} GiB of free GPU memory")


LLAMA_8B = Shape(128_256, 4096, 14_336, 32, 32, 8, 128)
TINY = Shape(2048, 512, 128, 2, 4, 2, 32)


def _config(shape: Shape) -> dict[str, Any]:
    return asdict(shape) | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "bos_token_id": None,
        "eos_token_id": FIRST_WORD - 1,
    }


def save_head(shape: Shape, folder: Path) -> None:
    """An EAGLE3 head for that model, which reads its first, middle and last layers' inputs."""
    layers = shape.num_hidden_layers
    read = sorted({-1, layers // 2 - 1, layers - 2})
    config = _config(shape) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": int(HEAD_KNOWS * shape.vocab_size),
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": read},
        "norm_output": True,
    }
    (folder / "config.json").write_text(json.dumps(config))


def save(shape: Shape, folder: Path) -> None:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "config.json").write_text(json.dumps(_config(shape)))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer(shape).save(str(folder / "tokenizer.json"))


def tokenizer(shape: Shape) -> Tokenizer:
    """Text becomes one token a byte. Every other id decodes to a word."""
    words = [f"Ġw{token}" for token in range(FIRST_WORD, shape.vocab_size)]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), END, *words]
    result = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = decoders.ByteLevel()
    result.add_special_tokens([END])
    return result


def prompts(
    shape: Shape, lengths: list[int], answer_tokens: int, *, by_context: bool
) -> list[list[int]]:
    """Each starts with a token of its own. Its last token chooses the half of the vocabulary."""
    rand, half = random.Random(0), shape.vocab_size // 2
    lower = range(FIRST_WORD, half - answer_tokens)
    lasts = range(half, shape.vocab_size - 2 * answer_tokens) if by_context else lower
    return [
        [first, *rand.choices(lower, k=length - 2), rand.choice(lasts)]
        for first, length in zip(rand.sample(lower, len(lengths)), lengths, strict=True)
    ]


def known_answer(prompt: list[int], tokens: int) -> list[int]:
    """For a prompt that ends in the lower half."""
    return list(range(prompt[-1] + 1, prompt[-1] + 1 + tokens))

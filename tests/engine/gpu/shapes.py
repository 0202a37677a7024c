"""The config.json of a well-known model of each family, without weights."""

from typing import NamedTuple


class Shape(NamedTuple):
    config: dict
    weights_gb: float
    ranks: int = 1


def _config(architecture, model_type, layers, hidden, heads, kv_heads, vocab, context, **rest):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "dtype": "bfloat16",
        **rest,
    }


_LINEAR = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_EXPERTS = {"num_experts_per_tok": 8, "moe_intermediate_size": 768}
_MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]}
_QWEN3_5 = _config("Qwen3_5ForCausalLM", "qwen3_5_text", 32, 4096, 16, 4, 248320, 262144, **_LINEAR)
_GEMMA3 = _config(
    *("Gemma3ForCausalLM", "gemma3_text", 48, 3840, 16, 8, 262208, 131072),
    head_dim=256,
    sliding_window=1024,
)
_DEEPSEEK = _config(
    *("DeepseekV3ForCausalLM", "deepseek_v3", 61, 7168, 128, 128, 129280, 163840),
    **_EXPERTS,
    n_routed_experts=256,
    num_nextn_predict_layers=1,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
)

SHAPES = {
    "llama-3.1-8b": Shape(
        _config("LlamaForCausalLM", "llama", 32, 4096, 32, 8, 128256, 131072), 15
    ),
    # As many KV heads as query heads, which is hardest on FlashInfer's workspace.
    "llama-2-13b": Shape(_config("LlamaForCausalLM", "llama", 40, 5120, 40, 40, 32000, 4096), 24),
    "qwen3-30b-a3b": Shape(
        _config(
            *("Qwen3MoeForCausalLM", "qwen3_moe", 48, 2048, 32, 4, 151936, 40960),
            **_EXPERTS,
            head_dim=128,
            num_experts=128,
        ),
        57,
    ),
    "gemma-2-9b": Shape(
        _config(
            *("Gemma2ForCausalLM", "gemma2", 42, 3584, 16, 8, 256000, 8192),
            head_dim=256,
            sliding_window=4096,
        ),
        17,
    ),
    "gemma-3-12b": Shape(_GEMMA3, 22),
    "gpt-oss-20b": Shape(
        _config(
            *("GptOssForCausalLM", "gpt_oss", 24, 2880, 64, 8, 201088, 131072),
            head_dim=64,
            sliding_window=128,
            layer_types=["sliding_attention", "full_attention"] * 12,
            num_local_experts=32,
            num_experts_per_tok=4,
            intermediate_size=2880,
        ),
        39,
    ),
    "deepseek-v3": Shape(
        _DEEPSEEK,
        350,  # in 4 bits, so that it fits eight cards of 80 GB
        ranks=8,
    ),
    "deepseek-v3.2": Shape(
        _DEEPSEEK
        | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
        | {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048},
        350,
        ranks=8,
    ),
    "qwen3-next-80b": Shape(
        _config(
            *("Qwen3NextForCausalLM", "qwen3_next", 48, 2048, 16, 2, 151936, 262144),
            **_LINEAR,
            **_EXPERTS,
            num_experts=512,
        ),
        150,
        ranks=4,
    ),
    "qwen3.5-9b": Shape(
        {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "text_config": _QWEN3_5 | {"rope_parameters": _MROPE},
            "vision_config": {"depth": 27, "hidden_size": 1152},
        },
        18,
    ),
}
RECURRENT = ("qwen3-next-80b", "qwen3.5-9b")


def eagle3_head(config):
    """For a Llama."""
    head = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    return config | head | {"draft_vocab_size": 32000}

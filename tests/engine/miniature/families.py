"""A tiny random model of each family of architectures that people serve."""

import torch
import transformers

from tests.engine.miniature.models import SIZES, TEMPLATE, VISION, byte_tokenizer

WINDOW = 32
COMMON = {**SIZES, "head_dim": 16, "pad_token_id": None, "tie_word_embeddings": False}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def _qwen3_moe():
    config = transformers.Qwen3MoeConfig(**COMMON, **EXPERTS, num_experts=4, norm_topk_prob=True)
    return transformers.Qwen3MoeForCausalLM(config)


def _gemma3():
    """Its sliding-window layers share the one KV pool."""
    sizes = COMMON | {"tie_word_embeddings": True, "query_pre_attn_scalar": 4}
    model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**sizes, **SLIDING))
    for layer in model.model.layers:  # or the tied embedding would predict its own token for ever
        layer.post_attention_layernorm.weight.data += 3
        layer.post_feedforward_layernorm.weight.data += 20
    return model


def _gpt_oss():
    """Attention sinks, and a KV pool of its own for the sliding-window layers."""
    sizes = COMMON | {"intermediate_size": 32, "max_position_embeddings": 131072}
    config = transformers.GptOssConfig(
        **sizes, **SLIDING, num_local_experts=4, num_experts_per_tok=2
    )
    return transformers.GptOssForCausalLM(config)


def _deepseek_v3():
    yarn = {"factor": 4, "original_max_position_embeddings": 512, "mscale": 1, "mscale_all_dim": 1}
    config = transformers.DeepseekV3Config(
        **SIZES | {"num_key_value_heads": 4},
        **EXPERTS,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=16,
        rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, **yarn},
        # In the published config, where SGLang reads them.
        moe_layer_freq=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    )
    return transformers.DeepseekV3ForCausalLM(config)


def _qwen3_next():
    config = transformers.Qwen3NextConfig(
        **COMMON | LINEAR, **EXPERTS, num_experts=4, shared_expert_intermediate_size=32
    )
    return transformers.Qwen3NextForCausalLM(config)


def _qwen3_5():
    """As it is published: with a vision tower, and so with multimodal positions."""
    start, end, image, video = byte_tokenizer().convert_tokens_to_ids(VISION)
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
    vision = {"depth": 1, "num_heads": 2, "num_position_embeddings": 16}
    vision |= dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size"], 64)
    config = transformers.Qwen3_5Config(
        text_config={**COMMON, **LINEAR, "rope_parameters": rope},
        vision_config={**vision, "deepstack_visual_indexes": []},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    return transformers.Qwen3_5ForConditionalGeneration(config)


FAMILIES = {
    "qwen3-moe": _qwen3_moe,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "deepseek-v3": _deepseek_v3,
    "qwen3-next": _qwen3_next,
    "qwen3.5": _qwen3_5,
}
RECURRENT = ("qwen3-next", "qwen3.5")


def build(family):
    """The model in transformers."""
    torch.manual_seed(0)
    model = FAMILIES[family]().eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # as initialised, a state forgets within a token or two
            tensor.uniform_(0.005, 0.1).log_()
        elif name.endswith("sinks"):  # SGLang holds them in bf16
            tensor.copy_(tensor.normal_(3, 1).bfloat16())
        elif tensor.dim() == 1 or name.endswith("bias"):  # or a norm's weight would not matter
            tensor += 0.1 * torch.randn_like(tensor)
    return model


def save(family, folder):
    model, tokenizer = build(family), byte_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if hasattr(model.config, "vision_config"):
        transformers.Qwen3VLProcessor(
            image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
            video_processor=transformers.Qwen3VLVideoProcessor(),
            tokenizer=tokenizer,
            chat_template=TEMPLATE,
        ).save_pretrained(folder)
    return folder

"""Tiny random models with one token a byte: real architectures at almost no cost a step."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|im_end|>"
VISION = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VOCAB_SIZE = 288  # padded: the tokenizer has 261
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{% endfor %}:"
)
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Far above the usual, so that every token depends on the whole context and on its position.
    "initializer_range": 0.25,
    "bos_token_id": None,
    "eos_token_id": 256,
}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([END, *VISION])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=END, pad_token=END, chat_template=TEMPLATE
    )


def save_llama(folder, **sizes):
    """The model in `folder`/model, and a LoRA adapter for it in `folder`/adapter."""
    import peft

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | sizes))
    model.save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules=modules, init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder / "adapter")
    return folder


def save_qwen_vl(folder):
    """Qwen2-VL, whose positions after an image are not the tokens' places in the sequence."""
    torch.manual_seed(0)
    tokenizer = byte_tokenizer()
    start, end, image, video = tokenizer.convert_tokens_to_ids(VISION)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config={**SIZES, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 64,
            "hidden_size": 64,
            "num_heads": 2,
            "in_chans": 3,
        },
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    transformers.Qwen2VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder

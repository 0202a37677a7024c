"""Tiny targets that run a drafter of their own. Each function returns the target and the flags.

The two heads are random, and draft only `HOT` tokens. With `HOT_ONLY` the target keeps to those
too, so that a head is right now and then.
"""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.miniature import families
from tests.engine.miniature.models import SIZES

STEPS = 3
CHAIN = ("--speculative-num-steps", STEPS, "--speculative-eagle-topk", 1)
HOT = (60, 61, 62)
HOT_ONLY = {"logit_bias": {str(token): 100 for token in HOT}}


def _flags(algorithm, drafter):
    return "--speculative-algorithm", algorithm, "--speculative-draft-model-path", drafter, *CHAIN


def standalone(target, folder):
    """The tiny Llama with noise on its weights, which is right about two times in three."""
    torch.manual_seed(1)
    model = transformers.LlamaForCausalLM.from_pretrained(target)
    for tensor in model.state_dict().values():
        tensor += 0.012 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(target).save_pretrained(folder)
    return target, _flags("STANDALONE", folder)


def eagle3(target, folder):
    """For any tiny model with two layers. It reads the hidden states after each."""
    torch.manual_seed(1)
    hidden, inner = SIZES["hidden_size"], SIZES["intermediate_size"]
    config = transformers.LlamaConfig(
        **SIZES | {"num_hidden_layers": 1},
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=len(HOT),
        eagle_config={"eagle_aux_hidden_state_layer_ids": [-1, 0]},
    )
    config.save_pretrained(folder)
    shapes = {
        "fc": (hidden, 2 * hidden),
        "lm_head": (len(HOT), hidden),
        "midlayer.self_attn.q_proj": (hidden, 2 * hidden),
        "midlayer.self_attn.k_proj": (hidden // 2, 2 * hidden),
        "midlayer.self_attn.v_proj": (hidden // 2, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, hidden),
        "midlayer.mlp.gate_proj": (inner, hidden),
        "midlayer.mlp.up_proj": (inner, hidden),
        "midlayer.mlp.down_proj": (hidden, inner),
    }
    weights = {f"{name}.weight": 0.25 * torch.randn(shape) for name, shape in shapes.items()}
    for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm"):
        weights[f"midlayer.{name}.weight"] = torch.ones(hidden)
    weights["norm.weight"] = torch.ones(hidden)
    weights["d2t"] = torch.tensor(HOT) - torch.arange(len(HOT))
    save_file(weights, folder / "model.safetensors")
    return target, _flags("EAGLE3", folder)


def mtp(folder):
    """The tiny DeepSeek V3, with its MTP layer in the same checkpoint, as it is published."""
    families.save("deepseek-v3", folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_nextn_predict_layers = 1
    config.save_pretrained(folder)
    weights, hidden = load_file(folder / "model.safetensors"), config.hidden_size
    last, added = (f"model.layers.{config.num_hidden_layers + more}." for more in (-1, 0))
    for name in [name for name in weights if name.startswith(last)]:
        weights[name.replace(last, added)] = weights[name].flip(0).contiguous()
    weights[f"{added}eh_proj.weight"] = 0.25 * torch.randn(hidden, 2 * hidden)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        weights[f"{added}{name}.weight"] = torch.ones(hidden)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    torch.save(list(HOT), folder / "hot.tokens")
    hot = "--speculative-token-map", folder / "hot.tokens"
    return folder, ("--speculative-algorithm", "NEXTN", *CHAIN, *hot)

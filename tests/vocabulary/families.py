"""Small tokenizers and templates that have the structure of well-known families' own."""

import json
import random
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.vocabulary.doubles import text


class Family(NamedTuple):
    size: int  # of its text tokens: families with one size have one fingerprint
    special: str
    template: str
    plain: str = ""  # added tokens that are not special
    bos: str = ""


def template(start, ask, **roles):
    """`$` is a message's content, and `CALL` an assistant's tool call."""
    call = "{{ m.tool_calls[0].function.name }}"
    arguments = "{{ m.tool_calls[0].function.arguments | tojson }}"
    cases = "".join(
        f"{{% if ('call' if m.tool_calls else m.role) == '{role}' %}}{frame}{{% endif %}}"
        for role, frame in roles.items()
    )
    cases = cases.replace("$", "{{ m.content }}").replace("NAME", call).replace("ARGS", arguments)
    whole = f"{start}{{% for m in messages %}}{cases}{{% endfor %}}{ask}"
    return whole.replace("\n", "{{ '\\n' }}")


def chatml(ask=""):
    return template(
        "",
        "<|im_start|>assistant\n" + ask,
        **{role: f"<|im_start|>{role}\n$<|im_end|>\n" for role in ("system", "user", "assistant")},
        call="<|im_start|>assistant\n<tool_call>NAME ARGS</tool_call><|im_end|>\n",
        tool="<|im_start|>user\n<tool_response>$</tool_response><|im_end|>\n",
    )


def deepseek(earlier, ask, tool):
    return template(
        "<s>",
        ask,
        system="$",
        user="<|User|>$",
        # The answer after a tool's result has a header only where that is the user's message.
        assistant="{% if loop.previtem.role == 'user' or " + str("User" in tool) + " %}"
        f"<|Assistant|>{earlier}{{% endif %}}$</s>",
        call=f"<|Assistant|>{earlier}<|call|>NAME ARGS<|call_end|></s>",
        tool=tool,
    )


def header(role):
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


THINK, CHATML = "<think> </think>", "<|endoftext|> <|im_start|> <|im_end|>"
CALLS, DEEP = "<tool_call> </tool_call>", "<|User|> <|Assistant|> <|call|> <|call_end|>"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
FAMILIES = {
    "qwen2": Family(400, CHATML, chatml(), CALLS),
    "qwen3": Family(400, CHATML, chatml(SWITCH), f"{CALLS} {THINK}"),
    # It has the tokens, but never thinks.
    "qwen3-instruct": Family(400, CHATML, chatml(), f"{CALLS} {THINK}"),
    # It always thinks, and has other tokens at Qwen's ids.
    "r1-distill": Family(
        400,
        "</s> <s>",
        deepseek("", "<|Assistant|><think>\n", "<|User|>$"),
        f"{DEEP} {THINK}",
        bos="<s>",
    ),
    "v3.1": Family(
        420,
        "</s> <s>",
        deepseek(
            "<think></think>",
            "{% if messages[-1].role == 'user' %}<|Assistant|><think>"
            "{% if not thinking %}</think>{% endif %}{% endif %}",
            "<|output|>$<|output_end|>",
        ),
        f"{DEEP} {THINK} <|output|> <|output_end|>",
        bos="<s>",
    ),
    "v4": Family(
        420,
        "</s> <s>",
        deepseek(
            "</think>",
            "<|Assistant|>{% if thinking %}<think>{% else %}</think>{% endif %}",
            "<|User|><tool_result>$</tool_result>",
        ),
        f"{DEEP} {THINK}",
        bos="<s>",
    ),
    "llama3": Family(
        440,
        "<|begin_of_text|> <|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|>",
        template(
            "<|begin_of_text|>",
            header("assistant"),
            **{role: f"{header(role)}$<|eot_id|>" for role in ("system", "user", "assistant")},
            call=header("assistant") + '{"name": "NAME", "parameters": ARGS }<|eot_id|>',
            tool=header("ipython") + '"$"<|eot_id|>',
        ),
        bos="<|begin_of_text|>",
    ),
    "gpt-oss": Family(
        460,
        "<|return|> <|start|> <|end|> <|message|> <|channel|> <|call|>",
        template(
            "<|start|>system<|message|>Use channels.<|end|>",
            "<|start|>assistant",
            system="<|start|>developer<|message|>$<|end|>",
            user="<|start|>user<|message|>$<|end|>",
            assistant="<|start|>assistant<|channel|>final<|message|>$<|end|>",
            call="<|start|>assistant to=functions.NAME<|channel|>commentary<|message|>ARGS<|call|>",
            tool="<|start|>functions.{{ m.name }} to=assistant<|channel|>commentary<|message|>"
            '"$"<|end|>',
        ),
    ),
}


def write_family(family, folder):
    rng, tokenizer = random.Random(0), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=family.size,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text(rng) for _ in range(50)], trainer)
    tokenizer.add_special_tokens(family.special.split())
    tokenizer.add_tokens([AddedToken(name, special=False) for name in family.plain.split()])
    if bos := family.bos:
        start = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=start)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": family.template}))
    return tokenizer

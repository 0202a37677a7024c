"""What models write for each of SGLang's parsers: text, then clock(), tide(port="Tromsø")."""

# ruff: noqa: RUF001

# DeepSeek V4's renderer and parser work on ids, and need these to be tokens.
DSML = "｜DSML｜"
_ROLES = "begin▁of▁sentence", "end▁of▁sentence", "System", "User", "Assistant"
DEEPSEEK_TOKENS = [DSML, *(f"<｜{role}｜>" for role in _ROLES)]

TOOLS = {
    "clock": {"type": "object", "properties": {}},
    "tide": {"type": "object", "properties": {"port": {"type": "string"}}},
}
PORT = '{"port": "Tromsø"}'
LEAD = "I will look.\n"


def _calls(form, argument=PORT, *, none="{}", between="", before=LEAD, after=""):
    calls = (
        form.replace("NAME", name).replace("INDEX", str(index)).replace("BODY", body)
        for index, (name, body) in enumerate([("clock", none), ("tide", argument)])
    )
    return before + between.join(calls) + after


def _tagged(form, argument, **options):
    return _calls(form, argument, none="", **options)


def _dsml(mark, block, space=""):
    return _tagged(
        f'<{mark}{space}invoke name="NAME">\nBODY</{mark}{space}invoke>\n',
        f'<{mark}{space}parameter name="port" string="true">Tromsø</{mark}{space}parameter>\n',
        before=f"{LEAD}\n<{mark}{space}{block}>\n",
        after=f"</{mark}{space}{block}>",
    )


def _invokes(block, space=""):
    return _tagged(
        f'<{space}invoke name="NAME">\nBODY</{space}invoke>\n',
        f'<{space}parameter name="port">Tromsø</{space}parameter>\n',
        before=f"{LEAD}<{block}>\n",
        after=f"</{block}>",
    )


def _deepseek(call):
    return _calls(
        f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",
        before=f"{LEAD}<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    )


_JSON = '{"name": "NAME", "arguments": BODY}'
_KEYED = "<arg_key>port</arg_key><arg_value>Tromsø</arg_value>"
_KEYED_LINES = "<arg_key>port</arg_key>\n<arg_value>Tromsø</arg_value>\n"
_M3 = "]<]minimax[>["
_QWEN = _calls(f"<tool_call>\n{_JSON}\n</tool_call>", between="\n")
_GLM = _tagged("<tool_call>NAME\nBODY</tool_call>", _KEYED_LINES, between="\n")
_GLM47 = _tagged("<tool_call>NAMEBODY</tool_call>", _KEYED)
_CODER = _tagged(
    "<tool_call>\n<function=NAME>\nBODY</function>\n</tool_call>",
    "<parameter=port>\nTromsø\n</parameter>\n",
    between="\n",
)
_BEAM = _tagged(
    " to=NAME<|channel|>analysis <|constrain|>xml<|message|>BODY",
    '<rfl:parameter name="port">\nTromsø\n</rfl:parameter>',
    before="",
    between="<|end|><|start|>assistant",
    after="<|call|>",
)

CALLS = {
    **dict.fromkeys(["qwen", "qwen25", "hermes", "trinity"], _QWEN),
    **dict.fromkeys(["glm", "glm45", "ling3", "poolside_v1"], _GLM),
    **dict.fromkeys(["glm47", "spark25"], _GLM47),
    **dict.fromkeys(["qwen3_coder", "step3p5", "nanbeige", "mimo"], _CODER),
    **dict.fromkeys(["beam", "response_template"], _BEAM),
    "apertus2509": _calls(
        '{"NAME": BODY}', between=", ", before=f"{LEAD}<|tools_prefix|>[", after="]<|tools_suffix|>"
    ),
    "cohere_command4": _calls(
        '{"tool_call_id": "INDEX", "tool_name": "NAME", "parameters": BODY}',
        between=", ",
        before=f"{LEAD}<|START_ACTION|>[",
        after="]<|END_ACTION|>",
    ),
    "deepseekv3": _deepseek("function<｜tool▁sep｜>NAME\n```json\nBODY\n```"),
    "deepseekv31": _deepseek("NAME<｜tool▁sep｜>BODY"),
    "deepseekv32": _dsml(DSML, "function_calls"),
    "deepseekv4": _dsml(DSML, "tool_calls"),
    "deepseekv41": _dsml(DSML, "calls", " "),
    "dots": _invokes("dots_function_call"),
    "gemma4": _tagged("<|tool_call>call:NAME{BODY}<tool_call|>", 'port:<|"|>Tromsø<|"|>'),
    "gigachat3": f'{LEAD}<|function_call|>{{"name": "tide", "arguments": {PORT}}}',
    "gigachat35": _dsml("｜GCML｜", "tool_calls"),
    "gpt-oss": _calls(
        "<|start|>assistant<|channel|>commentary to=functions.NAME"
        "<|constrain|>json<|message|>BODY<|call|>",
        before="",
    ),
    "hunyuan": _tagged(
        "<tool_call>NAME<tool_sep>\nBODY</tool_call>\n",
        _KEYED_LINES,
        before=f"{LEAD}<tool_calls>\n",
        after="</tool_calls>",
    ),
    "inkling": _calls(
        '<|message_model|>NAME<|content_invoke_tool_json|>{"name":"NAME","args":BODY}<|end_message|>',
        before="",
    ),
    "interns1": _calls(
        '<|action_start|> <|plugin|>\n{"name": "NAME", "parameters": BODY}<|action_end|>'
    ),
    "iquest_q1": _GLM47.replace("tool_call>", "iquest_tool_call>"),
    "k2_horizon": _tagged(
        "<ifm|tool_call>NAME\nBODY</ifm|tool_call>\n",
        _KEYED_LINES.replace("arg_", "ifm|arg_"),
        before=f"{LEAD}<ifm|tool_calls>\n",
        after="</ifm|tool_calls>",
    ),
    "kimi_k2": _calls(
        "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>BODY<|tool_call_end|>",
        before=f"{LEAD}<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "kimi_k3": _tagged(
        '<|open|>call tool="NAME" index="INDEX"<|sep|>BODY<|close|>call<|sep|>',
        '<|open|>argument key="port" type="string"<|sep|>Tromsø<|close|>argument<|sep|>',
        before=f"<|open|>response<|sep|>{LEAD}<|close|>response<|sep|><|open|>tools<|sep|>",
        after="<|close|>tools<|sep|>",
    ),
    "lfm2": f'{LEAD}<|tool_call_start|>[clock(), tide(port="Tromsø")]<|tool_call_end|>',
    "llama3": _calls('{"name": "NAME", "parameters": BODY}', between=";", before="<|python_tag|>"),
    "minicpm5": _tagged(
        '<function name="NAME">BODY</function>', '<param name="port">Tromsø</param>', between="\n"
    ),
    "minimax-m2": _invokes("minimax:tool_call"),
    "minimax-m3": _tagged(
        f'{_M3}<invoke name="NAME">BODY{_M3}</invoke>\n',
        f"{_M3}<port>Tromsø{_M3}</port>",
        before=f"{LEAD}{_M3}<tool_call>\n",
        after=f"{_M3}</tool_call>",
    ),
    "mistral": _calls(_JSON, between=", ", before=f"{LEAD}[TOOL_CALLS] [", after="]"),
    "muse": _tagged(
        " to=NAME<|message|><atem:function_calls>\n"
        '<atem:invoke name="NAME">\nBODY</atem:invoke>\n</atem:function_calls>',
        '<atem:parameter name="port">Tromsø</atem:parameter>\n',
        before="",
        between="<|eom|><|start|>assistant",
        after="<|eot|>",
    ),
    "pythonic": '[clock(), tide(port="Tromsø")]',
    "step3": _tagged(
        '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="NAME">\n'
        "BODY</steptml:invoke><｜tool_call_end｜>\n",
        '<steptml:parameter name="port">Tromsø</steptml:parameter>\n',
        before=f"{LEAD}<｜tool_calls_begin｜>\n",
        after="<｜tool_calls_end｜>",
    ),
}

THOUGHT, ANSWER = "Is it ebb < flood?", "It is ebb in Tromsø."
_HARMONY = (
    f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
    f"<|start|>assistant<|channel|>final<|message|>{ANSWER}<|return|>"
)
# The other reasoning parsers put the thought between the two tags that they name.
FRAMED_THOUGHTS = {
    **dict.fromkeys(["gpt-oss", "beam", "response_template"], _HARMONY),
    "cohere_command4": f"{THOUGHT}<|END_THINKING|><|START_TEXT|>{ANSWER}<|END_TEXT|>",
    "inkling": (
        f"<|message_model|><|content_thinking|>{THOUGHT}<|end_message|>"
        f"<|message_model|><|content_text|>{ANSWER}<|end_message|>"
    ),
    "muse": (
        f" to=self<|message|>{THOUGHT}<|eom|><|start|>assistant to=user<|message|>{ANSWER}<|eot|>"
    ),
}

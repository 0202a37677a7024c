"""Reads an answer from a response's body or from a stream's events, in any of the APIs.

The types name only what is read, so the rest of a large body is skipped and never built.
"""

import msgspec
from msgspec import Raw, Struct

from spectre.gateway.engines.vllm_metrics import RequestMetrics
from spectre.gateway.shadow.answer import Answer
from spectre.gateway.shadow.limits import MAX_CHARACTERS, MAX_TOKENS, Ids, Skip
from spectre.gateway.shadow.responses import custom_arguments

_FAILED = ("abort", "error", "failed", "cancelled")
_REASONING_DELTAS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")


class _Part(Struct):
    """Of a message's content: in /v1/messages, a block or a piece of one."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    name: str | None = None
    input: Raw = Raw()
    partial_json: str | None = None
    stop_reason: str | None = None


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Raw] | None = None  # logs may have them parsed


class _Call(Struct):
    index: int | None = None
    function: _Function | None = None


class _Message(Struct):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    index: int | None = None
    message: _Message | None = None
    delta: _Message | None = None
    text: str | None = None
    token_ids: Ids | None = None
    finish_reason: str | None = None


class _Item(Struct):
    """Of the output of /v1/responses."""

    type: str = "message"
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None


class _Usage(Struct):
    completion_tokens: int | None = None
    output_tokens: int | None = None


class _Response(Struct):
    status: str | None = None
    output: list[_Item] = []
    usage: _Usage | None = None


class _Finish(Struct):
    type: str


class _Speculation(Struct):
    spec_verify_ct: int | None = None  # a log's export may have made it null
    spec_num_correct_drafts: int | None = None


class _Generated(_Speculation):
    completion_tokens: int = 0
    finish_reason: _Finish | None = None


class _Extension(Struct):
    output_ids: list[Ids] | None = None  # with SGLang's --return-output-ids
    spec_tokens_details: _Speculation | list[_Speculation] | None = None  # if a client asks


class _Event(Struct):
    """A whole answer, or one piece of a stream."""

    type: str = ""
    error: Raw = Raw()
    usage: _Usage | None = None
    index: int | None = None
    # Chat and completions
    choices: list[_Choice] | None = None
    sglext: _Extension | None = None
    metrics: RequestMetrics | None = None
    # /v1/messages
    content: list[_Part] | None = None
    content_block: _Part | None = None
    delta: str | _Part | None = None
    # /v1/responses
    status: str | None = None
    output: list[_Item] | None = None
    response: _Response | None = None
    item: _Item | None = None
    output_index: int | None = None
    # /generate. In /v1/responses, `text` is an object of settings.
    text: str | dict[str, Raw] | None = None
    output_ids: Ids | None = None
    meta_info: _Generated | None = None


_decode = msgspec.json.Decoder(_Event | list[_Event], strict=False).decode


class AnswerReader:
    """Each method raises Skip, or says whether the event held a step's tokens.

    Those of a tool call do not count as one, since an engine's parser holds them back.
    """

    def __init__(self) -> None:
        self.answer = Answer()
        self._several = False  # choices, whose tokens the usage adds up

    def read_line(self, line: bytes) -> bool:
        """Of server-sent events."""
        name, _, data = line.partition(b":")
        return name == b"data" and data.strip() not in (b"", b"[DONE]") and self.read(data)

    def read(self, data: bytes) -> bool:
        answer = self.answer
        before = len(answer.text), len(answer.reasoning), len(answer.ids)
        try:
            event = _decode(data)
            if isinstance(event, list):  # of /generate, with several prompts or samples
                event = event[0] if event else _Event()
            self._read(event)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise Skip("unreadable", "the answer is no body of an API that can be read") from None
        grew = before != (len(answer.text), len(answer.reasoning), len(answer.ids))
        return grew and not (isinstance(event, _Event) and event.sglext)

    def _read(self, event: _Event) -> None:
        if event.type == "error" or bytes(event.error) not in (b"", b"null"):
            raise Skip("failed")
        if event.choices is not None:
            self._read_choices(event.choices, event.sglext)
        elif event.output is not None:
            self._read_response(_Response(event.status, event.output))
        elif event.type.startswith("response."):
            self._read_response_event(event)
        elif event.type:
            self._read_message(event)
        elif not event.index:
            self._read_generated(event)
        self._count(event.usage)
        if event.metrics and (counts := event.metrics.speculative_decoding):
            self._count_steps(_Speculation(counts.steps(self.answer.tokens or 0), counts.accepted))

    def _read_choices(self, choices: list[_Choice], extension: _Extension | None) -> None:
        answer = self.answer
        for choice in choices:
            if choice.index:
                self._several = True
                continue
            message = choice.message or choice.delta or _Message(choice.text)
            answer.add_reasoning(message.reasoning_content or message.reasoning)
            if isinstance(message.content, list):
                self._read_blocks(message.content)
            else:
                answer.add_text(message.content)
            for place, call in enumerate(message.tool_calls or ()):
                function = call.function or _Function()
                # In a whole message, some parsers give the index of the tool, not of the call.
                index = call.index if choice.delta and call.index is not None else place
                answer.add_call(index, function.name, _as_written(function.arguments))
            answer.ids += (choice.token_ids or [])[: MAX_TOKENS - len(answer.ids)]
            self._finish(choice.finish_reason)
        if extension and extension.output_ids:
            answer.ids = extension.output_ids[0][:MAX_TOKENS]
        if extension and (details := extension.spec_tokens_details):
            self._count_steps(details[0] if isinstance(details, list) else details)

    def _read_message(self, event: _Event) -> None:
        self._read_blocks(event.content or [])
        if event.content_block:  # its `input` is a placeholder
            self._read_block(event.index, msgspec.structs.replace(event.content_block, input=Raw()))
        if isinstance(event.delta, _Part):
            self._read_block(event.index, event.delta)
            self._finish(event.delta.stop_reason)

    def _read_blocks(self, blocks: list[_Part]) -> None:
        for index, block in enumerate(blocks):
            self._read_block(index, block)

    def _read_block(self, index: int | None, block: _Part) -> None:
        if block.type == "redacted_thinking":
            raise Skip("reasoning")
        if block.type == "server_tool_use":
            raise Skip("tools")
        self.answer.add_reasoning(block.thinking)
        self.answer.add_text(block.text)
        if block.type in ("tool_use", "input_json_delta"):
            arguments = _as_written(block.input) if block.input else block.partial_json
            self.answer.add_call(index, block.name, arguments)

    def _read_response(self, response: _Response) -> None:
        self._finish(response.status)
        for index, item in enumerate(response.output):
            parts = item.content or item.summary or []
            text = "".join(part.text or "" for part in parts)
            if item.type == "message":
                self.answer.add_text(text)
            elif item.type == "reasoning":
                if not parts:
                    raise Skip("reasoning")
                self.answer.add_reasoning(text)
            else:
                self._read_call(index, item)

    def _read_response_event(self, event: _Event) -> None:
        answer, item = self.answer, event.item
        delta = event.delta if isinstance(event.delta, str) else None
        if event.type == "response.output_text.delta":
            answer.add_text(delta)
        elif event.type in _REASONING_DELTAS:
            answer.add_reasoning(delta)
        elif event.type == "response.output_item.done" and item:
            if item.type not in ("message", "reasoning"):
                self._read_call(event.output_index, item)
        elif event.response and event.response.status not in ("queued", "in_progress"):
            self._finish(event.response.status)
            self._count(event.response.usage)

    def _read_call(self, index: int | None, item: _Item) -> None:
        if item.type == "function_call":
            self.answer.add_call(index, item.name, item.arguments)
        elif item.type == "custom_tool_call":
            text = (item.input or "")[:MAX_CHARACTERS]
            self.answer.add_call(index, item.name, custom_arguments(text))
        else:  # the engine ran it, and went on from a prompt that we have not seen
            raise Skip("tools")

    def _read_generated(self, event: _Event) -> None:
        """By a flag of the server, each event holds all so far or only what is new."""
        answer, meta, ids = self.answer, event.meta_info or _Generated(), event.output_ids
        self._finish(meta.finish_reason.type if meta.finish_reason else None)
        self._count_steps(meta)
        if ids and meta.completion_tokens:
            answer.ids[max(0, meta.completion_tokens - len(ids)) :] = ids
            del answer.ids[MAX_TOKENS:]
            answer.tokens = meta.completion_tokens
        elif isinstance(event.text, str):
            answer.add_text(event.text.removeprefix(answer.text))

    def _count(self, usage: _Usage | None) -> None:
        if usage and not self._several:
            self.answer.tokens = usage.completion_tokens or usage.output_tokens

    def _count_steps(self, counts: _Speculation) -> None:
        steps, accepted = counts.spec_verify_ct or 0, counts.spec_num_correct_drafts
        if steps > 0 and accepted is not None and 0 <= accepted <= steps * MAX_TOKENS:
            self.answer.acceptance_length = 1 + accepted / steps

    def _finish(self, reason: str | None) -> None:
        if reason in _FAILED:
            raise Skip("failed")
        self.answer.finished = self.answer.finished or bool(reason)


def _as_written(arguments: str | dict[str, Raw] | Raw | None) -> str | None:
    """An object has lost its spaces. Most models write one after each comma and colon."""
    if arguments is None or isinstance(arguments, str):
        return arguments
    return msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode()

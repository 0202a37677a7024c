"""Where a shadowed vLLM differs from SGLang: its own drafter, and its /tokenize for a chat."""

from typing import Any

import msgspec
from msgspec import Raw

from spectre.gateway.engines import vllm_metrics
from spectre.gateway.engines.base import DrafterError
from spectre.gateway.engines.http import Api
from spectre.gateway.engines.local_speculation import LocalSpeculation
from spectre.gateway.runtime.link import LinkError, probe_link


class _Chat(msgspec.Struct, omit_defaults=True):
    messages: Raw
    tools: Raw = Raw()
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Any = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True


async def local_speculation(api: Api) -> LocalSpeculation | None:
    """With the plugin, vLLM has metrics of speculation whether or not it has a drafter."""
    page = await vllm_metrics.read(api)
    if not vllm_metrics.has_plugin(page):
        return vllm_metrics.local_speculation(page)
    try:
        hello = await probe_link(api.session, api.endpoint)
    except LinkError as error:
        raise DrafterError(f"its plugin does not say whether it has a drafter: {error}") from None
    return vllm_metrics.local_speculation(page, hello.local_length)


def tokenize_body(chat: bytes) -> object:
    """Its chat route gives the template `reasoning_effort`, and its /tokenize does not."""
    try:
        body = msgspec.json.decode(chat, type=_Chat)
    except msgspec.ValidationError:
        return Raw(chat)  # for vLLM to refuse
    body.add_generation_prompt = not body.continue_final_message
    if effort := body.reasoning_effort:
        thinking = {"enable_thinking": effort != "none"}
        body.chat_template_kwargs = thinking | body.chat_template_kwargs
        body.chat_template_kwargs["reasoning_effort"] = effort
    return body

"""The one-shot form: a context and a draft in, the greedy verdict out, from one prefill."""

import msgspec

from ..asgi import Receive, Refused, Send, check_ids, reply
from ..protocol import MAX_ENGINE_FRAME, OneShot, OneShotResult
from .engine import Engine


def parse(body: bytes | bytearray, vocab_size: int) -> OneShot:
    try:
        request = msgspec.json.decode(body, type=OneShot)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        expected = '{"context_ids": [...], "draft_ids": [...]}'
        raise Refused(400, "malformed", f"expected {expected}: {str(error)[:200]}") from None
    check_ids(request.context_ids, vocab_size, "context_ids")
    check_ids(request.draft_ids, vocab_size, "draft_ids")
    return request


async def serve(engine: Engine, vocab_size: int, receive: Receive, send: Send) -> None:
    body, more = bytearray(), True
    while more:
        event = await receive()
        body += event.get("body", b"")
        more = event.get("more_body", False)
        if len(body) > MAX_ENGINE_FRAME:
            raise Refused(413, "too_large", f"the body is over {MAX_ENGINE_FRAME} bytes")
    request = parse(body, vocab_size)
    draft = request.draft_ids
    if (length := len(request.context_ids) + len(draft)) > engine.max_prompt:
        message = f"{length} tokens are too many: the limit is {engine.max_prompt}"
        raise Refused(400, "too_long", message)
    choices = await engine.greedy_choices(request.context_ids, draft)
    accepted = next((i for i, token in enumerate(draft) if token != choices[i]), len(draft))
    await reply(send, 200, OneShotResult(accepted, choices[accepted]))

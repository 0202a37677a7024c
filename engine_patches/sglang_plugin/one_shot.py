"""The one-shot form: a context and a draft in, the greedy verdict out, from one prefill."""

from typing import Any

import msgspec

from ..asgi import Receive, Refused, Send, check_ids, reply
from ..protocol import MAX_ENGINE_FRAME, OneShot, OneShotResult


def parse(body: bytes | bytearray, vocab_size: int) -> OneShot:
    try:
        request = msgspec.json.decode(body, type=OneShot)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        expected = '{"context_ids": [...], "draft_ids": [...]}'
        raise Refused(400, "malformed", f"expected {expected}: {str(error)[:200]}") from None
    check_ids(request.context_ids, vocab_size, "context_ids")
    check_ids(request.draft_ids, vocab_size, "draft_ids")
    return request


async def serve(manager: Any, receive: Receive, send: Send) -> None:
    from sglang.srt.managers.io_struct import GenerateReqInput

    body, more = bytearray(), True
    while more:
        event = await receive()
        body += event.get("body", b"")
        more = event.get("more_body", False)
        if len(body) > MAX_ENGINE_FRAME:
            raise Refused(413, "too_large", f"the body is over {MAX_ENGINE_FRAME} bytes")
    request = parse(body, manager.model_config.vocab_size)
    draft, ids = request.draft_ids, request.context_ids + request.draft_ids
    if len(ids) >= (limit := manager.max_req_input_len):  # else --allow-auto-truncate would cut it
        raise Refused(400, "too_long", f"{len(ids)} tokens are too many: the limit is {limit - 1}")
    prefill = GenerateReqInput(
        input_ids=ids,
        sampling_params={"temperature": 0, "max_new_tokens": 1},
        return_logprob=True,
        logprob_start_len=len(request.context_ids) - 1,
        top_logprobs_num=1,
    )
    try:
        (answer,) = [answer async for answer in manager.generate_request(prefill)]
    except Exception as error:
        status = 400 if isinstance(error, ValueError) else getattr(error, "status_code", 500)
        raise Refused(status, "engine_refused", str(error)) from error
    # The first entry belongs to the context's last token. An entry is [(logprob, id, text)].
    choices = [top[0][1] for top in answer["meta_info"]["input_top_logprobs"][1:]]
    choices += answer["output_ids"]
    accepted = next((i for i, token in enumerate(draft) if token != choices[i]), len(draft))
    await reply(send, 200, OneShotResult(accepted, choices[accepted]))

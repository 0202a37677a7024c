"""Streaming sessions, which keep their KV from turn to turn."""

import random

from tests.engine.miniature.traffic import Known, prompt, request
from tests.engine.scripted import Scripted

FLAG = "--enable-streaming-session"


def conversation(reference, seed):
    """Turns that end in each way, as requests with no session; what each adds; and a script.

    The script goes on past each answer's end, so that the end can fall inside an accepted run.
    """
    rand, history = random.Random(seed), []
    bodies, additions, script = {}, {}, {}
    for turn, end in enumerate([3, "token", 1, 10, "token", 6, "token", 4]):
        name = f"turn{turn}"
        additions[name] = prompt(rand, 4)
        ids = history + additions[name]
        endless = request(ids, 20, logprobs=True, logit_bias={"256": -100})
        output = reference.wait().post("/generate", endless)["output_ids"]
        params = {"max_new_tokens": end}
        if end == "token":
            end = 1 + max(at for at in range(2 + turn) if output[at] not in output[:at])
            params = {"stop_token_ids": [output[end - 1]]}
        bodies[name] = endless | {"sampling_params": endless["sampling_params"] | params}
        script[name, tuple(ids)] = [output]
        history = ids + output[:end]
    return Known(reference, bodies), additions, script


async def check_turns(engine, reference, kind, drafted=True):
    """Each turn equals the same ids sent to a stock engine with no session."""
    known, additions, script = conversation(reference, seed=4)
    session = engine.post("/open_session", {"capacity_of_str_len": 1000, "streaming": True})
    async with Scripted(engine.url, kind, script) as drafter:
        for name, body in known.bodies.items():
            turn = {
                "input_ids": additions[name],
                "session_params": {"id": session},
                "routed_dp_rank": 0,
            }
            answer = await drafter.generate(name, body | turn)
            known.check(name, answer)
            history = len(body["input_ids"]) - len(additions[name])
            assert answer["meta_info"]["cached_tokens"] >= history - 1
        async with drafter.http.post("/close_session", json={"session_id": session}) as response:
            assert response.status == 200
    assert (sum(drafter.accepted.values()) > 0) == (drafted and kind != "silent")

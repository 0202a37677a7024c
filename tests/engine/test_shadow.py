"""Shadow mode on real engines. A model that drafts for itself is right about every token."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.engine.servers import Gateway, until
from tests.shadow import wires

TOKENS = 8
QUESTION = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
GREEDY = {"model": "target", "temperature": 0, "max_tokens": TOKENS}
REQUESTS = [
    ("/v1/chat/completions", QUESTION | GREEDY | {"stream": True}),
    ("/v1/completions", {"prompt": "The capital of France is"} | GREEDY),
    (
        "/generate",
        {
            "text": "Once upon a time",
            "sampling_params": {"temperature": 0, "max_new_tokens": TOKENS},
            "stream": True,
        },
    ),
]


def test_a_stock_targets_answers_are_replayed_in_its_own_ids(target, stock, new_log):
    with Gateway(stock.url, target.url, shadow=1, log=new_log("shadow")) as gateway:

        def pair():
            return json.loads(gateway.get("/spectre/status"))["models"]["target"]["shadow"][0]

        gateway.wait()
        until(lambda: not pair()["problem"], "the vocabulary and the drafter")
        for path, body in REQUESTS:
            gateway.post(path, body)
        until(lambda: pair()["answers"] == len(REQUESTS), "the replays")
        assert (pair()["tokens"], pair()["acceptance"]) == (len(REQUESTS) * (TOKENS - 1), 1)
        assert list(pair()["profile"]["step_ms"]) == ["1"]
        assert "warning" not in gateway.output().lower() and "sky" not in gateway.output()

        # The model repeats what it is shown to have said, and the engine's parser finds a call.
        said = 'Look.\n<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>'
        before, asked = pair(), [(path, s) for path in wires.PATHS for s in (False, True)]

        def ask(path, stream):
            limit = "max_output_tokens" if path == wires.RESPONSES else "max_tokens"
            body = wires.request(path, *["Again.", said] * 2, "Again.") | {"model": "model"}
            return gateway.post(path, body | {"temperature": 0, limit: 48, "stream": stream})

        with ThreadPoolExecutor(len(asked)) as pool:
            answers = list(pool.map(ask, *zip(*asked, strict=True)))
        assert all("tide" in str(each) and "<tool_call>" not in str(each) for each in answers)
        until(lambda: pair()["answers"] == before["answers"] + len(asked), "the calls", 120)
        judged = answers[0]["usage"]["completion_tokens"] - 2  # all but the first and the stop
        assert (pair()["tokens"] - before["tokens"], pair()["acceptance"]) == (6 * judged, 1)

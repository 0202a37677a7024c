"""Shadow mode on real engines. A model that drafts for itself is right about every token."""

import json

from tests.engine.servers import Gateway, until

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

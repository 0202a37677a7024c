import json
import logging

import pytest

from spectre.gateway.proxy import meter
from spectre.gateway.proxy.metrics import Metrics
from spectre.gateway.server import logs
from tests.proxy.scripted import END, STREAM, answer, chunk


async def test_no_label_comes_from_a_request(front, engine):
    async def series(numbers):
        for n in numbers:
            await front.ask(f"/path{n}", {"model": f"model{n}"})
            await front.ask(f"/v1/responses/resp_{n}")
            await front.ask(f"/v1/models/model{n}")
            await front.ask(f"/flush_cache/{n}")
            await front.ask(body={"model": f"model{n}"})
        text = (await front.ask("/spectre/metrics")).body.decode()
        return {line.rpartition(" ")[0] for line in text.splitlines()}

    assert await series([0]) == await series(range(1, 20))


@pytest.mark.parametrize(
    ("route", "opening", "event", "usage"),
    [
        ("/v1/completions", b": ping\n\n", b"data: {}\n\n", b'{"completion_tokens":9}'),
        ("/v1/messages", b"event: message_start", b"content_block_delta", b'"output_tokens": 9'),
        ("/v1/responses", b"response.created", b"output_text.delta", b'"output_tokens":9'),
    ],
)
def test_a_stream_is_timed_from_its_first_token(monkeypatch, route, opening, event, usage):
    metrics = Metrics()
    timed = meter.LatencyMeter(metrics.latencies("big", "drafts"), route, 100.0, on_token=None)
    timed.on_head(b"text/event-stream; charset=utf-8")
    for now, content in ((101, opening), (103, event), (104, event), (107, event + usage)):
        monkeypatch.setattr(meter, "monotonic", lambda now=now: now)
        timed.on_content(content)
    timed.on_end(whole=True)

    def observed(name):
        sample, labels = metrics.registry.get_sample_value, {"model": "big", "arm": "drafts"}
        return [sample(f"spectre_{name}_seconds_{part}", labels) for part in ("count", "sum")]

    assert observed("time_to_first_token") == [1, 3]
    assert observed("inter_token_latency") == [2, 4]
    assert observed("time_per_output_token") == [1, 0.5]
    assert observed("e2e_request_latency") == [1, 7]


async def test_only_successful_answers_are_timed(front, engine):
    for engine.reply in (STREAM + chunk(b"data: 1\n\n") + END, answer(), answer(status=400)):
        await front.ask(body={})
    engine.reply = STREAM + chunk(b"data: 1\n\n")
    abandoned = await front.begin(body={})
    await abandoned.head()
    abandoned.close()
    await front.idle()
    assert await front.metric("spectre_time_to_first_token_seconds_count", model="big") == 2
    assert await front.metric("spectre_e2e_request_latency_seconds_count", arm="plain") == 2
    assert await front.metric("spectre_requests_total", route="/v1/chat/completions") == 4


def test_foreign_text_stays_on_its_log_line():
    record = logging.makeLogRecord({"msg": "a\nb\x1b[2J", "levelname": "INFO", "path": "/\n"})
    assert logs.TextFormatter().format(record).isprintable()
    line = logs.JsonFormatter().format(record)
    assert line.isprintable()
    assert json.loads(line).items() >= {"message": "a\nb\x1b[2J", "path": "/\n"}.items()

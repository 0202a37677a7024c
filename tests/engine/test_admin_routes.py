"""Two real engines as one model's replicas, behind a gateway with admin routes opened."""

import json
import urllib.request
from urllib.error import HTTPError

import pytest

from benchmarks.harness.servers import free_port
from spectre.gateway.tools.demo.servers import serve_command
from tests.engine.servers import Gateway, Server, until
from tests.proxy.engine_lists import routes


class Pool(Server):
    ready_path = Gateway.ready_path

    def __init__(self, *engines, log):
        port = free_port()
        models = {"model": {"urls": [engine.url for engine in engines]}}
        opened = ["/abort_request", "/flush_cache"]
        config = {"listen": port, "models": models, "open_routes": opened}
        super().__init__(serve_command(log.with_suffix(".yaml"), config), port, log)

    def flush(self):
        try:
            return 200, self.post("/flush_cache", {})
        except HTTPError as error:
            return error.code, error.read().decode()


@pytest.fixture(scope="module")
def pool(target, stock, new_log):
    with Pool(target, stock, log=new_log("pool")) as pool:
        yield pool.wait()


def begin(engine, rid):
    """A stream that would run for 2,000 tokens."""
    params = {"max_new_tokens": 2000, "ignore_eos": True}
    body = json.dumps({"text": "Hi", "rid": rid, "stream": True, "sampling_params": params})
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{engine.url}/generate", body.encode(), headers)
    stream = urllib.request.urlopen(request, timeout=300)
    stream.readline()
    return stream


def finish_reason(stream):
    last = [line for line in stream if line.startswith(b"data: {")][-1]
    return json.loads(last.removeprefix(b"data: "))["meta_info"]["finish_reason"]["type"]


def test_an_abort_finds_its_replica_and_a_flush_names_the_busy_one(pool, target, stock):
    with begin(target, "first") as first, begin(stock, "second") as second:
        assert pool.flush()[0] == 400  # the engines' own answer, while they have requests
        pool.post("/abort_request", {"rid": "first"})
        assert finish_reason(first) == "abort"
        _, said = until(lambda: (got := pool.flush())[0] == 502 and got, "one replica to be idle")
        assert f"1 of 2 replicas: {stock.url}: it answers 400" in said
        pool.post("/abort_request", {"rid": "second"})
        assert finish_reason(second) == "abort"
    until(lambda: pool.flush()[0] == 200, "both replicas to be idle")


def test_a_running_engine_has_no_route_that_the_guards_were_not_tested_on(stock):
    paths = json.loads(stock.get("/openapi.json"))["paths"]
    served = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    listed = {(method, template.replace(":path", "")) for method, template in routes("sglang")}
    assert len(served) > 100 and served <= listed

"""A real target, and a real tail behind a relay that spoils its drafts."""

import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.engine.cases import STORY
from tests.engine.servers import Gateway, until

BODY = {"text": STORY, "sampling_params": {"temperature": 0, "max_new_tokens": 12}}


def ids(*tokens):
    return 200, json.dumps([{"output_ids": tokens}]).encode()


FAULTS = {
    "an error": (500, b"{}"),
    "nothing": ids(),
    "an empty body": (200, b""),
    "garbage": (200, b"\xff\x00<html>"),
    "impossible ids": ids(5, -1, 1 << 40),
    "too much": ids(*range(20_000)),
}


@pytest.fixture(scope="module")
def relay(stock):
    class Spoiler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            if self.path == "/generate" and b"spectre-draft" in body:  # not the probe
                status, reply = self.server.fault
                self.server.spoiled += 1
            else:
                headers = {"Content-Type": "application/json"}
                try:
                    found = urllib.request.urlopen(
                        urllib.request.Request(stock.url + self.path, body, headers)
                    )
                except urllib.error.HTTPError as error:
                    found = error
                with found:
                    status, reply = found.status, found.read()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Spoiler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def front(target, relay, new_log):
    """A new one each time: the pause before a failed tail is tried again doubles."""
    url = f"http://127.0.0.1:{relay.server_port}"
    with Gateway(target.url, url, mode="ordinary", log=new_log("spoiled")) as gateway:
        yield gateway.wait_for_drafts()


@pytest.mark.parametrize("fault", FAULTS)
def test_it_costs_only_speed(front, target, relay, fault):
    relay.fault, relay.spoiled = FAULTS[fault], 0
    with ThreadPoolExecutor() as pool, target.patience.holding():
        answer = pool.submit(front.post, "/generate", BODY)
        until(lambda: front.metric("spectre_draft_calls_total"), "the end of a draft call")
    assert answer.result()["output_ids"] == target.post("/generate", BODY)["output_ids"]
    assert relay.spoiled > 0
    assert front.metric("spectre_link_failures_total") == 0
    assert "Traceback" not in front.output()

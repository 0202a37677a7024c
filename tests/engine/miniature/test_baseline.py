"""The tools on a target with a tiny EAGLE3 head: every gain that they state is over the head."""

import json
import re
from statistics import harmonic_mean

import pytest

from spectre.gateway.cli import main
from spectre.gateway.tools.check.answers import cases
from tests.engine.miniature import heads
from tests.engine.miniature.conftest import LIMITS
from tests.engine.miniature.heads import HOT_ONLY, STEPS
from tests.engine.miniature.models import VOCAB_SIZE
from tests.engine.servers import STACKED, Engine, Gateway, until

TOKENS = 64
ASKED = {"model": "target", "temperature": 0, "max_tokens": TOKENS, **HOT_ONLY}


@pytest.fixture(scope="module")
def engines(llama, new_log, tmp_path_factory):
    model, flags = heads.eagle3(llama / "model", tmp_path_factory.mktemp("head"))
    flags = *flags, *LIMITS, "--decode-log-interval", 1
    with (
        Engine(model, *flags, log=new_log("head")) as stock,
        Engine(model, *flags, log=new_log("stacked"), env=STACKED) as stacked,
    ):
        yield stock.wait(), stacked.wait()


def test_check_keeps_a_stock_engines_head(engines, reference, capsys):
    assert main(["check", "--target", engines[0].url, "--drafter", reference.wait().url]) == 1
    text = capsys.readouterr().out
    assert "missing: SPECTRE_TARGET=1" in text and "keep its own EAGLE3 drafter" in text
    assert "in the way" not in text


def test_check_tells_its_drafts_from_the_heads(engines, capsys, monkeypatch):
    monkeypatch.setattr(cases, "SEEDS", 4)
    with engines[1].patience.for_all():
        status = main(["check", "--target", engines[1].url, "--answers"])
    text = capsys.readouterr().out
    assert status == 0 and f"of which its own EAGLE3 drafter gives {STEPS}" in text, text
    counts = re.search(r"(\d+) of (\d+) draft tokens were accepted, (\d+) of them beyond", text)
    accepted, verified, added = map(int, counts.groups())
    assert 100 < added <= accepted < verified


def test_shadow_mode_reads_a_stock_heads_acceptance_length(engines, reference, new_log):
    stock, body = engines[0], ASKED | {"prompt": "Tides"}
    counted = body | {"return_spec_tokens_details": True}
    stock.post("/flush_cache?timeout=60", {})  # which also clears its average
    counts = stock.post("/v1/completions", counted)["sglext"]["spec_tokens_details"]
    length = 1 + counts["spec_num_correct_drafts"] / counts["spec_verify_ct"]
    assert length > 1.1
    with Gateway(stock.url, reference.wait().url, shadow=1, log=new_log("shadow")) as gateway:

        def pair():
            return json.loads(gateway.get("/spectre/status"))["models"]["target"]["shadow"][0]

        def baseline(answers):
            until(lambda: pair()["answers"] == answers, "the replay")
            found = pair()
            return pytest.approx(found["local_acceptance_length"], abs=0.03), found["local_basis"]

        until(lambda: gateway.wait() and not pair()["problem"], "the vocabulary and the drafter")
        gateway.post("/v1/completions", body)
        assert baseline(1) == (length, "server_average")
        gateway.post("/v1/completions", counted)
        assert baseline(2) == (length, "step_counts")
        assert list(pair()["profile"]["step_ms"]) == [str(STEPS + 1)]

        stream = gateway.post("/v1/completions", body | {"stream": True})
        steps = len(re.findall(r'"text":"[^"]', stream)) - 1
        assert steps <= counts["spec_verify_ct"]  # a busy machine merges events
        if steps * (STEPS + 1) >= TOKENS - 1:
            assert baseline(3) == (harmonic_mean([length, (TOKENS - 1) / steps]), "stream_events")


def test_bench_and_the_page_compare_with_the_head(engines, reference, new_log, tmp_path, capsys):
    """The tail is the target's own model, so it is nearly always right."""
    target, tail = engines[1], reference.wait()
    (tmp_path / "prompts").write_text("Tides")
    flags = "--prompts", tmp_path / "prompts", "--model", "target", "--json", tmp_path / "result"
    # A tail cannot be given the ids that only pad the vocabulary.
    only_bytes = {"logit_bias": dict.fromkeys(range(256, VOCAB_SIZE), -100)}
    flags += "--extra-body", json.dumps(only_bytes), "--max-tokens", TOKENS
    with (
        target.patience.for_all(),
        Gateway(target.url, tail.url, mode="ordinary", log=new_log("gateway")) as gateway,
    ):
        assert main(["bench", "--url", gateway.wait_for_drafts().url, *map(str, flags)]) == 0
        [page] = json.loads(gateway.settled().get("/spectre/page.json"))["targets"]
        added = gateway.metric("spectre_draft_tokens_accepted_total", source="drafter")
        offered = gateway.metric("spectre_draft_tokens_offered_total", source="drafter")
    assert "drafts off keeps that drafter" in capsys.readouterr().out
    off, on = json.loads((tmp_path / "result").read_text())["sides"]
    assert on["overall"]["tokens_per_step"] > off["overall"]["tokens_per_step"]
    assert on["profile"]["local_accepted_share"] < on["profile"]["accepted_share"]
    assert page["local_drafter"] and "local" in [source["name"] for source in page["sources"]]
    assert page["acceptance"] == pytest.approx(added / offered, abs=0.001)

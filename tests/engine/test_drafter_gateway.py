"""A gateway between a target and a tail with the drafter plugin, which serve the same model."""

import functools
import random

import pytest

from spectre.engine_patches import draft_protocol as wire
from spectre.gateway.proxy.errors import GatewayError
from spectre.gateway.proxy.routes import classify
from spectre.gateway.speculation.lending.breaker import TRIAL_CALLS
from tests.engine import tail_probe
from tests.engine.miniature.distribution import LEVEL, p_value
from tests.engine.miniature.models import byte_tokenizer
from tests.engine.miniature.traffic import request
from tests.engine.servers import PLUGIN, Engine, Gateway, until
from tests.engine.tails import SLOTS, ids, starter, update


@pytest.fixture(scope="module")
def pair(tmp_path_factory, new_log):
    # With no padding ids, which a gateway would leave out of the tail's context.
    start = starter(tmp_path_factory, new_log, vocab_size=len(byte_tokenizer()))
    with (
        start("--api-key", "") as tail,
        Engine(tail.model, *PLUGIN, log=new_log("target")) as target,
        Gateway(target.wait().url, tail.wait().url, mode="ordinary", log=new_log("gate")) as front,
    ):
        yield target, tail, front.wait_for_drafts()


def drafted(pair, bodies):
    """The answers, a request at a time, and how many draft tokens were accepted and verified."""
    target, _, front = pair

    def counts():
        return front.settled().accepted(), front.metric("spectre_draft_tokens_offered_total")

    with target.patience.for_all():
        before = counts()
        answers = [each["output_ids"] for body in bodies for each in front.post("/generate", body)]
    return answers, *(now - then for now, then in zip(counts(), before, strict=True))


def test_a_tail_makes_the_targets_own_draws_and_a_seeded_answer_stays_the_same(pair):
    prompts, sampling = [ids(random.Random(0), 20)], {"temperature": 1.3, "top_k": 20}
    bodies = [request(prompts, 60, ignore_eos=True, sampling_seed=s, **sampling) for s in range(4)]
    answers, accepted, verified = drafted(pair, bodies)
    assert answers == [pair[0].post("/generate", body)[0]["output_ids"] for body in bodies]
    assert len(set(map(tuple, answers))) == 4
    assert accepted > 0.8 * verified > 30


def test_answers_under_shared_noise_have_the_stock_distribution(pair):
    """The tail knows nothing of the penalty, so some of its drafts are wrong."""
    sampling = {"temperature": 1.3, "top_k": 3, "frequency_penalty": 1.0, "ignore_eos": True}
    bodies = [request([[40, 41, 42]] * (SLOTS // 4), 5, **sampling)] * 150
    ours, accepted, verified = drafted(pair, bodies)
    stock = [each["output_ids"] for body in bodies for each in pair[1].post("/generate", body)]
    assert len(ours) / 2 < accepted < verified
    assert p_value(ours, stock) > LEVEL


def test_a_gateway_drafts_through_it_and_takes_the_stock_route_after_a_fault(pair, new_log):
    """The last on these engines, since the plugin stays off."""
    target, tail, front = pair
    sampling = {"temperature": 0, "max_new_tokens": 60, "ignore_eos": True}
    body = {"input_ids": ids(random.Random(7), 200), "sampling_params": sampling}
    # With a fixed length nothing reads the confidences, so its calls are brief.
    settings = {"mode": "ordinary", "draft_length": 3}
    with Gateway(target.url, tail.url, **settings, log=new_log("brief")) as brief:
        plain = target.post("/generate", body)["output_ids"]
        several = [body | {"input_ids": ids(random.Random(seed), 20)} for seed in range(4)]
        theirs = [each["output_ids"] for each in target.post_all("/generate", several)]

        def drafts_through(gateway, plugin):
            assert gateway.post("/generate", body)["output_ids"] == plain
            status = gateway.settled().speculation()
            return status["drafting"] and status["drafters"][0]["plugin"] == plugin

        def check(plugin, letter):
            for gateway in (front.wait(), brief.wait()):
                until(functools.partial(drafts_through, gateway, plugin), "the tail's route")
            with target.patience.for_all():
                for gateway in (front, brief) * TRIAL_CALLS:  # a tail that has failed is on trial
                    assert gateway.post("/generate", several[0])["output_ids"] == theirs[0]
                before = front.settled().accepted(), brief.settled().accepted()
                tail.trace.write_text("")
                assert front.post("/generate", body)["output_ids"] == plain
                assert front.settled().accepted() > before[0] and letter in tail.trace.read_text()
                answers = brief.post_all("/generate", several)
            assert [each["output_ids"] for each in answers] == theirs
            assert brief.settled().accepted() > before[1] + 40

        check(True, "d")
        tail.post(wire.PATH, {"version": 1, "updates": [update([1], cache_salt=tail_probe.FAULT)]})
        check(False, "n")


def test_gateways_close_the_route_to_clients():
    for path in (wire.PATH, wire.PATH.upper() + "/", wire.PATH.replace("/d", "%2Fd")):
        with pytest.raises(GatewayError, match="not open to clients"):
            classify(path)

"""Pools and the slowdown budget on real engines. The budget's figures are in the benchmarks."""

import contextlib
import functools
import itertools
import json
import secrets
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from spectre.gateway.tools import profiles
from spectre.gateway.tools.bench import command as bench
from tests.engine.cases import STORY
from tests.engine.servers import Gateway, until
from tests.engine.wire import Wire

COPIED = "def area(width, height):\n    scaled = width * height * 3\n    return scaled + width\n"


def stream(server, text=STORY, tokens=24, model="target", **extra):
    client = openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=extra.pop("key", "k"), max_retries=0
    )
    messages = [{"role": "user", "content": text}]
    with client.chat.completions.create(
        model=model, messages=messages, max_tokens=tokens, temperature=0, stream=True, **extra
    ) as chunks:
        yield from (chunk.choices[0].delta.content or "" for chunk in chunks)


def answer(*args, **kwargs):
    return "".join(stream(*args, **kwargs))


@pytest.fixture(scope="module")
def twin(stock):
    """The tail under a second address."""
    wire = Wire(stock.port)
    yield wire
    wire.close()


@pytest.fixture(scope="module")
def front(target, stock, new_log):
    with Gateway(target.url, stock.url, log=new_log("pool")) as gateway:
        yield gateway.wait()


def configure(front, **models):
    def generation():
        return json.loads(front.get("/spectre/status"))["config"]["generation"]

    before = generation()
    front.config.write_text(json.dumps({"listen": front.port, "models": models}))
    front.signal(signal.SIGHUP)
    until(lambda: generation() > before, "the reload")


def accepted(front, source):
    return front.metric("spectre_draft_tokens_accepted_total", source=source)


def test_tails_are_drained_and_switched_off_in_mid_request(front, target, stock, twin):
    tails_only = {"mode": "ordinary", "lookup": "off"}  # a long answer repeats itself

    def lend(first, second):
        configure(
            front,
            target={"urls": target.url, "drafters": ["first", "second"], **tails_only},
            first={"urls": stock.url, "lend": first, "max_slowdown": "100%"},
            second={"urls": twin.url, "lend": second, "max_slowdown": "100%"},
        )

    def calls(**labels):
        return front.metric("spectre_draft_calls_total", outcome="ok", **labels)

    def generated():
        return int(front.metric("spectre_target_tokens_total"))

    def await_accepted_from(source):
        # The step that was running at the change does not count.
        before, called = accepted(front, source), calls(source=source)
        until(
            lambda: accepted(front, source) > before and calls(source=source) > called + 1,
            f"a draft from {source}",
        )

    lend("on", "off")
    until(lambda: front.speculation()["drafters"][0]["path"] == "ids", "the first tail")
    # Their arrival renews the pair, and a tail that is draining by then takes no sequence back.
    until(lambda: not front.speculation()["drafters"][0]["path_reason"], "the vocabularies")
    endless, earlier = {"extra_body": {"ignore_eos": True}}, generated()
    with contextlib.closing(stream(front, tokens=1900, **endless)) as pieces:  # outlasts the test
        with target.patience.for_all():
            text = next(pieces)
            await_accepted_from("first")
            with target.patience.holding():
                lend("drain", "off")
            await_accepted_from("first")
            with target.patience.holding():
                lend("off", "on")
            await_accepted_from("second")
            with target.patience.holding():
                lend("drain", "off")
        tokens = generated() - earlier
        drained, off = calls(source="first"), calls(source="second")
        answer(front)
        assert calls(source="first") == drained
        assert calls(source="second") <= off + 1  # that one was running already
        text += "".join(itertools.islice(pieces, tokens))  # each has a token or more
    assert text.startswith(answer(target, tokens=tokens - 2, **endless))
    front.settled()
    before = calls()
    answer(front)
    assert calls() == before


@pytest.mark.parametrize("route", ["through the gateway", "bypassing it"])
def test_a_budget_of_nothing_stops_drafts_while_a_user_is_served(front, target, stock, route):
    configure(
        front,
        target={"urls": target.url, "drafters": route, "mode": "ordinary"},
        **{route: {"urls": stock.url, "max_slowdown": 0}},
    )
    front.wait_for_drafts()
    done, way = threading.Event(), front if route == "through the gateway" else stock

    def native():
        pieces = stream(way, tokens=1500, model=route, extra_body={"ignore_eos": True})
        return any(done.is_set() for _ in pieces)

    def calls():
        return front.metric("spectre_draft_calls_total", source=route, outcome="ok")

    with ThreadPoolExecutor() as pool:
        outlasted = pool.submit(native)
        try:
            pieces = stream(front, tokens=1500, extra_body={"ignore_eos": True})
            next(pieces)
            with target.patience.holding():
                until(lambda: front.speculation()["drafters"][0]["load"] == "busy", "the user")
            before = calls()
            assert answer(front, tokens=12) == answer(target, tokens=12)
            assert calls() <= before + 1  # that one was running already
        finally:
            done.set()
        assert outlasted.result()
    with target.patience.holding():  # a debt is forgiven only after a time
        held = calls()
        until(lambda: calls() > min(held, before + 1), "drafts to resume")
    until(lambda: calls() > before + 1, "drafts to go on")
    pieces.close()
    assert front.metric("spectre_tail_native_seconds_total") > 0


def test_bench_writes_the_profile_that_the_gateway_has_learned(
    front, target, stock, patient, tmp_path
):
    configure(
        front,
        target={"urls": target.url, "drafters": "same", "mode": "ordinary"},
        same={"urls": stock.url, "max_slowdown": "100%"},
    )
    front.wait_for_drafts()
    (prompt := tmp_path / "prompt.txt").write_text("Tell me a long story.\n")
    files = ["--prompts", str(prompt), "--profile", str(tmp_path / "profile.json")]
    assert bench.main(["--url", front.url, "--model", "target", "--max-tokens", "40", *files]) == 0
    profile = profiles.parse(profiles.read(tmp_path / "profile.json"))
    assert (profile.target, profile.tail, profile.confidences) == ("target", "same", True)
    assert profile.acceptance > 0.85  # the tail is the target's own model


@pytest.fixture
def alone(target, stock, new_log):
    """With no tail. It verifies every match and is waited for, whatever the steps take."""
    settings = {"drafters": [], "lookup": "tenant", "draft_length": 7}
    with Gateway(target.url, stock.url, script="asking.py", log=new_log("alone"), **settings) as it:
        yield it.wait_for_drafts()


def test_lookup_drafts_with_no_tail(alone, target, patient):
    def looked_up(*args, **extra):
        before = accepted(alone, "lookup")
        assert answer(alone, *args, **extra) == own(*args)
        return accepted(alone.settled(), "lookup") - before

    own = functools.cache(functools.partial(answer, target))
    assert looked_up(f"Repeat this code exactly:\n{COPIED * 2}", 40) > 10
    assert looked_up(STORY, 32, key="one") < 8
    assert looked_up(STORY, 32, key="two") < 8
    assert looked_up(STORY, 32, key="one") > 12
    # It is used once the vocabulary has loaded. Each try is a new tenant's, with no history.
    predicted = {"prediction": {"type": "content", "content": own(STORY, 32)}}
    until(lambda: looked_up(STORY, 32, key=secrets.token_hex(), **predicted) > 12, "its drafts")

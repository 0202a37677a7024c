"""`spectre shadow` and its log, and `spectre check` on a shadowed model."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from benchmarks.harness.servers import free_port
from spectre.gateway.cli import main
from spectre.gateway.speculation.profile import Profile
from spectre.gateway.tools.shadow import answer_log
from spectre.gateway.tools.shadow import command as shadow
from tests.shadow import wires
from tests.shadow.servers import ANSWER, RIGHT, TOKENS, event

USER, SAID = {"role": "user", "content": "Secret?"}, {"role": "assistant", "content": ANSWER}
CHAT, REPLY = {"messages": [USER]}, {"choices": [{"message": SAID}]}
CHUNKS = [{"choices": [{"delta": {"content": part}}]} for part in (ANSWER[:4], ANSWER[4:])]
GOOD = json.dumps({"messages": [USER, SAID]})


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture
def run(capsys, monkeypatch):
    """In a thread, which gets no signals, since the servers need this one's loop."""
    monkeypatch.setattr(shadow, "run_until_signalled", asyncio.run)

    async def run(*words):
        with ThreadPoolExecutor(1) as pool:
            status = await asyncio.wrap_future(pool.submit(main, [*map(str, words)]))
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, SAID], "response": None},
        [USER, SAID],
        {"messages": [USER, SAID], "thinking": "a column of the table", "input": "another"},
        {
            "conversations": [
                {"from": "human", "value": "Secret?"},
                {"from": "gpt", "value": ANSWER},
            ]
        },
        {"prompt": [USER], "completion": [SAID]},
        {"messages": [USER], "response": ANSWER},
        {"request": CHAT, "response": REPLY},
        {"request": {"body": json.dumps(CHAT)}, "response": {"status_code": 200, "body": REPLY}},
        {"request": CHAT, "response": CHUNKS},
        {"request": CHAT, "response": b"".join(map(event, CHUNKS)).decode() + "data: [DONE]"},
        {"prompt": "Secret?", "completion": ANSWER},
        {"request": {"text": "Secret?"}, "response": {"text": ANSWER}},
    ],
)
def test_the_shapes_of_a_line(log, record):
    log.write_text(json.dumps(record))
    ((_, entry),) = answer_log.read(log)
    assert entry.answer.text == ANSWER
    assert entry.prompt.content == "Secret?" or json.loads(entry.prompt.chat) == CHAT


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", wires.PATHS)
def test_an_agents_log(log, path, stream):
    reply = wires.reply(path, stream, "Hm", "Look.", [("tide", '{"port": "Tromsø"}')]).decode()
    log.write_text(json.dumps({"request": wires.request(path, "Secret?"), "response": reply}))
    ((_, entry),) = answer_log.read(log)
    answer, chat = entry.answer, json.loads(entry.prompt.chat)
    (call,) = answer.calls.values()
    assert (answer.reasoning, answer.text) == ("Hm", "Look.")
    assert (call.name, call.arguments) == ("tide", '{"port": "Tromsø"}')
    assert (chat["messages"], chat["tools"][0]["function"]["name"]) == ([USER], "tide")


def test_a_chat_with_a_key_of_anthropics_keeps_its_tools(log):
    request = wires.request(wires.CHAT, "Secret?") | {"thinking": {"type": "enabled"}}
    log.write_text(json.dumps({"request": request, "response": REPLY}))
    ((_, entry),) = answer_log.read(log)
    assert json.loads(entry.prompt.chat)["tools"] == request["tools"]


@pytest.mark.parametrize(
    "said",
    [
        {"tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]},
        {"tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
        {"content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
    ],
)
def test_a_conversation_that_ends_with_a_call(log, said):
    log.write_text(json.dumps({"messages": [USER, {"role": "assistant", **said}]}))
    ((_, entry),) = answer_log.read(log)
    assert [(c.name, c.arguments) for c in entry.answer.calls.values()] == [("f", '{"a": 1}')]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_windows_saves_them(log, encoding):
    log.write_bytes(f"{GOOD}\r\n\r\n{GOOD}\r\n".encode(encoding))
    assert [(n, entry.answer.text) for n, entry in answer_log.read(log)] == [
        (1, ANSWER),
        (3, ANSWER),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([CHAT], indent=1), "jq -c"),
        (json.dumps([CHAT]), "jq -c"),
        (json.dumps([{"role": "user"}, SAID]), 'no "content"'),
        (json.dumps({"request": CHAT, "response": {"error": "Secret"}}), "failed"),
        (json.dumps({"prompt": [-1], "completion": ANSWER}), "text or ids"),
        (json.dumps({"instruction": "Secret", "input": "a", "output": ANSWER}), 'no "messages"'),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_line_names_its_cause(log, text, cause):
    log.write_text(text)
    number, skip = next(answer_log.read(log))
    assert number == 1 and cause in str(skip) and "Secret" not in str(skip)


async def test_a_log_gives_a_table_and_a_profile(run, log, target, tail, tmp_path, monkeypatch):
    monkeypatch.setattr(answer_log, "MAX_LINE", 300)
    bad = [GOOD[:60], json.dumps(CHAT), '"Secret?"', "Secret?" * 100, '{"prompt": "Secret\xe9"}']
    log.write_bytes("\n".join([GOOD, *bad, *[GOOD] * 4]).encode("latin-1"))
    flags = "--step-ms", "1=25,8=30ms", "--answers", 3, "--profile", tmp_path / "out"
    status, text = await run("shadow", *flags, "--target", target.url, "--drafter", tail.url, log)
    assert status == 0 and "Secret" not in text
    row = text.splitlines()[1].split()
    assert row[:5] == ["target", "drafter", "3", str(3 * TOKENS), "85%"]
    assert 1 < float(row[-1].removesuffix("x")) < 8
    causes = (
        "it is not one whole JSON",
        "it has no answer",
        "expected",
        "it has over",
        "it is not U",
    )
    for number, cause in enumerate(causes, 2):
        assert f"log.jsonl:{number}: {cause}" in text
    profile = msgspec.json.decode((tmp_path / "out/target--drafter.json").read_text(), type=Profile)
    assert (profile.acceptance, profile.step_ms) == (RIGHT / TOKENS, {1: 25, 8: 30})
    assert "/generate" not in target.paths


async def test_a_passing_fault_of_the_tail_loses_no_line(run, log, target, tail):
    log.write_text("\n".join([GOOD] * 4))
    tail.faults = {"/generate": [200] * 6 + [503]}
    status, text = await run("shadow", "--target", target.url, "--drafter", tail.url, log)
    assert (status, text.splitlines()[1].split()[2]) == (0, "4") and not tail.faults["/generate"]


async def test_with_a_tokenizer_the_target_is_not_needed(run, log, tail, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({chr(n): n for n in range(128)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}!{% endfor %}{% for m in messages %}"
        "{{ m.role }}: {{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}({{ c.function.arguments.a }}){% endfor %}<end>{% endfor %}"
        "assistant: "
    )
    tail.template = template
    (tmp_path / "chat_template.jinja").write_text(template)
    big = {"urls": free_port(), "drafters": ["small", "gone"], "tokenizer": "."}
    fleet = {"big": big, "small": {"urls": tail.url}, "gone": {"urls": free_port()}}
    (tmp_path / "spectre.yaml").write_text(json.dumps({"models": fleet}))
    log.write_text(GOOD + "\n" + json.dumps({"model": "small", "messages": [USER, SAID]}))
    status, text = await run("shadow", "--config", tmp_path / "spectre.yaml", log)
    assert text.splitlines()[1].split()[:4] == ["big", "small", "1", str(TOKENS)]
    assert tail.text(tail.drafts[0]["input_ids"][0]).startswith("user: Secret?<end>assistant:")
    assert "1 of a model with no drafters" in text
    assert status == 1 and "big with gone: /server_info cannot be reached" in text

    path = "/v1/messages"
    reply = wires.reply(path, False, calls=[("tide", '{"a": 7}')]).decode()
    log.write_text(json.dumps({"request": wires.request(path, "Secret?"), "response": reply}))
    await run("shadow", "--config", tmp_path / "spectre.yaml", log)
    assert tail.text(tail.drafts[-1]["input_ids"][0]) == "tide!user: Secret?<end>assistant: tide(7"


async def test_faults_name_their_cause(run, log, target, tail):
    words = "shadow", log, "--target", target.url, "--drafter", tail.url
    assert await run(*words) == (
        1,
        f"spectre shadow: cannot read {log}: No such file or directory\n",
    )
    log.write_text("\n")
    assert await run(*words) == (1, f"spectre shadow: {log} has no answer that can be replayed\n")
    log.write_text(GOOD)
    await target.stop()
    status, text = await run(*words)
    assert status == 1 and "replaying needs the target's vocabulary" in text


async def test_check_takes_a_stock_target_in_shadow_mode(run, target, tail, tmp_path):
    big = {"urls": target.url, "drafters": "small", "shadow": "5%"}
    config = tmp_path / "spectre.yaml"
    config.write_text(json.dumps({"models": {"big": big, "small": {"urls": tail.url}}}))
    status, text = await run("check", "--config", config)
    assert status == 0 and "in shadow mode" in text
    assert "advice: real drafts will need SPECTRE_TARGET=1" in text
    big["engine"] = "openai"
    config.write_text(json.dumps({"models": {"big": big, "small": {"urls": tail.url}}}))
    status, text = await run("check", "--config", config)
    assert status == 1 and "its answers cannot be replayed" in text

import gzip
import json
from collections import Counter

import pytest

from spectre.gateway.tools.bench.prompts import MT_BENCH, Prompt, choose, load
from spectre.gateway.tools.terminal import ToolError

USER = {"role": "user", "content": "Grüße"}
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Hallo"}
SHAREGPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "gpt", "value": "left over"},
    {"from": "human", "value": "Grüße"},
    {"from": "gpt", "value": "Hallo"},
    {"from": "human", "value": "later"},
]
LAYOUTS = {
    "lines": lambda record: f"{json.dumps(record)}\n\n{json.dumps(record)}",
    "array": lambda record: json.dumps([record, record], indent=2),
    "indented": lambda record: 2 * json.dumps(record, indent=2, ensure_ascii=False),
    "joined": lambda record: 2 * f"\ufeff{json.dumps(record)}\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(tmp_path / name)

    return read


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"turns": ["Grüße", "later"]}, [USER]),
        ({"conversations": SHAREGPT}, [SYSTEM, USER]),
        ({"conversations": [USER, ANSWER]}, [USER]),
        ({"messages": [SYSTEM, USER, ANSWER, USER, ANSWER]}, [SYSTEM, USER, ANSWER, USER]),
        ({"custom_id": "1", "body": {"messages": [USER]}}, [USER]),
        ([SYSTEM, USER], [SYSTEM, USER]),
        ({"turns": None, "prompt": "Grüße"}, [USER]),
    ],
)
def test_every_format_in_every_layout(read, layout, record, messages):
    prompts = read(LAYOUTS[layout](record))
    assert [prompt.messages for prompt in prompts] == [messages, messages]
    assert prompts[0].place != prompts[1].place


def test_records_on_one_line_have_places_of_their_own(read):
    assert len({prompt.place for prompt in read('{"prompt": "a"} {"prompt": "b"}')}) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_plain_lines(read, encoding, newline):
    lines = ["[INST] Grüße", "", "  ", "one\u2028prompt ", "{x} is a set"]
    prompts = read(newline.join(lines).encode(encoding))
    assert [(prompt.place, prompt.messages[0]["content"]) for prompt in prompts] == [
        ("line 1", "[INST] Grüße"),
        ("line 4", "one\u2028prompt"),
        ("line 5", "{x} is a set"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": "b', "line 2, column 12 is not valid JSON"),
        ("{'prompt': 'a'}", "line 1, column 2 is not valid JSON"),
        ('{"prompt": "a"}\n\n{"question": "b"}', r"line 3: expected .* keys \['question'\]"),
        ('[{"prompt": "a"}, 5]', "item 2: expected"),
        ('{"turns": "a"}', "list of strings"),
        ('{"messages": ["a"]}', "must be a list of"),
        ('{"conversations": [{"from": "human"}]}', "must be a list of"),
        pytest.param("[" * 100_000, "nested too deeply", id="nested"),
        ("a\nGrüße".encode("cp1252"), "line 2 is not UTF-8"),
        ("hello".encode("utf-16-le"), "NUL bytes"),
        pytest.param(gzip.compress(b"hello"), "uncompressed", id="gzip"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(read, content, message):
    with pytest.raises(ToolError, match=message):
        read(content)


def test_a_file_named_json_is_never_read_as_plain_lines(read):
    with pytest.raises(ToolError, match="line 1, column 1 is not valid JSON"):
        read('My prompts\n{"prompt": "a"}', name="p.jsonl")


def test_records_without_a_question_are_skipped_aloud(read, capsys):
    assert len(read('{"conversations": []}\n{"prompt": "a"}\n{"turns": [" "]}')) == 1
    assert "skipped 2 with no user message, the first at line 1" in capsys.readouterr().err


def test_mt_bench_is_one_group_and_groups_take_turns(read):
    categories = [*MT_BENCH, *["qa"] * 5, *["math_reasoning"] * 5]
    records = [{"category": name, "turns": [str(n)]} for n, name in enumerate(categories)]
    chosen = choose(read(json.dumps(records)), 2)
    assert [prompt.group for prompt in chosen] == ["mt_bench", "qa", "math_reasoning"] * 2


def test_the_choice_ignores_file_order_and_grows_by_adding(capsys):
    prompts = [Prompt(str(n), "ab"[n % 2], [USER | {"content": str(n)}]) for n in range(40)]
    assert choose(prompts, 5)[:6] == choose(prompts, 3)
    assert {p.place for p in choose(prompts[::-1], 3)} == {p.place for p in choose(prompts, 3)}
    assert choose(prompts, None) == prompts
    assert Counter(prompt.group for prompt in choose(prompts[:5], 3)) == {"a": 3, "b": 2}
    assert "group b has only 2 of 3" in capsys.readouterr().err

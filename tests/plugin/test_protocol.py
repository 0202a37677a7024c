"""The parsers, fuzzed, and the bytes of version 1, which later releases have to keep reading."""

import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre.engine_patches import protocol, sglang_support
from spectre.engine_patches.asgi import Refused
from spectre.engine_patches.protocol import ProtocolError, frame
from spectre.engine_patches.target import one_shot

FROM_GATEWAY = [
    {"type": "hello", "versions": [1], "gateway": "g", "capabilities": ["x"]},
    {
        "type": "draft",
        "drafts": [
            {"sequence": 1, "position": 2, "tokens": [3, 4], "limit": 1, "wait": 0.5},
            {"sequence": 2, "position": 0, "tokens": [3, 4], "limits": [2, 0]},
        ],
    },
]
FROM_ENGINE = [
    {"type": "hello", "versions": [1], "fingerprint": "f", "vocab_size": 9, "widths": [1, 3]},
    {
        "type": "opened",
        "tag": "g.1",
        "sequence": 1,
        "prompt": [5],
        "output": [6],
        "sampling": {"temperature": 0.5, "max_tokens": 7, "constrained": True},
        "cache_salt": "s",
    },
    {
        "type": "verdict",
        "commits": [{"sequence": 1, "position": 1, "tokens": [3, 8], "verified": 2}],
        "step": {"seconds": 0.25, "batch": 1, "width": 3, "rows": 3, "waited": 0.5},
    },
    {"type": "closed", "sequence": 1, "reason": "stop"},
    {"type": "error", "code": "shutdown", "message": "m"},
]
READERS = [(protocol.gateway_frames, FROM_GATEWAY), (protocol.engine_frames, FROM_ENGINE)]
fuzz = settings(derandomize=True, deadline=None, max_examples=200)
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-(1 << 63), (1 << 64) - 1) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


def packed(value):
    body = msgspec.msgpack.encode(value)
    return len(body).to_bytes(4, "big") + body


@pytest.mark.parametrize(("reader", "messages"), READERS)
@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_version_1_is_read_in_any_pieces_and_unknown_fields_are_ignored(reader, messages, piece):
    data, frames = b"".join(packed(message | {"later": [1]}) for message in messages), reader()
    read = [m for at in range(0, len(data), piece) for m in frames.feed(data[at : at + piece])]
    assert [msgspec.msgpack.decode(frame(message)[4:]) for message in read] == messages
    assert not frames.incomplete


def test_the_fingerprint_of_version_1():
    assert protocol.fingerprint(protocol.FINGERPRINT_TEXT.encode()) == "fd04911cfbd01415"


@fuzz
@given(st.sampled_from(READERS), st.data())
def test_a_mangled_frame_gives_a_sound_message_or_a_protocol_error(side, data):
    reader, messages = side
    message = data.draw(st.sampled_from(messages))
    message = message | {data.draw(st.sampled_from(sorted(message))): data.draw(values)}
    mangled = bytearray(packed(message))
    for at, byte in data.draw(st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=2)):
        mangled[at % len(mangled)] = byte
    with contextlib.suppress(ProtocolError):
        for read in reader().feed(mangled):
            assert list(reader().feed(frame(read))) == [read]


def test_deep_nesting_is_refused():
    body = b"\x82\xa4type\xa5draft\xa1x" + b"\x91" * 500_000 + b"\x00"
    with pytest.raises(ProtocolError, match="malformed"):
        list(protocol.gateway_frames().feed(len(body).to_bytes(4, "big") + body))
    with pytest.raises(Refused):
        one_shot.parse(b'{"x":' + b"[" * 500_000, 10)


@fuzz
@given(*[values | st.lists(st.integers(-1, 10), max_size=3)] * 2, st.binary(max_size=2))
def test_a_one_shot_body_gives_ids_in_range_or_a_400(context, draft, junk):
    body = msgspec.json.encode({"context_ids": context, "draft_ids": draft})
    for text in (body, body[:9] + junk + body[9:]):
        try:
            request = one_shot.parse(text, 10)
        except Refused as refusal:
            assert refusal.status == 400
        else:
            assert request.context_ids
            assert set(request.context_ids + request.draft_ids) <= set(range(10))


def test_unsupported_settings_are_named_by_their_flags():
    assert sglang_support.unsupported({"pp_size": 1, "disaggregation_mode": "null"}) == []
    llama = ["Llama4ForConditionalGeneration"]
    assert sglang_support.unsupported({"attention_backend": "triton"}, llama) == []
    assert sglang_support.unsupported({"attention_backend": "fa3"}, llama) == [
        "Llama 4 on FlashAttention"
    ]
    assert sglang_support.unsupported({"pp_size": 2, "enable_pdmux": True}) == [
        "--pp-size above 1",
        "--enable-pdmux",
    ]


@pytest.mark.parametrize("groups", [{"attn_dp_size": 2}, {"enable_dp_attention": True}])
def test_some_settings_are_unsupported_only_under_dp_attention(groups):
    assert sglang_support.unsupported(groups | {"moe_a2a_backend": "deepep"}) == []
    settings = {"moe_a2a_backend": "pplx", "enable_lora": True, "attention_backend": "aiter"}
    assert sglang_support.unsupported(settings) == []
    assert sglang_support.unsupported(groups | settings) == [
        "--moe-a2a-backend pplx under DP attention",
        "LoRA under DP attention",
        "--attention-backend aiter under DP attention",
    ]
    head = {"speculative_algorithm": "EAGLE", "elastic_ep_backend": "mooncake"}
    assert sglang_support.unsupported(groups | settings | head) == [
        "--elastic-ep-backend under DP attention"
    ]

"""What the proxy tells speculation about a request: its prediction, and its tenant."""

import pytest

from spectre.gateway.runtime.request_hints import Note


async def note_of(front, body, **headers):
    manager, notes = front.gateway.manager, [None]
    attach = type(manager).attach.__get__(manager)
    manager.attach = lambda *parts: notes.append(parts[-1]) or attach(*parts)
    assert (await front.ask(body=body, headers=headers)).status == 200
    await front.idle()
    assert not manager.notes
    return notes[-1]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("né 🙂", Note("né 🙂")),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], Note("ab")),
        (7, None),
        ("x" * (1 << 19), None),
    ],
    ids=["text", "parts", "malformed", "too long"],
)
async def test_a_prediction_is_noted_and_a_bad_one_passes(serve, pair, content, note):
    body = {"prediction": {"type": "content", "content": content}}
    assert await note_of(await serve(models=pair), body) == note


async def test_a_tenant_is_a_key_and_only_where_the_operator_asks(serve, pair):
    front = await serve(models=pair)
    assert await note_of(front, {}, Authorization="Bearer one") is None
    pair["big"]["lookup"] = "tenant"
    await front.reload(models=pair)
    keys = "Bearer one", "Bearer one", "Bearer two"
    one, again, two = [await note_of(front, {}, Authorization=key) for key in keys]
    assert one == again != two
    assert b"one" not in one.tenant

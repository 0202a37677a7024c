"""How every side reads SPECTRE_LINK_KEY."""

import pytest

from spectre.engine_patches.protocol import LINK_KEY_VARIABLE, link_key


@pytest.mark.parametrize(
    ("given", "key"),
    [
        ("secret", "secret"),
        ("secret\n", "secret"),
        (" secret\r\n", "secret"),
        ("two words", "two words"),
        ("clé", "clé"),
        ("", None),
    ],
)
def test_whitespace_around_the_key_is_dropped(monkeypatch, given, key):
    monkeypatch.setenv(LINK_KEY_VARIABLE, given)
    assert link_key() == key


def test_no_variable_is_no_key(monkeypatch):
    monkeypatch.delenv(LINK_KEY_VARIABLE, raising=False)
    assert link_key() is None


@pytest.mark.parametrize("inside", ["\n", "\r", "\x1b", "\x7f", "\udcff"])
def test_a_key_that_no_header_can_carry_is_refused_and_not_quoted(monkeypatch, inside):
    monkeypatch.setenv(LINK_KEY_VARIABLE, f"secret{inside}more")
    with pytest.raises(ValueError, match=r"SPECTRE_LINK_KEY .* character 7 ") as refusal:
        link_key()
    assert "secret" not in str(refusal.value)


def test_a_blank_key_does_not_open_the_route(monkeypatch):
    monkeypatch.setenv(LINK_KEY_VARIABLE, "\n")
    with pytest.raises(ValueError, match="only whitespace"):
        link_key()

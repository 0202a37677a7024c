"""The config as people write it, and as they get it wrong."""

# ruff: noqa: E501
import codecs
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre.gateway.config import loader
from spectre.gateway.config.schema import Address, Config, ConfigError, Limits, Model, Shutdown, Url

PLAIN = """\
listen: 127.0.0.1:8000
models:
  big:  # größer
    urls: [http://127.0.0.1:30000]
    drafters: [small]
  small:
    urls: [http://127.0.0.1:30001]
"""
EXPECTED = Config(
    {
        "big": Model((Url("http", Address("127.0.0.1", 30000)),), drafters=("small",)),
        "small": Model((Url("http", Address("127.0.0.1", 30001)),)),
    }
)
SAME = {
    "plain": PLAIN,
    "bom": codecs.BOM_UTF8 + PLAIN.encode(),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "utf-16 with bom": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": PLAIN.encode("utf-16-le"),
    "utf-16-be": PLAIN.encode("utf-16-be"),
    "utf-32": PLAIN.encode("utf-32"),
    "latin-1 in a comment": PLAIN.encode("latin-1"),
    "no-break spaces": PLAIN.replace(" ", "\u00a0"),
    "tabs after colons": PLAIN.replace(": ", ":\t"),
    "document markers": f"---\n{PLAIN}...\n---\n",
    "no lists": PLAIN.replace("[", "").replace("]", ""),
    "bare ports": PLAIN.replace("http://", "").replace("127.0.0.1:", ""),
    "json": json.dumps(yaml.safe_load(PLAIN)),
    "json with tabs": json.dumps(yaml.safe_load(PLAIN), indent="\t"),
}


def one(**fields):
    return "models:\n  m:\n" + "".join(f"    {k}: {v}\n" for k, v in ({"urls": 1} | fields).items())


@pytest.mark.parametrize("spelling", SAME)
def test_every_spelling_of_a_file_gives_the_same_config(load, spelling):
    config = load(SAME[spelling])
    assert config == EXPECTED
    assert list(config.models) == ["big", "small"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("http://host:30000/", "http://host:30000"),
        ("http://host:30000/v1", "http://host:30000"),
        ("http://host:30000/v1/", "http://host:30000"),
        ("http://host:30000/v1/chat/completions", "http://host:30000"),
        ("HTTP://Host:30000", "http://host:30000"),
        ("host:30000", "http://host:30000"),
        ("30000", "http://127.0.0.1:30000"),
        ("https://host/team/v1", "https://host:443/team"),
        ("http://host/v10", "http://host:80/v10"),
        ("'http://[::1]:30000'", "http://[::1]:30000"),
        ("http://my_engine:1", "http://my_engine:1"),
    ],
)
def test_urls(load, written, meant):
    assert [str(url) for url in load(one(urls=written)).models["m"].urls] == [meant]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("9", "127.0.0.1:9"),
        ("0.0.0.0:9", "0.0.0.0:9"),
        ("'[::]:9'", "[::]:9"),
        ("http://localhost:9/", "localhost:9"),
    ],
)
def test_listen(load, written, meant):
    assert str(load(f"listen: {written}\n{one()}").listen) == meant


def test_units(load):
    config = load(
        one(speculate="12.5 %", mode="Parallel")
        + "limits: {body: 1.5 MiB, headers: 16k, requests: 10_000, buffered: 1073741824}\n"
        + "shutdown: {delay: 250ms, drain: 2m}"
    )
    assert config.limits == Limits(3 << 19, 16 << 10, 10_000, 1 << 30)
    assert config.shutdown == Shutdown(0.25, 120)
    assert (config.models["m"].speculate, config.models["m"].mode) == (0.125, "parallel")


def test_names_stay_as_they_are_written(load):
    names = ["no", "1.10", "010", "org/model:8b", "模型"]
    config = load("models:\n" + "".join(f"  {name}: {{urls: 1}}\n" for name in names))
    assert list(config.models) == names


def test_anchors_and_merges(load):
    config = load("models:\n  a: &a {urls: 1, key: k}\n  b: {<<: *a, urls: 2}")
    assert config.models["b"] == Model((Url("http", Address("127.0.0.1", 2)),), key="k")


def test_variables_are_text_and_never_yaml(load, monkeypatch):
    monkeypatch.setenv("HOST", "engine")
    monkeypatch.setenv("KEY", "a:{b},#'${HOST}\n")
    monkeypatch.delenv("UNSET", raising=False)
    text = one(urls="[http://${HOST}:${UNSET:-7}]", key="${KEY}  # ${UNSET}", aliases="$${HOST}")
    model = load(text).models["m"]
    assert str(model.urls[0]) == "http://engine:7"
    assert (model.key, model.aliases) == ("a:{b},#'${HOST}", ("${HOST}",))


def test_keys_come_from_files_beside_the_config(load, file):
    file.with_name("engine").write_bytes("secret\r\n".encode("utf-16"))
    file.with_name("clients").write_text("# team a\nfirst\n\n  second  \n")
    config = load(one(key_file="engine") + "client_keys: zeroth\nclient_keys_file: clients")
    assert config.models["m"].key == "secret"
    assert config.client_keys == ("zeroth", "first", "second")
    assert "secret" not in repr(config) and "first" not in repr(config)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (PLAIN.replace("drafters", "drafter"), "5: models.big: unknown key 'drafter'; did you mean 'drafters'?"),
        (PLAIN.replace("listen", "Listen"), "1: unknown key 'Listen'; did you mean 'listen'?"),
        (PLAIN.replace("[small]", "[smal]"), "5: models.big.drafters: no model is called 'smal'; did you mean 'small'?"),
        (PLAIN + "default: bigg", "8: default: no model is called 'bigg'; did you mean 'big'?"),
        (PLAIN + "listen: 1", "8: 'listen' is already set on line 1"),
        (PLAIN + "  big: {urls: 1}", "8: models: 'big' is already set on line 3"),
        (PLAIN + "    urls: 1", "8: models.small: 'urls' is already set on line 7"),
        (PLAIN + "    aliases: big", "8: models.small.aliases: 'big' is already a model"),
        (PLAIN + "speculate: 0", "8: unknown key 'speculate'; it belongs under a model"),
        (PLAIN + "    listen: 1", "8: models.small: unknown key 'listen'; it belongs at the top"),
        (PLAIN + "---\nlisten: 1", "9: a second YAML document"),
        (PLAIN.replace("[small]", "[big]"), "5: models.big.drafters: a model cannot draft for"),
        (PLAIN.replace("    urls", "\turls"), "4: is indented with a tab"),
        (PLAIN.replace("[small]", "[small"), "6: not valid YAML"),
        (PLAIN.replace("[small]", "\u201csmall\u201d"), "5: models.big.drafters: has curly quotes"),
        (PLAIN.replace("small", "sm\xe4ll").encode("latin-1"), "6: models: is not valid UTF-8"),
        (PLAIN + "status_listen: 8000", "8: status_listen: is the same as `listen`"),
        (PLAIN + "client_keys: []", "8: client_keys: has no keys"),
        (PLAIN + "client_keys:", "8: client_keys: has no keys"),
        (PLAIN + "client_keys_file: absent", "8: client_keys_file: cannot read"),
        (PLAIN + "open_routes: /Verify_Tokens", "8: open_routes: /verify_tokens is never open"),
        (PLAIN + "limits: {body: 64}", "8: limits.body: '64' is not a size"),
        (PLAIN + "limits: {body: 1GB}", "8: limits: `body` (1073741824 bytes) is over `buffered`"),
        (PLAIN + "tls: {cert_file: a}", "8: tls: needs both"),
        (PLAIN + "tls: {cert_file: spectre.yaml, key_file: spectre.yaml}", "8: tls: not a PEM"),
        (one(ca_file="spectre.yaml"), "holds no PEM certificate"),
        (one(urls="[1, http://127.0.0.1:1/v1]"), "3: models.m.urls: item 2 repeats item 1"),
        (one(urls="http://a:1, http://b:1"), "3: models.m.urls: write each URL as its own"),
        (one(urls="http://a:70000"), "3: models.m.urls: '70000' is not a port"),
        (one(urls="grpc://a:1"), "3: models.m.urls: 'grpc://a:1' is not an http or https URL"),
        (one(urls="[]"), "2: models.m: needs `urls`"),
        (one(speculate=50), "4: models.m.speculate: '50' is not a share from 0 to 1"),
        (one(speculate="0,5"), "4: models.m.speculate: '0,5' is not a share"),
        (one(mode="off"), "4: models.m.mode: unknown mode 'off'; `speculate: 0` stops drafts"),
        (one(key="${UNSET}"), "4: models.m.key: the environment variable UNSET is empty or not"),
        (one(key="$UNSET"), "4: models.m.key: write ${NAME} for a variable"),
        (one(key="k", key_file="k"), "5: models.m.key_file: give `key` or `key_file`, not both"),
        ("models: &a {m: {<<: &b {<<: *b}}}", "1: models.m: `<<` merges a mapping into itself"),
        ("models:\n- big", "1: models: expected lines of `name: value`"),
        ("listen: 1", "1: needs `models`"),
        ("# nothing\n", " is empty"),
        ("[" * 5000, " nested too deeply"),
    ],
    ids=lambda value: str(value)[-40:],
)  # fmt: skip
def test_a_mistake_is_refused_with_its_line_and_fix(refusal, monkeypatch, text, expected):
    monkeypatch.delenv("UNSET", raising=False)
    assert expected in refusal(text)


@pytest.mark.parametrize(
    "text",
    [
        one(key="Bearer hunter2"),
        one(key="'hunter2"),
        one(key="hunter2: x: y"),
        one(key="*hunter2"),
        one(key="!hunter2!x y"),
        "models: {m: {urls: 1, key:hunter2}}",
        one(urls="http://me:hunter2@host"),
        one() + "    key:hunter2\n    mode: auto",
        one() + "client_keys: [hunter2, hunter2]",
    ],
)
def test_no_error_repeats_a_key(refusal, text):
    assert "hunter2" not in refusal(text)


def test_a_model_on_a_drafters_server_is_a_tail_too(load):
    assert load(PLAIN + "  twin: {urls: 30001}\n  other: {urls: 1}").tails == {"small", "twin"}


SCRAPS = [*":-[]{}#&*!|>'\"%@?,\n\t \0\ue000", "<<", "${", "\\U", "http://", ".", "é" * 70, "²"]


@settings(max_examples=500, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 9), st.sampled_from(SCRAPS))))
def test_a_damaged_file_loads_or_is_refused_but_never_crashes(tmp_path_factory, edits):
    text, path = PLAIN, tmp_path_factory.getbasetemp() / "damaged.yaml"
    for at, dropped, scrap in edits[:3]:
        text = text[:at] + scrap + text[at + dropped :]
    try:
        assert loader.load(path, lambda _: text.encode()).models
    except ConfigError as error:
        assert str(error).startswith(f"{path}:")


def test_a_tokenizer_is_a_path_beside_the_config_or_else_a_hub_name(load, tmp_path):
    def source(text):
        return load(f"models: {{m: {{urls: 1, tokenizer: {text}}}}}").models["m"].tokenizer

    (tmp_path / "org").mkdir()
    assert (source("org"), source("org/model")) == (str(tmp_path / "org"), "org/model")
    for missing in ("./model", "tokenizer.json"):
        with pytest.raises(ConfigError, match="does not exist"):
            source(missing)


@pytest.mark.parametrize(
    ("section", "cause"),
    [("{model: org/m}", "only `method: llmlingua`"), ("{method: none, keep: 10%}", "leave `keep`")],
)
def test_compression_settings_that_would_do_nothing_are_refused(load, section, cause):
    with pytest.raises(ConfigError, match=cause):
        load(f"models: {{m: {{urls: 1, compression: {section}}}}}")

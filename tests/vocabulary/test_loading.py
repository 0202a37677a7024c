import asyncio
import hashlib
import random
import shutil
from dataclasses import replace

import pytest

from spectre.gateway.engines.base import DrafterError
from spectre.gateway.vocabulary.base import VocabularyError
from spectre.gateway.vocabulary.load import load_vocabulary
from tests.vocabulary.conftest import HUB
from tests.vocabulary.doubles import Routes, encode, text

KINDS = ("smol", "gpt2", "spm")
ALL = (*KINDS, "tiktoken", *(f"{kind}/{way}" for kind in KINDS for way in ("routes", "lazy")))


@pytest.mark.parametrize("name", ALL)
async def test_the_pieces_of_a_text_spell_it_with_no_space_added(name, vocabularies):
    vocabulary, rng = vocabularies[name], random.Random(1)
    for _ in range(30):
        sample = text(rng)[rng.randrange(20) :]
        pieces = await vocabulary.look_up(await vocabulary.encode(sample))
        assert b"".join(pieces) == sample.encode()


@pytest.mark.parametrize("name", KINDS)
def test_the_routes_give_every_piece_that_the_file_has(name, vocabularies):
    local, routed = vocabularies[name], vocabularies[f"{name}/routes"]
    differing = {a for a, b in zip(local.pieces, routed.pieces, strict=True) if a != b}
    assert differing <= {bytes([byte]) for byte in (0xC0, 0xC1, *range(0xF5, 0x100))}  # not UTF-8
    assert routed.special == local.special != frozenset()


async def test_a_rank_file_gets_the_engines_way_of_splitting_words(vocabularies, tokenizers):
    sample = text(random.Random(2), 500)
    assert await vocabularies["tiktoken"].encode(sample) == encode(tokenizers["gpt2"], sample)


async def test_an_encoding_is_taken_by_name(sources, tokenizers, tmp_path, monkeypatch):
    """GPT-2's ranks are r50k_base to the byte, so tiktoken finds them in its cache."""
    digest = hashlib.sha256(sources["tiktoken"].read_bytes()).hexdigest()
    assert digest == "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930"
    url = b"https://openaipublic.blob.core.windows.net/encodings/r50k_base.tiktoken"
    shutil.copy(sources["tiktoken"], tmp_path / hashlib.sha1(url).hexdigest())
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    vocabulary = await load_vocabulary("tiktoken:r50k_base", Routes(tokenizers["gpt2"]))
    assert vocabulary.spell(vocabulary.special) == [b"<|endoftext|>"]


async def test_the_engines_own_model_is_read_from_the_cache_once(tokenizers, sources):
    engines = [Routes(tokenizers["gpt2"], model=HUB["gpt2"]) for _ in range(2)]
    one, other = await asyncio.gather(*(load_vocabulary(None, engine) for engine in engines))
    assert one.pieces is other.pieces and len(one.pieces) == 50257
    assert [engine.decoded for engine in engines] == [0, 0]


async def test_a_folder_with_another_tokenizer_is_passed_over_or_refused(tokenizers, sources):
    engine = Routes(tokenizers["gpt2"], model=str(sources["spm"]), kind="vllm")
    assert await (await load_vocabulary(None, engine)).look_up([262]) == [b" the"]
    assert 0 < engine.decoded < 100
    with pytest.raises(VocabularyError, match="other token ids than the engine"):
        await load_vocabulary(str(sources["spm"]), engine)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "no such file"),
        ("tokenizer.json", "{}", "cannot be read"),
        ("short.tiktoken", "YQ== 0\n", "each of the 256 bytes"),
    ],
)
async def test_a_bad_file_is_named_with_its_fault(name, content, cause, tokenizers, tmp_path):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(VocabularyError, match=f"{name}: .*{cause}"):
        await load_vocabulary(str(tmp_path / name), Routes(tokenizers["spm"]))


async def test_an_engine_that_cannot_tokenize_is_one_kind_of_error(tokenizers):
    async def fail(runs):
        raise DrafterError("/detokenize answered 500")

    engine = Routes(tokenizers["spm"], kind="llama.cpp")
    engine.detokenize = fail
    with pytest.raises(VocabularyError, match="answered 500"):
        await load_vocabulary(None, engine)
    engine.facts = replace(engine.facts, fingerprint=None)
    with pytest.raises(VocabularyError, match="set this model's tokenizer"):
        await load_vocabulary(None, engine)

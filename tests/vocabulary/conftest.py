"""Real tokenizers of each kind, from files and through an engine's routes."""

import asyncio
import base64
import json
import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, trainers

from spectre.gateway.vocabulary.encoders import Tokenizers
from spectre.gateway.vocabulary.load import load_vocabulary
from tests.vocabulary.doubles import Routes, text
from tests.vocabulary.families import FAMILIES, write_family

HUB = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "distilbert/distilgpt2"}
# In the manner of Mistral's: no system role, and the turns must alternate.
INST = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('turns') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def write_sentencepiece(folder):
    """Laid out as Llama 2's is: a leading space, metaspace, and bytes for what it lacks."""
    rng = random.Random(0)
    learner = Tokenizer(models.BPE())
    words = [w for _ in range(200) for w in text(rng).replace(" ", " ▁").split()]
    trainer = trainers.BpeTrainer(vocab_size=400, limit_alphabet=70, show_progress=False)
    learner.train_from_iterator([*words, "▁▁▁▁"] + ["▁▁▁▁", "▁a"] * 500, trainer)
    learnt = json.loads(learner.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *learnt["vocab"]]
    vocab, merges = {n: i for i, n in enumerate(names)}, [tuple(m) for m in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens([AddedToken(n, normalized=False) for n in names[:3]])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": INST}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_ranks(gpt2, folder):
    pieces = Tokenizers(str(gpt2 / "tokenizer.json")).pieces()
    lines = (b"%s %d\n" % (base64.b64encode(pieces[i]), i) for i in range(len(pieces) - 1))
    (folder / "gpt2.tiktoken").write_bytes(b"".join(lines))
    return folder / "gpt2.tiktoken"


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    found = {
        k: Path(snapshot_download(v, allow_patterns="tokenizer*.json")) for k, v in HUB.items()
    }
    found["spm"] = write_sentencepiece(tmp_path_factory.mktemp("spm"))
    found["tiktoken"] = write_ranks(found["gpt2"], tmp_path_factory.mktemp("ranks"))
    return found


@pytest.fixture(scope="session")
def tokenizers(sources):
    """The reference for each."""
    found = {k: Tokenizer.from_file(str(sources[k] / "tokenizer.json")) for k in (*HUB, "spm")}
    return found | {"tiktoken": found["gpt2"]}


@pytest.fixture(scope="session")
def vocabularies(sources, tokenizers):
    """By kind. "/routes" has all pieces from an engine, and "/lazy" gets them as they come up."""

    async def load():
        found = {}
        for name, source in sources.items():
            found[name] = local = await load_vocabulary(str(source), Routes(tokenizers[name]))
            for way, kind in {"routes": "sglang", "lazy": "vllm"}.items():
                if name != "tiktoken":
                    engine = Routes(tokenizers[name], kind=kind, render=local.render)
                    found[f"{name}/{way}"] = await load_vocabulary(None, engine)
        return found

    return asyncio.run(load())


@pytest.fixture(scope="session")
def family_files(tmp_path_factory):
    """The folder and the tokenizer of each."""
    folders = {name: tmp_path_factory.mktemp("family") for name in FAMILIES}
    return {name: (at, write_family(FAMILIES[name], at)) for name, at in folders.items()}


@pytest.fixture(scope="session")
def families(family_files):
    """As `vocabularies`. Every engine says that it serves the same path."""

    async def load():
        found = {}
        for name, (folder, tokenizer) in family_files.items():
            found[name] = local = await load_vocabulary(str(folder), Routes(tokenizer))
            for way, kind in {"routes": "sglang", "lazy": "vllm"}.items():
                engine = Routes(tokenizer, kind=kind, render=local.render, model="s3://model")
                found[f"{name}/{way}"] = await load_vocabulary(None, engine)
        return found

    return asyncio.run(load())

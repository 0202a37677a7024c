import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from benchmarks.harness.servers import until
from spectre.compression import lingua
from spectre.compression.lingua import Lingua, LinguaError
from spectre.compression.shorten import shorten, shorten_text
from tests.compression.prompts import (
    LEXICON,
    QUESTION,
    chat,
    decode,
    haystack,
    is_subsequence,
    prose,
)


def cued(cue):
    return chat(prose(2), prose(30) + f" Find {cue}." + prose(30) + QUESTION)


def test_the_real_package_drops_what_a_causal_model_predicts(monkeypatch):
    # At its lowest priority the worker would take minutes to import torch on a busy machine.
    code = "import os, runpy; os.nice = int; runpy.run_module(%r, run_name='__main__')"
    monkeypatch.setattr(lingua, "WORKER", (sys.executable, "-P", "-c", code % lingua.WORKER[-1]))
    names = ["walrus", "piano", "cactus", "volcano", "tractor", "sonnet", "pretzel", "glacier"] * 5
    facts = "".join(f" On the other hand, there is also a {name}." for name in names)
    text = f"<|im_start|>user\nRead this.{facts} Which?<|im_end|>\n<|im_start|>assistant\n"
    with closing(Lingua()) as method:
        short = shorten_text(text, 200, method)
    assert short.startswith("<|im_start|>user\nRead this.") and short.endswith(text[-45:])
    assert is_subsequence(short, text) and len(text) // 5 < len(short) < len(text) // 2 + 50
    assert all(name in short for name in names)


def test_the_real_package_labels_words_with_a_classifier(tmp_path, monkeypatch):
    """A tiny BERT, wired by hand to prefer one word, stands in for LLMLingua-2's weights."""
    import torch
    from transformers import BertConfig, BertForTokenClassification, BertTokenizer

    from spectre.compression.lingua_model import load

    monkeypatch.setenv("PYTHONHASHSEED", "0")  # the package sets it
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "old", "fox", "##es", "."]
    vocab = {word: token for token, word in enumerate(words)}
    BertTokenizer(vocab=vocab, do_lower_case=False).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = BertForTokenClassification(BertConfig(vocab_size=10, intermediate_size=8, **sizes))
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight[:, 0] = torch.tensor([-1] * 7 + [1, 1, -1])
        model.classifier.weight[1, 0] = 1
    model.save_pretrained(tmp_path)
    text = "the old foxes \N{SNOWMAN} the old. " * 120  # over two of its chunks
    kept = [text[start:end] for start, end in load(str(tmp_path))(text, 0.25)]
    assert set(kept) == {"foxes"} and len(kept) > 90


def test_frames_and_the_question_are_kept_within_the_budget(calls):
    prompt = chat(prose(3), prose(40, 1), prose(40, 2), prose(40, 3) + QUESTION)
    with closing(Lingua(str(calls))) as method:
        short = shorten(prompt, 300, LEXICON, method)
        worker = psutil.Process(int(calls.read_text()))
        assert worker.nice() == 19 and worker.environ()["OMP_NUM_THREADS"] == "1"
    assert len(short) == 300 and is_subsequence(short, prompt)
    assert decode(short).count("<|im_end|>\n<|im_start|>") == 4 and QUESTION in decode(short)
    assert not worker.is_running()


def test_a_very_long_prompt_is_first_cut_by_query(calls, monkeypatch):
    monkeypatch.setattr(lingua, "MOST_READ", 600)
    prompt = haystack(3000)  # more than the scripted worker takes
    with closing(Lingua(str(calls))) as method:
        short = shorten(prompt, 300, LEXICON, method)
    assert len(short) > 250 and is_subsequence(short, shorten(prompt, 600, LEXICON, "query"))


@pytest.mark.parametrize(
    ("cue", "cause", "workers"),
    [(7, "ended with 3", 2), (4, "took over 1 s", 2), (2, "raised ValueError$", 1)],
)
def test_a_failure_names_its_cause_and_the_next_call_works(calls, monkeypatch, cue, cause, workers):
    with closing(Lingua(str(calls))) as method:
        method.start()
        first = method._process.pid
        with monkeypatch.context() as patch, pytest.raises(LinguaError, match=cause):
            if cue == 4:  # only the call that hangs may run out of time
                patch.setattr(method, "_timeout", 1)
            shorten(cued(cue), 300, LEXICON, method)
        assert len(shorten(cued("it"), 300, LEXICON, method)) > 250
    assert len({first, *map(int, calls.read_text().split())}) == workers


def test_a_model_that_does_not_load_is_not_tried_for_every_prompt(calls, monkeypatch):
    method = Lingua("missing")
    for _ in range(2):
        with pytest.raises(LinguaError, match="could not load missing: no such model"):
            method.start()
        monkeypatch.setattr(lingua, "WORKER", (sys.executable, "-c", ""))


def test_a_busy_worker_dies_with_its_parent(calls):
    code = f"""
from spectre.compression import lingua, shorten
lingua.WORKER = {lingua.WORKER!r}
shorten.shorten_text("Find 4. " * 200, 100, lingua.Lingua({str(calls)!r}))
"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        try:
            until(lambda: calls.read_text().endswith("\n"))
            worker = psutil.Process(int(calls.read_text()))
        finally:
            parent.kill()

    def dead():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(dead)
    assert dead()

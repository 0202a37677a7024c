"""Everything that touches the llmlingua package. Only the worker process imports this."""

import math
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from llmlingua import PromptCompressor
from transformers import AutoConfig, DynamicCache

from .lingua_worker import Thin

CHUNK = 800  # tokens that a causal model reads at a time: attention and logits grow with it
SEGMENT = 200  # tokens between two thresholds, as in the paper
NEAR = 200  # characters within which LLMLingua-2's next word is looked for
# The package tells how a classifier's words are spelt from its name, which a folder may not have.
FAMILIES = {"bert": "bert-base-multilingual-cased", "xlm-roberta": "xlm-roberta-large"}


def load(name: str) -> Thin:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    classifier = any("ForTokenClassification" in kind for kind in config.architectures or ())
    if classifier and config.model_type not in FAMILIES:
        raise ValueError(f"a classifier must be of the type {' or '.join(FAMILIES)}")
    # The package would download an OpenAI vocabulary, only to count tokens.
    with mock.patch("tiktoken.encoding_for_model"):
        package = PromptCompressor(
            name,
            device_map="cpu",
            model_config={"trust_remote_code": False},
            use_llmlingua2=classifier,
            llmlingua2_config={"max_batch_size": 4},
        )
    package.oai_tokenizer = SimpleNamespace(encode=package.tokenizer.tokenize)
    if classifier:
        package.model_name = FAMILIES[config.model_type]
        return partial(_by_class, package)
    package.model = partial(_with_pairs, package.model)
    return partial(_by_perplexity, package)


def _with_pairs(model: Any, ids: Any, past_key_values: Any, **arguments: Any) -> Any:
    """The package cuts the KV cache as a list of pairs, which transformers 5 no longer takes."""
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(past_key_values or ()):
        cache.update(keys, values, layer)
    logits = model(ids, past_key_values=cache, **arguments).logits
    pairs = [(layer.keys, layer.values) for layer in cache.layers]
    return SimpleNamespace(logits=logits, past_key_values=pairs)


def _by_perplexity(package: Any, text: str, rate: float) -> Iterator[tuple[int, int]]:
    encode = partial(package.tokenizer, add_special_tokens=False, return_offsets_mapping=True)
    offsets = encode(text).offset_mapping
    longest = min(CHUNK, package.max_position_embeddings - 16)  # a chunk is tokenized afresh
    size = _even_share(len(offsets), longest)
    cuts = [0, *(start for start, _ in offsets[size::size])]
    for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True):
        chunk = encode(text[start:end])
        length = len(chunk.input_ids)
        if length < 4:
            continue
        kept, _ = package.iterative_compress_prompt(
            [text[start:end]],
            target_token=rate * length,
            iterative_size=length // math.ceil(length / SEGMENT),  # it leaves a remainder whole
            dynamic_ratio=[0.0],
        )
        remaining = iter(zip(chunk.input_ids, chunk.offset_mapping, strict=True))
        for token in kept[0].tolist():
            low, high = next(span for candidate, span in remaining if candidate == token)
            yield start + low, start + high


def _even_share(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most)) if total else 1


def _by_class(package: Any, text: str, rate: float) -> Iterator[tuple[int, int]]:
    if not package.tokenizer.tokenize(text):
        return
    result = package.compress_prompt_llmlingua2(
        [text], rate=rate, return_word_label=True, word_sep="\n", label_sep=" "
    )
    position = 0
    for line in result["fn_labeled_original_prompt"].split("\n"):
        word, _, label = line.rpartition(" ")
        start = text.find(word, position, position + NEAR + len(word))
        if start >= 0:  # else the tokenizer has changed its spelling
            position = start + len(word)
            if label == "1":
                yield start, position

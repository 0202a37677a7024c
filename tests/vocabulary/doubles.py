"""Engines with a real tokenizer and no model, and text that is hard to tokenize."""

from spectre.engine_patches.protocol import FINGERPRINT_TEXT, fingerprint
from spectre.gateway.engines.base import Completion, DraftRejected, EngineFacts
from spectre.gateway.speculation.drafts import DraftResult, Usage

PARTS = (
    *(" the", " harbour", " photosynthesis", " isn't", " Größere", " привет", ",", ".", " (see"),
    *(
        " 7",
        " 1999",
        " 3.14159",
        "42",
        "🙂",
        " 🚀",
        "👩‍👩‍👧",
        "🇯🇵",
        "你好世界。",
        "こんにちは、",
        "鬱齉",
    ),
    *("\n", "\n\n", "\n    return x[i] ** 2", "\n\tif a:", "\n        pass", "():", " == ", '"""'),
    *("  ", "   ", " " * 9, "\r\n"),
)


def text(rng, parts=40):
    return "So" + "".join(rng.choices(PARTS, k=parts)) + " end"


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


class Routes:
    def __init__(self, tokenizer, render=None, window=4096, **facts):
        self.tokenizer, self._render, self.decoded = tokenizer, render, 0
        mark = fingerprint(encode(tokenizer, FINGERPRINT_TEXT))
        self.facts = EngineFacts(mark, tokenizer.get_vocab_size(), window, {}, **facts)

    async def tokenize(self, text):
        return encode(self.tokenizer, text)

    async def detokenize(self, runs):
        self.decoded += len(runs)
        return self.tokenizer.decode_batch(runs, skip_special_tokens=False)

    async def render(self, messages, thinking=None):
        return await self._render(messages, thinking) if self._render else None


class Recorder:
    """A drafter that keeps what it is shown, and answers with `reply(ids, count)`."""

    def __init__(self, reply=lambda ids, count: DraftResult(())):
        self.reply, self.prompts, self.shown, self.requests = reply, {}, [], []

    def open(self, stream, prompt, cache_salt):
        self.prompts[stream] = list(prompt)

    def close(self, stream):
        self.prompts.pop(stream, None)

    async def draft(self, requests):
        contexts = [[*self.prompts[r.sequence], *r.continuation] for r in requests]
        self.shown += contexts
        self.requests += requests
        return [self.reply(ids, r.count) for ids, r in zip(contexts, requests, strict=True)]


class Script:
    """A tail that knows one text by heart, but only in its tokenizer's own tokens."""

    def __init__(self, ids):
        self.ids = ids

    def __call__(self, ids, count):
        known = ids == self.ids[: len(ids)]
        tokens = tuple(self.ids[len(ids) : len(ids) + count] if known else ())
        return DraftResult(tokens, (0.5,) * len(tokens))


class Completions(Routes):
    """A server that takes only text, and refuses more than `limit` tokens. It adds BOS."""

    def __init__(self, tokenizer, reply=lambda ids, count: DraftResult(()), limit=None, **facts):
        super().__init__(tokenizer, **facts)
        self.reply, self.limit, self.shown = reply, limit or self.facts.window, []

    async def complete(self, text, count, cache_salt):
        ids = self.tokenizer.encode(text).ids
        if len(ids) + count > self.limit:
            raise DraftRejected("too long")
        self.shown.append(text)
        tokens = self.reply(ids, count).tokens
        pieces = tuple((self.tokenizer.decode([token]), 0.5) for token in tokens)
        return Completion(self.tokenizer.decode(tokens), pieces, Usage(len(ids), 0, len(tokens)))

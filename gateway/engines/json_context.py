"""A sequence's context as JSON, for an engine that is sent all of it with every call.

Only what is new is encoded. For a hundred long contexts, all of them would take a GPU's whole step.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from msgspec.json import encode

from spectre.gateway.engines.common import drop_out_of_vocab, intern_prompt, salt
from spectre.gateway.speculation.drafts import DraftRequest


@dataclass
class _Prompt:
    ids: "array[int]"  # kept alive, since its identity is the key
    json: bytes  # without the closing bracket


_prompts: WeakValueDictionary[int, _Prompt] = WeakValueDictionary()


def _encode_once(ids: "array[int]") -> _Prompt:
    """The samples of one request share the result."""
    if (prompt := _prompts.get(id(ids))) is None:
        prompt = _prompts[id(ids)] = _Prompt(ids, encode(ids.tolist())[:-1])
    return prompt


class JsonContext:
    __slots__ = ("_answer", "_settled", "_vocab_size", "prompt", "salt")

    def __init__(self, prompt: Sequence[int], cache_salt: str | None, vocab_size: int) -> None:
        self.salt = salt(cache_salt)
        self._vocab_size = vocab_size
        self.prompt = _encode_once(intern_prompt(prompt, vocab_size))
        self._answer, self._settled = b"", 0  # its first tokens, each after a comma

    def pieces(self, request: DraftRequest) -> tuple[bytes, ...]:
        """Returns the context as one JSON list, in pieces."""
        tokens, settled = request.answer, request.settled
        if settled < self._settled:
            self._answer, self._settled = b"", 0
        if settled > self._settled:
            self._answer += self._after_commas(tokens[self._settled : settled])
            self._settled = settled
        loose = self._after_commas(request.draft) if request.draft else b""
        if not self.prompt.ids:  # an engine refuses an empty context
            return b"[", (self._answer + loose)[1:] or b"0", b"]"
        return self.prompt.json, self._answer, loose, b"]"

    def _after_commas(self, tokens: Sequence[int]) -> bytes:
        found = drop_out_of_vocab(tokens, self._vocab_size)
        return b"," + encode(found)[1:-1] if found else b""

"""What every rank knows of one request."""

from array import array
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from .tagging import take_note

ATTRIBUTE = "spectre_sequence"  # on SGLang's request, so that the two end together


@dataclass(slots=True, eq=False)
class Sequence:
    tag: str
    seed: int
    # Our own copy: under the overlap scheduler the request's `output_ids` is a step behind.
    output: "array[int]"


def sequence_of(req: Any) -> Sequence:
    sequence: Sequence = getattr(req, ATTRIBUTE)
    return sequence


def begin(req: Any, entropy: object) -> Sequence:
    """At each prefill: a new request's, a further chunk's, or the one after a retraction.

    `entropy` seeds a request that has no seed. It has to be the same on all ranks.
    """
    if not hasattr(req, ATTRIBUTE):
        note = take_note(req.sampling_params)
        seed = req.sampling_params.sampling_seed
        key = (entropy, req.rid) if seed is None else (seed, note.sample)
        digest = blake2b(repr(key).encode(), digest_size=8).digest()
        setattr(req, ATTRIBUTE, Sequence(note.tag, int.from_bytes(digest, signed=True), array("q")))
    sequence = sequence_of(req)
    sequence.output = array("q", req.output_ids)
    return sequence


def temperature_of(params: Any) -> float:
    """0 for a greedy request, which SGLang stores as temperature 1 with top-k 1."""
    temperature: float = params.temperature if params.top_k > 1 else 0.0
    return temperature


def stop_tokens(req: Any) -> set[int]:
    tokenizer = req.tokenizer
    sets = req.sampling_params.stop_token_ids, req.eos_token_ids
    tokens = {tokenizer.eos_token_id}.union(*filter(None, sets))
    return tokens.union(tokenizer.additional_stop_token_ids or ()) - {None}

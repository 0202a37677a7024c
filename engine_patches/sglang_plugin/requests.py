"""What the plugin reads from SGLang's requests."""

from hashlib import blake2b
from typing import Any, NamedTuple

from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.sampling_params import TOP_K_ALL

from ..protocol import Sampling
from ..target.draft_table import TrackedRequest, salt_for
from ..verify.noise import MAX_TEMPERATURE
from ..verify.settings import Settings
from .sessions import keeps_recurrent_state
from .tagging import take_note

ATTRIBUTE = "spectre_constants"  # on SGLang's request, so that it outlasts a retraction


class Constants(NamedTuple):
    """Worked out at a request's first prefill."""

    tag: str
    seed: int  # of the noise: a hash, since tails are told it
    stop_tokens: set[int]


def set_constants(req: Any, entropy: object) -> None:
    """`entropy` seeds a request that has no seed. It has to be the same on all ranks."""
    if not hasattr(req, ATTRIBUTE):
        note = take_note(req.sampling_params)
        seed = req.sampling_params.sampling_seed
        key = (entropy, req.rid) if seed is None else (seed, note.sample)
        digest = blake2b(repr(key).encode(), digest_size=8).digest()
        seed = int.from_bytes(digest, signed=True)
        setattr(req, ATTRIBUTE, Constants(note.tag, seed, _stop_tokens(req)))


def constants_of(req: Any) -> Constants:
    constants: Constants = getattr(req, ATTRIBUTE)
    return constants


def settings_of(req: Any) -> Settings:
    params = req.sampling_params
    return Settings(
        seed=constants_of(req).seed,
        temperature=_temperature(params),
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        penalties=(params.frequency_penalty, params.presence_penalty, params.repetition_penalty),
        min_tokens=params.min_new_tokens,
        stop_tokens=constants_of(req).stop_tokens,
        logit_bias={int(token): bias for token, bias in (params.logit_bias or {}).items()},
    )


def takes_drafts(req: Any) -> bool:
    outlines = req.grammar is not None and get_exec().kernel.grammar_backend == "outlines"
    return not (
        req.custom_logit_processor  # it may read the answer so far, which a draft is not in
        or outlines  # it cannot roll back
        or keeps_recurrent_state(req)
    )


def tracked(req: Any) -> TrackedRequest | None:
    """None for a request that takes no drafts from a gateway."""
    tag = constants_of(req).tag
    if not (tag and takes_drafts(req)):
        return None
    return TrackedRequest(
        tag=tag,
        prompt=req.origin_input_ids_unpadded,
        output=list(req.output_ids),
        sampling=_sampling(req),
        cache_salt=salt_for(req.cache_salt, req.extra_key),
    )


def departed(reqs: dict[int, Any]) -> list[int]:
    """The slots whose requests have finished or were retracted."""
    return [
        slot
        for slot, req in reqs.items()
        if req.finished_reason is not None or req.is_retracted or req.kv.req_pool_idx != slot
    ]


def _sampling(req: Any) -> Sampling:
    """SGLang's `SamplingParams` checks no types, and a float for a count would end the link."""
    params, constrained = req.sampling_params, req.grammar is not None
    max_tokens = None if params.max_new_tokens is None else int(params.max_new_tokens)
    if not (temperature := _temperature(params)):
        return Sampling(0.0, max_tokens, constrained)
    return Sampling(
        temperature=float(min(temperature, MAX_TEMPERATURE)),
        max_tokens=max_tokens,
        constrained=constrained,
        noise_key=constants_of(req).seed,
        top_k=int(params.top_k) if params.top_k < TOP_K_ALL else 0,
        top_p=float(params.top_p),
        min_p=float(params.min_p),
    )


def _temperature(params: Any) -> float:
    """0 for a greedy request, which SGLang stores as temperature 1 with top-k 1."""
    temperature: float = params.temperature if params.top_k > 1 else 0.0
    return temperature


def _stop_tokens(req: Any) -> set[int]:
    sets = [req.sampling_params.stop_token_ids, req.eos_token_ids]
    if (tokenizer := req.tokenizer) is not None:
        sets += [[tokenizer.eos_token_id], tokenizer.additional_stop_token_ids]
    return {token for tokens in sets for token in tokens or () if token is not None}

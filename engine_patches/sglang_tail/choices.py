"""A draft token from a row's likeliest tokens: the first, or the draw under the target's noise.

The target takes the highest of logit + temperature * noise. With the same noise, two models make
the same draw far more often than one draws the other's likeliest token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import Sampling
from ..verify import host_noise, noise
from . import vllm_noise

# A sampled row's likeliest tokens that get noise. Two models seldom draw the same one beyond them.
CANDIDATES = 32
IMPOSSIBLE = -1e30  # as a logprob; -inf would give NaN in a softmax


class Choice(NamedTuple):
    """The two likeliest next tokens."""

    token: int
    probability: float
    runner_up: int
    its_probability: float


class Draw(NamedTuple):
    """How the target draws one token."""

    key: tuple[int, int]  # of our noise for this position, or vLLM's seed and position
    settings: tuple[float, float, float, float]  # temperature, top-k, top-p and min-p
    vllm: bool = False

    @classmethod
    def of(cls, sampling: Sampling, position: int) -> "Draw":
        top_k = sampling.top_k or CANDIDATES
        settings = sampling.temperature, top_k, sampling.top_p, sampling.min_p
        if sampling.vllm_noise:
            seed, first = sampling.vllm_noise
            return cls((seed, first + position), settings, vllm=True)
        assert sampling.noise_key is not None
        return cls(host_noise.row_key(sampling.noise_key, position), settings)


_GREEDY = Draw((0, 0), (0.0, CANDIDATES, 1.0, 0.0))


def candidate_count(draws: Sequence[Draw | None]) -> int:
    return CANDIDATES if any(draws) else 2


def choose(tokens: Tensor, logprobs: Tensor, draws: Sequence[Draw | None]) -> list[Choice]:
    """From [rows, candidates] on the host, the likeliest first.

    A sampled row's probabilities are those of its scores, so they say how clearly the draw won.
    """
    scores = logprobs = logprobs.float().nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE)
    if any(draws):
        scores = _scores(tokens, logprobs, [draw or _GREEDY for draw in draws])
    others = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=0).log()
    best, places = scores.topk(2)
    chances = (best - torch.cat([scores, others], 1).logsumexp(1, keepdim=True)).exp()
    rows = zip(tokens.gather(1, places).tolist(), chances.tolist(), strict=True)
    return [Choice(token, p, other, its_p) for (token, other), (p, its_p) in rows]


def _scores(tokens: Tensor, logprobs: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Top-p takes the candidates for the whole vocabulary, so it may cut a little early."""
    settings = torch.tensor([draw.settings for draw in draws]).split_with_sizes([1] * 4, 1)
    temperatures, top_ks, top_ps, min_ps = noise.scale(settings[0]), *settings[1:]
    probs = ((logprobs - logprobs[:, :1]) / temperatures).softmax(1)  # NaN, if greedy: none is cut
    cut = torch.arange(tokens.shape[1]) >= top_ks
    cut |= (probs.cumsum(1) - probs > top_ps) | (probs < probs[:, :1] * min_ps)
    cut[:, 0] = False
    scores = logprobs + temperatures * _noise(tokens, draws)
    return scores.masked_fill_(cut, -torch.inf)


def _noise(tokens: Tensor, draws: Sequence[Draw]) -> Tensor:
    """One pass may draft for targets of both engines."""
    left, right = torch.tensor([draw.key for draw in draws]).split_with_sizes([1, 1], 1)
    ours = noise.of_tokens((left, right), tokens)
    if not any(vllm := [draw.vllm for draw in draws]):
        return ours
    theirs = torch.from_numpy(vllm_noise.of_tokens(left.numpy(), right.numpy(), tokens.numpy()))
    return torch.where(torch.tensor(vllm)[:, None], theirs.float(), ours)

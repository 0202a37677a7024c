"""Tokens a step that each way of drafting gives, by replaying a target's greedy answers.

    python -m benchmarks.vocabularies --target URL --tail URL [WAY ...]

Nothing is timed, so the machine need not be quiet. docs/benchmarks.md has the results.
"""

import argparse
import asyncio
from collections import Counter

import aiohttp

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.drafters.by_text import ByText
from spectre.gateway.drafters.translated import Translated
from spectre.gateway.drafters.windowed import Windowed
from spectre.gateway.engines import openai
from spectre.gateway.engines.http import Api
from spectre.gateway.engines.probe import probe
from spectre.gateway.speculation.drafts import DraftRequest
from spectre.gateway.speculation.lookup import common_length
from spectre.gateway.tools.bench.prompts import load as load_prompts
from spectre.gateway.vocabulary.load import load_vocabulary

WAYS = {
    "ids": "the target's own ids, for a tail with its vocabulary",
    "translated": "the tail's ids, with tokenizers from files",
    "text": "the tail's OpenAI completions route",
}


async def record(session, url, target, prompts, tokens):
    """Each prompt's ids, and those of its answer."""
    texts = [await target.render([{"role": "user", "content": prompt}]) for prompt in prompts]
    ids = [await target.tokenize(text) for text in texts]
    body = {"input_ids": ids, "sampling_params": {"temperature": 0, "max_new_tokens": tokens}}
    async with session.post(f"{url}/generate", json=body, raise_for_status=True) as response:
        return list(zip(ids, [reply["output_ids"] for reply in await response.json()], strict=True))


async def build(way, session, target, tail, url):
    if way == "text":
        generic = await openai.probe(Api(session, Endpoint(url)), "")
        return ByText(generic, await load_vocabulary(None, target))
    drafter = Windowed(tail.drafter(), tail.facts.window)
    if way == "ids":
        return drafter
    return Translated(drafter, *[await load_vocabulary(None, e) for e in (target, tail)])


async def replay(drafter, answers, length):
    """As in ordinary mode. An answer's first token comes from the prefill, not from a step."""
    totals, places = Counter(), dict.fromkeys(range(len(answers)), 1)
    for stream, (prompt, _) in enumerate(answers):
        drafter.open(stream, prompt, None)
    while places := {s: at for s, at in places.items() if at < len(answers[s][1])}:
        requests = [DraftRequest.of(s, answers[s][1][:at], length) for s, at in places.items()]
        for request, guess in zip(requests, await drafter.draft(requests), strict=True):
            rest = answers[request.sequence][1][request.length : -1]
            right = common_length(guess.tokens, rest)
            places[request.sequence] += right + 1
            totals.update(steps=1, accepted=right, empty=not guess.tokens)
            totals.update(read=guess.usage.prompt, cached=guess.usage.cached)
    return totals


async def run(args):
    async with aiohttp.ClientSession() as session:
        target, tail = [await probe(session, Endpoint(url)) for url in (args.target, args.tail)]
        prompts = [each.messages[0]["content"] for each in load_prompts(None)]
        answers = await record(session, args.target, target, prompts, args.tokens)
        same = target.facts.fingerprint == tail.facts.fingerprint
        for way in args.ways or [way for way in WAYS if same or way != "ids"]:
            drafter = await build(way, session, target, tail, args.tail)
            totals = await replay(drafter, answers, args.length)
            steps = totals["steps"]
            print(
                f"{way:<11}{1 + totals['accepted'] / steps:.3f} tokens a step over {steps} steps,"
                f" {totals['empty'] / steps:.1%} with no draft,"
                f" {totals['cached'] / max(1, totals['read']):.0%} of the context said to be cached"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ways", nargs="*", help="; ".join(f"{k}: {v}" for k, v in WAYS.items()))
    parser.add_argument("--target", required=True, help="an SGLang server")
    parser.add_argument("--tail", required=True)
    parser.add_argument("--tokens", type=int, default=96, help="in an answer")
    parser.add_argument("--length", type=int, default=4, help="of a draft")
    args = parser.parse_args()
    if unknown := set(args.ways) - set(WAYS):
        parser.error(f"no such way: {', '.join(sorted(unknown))}")
    asyncio.run(run(args))


if __name__ == "__main__":
    main()

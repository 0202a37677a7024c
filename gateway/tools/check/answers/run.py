"""Sends every case to one target, in every way, and reports what differs."""

import asyncio
import secrets
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from tqdm import tqdm

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import Url
from spectre.gateway.runtime import link
from spectre.gateway.tools import stream
from spectre.gateway.tools.check.answers import cases, compare
from spectre.gateway.tools.check.answers.cases import Case
from spectre.gateway.tools.check.answers.client import Client, Refused
from spectre.gateway.tools.check.answers.drafter import Script, ScriptedDrafter
from spectre.gateway.tools.check.answers.reply import Reply
from spectre.gateway.tools.check.diagnosis import Report
from spectre.gateway.tools.stream import DRAFTS_OFF, KEY_VARIABLE, AnswerError
from spectre.gateway.tools.terminal import ToolError, log

ATTEMPTS = 3  # for a request that ends before a draft has reached the engine
FEWEST_TOKENS = 4  # a shorter answer leaves no room for a draft
# Settings in which two sound servers of one model answer differently.
_SHAPING = ("dtype", "quantization", "tool_call_parser", "reasoning_parser", "grammar_backend")


class Way(NamedTuple):
    drafts: str  # no, right or wrong
    streamed: bool
    logprobs: bool

    def __str__(self) -> str:
        return f"with {self.drafts} drafts" + ", streamed" * self.streamed


PLAIN = (Way("no", streamed=False, logprobs=True), Way("no", streamed=True, logprobs=False))
DRAFTED = (
    Way("wrong", streamed=False, logprobs=True),
    Way("right", streamed=False, logprobs=False),
    Way("right", streamed=True, logprobs=True),
    Way("wrong", streamed=True, logprobs=False),
)


async def check_answers(server: Report, reference: Url | None) -> Report:
    """`server` is what the probes found on a target."""
    report = Report(f"answers of {server.model}", server.url)
    if not (server.verifies and server.endpoint):
        report.faults.append("not tested: no draft can be verified until the fault above is fixed")
        return report
    if server.decodes_only:
        report.faults.append(
            "not tested: a decode server answers only beside a prefill server. Test one engine"
            " with the same flags, less --disaggregation-mode"
        )
        return report
    log(f"Testing the answers of {server.model} at {server.url}")
    try:
        await _run(server.endpoint, reference, report)
    except link.LinkError as error:
        report.faults.append(f"the link failed: {error}")
    except (AnswerError, ToolError) as error:
        report.faults.append(f"not tested: {error}")
    return report


async def _run(server: Endpoint, reference: Url | None, report: Report) -> None:
    key = stream.api_key()
    gateway = secrets.token_urlsafe(12)
    salt = secrets.token_hex(16)
    async with stream.client() as session, link.connect(session, server, gateway) as opened:
        target = Client(session, replace(server, key=server.key or key), salt)
        baseline = Client(session, Endpoint(str(reference), key), salt) if reference else target
        drafter = ScriptedDrafter(opened, gateway)
        comparison = _Comparison(target, baseline, drafter, report)
        tasks = [asyncio.create_task(drafter.run()), asyncio.create_task(comparison.run())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


class _Comparison:
    def __init__(
        self, target: Client, baseline: Client, drafter: ScriptedDrafter, report: Report
    ) -> None:
        self._target = target
        self._baseline = baseline  # the reference, or the target itself
        self._drafter = drafter
        self._report = report
        self._raw_logprobs = False
        self._counts = Counter[str]()
        self._scripts: list[Script] = []
        self._sampled = Counter[str]()
        self._faults: dict[str, str] = {}  # the first of each case
        self._skipped: dict[str, str] = {}

    async def run(self) -> None:
        await self._calibrate()
        greedy = list(cases.greedy(self._counting))
        work = [*map(self._greedy, greedy), *map(self._sample, cases.sampled())]
        with tqdm(total=len(work), unit="case", leave=False, disable=None) as self._progress:
            await asyncio.gather(*work)
        self._judge_samples()
        self._conclude()

    async def _calibrate(self) -> None:
        """Finds how far the baseline's own rounding goes, with no draft in sight."""
        client = self._target
        try:
            await client.identify()
            prompt = (await client.chat(cases.COUNTING | {"max_tokens": 1}, {})).prompt
            client = self._baseline
            await client.identify()
            if client.engine != self._target.engine:  # their parsers and stops differ
                self._report.advice.append(
                    f"the reference is {client.engine}, so this {self._target.engine} target is"
                    " compared only with itself"
                )
                client = self._baseline = self._target
            self._counting = await client.chat(cases.COUNTING, DRAFTS_OFF)
            replies = self._counting, await client.chat(cases.STORY, DRAFTS_OFF)
            noise = max([compare.noise(reply, await client.prefill(reply)) for reply in replies])
            self._raw_logprobs = await self._has_raw_logprobs(client)
            client = self._target
            if await self._has_raw_logprobs(client) != self._raw_logprobs:
                raise AnswerError("--logprobs-mode is not the reference's")
        except AnswerError as error:
            who = "the target" if client is self._target else f"the reference {client.server.url}"
            hint = f" (set {KEY_VARIABLE})" if " answered 401" in str(error) else ""
            raise AnswerError(f"on {who}, {error}{hint}") from None
        if prompt != self._counting.prompt:
            raise AnswerError("the reference has another tokenizer or chat template")
        self._tolerance = compare.tolerance(noise, (client.settings, self._baseline.settings))
        if self._tolerance == compare.MOST_TOLERANCE:
            self._report.advice.append(
                f"with no drafts, its decode steps and its prefill differ by {noise:.2f} in a"
                " logprob, so a difference may be rounding"
            )

    async def _has_raw_logprobs(self, client: Client) -> bool:
        """Whether they are from before penalties, biases and masks, as is vLLM's default."""
        if not client.is_vllm:
            return False
        try:
            biased = await client.chat(cases.without_first_token(self._counting), DRAFTS_OFF)
        except Refused:  # as it is under vLLM's own speculation
            return True
        return self._counting.ids[0] in biased.candidates[0]

    async def _greedy(self, case: Case) -> None:
        baseline = self._baseline
        theirs = baseline.settings
        lags = theirs.get("speculative_algorithm") or not theirs.get("disable_overlap_schedule")
        if case.penalized and lags and not baseline.is_vllm and baseline is not self._target:
            self._skipped[case.name] = (
                "compared with the target only, since a reference's penalties are exact only with"
                " --disable-overlap-schedule and no speculation"
            )
            baseline = self._target
        await self._try(case, baseline, DRAFTED if baseline is self._target else PLAIN + DRAFTED)

    async def _sample(self, case: Case) -> None:
        await self._try(case, self._target, DRAFTED[:1])  # stock SGLang ignores seeds

    async def _try(self, case: Case, baseline: Client, ways: tuple[Way, ...]) -> None:
        doing = "with no drafts" if baseline is self._target else "on the reference"
        try:
            try:
                plain = twin = await baseline.chat(case.body, DRAFTS_OFF)
            except Refused as error:
                self._skipped[case.name] = f"not tested: {doing}, {error}"
                return
            if any(way.streamed for way in ways):
                twin = await self._twin(case, baseline, plain)
            for way in ways:
                doing = str(way)
                if difference := await self._differs(case, way, plain, twin):
                    self._faults.setdefault(case.name, f"{doing}: {difference}")
                    return
        except AnswerError as error:
            self._faults.setdefault(case.name, f"{doing}: {error}")
        finally:
            self._progress.update()

    async def _twin(self, case: Case, baseline: Client, plain: Reply) -> Reply:
        """A stream with no drafts.

        What a parser makes of the reference's depends on how many of its events were merged.
        """
        parsed = "tools" in case.body or plain.seen.reasoning
        client = self._target if parsed else baseline
        headers = self._no_drafts() if client is self._target else DRAFTS_OFF
        return await client.chat(case.body, headers, streamed=True, logprobs=False)

    def _no_drafts(self) -> dict[str, str]:
        """Tagged, since a busy engine merges the events of any other stream, and loses text."""
        return self._drafter.tag(Script(answer=()))

    async def _differs(self, case: Case, way: Way, plain: Reply, twin: Reply) -> str | None:
        reply, script = await self._ask(case, way, plain)
        greedy = not case.body["temperature"]
        twin = twin if way.streamed else plain
        unranked = self._raw_logprobs and case.changes_logits
        ranked = greedy and not unranked
        outcome = compare.compare(reply, plain, twin, self._tolerance, ranked=ranked)
        if unranked and outcome.parted:
            self._counts.update(unjudged=1)
            self._skipped[case.name] = (
                f"not judged: {way}, it parts at token {outcome.tokens}, and raw logprobs cannot"
                " show a near tie there. Test with --logprobs-mode processed_logprobs"
            )
        self._counts.update(answers=1, parted=outcome.parted)
        if not greedy:
            self._sampled.update(
                tokens=outcome.tokens + outcome.parted,
                parted=outcome.parted,
                mistakes=script.mistakes_verified,
                mistakes_accepted=script.mistakes_accepted,
            )
        if outcome.difference or way.drafts == "no" or script.verified:
            return outcome.difference
        if script.opened and len(reply.ids) >= FEWEST_TOKENS:
            return "no draft was verified"
        self._skipped[case.name] = "not tested: it takes no drafts here, or its answer is too short"
        return None

    async def _ask(self, case: Case, way: Way, plain: Reply) -> tuple[Reply, Script]:
        answer = plain.ids
        if self._counting.ids[: len(answer)] == answer:
            answer = self._counting.ids  # so that right drafts run past the stop
        # The runner-up is the token that a faulty verifier is likeliest to let through.
        mistakes = [
            next((other for other in candidates if other != token), token + 1)
            for token, candidates in zip(plain.ids, plain.candidates, strict=True)
            if way.drafts == "wrong"
        ]
        for _ in range(ATTEMPTS):
            script = Script(answer, mistakes)
            self._scripts.append(script)
            headers = self._no_drafts() if way.drafts == "no" else self._drafter.tag(script)
            reply = await self._target.chat(
                case.body, headers, streamed=way.streamed, logprobs=way.logprobs
            )
            if script.verified or way.drafts == "no":
                break
        return reply, script

    def _judge_samples(self) -> None:
        """A draw's near ties do not show in its logprobs, so only their number can be judged.

        Logprobs that are off by d turn under d / 2 of all draws, and few of those to one token.
        """
        counts = self._sampled
        turned = compare.beyond_chance(counts["parted"], counts["tokens"], self._tolerance / 2)
        rate = self._tolerance / 8
        if turned or compare.beyond_chance(counts["mistakes_accepted"], counts["mistakes"], rate):
            self._faults.setdefault(
                "sampling",
                f"drafts changed {counts['parted']} of {cases.SEEDS} seeded answers,"
                " which is too many for rounding",
            )

    def _conclude(self) -> None:
        report = self._report
        verified = sum(script.verified for script in self._scripts)
        accepted = sum(script.accepted for script in self._scripts)
        if not verified:
            self._faults = {name: f for name, f in self._faults.items() if "no draft was" not in f}
            report.faults.append(
                "no draft was verified, so nothing is known of its answers with drafts: its batch"
                " may be too large for drafts, or a round trip from here too long (over 100 ms)"
            )
        elif not accepted:
            report.faults.append(f"it verified {verified} draft tokens, and accepted no right one")
        report.faults += [f"{name}, {fault}" for name, fault in self._faults.items()]
        report.advice += [f"{name}: {why}" for name, why in self._skipped.items()]
        ours, theirs = self._target.settings, self._baseline.settings
        for key in _SHAPING if self._faults else ():
            if ours.get(key) != theirs.get(key):
                report.advice.append(
                    f"its {key} is {ours.get(key)}, the reference's {theirs.get(key)}"
                )
        alone = "with only its own drafter" if self._drafter.local_length else "without drafts"
        against = f"those {alone}" if self._baseline is self._target else "the reference's"
        doubted = report.faults or self._counts["unjudged"]
        verdict = "were compared with" if doubted else "agree with"
        report.about = (
            f"{self._counts['answers']} answers {verdict} {against}, within {self._tolerance:.2g}"
            f" in a logprob; {self._counts['parted']} parted"
            f"{'' if doubted else ' at a near tie'};"
            f" {accepted} of {verified} draft tokens were accepted"
        )
        if self._drafter.local_length:
            added = sum(script.added for script in self._scripts)
            report.about += f", {added} of them beyond its own drafter's"
            if accepted and not added:
                report.advice.append(
                    "its own drafter had every accepted token too, so only wrong drafts were tested"
                )

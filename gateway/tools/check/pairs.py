"""What shows only when a target and its drafters are looked at together."""

import contextlib

import aiohttp

from spectre.gateway.config.schema import Config
from spectre.gateway.engines.base import DrafterError
from spectre.gateway.engines.probe import probe_target
from spectre.gateway.tools.check.diagnosis import Report
from spectre.gateway.vocabulary.base import Vocabulary, VocabularyError
from spectre.gateway.vocabulary.id_map import difference
from spectre.gateway.vocabulary.load import load_vocabulary


async def compare(session: aiohttp.ClientSession, config: Config, reports: list[Report]) -> None:
    """Adds to the reports of the targets."""
    for target in reports:
        drafters = config.models[target.model].drafters
        tails = [report for report in reports if report.model in drafters]
        reasons = [reason for tail in tails if (reason := _wrong_role(target, tail))]
        if tails and len(reasons) == len(tails):
            # All else that was found tells the operator to restart a server for the wrong role.
            target.faults[:] = reasons
            for report in (target, *tails):
                report.advice.clear()
                report.hazards.clear()
            continue
        target.faults += reasons
        for tail in tails:
            if target.fingerprint and tail.engine:
                await _compare_vocabularies(session, config, target, tail)


def _wrong_role(target: Report, tail: Report) -> str | None:
    """Why this server should not draft for that one."""
    if tail.url == target.url:
        return "it is its own drafter: a drafter is another server, with a smaller model"
    if sizes := tail.size.excess_over(target.size):
        return (
            f"the drafter is larger than its target ({sizes}), so its drafts cannot pay:"
            f" is {tail.url} meant to be the target?"
        )
    return None


async def _compare_vocabularies(
    session: aiohttp.ClientSession, config: Config, target: Report, tail: Report
) -> None:
    """Loads them as a gateway would."""

    async def vocabulary(report: Report) -> Vocabulary:
        assert report.endpoint
        try:
            if report.engine is None:
                report.engine = await probe_target(session, report.endpoint, report.model)
            return await load_vocabulary(config.models[report.model].tokenizer, report.engine)
        except (DrafterError, VocabularyError) as error:
            raise VocabularyError(f"that of {report.model} cannot be loaded: {error}") from None

    drafter = f"the drafter {tail.model} at {tail.url}"
    if tail.fingerprint == target.fingerprint:
        with contextlib.suppress(VocabularyError):  # ids then pass as they are
            if reason := difference(await vocabulary(target), await vocabulary(tail)):
                target.advice.append(
                    f"{drafter} has the same text tokens, but {reason}, so special tokens and the"
                    " chat template are mapped"
                )
        return
    if tail.fingerprint:
        target.advice.append(
            f"{drafter} has another vocabulary, so its drafts are translated: one from this"
            " model's family would guess better"
        )
    try:
        await vocabulary(target)
        if tail.fingerprint or config.models[tail.model].tokenizer:
            await vocabulary(tail)
    except VocabularyError as error:
        target.faults.append(f"translating for {drafter} needs a vocabulary, and {error}")

"""Profiles in files, and from a running gateway."""

from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from msgspec.structs import replace

from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.loader import read_file
from spectre.gateway.speculation.profile import FORMAT, Profile
from spectre.gateway.tools.bench import counters
from spectre.gateway.tools.bench.figures import figures
from spectre.gateway.tools.bench.trials import Side
from spectre.gateway.tools.terminal import ToolError

LEAST_BUSY = 0.25  # of the tail's time; with less, its effect on the target is lost in the noise


def read(path: Path) -> dict[str, Any]:
    """Its fields, which flags may yet complete."""
    data = read_file(path)
    try:
        fields = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ToolError(f"{path} is no profile: {error}") from None
    if "sides" in fields:
        raise ToolError(f"{path} is from `spectre bench --json`: a profile comes from --profile")
    if type(version := fields.get("format")) is not int or version < 1:
        raise ToolError(f'{path} is no profile: it needs "format": {FORMAT}')
    if version > FORMAT:
        raise ToolError(f"{path} has format {version}: upgrade spectre-gateway to read it")
    return fields


def parse(fields: dict[str, Any]) -> Profile:
    try:
        return msgspec.convert(fields, Profile, str_keys=True)
    except msgspec.ValidationError as error:
        raise ToolError(f"the profile is wrong: {error}") from None


def write(path: Path, profile: Profile) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")
    except OSError as error:
        raise ToolError(f"cannot write {path}: {error.strerror}") from None


def with_interference(profile: Profile, plain: Side, drafted: Side, streams: int) -> Profile:
    """The gateway times steps only while it drafts. The baseline shows them with an idle tail."""
    alone = figures(plain.trials, None)
    rate = alone.decode_rate
    seconds = sum(trial.wall_seconds for trial in drafted.trials)
    busy = min(1.0, counters.total(drafted.growth, "draft_call_seconds") / (seconds or 1))
    if not rate or busy < LEAST_BUSY:
        return profile
    if profile.local_length:  # from tokens to steps
        rate /= alone.tokens_per_step or 1
    share = (profile.step(streams * (1 + profile.local_length)) * rate - 1) / busy
    return replace(profile, interference=round(min(max(share, 0.0), 1.0), 3))


async def fetch(session: aiohttp.ClientSession, gateway: Endpoint, model: str | None) -> Profile:
    """Of the tail that this model, or else the first target, accepts most from."""
    url = f"{gateway.url}/spectre/status"
    try:
        timeout = aiohttp.ClientTimeout(10)
        async with session.get(url, timeout=timeout, **gateway.options()) as response:
            response.raise_for_status()
            models = (await response.json())["models"]
        for name, each in models.items():
            found = [
                parse(drafter["profile"])
                for replica in each["replicas"]
                for drafter in (replica["speculation"] or {}).get("drafters", ())
                if drafter.get("profile")
            ]
            named = any(model in (other, *entry["aliases"]) for other, entry in models.items())
            if found and (not named or model in (name, *each["aliases"])):
                return max(found, key=lambda profile: profile.acceptance)
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError, AttributeError):
        raise ToolError(f"there is no profile: {url} does not answer as a gateway does") from None
    raise ToolError("there is no profile: the gateway has seen too few of a tail's drafts")

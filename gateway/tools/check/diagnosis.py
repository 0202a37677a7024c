"""What one server is, and what keeps it from its part in a config: plain, target or drafter."""

import asyncio
import contextlib
import json
import os
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from spectre.engine_patches import protocol, sglang_support
from spectre.gateway.config.endpoint import Endpoint
from spectre.gateway.config.schema import Config, Url
from spectre.gateway.engines import vllm, vllm_metrics
from spectre.gateway.engines.base import DrafterError, Engine
from spectre.gateway.engines.client import probe_fingerprint
from spectre.gateway.engines.http import Api
from spectre.gateway.engines.local_speculation import LocalSpeculation
from spectre.gateway.engines.probe import probe
from spectre.gateway.engines.sglang_settings import local_speculation
from spectre.gateway.failures.causes import describe
from spectre.gateway.proxy.replica import health, read_some
from spectre.gateway.runtime.link import LinkError, probe_link
from spectre.gateway.runtime.router import list_engines
from spectre.gateway.shadow import vllm_target
from spectre.gateway.speculation.sequence import LOCAL, LOOKUP
from spectre.gateway.tools.check import stacking
from spectre.gateway.tools.check.model_size import ModelSize, size_of
from spectre.gateway.tools.check.tail_advice import advice, describe_tail
from spectre.gateway.vocabulary.base import VocabularyError
from spectre.gateway.vocabulary.load import load_vocabulary

TIMEOUT_SECONDS = 10.0
_PLUGIN = f"{protocol.TARGET_VARIABLE}=1 in its environment, with spectre-gateway installed beside"
_OTHER_SOURCES = {LOOKUP: "prompt lookup", LOCAL: "a target's own drafter"}  # in the metrics
_ROUTER = "a router (sglang-router)"
_BALANCER = "a load balancer, with several engines answering in turn"
_LOOKS = 4  # at a server, to see whether the same engine answers each time


@dataclass
class Report:
    model: str
    url: str
    about: str = ""
    faults: list[str] = field(default_factory=list)
    hazards: list[str] = field(default_factory=list)  # how a draft could harm a tail's own users
    advice: list[str] = field(default_factory=list)
    endpoint: Endpoint | None = None
    engine: Engine | None = None  # where it was probed as one
    fingerprint: str | None = None
    size: ModelSize = field(default_factory=ModelSize)
    verifies: bool = False  # it takes a link
    decodes_only: bool = False  # it takes requests only through its router
    behind: tuple[Endpoint, ...] = ()  # of a router: the engines that would get a link


class Examination:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        config: Config,
        name: str,
        url: Url,
        endpoint: Endpoint,
    ) -> None:
        self._session, self._config, self._url, self._endpoint = session, config, url, endpoint
        self._model = config.models[name]
        self._is_target = self._model.is_target
        self._is_tail = any(name in model.drafters for model in config.models.values())
        self._report = Report(name, endpoint.url, endpoint=endpoint)
        self._api = Api(session, endpoint)
        self._is_vllm = False
        self._metrics = b""  # vLLM's
        self._fault, self._advise = self._report.faults.append, self._report.advice.append

    async def run(self) -> Report:
        try:
            await self._examine()
        except (aiohttp.ClientError, OSError) as error:
            self._fault(f"it cannot be reached: {describe(error)}")
        return self._report

    async def _examine(self) -> None:
        if problem := await health(self._session, self._endpoint, self._url.host_header):
            return self._fault(f"it is not up: {problem}")
        status, listing = await self._get("/v1/models")
        if status in (401, 403):
            return await self._check_locked(status)
        settings = await self._settings()
        self._is_vllm = not settings and vllm.is_vllm(listing)
        self._metrics = await self._vllm_metrics()
        if front := await self._front(settings):
            self._report.about = front
            if front == _ROUTER and self._is_target and not (self._is_tail or self._model.shadow):
                await self._check_router()
            elif self._is_target or self._is_tail:
                self._fault(
                    f"this is {front}, not an engine: list the engines behind it, or run one"
                    " gateway beside each target"
                )
            return
        if settings:
            self._report.about = f"SGLang {settings.get('version')}, {settings['model_path']}"
        elif self._is_vllm:
            self._report.about = await self._describe_vllm(listing["data"][0])
        self._report.size = size_of(settings, listing)
        self._check_names(status, listing)
        if self._model.shadow:
            await self._check_shadowed(settings)
        elif self._is_target and not (settings or self._is_vllm):
            remedy = ": drop `drafters` and `lookup`" if self._model.named else ""
            self._fault(f"only SGLang and vLLM can verify drafts, and this is neither{remedy}")
        elif self._is_target:
            await self._check_target(settings)
        if self._is_tail:
            await self._check_tail(settings)

    async def _check_locked(self, status: int) -> None:
        link_needs_key = self._is_target and not os.environ.get(protocol.LINK_KEY_VARIABLE)
        if self._model.key:
            self._fault(f"it answers {status} to this model's key: set the engine's own API key")
        elif link_needs_key or self._model.shadow or self._is_tail or self._config.client_keys:
            self._fault("it wants an API key: give this model `key` or `key_file` in a config file")
        else:
            self._report.about = "it takes only clients that bring its key"
            if self._is_target:
                await self._check_target({})

    async def _settings(self) -> dict[str, Any]:
        """Empty unless an SGLang engine answers."""
        _, found = await self._get("/server_info")
        return found if "model_path" in found else {}

    async def _vllm_metrics(self) -> bytes:
        try:
            return await vllm_metrics.read(self._api) if self._is_vllm else b""
        except DrafterError:
            return b""

    async def _describe_vllm(self, card: dict[str, Any]) -> str:
        version = (await self._get("/version"))[1].get("version")
        return f"vLLM{f' {version}' if version else ''}, {card.get('root') or card.get('id')}"

    async def _front(self, settings: dict[str, Any]) -> str | None:
        """What stands between us and the engines, if anything does."""
        if "live" in (await self._get("/spectre/live"))[1]:
            return "another spectre gateway"
        if "workers" in (await self._get("/workers"))[1]:
            return _ROUTER
        if (await self._get("/health/liveliness"))[0] == 200 and not settings:
            return "a router (LiteLLM)"
        for _ in range(_LOOKS if settings else 0):
            again = await self._settings()
            if any(again.get(key) != settings.get(key) for key in ("random_seed", "startup_time")):
                return _BALANCER
        started = vllm_metrics.started(self._metrics)
        for _ in range(_LOOKS if started else 0):
            if vllm_metrics.started(await self._vllm_metrics()) not in (started, None):
                return _BALANCER
        return None

    async def _check_router(self) -> None:
        """Its engines are examined afterwards. Prefill servers get no link, and no probe."""
        try:
            listing = await list_engines(self._session, self._endpoint, self._report.model)
        except DrafterError as error:
            return self._fault(f"its engines cannot be listed: {error}")
        self._report.behind = listing.decoding
        self._report.about += f"; engines that decode: {len(listing.decoding)}"
        if listing.prefilling:
            self._report.about += f", that only prefill: {len(listing.prefilling)}"
        if listing.problem:
            self._fault(listing.problem)

    def _check_names(self, status: int, listing: dict[str, Any]) -> None:
        """Bodies pass unchanged, so the engine sees the name that a client sends."""
        cards = listing.get("data")
        if not isinstance(cards, list):
            return self._advise(f"/v1/models lists nothing (status {status}): is this an engine?")
        served = [card.get("id") for card in cards if isinstance(card, dict)]
        # llama.cpp answers to any name.
        lenient = any(isinstance(c, dict) and c.get("owned_by") == "llamacpp" for c in cards)
        if self._model.named and self._report.model not in served and not lenient:
            who = "vLLM does on every route" if self._is_vllm else "SGLang does on /v1/responses"
            self._advise(
                f"it serves {str(served)[:200]}, and may refuse the name {self._report.model!r}"
                f" ({who}): match the config to its --served-model-name"
            )

    async def _check_target(self, settings: dict[str, Any]) -> None:
        self._report.decodes_only = settings.get("disaggregation_mode") == "decode"
        if settings.get("disaggregation_mode") == "prefill":
            return self._fault("a prefill server verifies no drafts: name its router as the target")
        try:
            hello = await probe_link(self._session, self._endpoint)
        except LinkError as error:
            if error.code == "no_plugin" and (settings or self._is_vllm):
                await self._explain_no_plugin(settings)
            else:
                self._fault(str(error))
            # A stock engine has the vocabulary that it will have after the restart.
            with contextlib.suppress(DrafterError):
                fingerprint = await probe_fingerprint(self._api)
                self._report.fingerprint = fingerprint
        else:
            self._report.verifies = True
            self._report.fingerprint = hello.fingerprint
            self._report.about += f", verifies up to {max(hello.widths) - 1} drafted tokens a step"
            if hello.local_length:
                local = local_speculation(settings)
                name = local.name if local else "drafter"
                self._report.about += f", of which its own {name} gives {hello.local_length}"

    async def _check_shadowed(self, settings: dict[str, Any]) -> None:
        """It only has to tokenize. What real drafts would need is advice."""
        model, report = self._model, self._report
        try:
            engine = await probe(self._session, self._endpoint, model.engine, report.model)
            await load_vocabulary(model.tokenizer, engine)
            local = local_speculation(settings)
            if engine.facts.kind == "vllm":
                local = await vllm_target.local_speculation(self._api)
        except (DrafterError, VocabularyError) as error:
            return self._fault(f"its answers cannot be replayed: {error}")
        report.engine = engine
        report.fingerprint = engine.facts.fingerprint
        report.about = f"{report.about or engine.facts.model}, in shadow mode"
        if local:
            report.about += f", which predicts the gain over its own {local.name}"
        elif self._is_vllm and not vllm_metrics.has_stats(self._metrics):
            self._advise(
                "it has no metrics, so whether it speculates is unknown, and predictions assume"
                " that it does not: drop --disable-log-stats"
            )
        if not (settings or self._is_vllm):
            self._advise("real drafts will need SGLang or vLLM: no other engine can verify them")
        elif not await self._has_plugin():
            self._advise(f"real drafts will need {self._plugin()}")
            for obstacle in await self._obstacles(settings):
                self._advise(f"in the way of real drafts: {obstacle}")
            self._advise_on_restart(settings)

    def _plugin(self) -> str:
        return f"{_PLUGIN} {'vLLM' if self._is_vllm else 'SGLang'}"

    def _stock_drafter(self, settings: dict[str, Any]) -> LocalSpeculation | None:
        """Of an engine without the plugin."""
        return local_speculation(settings) or vllm_metrics.local_speculation(self._metrics)

    def _advise_on_restart(self, settings: dict[str, Any]) -> None:
        self._report.advice += stacking.advice(self._stock_drafter(settings))
        if self._is_vllm:
            self._advise(
                f"start it as `{protocol.TARGET_VARIABLE}=1 vllm serve` with its present flags."
                " vLLM does not show them, so the plugin names any that it refuses only then"
            )

    async def _has_plugin(self) -> bool:
        try:
            await probe_link(self._session, self._endpoint)
        except LinkError as error:
            return error.code not in ("no_plugin", "unreachable")
        return True

    async def _explain_no_plugin(self, settings: dict[str, Any]) -> None:
        algorithm = settings.get("speculative_algorithm")
        if str(algorithm).upper() == "SPECTRE":
            return self._fault(
                f"its algorithm is SPECTRE, but {protocol.PATH} does not answer: see its log for"
                " a plugin that failed to load, and look for a proxy in between"
            )
        self._fault(f"missing: {self._plugin()}")
        for obstacle in await self._obstacles(settings):
            self._fault(f"in the way: {obstacle}")
        self._advise_on_restart(settings)
        if self._report.decodes_only:
            self._advise("give its prefill servers the same, or a first token ignores `seed`")

    async def _obstacles(self, settings: dict[str, Any]) -> list[str]:
        """To the plugin, on an engine that does not have it."""
        if self._is_vllm:
            refused = vllm_metrics.recurrent(self._metrics) and not self._stock_drafter(settings)
            return ["recurrent state and no --speculative-config"] if refused else []
        obstacles = stacking.obstacles(settings)
        if settings.get("frontend") == "rust":
            obstacles.append("SGLANG_RUST_SERVER")
        listed = (await self._get("/model_info"))[1].get("architectures")
        architectures = list(map(str, listed)) if isinstance(listed, list) else []
        return [*obstacles, *sglang_support.unsupported(settings, architectures)]

    async def _check_tail(self, settings: dict[str, Any]) -> None:
        if other := _OTHER_SOURCES.get(self._report.model):
            self._advise(
                f'in the metrics, source="{self._report.model}" is also {other}, so the two are'
                " added up: rename this model, and keep the name in `aliases`"
            )
        for name in ("is_embedding", "skip_tokenizer_init"):
            if settings.get(name):
                return self._fault(f"in the way of drafting: --{name.replace('_', '-')}")
        try:
            engine = await probe(
                self._session, self._endpoint, self._model.engine, self._report.model
            )
            load = await engine.load()
        except DrafterError as error:
            return self._fault(f"it cannot draft: {error}")
        self._report.engine = engine
        self._report.fingerprint = engine.facts.fingerprint or self._report.fingerprint
        self._report.about = self._report.about or describe_tail(engine.facts)
        if engine.facts.plugin:
            self._report.about += ", with the drafter plugin"
        self._report.hazards += engine.facts.hazards
        self._report.advice += advice(engine.facts, load, self._model)

    async def _get(self, path: str) -> tuple[int, dict[str, Any]]:
        """The status, and the body if it is a JSON object sent with a 200."""
        options = self._endpoint.options({"Host": self._url.host_header})
        async with (
            asyncio.timeout(TIMEOUT_SECONDS),
            self._session.get(self._endpoint.url + path, **options) as response,
        ):
            body = await read_some(response)
        with contextlib.suppress(ValueError, RecursionError):
            if response.status == 200 and isinstance(found := json.loads(body), dict):
                return response.status, found
        return response.status, {}

"""SGLang's path from a step's tokens to the HTTP response, in one process and with no model.

The streamer, the detokenizer, the tokenizer manager and the routes are SGLang's own, with the
plugin's hooks. The test chooses the tokens, the runs that they come in, and when handlers run.
"""

import asyncio
import json
import pickle
import random
import re
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import torch
import transformers
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.engine import init_tokenizer_manager
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.managers.detokenizer_manager import DetokenizerManager
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler_components import batch_result_processor, output_streamer
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.parser.beam import BEAM_RESPONSE_TEMPLATE
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_serving, publish
from sglang.srt.server_args import PortArgs, prepare_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from spectre.engine_patches.protocol import TAG_HEADER
from tests.engine.cases import seen
from tests.engine.miniature import formats, models
from tests.engine.servers import PLUGIN

VOCAB_SIZE = 1024
END = models.SIZES["eos_token_id"]
# As in real vocabularies, a tag is one token, and so is a word.
PIECE = re.compile(
    r"\]<\]minimax\[>\[|<(?!/?.DSML)[^<> =]+>|\[/?[A-Z_]+\]|◁/?think▷| ?[A-Za-z_]{2,}|\": "
)
RANDOM_FIELDS = ("call_id", "item_id", "created_at", "completed_at")


class ModellessEngine:
    def __init__(self, folder):
        _save_model(folder)
        load_plugins()
        flags = ["--model-path", str(folder), "--device", "cpu", "--served-model-name", "model"]
        args = prepare_server_args([*flags, *PLUGIN])
        args.resolve_once()
        publish(args, role="tokenizer", ranks=SpawnRanks(world_rank=0))

        from spectre.engine_patches.sglang_plugin import hooks

        hooks.install_scheduler()
        ports = PortArgs.init_new(args)
        self._manager, self._templates = init_tokenizer_manager(args, ports)
        self._manager.max_req_input_len = 2048
        self._manager.auto_create_handle_loop = lambda: None
        self._manager.create_abort_task = lambda _: None
        self._manager._dispatch_to_scheduler = self._admit
        self.tokenizer = self._manager.tokenizer
        self._detokenizer = DetokenizerManager(args, ports)
        self._streamer = output_streamer.SchedulerOutputStreamer(
            send_to_detokenizer=SimpleNamespace(send_output=self._send),
            tree_cache=None,
            server_args=args,
            is_generation=True,
            spec_algorithm=SpeculativeAlgorithm.from_string("SPECTRE"),
            disaggregation_mode=None,
            enable_hicache_storage=lambda: False,
        )
        self._processor = Mock()
        state = http_server._GlobalState(self._manager, self._templates, scheduler_info={})
        http_server.set_global_state(state)
        self._loop = asyncio.new_event_loop()

    def thought_for(self, parser):
        if parser in formats.FRAMED_THOUGHTS:
            return formats.FRAMED_THOUGHTS[parser]
        return _between_tags(parser)

    def events(self, path, body, text, settings, seed=None, plugin=True):
        """The events of a stream whose answer is `text`.

        With no seed it is plain decoding: a token a step, and handlers that keep up. A seed draws
        the runs and the handlers' delays. Without `plugin`, runs go on as SGLang would send them.
        """
        self._reqs, self._messages = [], []
        pieces = [text]
        if settings.get("tool_call_parser") in ("deepseekv4", "deepseekv41"):
            # Its parser takes every added token for a special one.
            pieces = re.findall(f"(?s){formats.DSML}|.", text)
        answer = [token for piece in pieces for token in self.tokenizer.encode(piece)] + [END]
        needs_template = "response_template" in settings.values()
        self.tokenizer.response_template = BEAM_RESPONSE_TEMPLATE if needs_template else None
        with get_serving().override(**settings):
            self._make_handlers()
            serving = asyncio.wait_for(self._serve(path, body, answer, seed, plugin), 120)
            stream = self._loop.run_until_complete(serving)
        lines = (line.removeprefix("data: ") for line in stream.split("\n"))
        events = [json.loads(line, object_hook=_steady) for line in lines if line.startswith("{")]
        return seen(events)

    def _make_handlers(self):
        manager, state = self._manager, http_server.app.state
        manager.incremental_streaming_output = get_serving().incremental_streaming_output
        parts = manager, self._templates
        state.openai_serving_completion = http_server.OpenAIServingCompletion(*parts)
        state.openai_serving_chat = manager.serving_chat_class(*parts)
        state.openai_serving_responses = OpenAIServingResponses(*parts)
        state.anthropic_serving = http_server.AnthropicServing(state.openai_serving_chat)
        state.ollama_serving = http_server.OllamaServing(manager)

    async def _serve(self, path, body, answer, seed, plugin):
        rand = None if seed is None else random.Random(seed)
        headers = {TAG_HEADER: "gateway.request"} if rand and plugin else {}
        transport = httpx.ASGITransport(http_server.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://engine") as http:
            response = asyncio.create_task(http.post(path, json=body, headers=headers))
            while not response.done():
                await asyncio.sleep(0)
                if self._reqs:
                    self._step(answer, rand, plugin)
                    await self._deliver(rand if plugin else None, response)
        assert not self._reqs
        assert response.result().status_code == 200, response.result().text
        return response.result().text

    def _admit(self, request):
        from spectre.engine_patches.sglang_plugin.requests import set_constants

        request = pickle.loads(pickle.dumps(request))
        if request.sampling_params.max_new_tokens is None:
            request.sampling_params.max_new_tokens = 1000
        req = Req(
            request.rid,
            request.input_text,
            request.input_ids,
            request.sampling_params,
            return_logprob=request.return_logprob,
            top_logprobs_num=request.top_logprobs_num,
            stream=request.stream,
            eos_token_ids={END},
            vocab_size=VOCAB_SIZE,
        )
        req.tokenizer = self.tokenizer
        set_constants(req, 0)
        self._reqs.append(req)

    def _step(self, answer, rand, plugin):
        """What SGLang's scheduler does with the result of a step."""
        reqs, runs = self._reqs, []
        for req in reqs:
            at = len(req.output_ids)
            length = rand.choice([1, 2, 3, 5, 8, 8, 64]) if rand and at else 1
            runs.append(answer[at : at + length])
        if rand and plugin:
            runs = self._resolve(reqs, runs)
        for req, run in zip(reqs, runs, strict=True):
            req.output_ids.extend(run)
            req.update_reasoning_tokens(run, [answer[len(answer) // 2]])
            req.update_finish_state(len(run))
            for token in run if req.return_logprob else ():
                req.logprob.output_token_logprobs_val.append(-token / VOCAB_SIZE)
                req.logprob.output_token_logprobs_idx.append(token)
                req.logprob.output_top_logprobs_val.append([-token / VOCAB_SIZE])
                req.logprob.output_top_logprobs_idx.append([token])
        self._streamer.stream_output(reqs, any(req.return_logprob for req in reqs))
        self._reqs = [req for req in reqs if not req.finished()]

    def _resolve(self, reqs, runs):
        width = max(map(len, runs))
        result = GenerationBatchResult(
            next_token_ids=torch.tensor([run + [0] * (width - len(run)) for run in runs]).flatten(),
            accept_lens=torch.tensor([len(run) for run in runs]),
            speculative_num_draft_tokens=width,
            speculative_output_stride=width,
        )
        resolve = batch_result_processor.SchedulerBatchResultProcessor._resolve_spec_v2_tokens
        return resolve(self._processor, result, SimpleNamespace(reqs=reqs))

    def _send(self, message):
        self._messages.append(pickle.dumps(message))

    async def _deliver(self, rand, response):
        while self._messages:
            output = self._detokenizer.handle_batch_token_id_out(
                pickle.loads(self._messages.pop(0))
            )
            states = [self._manager.rid_to_state[rid] for rid in output.rids]
            await self._manager._handle_batch_output(output)
            if rand:
                for _ in range(rand.choice([0, 0, 0, 1, 2, 10])):
                    await asyncio.sleep(0)
            else:
                while not (response.done() or all(map(_waits, states))):
                    await asyncio.sleep(0)


def _waits(state):
    """Its handler has dealt with every output."""
    return state.finished or (not state.out_list and state.event._waiters)


def _steady(fields):
    return {name: value for name, value in fields.items() if name not in RANDOM_FIELDS}


def _between_tags(parser):
    detector = ReasoningParser(parser).detector
    start = detector.think_start_token + detector.think_start_self_label
    return f"{start}{formats.THOUGHT}{detector.think_end_token}{formats.ANSWER}"


def _save_model(folder):
    thoughts = map(_between_tags, ReasoningParser.DetectorMap.keys() - formats.FRAMED_THOUGHTS)
    texts = [*formats.CALLS.values(), *formats.FRAMED_THOUGHTS.values(), *thoughts]
    tokenizer = models.byte_tokenizer()
    tokenizer.add_tokens(sorted({piece for text in texts for piece in PIECE.findall(text)}))
    tokenizer.add_tokens(formats.DEEPSEEK_TOKENS)
    tokenizer.save_pretrained(folder)
    sizes = models.SIZES | {"vocab_size": VOCAB_SIZE, "architectures": ["LlamaForCausalLM"]}
    transformers.LlamaConfig(**sizes).save_pretrained(folder)

"""LLMLingua as a method. Its model runs in a process of its own, and every call here blocks."""

import base64
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import numpy as np

from . import query
from .prompt import Mask, Positions, Prompt

DEFAULT_MODEL = "distilbert/distilgpt2"
WORKER = (sys.executable, "-P", "-m", f"{__package__}.lingua_worker")
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
}
LOAD_SECONDS = 900.0  # it may have to download the model
RETRY_SECONDS = 60.0  # after a failed start
MOST_READ = 8192  # tokens, or twice the budget; a longer prompt is first cut by query


class LinguaError(Exception):
    """The text names the cause, and holds nothing of any prompt."""


class Lingua:
    """`model` is a hub name or a folder: an LLMLingua-2 classifier, or any causal model."""

    def __init__(self, model: str = DEFAULT_MODEL, timeout: float = 120.0) -> None:
        self._model, self._timeout = model, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.RLock()
        self._closed = False
        self._failure, self._retry_at = "", 0.0

    def __call__(self, prompt: Prompt, budget: int) -> Mask:
        most = max(MOST_READ, 2 * budget)
        read = query.select(prompt, most) if len(prompt) > most else np.ones(len(prompt), np.bool_)
        keep = prompt.edges(min(budget // 8, query.HEAD), min(budget // 4, query.EDGE))
        keep[prompt.framing] |= read[prompt.framing]
        keep = prompt.framed(keep)
        room = budget - int(np.count_nonzero(keep))
        if room <= 0:  # too many messages to keep some of each
            return query.select(prompt, budget)
        loose = np.flatnonzero(read & ~keep)
        chosen = self._thin(prompt, loose, room / len(loose)) if room < len(loose) else loose
        if len(chosen) > room:  # the package only comes near its rate
            chosen = chosen[np.arange(room) * len(chosen) // room]
        keep[chosen] = True
        return keep

    def _thin(self, prompt: Prompt, positions: Positions, rate: float) -> Positions:
        """Those whose last character the worker keeps."""
        table = prompt.lexicon.pieces
        pieces = [table[i] if 0 <= i < len(table) else b"" for i in prompt.ids[positions].tolist()]
        text = b"".join(pieces)
        request = {"text": base64.b64encode(text).decode(), "rate": rate}
        with self._turn:
            self.start()
            kept = self._exchange(request, self._timeout)
        if len(kept) != len(text):
            raise LinguaError("LLMLingua's worker answered for another text")
        lasts = np.cumsum([len(piece) for piece in pieces])
        return positions.compress(np.frombuffer(b"\0" + kept, np.uint8)[lasts])

    def start(self) -> None:
        """Loads the model, unless it is loaded. A call does so too."""
        with self._turn:
            if self._process and self._process.poll() is None:
                return
            self._stop()
            if self._closed:
                raise LinguaError("LLMLingua has been closed")
            if time.monotonic() < self._retry_at:
                raise LinguaError(self._failure)
            try:
                # Its tracebacks and warnings could quote a prompt, so they go nowhere.
                self._process = subprocess.Popen(
                    WORKER,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | ENVIRONMENT,
                    process_group=0,  # spares it Ctrl-C; a new session would undo its nice
                )
                self._exchange({"model": self._model}, LOAD_SECONDS)
            except (LinguaError, OSError) as error:
                self._stop()
                self._failure, self._retry_at = str(error), time.monotonic() + RETRY_SECONDS
                raise LinguaError(self._failure) from None

    def close(self) -> None:
        """From any thread. A running call fails at once."""
        self._closed = True
        if process := self._process:
            process.kill()
        with self._turn:
            self._stop()

    def _exchange(self, request: dict[str, Any], timeout: float) -> bytes:
        process = self._process
        assert process and process.stdin and process.stdout
        alarm = threading.Timer(0 if self._closed else timeout, process.kill)
        deadline = time.monotonic() + timeout
        alarm.daemon = True
        alarm.start()
        try:
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            reply = json.loads(process.stdout.readline())
            if "error" in reply:
                raise LinguaError(f"LLMLingua {reply['error']}")
            return base64.b64decode(reply["kept"])
        except (OSError, ValueError, KeyError, TypeError):
            self._stop()
            late = time.monotonic() >= deadline
            cause = f"took over {timeout:g} s" if late else f"ended with {process.returncode}"
            raise LinguaError(f"LLMLingua's worker {cause}") from None
        finally:
            alarm.cancel()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:  # closes its pipes, and reaps it
                pass
            process.wait()

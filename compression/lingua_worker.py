"""The process that runs LLMLingua. A line of JSON in, a line out: first the model, then texts."""

import base64
import json
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

# Given a text and the share to keep, the spans of the characters that are kept.
Thin = Callable[[str, float], Iterable[tuple[int, int]]]


def serve(load: Callable[[str], Thin]) -> None:
    os.nice(19)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print must not pass for a reply
    requests: queue.Queue[dict[str, Any]] = queue.Queue(1)
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()

    def reply(**fields: str) -> None:
        print(json.dumps(fields), file=replies, flush=True)

    model = requests.get()["model"]
    try:
        thin = load(model)
    except ImportError as error:
        reply(error=f"needs `pip install 'spectre-gateway[llmlingua]'`: {error}")
        return
    except Exception as error:
        reply(error=f"could not load {model}: {str(error).partition(chr(10))[0][:200]}")
        return
    reply(kept="")
    while request := requests.get():
        try:
            kept = _mark(thin, base64.b64decode(request["text"]), request["rate"])
            reply(kept=base64.b64encode(kept).decode())
        except Exception as error:
            reply(error=f"raised {type(error).__name__}")  # its text may quote the prompt


def _listen(requests: "queue.Queue[dict[str, Any]]") -> None:
    """The pipe closes when the parent dies, however it dies, and even in the middle of a text."""
    try:
        with open(sys.stdin.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                requests.put(json.loads(line))
    finally:
        os._exit(0)


def _mark(thin: Thin, data: bytes, rate: float) -> bytes:
    """A byte for each of the data's: 1 where it is kept."""
    characters = data.decode(errors="surrogateescape")  # one for each stray byte
    kept = bytearray(len(characters))
    for start, end in thin(characters.encode(errors="replace").decode(), rate):
        kept[start:end] = b"\1" * (end - start)
    sizes = (len(character.encode(errors="surrogateescape")) for character in characters)
    return b"".join(bytes([flag]) * size for flag, size in zip(kept, sizes, strict=True))


def _load(model: str) -> Thin:
    from .lingua_model import load  # after the priority is lowered: this imports torch

    return load(model)


if __name__ == "__main__":
    serve(_load)

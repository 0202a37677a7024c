"""LLMLingua's worker with a model that keeps every other word, or misbehaves on a cue."""

import os
import re
import time
from pathlib import Path

from spectre.compression.lingua_worker import serve


def load(model):
    if model == "missing":
        raise OSError("no such model")

    def thin(text, rate):
        with Path(model).open("a") as calls:
            print(os.getpid(), file=calls)
        print("a library's chatter", flush=True)
        if "Find 7" in text:
            os._exit(3)
        if "Find 4" in text:
            time.sleep(600)
        if "Find 2" in text or len(text) > 50_000:
            raise ValueError(text)
        return [word.span() for word in re.finditer(r"\S+", text)][::2]

    return thin


serve(load)

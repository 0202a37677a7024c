"""Real SGLang targets with a tiny model, one for each checkout, and a drafter that is right."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import checkouts
from benchmarks.harness.servers import LocalServer, free_port
from spectre.engine_patches.protocol import Draft
from tests.engine.forked import CPU_ENVIRONMENT
from tests.engine.miniature import models
from tests.engine.scripted import Scripted
from tests.engine.servers import PLUGIN

BATCH = 128


class Drafter(Scripted):
    def __init__(self, url: str, answers: dict, length: int, wait: float) -> None:
        super().__init__(url, "right", answers)
        self._length, self._wait = length, wait

    def _drafts(self, sequence: int) -> list[Draft]:
        followed = self.open[sequence]
        at, (answer,) = len(followed.output), self.answers[followed.name, followed.prompt]
        tokens = tuple(answer[at : at + self._length])
        return [Draft(sequence, at, tokens, 7, self._wait)] if tokens else []


def arguments(description: str, rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()


@contextlib.contextmanager
def start(
    against: Path | None, *flags: str, install: Callable[[Path], dict[str, str]] | None = None
) -> Iterator[dict[str, LocalServer]]:
    """By side. `install` is given the folder of an engine's imports and log; it adds variables."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        model = models.save_llama(Path(name)) / "model"
        command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", model]
        command += [*PLUGIN, "--device", "cpu", "--dtype", "float32", "--context-length", 512]
        command += ["--max-total-tokens", 65536, "--max-running-requests", BATCH, *flags]
        engines = {}
        for side, checkout in checkouts.sides(against).items():
            env = CPU_ENVIRONMENT | checkouts.environment(Path(name), checkout)
            folder = Path(env["PYTHONPATH"])
            if install:
                env |= install(folder)
            port = free_port()
            engine = LocalServer([*command, "--port", port], port, folder / "engine.log", env)
            engines[side] = stack.enter_context(engine)
        yield {side: engine.wait() for side, engine in engines.items()}

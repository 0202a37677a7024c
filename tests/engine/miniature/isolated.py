"""Keeps a modelless engine in its own process: SGLang's settings and our hooks are global."""

import contextlib
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


@contextlib.contextmanager
def modelless_engine(folder):
    """Yields a function that calls one of the engine's methods, by name."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.engine.preloaded"])
    with ProcessPoolExecutor(1, context) as process:
        yield lambda *args, **kwargs: process.submit(_call, folder, *args, **kwargs).result()


def _call(folder, method, *args, **kwargs):
    return getattr(_engine(folder), method)(*args, **kwargs)


@functools.cache
def _engine(folder):
    from tests.engine.miniature.modelless import ModellessEngine

    return ModellessEngine(folder)

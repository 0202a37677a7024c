"""Starts `sglang serve` on a CPU by forking a process that has already imported SGLang.

A usual start imports it three times over, which takes longer than most of these tests.
"""

import multiprocessing
import os
import sys

# Stock SGLang would compile its repetition penalty, for longer than the tests run.
CPU_ENVIRONMENT = {"SPECTRE_CPU": "1", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}


class Forked:
    """As much of subprocess.Popen as the tests use."""

    def __init__(self, command, env, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.engine.preloaded"])
        self._process = context.Process(target=_serve, args=(command, env, log))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def kill(self):
        self._process.kill()

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()


def _serve(command, env, log):
    os.setsid()
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = command
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None

    from sglang.cli.main import main

    main()

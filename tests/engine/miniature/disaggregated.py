"""A prefill server and a decode server, with Mooncake between them, and ways to ask both."""

import asyncio
import contextlib
import json
import os
import secrets

from benchmarks.harness.servers import ROOT, free_port
from benchmarks.proxy.servers import PEERS
from tests.engine.servers import Engine, Server, need, until

MOONCAKE = ROOT / ".venv/mooncake/python"
ROUTER = PEERS / "sglang-router/bin/python"


class Pair(contextlib.ExitStack):
    """Use it as a context manager, and `wait` until it is ready."""

    def __init__(self, model, *flags, decode_flags=(), new_log, env):
        super().__init__()
        need(MOONCAKE.exists(), "Mooncake")
        self.bootstrap_port, self._new_log = free_port(), new_log
        path = os.pathsep.join([env["PYTHONPATH"], str(MOONCAKE)])
        env = env | {"PYTHONPATH": path, "SGLANG_HOST_IP": "127.0.0.1"}
        flags += ("--disaggregation-transfer-backend", "mooncake_tcp")
        flags += ("--disaggregation-bootstrap-port", self.bootstrap_port)

        def start(mode, *own):
            own = *flags, "--disaggregation-mode", mode, *own
            return self.enter_context(Engine(model, *own, log=new_log(mode), env=env))

        self.prefill, self.decode = start("prefill"), start("decode", *decode_flags)

    def wait(self):
        self.prefill.wait()
        self.decode.wait()
        return self

    def addressed(self, body):
        """With what a router adds, by which the two servers find each other's request."""
        room = 1 + secrets.randbits(62)
        address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port}
        return body | address | {"bootstrap_room": room}

    def drafter(self, scripted, *arguments):
        """A drafter of that class on the decode server, whose requests go to both servers."""
        pair = self

        class OnBoth(scripted):
            async def prefill(self, name, body):
                url, headers = f"{pair.prefill.url}/generate", self.headers(name)
                async with self._session.post(url, json=body, headers=headers) as response:
                    assert response.status == 200, await response.text()
                    return await response.json()

            async def decode(self, name, body):
                return await super().generate(name, body)

            async def generate(self, name, body):
                body = pair.addressed(body)
                first, answer = await asyncio.gather(
                    self.prefill(name, body), self.decode(name, body)
                )
                if body["return_logprob"]:  # as a router does
                    key = "input_token_logprobs"
                    answer["meta_info"][key] = first["meta_info"][key]
                return answer

        return OnBoth(self.decode.url, *arguments)

    @contextlib.contextmanager
    def router(self):
        need(ROUTER.exists(), "sglang-router")
        port = free_port()
        command = [ROUTER, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        command += ["--prefill", self.prefill.url, self.bootstrap_port, "--decode", self.decode.url]
        command += ["--host", "127.0.0.1", "--port", port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        with Server(command, port, self._new_log("router"), {"HF_HUB_OFFLINE": "1"}) as router:
            router.ready_path = "/readiness"

            def healthy():
                return [w["is_healthy"] for w in json.loads(router.get("/workers"))["workers"]]

            router.wait()
            until(lambda: healthy() == [True, True], "the router to take both servers")
            yield router

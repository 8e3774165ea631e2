"""One server: starting it on a free port, and knowing that it is ours that answers there."""

import http.client
import json
import random
import socket
import uuid
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from llmb_run.checks.serving import engines
from llmb_run.checks.serving.engines import LOOPBACK, DeviceGroup
from llmb_run.checks.serving.model import vocabulary_size
from llmb_run.checks.serving.process import GuardedProcess, ProgramFailed
from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.files import Json
from llmb_run.contract.params.serving import ServingParams
from llmb_run.contract.records.spec import JobSpec

# Below the ports that Linux hands out, and those that SGLang and torch choose for themselves. So
# none is likely to be taken in the minutes before an engine binds it.
_PORTS = range(12000, 22000)
_REQUEST_TIMEOUT_S = 30


def free_port(taken: Collection[int]) -> int:
    for port in random.SystemRandom().sample(_PORTS, 200):
        with suppress(OSError), socket.socket() as probe:
            probe.bind((LOOPBACK, port))
            if port not in taken:
                return port
    raise SystemFailure(f"No loopback port is free from {_PORTS[0]} to {_PORTS[-1]}.")


class ModelServer:
    """An engine's server on a group of devices. Its files go in `folder`."""

    def __init__(
        self, spec: JobSpec, model: Path, group: DeviceGroup, port: int, folder: Path
    ) -> None:
        self.group = group
        self.port = port
        self.folder = folder
        # No other server lists this name. Once ours does, the port is its own while it lives.
        self.name = f"llmb-{uuid.uuid4().hex}"
        # Known once it is ready.
        self.vocabulary = 0
        self._params = ServingParams.of(spec.params)
        self._model = model
        self.title = f"The {self._params.engine} server on {group.label}"
        command = engines.server_command(spec, model, self.name, port)
        env = engines.server_environment(spec, group)
        self.process = GuardedProcess(command, env, folder / "server.log", group.cores)

    def is_ready(self) -> bool:
        """Whether it has completed a prompt. /health can answer before the model does."""
        if self.vocabulary:
            return True
        _, listed = self._ask("/v1/models")
        ours = [item for item in listed.get("data") or [] if item.get("id") == self.name]
        if not ours:
            return False
        request = {**engines.request_options(self._params), "max_tokens": 2}
        status, reply = self._ask("/v1/completions", request | {"model": self.name, "prompt": [9]})
        if 400 <= status < 500:
            raise self.did_not_start(f"it refused a request with {json.dumps(reply)[:300]}")
        if not (reply.get("usage") or {}).get("completion_tokens"):
            return False
        # Only llama.cpp gives this, and only its models may lack a config.json.
        given = ours[0].get("meta", {}).get("n_vocab")
        self.vocabulary = given or vocabulary_size(self._model)
        self.process.forget_log()
        return True

    def check_alive(self) -> None:
        if self.process.status is None:
            return
        if self.vocabulary:
            raise self.process.failure(f"{self.title} died ({self.process.ending})")
        raise self.did_not_start(self.process.ending)

    def did_not_start(self, why: str) -> ProgramFailed:
        return self.process.failure(f"{self.title} did not start ({why})")

    def _ask(self, path: str, body: Json | None = None) -> tuple[int, Any]:
        """Return the status and the JSON object of a reply, or 0 and an empty one."""
        # Unlike urllib, this never goes through a proxy.
        connection = http.client.HTTPConnection(LOOPBACK, self.port, timeout=_REQUEST_TIMEOUT_S)
        with closing(connection), suppress(OSError, ValueError, http.client.HTTPException):
            data = body and json.dumps(body)
            headers = {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, data or None, headers)
            response = connection.getresponse()
            if isinstance(reply := json.loads(response.read()), dict):
                return response.status, reply
        return 0, {}

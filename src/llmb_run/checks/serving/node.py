"""One node's servers and their load, as the steps that the leader orders."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from llmb_run.checks.check import NodeSession
from llmb_run.checks.serving.engines import device_groups
from llmb_run.checks.serving.load import LoadRun, aiperf_command
from llmb_run.checks.serving.model import prepared_model
from llmb_run.checks.serving.process import ProgramFailed
from llmb_run.checks.serving.server import ModelServer, free_port
from llmb_run.contract.files import Json
from llmb_run.contract.params.serving import ServingParams

_POLL_S = 0.2
# A dying server breaks its connections before its process has gone.
_DYING_S = 2


class ServingNode:
    """Each public method is one step, and returns when all this node's servers have done it."""

    def __init__(self, session: NodeSession) -> None:
        self._session = session
        self._spec = session.spec
        self._params = ServingParams.of(session.spec.params)
        self._model = Path()
        self._servers: list[ModelServer] = []
        self._loads: list[LoadRun] = []
        self._closing = threading.Lock()

    def fetch(self) -> None:
        aiperf_command()  # fail now, and not once the model has loaded
        self._model = prepared_model(self._spec)

    def start(self) -> None:
        session = self._session
        for group in device_groups(self._spec, self._spec.scale // session.node_count, os.environ):
            port = free_port([server.port for server in self._servers])
            folder = session.run_dir / "servers" / f"{session.node}-{group.label.replace(':', '')}"
            self._servers.append(ModelServer(self._spec, self._model, group, port, folder))
        limit_s = self._params.start_timeout_s
        if (late := self._wait([server.is_ready for server in self._servers], limit_s)) is not None:
            raise self._servers[late].did_not_start(f"no reply within start_timeout_s={limit_s}")
        for server in self._servers:
            sys.stdout.write(f"{session.node}: {server.title} is ready on port {server.port}.\n")

    def line_up(self, users: int, name: str) -> None:
        """Start each server's AIPerf, whose requests wait until `measure`.

        AIPerf takes a varying time to start and has no way to wait, so its server is paused.
        """
        self._loads = []
        for server in self._servers:
            server.process.hold()
            self._loads.append(LoadRun(self._spec, server, users, name))
        limit_s = self._params.start_timeout_s
        if (late := self._wait([load.is_sending for load in self._loads], limit_s)) is not None:
            raise self._loads[late].failure(f"sent nothing within start_timeout_s={limit_s}")

    def measure(self) -> dict[str, Json]:
        """Let the servers answer, and return the figures of each by its devices."""
        for server in self._servers:
            server.process.release()
        self._wait([load.is_done for load in self._loads], math.inf)
        try:
            figures = [asdict(load.figures()) for load in self._loads]
        except ProgramFailed:
            self._wait([lambda: False], _DYING_S)
            raise
        return {s.group.label: own for s, own in zip(self._servers, figures, strict=True)}

    def close(self) -> None:
        with self._closing:
            processes = [item.process for item in self._loads]
            processes += [item.process for item in self._servers]
            for process in processes:
                process.stop()
            for process in processes:
                process.close()

    def _wait(self, conditions: Sequence[Callable[[], bool]], limit_s: float) -> int | None:
        """Wait until all hold, or return the index of one that is late. Raise if a server dies."""
        deadline = time.monotonic() + limit_s
        while True:
            met = [condition() for condition in conditions]
            for server in self._servers:
                server.check_alive()
            if all(met):
                return None
            if time.monotonic() > deadline:
                return met.index(False)
            time.sleep(_POLL_S)

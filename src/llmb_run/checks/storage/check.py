"""The storage test as a check: every node serves, and one also leads."""

import os
import signal
from functools import partial
from pathlib import Path
from typing import Any

from llmb_run.checks.check import Check
from llmb_run.checks.storage.client import StorageClient
from llmb_run.checks.storage.cold_import import forget_torch, import_torch
from llmb_run.checks.storage.leader import StorageLeader
from llmb_run.checks.storage.meeting import Meeting


class StorageCheck(Check):
    """Tests each path from every node."""

    def run(self) -> None:
        session, params = self.session, self.spec.params
        self._client = StorageClient(session.node, params["storage_timeout_s"])
        leader = StorageLeader(session, params, session.node_count, self.spec.scale)
        folder = Path(params["meeting_dir"])
        if not folder.is_absolute():
            folder = session.run_dir / "meeting"
        count = params["meeting_size"] or session.node_count
        session.before_end.append(self._client.close)
        signal.signal(signal.SIGTERM, partial(self._on_term, os.getpid()))
        Meeting(folder, session.node, count, params["gather_s"]).attend(self._serve, leader.lead)

    def _on_term(self, pid: int, number: int, frame: object) -> None:
        """Remove the files first, since the scheduler kills what is left once this has exited."""
        if pid == os.getpid():  # the streams inherit this handler
            self._client.close()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    def _serve(self, task: str, arguments: list[Any]) -> Any:
        if task == "run":
            name, seconds, by_node = arguments
            return self._client.run(name, seconds, by_node[self.session.node])
        client = self._client
        others: dict[str, Any] = {"open": client.open, "close": client.close}
        return (others | {"forget": forget_torch, "import": import_torch})[task](*arguments)

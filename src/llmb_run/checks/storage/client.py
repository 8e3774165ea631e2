"""A node's side of the storage test: its streams on one path, and the removal of their files."""

import contextlib
import os
import select
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from llmb_run.checks.node.workers import Workers
from llmb_run.checks.storage.stream import PREFIX, IoError, IoStream
from llmb_run.contract.files import Json

# Waits until the node's processes have all ended, even by SIGKILL, and removes their files. It
# leaves the job's process group and tree, so that most ways of killing the job miss it.
_REMOVER = 'trap "" HUP INT TERM; exec 3<&0; (read -r _ <&3; rm -rf -- "$0"*"$1") &'


class StorageClient:
    """Runs each task in all of a node's streams at once."""

    def __init__(self, node: str, timeout_s: float) -> None:
        self._node = node
        self._timeout_s = timeout_s
        self._open = contextlib.ExitStack()

    def open(self, path: str, token: str, streams: int, block_bytes: int) -> None:
        self.close()
        # The streams inherit the remover's input, so it cannot begin while one still writes.
        remover = subprocess.Popen(
            ["sh", "-c", _REMOVER, f"{path}/{PREFIX}{token}-", f"@{self._node}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        remover.wait()
        self._open.callback(self._wait_for, remover)
        makers = {
            str(number): partial(IoStream, path, token, self._node, number, block_bytes)
            for number in range(streams)
        }
        self._workers = self._open.enter_context(Workers(makers))

    def close(self) -> None:
        """End the streams, and remove their files."""
        self._open.close()

    def run(self, task: str, seconds: float, arguments: Sequence[Sequence[Any]]) -> Json:
        """Run a task with each stream's arguments. Return their `results`, or the first problem."""
        names = self._workers.names
        calls = {name: (task, *own) for name, own in zip(names, arguments, strict=True)}
        within_s = seconds + self._timeout_s
        results: Mapping[str, Any] = self._workers.run_each(IoStream.call, calls, within_s)
        if self._workers.timed_out:
            return {"hung_s": within_s}
        for reason in self._workers.lost.values():
            return {"crash": reason.partition(": ")[2]}
        for result in results.values():
            if isinstance(result, IoError):
                return {"errno": result.number, "text": result.text}
        return {"results": [results[name] for name in names]}

    def _wait_for(self, remover: "subprocess.Popen[bytes]") -> None:
        assert remover.stdin and remover.stdout
        remover.stdin.close()
        # On a hung mount it goes on waiting by itself.
        select.select([remover.stdout], [], [], 0 if self._workers.timed_out else self._timeout_s)
        remover.stdout.close()

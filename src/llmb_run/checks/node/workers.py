"""Runs one process per device, so that a hang or crash affects only that device."""

import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

_S = TypeVar("_S")
_R = TypeVar("_R")


class Workers(Generic[_S]):
    """A set of named processes. Each creates one object, whose methods `run` calls.

    `lost` maps the name of each process that has stopped responding to the reason.
    """

    def __init__(self, makers: Mapping[str, Callable[[], _S]]) -> None:
        # Forking avoids importing torch in each process. It is safe: no GPU is in use yet.
        context = multiprocessing.get_context("fork")
        self.lost: dict[str, str] = {}
        self.timed_out = False
        self._pipes = {}
        self._processes = {}
        for name, make in makers.items():
            self._pipes[name], theirs = context.Pipe()
            self._processes[name] = context.Process(target=_serve, args=[make, theirs], daemon=True)
            self._processes[name].start()
            theirs.close()

    def __enter__(self) -> "Workers[_S]":
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes.values():
            process.kill()

    @property
    def names(self) -> list[str]:
        """The names of the processes that still respond."""
        return [name for name in self._pipes if name not in self.lost]

    def run(
        self,
        method: Callable[..., _R],
        *arguments: object,
        within_s: float,
        on: Sequence[str] | None = None,
    ) -> dict[str, _R]:
        """Call a method in all processes at once, or in those in `on`, and return the results."""
        return self.run_each(method, dict.fromkeys(on or self.names, arguments), within_s)

    def run_each(
        self, method: Callable[..., _R], arguments: Mapping[str, Sequence[object]], within_s: float
    ) -> dict[str, _R]:
        """Call a method in these processes at once, each with its own arguments."""
        activity = method.__name__.replace("_", " ")
        for name, own in arguments.items():
            try:
                self._pipes[name].send((method, own))
            except OSError:
                self.lost[name] = f"its process died before the {activity}"
        deadline = time.monotonic() + within_s
        results = {}
        for name in self.names:
            if name not in arguments:
                continue
            try:
                if not self._pipes[name].poll(max(deadline - time.monotonic(), 0)):
                    self.lost[name] = f"the {activity} timed out after {within_s:.0f} s"
                    self.timed_out = True
                    self._processes[name].kill()
                    continue
                result, error = self._pipes[name].recv()
            except (EOFError, OSError):
                result, error = None, "its process died"
            if error:
                self.lost[name] = f"the {activity} failed: {error}"
            else:
                results[name] = result
        return results


def _serve(make: Callable[[], Any], pipe: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    served = None
    while True:
        method, arguments = pipe.recv()
        try:
            served = served or make()
            pipe.send((method(served, *arguments), None))
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0][:300]
            pipe.send((None, f"{type(error).__name__}: {first_line}"))


def _exit_with_parent() -> None:
    """Exit when the parent does, since a check that times out exits without cleaning up."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

"""Lets nodes work in step through a shared folder, with no process group, in one job or several.

The first node to come leads: it gives orders, and every node answers those that name it. A node
that dies is left behind. If the leader dies, the others meet again, as do nodes that come late.
"""

import itertools
import json
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.files import write_atomically

# Carries out a task with its arguments. Both they and the answer must survive JSON.
Serve = Callable[[str, list[Any]], Any]
_BEAT_S = 2
# A saturated file system can delay the leader's signs of life, and the others' answers.
_SILENCE_S = 60
_LEAVING_S = 5
_END = "end"


class Roster:
    """The leader's side of a meeting. `nodes` are those that came and still answer."""

    def __init__(self, folder: Path, nodes: list[str], poll_s: float) -> None:
        self.nodes = nodes
        self._folder = folder
        self._poll_s = poll_s
        self._numbers = itertools.count()

    def ask(
        self, nodes: Sequence[str], task: str, *arguments: object, within_s: float
    ) -> dict[str, Any]:
        """Have these nodes do a task at once, and return the answers of those that gave one."""
        number = next(self._numbers)
        answers = self._folder / "answers" / str(number)
        answers.mkdir(parents=True)
        _write(self._folder / "orders" / str(number), [list(nodes), task, arguments])
        deadline = time.monotonic() + within_s + _SILENCE_S
        while (missing := set(nodes) - _names_in(answers)) and time.monotonic() < deadline:
            time.sleep(self._poll_s)
        self.nodes = [node for node in self.nodes if node not in missing]
        return {node: _read(answers / node) for node in nodes if node not in missing}

    def end(self) -> None:
        _write(self._folder / "orders" / str(next(self._numbers)), [self.nodes, _END, []])


class Meeting:
    """One node's place in a meeting of `count` nodes. It waits `patience_s` for one more."""

    def __init__(self, folder: Path, node: str, count: int, patience_s: float) -> None:
        self._root = folder
        self._node = node
        self._count = count
        self._patience_s = patience_s
        self._poll_s = max(0.05, count / 2000)

    def attend(self, serve: Serve, lead: Callable[[Roster], None], may_rejoin: bool = True) -> None:
        """Serve until a meeting with this node has ended. As its leader, also call `lead`."""
        for number in itertools.count():
            folder = self._root / str(number)
            for name in ("present", "orders"):
                (folder / name).mkdir(parents=True, exist_ok=True)
            if _END in _names_in(folder):
                continue
            try:
                (folder / "present" / self._node).touch(exist_ok=False)
            except FileExistsError:  # its job was killed, and has started again
                continue
            try:
                (folder / "leader").mkdir()
            except FileExistsError:
                if self._follow(folder, serve):
                    break
                if not may_rejoin:
                    raise SystemFailure("The leading node died, or left this one out.") from None
                continue
            outcome = Future[None]()
            threading.Thread(target=self._lead, args=[folder, lead, outcome], daemon=True).start()
            self._follow(folder, serve)
            self._tidy(folder)
            outcome.result()
            break

    def _lead(self, folder: Path, lead: Callable[[Roster], None], outcome: Future[None]) -> None:
        threading.Thread(target=_beat, args=[folder / "orders", outcome], daemon=True).start()
        try:
            roster = Roster(folder, self._gather(folder / "present"), self._poll_s)
            try:
                lead(roster)
            finally:
                (folder / _END).touch()
                roster.end()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def _tidy(self, folder: Path) -> None:
        """Remove the orders and answers, unless a node may still need them."""
        deadline = time.monotonic() + _LEAVING_S
        while _names_in(folder / "present"):
            if time.monotonic() > deadline:
                return
            time.sleep(self._poll_s)
        shutil.rmtree(folder / "answers", ignore_errors=True)
        for order in (folder / "orders").glob("[0-9]*"):
            order.unlink()

    def _gather(self, folder: Path) -> list[str]:
        present: set[str] = set()
        deadline = time.monotonic() + self._patience_s
        while len(present) < self._count and time.monotonic() < deadline:
            time.sleep(self._poll_s)
            if new := _names_in(folder) - present:
                present |= new
                deadline = time.monotonic() + self._patience_s
        return sorted(present)

    def _follow(self, folder: Path, serve: Serve) -> bool:
        """Carry out orders. Return False if the leader falls silent, or ends without this node."""
        orders = folder / "orders"
        names: set[str] = set()
        for number in map(str, itertools.count()):
            heard_at = time.monotonic()
            while number not in names:
                if time.monotonic() > heard_at + _SILENCE_S:
                    return False
                time.sleep(self._poll_s)
                before, names = names, _names_in(orders)
                if names != before:
                    heard_at = time.monotonic()
            nodes, task, arguments = _read(orders / number)
            if task == _END:
                (folder / "present" / self._node).unlink()
                return self._node in nodes
            if self._node in nodes:
                _write(folder / "answers" / number / self._node, serve(task, arguments))
        raise AssertionError


def _beat(folder: Path, outcome: Future[None]) -> None:
    """Show that the leader is alive, by renaming a file."""
    path = folder / "beat-0"
    path.touch()
    for number in itertools.count(1):
        time.sleep(_BEAT_S)
        if outcome.done():
            return
        path = path.rename(folder / f"beat-{number}")


def _names_in(folder: Path) -> set[str]:
    # A listing, since NFS remembers for a while that a single file does not exist.
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")}


def _write(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value))


def _read(path: Path) -> Any:
    return json.loads(path.read_text())

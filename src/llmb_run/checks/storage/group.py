"""The nodes that still work on one path, as the leader sees them, and what became of the others."""

import errno
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llmb_run.checks.readers.mounts import is_network_type
from llmb_run.checks.storage.meeting import Roster
from llmb_run.checks.storage.stream import Done, Mount
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.storage import ABSENT, ANSWER, MOUNT, UNTESTED
from llmb_run.topology.hostlist import in_order, some_nodes

# Is told the kind of a problem, the nodes that have it, and what it is.
OnProblem = Callable[[str, Sequence[str], str], None]
# Gives the arguments of a task for one stream of one node.
_Arguments = Callable[[str, int], Sequence[object]]
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# If every node gets one of these at first, the path is wrong and the cluster is not.
_WRONG_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.EROFS, errno.ELOOP)


class PathGroup:
    """Sets a path up on all nodes, and runs tasks on it. A node with a problem drops out."""

    def __init__(
        self, roster: Roster, path: str, streams: int, timeout_s: float, on_problem: OnProblem
    ) -> None:
        self.path = path
        self.streams = streams
        self.nodes = in_order(roster.nodes)
        self.mounts: dict[str, Mount] = {}
        self.is_shared = False
        # From the last order to its last answer.
        self.last_task_s = 0.0
        self._roster = roster
        self._timeout_s = timeout_s
        self._on_problem = on_problem
        self._writer_for: dict[str, str] = {}
        # By node: how often it has written its files, and their sizes.
        self._generations = dict.fromkeys(self.nodes, 0)
        self._sizes: dict[str, list[int]] = {}

    def set_up(self, block_bytes: int) -> None:
        """Find out what each node has at the path, and give each a neighbour's files to read."""
        self._block_bytes = block_bytes
        token = secrets.token_hex(4)
        arguments = (self.path, token, self.streams, block_bytes)
        self._roster.ask(self.nodes, "open", *arguments, within_s=self._timeout_s)
        answers = self._ask(self.nodes, "create")
        numbers = {answer.get("errno") for answer in answers.values()}
        if answers and numbers.issubset(_WRONG_PATH):
            kind = ABSENT if numbers == {errno.ENOENT} else UNTESTED
            self.drop(kind, self.nodes, _problem_in(next(iter(answers.values())))[1])
        self.mounts = {node: Mount(*own[0]) for node, own in self._results(answers).items()}
        self._find_strays()
        ring = self.nodes[-1:] + self.nodes[:-1] if self.is_shared else self.nodes
        self._writer_for = dict(zip(self.nodes, ring, strict=True))

    def remove_names(self) -> bool:
        """Unlink the open files. Return False if they must keep their names to be shared."""
        is_cached = any(not own.is_direct or "fuse" in own.type for own in self.mounts.values())
        if self.is_shared and is_cached and len(self.nodes) > 1:
            return False
        steps: dict[str, _Arguments] = {
            "hold": lambda node, _: [self._writer_for[node]],
            "unlink": lambda *_: [],
            "write": lambda *_: [0, 0, 1],
            "read": lambda node, _: [self.writer_for(node), 0, self._block_bytes, 0],
        }
        for task, arguments in steps.items():
            answers = self._ask(self.nodes, task, 0, arguments)
            # An error here may only mean that the file system does not allow this.
            refused = {node for node, own in answers.items() if "errno" in own}
            self._results({node: answers[node] for node in answers.keys() - refused})
            if refused or (task == "read" and any(map(_wrong_in, answers.values()))):
                self.run(self.nodes, "release")
                return False
        return True

    def writer_for(self, reader: str) -> str:
        """Return the node whose files this one reads: its neighbour, while that still works."""
        writer = self._writer_for[reader]
        return writer if writer in self.nodes else reader

    def write(self, nodes: Sequence[str], seconds: float, blocks: int) -> dict[str, list[Done]]:
        ready = list(self.run(nodes, "empty"))
        for node in ready:
            self._generations[node] += 1
        done = self.timed(
            ready, "write", seconds, lambda node, _: [self._generations[node], seconds, blocks]
        )
        self._sizes |= {node: [item.amount for item in own] for node, own in done.items()}
        return done

    def read(self, nodes: Sequence[str], seconds: float) -> dict[str, list[Done]]:
        done = self.timed(nodes, "read", seconds, self._reading(seconds))
        self.blame_wrong(done, "block", lambda own: self._ask(own, "read", *self._again(seconds)))
        return done

    def blame_wrong(
        self,
        done: Mapping[str, Sequence[Done]],
        unit: str,
        read_own: Callable[[Sequence[str]], Mapping[str, Any]] | None = None,
    ) -> None:
        """Blame wrong data on its writer if that reads it wrong too, and else on its reader."""
        wrong = {node: count for node, own in done.items() if (count := sum(x.wrong for x in own))}
        writers = {reader: self.writer_for(reader) for reader in wrong}
        again = read_own(in_order(set(writers.values()))) if wrong and read_own else {}
        for reader, writer in writers.items():
            if _wrong_in(again.get(writer, {})) or writer == reader:
                self.drop(ANSWER, [writer], f"gave back wrong data for {wrong[reader]} {unit}(s)")
            else:
                text = f"gave wrong data for {wrong[reader]} {unit}(s) that {writer} had written"
                self.drop(ANSWER, [reader], text)

    def timed(
        self, nodes: Sequence[str], task: str, seconds: float, arguments: _Arguments
    ) -> dict[str, list[Done]]:
        results = self.run(nodes, task, seconds, arguments)
        return {node: [Done(*item) for item in own] for node, own in results.items()}

    def run(
        self,
        nodes: Sequence[str],
        task: str,
        seconds: float = 0,
        arguments: _Arguments = lambda *_: [],
    ) -> dict[str, list[Any]]:
        """Run a task in every stream of these nodes, and return the results of those that work."""
        answers = self._ask(nodes, task, seconds, arguments)
        if any("hung_s" in answer for answer in answers.values()):
            # If the file system has hung for all, do not wait for each in its turn.
            others = [node for node in self.nodes if node not in answers]
            self._results(answers | self._ask(others, "probe"))
        return self._results(answers)

    def drop(self, kind: str, nodes: Sequence[str], text: str) -> None:
        gone = set(nodes).intersection(self.nodes)
        if gone:
            self._on_problem(kind, in_order(gone), text)
            self.nodes = [node for node in self.nodes if node not in gone]

    def close(self) -> None:
        self._roster.ask(self._roster.nodes, "close", within_s=self._timeout_s)

    def _ask(
        self,
        nodes: Sequence[str],
        task: str,
        seconds: float = 0,
        arguments: _Arguments = lambda *_: [],
    ) -> dict[str, Any]:
        working = set(self.nodes)
        calls = {
            node: [arguments(node, stream) for stream in range(self.streams)]
            for node in nodes
            if node in working
        }
        within_s = seconds + self._timeout_s
        began = time.monotonic()
        answers = self._roster.ask(list(calls), "run", task, seconds, calls, within_s=within_s)
        self.last_task_s = time.monotonic() - began
        self.drop(UNTESTED, list(calls.keys() - answers.keys()), "got no answer from the node")
        return answers

    def _results(self, answers: Mapping[str, Any]) -> dict[str, list[Any]]:
        problems = {node: _problem_in(own) for node, own in answers.items() if "results" not in own}
        for nodes in grouped(problems, problems.get):
            kind, text = problems[nodes[0]]
            self.drop(kind, nodes, text)
        return {node: own["results"] for node, own in answers.items() if "results" in own}

    def _reading(self, seconds: float) -> _Arguments:
        return lambda node, stream: self._file_of(self.writer_for(node), stream, seconds)

    def _again(self, seconds: float) -> tuple[float, _Arguments]:
        """A writer gets longer, so that it reaches the block that its reader found wrong."""
        return 2 * seconds, lambda node, stream: self._file_of(node, stream, 2 * seconds)

    def _file_of(self, writer: str, stream: int, seconds: float) -> list[object]:
        return [writer, self._generations[writer], self._sizes[writer][stream], seconds]

    def _find_strays(self) -> None:
        """Drop the nodes that have another file system at the path than the rest."""
        count = len(self.nodes)
        seen = self.run(self.nodes, "look", 5, lambda node, _: [count, self.mounts[node].type])
        mounts = self.mounts
        groups = grouped(seen, lambda node: seen[node][0])
        # If most nodes have lost a mount, those that have it are still the right ones.
        main = max(
            groups, key=lambda own: (len(own), is_network_type(mounts[own[0]].type)), default=[]
        )
        if not main:
            return
        is_network = is_network_type(mounts[main[0]].type)
        self.is_shared = len(main) > 1 or (
            is_network and sum(is_network_type(mounts[node].type) for node in seen) == 1
        )
        if not self.is_shared:
            # A disk that is not mounted leaves its folder on the one above.
            by_point = grouped(seen, lambda node: mounts[node].point)
            main = max(by_point, key=lambda own: len(mounts[own[0]].point))
            main = main if 2 * len(main) >= len(seen) else list(seen)
        usual = mounts[main[0]]
        others = seen.keys() - set(main)
        for nodes in grouped(others, lambda node: mounts[node][:2]):
            own = mounts[nodes[0]]
            text = (
                f"is another file system than on {some_nodes(main)}: {own.type} at {own.point}, "
                f"where the others have {usual.type} at {usual.point}"
            )
            self.drop(MOUNT, nodes, text)


def _wrong_in(answer: Mapping[str, Any]) -> bool:
    return any(Done(*item).wrong for item in answer.get("results", ()))


def _problem_in(answer: Mapping[str, Any]) -> tuple[str, str]:
    """Return the kind of problem in a node's answer, and what it says about the path."""
    if "hung_s" in answer:
        return MOUNT, "has hung: it did not answer in time"
    if "crash" in answer:
        return UNTESTED, f"could not be tested ({answer['crash']})"
    if answer["errno"] in _FULL:
        return UNTESTED, f"is full ({answer['text']})"
    if answer["errno"] == errno.ENOENT:
        return MOUNT, "is missing"
    return MOUNT, f"cannot be used ({answer['text']})"

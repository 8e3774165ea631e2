"""How a job's pods start together and learn when one ends. Each connects to pod 0.

A pod says `hello`, and pod 0 answers `go` once all have. Pod 0 then passes on any `failure`, and
sends its `output` to pod 1. Either side leaves with `end`, which the other answers with `bye`.
"""

import socket
import time
from collections import deque
from collections.abc import Sequence

from llmb_run.contract.records.events import ECHO_PREFIX

# The pod that keeps a copy of pod 0's events, and how many of pod 0's other lines it keeps.
_KEEPER = 1
_KEPT_LINES = 200
_RETRY_S = 1
# How long a node may be silent before its pod counts as gone. A busy node's kernel still answers.
_SILENCE_S = 120
_PROBE_S = 10
_CLOSING_S = 5

Message = tuple[str, str]


class Peers:
    """The other pods of a job. This base class is for a pod that has none."""

    def __init__(self) -> None:
        # What happened to the first pod that failed.
        self.failure: str | None = None
        self.first_pod_has_ended = False

    def all_are_up(self) -> bool:
        """Check whether all pods are up."""
        return True

    def missing(self) -> str:
        """Describe the pods that are not up yet."""
        return ""

    def poll(self, output: Sequence[str]) -> None:
        """Update `failure` and `first_pod_has_ended`. `output` is this pod's new output."""

    def leave(self, failure: str | None, is_being_deleted: bool) -> None:
        """Tell the others how this pod ends."""


class FirstPod(Peers):
    """Pod 0's side."""

    def __init__(self, job: str, port: int, count: int) -> None:
        super().__init__()
        self._job = job
        self._others = {str(number) for number in range(1, count)}
        both = socket.has_dualstack_ipv6()
        self._listener = socket.create_server(
            ("", port),
            family=socket.AF_INET6 if both else socket.AF_INET,
            backlog=max(count, 128),
            dualstack_ipv6=both,
        )
        self._listener.setblocking(False)
        self._connections: list[Link] = []
        self._links: dict[str, Link] = {}

    def all_are_up(self) -> bool:
        self._accept_connections()
        for link in self._connections:
            for kind, text in link.exchange():
                job, _, number = text.partition(" ")
                if kind == "hello" and job == self._job and number in self._others:
                    self._links[number] = link
        # Until the start, a pod may be replaced.
        self._connections = [link for link in self._connections if link.is_open]
        self._links = {number: link for number, link in self._links.items() if link.is_open}
        if self._links.keys() != self._others:
            return False
        self._listener.close()
        self._broadcast("go")
        return True

    def missing(self) -> str:
        return "pod " + ", ".join(sorted(self._others - self._links.keys(), key=int))

    def poll(self, output: Sequence[str]) -> None:
        if keeper := self._links.get(str(_KEEPER)):
            for line in output:
                keeper.send("output", line)
        for number, link in list(self._links.items()):
            for kind, text in link.exchange():
                if kind == "failure":
                    self._broadcast_failure(text)
                elif kind == "end":
                    link.send("bye")
                    link.exchange()
                    del self._links[number]
            if number in self._links and not link.is_open:
                self._broadcast_failure(f"pod {number} is gone")

    def leave(self, failure: str | None, is_being_deleted: bool) -> None:
        if failure:
            self._broadcast_failure(failure)
        _say_goodbye(list(self._links.values()), "deleted" if is_being_deleted else "")

    def _accept_connections(self) -> None:
        try:
            while True:
                self._connections.append(Link(self._listener.accept()[0]))
        except (BlockingIOError, ConnectionError):
            return

    def _broadcast_failure(self, failure: str) -> None:
        if self.failure is None:
            self.failure = failure
            self._broadcast("failure", failure)

    def _broadcast(self, kind: str, text: str = "") -> None:
        for link in self._links.values():
            link.send(kind, text)


class OtherPod(Peers):
    """The side of every pod but the first."""

    def __init__(self, job: str, address: tuple[str, int], number: int, max_wait_s: float) -> None:
        super().__init__()
        self._hello = f"{job} {number}"
        self._address = address
        self._is_keeper = number == _KEEPER
        self._max_wait_s = max_wait_s
        self._link: Link | None = None
        self._may_go = False
        self._first_log_stays = False
        self._events: list[str] = []
        self._last_lines: deque[str] = deque(maxlen=_KEPT_LINES)

    def all_are_up(self) -> bool:
        if self._link is None or not self._link.is_open:
            try:
                self._link = Link(socket.create_connection(self._address, _RETRY_S))
            except OSError:  # pod 0 has no address yet, or does not listen yet
                time.sleep(_RETRY_S)
                return False
            self._link.send("hello", self._hello)
        self.poll([])
        return self._may_go

    def missing(self) -> str:
        if self._link and self._link.is_open:
            return "the other pods"
        return f"pod 0 ({self._address[0]}, port {self._address[1]})"

    def poll(self, output: Sequence[str]) -> None:
        if self._link is None:
            return
        for kind, text in self._link.exchange():
            if kind == "go":
                self._may_go = True
            elif kind == "output":
                (self._events if ECHO_PREFIX in text else self._last_lines).append(text)
            elif kind == "failure":
                self.failure = self.failure or text
            elif kind == "end":
                self.first_pod_has_ended = True
                self._first_log_stays = text != "deleted"
                self._link.send("bye")
        if self._may_go and not self._link.is_open and not self.first_pod_has_ended:
            self.first_pod_has_ended = True
            self.failure = self.failure or "pod 0 is gone"

    def leave(self, failure: str | None, is_being_deleted: bool) -> None:
        if self._link is None:
            return
        if failure:
            self._link.send("failure", failure)
        if self._is_keeper and (failure or self.failure) and not is_being_deleted:
            self._save_first_log()
        _say_goodbye([self._link], "")

    def _save_first_log(self) -> None:
        """Print the copy of pod 0's output, unless that pod ends in a way that keeps its log."""
        deadline = time.monotonic() + self._max_wait_s
        while not self.first_pod_has_ended and time.monotonic() < deadline:
            self.poll([])
            time.sleep(0.1)
        if not self._first_log_stays:
            heading = "llmb-run: The log of pod 0 may be lost. Its last lines were:"
            print(heading, *self._last_lines, *self._events, sep="\n", flush=True)


class Link:
    """Sends and receives messages. Each is one word for its kind, followed by any text."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_S * 1000)
        self._socket = connection
        self._unsent = bytearray()
        self._received = bytearray()
        self.is_open = True

    def send(self, kind: str, text: str = "") -> None:
        """Queue a message for the next `exchange`."""
        if self.is_open:
            self._unsent += f"{kind} {text}\n".encode()

    def exchange(self) -> list[Message]:
        """Send what can be sent without blocking, and return the messages that have arrived."""
        self._receive()
        self._flush()
        *lines, self._received = self._received.split(b"\n")
        parts = (line.decode(errors="replace").partition(" ") for line in lines)
        return [(kind, text) for kind, _, text in parts]

    def _receive(self) -> None:
        try:
            while self.is_open and (data := self._socket.recv(65536)):
                self._received += data
        except BlockingIOError:
            return
        except OSError:
            pass  # reset or timed out, so treat it as closed
        self.is_open = False
        self._socket.close()

    def _flush(self) -> None:
        try:
            while self.is_open and self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except OSError:
            return  # full for now, or broken, which the next read will show


def _say_goodbye(links: list[Link], text: str) -> None:
    """Send `end`, and give the other sides a moment to answer or hang up."""
    for link in links:
        link.send("end", text)
    deadline = time.monotonic() + _CLOSING_S
    while links and time.monotonic() < deadline:
        links = [link for link in links if ("bye", "") not in link.exchange() and link.is_open]
        time.sleep(0.05)

"""A non-blocking connection between two pods, which carries one-line messages."""

import socket
import time

# How long a node may be silent before its pod counts as gone. A busy node's kernel still answers.
_SILENCE_S = 120
_PROBE_S = 10
_CLOSING_S = 5

Message = tuple[str, str]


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


def say_goodbye(links: list[Link], text: str) -> None:
    """Send `end`, and give the other sides a moment to answer or hang up."""
    for link in links:
        link.send("end", text)
    deadline = time.monotonic() + _CLOSING_S
    while links and time.monotonic() < deadline:
        links = [link for link in links if ("bye", "") not in link.exchange() and link.is_open]
        time.sleep(0.05)

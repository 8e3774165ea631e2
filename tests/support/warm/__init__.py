"""Starting ranks and commands by a fork, from a process that has their libraries loaded.

Importing torch takes several times as long as a tiny job. So `site/sitecustomize.py` has a new
Python hand its command line, variables and files to `fork_server.py`, and stand in for the fork:
it passes signals on, and ends as the fork does. torchrun, srun and the job scripts run unchanged.

A fork is no child of whatever started it, and shares its hash seed with the others. A test of
signals or of start-up therefore adds `COLD` to its variables.
"""

import contextlib
import json
import os
import re
import socket
import socketserver
import subprocess
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path

HERE = Path(__file__).resolve().parent
ADDRESS = "WARM_ADDRESS"
COLD = {ADDRESS: ""}
# Ranks start warm unless they are told not to, and `llmb-run` itself only with this.
WARM_COMMAND = {"WARM_COMMAND": "1"}
_LIBRARIES = {"WARM_LIBRARIES": sysconfig.get_path("purelib")}


def warm_variables():
    """What a process with an environment of its own needs to start warm, from the usual servers."""
    needed = "(WARM|G?OMP|TORCHINDUCTOR|TRITON|LC)_.*|LANG|PYTHONPATH|HF_HOME|HF_HUB_DISABLE_.*"
    return {name: value for name, value in os.environ.items() if re.fullmatch(needed, name)}


def cold_at_first(folder):
    """Variables for a job that is requeued, and a function that makes its later starts warm."""
    link = folder / "warm"
    return {ADDRESS: str(link)}, lambda: link.symlink_to(os.environ.get(ADDRESS) or "none")


class _Directory(socketserver.UnixStreamServer):
    """Tells a client the address of the fork server for its needs, which it starts on first use."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(str(folder / "directory"), None)
        self.folder = folder
        self.servers = {}
        self.env = {
            name: value for name, value in os.environ.items() if name in ("PATH", "HOME", "TMPDIR")
        } | _LIBRARIES

    def finish_request(self, request, client_address):
        with contextlib.suppress(ConnectionError), request.makefile() as lines:
            if needs := lines.readline():
                if needs not in self.servers:
                    self.servers[needs] = self._start(**json.loads(needs))
                request.sendall(self.servers[needs][0].encode())

    def _start(self, python, kind, variables):
        address = str(self.folder / str(len(self.servers)))
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen(128)
            # It ends when its input does, so it does not outlive us even if we are killed.
            return address, subprocess.Popen(
                [python, HERE / "fork_server.py", kind, str(listener.fileno())],
                env=self.env | variables | {"OMP_NUM_THREADS": "1"},
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=sys.__stderr__,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )


@contextlib.contextmanager
def warm_starts():
    """Within it, this process's descendants start warm."""
    with tempfile.TemporaryDirectory(prefix="warm-") as folder, _Directory(Path(folder)) as server:
        os.environ |= {ADDRESS: server.server_address} | _LIBRARIES
        paths = [os.environ.get("PYTHONPATH"), str(HERE / "site")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            for _, process in server.servers.values():
                process.communicate()

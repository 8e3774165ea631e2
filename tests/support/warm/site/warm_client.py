"""Hands a new Python's work to a fork server. Every Python of the tests imports it."""

import gc
import os
import sys

# The libraries read these variables when they are imported, so each set of values has its server.
_OF_PYTHON = r"LD_.*|LANG|LC_.*|PYTHON(?!PATH|UNBUFFERED).*"
_OF_TORCH = rf"{_OF_PYTHON}|(CUDA|GOMP|PYTORCH|TRITON|TORCH(?!_?ELASTIC|_NCCL)[A-Z]*)_.*"
_READ_AT_IMPORT = {
    "command": _OF_PYTHON,
    "torch": _OF_TORCH,
    "compiler": _OF_TORCH,
    "transformers": rf"{_OF_TORCH}|(HF|TRANSFORMERS|USE|XDG_CACHE)_(?!TOKEN).*",
}


def hand_over(kind=None):
    """Return if this Python must do its own work. Otherwise, exit as the fork does."""
    address = os.environ.get("WARM_ADDRESS")
    words = sys.orig_argv[1:]
    is_unbuffered = words[:1] == ["-u"]
    words = words[is_unbuffered:]
    kind = kind or _kind_of(words)
    if kind and address and os.access(address, os.W_OK):
        _exit_as(_run_in_a_fork(_server_for(kind, address), words, is_unbuffered))
    # A quarter of the time to import torch would go into collecting no garbage.
    gc.set_threshold(100_000)


def _kind_of(words):
    if words[:2] == ["-m", "torch.distributed.run"]:
        return "torch"
    if not words or words[0].startswith("-"):
        return None
    if words[0].endswith("/llmb-run"):
        return "command" if os.environ.get("WARM_COMMAND") else None
    if not words[0].endswith(".py") or not os.path.isfile(words[0]):
        return None
    with open(words[0], "rb") as script:
        source = script.read()
    import re

    if not re.search(rb"import torch|llmb_run\.(train|checks\.node)", source):
        return None
    if re.search(rb"finetune|transformers", source + os.fsencode(" ".join(words))):
        return "transformers"
    return "torch"


def _server_for(kind, address):
    import json
    import re
    import socket

    pattern = re.compile(_READ_AT_IMPORT[kind])
    variables = {name: value for name, value in os.environ.items() if pattern.fullmatch(name)}
    # Such a folder may hide a library or patch it. A run's snapshot has only our own code.
    paths = os.environ["PYTHONPATH"].split(os.pathsep)
    variables["PYTHONPATH"] = os.pathsep.join(
        dict.fromkeys(
            path for path in paths if kind == "command" or not os.path.isdir(f"{path}/llmb_run")
        )
    )
    needs = {"python": sys.executable, "kind": kind, "variables": variables}
    with socket.socket(socket.AF_UNIX) as directory:
        directory.connect(address)
        directory.sendall(json.dumps(needs, sort_keys=True).encode() + b"\n")
        return directory.recv(4096).decode()


def _run_in_a_fork(address, words, is_unbuffered):
    """Return the fork's exit code, which is negative for a signal."""
    import json
    import signal
    import socket

    request = {
        "pid": os.getpid(),
        "words": words,
        "path": sys.path,
        "env": dict(os.environ),
        "umask": os.umask(0),
        "is_unbuffered": is_unbuffered or bool(os.environ.get("PYTHONUNBUFFERED")),
    }
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
    pid = int(server.recv(64) or sys.exit("The fork server has ended."))

    def pass_on(number, frame):
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            pass

    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2"):
        signal.signal(signal.Signals[f"SIG{name}"], pass_on)
    return int(server.recv(64) or -signal.SIGKILL)


def _exit_as(code):
    import signal

    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)

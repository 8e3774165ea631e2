"""Imports the libraries once, and forks for each client. Usage: fork_server.py KIND SOCKET_FD"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import json
import logging
import os
import pkgutil
import resource
import runpy
import select
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[3] / "src"
TORCH = [
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.run",
    "torch.distributed.tensor.parallel",
    "yaml",
]
TRANSFORMERS = [
    "peft",
    "transformers.generation",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]


def load(kind):
    if kind == "command":
        from llmb_run.cli import commands

        names = [
            item.name for item in pkgutil.iter_modules(commands.__path__, "llmb_run.cli.commands.")
        ]
    else:
        # It configures the libraries. A rank imports it again, from its own snapshot.
        sys.path.insert(0, str(SOURCE))
        importlib.import_module("llmb_run.train")
        for name in [name for name in sys.modules if name.startswith("llmb_run")]:
            del sys.modules[name]
        names = TORCH + TRANSFORMERS * (kind == "transformers")
    for name in names:
        importlib.import_module(name)
    if kind == "compiler":
        # Each hashes its library's files, once for the process.
        importlib.import_module("torch._inductor.compile_fx")
        importlib.import_module("torch._inductor.codecache").torch_key()
        importlib.import_module("triton.runtime.cache").triton_key()


def serve(listener):
    """Return, in each fork, its client's request and standard streams."""
    clients = {}
    wake_up, on_signal = socket.socketpair()
    on_signal.setblocking(False)
    signal.set_wakeup_fd(on_signal.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = select.select([sys.stdin, listener, wake_up, *clients.values()], [], [])[0]
        if wake_up in ready:
            wake_up.recv(4096)
        for pid, client in list(clients.items()):
            # A client never sends a second message, so this one was killed.
            if client in ready or sys.stdin in ready:
                kill_with_descendants(pid)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with clients.pop(pid), contextlib.suppress(ConnectionError):
                    client.send(b"%d" % os.waitstatus_to_exitcode(status))
        if sys.stdin in ready:
            os._exit(0)
        if listener in ready:
            client = listener.accept()[0]
            message, streams, *_ = socket.recv_fds(client, 2**20, 3)
            if not message:
                continue
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (listener, wake_up, on_signal, client, *clients.values()):
                    each.close()
                return json.loads(message), streams
            clients[pid] = client
            for stream in streams:
                os.close(stream)
            with contextlib.suppress(ConnectionError):
                client.send(b"%d" % pid)


def kill_with_descendants(pid):
    """As Slurm does at the end of a job. It knows only the client."""
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            stat = (folder / "stat").read_text()
            parents[int(folder.name)] = int(stat.rpartition(")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
        with contextlib.suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)


def move_to_the_node_of(pid):
    """A test cluster's node has its own namespaces and, in the fault lab, control groups."""
    theirs, ours = Path(f"/proc/{pid}"), Path("/proc/self")
    groups = [set((each / "cgroup").read_text().splitlines()) for each in (theirs, ours)]
    for line in groups[0] - groups[1]:
        _, controller, group = line.split(":", 2)
        Path(f"/sys/fs/cgroup/{controller}{group}/cgroup.procs").write_text("0")
    libc = ctypes.CDLL(None, use_errno=True)
    for name in ("ns/uts", "ns/net", "ns/mnt"):
        if not (theirs / name).samefile(ours / name):
            with (theirs / name).open() as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
    os.chdir(theirs / "cwd")
    os.sched_setaffinity(0, os.sched_getaffinity(pid))
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.prlimit(pid, resource.RLIMIT_NOFILE))


def reopened(stream, is_unbuffered):
    """A stream remembers what kind of file it began with."""
    raw = io.FileIO(stream.fileno(), "w", closefd=False)
    binary = raw if is_unbuffered else io.BufferedWriter(raw)
    return io.TextIOWrapper(binary, stream.encoding, stream.errors, write_through=is_unbuffered)


def take_over(request, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.setsid()
    move_to_the_node_of(request["pid"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.stdout = reopened(sys.stdout, request["is_unbuffered"])
    sys.stderr = reopened(sys.stderr, is_unbuffered=True)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", os.cpu_count())))
        # Otherwise, ranks that forgot to seed would still agree.
        torch.default_generator.seed()
        sys.modules["numpy"].random.seed()


def run(words, path):
    importlib.invalidate_caches()
    if words[0] == "-m":
        sys.path[:], sys.argv = [str(Path.cwd()), *path], words[1:]
        del sys.modules[words[1]]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[:], sys.argv = [str(Path(words[0]).resolve().parent), *path], words
        runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")


@contextlib.contextmanager
def quick_exit():
    """Exit as Python does, but without unloading torch, which takes longer than a tiny job."""
    code = 0
    try:
        yield
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        code = traceback.format_exc().rstrip()
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    del sys.path[0]
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # as a rank does
    gc.disable()
    load(sys.argv[1])
    gc.freeze()
    gc.enable()
    request, streams = serve(socket.socket(fileno=int(sys.argv[2])))
    take_over(request, streams)
    with quick_exit() if "torch" in sys.modules else contextlib.nullcontext():
        run(request["words"], request["path"])

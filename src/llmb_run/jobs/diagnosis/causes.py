"""The causes that a diagnosis can report, and the error messages that indicate each."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from llmb_run.topology.hostlist import compress

_MAX_PAIRS_NAMED = 3


@dataclass(frozen=True)
class Cause:
    """Why a job failed, what to do about it, and the log lines that show it."""

    summary: str
    advice: str
    lines: tuple[str, ...] = ()

    def is_any(self, *others: "Cause") -> bool:
        """Whether this is one of these causes, ignoring the advice and lines for this run."""
        return any(self.summary == other.summary for other in others)


UNKNOWN = Cause(
    "unknown", "The log does not say what ended the job. Read it with `llmb-run jobs log`."
)

TIME = Cause(
    "time limit", "Raise time_limit, or set checkpoint_interval and use `llmb-run jobs resume`."
)
NODE = Cause(
    "node failure", "Ask the administrator about the node, and leave it out with --exclude."
)
PREEMPTED = Cause("preempted", "Set checkpoint_interval, so that a requeued job continues.")
CANCELLED = Cause("cancelled", "`llmb-run jobs resume` continues it.")
REQUEUES = Cause("requeued too often", "Raise max_requeues, or use `llmb-run jobs resume`.")

HOST_MEMORY = Cause(
    "out of memory",
    "The host ran out of memory, not the GPU. Raise `memory`, or put fewer ranks on a node.",
)
MEMORY = Cause(
    "out of memory",
    "Lower batch_size or seq_len, or raise recompute_layers. For host memory, raise `memory`.",
)
SHARED_MEMORY = Cause(
    "full /dev/shm",
    "The node or the container has too little shared memory. Give it a larger /dev/shm, or remove "
    "what earlier jobs left there.",
)
DISK = Cause("full disk", "Free some space where the job was writing.")
DISK_OF_RUN = Cause(
    "full disk",
    "The job could not write to its own directory, so its log may be cut short. Free some space in "
    "the install, or check your quota there.",
)
QUOTA = Cause(
    "disk quota exceeded",
    "Delete some of your files on that file system, or ask for a larger space or inode quota.",
)
READ_ONLY = Cause(
    "read-only file system",
    "Point that path at a writable folder. In a container it must be under a writable mount: "
    "check variables such as TRITON_CACHE_DIR and TMPDIR that the job inherits.",
)

IMAGE_PULL = Cause(
    "image pull", "Check the image's name, and the registry's line in enroot's .credentials."
)
IMAGE_MISSING = Cause(
    "missing image",
    "The nodes found no usable image file at that path. Run `llmb-install` for the workload, or "
    "correct the path.",
)
IMAGE_SPACE = Cause(
    "full disk",
    "The node has no room to unpack the image. Ask the administrator about enroot's data, cache "
    "and temporary folders and Pyxis's runtime_path.",
)
MOUNT = Cause(
    "container did not start", "Check that the source of every mount exists on the nodes."
)
CONTAINER = Cause("container did not start", "The container runtime's message says why.")

MODULE = Cause(
    "missing module", "Install it in the job's environment or image; `llmb-run doctor` checks them."
)
GPU = Cause(
    "GPU or driver fault",
    "Check the GPU request, and run nvidia-smi or amd-smi in a job on that node.",
)
LOST_RANK = Cause("a rank hung or died", "Check that node, and leave it out with --exclude.")
NCCL = Cause(
    "NCCL time-out or error",
    "Run again with --env NCCL_DEBUG=INFO, and check the fabric with `llmb-run accept`.",
)
RENDEZVOUS = Cause(
    "rendezvous time-out",
    "The nodes cannot reach the first node by its name. Set master_addr in the config.",
)
LAUNCH = Cause(
    "task launch failed",
    "srun could not start the job there. Ask the administrator to check slurmd and the node's "
    "network, including its MTU, and leave the node out with --exclude.",
)
UNREACHABLE = Cause(
    "connection timed out",
    "Check the link, the routes and any firewall between these addresses. `llmb-run accept` tests "
    "the fabric.",
)
OUR_ERROR = Cause("the trainer stopped with an error", "Its message says what to do.")
EXCEPTION = Cause("an exception", "`llmb-run jobs log` shows its traceback.")

_NO_SPACE = r"No space left on device"
_IN_RUNTIME = r"(pyxis: |^FATAL: ).*"
_FAILED_LAUNCH = r"Task launch for \S+ failed on node ([^\s:]+)"
# Gloo's wording.
_TIMED_OUT_CONNECTION = r"local=\[([^\]]+)\].*?remote=\[([^\]]+)\].*Connection timed out"
# Matched against the text of one error. The first match wins, so specific patterns come first.
_WORDINGS = [
    (r"DUE TO TIME LIMIT", TIME),
    (r"DUE TO NODE FAILURE|Node failure on", NODE),
    (r"DUE TO PREEMPTION", PREEMPTED),
    (r"requeued more often than", REQUEUES),
    (
        r"Detected \d+ oom[-_]kill event|OOM[ ]?[Kk]illed|tasks? [\d,-]+: Out Of Memory|"
        r"Exceeded job memory limit|can't allocate memory|std::bad_alloc|^MemoryError",
        HOST_MEMORY,
    ),
    (
        rf"(/dev/shm|shared memory|</torch_\d+_).*({_NO_SPACE}|Cannot allocate memory)|"
        rf"{_NO_SPACE}.*/dev/shm|(out of|insufficient) shared memory(?! for)|"
        r"(failed to extend|[Nn]ot enough space \w+) /dev/shm",
        SHARED_MEMORY,
    ),
    (r"out of memory|OutOfMemoryError|CU\w+_STATUS_ALLOC_FAILED|Failed to CUDA calloc", MEMORY),
    (r"Disk quota exceeded", QUOTA),
    (r"Read-only file system", READ_ONLY),
    (_IN_RUNTIME + f"(?i:{_NO_SPACE})", IMAGE_SPACE),
    (_NO_SPACE, DISK),
    (
        r"basic_ios::clear: iostream error|PytorchStreamWriter failed writing",
        Cause("a write failed", "torch does not say why. Check the disk's space and your quota."),
    ),
    (
        r"GatedRepoError|gated (repo|model|dataset)|Access to model .* is restricted",
        Cause(
            "gated model",
            "Accept the model's licence on the hub, and set HF_TOKEN under `environment`.",
        ),
    ),
    (
        r"pyxis: +\[ERROR\] (No such file or directory|Invalid image format): |"
        r"^FATAL: .*could not open image",
        IMAGE_MISSING,
    ),
    (
        r"pyxis: (failed to import|importer .* (failed|terminated))|ErrImagePull|ImagePullBackOff|"
        r"pyxis: +\[ERROR\] URL .* returned error code|^FATAL: .*(image|docker://)",
        IMAGE_PULL,
    ),
    (_IN_RUNTIME + r"(failed to mount|source path does not exist|mount source)", MOUNT),
    (r"pyxis: +nvidia-container-cli: .*(driver|nvml|device) error", GPU),
    (r"error: pyxis: |pyxis: (couldn't|failed to) |^FATAL: .*container", CONTAINER),
    (
        r"is too old: llmb-run needs",
        Cause("a library is too old", "Upgrade it in the job's environment or image."),
    ),
    (
        r"compile=true needs|Failed to find C(\+\+)? compiler|InvalidCxxCompiler",
        Cause("no compiler", "Install gcc and Python's headers, or --set compile=false."),
    ),
    (
        r"(^|raised )(ModuleNotFoundError|ImportError)\b|python[\d.]*: No module named|"
        r"Error while finding module specification",
        MODULE,
    ),
    (
        r"execve\(\): .*No such file|exec: \S+: not found",
        Cause("missing program", "Install it on the nodes or in the image, or correct its path."),
    ),
    (
        r"cannot be (reached|downloaded)|LocalEntryNotFoundError|OfflineModeIsEnabled",
        Cause(
            "download failed",
            "Compute nodes are often offline: run `llmb-install` on the login node.",
        ),
    ),
    (
        r"(CUDA|HIP) (driver )?error|CUDA driver (version is insufficient|initialization failed)|"
        r"Found no NVIDIA driver|NVIDIA driver on your system is too old|NVIDIA-SMI has failed|"
        r"NVRM: Xid|sees (only )?\d+ GPU|No (CUDA|HIP) GPUs are available|(Cuda|CUDA) failure|"
        r"Memory access fault by GPU|share a GPU on",
        GPU,
    ),
    (_FAILED_LAUNCH, LAUNCH),
    (_TIMED_OUT_CONNECTION, UNREACHABLE),
    (r"^ERROR: .*\brank \d+ on \S+ (hangs|died)", LOST_RANK),
    (
        r"^INVALID\b.* is not finite|found (NaN|Inf) in ",
        Cause("training diverged", "Lower learning_rate; with FP8, leave AMP off."),
    ),
    (
        r"Watchdog caught collective|watchdog got stuck|NCCL.*(timed out|[Tt]imeout)\b|"
        r"nccl[A-Z]\w+Error|NCCL (error|failure)|(NCCL communicator was|aborting the NCCL)",
        NCCL,
    ),
    (
        r"server socket has failed to listen.*(EADDRINUSE|ddress already in use)",
        Cause("port in use", "Another process on the first node has it. Run the job again."),
    ),
    (
        r"Rendezvous\w*Error|DistStoreError|DistNetworkError|client socket has (timed out|failed)|"
        r"Timed out .* waiting for clients",
        RENDEZVOUS,
    ),
]
_PATTERNS = [(re.compile(wording), cause) for wording, cause in _WORDINGS]

# What a rank logs when another rank has died or when it is told to exit, and Pyxis's preamble.
_ECHO = re.compile(
    r"ChildFailedError|SignalException|RendezvousClosedError|ncclRemoteError|"
    r"remote process exited|NCCL communicator was aborted|aborting the NCCL communicator|"
    r"[Rr]eceived a dump signal|dump signal from another rank|Connection closed by (remote )?peer|"
    r"Connection reset|Broken pipe|"
    r"[Ff]ailed to recv, got 0 bytes|Connection was likely closed|The failure cannot be recorded|"
    r"killed by signal: Terminated|pyxis: (printing|child \d+ failed)"
)

# Causes that only say how a job ended, each with the root causes to prefer if the log has one.
EXPLAINED_BY = {
    CONTAINER: (IMAGE_SPACE, QUOTA, READ_ONLY, IMAGE_MISSING, IMAGE_PULL, MOUNT, GPU, HOST_MEMORY),
    IMAGE_PULL: (IMAGE_SPACE, QUOTA, READ_ONLY, HOST_MEMORY),
    NCCL: (NODE, HOST_MEMORY, LOST_RANK),
    RENDEZVOUS: (NODE, HOST_MEMORY),
    LOST_RANK: (NODE, HOST_MEMORY),
}

_SIGNAL_ADVICE: dict[int, str] = {
    signal.SIGKILL: "Signal 9 usually means that the host ran out of memory.",
    signal.SIGBUS: "A bus error usually means a full /dev/shm, or a mapped file that was deleted.",
}


@lru_cache(maxsize=1024)  # every rank may print the same
def cause_in(text: str) -> Cause | None:
    """Return the known cause that an error's text indicates, if any."""
    return next((cause for pattern, cause in _PATTERNS if pattern.search(text)), None)


def is_echo(text: str) -> bool:
    """Whether an error is only a side effect of another process dying."""
    return _ECHO.search(text) is not None


def with_places(cause: Cause, lines: Sequence[str]) -> Cause:
    """Add to a network fault's summary the nodes or addresses that its log lines name."""
    text = "\n".join(lines)
    if cause == LAUNCH and (nodes := set(re.findall(_FAILED_LAUNCH, text))):
        return replace(cause, summary=f"{cause.summary} on {compress(nodes)}")
    if cause == UNREACHABLE and (found := re.findall(_TIMED_OUT_CONNECTION, text)):
        pairs = [f"from {local} to {remote}" for local, remote in dict.fromkeys(found)]
        named = ", ".join(pairs[:_MAX_PAIRS_NAMED])
        if others := pairs[_MAX_PAIRS_NAMED:]:
            named += f" and {len(others)} more"
        return replace(cause, summary=f"{cause.summary} {named}")
    return cause


def died_of(who: str, number: int) -> Cause:
    """Return the cause for a process that was killed by a signal."""
    advice = _SIGNAL_ADVICE.get(number, "It crashed or was killed, and left no message.")
    return Cause(f"{who} died of signal {number}", advice)

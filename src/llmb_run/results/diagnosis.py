"""The likely cause of a failure, from the job's state and its log."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from llmb_run.config.cluster import find_config, read_cluster
from llmb_run.config.layers import known_secrets
from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets import scrubbed, secret_values
from llmb_run.runs import state
from llmb_run.runs.logs import tail
from llmb_run.runs.run import Run

_LINES_READ = 5000
_LINES_SHOWN = 4
_LONGEST_LINE = 400


@dataclass(frozen=True)
class Cause:
    """Why a job failed, what to do about it, and the log's lines that show it."""

    summary: str
    advice: str
    lines: tuple[str, ...] = ()


_MEMORY = Cause(
    "out of memory",
    "Lower batch_size or seq_len, raise recompute_layers, or raise `memory` if it is the host's.",
)
_TIME = Cause(
    "time limit", "Raise time_limit, or set checkpoint_interval and use `llmb-run jobs resume`."
)
_NODE = Cause(
    "node failure", "Ask the administrator about the node, and leave it out with --exclude."
)
_PREEMPTED = Cause("preempted", "Set checkpoint_interval, so that a requeued job continues.")
_OUR_ERROR = Cause("the trainer stopped with an error", "Its message says what to do.")
_EXCEPTION = Cause("an exception", "`llmb-run jobs log` shows its traceback.")
_BY_STATE = {
    "OUT_OF_MEMORY": _MEMORY,
    state.TIMEOUT: _TIME,
    state.NODE_FAIL: _NODE,
    state.PREEMPTED: _PREEMPTED,
    state.CANCELLED: Cause("cancelled", "`llmb-run jobs resume` continues it."),
}
# Root causes come first: a rank that runs out of memory also makes the others time out.
_BY_PATTERN = [
    (r"out of memory|OutOfMemoryError|oom[-_]kill|can't allocate memory|std::bad_alloc", _MEMORY),
    (
        r"No space left on device|Disk quota exceeded|Read-only file system",
        Cause("full or read-only disk", "Free some space in the install."),
    ),
    (
        r"GatedRepoError|gated (repo|model)|Access to model .* is restricted",
        Cause(
            "gated model",
            "Accept the model's licence on the hub, and set HF_TOKEN under `environment`.",
        ),
    ),
    (
        r"pyxis: .*(import|401|403)|401 Unauthorized|ErrImagePull|ImagePullBackOff|FATAL: .*image",
        Cause(
            "image pull",
            "Check the image's name, and the registry's line in enroot's .credentials.",
        ),
    ),
    (
        r"pyxis: .*(couldn't start|failed)|FATAL: .*container",
        Cause(
            "container did not start", "Check that the source of every mount exists on the nodes."
        ),
    ),
    (
        r"is too old: llmb-run needs",
        Cause("a library is too old", "Upgrade it in the job's environment or image."),
    ),
    (
        r"compile=true needs|Failed to find C(\+\+)? compiler|InvalidCxxCompiler",
        Cause("no compiler", "Install gcc and Python's headers, or --set compile=false."),
    ),
    (
        r"ModuleNotFoundError|No module named|ImportError",
        Cause(
            "missing module",
            "Install it in the job's environment or image; `llmb-run doctor` checks them.",
        ),
    ),
    (
        r"cannot be (reached|downloaded)|LocalEntryNotFoundError|OfflineModeIsEnabled",
        Cause(
            "download failed",
            "Compute nodes are often offline: run `llmb-install` on the login node.",
        ),
    ),
    (r"DUE TO TIME LIMIT", _TIME),
    (r"DUE TO NODE FAILURE|Node failure on", _NODE),
    (r"DUE TO PREEMPTION", _PREEMPTED),
    (
        r"requeued more often than",
        Cause("requeued too often", "Raise max_requeues, or use `llmb-run jobs resume`."),
    ),
    (
        r"(CUDA|HIP) (error|driver)|Found no NVIDIA driver|NVIDIA-SMI has failed|\bXid\b|"
        r"sees \d+ GPU|No HIP GPUs are available|Memory access fault by GPU|share a GPU on",
        Cause(
            "GPU or driver fault",
            "Check the GPU request, and run nvidia-smi or amd-smi in a job on that node.",
        ),
    ),
    (
        r"^ERROR: .*\brank \d+ on \S+ (hangs|died)",
        Cause("a rank hung or died", "Check that node, and leave it out with --exclude."),
    ),
    (
        r"Watchdog caught collective|NCCL.*time(d )?out|ncclRemoteError|ncclSystemError|NCCL error|"
        r"NCCL communicator was aborted|aborting the NCCL communicator",
        Cause(
            "NCCL time-out or error",
            "Run again with --env NCCL_DEBUG=INFO, and check the fabric with `llmb-run accept`.",
        ),
    ),
    (
        r"server socket has failed to listen.*(EADDRINUSE|ddress already in use)",
        Cause("port in use", "Another process on the first node took it. Run the job again."),
    ),
    (
        r"Rendezvous\w*Error|DistStoreError|DistNetworkError|client socket has (timed out|failed)|"
        r"Timed out .* waiting for clients",
        Cause(
            "rendezvous time-out",
            "The nodes cannot reach the first one by its name. Set master_addr in the config.",
        ),
    ),
    (r"^ERROR: ", _OUR_ERROR),
    (r"^\S*\s*\w+(Error|Exception): (?!\s*$)", _EXCEPTION),
]
_KILLED_RANK = [
    r"Root Cause.*?host\s*: (?P<host>\S+)\s+rank\s*: (?P<rank>\d+).*?exitcode\s*: -(?P<signal>\d+)",
    r"process rank (?P<rank>\d+) with PID \d+ on node (?P<host>\S+) exited on signal "
    r"(?P<signal>\d+)",
]


def diagnose(run: Run) -> Cause | None:
    """The likely cause of a run's failure, or None if neither its state nor its log shows one."""
    lines = _last_attempt(tail(run.log, _LINES_READ))
    cause = _cause(lines, _BY_STATE.get(run.status.state))
    if cause is None or not cause.lines:
        return cause
    # Masked before they are shortened, which could leave half of a secret.
    values = _secrets_of(run)
    shown = [scrubbed(line, values, run.record.secrets)[:_LONGEST_LINE] for line in cause.lines]
    return replace(cause, lines=tuple(dict.fromkeys(shown)))


def _secrets_of(run: Run) -> set[str]:
    """The secrets that the job may have printed, as far as they can be known after it."""
    names = run.record.secrets
    values = {*secret_values(os.environ, names), *secret_values(run.record.env, names)}
    # The Python interface needs no config in the usual places, and a pipe has been read already.
    with suppress(UserError):
        path = find_config()
        if path.is_file():
            values |= known_secrets(read_cluster(path, warn=lambda text: None), names)
    return values


def _cause(lines: list[str], by_state: Cause | None) -> Cause | None:
    for pattern, cause in _BY_PATTERN:
        if by_state not in (None, cause):
            continue
        hits = [line.strip() for line in lines if re.search(pattern, line)]
        if not hits:
            continue
        # The other ranks raise errors too when one is killed.
        if cause in (_OUR_ERROR, _EXCEPTION) and (killed := _killed_rank(lines)):
            return killed
        return replace(cause, lines=tuple(dict.fromkeys(hits))[:_LINES_SHOWN])
    return by_state or _killed_rank(lines)


def _last_attempt(lines: list[str]) -> list[str]:
    """A requeued job appends to its log. What ended an earlier attempt did not end this one."""
    has_later_attempt = False
    for index in reversed(range(len(lines))):
        if has_later_attempt and re.match(r"INTERRUPT: |FAILURE: exit", lines[index]):
            return lines[index + 1 :]
        if re.match(r"step \d|ERROR: |FAILURE", lines[index]):
            has_later_attempt = True
    return lines


def _killed_rank(lines: list[str]) -> Cause | None:
    for pattern in _KILLED_RANK:
        if found := re.search(pattern, "\n".join(lines), re.DOTALL):
            summary = f"rank {found['rank']} on {found['host']} died of signal {found['signal']}"
            advice = "Signal 9 is most often the kernel's answer to a host that is out of memory."
            return Cause(summary, advice, tuple(found[0].splitlines()[-_LINES_SHOWN:]))
    return None

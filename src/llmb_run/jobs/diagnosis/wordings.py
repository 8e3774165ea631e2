"""The error messages that indicate each cause."""

import re
from functools import lru_cache

from llmb_run.jobs.diagnosis import causes
from llmb_run.jobs.diagnosis.causes import Cause

FAILED_LAUNCH = r"Task launch for \S+ failed on node ([^\s:]+)"
# Gloo's wording.
TIMED_OUT_CONNECTION = r"local=\[([^\]]+)\].*?remote=\[([^\]]+)\].*Connection timed out"

_NO_SPACE = r"No space left on device"
_IN_RUNTIME = r"(pyxis: |^FATAL: ).*"
_SHELL = r"(^|[ /])(\w*sh|slurm_script|\S+\.s(h|ub|batch)): (line \d+: |\d+: )?\S+: "
_NOT_FOUND_BY_SHELL = _SHELL + r"((command )?not found|No such file or directory)$"
_NOT_RUN_BY_SHELL = _SHELL + r"(Permission denied$|cannot execute)"
_REFUSED_STEP = r"Unable to (create (job )?step|allocate resources|confirm allocation)"
_NO_ANSWER = (
    r"timed out|Communication connection failure|Connection (refused|reset)|Zero Bytes|"
    r"No route to host|Unable to contact|Message (send|receive) failure|Transport endpoint"
)
# The Xids that a program's own bad access or exit raises.
_XID_OF_PROGRAM = r"NVRM: Xid \S+ (13|31|43|45),"
_SERVER_FAILED = r"^ERROR: \S+: The \S+ server on \S+ (did not start|died)"
_TIMEOUT = r"Watchdog caught collective|watchdog got stuck"
# Loopback, link-local and Docker's default bridge, none of which leads to another node.
_LOCAL_ADDRESS = r"(127\.|169\.254\.|172\.17\.0\.1\b|::1\b|fe80:)"

_OF_SCHEDULER = [
    (r"DUE TO TIME LIMIT", causes.TIME),
    (r"DUE TO NODE FAILURE|Node failure on", causes.NODE),
    (r"DUE TO PREEMPTION", causes.PREEMPTED),
    (r"requeued more often than", causes.REQUEUES),
]
# These always end the step, however much help text follows them.
_OF_LAUNCH = [
    (r"srun: unrecognized option .--(no-)?container", causes.NO_PYXIS),
    (rf"{_REFUSED_STEP}.*({_NO_ANSWER}|credential|authentication)", causes.CONTROLLER),
    (
        rf"srun: error: {_REFUSED_STEP}|srun: (fatal: |(unrecognized|invalid) option)|"
        r"CPU binding outside of job step|Unable to (satisfy cpu bind request|layout tasks)",
        causes.STEP,
    ),
    (
        r"(?i:invalid MPI (type|plugin)|cannot create (mpi )?context for mpi/)|"
        r"MPI plugin's pre-launch setup failed|can not load PMIx library|"
        r"OMPI was not built with SLURM|An error occurred in MPI_Init|"
        r"Fatal error in \w*[Ii]nit\w*:|OPAL ERROR: .* in file \w+_client\.c|"
        r"not enough slots available|mpirun has detected an attempt to run as root",
        causes.MPI,
    ),
    (rf"{FAILED_LAUNCH}: .*({_NO_ANSWER})", causes.LAUNCH),
    (rf"Application launch failed: .*({_NO_ANSWER})", causes.LAUNCH),
    (
        rf"{FAILED_LAUNCH}|error: (task \d+|Application) launch failed: |spank: required plugin",
        causes.LAUNCH_REFUSED,
    ),
    (r"execve\(\): .*No such file", causes.PROGRAM),
    (r"execve\(\): ", causes.NOT_EXECUTABLE),
    (
        r"EFA provider is operating in",
        Cause("EFA is not safe for fork()", "Run again with --env FI_EFA_FORK_SAFE=1."),
    ),
]
# These come first, because their messages quote errors that would mislead.
_MISLEADING = [
    (r"failed to create user namespace", causes.USER_NAMESPACE),
    (
        r"ibv_(reg_\w*mr\w*|create_qp|create_cq)\b.*failed.*Cannot allocate memory|"
        r"Libfabric error: \(-12\)|NET/OFI .*regist.*(RC: -12|Cannot allocate memory)|"
        r"RLIMIT_MEMLOCK is|max locked memory limit",
        causes.LOCKED_MEMORY,
    ),
    (r"Failed to bind NVLink SHARP", causes.NVLS),
    (
        rf"{_SERVER_FAILED}.*(out of memory|OutOfMemory|Free memory on device|available KV cache|"
        r"No available memory|Not enough memory|no GPU memory)",
        causes.SERVER_MEMORY,
    ),
    (r"^ERROR: \S+: (The load on \S+ at concurrency|AIPerf on) ", causes.INVALID_LOAD),
]
_OF_RESOURCES = [
    (
        r"Detected \d+ oom[-_]kill event|OOM[ ]?[Kk]illed|tasks? [\d,-]+: Out Of Memory|"
        r"Exceeded job memory limit|can't allocate memory|std::bad_alloc|^MemoryError",
        causes.HOST_MEMORY,
    ),
    (
        rf"(/dev/shm|shared memory|</torch_\d+_).*({_NO_SPACE}|Cannot allocate memory)|"
        rf"{_NO_SPACE}.*/dev/shm|(out of|insufficient) shared memory(?! for)|"
        r"(failed to extend|[Nn]ot enough space \w+) /dev/shm|"
        r"Error while creating shared memory segment (?!.*Too many open files)",
        causes.SHARED_MEMORY,
    ),
    (
        r"out of memory|OutOfMemoryError|CU\w+_STATUS_ALLOC_FAILED|Failed to CUDA calloc|"
        r"CUDA_ERROR_OUT_OF_MEMORY|HSA_STATUS_ERROR_OUT_OF_RESOURCES",
        causes.MEMORY,
    ),
    (r"Too many open files|received 0 items of ancdata", causes.OPEN_FILES),
    (
        r"can't start new thread|(pthread_create|[Tt]hread creation) failed|"
        r"fork: Resource temporarily unavailable",
        causes.THREADS,
    ),
    (r"Disk quota exceeded", causes.QUOTA),
    (r"Read-only file system", causes.READ_ONLY),
    (_IN_RUNTIME + f"(?i:{_NO_SPACE})", causes.IMAGE_SPACE),
    (_NO_SPACE, causes.DISK),
    (
        r"basic_ios::clear: iostream error|PytorchStreamWriter failed writing",
        Cause("a write failed", "torch does not say why. Check the disk's space and your quota."),
    ),
]
# CUDA's errors, by the runtime's text or the driver's name for each.
_OF_GPU = [
    (_XID_OF_PROGRAM, causes.KERNEL),
    (
        r"uncorrectable (ECC error encountered|NVLink error detected)|_(ECC|NVLINK)_UNCORRECTABLE|"
        r"(ECC|Nvlink)Uncorrectable|NVRM: Xid|fallen off the bus|GPU is lost|GPU requires reset|"
        r"Unable to determine the device handle for|NVIDIA-SMI has failed|HW Exception by GPU|"
        r"(CUDA error:|(Cuda|CUDA) failure( \S+)?) '?unknown error|CUDA_ERROR_UNKNOWN",
        causes.GPU,
    ),
    (r"Invalid access of peer GPU memory", causes.NVLINK),
    (r"system not yet initialized|SYSTEM_NOT_READY|SystemNotReady", causes.FABRIC_MANAGER),
    (
        r"(?i:driver/library version mismatch)|unsupported display driver|SYSTEM_DRIVER_MISMATCH|"
        r"forward compatibility was attempted|CUDA driver is a stub library",
        causes.DRIVER_MISMATCH,
    ),
    (
        r"CUDA driver version is insufficient|NVIDIA driver on your system is too old|"
        r"compiled with an unsupported toolchain|not supported in the installed CUDA driver|"
        r"This container was built for NVIDIA Driver Release|"
        r"unsatisfied condition: cuda>=|CUDA Driver version found is \d+\. Minimum",
        causes.OLD_DRIVER,
    ),
    (
        r"no kernel image is available|device kernel image is invalid|invalid device function|"
        r"NO_BINARY_FOR_GPU|hipErrorNoBinaryForGpu|Unsupported gpu architecture|"
        r"is not defined for option 'gpu-name'",
        causes.ARCHITECTURE,
    ),
    (
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU|share a GPU on",
        causes.SHARED_GPU,
    ),
    (r"devices?(\(s\))? (is/)?are busy or unavailable", causes.BUSY_GPU),
    (
        r"Found no NVIDIA driver|sees (only )?\d+ GPU|No (CUDA|HIP) GPUs are available|"
        r"no (CUDA|ROCm)-capable device is detected|invalid device ordinal|no GPUs found|"
        r"CUDA (driver initialization failed|unknown error - this may be)|CUDA_ERROR_NO_DEVICE|"
        r"Error: .*(requires CUDA\b|libcuda\.so\S* cannot open)|device error: .*unknown device",
        causes.NO_GPU,
    ),
    (r"pyxis: +nvidia-container-cli: .*(driver|nvml|device) error", causes.GPU),
    (
        r"(?i:(CUDA|HIP) (\w+ )?(error|failure)).*captur|(cuda|hip)ErrorStreamCapture|"
        r"_ERROR_STREAM_CAPTURE|Error: .*during (CUDA )?graph capture",
        causes.GRAPH_CAPTURE,
    ),
    (
        r"Check the IMEX|MNNVL .* not (working|supported) on this system|Cuda failure 800|"
        r"CUDA_ERROR_NOT_PERMITTED",
        causes.IMEX,
    ),
    (r"device-side assert triggered", causes.ASSERTION),
    (
        r"illegal (memory access|instruction) was encountered|unspecified launch failure|"
        r"(error:|failure( \S+)?) '?(misaligned address|hardware stack error)|"
        r"launch timed out and was terminated|Memory access fault by GPU|"
        r"CUDA_ERROR_(ILLEGAL_(ADDRESS|INSTRUCTION)|LAUNCH_FAILED)",
        causes.KERNEL,
    ),
    (r"nvls\.cc:\d+ (\(\w+\) )?NCCL WARN Cuda failure", causes.NVLS),
    (
        r"(CUDA|HIP|cuDNN) (driver |runtime )?[Ee]rror\b|(Cuda|CUDA|HIP) failure|"
        r"\bCU(BLAS|DNN)_STATUS_(?!SUCCESS)",
        causes.CUDA_CALL,
    ),
]
_OF_SOFTWARE = [
    (
        r"GatedRepoError|gated (repo|model|dataset)|Access to model .* is restricted",
        Cause(
            "gated model",
            "Accept the model's licence on the hub, and set HF_TOKEN under `environment`.",
        ),
    ),
    (
        r"RepositoryNotFoundError|is not a valid model identifier|Invalid user token|"
        r"HfHubHTTPError: .*\b40[13]\b",
        Cause(
            "the hub refused access",
            "Check the repository's name, and set a valid HF_TOKEN under `environment`.",
        ),
    ),
    (
        r"pyxis: +\[ERROR\] (No such file or directory|Invalid image format): |"
        r"^FATAL: .*could not open image",
        causes.IMAGE_MISSING,
    ),
    (
        r"pyxis: (failed to import|importer .* (failed|terminated))|ErrImagePull|ImagePullBackOff|"
        r"pyxis: +\[ERROR\] URL .* returned error code|^FATAL: .*(image|docker://)",
        causes.IMAGE_PULL,
    ),
    (_IN_RUNTIME + r"(failed to mount|source path does not exist|mount source)", causes.MOUNT),
    (rf"Exec format error|{_NOT_RUN_BY_SHELL}", causes.NOT_EXECUTABLE),
    (r"error: pyxis: |pyxis: (couldn't|failed to) |^FATAL: .*container", causes.CONTAINER),
    (
        r"is too old: llmb-run needs",
        Cause("a library is too old", "Upgrade it in the job's environment or image."),
    ),
    (
        r"compile=true needs|Failed to find C(\+\+)? compiler|InvalidCxxCompiler",
        Cause("no compiler", "Install gcc and Python's headers, or --set compile=false."),
    ),
    (
        r"error while loading shared libraries|symbol lookup error|version `\S+' not found|"
        r"^(Import|OS)Error: .*(cannot open shared object|undefined symbol)",
        causes.LIBRARY,
    ),
    (
        r"(^|raised )(ModuleNotFoundError|ImportError)\b|python[\d.]*: No module named|"
        r"Error while finding module specification",
        causes.MODULE,
    ),
    (
        rf"exec: \S+: not found|python[\d.]*: can't open file|{_NOT_FOUND_BY_SHELL}",
        causes.PROGRAM,
    ),
    (
        r"cannot be (reached|downloaded)|LocalEntryNotFoundError|OfflineModeIsEnabled|"
        r"We couldn't connect to 'http|HfHubHTTPError: .*\b429\b",
        Cause(
            "download failed",
            "Compute nodes are often offline: run `llmb-install` on the login node.",
        ),
    ),
    (r"^ERROR: .*\brank \d+ on \S+ (hangs|died)", causes.LOST_RANK),
    (
        r"^INVALID\b.* is not finite|found (NaN|Inf) in ",
        Cause("training diverged", "Lower learning_rate; with FP8, leave AMP off."),
    ),
]
_OF_NETWORK = [
    (
        r"[Nn]o (socket |IP |usable listening )?interface found|Unable to find address for|"
        r"is neither AF_INET|verify NCCL_\w+_IFNAME|connectFullMesh failed.*remote=\[127\.|"
        rf"[Cc]onnect to {_LOCAL_ADDRESS}\S*<\d+> (failed|returned)(?!.*refused)",
        causes.INTERFACE,
    ),
    (TIMED_OUT_CONNECTION, causes.UNREACHABLE),
    (
        r"ibv_modify_qp failed(?!.*timed out)|read failed in ncclIbRoceGetVersionNum|"
        r"NET/IB ?: .*(connect incompatible devices|device is incompatible with)",
        causes.RDMA_ADDRESS,
    ),
    (
        r"ibv_reg_\w*mr\w* failed.*(Bad address|Invalid argument)|"
        r"Got completion .*(status=|error )(4\b|IBV_WC_LOC_PROT_ERR)",
        causes.GPUDIRECT,
    ),
    (
        r"Got completion (from peer|with error)|ibv_modify_qp failed|Libfabric error: |"
        r"Transport retry count exceeded on|Unable to insert remote address|"
        r"NET/OFI .*completed with error|NET/IB ?: .*(async fatal event|event ?: port error)",
        causes.NETWORK,
    ),
    (
        r"[Cc]onnect to \S+<\d+> (failed|returned)|connectFullMesh failed(?!.*by peer)",
        causes.NO_CONNECTION,
    ),
    (r"Failed to initialize any NET plugin|Error: network .* not found", causes.NET_PLUGIN),
    (
        r"ncclInvalid(Usage|Argument)|NCCL (error|failure).*invalid (usage|argument)|"
        r"Mismatched NCCL version|[Mm]essage truncated ?: receiv",
        causes.NCCL_USAGE,
    ),
    (
        rf"{_TIMEOUT}|NCCL.*(timed out|[Tt]imeout)\b|nccl[A-Z]\w+Error|NCCL ([Ee]rror|failure)|"
        r"NCCL communicator was|aborting the NCCL|NCCL operation .* failed",
        causes.NCCL,
    ),
    (
        r"(server socket has failed to listen|Error: ).*(EADDRINUSE|ddress already in use)",
        Cause("port in use", "Another process on the first node has it. Run the job again."),
    ),
    (
        r"Rendezvous\w*Error|DistStoreError|DistNetworkError|client socket has (timed out|failed)|"
        r"Timed out .* waiting for clients",
        causes.RENDEZVOUS,
    ),
]
# Matched against the text of one error. The first match wins, so specific patterns come first.
_PATTERNS = [
    (re.compile(wording), cause)
    for wording, cause in (
        *(*_OF_SCHEDULER, *_MISLEADING, *_OF_LAUNCH, *_OF_RESOURCES),
        *(*_OF_GPU, *_OF_SOFTWARE, *_OF_NETWORK),
        (_SERVER_FAILED, causes.SERVER),  # last, since the line that it quotes may say more
    )
]

# A rank also sees these when its peer has died, so any other rank's own error is preferred.
ALSO_OF_A_DEAD_PEER = (causes.NETWORK, causes.NO_CONNECTION, causes.NVLINK)
_BROKEN_CONNECTION = (
    r"Connection closed by (remote )?peer|[Ff]ailed to recv, got 0 bytes|"
    r"Connection was likely closed|^(?!.*[Ll]aunch f).*(Connection reset|Broken pipe)"
)
# What a rank logs when another rank has died or when it is told to exit, and Pyxis's preamble.
_ECHO = re.compile(
    r"ChildFailedError|SignalException|RendezvousClosedError|ncclRemoteError|"
    r"remote process exited|NCCL communicator was aborted|aborting the NCCL communicator|"
    r"[Rr]eceived a dump signal|dump signal from another rank|The failure cannot be recorded|"
    r"killed by signal: Terminated|pyxis: (printing|child \d+ failed)|"
    r"Job/step already completing|connectFullMesh failed.*refused|" + _BROKEN_CONNECTION
)
# Messages that are only logged when a process or the whole job ends.
_FATAL = re.compile(
    r"^terminate called|^  what\(\): |^INVALID\b|Watchdog caught collective|error: pyxis: |"
    r"watchdog thread terminated with|Unexpected bus error|^Libfabric error: |"
    r"DUE TO [A-Z]|Node failure on|Detected \d+ oom|^FAILURE: requeued|Test (NCCL|CUDA) failure|"
    r"HW Exception by GPU|Memory access fault by GPU|Transport retry count exceeded on|"
    + "|".join(wording for wording, _ in _OF_LAUNCH)
)
_FROM_SHELL = re.compile(f"{_NOT_FOUND_BY_SHELL}|{_NOT_RUN_BY_SHELL}")


@lru_cache(maxsize=1024)  # every rank may print the same
def cause_in(text: str) -> Cause | None:
    """Return the known cause that an error's text indicates, if any."""
    return next((cause for pattern, cause in _PATTERNS if pattern.search(text)), None)


@lru_cache(maxsize=1024)
def is_echo(text: str) -> bool:
    """Whether an error may be only a side effect of another process dying."""
    return _ECHO.search(text) is not None or cause_in(text) in ALSO_OF_A_DEAD_PEER


def is_broken_connection(text: str) -> bool:
    """Whether an error says that the other end of a connection has gone."""
    return re.search(_BROKEN_CONNECTION, text) is not None


def is_fatal(text: str) -> bool:
    """Whether this message always ends its process."""
    return _FATAL.search(text) is not None


def is_timeout(text: str) -> bool:
    """Whether this is torch's report that a collective did not finish."""
    return re.search(_TIMEOUT, text) is not None


def is_from_shell(text: str) -> bool:
    """Whether a shell says that it could not run a command. Its script may have continued."""
    return _FROM_SHELL.search(text) is not None

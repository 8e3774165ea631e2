"""The causes that a diagnosis can report, and which of them can lie behind another."""

import signal
from dataclasses import dataclass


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
USER_NAMESPACE = Cause(
    "container did not start",
    "Users may not create namespaces on the node. Ask the administrator to check "
    "user.max_user_namespaces, AppArmor and enroot's other requirements.",
)
CONTAINER = Cause("container did not start", "The container runtime's message says why.")

MODULE = Cause(
    "missing module", "Install it in the job's environment or image; `llmb-run doctor` checks them."
)
LIBRARY = Cause(
    "missing or mismatched library",
    "A library is absent, or was built for other versions. Check the image and LD_LIBRARY_PATH.",
)
PROGRAM = Cause("missing program", "Install it on the nodes or in the image, or correct its path.")
NOT_EXECUTABLE = Cause(
    "program cannot be run",
    "Check its permissions, and that it and the image are built for the nodes' CPU architecture.",
)
LOCKED_MEMORY = Cause(
    "limit on locked memory",
    "The network card could not register memory. `ulimit -l` (memlock) must be unlimited inside "
    "the job: check slurmd's LimitMEMLOCK, Slurm's PropagateResourceLimits and the container.",
)
OPEN_FILES = Cause(
    "too many open files", "Raise `ulimit -n` inside the job, or use fewer data loader workers."
)
THREADS = Cause(
    "too many threads or processes",
    "Raise `ulimit -u` or the cgroup's pids.max, or lower OMP_NUM_THREADS.",
)

# Only errors that no program or setting can cause are called a fault.
GPU = Cause(
    "GPU or driver fault",
    "Run nvidia-smi or amd-smi in a job on that node, and leave it out with --exclude.",
)
NVLINK = Cause(
    "failed access over NVLink",
    "Either a GPU or link has a hardware fault, or a rank used the memory of one that had exited. "
    "Look for an Xid in the nodes' kernel logs, and test them with `llmb-run accept`.",
)
KERNEL = Cause(
    "a GPU kernel crashed",
    "This is usually a bug in the program: --env CUDA_LAUNCH_BLOCKING=1 shows where. If the same "
    "job runs on other nodes, test this one with `llmb-run accept`.",
)
ASSERTION = Cause(
    "an assertion failed in a GPU kernel",
    "This comes from the program or its data, such as a token id beyond the vocabulary. "
    "--env CUDA_LAUNCH_BLOCKING=1 shows where.",
)
CUDA_CALL = Cause(
    "a CUDA or HIP call failed",
    "The program or a setting is the usual cause. --env CUDA_LAUNCH_BLOCKING=1 shows where.",
)
GRAPH_CAPTURE = Cause(
    "CUDA graph capture failed",
    "A setting does not work with CUDA graphs, such as overlapped communication. Turn off that "
    "setting or the graphs.",
)
NO_GPU = Cause(
    "a rank cannot see its GPU",
    "Check the GPU request, the ranks per node, CUDA_VISIBLE_DEVICES, and that the container is "
    "given the GPUs. If these are right, check that the node's driver is loaded.",
)
SHARED_GPU = Cause(
    "two ranks share a GPU",
    "Check the GPU request, the ranks per node, and that each rank selects its local rank's GPU.",
)
BUSY_GPU = Cause(
    "GPU busy or unavailable",
    "Look for another process on it, and check whether its compute mode is exclusive. If it is "
    "idle, test the node with `llmb-run accept`.",
)
OLD_DRIVER = Cause(
    "driver too old for this CUDA",
    "Use an image or a torch build for an older CUDA, or ask the administrator for a newer driver.",
)
DRIVER_MISMATCH = Cause(
    "mismatched driver versions",
    "The driver's library does not match its kernel module. Take CUDA's compat and stubs folders "
    "out of LD_LIBRARY_PATH. If the driver was just upgraded, the node needs a reboot.",
)
ARCHITECTURE = Cause(
    "not built for this GPU",
    "Use an image or a build of torch and its extensions that supports this GPU's architecture.",
)
FABRIC_MANAGER = Cause(
    "NVLink fabric not initialized",
    "Ask the administrator to check that the Fabric Manager (nvidia-fabricmanager) is running, and "
    "that its version is the driver's.",
)
IMEX = Cause(
    "IMEX is not set up",
    "NVLink between nodes needs the nvidia-imex service, and a channel in "
    "/dev/nvidia-caps-imex-channels that the job can open. Ask the administrator.",
)
NVLS = Cause(
    "NVLink SHARP could not be set up",
    "Ask the administrator to check the Fabric Manager. --env NCCL_NVLS_ENABLE=0 runs without it.",
)

LOST_RANK = Cause(
    "a rank hung or died", "If the same node is named again, leave it out with --exclude."
)
NCCL = Cause(
    "NCCL time-out or error",
    "Run again with --env NCCL_DEBUG=INFO, and check the fabric with `llmb-run accept`.",
)
NCCL_USAGE = Cause(
    "NCCL refused a call or a setting",
    "Check NCCL's variables, and that all ranks have the same version and make the same calls. "
    "--env NCCL_DEBUG=WARN gives the reason.",
)
NETWORK = Cause(
    "network error",
    "Check that the peer's process was alive, then the links at both ends with `llmb-run accept`. "
    "If it fails at every start, check NCCL_IB_HCA and NCCL_IB_GID_INDEX, or EFA's security group.",
)
NO_CONNECTION = Cause(
    "network connection failed",
    "Check that NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME name an interface that connects the "
    "nodes, that no firewall is between them, and that the peer's process was alive.",
)
LOST_PEER = Cause(
    "network connection lost",
    "The process at the other end stopped without a message, or the network failed. Check that "
    "node's logs.",
)
INTERFACE = Cause(
    "wrong network interface",
    "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that every node has, and that "
    "connects them.",
)
RDMA_ADDRESS = Cause(
    "wrong RDMA port or GID index",
    "Check that NCCL_IB_HCA names ports of one network. On RoCE, unset NCCL_IB_GID_INDEX, or take "
    "a RoCE v2 entry from `show_gids`.",
)
GPUDIRECT = Cause(
    "GPUDirect RDMA does not work",
    "Ask the administrator to check nvidia-peermem or DMA-BUF, and the PCIe ACS and IOMMU "
    "settings. --env NCCL_NET_GDR_LEVEL=LOC runs without it, more slowly.",
)
NET_PLUGIN = Cause(
    "NCCL's network is not available",
    "Check NCCL_NET and NCCL_NET_PLUGIN, and that the job has that plugin and the network devices.",
)
RENDEZVOUS = Cause(
    "rendezvous time-out",
    "The nodes cannot reach the first node by its name. Set master_addr in the config.",
)
UNREACHABLE = Cause(
    "connection timed out",
    "Check the link, the routes and any firewall between these addresses. `llmb-run accept` tests "
    "the fabric.",
)

STEP = Cause(
    "the job step could not be launched",
    "srun refused it. Compare its options, and any SLURM_ variables that the job inherits, with "
    "the nodes, CPUs, memory and GPUs that the job has.",
)
STEP_WAITING = Cause(
    "the job step could not be launched",
    "srun waited for resources that another step of the job holds. Give it --overlap.",
)
SRUN = Cause("srun stopped with an error", "Its message says why.")
PMIX = Cause(
    "PMIx could not connect the ranks",
    "Check that every task started, and that no firewall is between the nodes' slurmstepd.",
)
NO_PYXIS = Cause(
    "the job step could not be launched",
    "srun has no container options. Ask the administrator to install Pyxis on the nodes.",
)
CONTROLLER = Cause(
    "the job step could not be launched",
    "srun got no usable answer from slurmctld. Run the job again, and tell the administrator if "
    "it recurs.",
)
LAUNCH = Cause(
    "task launch failed",
    "srun could not start the job there. Ask the administrator to check slurmd and the node's "
    "network, including its MTU, and leave the node out with --exclude.",
)
LAUNCH_REFUSED = Cause(
    "task launch failed",
    "slurmd refused the step, and its log says why. Ask the administrator to check Slurm's "
    "plugins, or for a credential error, the clocks, the munge key and the user ids.",
)
MPI = Cause(
    "MPI did not start",
    "srun's --mpi type (SLURM_MPI_TYPE) must be in `srun --mpi=list`, and suit the job's MPI "
    "library and its PMIx version. With mpirun, check its options and the number of slots.",
)
SERVER = Cause(
    "a model server failed",
    "`llmb-run jobs log` shows the end of its log. Check the model, the image and engine_args.",
)
SERVER_MEMORY = Cause(
    "out of memory",
    "The model server does not fit. Raise tp, lower concurrency, and check that no other process "
    "holds the device's memory.",
)
INVALID_LOAD = Cause("the serving load was invalid", "Its message says what to do.")
OUR_ERROR = Cause("the trainer stopped with an error", "Its message says what to do.")
EXCEPTION = Cause("an exception", "`llmb-run jobs log` shows its traceback.")

# Failures to talk to another rank. The line that names it is shown with them.
WITH_PEER = (
    *(NCCL, NETWORK, NO_CONNECTION, LOST_PEER, INTERFACE, RDMA_ADDRESS, GPUDIRECT),
    *(RENDEZVOUS, UNREACHABLE),
)
# Faults of a node's GPUs or their set-up, which other errors often hide.
_OF_DRIVER = (GPU, FABRIC_MANAGER, DRIVER_MISMATCH, OLD_DRIVER)
_OF_RDMA = (LOCKED_MEMORY, GPUDIRECT, RDMA_ADDRESS)
_OF_NCCL_SETUP = (
    *(SHARED_MEMORY, OPEN_FILES, IMEX, NVLS, MEMORY, SHARED_GPU, NO_GPU, BUSY_GPU, ARCHITECTURE),
    *(GRAPH_CAPTURE, INTERFACE, NET_PLUGIN),
)

# Causes that only say how a job ended, each with the root causes to prefer if a later error has
# one. The best explanation comes first.
EXPLAINED_BY = {
    CONTAINER: (
        *(IMAGE_SPACE, QUOTA, READ_ONLY, IMAGE_MISSING, IMAGE_PULL, MOUNT, USER_NAMESPACE),
        *(*_OF_DRIVER, NO_GPU, NOT_EXECUTABLE, HOST_MEMORY),
    ),
    IMAGE_PULL: (IMAGE_SPACE, QUOTA, READ_ONLY, HOST_MEMORY),
    NCCL: (NODE, HOST_MEMORY, GPU, LOST_RANK),
    RENDEZVOUS: (NODE, HOST_MEMORY),
    LOST_RANK: (NODE, HOST_MEMORY, GPU),
    **dict.fromkeys((KERNEL, CUDA_CALL, NVLINK), (GPU,)),
}
# Likewise, the root causes that a library's warning or another rank's side effect can reveal.
WARNED_OF = {
    NCCL: (
        *(*_OF_DRIVER, *_OF_RDMA, *_OF_NCCL_SETUP, NVLINK, ASSERTION, KERNEL, CUDA_CALL),
        *(NCCL_USAGE, NETWORK, NO_CONNECTION),
    ),
    NCCL_USAGE: (*_OF_DRIVER, *_OF_RDMA, *_OF_NCCL_SETUP),
    CUDA_CALL: (*_OF_DRIVER, IMEX, NVLS),
    NETWORK: (GPU, *_OF_RDMA),
    NO_GPU: _OF_DRIVER,
}
# No job gets past these, so a warning of one explains a log that has no error.
ENOUGH_AS_A_WARNING = (*_OF_DRIVER, *_OF_RDMA, IMEX, SHARED_GPU, INTERFACE, NET_PLUGIN)
# A job hangs after these, until someone cancels it or its time is up.
HANGING = (LAUNCH, LAUNCH_REFUSED, STEP, UNREACHABLE, NETWORK, *_OF_RDMA)
# A collective that timed out had been set up, so fewer warnings explain that.
BEHIND_TIMEOUT = (GPU, NVLINK, *_OF_RDMA, NETWORK, NO_CONNECTION)

_SIGNAL_ADVICE: dict[int, str] = {
    signal.SIGKILL: "Signal 9 usually means that the host ran out of memory.",
    signal.SIGBUS: "A bus error usually means a full /dev/shm, or a mapped file that was deleted.",
}


def died_of(who: str, number: int) -> Cause:
    """Return the cause for a process that was killed by a signal."""
    advice = _SIGNAL_ADVICE.get(number, "It crashed or was killed, and left no message.")
    return Cause(f"{who} died of signal {number}", advice)

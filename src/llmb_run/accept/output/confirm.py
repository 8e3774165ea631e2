"""The vendor's command that would confirm a finding. llmb-run prints it, and never runs it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llmb_run.accept.stages.levels import LEVELS
from llmb_run.contract.hardware import AMD, HARDWARE, NVIDIA, gpu_type_of
from llmb_run.contract.records.measurement import DEVICE_NAME, UUID
from llmb_run.report.faults import AcceptFinding
from llmb_run.topology.criteria import COLLECTIVES, MID_SIZE
from llmb_run.topology.hostlist import compress, in_order

# In a command, {on} runs what follows on the faulty node, and {on_peer} on a partner. {gpu} and
# {only_gpu} select the faulty GPU, if the finding names one. {across} starts a rank on each GPU of
# the finding's nodes, and {in_pair} of two of them.
_DIAG = "{on} dcgmi diag -r 3{gpu}"
_QUERY = "{on} nvidia-smi -q{gpu}"
_NVLINKS = "{on} nvidia-smi nvlink --status{gpu}"
_COPY = "{on} {only_gpu}nvbandwidth -b 1024 -t "
_RVS = "{on} /opt/rocm/bin/rvs -c /opt/rocm/share/rocm-validation-suite/conf/"
_IN_NODE = "{on} all_reduce_perf -b 1G -e 1G -g {devices}"
_ACROSS = "{across} all_reduce_perf_mpi -b 1G -e 1G"
_NCCL_LOG = "{in_pair} env NCCL_DEBUG=INFO all_reduce_perf_mpi -b 1G -e 1G | grep "
_FIO = "{on} fio --name=confirm --directory={path} --bs=4M --size=1G --direct=1 --unlink=1 --rw="
_FIO_FILES = (
    "{on} fio --name=confirm --directory={path} --nrfiles=2000 --filesize=4k --openfiles=1 "
    "--create_on_open=1 --fsync_on_close=1 --unlink=1 --rw=write"
)
_IOR = "ior -F -e --posix.odirect -t 16m -b 4g -o {shared_path}/confirm"
_PING = "{on_peer} ping -c 20 -s 9000 {node}"
_IPERF = "{in_background} iperf3 -s -1 & sleep 2; {on_peer} iperf3 -c {node} -P 8 --bidir"


def _both_ends(test: str) -> str:
    return f"{{in_background}} {test} & sleep 2; {{on_peer}} {test} {{node}}"


# The command for each kind of hardware that has one. The first that the finding has is used.
_Row = Mapping[str, str]
_ANY, _GPU, _MELLANOX, _VERBS, _EFA, _CXI, _TCP = "any", "gpu", "mlx", "verbs", "efa", "cxi", "tcp"
_PORT_NAMES = {
    _EFA: r"efa|rdmap",
    _CXI: r"cxi\d",
    _TCP: r"eth|en[a-z]|bond\d",
    _MELLANOX: r"mlx|ibp",
    _VERBS: r"(?!eth|en[a-z]|bond\d)",
}
_COMPUTE = {NVIDIA: _DIAG, AMD: _RVS + "gst_single.conf"}
_DEVICE_STATE = {NVIDIA: _QUERY, AMD: "{on} amd-smi static"}
_GPU_LINKS = {NVIDIA: _NVLINKS, AMD: "{on} amd-smi xgmi"}
_NVLINK_FABRIC = {_ANY: _QUERY + " | grep -A 12 Fabric"}
_PCIE = {NVIDIA: _QUERY, AMD: "{on} amd-smi metric --pcie"}
_PORT_STATE = {
    _EFA: "{on} fi_info -p efa -t FI_EP_RDM",
    _CXI: "{on} cxi_stat -d {adapter}",
    _TCP: "{on} ip -s link show {adapter}",
    _VERBS: "{on} ibstat {adapter} {number}",
    _ANY: "{on} rdma link show",
}
_BANDWIDTH = {
    _EFA: _ACROSS,
    _CXI: _ACROSS,
    _TCP: _IPERF,
    _VERBS: _both_ends("ib_write_bw -d {adapter} -i {number} -b -D 20 --report_gbits"),
    _GPU: _ACROSS,
    _ANY: _IPERF,
}
_FABRIC = {_GPU: _ACROSS, _ANY: _IPERF}
_TESTS = {name: name.replace("all_to_all", "alltoall") for name in COLLECTIVES}

_BY_CHECK: dict[str, _Row] = {
    **dict.fromkeys(("matmul", "burn_in", "matmul_answer", "wrong_answer", "training"), _COMPUTE),
    "memory_bandwidth": {NVIDIA: _COPY + "device_local_copy", AMD: _RVS + "babel.conf"},
    **{
        check: {NVIDIA: f"{_COPY}{check}_memcpy_ce", AMD: _RVS + "pebb_single.conf"}
        for check in ("host_to_device", "device_to_host")
    },
    **{check: {_GPU: _IN_NODE} for check in ("node_all_reduce", "nccl_tests", "all_reduce_gap")},
    "dcgm_diag": {_ANY: "{on} dcgmi diag -r 2{gpu}"},
    "device_response": _COMPUTE,
    "gpu_lost": {NVIDIA: "{on} nvidia-smi -L", AMD: "{on} amd-smi list"},
    "throttling": {
        NVIDIA: _QUERY + " -d PERFORMANCE,TEMPERATURE,POWER,CLOCK",
        AMD: "{on} amd-smi metric --temperature --power --clock",
    },
    "ecc": {NVIDIA: _QUERY + " -d ECC", AMD: "{on} amd-smi metric --ecc"},
    "gpu_errors": {NVIDIA: _DIAG, AMD: "{on} amd-smi metric --ecc --pcie"},
    "remapped_rows": {_ANY: _QUERY + " -d ROW_REMAPPER"},
    "bad_pages": {_ANY: "{on} amd-smi bad-pages"},
    "gpu_recovery": {_ANY: _QUERY},
    **dict.fromkeys(("nvlink", "xgmi"), _GPU_LINKS),
    "pcie": _PCIE,
    "xid": {_ANY: "{on} sudo dmesg -T | grep Xid"},
    "sxid": {_ANY: "{on} sudo dmesg -T | grep SXid"},
    "amdgpu": {_ANY: "{on} sudo dmesg -T | grep amdgpu"},
    **dict.fromkeys(("nvlink_domain", "nvlink_fabric"), _NVLINK_FABRIC),
    "nvlink_all_reduce": {_ANY: _ACROSS},
    **{
        f"storage_{verb}{suffix}": {_ANY: _FIO + verb}
        for verb in ("write", "read")
        for suffix in ("", "_alone")
    },
    **{
        f"storage_{verb}_total": {_ANY: f"{{across}} {_IOR} {flags}"}
        for verb, flags in (("write", "-w"), ("read", "-w -r -C"))
    },
    **{
        check: {_ANY: _FIO + "write --verify=crc32c"}
        for check in ("storage_errors", "storage_answer")
    },
    **{f"storage_{verb}_files": {_ANY: _FIO_FILES} for verb in ("create", "read")},
    "storage_mount": {_ANY: "{on} timeout 30 df -T {path}"},
    "cold_import": {_ANY: "{on} python3 -X importtime -m torch.utils.collect_env"},
    **dict.fromkeys(("port_state", "rail_down"), _PORT_STATE),
    "port_errors": {_MELLANOX: "{on} sudo mlxlink -d {adapter} --show_counters", **_PORT_STATE},
    "carrier": {_ANY: "{on} ip -s -s link show"},
    "mtu": {_ANY: "{on} ip link show"},
    "reachability": {_ANY: _PING},
    "packet_loss": {_ANY: "{on_peer} ping -q -c 500 -i 0.2 -s 9000 {node}"},
    "pair_bandwidth": _BANDWIDTH,
    "pair_latency": {
        **dict.fromkeys((_EFA, _CXI), "{across} sendrecv_perf_mpi -b 8 -e 8"),
        _VERBS: _both_ends("ib_write_lat -d {adapter} -i {number}"),
        _GPU: "{across} sendrecv_perf_mpi -b 8 -e 8",
        _ANY: "{on_peer} ping -c 20 {node}",
    },
    "cross_rail_bandwidth": {_GPU: "{across} alltoall_perf_mpi -b 1G -e 1G", _ANY: _IPERF},
    **dict.fromkeys(("uplink_bandwidth", "path_bandwidth", "weak_scaling"), _FABRIC),
    **{check: {_GPU: _ACROSS + " -c 10"} for check in ("wrong_transfer", "collective_answer")},
    **{
        check + suffix: {_GPU: f"{{across}} {test}_perf_mpi -b {size} -e {size}", _ANY: _IPERF}
        for check, test in _TESTS.items()
        for suffix, size in (("", "1G"), (MID_SIZE, "32M"))
    },
    "nccl_transport": {_GPU: _NCCL_LOG + "'Using network'"},
    "gpudirect": {_GPU: _NCCL_LOG + "'via NET'"},
}
# These checks have many causes, which only their messages tell apart. The first match is used.
_BY_WORDS: dict[str, dict[str, _Row]] = {
    "inventory": {
        "NVLink domain": _NVLINK_FABRIC,
        "NVLinks|xGMI": _GPU_LINKS,
        "PCIe": _PCIE,
        r"\bports?\b": _PORT_STATE,
        r"\bkernel\b": {_ANY: "{on} uname -r"},
        "processor|logical CPUs": {_ANY: "{on} lscpu"},
        "host memory": {_ANY: "{on} free -g"},
        r"\btorch\b": {},
        "": _DEVICE_STATE,
    },
    "host_setting": {
        "governor": {_ANY: "{on} cpupower frequency-info"},
        "idle states": {_ANY: "{on} cpupower idle-info"},
        "NUMA balancing": {_ANY: "{on} sysctl kernel.numa_balancing"},
        "NUMA node": {NVIDIA: "{on} nvidia-smi topo -m", AMD: "{on} amd-smi static --numa"},
        "pages of": {_ANY: "{on} getconf PAGESIZE"},
        "SMMU": {_ANY: "{on} ls /sys/bus/platform/drivers/tegra241_cmdqv"},
        "IOMMU": {_ANY: "{on} cat /proc/cmdline"},
        r"\bACS\b": {_ANY: "{on} sudo lspci -vvv | grep ACSCtl"},
        "IMEX": {_ANY: "{on} ls /dev/nvidia-caps-imex-channels"},
        "NVSHMEM": {_ANY: "{on} cat /proc/driver/nvidia/params"},
        # These differ between a login and a job. NCCL's log shows what it made of them.
        "": {_GPU: _NCCL_LOG + "'NCCL '"},
    },
}
# For any other check, and for a job that has failed.
_BY_PART: dict[str, _Row] = {
    "device": _DEVICE_STATE,
    "host": {**_COMPUTE, _ANY: _PING},
    "link": _FABRIC,
    "switch": _FABRIC,
    "storage": _BY_CHECK["storage_errors"],
}
# mpirun needs each node's name. With more nodes than this, Slurm's host list is easier to read.
_MAX_MPIRUN_NODES = 16
_OWN_STAGES = {"", *(stage.name for stages in LEVELS.values() for stage in stages)}


@dataclass(frozen=True)
class Equipment:
    """What the verdict knows about the cluster."""

    inventory: Mapping[str, str]
    # Each GPU's UUID, by node and device.
    gpus: Mapping[str, Mapping[str, str]]
    devices: int
    # All nodes, with the healthy ones first, and those behind each switch.
    nodes: Sequence[str]
    behind: Mapping[str, Sequence[str]]


def confirm_command(finding: AcceptFinding, equipment: Equipment) -> str | None:
    """Return a line for a shell, or None if no tool tests this, as for a site's own check."""
    nodes = _nodes_of(finding, equipment)
    # No quoting would keep such a name from being read as an option, or on one line.
    if finding.stage not in _OWN_STAGES or not nodes or not all(map(_is_a_name, nodes)):
        return None
    node, *others = nodes
    port = _port_of(finding, node)
    vendor = _vendor_of(equipment.inventory.get(DEVICE_NAME, ""))
    kinds = {_ANY, vendor, vendor and _GPU}
    kinds.update(kind for kind, start in _PORT_NAMES.items() if port and re.match(start, port))
    template = next((text for kind, text in _row_of(finding).items() if kind in kinds), None)
    if template is None or (not others and re.search("{on_peer}|{across}|{in_pair}", template)):
        return None
    uuid = _uuid_of(finding, node, equipment)
    adapter, _, number = port.partition(":")
    # A finding about one node needs only one partner, unless a job over many has found it.
    is_wide = len(finding.nodes) != 1 or finding.check == "collective_answer"
    return template.format(
        on=f"ssh {shlex.quote(node)}",
        in_background=f"ssh -n {shlex.quote(node)}",
        on_peer=f"ssh {shlex.quote(nodes[-1] if finding.switch else (others or nodes)[0])}",
        across=_launcher(nodes if is_wide else nodes[:2], equipment.devices),
        in_pair=_launcher(nodes[:2], equipment.devices),
        node=_remote(node),
        shared_path=shlex.quote(finding.path or "."),
        path=_remote(finding.path) if finding.path else '"$PWD"',
        devices=equipment.devices,
        gpu=f" -i {_remote(uuid)}" if uuid else "",
        only_gpu=f"CUDA_VISIBLE_DEVICES={_remote(uuid)} " if uuid else "",
        adapter=_remote(adapter),
        number=_remote(number or "1"),
    )


def _row_of(finding: AcceptFinding) -> _Row:
    if (finding.check, finding.part) == ("wrong_answer", "host"):
        return {_GPU: _IN_NODE + " -c 10"}
    for words, row in _BY_WORDS.get(finding.check, {}).items():
        if re.search(words, finding.message.partition(": ")[2] or finding.message):
            return row
    return _BY_CHECK.get(finding.check) or _BY_PART[finding.part]


def _nodes_of(finding: AcceptFinding, equipment: Equipment) -> list[str]:
    """Return the nodes at fault, led by the one that the finding has ids for, and then partners."""
    with_ids = {name.partition(" ")[0] for name in finding.hardware}
    own = finding.nodes or equipment.behind.get(finding.switch or "", [])
    nodes = [*sorted(own, key=lambda node: node not in with_ids), *in_order(finding.partners)]
    if not nodes:
        return list(equipment.nodes)
    inside = set(own)
    if inside.issuperset(nodes) and (finding.switch or len(nodes) == 1):
        nodes += [node for node in equipment.nodes if node not in inside][: len(own)]
    return list(dict.fromkeys(nodes))


def _port_of(finding: AcceptFinding, node: str) -> str:
    """Return the port that a finding names. A rail may have several, as in `efa_0 and efa_1`."""
    named = [
        value.partition(" ")[0]
        for name, value in finding.hardware.items()
        if name.startswith(f"{node} ") and name.endswith(" port")
    ]
    if finding.part == "link":
        named[:0] = re.findall(rf"^{re.escape(node)} (\S+): ", finding.message)
    elif finding.check == "rail_down":  # it is down on all nodes
        named += re.findall(r"^(\S+?):? ", finding.message)
    return next(filter(_is_a_name, named), "")


def _uuid_of(finding: AcceptFinding, node: str, equipment: Equipment) -> str | None:
    named = re.search(rf"(?<!\S){re.escape(node)} (cuda:\d+):", finding.message)
    if not named:
        return None
    now = equipment.gpus.get(node, {}).get(named[1])
    return finding.hardware.get(f"{node} {named[1]} {UUID}", now)


def _vendor_of(device_name: str) -> str | None:
    """Return a GPU's vendor, or None for a CPU."""
    known = HARDWARE.get(gpu_type_of(device_name) or "")
    if known and known.is_gpu:
        return known.vendor
    if re.match(r"NVIDIA (?!Grace|Vera)|Tesla|Quadro|GRID", device_name):
        return NVIDIA
    # A CPU may be named as in `AMD Ryzen 7 with Radeon Graphics`.
    return AMD if re.match(r"(AMD )?(Instinct|Radeon)", device_name) else None


def _launcher(nodes: Sequence[str], devices: int) -> str:
    """Return the words that start one process for each GPU of these nodes."""
    if len(nodes) > _MAX_MPIRUN_NODES:
        counts = f"-N {len(nodes)} --ntasks-per-node={devices} --gpus-per-node={devices}"
        return f"srun --mpi=pmix -w {shlex.quote(compress(nodes))} {counts}"
    hosts = ",".join(f"{node}:{devices}" for node in nodes)
    return f"mpirun -np {len(nodes) * devices} -H {shlex.quote(hosts)}"


def _is_a_name(text: str) -> bool:
    return text.isprintable() and not text.startswith("-")


def _remote(text: str) -> str:
    """Quote a word for the local shell and for the one that ssh starts."""
    return shlex.quote(shlex.quote(text))

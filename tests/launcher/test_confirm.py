"""The vendor's command for each finding. Each is compared with what its tool's manual gives."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import llmb_run
from llmb_run.accept.output import confirm
from llmb_run.accept.output.confirm import Equipment, confirm_command
from llmb_run.accept.rules.assessment import found
from llmb_run.report.faults import CLUSTER
from llmb_run.topology.criteria import CRITERIA

H100, MI300X, EPYC = "NVIDIA H100 80GB HBM3", "AMD Instinct MI300X", "AMD EPYC 9654 96-Core"
NODES = [f"n{number}" for number in range(1, 21)]
PAIR = "mpirun -np 16 -H n3:8,n1:8"
OF_GPU = {"message": "n3 cuda:1: it is slow.", "hardware": {"n3 cuda:1 UUID": "GPU-old"}}


def command(check, part, device=H100, **fields):
    gpus = {"n3": {"cuda:1": "GPU-new"}}
    equipment = Equipment({"device": device}, gpus, 8, NODES, {"s2": ["n3", "n4"]})
    fields = {"nodes": ["n3"], "stage": "nodes", **fields}
    finding = replace(found("slow", part, CLUSTER, check, "n3: it is slow.", None), **fields)
    return confirm_command(finding, equipment)


def on_port(name):
    return {"hardware": {"n3 port GUIDs": "mlx5_0 1", "n3 rail 5 port": name}, "partners": ["n7"]}


@pytest.mark.parametrize(
    ("check", "part", "fields", "expected"),
    [
        ("matmul", "device", OF_GPU, "ssh n3 dcgmi diag -r 3 -i GPU-old"),
        ("ecc", "device", {**OF_GPU, "hardware": {}}, "ssh n3 nvidia-smi -q -i GPU-new -d ECC"),
        ("ecc", "device", {**OF_GPU, "device": MI300X}, "ssh n3 amd-smi metric --ecc"),
        (
            "host_to_device",
            "device",
            {**OF_GPU, "nodes": ["n1", "n2", "n3"]},
            "ssh n3 CUDA_VISIBLE_DEVICES=GPU-old nvbandwidth -b 1024 -t host_to_device_memcpy_ce",
        ),
        ("wrong_answer", "host", {}, "ssh n3 all_reduce_perf -b 1G -e 1G -g 8 -c 10"),
        (
            "pair_bandwidth",
            "link",
            on_port("mlx5_9:2"),
            "ssh -n n3 ib_write_bw -d mlx5_9 -i 2 -b -D 20 --report_gbits & sleep 2; "
            "ssh n7 ib_write_bw -d mlx5_9 -i 2 -b -D 20 --report_gbits n3",
        ),
        ("pair_bandwidth", "host", {}, f"{PAIR} all_reduce_perf_mpi -b 1G -e 1G"),
        (
            "pair_bandwidth",
            "link",
            {"device": EPYC},
            "ssh -n n3 iperf3 -s -1 & sleep 2; ssh n1 iperf3 -c n3 -P 8 --bidir",
        ),
        ("port_state", "link", on_port("mlx5_9"), "ssh n3 ibstat mlx5_9 1"),
        ("port_state", "link", on_port("cxi2"), "ssh n3 cxi_stat -d cxi2"),
        (
            "port_state",
            "link",
            on_port("rdmap79s0 and rdmap80s0"),
            "ssh n3 fi_info -p efa -t FI_EP_RDM",
        ),
        (
            "port_errors",
            "link",
            {"message": "n3 mlx5_4: during the test, link_downed +1."},
            "ssh n3 sudo mlxlink -d mlx5_4 --show_counters",
        ),
        (
            "rail_down",
            "switch",
            {"nodes": [], "message": "mlx5_5 (rail 5): down on all of n[1-20]."},
            "ssh n1 ibstat mlx5_5 1",
        ),
        (
            "uplink_bandwidth",
            "switch",
            {"nodes": [], "switch": "s2", "partners": ["n3", "n4"]},
            "mpirun -np 32 -H n3:8,n4:8,n1:8,n2:8 all_reduce_perf_mpi -b 1G -e 1G",
        ),
        (
            "all_to_all_mid",
            "switch",
            {"nodes": [], "partners": NODES},
            "srun --mpi=pmix -w 'n[1-20]' -N 20 --ntasks-per-node=8 --gpus-per-node=8 "
            "alltoall_perf_mpi -b 32M -e 32M",
        ),
        (
            "gpudirect",
            "host",
            {"nodes": NODES},
            "mpirun -np 16 -H n1:8,n2:8 env NCCL_DEBUG=INFO all_reduce_perf_mpi -b 1G -e 1G "
            "| grep 'via NET'",
        ),
        ("reachability", "link", {"nodes": ["n3", "n9"]}, "ssh n9 ping -c 20 -s 9000 n3"),
        (
            "inventory",
            "device",
            {"message": "n3 cuda:1: NVLinks up is 16, but the others have 18."},
            "ssh n3 nvidia-smi nvlink --status -i GPU-new",
        ),
        (
            "host_setting",
            "host",
            {"message": "n3: the CPU governor is powersave."},
            "ssh n3 cpupower frequency-info",
        ),
        ("xgmi", "device", {"device": MI300X}, "ssh n3 amd-smi xgmi"),
        ("matmul", "device", {"device": EPYC}, None),
        ("matmul", "device", {"stage": "site_check"}, None),
        ("matmul", "device", {"nodes": ["-v"]}, None),
    ],
)
def test_the_command_fits_the_check_and_the_hardware(check, part, fields, expected):
    assert command(check, part, **fields) == expected


def test_every_check_has_a_row():
    package = Path(llmb_run.__file__).parent
    # The serving benchmark is not a stage of `accept`.
    paths = (path for path in (package / "checks").rglob("*.py") if path.parent.name != "serving")
    source = "".join(path.read_text() for path in paths)
    flagged = set(re.findall(r'(?:flag|GpuFault|LoggedError)\(\s*"(\w+)"', source))
    assert {"xid", "ecc", "carrier"} <= flagged
    assert {*flagged, *CRITERIA} - {*confirm._BY_CHECK, *confirm._BY_WORDS} == set()
    for check in confirm._BY_CHECK:
        assert command(check, "link") and "{" not in command(check, "link")


def test_a_name_stays_text_in_both_shells():
    name = "n3 $(echo x); 'y"
    line = command("reachability", "link", nodes=[name, "n 9"])
    tools = 'ping() { printf "%s\\n" "$@"; }; ssh() { echo "$1"; shift; eval "$*"; }; '
    printed = subprocess.run(["bash", "-c", tools + line], capture_output=True, text=True).stdout
    assert printed.splitlines() == ["n 9", "-c", "20", "-s", "9000", name]

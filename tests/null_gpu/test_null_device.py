"""The null device fails like a GPU on an offline node, and is never mistaken for a real one."""

import json
import os
import subprocess
import sys

import pytest

from machines import file_tree
from machines.machine import Machine
from support import ROOT, WORKLOADS
from support.install import BIN, SHORT_NODES, events
from support.kubernetes import free_port
from support.null_gpu import RUN, run_job
from support.warm import COLD

pytestmark = [pytest.mark.train, pytest.mark.slow, pytest.mark.long]

FAULTS = """
import socket, torch, pytest
held = torch.empty(80 * 10**9, dtype=torch.uint8, device="cuda")
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(10 * 10**9, dtype=torch.uint8, device="cuda")
del held
torch.empty(83 * 10**9, dtype=torch.uint8, device="cuda")
with pytest.raises(RuntimeError, match="same device"):
    torch.ones(2, device="cuda") + torch.ones(2)
with pytest.raises(socket.gaierror):
    socket.getaddrinfo("hub.invalid", 443)
torch.ones(2, device="cuda").sum().item()
import ctypes; ctypes.CDLL(None).null_cuda_note(b"end")
"""


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "expandable_segments:False"])
def test_it_runs_out_of_memory_and_logs_waits_and_lookups(tmp_path, allocator):
    log = tmp_path / "calls.log"
    env = os.environ | {"NULL_CUDA_LOG": str(log), "PYTORCH_ALLOC_CONF": allocator}
    subprocess.run([RUN, "--exec", sys.executable, "-c", FAULTS], env=env, check=True)
    assert "network lookup hub.invalid\n" in log.read_text()
    assert log.read_text().endswith("wait stream\nend\n")


def test_a_fine_tune_that_asks_for_hub_kernels_is_seen_to_reach_for_them(tmp_path):
    line = f"finetune_qwen tiny bf16 1 run_dir={tmp_path}"
    with pytest.raises(AssertionError, match="kernels-community"):
        run_job(line, USE_HUB_KERNELS="YES", HF_HOME=str(tmp_path / "empty"), **COLD)
    assert "network lookup" in (tmp_path / "calls.log").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("pretrain_llama3.1 tiny bf16", "WORKLOAD SIZE DTYPE SCALE"),
        ("pretrain_lama tiny bf16 1", "pretrain_llama3.1"),
        ("pretrain_llama3.1 tiny bf16 2 tp=3", "tp=3"),
    ],
)
def test_a_wrong_request_is_explained(words, message):
    done = subprocess.run([RUN, *words.split()], capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_accept_checks_each_device_and_fails_it_for_its_wrong_answers(install):
    site = install(gpu_type="h100", gpus_per_node=2)
    site.program = RUN
    site.env["NULL_CUDA_GPUS"] = "2"
    words = f"accept --level quick --peers-only {SHORT_NODES} --set storage_mb=8"
    verdict = site.json(f"--exec {BIN / 'llmb-run'} {words} --set matmul_size=1024", code=3)
    measured = {item["check"] for item in verdict["checks"]}
    assert measured >= {"matmul", "memory_bandwidth", "host_to_device", "device_to_host"}
    assert verdict["inventory"].keys() >= {"driver", "VBIOS"}
    messages = " ".join(finding["message"] for finding in verdict["findings"])
    assert "wrong" in messages and "raised" not in messages


# A rank whose sends raise the counter of the port that its GPU is given, as an adapter's would.
ON_SIMULATED_PORTS = """
import os, pathlib, runpy, sys
import torch.distributed as dist
from llmb_run.checks import pairs
from llmb_run.checks.readers import sysfs
from machines import file_tree
from machines.machine import Machine

node = Machine("gcp-a4").nodes["n1"]
sysfs.ROOT = pathlib.Path(os.environ["NODE_ROOT"])
pairs.pci_address = node.gpus.__getitem__
send = dist.send

def counted_send(tensor, partner):
    file_tree.add_sent(sysfs.ROOT, node, os.environ["OWN_PORT"], tensor.nbytes)
    return send(tensor, partner)

dist.send = counted_send
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_accept_takes_the_rails_from_the_counters_that_rose(tmp_path):
    """The PCI tree suggests mlx5_0 for GPU 0, and mlx5_1 for GPU 1."""
    command = [RUN, "--exec", sys.executable, "-c", ON_SIMULATED_PORTS]
    command += [WORKLOADS / "accept/fabric/train.py", f"--output_dir={tmp_path}"]
    command += ["--pair_seconds=0.05", "--soak_seconds=0", "--pair_message_mb=1"]
    common = {"WORLD_SIZE": "6", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= {"NULL_CUDA_GPUS": "2", "PYTHONPATH": str(ROOT / "tests")}
    ranks = []
    for node, ports in enumerate([(1, 0), (1, 0), (6, 2)]):
        file_tree.write_tree(tmp_path / f"n{node}", Machine("gcp-a4").nodes["n1"])
        for gpu, port in enumerate(ports):
            own = {"RANK": str(2 * node + gpu), "LOCAL_RANK": str(gpu), "OWN_PORT": f"mlx5_{port}"}
            own |= {"LLMB_NODE_NAME": f"n{node}", "NODE_ROOT": str(tmp_path / f"n{node}")}
            ranks.append(subprocess.Popen(command, env=os.environ | common | own))
    assert [rank.wait() for rank in ranks] == [0] * 6
    notes = [event["node_note"] for event in events(tmp_path, "node_note")]
    used = [note["facts"]["port"] for note in notes if note["device"]]
    assert used == [f"mlx5_{port}" for port in (1, 0, 1, 0, 6, 2)]
    assert {
        len(event["pair_transfer"]["rates"]) for event in events(tmp_path, "pair_transfer")
    } == {2}


def test_accepts_transfers_between_two_nodes(tmp_path):
    command = [RUN, "--exec", sys.executable, WORKLOADS / "accept/fabric/train.py"]
    command += [f"--output_dir={tmp_path}", "--pair_seconds=0.05", "--soak_seconds=0"]
    ranks = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [
        subprocess.Popen(command, env=os.environ | ranks | {"RANK": n, "LLMB_NODE_NAME": f"n{n}"})
        for n in "01"
    ]
    assert [node.wait() for node in nodes] == [0, 0]
    transfers = [event["pair_transfer"] for event in events(tmp_path, "pair_transfer")]
    assert {(item["sender"], item["receiver"]) for item in transfers} == {
        ("n0", "n1"),
        ("n1", "n0"),
    }
    result = json.loads((tmp_path / "result.json").read_text())
    assert {finding["check"] for finding in result["findings"]} == {"wrong_transfer"}
    assert any("null GPU" in text for text in result["stand_ins"])

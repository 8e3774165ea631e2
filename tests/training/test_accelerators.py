"""The GPU and Trainium code paths, with only the runtime stubbed."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

from llmb_run.contract.errors import UserError
from llmb_run.contract.records import host
from llmb_run.contract.records.spec import JobSpec
from llmb_run.train import device, numa
from llmb_run.train.models import attention
from llmb_run.train.monitoring import provenance
from llmb_run.train.monitoring.progress import RankProgress, laggards
from llmb_run.train.mpi import setup as mpi
from llmb_run.train.session import Session
from support import ROOT
from support.install import events
from support.ranks import XLA_ON_THE_CPU, launcher

pytestmark = pytest.mark.train

CUDA = torch.device("cuda", 0)
ON_RANKS = Path(__file__).with_name("on_ranks.py")


class Event:
    """Passed only when the test says that the GPU has come this far."""

    def __init__(self, queue):
        self.queue = queue

    def record(self):
        self.place = self.queue.recorded = self.queue.recorded + 1

    def query(self):
        return self.place <= self.queue.passed


@pytest.fixture
def gpu(monkeypatch):
    """Stub torch's device queries to report one H100."""
    found = SimpleNamespace(name="NVIDIA H100 80GB HBM3", total_memory=81559 * 2**20, uuid="a")
    vars(found).update(pci_domain_id=0, pci_bus_id=0x18, pci_device_id=0, count=1, chosen=None)
    found.recorded = found.passed = 0
    answers = {
        "get_device_name": lambda *_: found.name,
        "get_device_properties": lambda *_: found,
        "get_device_capability": lambda *_: (9, 0),
        "device_count": lambda: found.count,
        "set_device": lambda index: setattr(found, "chosen", index),
        "Event": lambda: Event(found),
        "nccl.version": lambda: (2, 28, 3),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(f"torch.cuda.{name}", answer)
    monkeypatch.setattr("torch.backends.cudnn.version", lambda: 91900)
    return found


@pytest.fixture
def session(gpu, world, tmp_path):
    on_gpu = replace(world, device=CUDA, backend="nccl", control=dist.group.WORLD)
    spec = JobSpec("pretrain_x", "8b", "fp32", 1, "h100", {}, device_memory_gb=80)
    # A gather over NCCL would leave buffers for every peer on rank 0.
    with mock.patch("torch.distributed.gather_object", side_effect=AssertionError):
        made = Session(spec, tmp_path, on_gpu)
        made.check_ranks()
    yield made
    made.watchdog.disarm()


def test_tf32_is_held_against_its_own_peak(session, monkeypatch):
    session.start(1, 1, "fp32")
    # The setting that TORCH_ALLOW_TF32_CUBLAS_OVERRIDE causes at start-up.
    monkeypatch.setattr("torch.backends.cuda.matmul", SimpleNamespace(fp32_precision="tf32"))
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    session.start(1, 1, "fp32")
    plain, in_image = events(session.run_dir, "start")
    assert (plain["peak"]["tflops"], plain["stand_ins"]) == (67, [])
    assert (in_image["peak"]["tflops"], in_image["peak"]["dtype"]) == (494.5, "tf32")
    assert "TF32" in in_image["stand_ins"][0] and in_image["versions"]["cudnn"] == "91900"
    assert in_image["environment"]["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] == "1"
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not device.uses_tf32(CUDA)


def test_amds_versions_and_variables_are_recorded(gpu, monkeypatch, tmp_path):
    (tmp_path / "version").write_text("6.14.14\n")
    monkeypatch.setattr(provenance, "_AMD_DRIVER", tmp_path / "version")
    monkeypatch.setattr("torch.version.hip", "7.0.2")
    monkeypatch.setenv("HSA_NO_SCRATCH_RECLAIM", "1")
    versions = provenance.versions(CUDA)
    assert versions.items() >= {"rocm": "7.0.2", "rccl": "2.28.3", "driver": "6.14.14"}.items()
    assert "cuda" not in versions
    assert "HSA_NO_SCRATCH_RECLAIM" in host.environment(JobSpec("", "", "", 1, "mi300x", {}))


def test_a_smaller_gpu_than_planned_is_named(session, gpu, capsys):
    assert "WARNING" not in capsys.readouterr().out
    gpu.total_memory = 40 * 2**30
    session.check_ranks()
    assert "Set `device_memory_gb: 42`" in capsys.readouterr().out


def test_a_rank_may_see_only_its_own_gpu_but_not_share_one(session, gpu, monkeypatch):
    assert device.claim_device("h100", "mpi", 3) == CUDA and gpu.chosen == 0
    session.ranks = [*session.ranks, session.ranks[0] | {"rank": 1}]
    with pytest.raises(UserError, match="Ranks 0 and 1 share a GPU"):
        session.check_ranks()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(UserError, match="sees 1 GPU"):
        device.claim_device("h100", "nccl", 3)


def test_checkpoints_keep_off_nccl(session):
    group = session.world.checkpoint_group
    assert group is not dist.group.WORLD and dist.get_backend(group) == "gloo"
    with (
        mock.patch("torch.distributed.new_group", side_effect=RuntimeError("no address")),
        pytest.raises(UserError, match="GLOO_SOCKET_IFNAME"),
    ):
        _ = replace(session.world).checkpoint_group


def test_a_hung_gpu_is_named_though_every_host_has_run_ahead(gpu):
    def reached(passed):
        gpu.recorded = 0
        gpu.passed = passed
        progress = RankProgress(CUDA)
        blocks = [torch.nn.Linear(1, 1) for _ in range(3)]
        progress.follow(blocks)
        torch.nn.Sequential(*blocks)(torch.ones(1)).backward()
        assert gpu.recorded == 6
        return progress.reached()

    assert [reached(passed).shared for passed in (6, 4, 5)] == [6, 4, 5]
    assert laggards([reached(5), reached(4), reached(5)]) == [1]


def test_mpi_reads_gradients_only_after_the_gpu_has_written_them(world, monkeypatch):
    calls = []
    stream = SimpleNamespace(synchronize=lambda: calls.append("wait"))
    monkeypatch.setattr("torch.cuda.current_stream", lambda: stream)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda tensor: calls.append("reduce"))
    monkeypatch.setattr("torch.futures.Future", mock.MagicMock())
    with FakeTensorMode():
        gradients = torch.empty(mpi.DEVICE_PIECE_BYTES // 2, dtype=torch.bfloat16, device=CUDA)
        mpi.reduce_bucket(None, SimpleNamespace(buffer=lambda: gradients))
    assert calls == ["wait", "reduce"] * 2
    monkeypatch.setattr("torch.distributed.get_backend", lambda: "mpi")
    with pytest.raises(UserError, match="not CUDA-aware"):
        mpi.require_cuda_support()


@pytest.mark.parametrize(
    ("allowed", "expected"), [(range(64), {*range(4), *range(32, 36)}), (range(2, 30), None)]
)
def test_a_rank_is_bound_to_its_gpus_cores_if_it_has_enough(
    gpu, monkeypatch, tmp_path, allowed, expected
):
    (tmp_path / "0000:18:00.0").mkdir()
    (tmp_path / "0000:18:00.0/local_cpulist").write_text("0-3,32-34,35\n")
    bound = {}
    monkeypatch.setattr(numa, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr("os.sched_setaffinity", bound.__setitem__)
    numa.bind_to_near_cores(CUDA)
    assert bound.get(os.getpid()) == expected


def test_unpadded_batches_keep_cudnn_from_planning_each_shape(gpu):
    try:
        assert attention.prepare_kernel(CUDA) == torch.backends.cuda.is_flash_attention_available()
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def test_compiling_without_a_compiler_is_explained(monkeypatch):
    from llmb_run.train.parallel.compiling import check_compiler

    monkeypatch.setenv("CC", "/no/gcc")
    with pytest.raises(UserError, match=r"needs a compiler \(/no/gcc\).*compile=false"):
        check_compiler(CUDA)


def test_async_tensor_parallel_is_enabled_for_its_group(world):
    from torch._inductor import config
    from torch.distributed import _symmetric_memory

    from llmb_run.train.parallel.compiling import overlap_tensor_parallel

    mesh = dist.init_device_mesh("cpu", (1,))
    with config.patch(_micro_pipeline_tp=False):
        overlap_tensor_parallel(mesh)
        assert config._micro_pipeline_tp
    assert mesh.get_group().group_name in _symmetric_memory._group_name_to_store


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_gpu_benchmark_rehearses_on_the_cpu():
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/gpu.py"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    ratios = dict(re.findall(r"^(.*?)(?: \(losses.*)?: ([\d.e+-]+) \(from", done.stdout, re.M))
    assert len(ratios) == 9 and all(float(ratio) > 0 for ratio in ratios.values()), done.stdout
    assert "NO GPU" in done.stdout


@pytest.mark.slow
def test_on_xla_each_subgroup_knows_all_of_its_kind():
    if not (python := os.environ.get("LLMB_TEST_XLA_PYTHON")):
        pytest.skip("LLMB_TEST_XLA_PYTHON names no environment with torch-xla")
    env = os.environ | XLA_ON_THE_CPU
    done = subprocess.run([python, ON_RANKS, "xla_groups"], env=env, capture_output=True, text=True)
    assert done.stdout == "checked\n", done.stderr


@pytest.mark.slow
def test_on_trn2_the_process_group_starts_the_runtime():
    done = subprocess.run([sys.executable, ON_RANKS, "neuron"], capture_output=True, text=True)
    assert done.stdout == "checked\n", done.stderr


@pytest.mark.slow
def test_time_outs_gradient_buffers_and_collectives_on_two_ranks(tmp_path):
    done = subprocess.run(
        [*launcher(2), ON_RANKS, "layouts", tmp_path], capture_output=True, text=True
    )
    assert done.stdout.count("checked") == 2, done.stderr[-4000:]

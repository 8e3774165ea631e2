"""The serving benchmark with vLLM on a real GPU. It needs vLLM in this Python, and AIPerf."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest

from llmb_run.train.device import local_gpu_type, local_hardware
from support import ROOT
from support.install import ANY_RANK_SPEED, Install, program_of, sets
from support.serving import processes_with
from support.warm import COLD

GPU_TYPE = local_gpu_type()
_NEEDS = {
    "a GPU": local_hardware(GPU_TYPE).is_gpu,
    "vLLM in this Python": importlib.util.find_spec("vllm"),
    "`aiperf` on the PATH": shutil.which("aiperf"),
}
MISSING = [name for name, is_there in _NEEDS.items() if not is_there]
# CI has no GPU, and fails a test that skips.
__test__ = not (MISSING and os.environ.get("CI"))
pytestmark = [
    *(pytest.mark.train, pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1200)),
    pytest.mark.skipif(bool(MISSING), reason=f"it needs {' and '.join(MISSING)}"),
]
# A folder, for a machine that cannot reach the hub.
MODEL = os.environ.get("LLMB_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


def test_vllm_serves_from_each_gpu(tmp_path):
    import torch

    scale = min(torch.cuda.device_count(), 2)
    site = Install(tmp_path, gpu_type=GPU_TYPE, gpus_per_node=scale)
    site.program = program_of(ROOT, tmp_path)
    site.env |= COLD  # CUDA does not survive a fork
    load = sets(model=MODEL, output_tokens=256, concurrency=4, levels=2, waves=4)
    job = site.submit(f"-w inference_serving -s 8b --scale {scale} {load} {ANY_RANK_SPEED}")
    site.finished(job)
    result = json.loads(Path(job["run_dir"], "result.json").read_text())
    assert result["valid"] and not result["findings"]
    assert result["versions"]["vllm"] == importlib.metadata.version("vllm")
    measured = result["measurements"]
    devices = [item["labels"]["device"] for item in measured if item["judged"]]
    assert devices == [f"cuda:{number}" for number in range(scale)]
    alone, together = (item["value"] for item in measured if item["name"] == "throughput")
    assert together > 1.5 * alone
    assert not processes_with(f"LLMB_AIPERF_HOME={tmp_path}")

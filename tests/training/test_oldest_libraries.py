"""Training on the oldest torch and transformers that we allow, and refusing older ones."""

import os
import subprocess
import sys

import pytest

from llmb_run.contract.libraries import OLDEST, release
from support import ROOT, WORKLOADS
from support.install import losses
from support.ranks import case, result, run_cases

pytestmark = [pytest.mark.train, pytest.mark.slow]

ENV = {"PYTHONPATH": f"{ROOT}/src:{ROOT}/tests"}
UNPADDED = {"batching": "unpadded", "batch_size": 2, "lora_dropout": 0, "checkpoint_interval": 3}
UNPADDED |= {"checkpoint_background": True}
PRETRAINING = {
    "tp": case("pretrain_llama3.1", tp=2, recompute_layers=1, checkpoint_interval=3),
    "fp8": case("pretrain_llama3.1", dtype="fp8", reshard_weights=False, grad_accum=2),
    "fp8-tp": case("pretrain_llama3.1", dtype="fp8", reshard_weights=False, tp=2),
    "gpt": case("pretrain_gpt3", tp=2, tp_engine="collectives"),
    "cp": case("pretrain_llama3.1", cp=2),
    "pp": case("pretrain_qwen3", pp=2, pp_schedule="interleaved"),
    "ep": case("pretrain_qwen3", ep=2, routing="learned"),
}
FINETUNES = {
    "padded": case("finetune_qwen", seq_len=128),
    "full-fsdp": case("finetune_qwen", **UNPADDED, strategy="fsdp"),
    "qlora-fsdp": case("finetune_qwen", **UNPADDED, adapter="qlora", strategy="fsdp"),
    "qlora-fsdp2": case(
        "finetune_qwen", **UNPADDED, adapter="qlora", strategy="fsdp2", dtype="bf16"
    ),
}


@pytest.fixture(scope="module")
def python():
    if not os.environ.get("LLMB_TEST_OLDEST_PYTHON"):
        pytest.skip("LLMB_TEST_OLDEST_PYTHON names no environment with the oldest libraries")
    return os.environ["LLMB_TEST_OLDEST_PYTHON"]


@pytest.fixture(scope="module")
def runs(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oldest")
    others = {
        "granite": case("finetune_granite", adapter="qlora", strategy="fsdp", eval_examples=3),
        "llama2": case("finetune_llama2"),
    }
    old = run_cases(folder / "old", 2, PRETRAINING | FINETUNES | others, python=python, env=ENV)
    # Use the same weights, since each transformers release would initialise them differently.
    same = {
        name: flags | {"model": str(old[name] / "random_base")} for name, flags in FINETUNES.items()
    }
    return old, run_cases(folder / "new", 2, PRETRAINING | same)


def test_the_versions_are_the_floors(runs):
    assert all(result(run)["valid"] for run in runs[0].values())
    versions = result(runs[0]["granite"])["versions"] | result(runs[0]["fp8"])["versions"]
    for name in ("torch", "transformers", "peft", "bitsandbytes", "torchao"):
        assert release(versions[name]) == release(OLDEST[name])


@pytest.mark.parametrize("name", PRETRAINING | FINETUNES)
def test_the_losses_are_those_of_the_newest(runs, name):
    old, new = (side[name] for side in runs)
    within = {"fp8": 0.01, "fp8-tp": 0.01, "qlora-fsdp2": 0.01, "qlora-fsdp": 1e-4}.get(name, 1e-5)
    assert losses(old) == pytest.approx(losses(new), abs=within) and len(losses(old)) == 4


def test_our_call_of_the_oldest_variable_length_attention(python):
    script = (
        "from support.flash import *; register_flash_attention(); "
        "check_packed_attention('cpu', has_kernel=True)"
    )
    subprocess.run([python, "-c", script], env=os.environ | ENV, check=True)


@pytest.mark.parametrize(("name", "version"), [("torch", "2.4.1"), ("transformers", "4.44.2")])
def test_a_job_says_what_is_too_old(tmp_path, name, version):
    (tmp_path / f"{name}-{version}.dist-info").mkdir()
    (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(
        f"Name: {name}\nVersion: {version}\n"
    )
    train = [WORKLOADS / "finetune_qwen/train.py", "--model_size=tiny", f"--output_dir={tmp_path}"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, *train], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"ERROR: {name} {version} is too old: llmb-run needs {OLDEST[name]}" in done.stderr

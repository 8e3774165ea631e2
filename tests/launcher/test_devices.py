"""What is discovered and planned on each device, and how the device is found."""

import json
import re
import shlex
import sys
from dataclasses import replace

import pytest
import yaml

from llmb_run.config.workload.catalog import read_recipes
from llmb_run.contract.estimate.layout_search import with_params
from llmb_run.contract.estimate.memory import needed_and_reserved_gb
from llmb_run.contract.libraries import OLDEST
from llmb_run.schedulers.slurm.detect import hinted_memory_gb, hinted_type
from support import ROOT
from support.recipes import recipe, recorded_run

SLURM = {"gpus_per_node": 8, "slurm": {"gpu_partition": "gpu"}}
LLAMA = "-w pretrain_llama3.1_8b -d bf16"


def discovered(site):
    return {(job["workload"], job["model_size"], job["dtype"]) for job in site.plan("--min-scale")}


@pytest.mark.parametrize("gpu", ["b300", "h100-pcie", "h100-nvl", "gh200", "mi300x", "mi355x"])
@pytest.mark.slow
def test_a_large_gpu_is_offered_all_that_an_h100_is(install, gpu):
    on_h100 = discovered(install("h100", gpu_type="h100", **SLURM))
    assert discovered(install(gpu_type=gpu, **SLURM)) == on_h100 and len(on_h100) == 18


def test_a_size_is_offered_where_its_dtype_exists_and_it_fits(install):
    t4, l40s = (install(gpu, gpu_type=gpu, **SLURM) for gpu in ("t4", "l40s"))
    assert discovered(t4) == {("finetune_granite", "2b", "fp16"), ("finetune_llama2", "7b", "fp16")}
    assert t4.plan("-w microbenchmark_nodes --scale 8")[0]["dtype"] == "fp16"
    assert "It needs bf16 or fp8." in t4.call(f"submit {LLAMA} --scale 8", code=1).err
    assert t4.plan("-w pretrain_llama3.1_8b -d fp16 --scale 64 --force")
    assert "fit in 16 GB" in t4.call("submit -w finetune_qwen --min-scale", code=1).err
    assert l40s.plan("-w pretrain_llama3.1_405b -d bf16 --min-scale")[0]["scale"] == 256


def test_any_other_gpu_is_described_in_the_config(install):
    bare = install("bare", gpu_type="a10g", **SLURM)
    assert (
        "set peak_tflops and device_memory_gb" in bare.call(f"submit {LLAMA} --scale 8", code=1).err
    )
    forced = bare.call(f"submit {LLAMA} --scale 8 --force --dry-run --json")
    assert "every block is recomputed" in forced.err
    assert json.loads(forced.out)[0]["params"]["recompute_layers"] == 32
    site = install(gpu_type="a10g", peak_tflops={"bf16": 70}, device_memory_gb=24, **SLURM)
    assert {dtype for _, _, dtype in discovered(site)} == {"bf16", "fp16"}
    [job] = site.plan(f"{LLAMA} --scale 32")
    assert 0 < job["params"]["recompute_layers"] < 32 and job["estimated_memory_gb"] < 24


def test_by_name_a_bundled_workload_runs_at_any_scale_that_divides(install, tmp_path):
    site = install(gpu_type="gb200", slurm={"gpu_partition": "gpu"})
    sizes = ("llama3.1_8b", "llama3.1_70b", "gpt3_5b")
    for target in (*(f"pretrain_{size}" for size in sizes), "finetune_granite_2b"):
        jobs = site.plan(f"-w {target} -d bf16 --scale 24,40,72")
        assert [job["nodes"] for job in jobs] == [18, 10, 6]
    site.write("jobs.txt", "pretrain_llama3.1_8b:\n(['bf16'], [72], 1)\n")
    assert site.plan("-f jobs.txt")[0]["scale"] == 72
    assert {job["model_size"] for job in site.plan("-w pretrain_llama3.1 --scale 72")} == {
        "8b",
        "70b",
    }
    stderr = site.call("submit -w pretrain_gpt3_5b --scale 72 --dry-run").err
    assert "1024 sequences cannot be divided among its ranks, so a step has 1008" in stderr
    assert "Use scale 68 or 72" in site.call(f"submit {LLAMA} --scale 70", code=1).err
    # Discovery and outside recipes keep to their lists.
    assert "pretrain_llama3.1" not in {job["workload"] for job in site.plan("--scale 72")}
    outside = install(
        "outside", gpu_type="h100", **SLURM, **recipe(tmp_path, "pretrain_x", scales=[8, 64])
    )
    assert (
        "does not run at scale 24" in outside.call("submit -w pretrain_x_1b --scale 24", code=1).err
    )


def test_force_still_warns_of_a_job_that_cannot_fit(install):
    site = install(gpu_type="h100", **SLURM)
    line = f"submit {LLAMA} --scale 1 --dry-run"
    assert "--force submits it anyway" in site.call(line, code=1).err
    assert re.search(r"WARNING: .*needs about 1\d\d GB", site.call(f"{line} --force").err)


def test_one_gpu_has_a_real_benchmark_by_name_only(install):
    site = install(gpu_type="h100", **SLURM)
    [job] = site.plan("-w pretrain_llama3.1 -s 1b -d bf16 --scale 1")
    assert job["params"]["compile"] and job["params"]["seq_len"] == 8192
    assert "1b" not in {size for _, size, _ in discovered(site)}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{LLAMA} --scale 8", {"recompute_layers": 0, "compile": True, "reshard_weights": False}),
        ("-w pretrain_qwen3_30b -d bf16 --scale 16", {"ep": 8, "batch_size": 8, "grad_accum": 1}),
        (f"{LLAMA} --scale 8 --set gradient_checkpointing=true", {"recompute_layers": 32}),
        (f"{LLAMA} --scale 8 --set recompute_layers=5", {"recompute_layers": 5}),
        ("-w pretrain_llama3.1_70b -d bf16 --scale 64", {"tp": 1, "batch_size": 2}),
        ("-w pretrain_llama3.1_70b -d bf16 --scale 64 --set tp=8", {"tp": 8, "batch_size": 1}),
        ("-w pretrain_llama3.1_405b -d bf16 --scale 128", {"tp": 4, "pp": 1, "grad_accum": 4}),
        # Without tp its tensors would fit, but not the idle pools of FSDP's streams beside them.
        ("-w pretrain_llama3.1_70b -d fp8 --scale 32", {"tp": 2}),
        ("-w pretrain_gpt3_5b --scale 8", {"tp": 1, "batch_size": 4, "global_batch_size": 1024}),
        ("-w pretrain_gpt3_5b --scale 1024", {"batch_size": 1, "global_batch_size": 1024}),
        (
            "-w finetune_granite_2b -d bf16 --scale 8",
            {"adapter": "qlora", "strategy": "fsdp", "batch_size": 32, "grad_accum": 2},
        ),
        ("-w finetune_granite_2b -d bf16 --scale 8 --set batch_size=4", {"grad_accum": 4}),
        ("-w finetune_chess_7b --scale 8", {"strategy": "fsdp2", "master_weights": True}),
        (
            "-w finetune_qwen_1.5b -d fp32 --scale 8",
            {"batching": "padded", "backend": "mpi", "batch_size": 2, "compile": False},
        ),
    ],
)
def test_the_defaults_on_an_h100(install, line, expected):
    [job] = install(gpu_type="h100", **SLURM).plan(line)
    assert {name: job["params"][name] for name in expected} == expected


def test_trainium_keeps_tensor_parallel_8(install):
    [job] = install(gpu_type="trn1", slurm={"gpu_partition": "trn"}).plan(
        "-w pretrain_gpt3_5b --scale 32"
    )
    assert (job["params"]["tp"], job["params"]["compile"]) == (8, False)


@pytest.mark.parametrize(("size", "scale", "gpu"), [("8b", 8, "l40s"), ("70b", 64, "h100")])
def test_auto_recomputes_no_more_than_memory_needs(size, scale, gpu):
    schema = read_recipes(None, pytest.fail)["pretrain_llama3.1"].schema
    spec = schema.spec(size, "bf16", scale, gpu, {})
    one_fewer = with_params(spec, recompute_layers=spec.params["recompute_layers"] - 1)

    def has_room(job):
        memory_gb = job.device_memory_gb
        reserved_gb = max(
            reserved for _, reserved in needed_and_reserved_gb(job, schema.kind.params)
        )
        return schema.kind.memory(job).total <= 0.9 * memory_gb and reserved_gb <= 0.97 * memory_gb

    assert has_room(spec) and not has_room(one_fewer)
    on_cpu = schema.kind.memory(replace(spec, gpu_type="cpu"))
    assert on_cpu.total < schema.kind.memory(spec).total - 1  # no context, no NCCL


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("finetune_chess_7b --scale 1", "barely learns"),
        ("finetune_granite_2b -d fp8 --scale 1", "fp32, with only the adapters in fp8"),
        ("finetune_granite_2b -d bf16 --scale 1 --set model=a/b", "every block is recomputed"),
    ],
)
def test_a_poor_trade_is_named_before_submission(install, line, warning):
    site = install(gpu_type="h100", **SLURM)
    assert warning in site.call(f"submit --dry-run -w {line}").err
    assert "WARNING" not in site.call("submit --dry-run -w finetune_chess_7b --scale 8").err


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("finetune_chess_7b --set save_model=true", "barely learns"),
        ("finetune_chess_7b --set dataset=someone/games", "barely learns"),
        ("finetune_qwen_tiny --set save_model=true --set learning_rate=0", "learns nothing"),
        ("finetune_qwen_tiny --set save_model=1 --set adapter=lora --set lora_alpha=0", "nothing"),
        (
            "pretrain_llama3.1_tiny --set save_model=1 --set min_learning_rate=0 --set max_steps=1",
            "learns nothing",
        ),
        (
            "finetune_qwen_tiny --set save_model=1 --set max_steps=1 --set lr_schedule=linear",
            "is 0",
        ),
    ],
)
def test_a_model_that_is_wanted_and_would_not_learn_is_refused(install, line, told):
    site = install(gpu_type="h100", **SLURM)
    line = f"submit --dry-run -d bf16 --scale 1 -w {line}"
    assert told in site.call(line, code=1).err
    site.call(f"{line} --force")


def test_a_benchmark_saves_no_model_that_would_not_learn(install):
    site = install(gpu_type="h100", **SLURM)
    jobs = site.plan("-w finetune_chess_7b --scale 1,8")
    assert {job["scale"]: job["params"]["save_model"] for job in jobs} == {1: False, 8: True}


def test_scales_that_are_fitted_differently_stay_one_family(install):
    site = install()
    for scale, rate, count in ((8, 800, 5), (16, 1200, 2)):
        recorded_run(site, rate, scale, params={"seq_len": 1000, "recompute_layers": count})
    entries = json.loads(site.call("report --format json").out)["configurations"]
    assert entries[1]["scaling_efficiency"] == pytest.approx(0.75)


def test_amd_in_apptainer_and_on_kubernetes(install):
    container = {"image": "a.sif", "runtime": "apptainer"}
    script = install(gpu_type="mi300x", **SLURM, container=container).call(
        f"submit {LLAMA} --scale 8 --show-script"
    )
    assert " --rocm " in script.out and "--nv" not in script.out
    line = "submit -w finetune_granite_2b -d fp8 --scale 8 --show-script"
    pods = {"gpu_type": "mi300x", "scheduler": "kubeflow"}
    assert "built for CUDA" in install("bare", **pods).call(line, code=1).err
    manifest = install("pods", **pods, kubeflow={"image": "rocm"}).call(line).out
    assert "amd.com/gpu" in manifest and "nvidia.com" not in manifest
    traced = install("nsys", gpu_type="mi300x", **SLURM, profiler="nsys")
    assert "Set profiler to torch" in traced.call(f"submit {LLAMA} --scale 8 -p", code=1).err


def test_kubeflows_default_image_has_no_compiler(install):
    line = "-w finetune_granite_2b -d bf16 --scale 8"
    pods = {"gpu_type": "h100", "scheduler": "kubeflow"}
    answer = install(**pods).call(f"submit --dry-run --json {line}")
    assert "no C compiler" in answer.err and not json.loads(answer.out)[0]["params"]["compile"]
    assert install("custom", **pods, kubeflow={"image": "mine"}).plan(line)[0]["params"]["compile"]


@pytest.mark.parametrize(
    "where", [SLURM, {"scheduler": "kubeflow", "kubeflow": {"volume_claim": "a"}}]
)
def test_nsys_traces_only_the_gpu_and_is_looked_for(install, where):
    site = install(gpu_type="h100", profiler="nsys", **where)
    script = site.call(f"submit {LLAMA} --scale 8 -p --show-script").out
    assert script.index("hash nsys ||") < script.index("nsys profile -t cuda,nvtx -s none ")
    assert 'ulimit -n "$(ulimit -Hn)"' in script


def with_program(site, name, output):
    site.write(f"bin/{name}", f"#!/bin/sh\nprintf '%s\\n' {shlex.quote(output)}\n").chmod(0o755)
    return {"PATH": str(site.dir / "bin")}


def amd(name, mib):
    return [
        {"gpu": 0, "asic": {"market_name": name}, "vram": {"size": {"value": mib, "unit": "MB"}}}
    ]


@pytest.mark.parametrize(
    ("program", "output", "expected"),
    [
        ("nvidia-smi", "NVIDIA H100 80GB HBM3, 81559 MiB", {"gpu_type": "h100"}),
        ("nvidia-smi", "Tesla T4, 15360 MiB", {"gpu_type": "t4"}),
        (
            "nvidia-smi",
            "NVIDIA A100-SXM4-40GB, 40960 MiB",
            {"gpu_type": "a100", "device_memory_gb": 42},
        ),
        (
            "nvidia-smi",
            "NVIDIA H100, 65536 MiB",
            {"gpu_type": "h100-other", "device_memory_gb": 68},
        ),
        ("nvidia-smi", "NVIDIA GB10, [N/A]", {"gpu_type": "gb10"}),
        ("amd-smi", json.dumps(amd("AMD Instinct MI300X", 196592)), {"gpu_type": "mi300x"}),
        (
            "amd-smi",
            "A notice.\n" + json.dumps({"gpu_data": amd("Radeon RX 7900", 24560)}, indent=4),
            {"gpu_type": "radeonrx7900", "gpu_vendor": "amd", "device_memory_gb": 25},
        ),
    ],
)
@pytest.mark.slow
def test_the_installer_detects_the_device_and_its_memory(install, program, output, expected):
    site = install()
    env = with_program(site, program, output)
    site.run("express --dir new --scheduler local", program="llmb-install", env=env)
    config = yaml.safe_load((site.dir / "new/cluster_config.yaml").read_text())
    names = config.keys() & {"gpu_type", "gpu_vendor", "device_memory_gb"}
    assert {name: config[name] for name in names} == expected and config["gpus_per_node"] == 1


def test_the_doctor_finds_less_memory_than_planned_and_no_compiler(install):
    site = install(gpu_type="a100", gpus_per_node=1, workloads={"installed": ["finetune_granite"]})
    env = with_program(site, "nvidia-smi", "NVIDIA A100-SXM4-40GB, 40960 MiB")
    env |= {"HF_HUB_OFFLINE": "1", "CC": ""}
    checks = json.loads(site.call("doctor --json", code=1, env=env).out)
    failures = {check["name"]: check for check in checks if check["status"] == "fail"}
    assert failures["gpu memory"]["fix"] == "Set device_memory_gb to 42."
    assert failures["programs"]["detail"] == "gcc is not on the PATH"


@pytest.mark.parametrize(
    ("text", "gpu_type", "memory_gb"),
    [
        ("gpu:mi300x:8(S:0-1)", "mi300x", None),
        ("gpu:nvidia_h100_80gb_hbm3:8", "h100", None),
        ("gpu:nvidia_h100_pcie:2", "h100-pcie", None),
        ("gpu:h100_nvl:2", "h100-nvl", None),
        ("gpu:nvidia_h200_nvl:2", None, None),
        ("gb200_nvl72", "gb200", None),
        ("gpu:nvidia_gh200_480gb:1", "gh200", None),
        ("gpu:l40s:4", "l40s", None),
        ("gpu:l40:4", None, None),
        ("gpu:nvidia_a100-sxm4-40gb:4", "a100", 42),
        ("a100,240gb", "a100", None),
    ],
)
def test_slurms_names_hint_at_the_device(text, gpu_type, memory_gb):
    assert (hinted_type(text), hinted_memory_gb(gpu_type, text)) == (gpu_type, memory_gb)


def test_the_floors_are_those_of_the_extras_and_the_image():
    declared = (ROOT / "pyproject.toml").read_text() + (ROOT / "docker/Dockerfile").read_text()
    for module, version in OLDEST.items():
        pattern = rf"['\"]{module.replace('_', '-')}(?:\[\w+\])?>=([\d.]+)"
        assert set(re.findall(pattern, declared)) == {version}


@pytest.mark.parametrize(("version", "is_too_old"), [("2.9.1", True), ("2.10.0a0+nv26", False)])
def test_a_library_that_is_too_old_is_named_before_submission(
    install, tmp_path, version, is_too_old
):
    site = install(workloads={"config": {"microbenchmark_nodes": {"venv_path": str(tmp_path)}}})
    site.write(tmp_path / "lib/torch.py", "")
    site.write(
        tmp_path / f"lib/torch-{version}.dist-info/METADATA", f"Name: torch\nVersion: {version}\n"
    )
    python = f'#!/bin/sh\nPYTHONPATH={tmp_path}/lib exec {sys.executable} -S "$@"\n'
    site.write(tmp_path / "bin/python3", python).chmod(0o755)
    out = site.call("doctor -w microbenchmark_nodes", code=1 if is_too_old else 0).out
    assert ("torch 2.9.1 is too old: llmb-run needs 2.10" in out) == is_too_old

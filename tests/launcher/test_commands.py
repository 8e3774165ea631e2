"""The command line: selection, messages and exit codes."""

import os
import subprocess
import sys

import pytest

from support import ROOT
from support.install import BIN
from support.recipes import recipe
from support.warm import COLD

H100 = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu", "gpu_gres": 8}}
LLAMA = "-w pretrain_llama3.1"


def summary(jobs):
    return [(job["model_size"], job["dtype"], job["scale"]) for job in jobs]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{LLAMA} -s 9b --scale 8", "ERROR: Invalid Workload / Model Size: pretrain_llama3.1_9b"),
        ("-w pretrain_lama3.1 -s 8b --scale 8", "Did you mean 'pretrain_llama3.1'?"),
        (
            "-w finetune_qwen -s 1.5b --scale 8",
            "ERROR: Workload 'finetune_qwen' is not installed on this cluster.",
        ),
        (f"{LLAMA} -s 8b -d fp4 --scale 8", "Did you mean 'fp8'?"),
        (f"{LLAMA} -s 8b -d fp8 --scale 8,4 --exact-scales", "does not run at scale 4"),
        (f"{LLAMA} -s 8b -d fp8 --scale 132", "Use scale 128 or 136"),
        (f"{LLAMA} -s 8b --scale 0", "whole numbers from 1"),
        (f"{LLAMA} -s 8b --scale 8 -r 0", "--repeats"),
        (f"{LLAMA} -s 8b --scale 8 -r 5001", "more than 10,000 jobs"),
        (f"{LLAMA} -s 8b --scale 8 --set max_step=3", "Did you mean 'max_steps'?"),
        (f"{LLAMA} -s 8b --scale 8 --set max_steps=many", "must be a whole number"),
        (f"{LLAMA} -s 8b --scale 8 --set dataset=/no/such", "does not exist"),
        (f"{LLAMA} -s 8b --scale 8 --max-scale 8", "conflicts"),
        (f"{LLAMA} -s 8b --scale 8 -v", "No such option"),
        (f"{LLAMA} -s 8b", "Say which scales"),
    ],
)
def test_a_bad_request_says_why_and_exits_with_1(install, line, message):
    site = install(**H100, workloads={"installed": ["pretrain_llama3.1"]})
    answer = site.call(f"submit {line}", code=1)
    assert message in answer.err
    assert not (site.dir / "workloads").exists()


def test_an_unsupported_gpu(install):
    answer = install(**H100 | {"gpu_type": "t4"}).call(f"submit {LLAMA} -s 8b --scale 8", code=1)
    assert "ERROR: GPU type 't4' not supported for workload 'pretrain_llama3.1'." in answer.err


def test_the_config_is_found_here_or_in_llmb_install(install):
    site, elsewhere = install(), install("elsewhere")
    elsewhere.config.unlink()
    assert "cluster_config.yaml not found" in elsewhere.run("list", code=1).err
    assert "finetune_qwen" in elsewhere.call("list", env={"LLMB_INSTALL": str(site.dir)}).out


def test_without_sbatch_a_submission_is_a_system_failure(install, tmp_path):
    site = install(**H100 | recipe(tmp_path / "repo", "pretrain_x"))
    answer = site.call("submit -w pretrain_x -s 1b --scale 1", code=2, env={"PATH": str(BIN)})
    assert "sbatch is not on the PATH" in answer.err
    assert site.call("jobs").out == "No jobs.\n"


def test_largest_jobs_come_first_in_the_line_format_that_scripts_read(install):
    out = (
        install(**H100)
        .call(f"submit {LLAMA} --model_size 405B --dtype FP8 --scale 128,512 -r 2 -p --dry-run")
        .out
    )
    line = "  - pretrain_llama3.1_405b         dtype=fp8    scale={}    profile=True    proxy=False"
    assert out.splitlines()[:5] == ["Jobs (4):", *(line.format(n) for n in (512, 512, 128, 128))]
    assert "2,560.0 device-hours" in out


def test_discovery(install):
    site = install(**H100)
    assert summary(site.plan(f"{LLAMA} -d bf16 --min-scale")) == [
        ("405b", "bf16", 128),
        ("70b", "bf16", 32),
        ("8b", "bf16", 8),
    ]
    for flags, largest in (("", 512), ("--exact-scales", 128)):
        assert site.plan(f"{LLAMA}_8b -d fp8 --max-scale 600 {flags}")[0]["scale"] == largest
    everything = site.plan("--max-scale 8")
    assert not {"tiny", "135m", "default"} & {job["model_size"] for job in everything}
    assert "Left out pretrain_llama3.1_70b" in site.call("submit --max-scale 8 --dry-run").err
    assert summary(site.plan(f"{LLAMA} -s tiny -d fp32 --scale 1")) == [("tiny", "fp32", 1)]


def test_sweeps_force_and_skip_invalid(install):
    site = install(**H100)
    swept = site.plan(f"{LLAMA}_8b -d bf16 --scale 8 --set seed=[1,2] --set max_steps=[10,20]")
    assert [(job["params"]["seed"], job["params"]["max_steps"]) for job in swept] == [
        (1, 10),
        (1, 20),
        (2, 10),
        (2, 20),
    ]
    assert summary(site.plan(f"{LLAMA}_8b -d fp16 --scale 4 --force")) == [("8b", "fp16", 4)]
    assert summary(site.plan(f"{LLAMA}_8b -d bf16 --scale 1,8 --skip-invalid")) == [
        ("8b", "bf16", 8)
    ]


def test_exemplar_by_rule_and_its_gate(install):
    out = install(**H100).call("exemplar --dry-run").out
    assert out.count("scale=512    profile=True") == 3 * 6
    older = install(
        "older", **H100, workloads={"installed": ["pretrain_gpt3", "pretrain_llama3.1"]}
    )
    assert older.call("exemplar --dry-run").out.count("scale=512    profile=True") == 3 * 5
    partial = install("partial", **H100, workloads={"installed": ["pretrain_gpt3"]})
    assert "'pretrain_llama3.1' is not installed" in partial.call("exemplar --dry-run", code=1).err


def test_a_deprecated_command_prints_its_equivalent(install):
    answer = install(**H100).call(f"single {LLAMA} -s 8b --dtype fp8 --scale 8 -d")
    assert f"llmb-run submit {LLAMA} -s 8b --dtype fp8 --scale 8 --dry-run" in answer.err
    assert "Jobs (1):" in answer.out


def test_list_shows_parameters_and_defaults(install):
    rows = [line.split() for line in install(**H100).call("list -w finetune_qwen").out.splitlines()]
    assert ["backend", "mpi"] in [row[:2] for row in rows]


IMPORTS = COLD | {"PYTHONPROFILEIMPORTTIME": "1"}


def test_a_dry_run_of_outside_recipes_loads_little(install, tmp_path):
    site = install(**H100 | recipe(tmp_path / "repo", "pretrain_x"))
    answer = site.run("submit --max-scale 2 --dry-run", env=IMPORTS)
    assert "Jobs (2):" in answer.out and "llmb_run.planning.planner" in answer.err
    for slow in (
        "llmb_run.schedulers",
        "llmb_run.contract.estimate.memory",
        "jinja2",
        "scipy",
        "rich",
    ):
        assert f" {slow}" not in answer.err


@pytest.mark.slow
def test_looking_imports_no_torch_and_writes_nothing(install):
    site = install(**H100)
    before = sorted(site.dir.rglob("*"))
    for line in (
        "list",
        "submit --max-scale 512 --dry-run",
        f"submit {LLAMA}_8b --scale 8 --show-script",
    ):
        profile = site.run(line, env=IMPORTS | {"PATH": ""}).err
        imported = {row.rpartition("|")[2].strip() for row in profile.splitlines()}
        assert "llmb_run" in imported and "torch" not in imported
    assert sorted(site.dir.rglob("*")) == before


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-w pretrain_l", "pretrain_llama3.1"),
        (f"{LLAMA} -s 4", "405b"),
        (f"{LLAMA} -s 8b -d f", "fp8"),
    ],
)
def test_completion(install, words, expected):
    typed = f"llmb-run submit {words}"
    env = {
        "_LLMB_RUN_COMPLETE": "complete_bash",
        "COMP_WORDS": typed,
        "COMP_CWORD": str(len(typed.split()) - 1),
    }
    assert install(**H100).run("", env=env).out.split() == [expected]


def test_version_and_help_need_no_config(install):
    site = install()
    site.config.unlink()
    assert site.call("--version").out.startswith("llmb-run 0.")
    assert "doctor" in site.call("-h").out


@pytest.mark.slow
def test_the_recorded_cases_of_the_tool_that_we_replace(test_data):
    compat = test_data / "compat"
    command = [sys.executable, compat / "replay.py", compat / "cases.json", BIN / "llmb-run"]
    assert "75/75" in subprocess.run(command, capture_output=True, text=True).stdout


def test_the_example_files_work(install):
    site = install()
    site.config.write_bytes((ROOT / "cluster_config.example.yaml").read_bytes())
    env = {"HOME": os.fspath(site.dir)}
    assert len(site.plan(f"-f {ROOT}/examples/granite-configurations.yaml", env=env)) == 12
    [full] = site.plan(f"-f {ROOT}/examples/gpt3-full-run.yaml", env=env)
    params = full["params"]
    assert params["max_steps"] * params["global_batch_size"] * params["seq_len"] == pytest.approx(
        300e9, rel=1e-4
    )

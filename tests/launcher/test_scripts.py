"""The rendered scripts."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from llmb_run.config.resources import seconds
from llmb_run.schedulers.scripts.quoting import quote

GOLDEN = Path(__file__).with_name("llama.sbatch")
SLURM = {"account": "bench", "gpu_partition": "gpu", "gpu_gres": 8}
LLAMA = "-w pretrain_llama3.1_8b -d bf16"


def script(site, line):
    return site.call(f"submit --show-script {line}").out


def directives(text):
    return [
        line.removeprefix("#SBATCH ") for line in text.splitlines() if line.startswith("#SBATCH")
    ]


def test_the_script_for_two_h100_nodes(install):
    site = install(
        gpu_type="h100",
        slurm=SLURM,
        environment={"NCCL_IB_HCA": "^mlx5_1", "HF_TOKEN": "hf_made_up"},
    )
    text = (
        script(site, f"{LLAMA} --scale 16")
        .replace(str(site.dir), "/install")
        .replace(sys.executable, "python")
    )
    text = re.sub(r"code/\w+", "code/HASH", re.sub(r"llmb-run \d\S*", "llmb-run VERSION.", text))
    if os.environ.get("LLMB_UPDATE_GOLDEN"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text()


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("gres", ["--gres=gpu:8"]),
        ("typed-gres", ["--gres=gpu:h100:8"]),
        ("gpus-per-node", ["--gpus-per-node=8"]),
        ("gpus", ["--gpus=16"]),
        ("none", []),
    ],
)
def test_the_gpu_request_is_a_setting(install, style, expected):
    lines = directives(
        script(
            install(gpu_type="h100", slurm=SLURM | {"gpu_request": style}), f"{LLAMA} --scale 16"
        )
    )
    assert [line for line in lines if line.startswith(("--gres", "--gpus"))] == expected


def test_part_of_a_node_asks_for_its_share_and_repeats_it_for_srun(install):
    text = script(
        install(gpu_type="h100", slurm=SLURM),
        "-w finetune_granite_2b -d bf16 --scale 2 --set time_limit=90 --exclude n[1-2]",
    )
    wanted = {
        "--gpus-per-node=2",
        "--cpus-per-task=8",
        "--mem=24G",
        "--time=01:30:00",
        '--exclude="n[1-2]"',
    }
    assert wanted <= set(directives(text)) and "--exclusive" not in directives(text)
    assert "srun --ntasks-per-node=1 --cpus-per-task=8 " in text


@pytest.mark.parametrize(
    ("settings", "flags", "expected"),
    [
        ({}, "--set time_limit=2h", "02:00:00"),
        ({}, "--slurm-arg time=2h", "02:00:00"),
        ({}, "--env SBATCH_TIMELIMIT=2h", "02:00:00"),
        ({"resources": {"time_limit": "2h"}}, "", "02:00:00"),
        ({"slurm": SLURM | {"time": "2h"}}, "", "02:00:00"),
        ({"slurm": {"gpu": {"partition": "gpu", "timelimit": "1.5d"}}}, "", "1-12:00:00"),
        ({"environment": {"SBATCH_TIMELIMIT": "2h"}}, "", "02:00:00"),
        # What a job is given wins over the config, and the Slurm flag over all.
        ({"slurm": SLURM | {"time": "2h"}}, "--set time_limit=3h", "03:00:00"),
        ({"environment": {"SBATCH_TIMELIMIT": "2h"}}, "--set time_limit=3h", "03:00:00"),
        ({}, "--set time_limit=3h --env SBATCH_TIMELIMIT=2h --slurm-arg time=4h", "04:00:00"),
    ],
)
def test_the_time_limit_is_in_sbatchs_form_and_is_the_planned_one(
    install, settings, flags, expected
):
    site = install(gpu_type="h100", **{"slurm": SLURM} | settings)
    line = f"{LLAMA} --scale 8 {flags}"
    times = [option for option in directives(script(site, line)) if option.startswith("--time")]
    assert times == [f"--time={expected}"]
    assert site.plan(line)[0]["time_limit_s"] == seconds(expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "infinite"),
        ("--set time_limit=2h", "02:00:00"),
        ("--set time_limit=2h --env SBATCH_TIMELIMIT=0", "0"),
        ("--slurm-arg time=5 --env SBATCH_TIMELIMIT=UNLIMITED", "00:05:00"),
    ],
)
def test_a_job_with_no_time_limit(install, flags, expected):
    site = install(gpu_type="h100", slurm=SLURM, environment={"SBATCH_TIMELIMIT": "infinite"})
    assert f"--time={expected}" in directives(script(site, f"{LLAMA} --scale 8 {flags}"))


def test_other_durations_and_resources_are_in_sbatchs_form(install):
    slurm = SLURM | {"time_min": "30m", "mem": "64 GB", "exclusive": "false"}
    site = install(gpu_type="h100", slurm=slurm)
    options = directives(script(site, f"{LLAMA} --scale 8 --slurm-arg delay-boot=90s"))
    assert {"--time-min=00:30:00", "--delay-boot=00:01:30", "--mem=64G"} <= set(options)
    assert not any(option.startswith("--exclusive") for option in options)
    assert "--mem=32G" in directives(script(site, f"{LLAMA} --scale 8 --set memory=32G"))


@pytest.mark.parametrize(
    ("flags", "source"),
    [
        ("--slurm-arg time=soon", "--slurm-arg time"),
        ("--slurm-arg time", "--slurm-arg time"),
        ("--env SBATCH_TIMELIMIT=soon", "SBATCH_TIMELIMIT"),
        ("--slurm-arg time-min=soon", "--time-min"),
    ],
)
def test_a_bad_time_is_refused_with_its_source(install, flags, source):
    site = install(gpu_type="h100", slurm=SLURM)
    stderr = site.call(f"submit --show-script {LLAMA} --scale 8 {flags}", code=1).err
    assert source in stderr and "must be a time such as" in stderr


def test_gb200_gets_a_segment(install):
    assert "--segment=16" in directives(
        script(install(gpu_type="gb200", slurm={"gpu_partition": "gpu"}), f"{LLAMA} --scale 128")
    )


@pytest.mark.parametrize(
    ("gpu", "ranks", "more"), [("trn1", 32, "--set precompile=true"), ("trn2", 64, "")]
)
def test_trainium(install, gpu, ranks, more):
    text = script(
        install(gpu_type=gpu, slurm={"gpu_partition": "trn"}),
        f"-w pretrain_gpt3_5b --scale 128 {more}",
    )
    for expected in (
        f"--nproc-per-node={ranks}",
        "FI_PROVIDER=efa",
        "/neuron/$HOSTNAME",
        "node-${SLURM_NODEID",
        "echo SUCCESS",
    ):
        assert expected in text
    assert ("--model-type=transformer" in text) == (gpu == "trn1")
    assert ("neuron_parallel_compile" in text) == ("STOCHASTIC_ROUNDING" in text) == (gpu == "trn1")


def test_pyxis_names_every_variable_and_resolves_the_head_outside(install):
    container = {"image": "registry.example.org#llmb:1", "mounts": ["/data"]}
    site = install(
        gpu_type="h100",
        slurm=SLURM,
        container=container,
        environment={"A": "1", "HF_TOKEN": "hf_made_up"},
    )
    text = script(site, f"{LLAMA} --scale 16 --env B=2")
    passed = text.partition("--container-env=")[2].split()[0].split(",")
    assert {"A", "B", "HF_TOKEN", "MASTER_ADDR", "OMP_NUM_THREADS"} <= set(passed)
    assert "/data:/data" in text and "hf_made_up" not in text
    assert "scontrol" not in text.partition("start_ranks() {")[2]


@pytest.mark.program("shellcheck")
@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"slurm": SLURM},
        {"slurm": SLURM, "mpi_launcher": "mpirun", "profiler": "nsys"},
        {},
        {"container": {"image": "a.sif", "runtime": "apptainer"}},
        {"scheduler": "kubeflow", "profiler": "nsys", "kubeflow": {"volume_claim": "a"}},
    ],
)
def test_shellcheck_finds_nothing(install, settings):
    site = install(gpu_type="h100", **settings)
    for line in ("-w finetune_qwen_1.5b -d fp32", "-w pretrain_gpt3_5b -p"):
        text = script(site, f"{line} --scale 16")
        if "scheduler" in settings:
            text = next(yaml.safe_load_all(text))["data"]["start.sh"]
        done = subprocess.run(
            ["shellcheck", "--severity=warning", "-"],
            input=text,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stdout) == (0, "")


def test_any_text_survives_quoting(tmp_path):
    rng = random.Random(7)
    pieces = [
        *" \t\n\r'\"\\$`%#!*?;&|<>(){}[]~=é😀\x01\x7f\udcff",
        "$(touch pwned)",
        "`touch pwned`",
        "a",
        "-n",
    ]
    values = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(2000)]
    text = "".join(f"export V={quote(value)}; printf '%s\\0' \"$V\"\n" for value in values)
    echoed = subprocess.run(
        ["bash"], input=text.encode(), capture_output=True, cwd=tmp_path, check=True
    )
    assert echoed.stdout.split(b"\0")[:-1] == [os.fsencode(value) for value in values]
    assert not list(tmp_path.iterdir())

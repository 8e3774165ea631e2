"""The rendered scripts."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from llmb_run.launch.quoting import quote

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
    ],
)
def test_shellcheck_finds_nothing(install, settings):
    site = install(gpu_type="h100", **settings)
    for line in ("-w finetune_qwen_1.5b -d fp32", "-w pretrain_gpt3_5b -p"):
        done = subprocess.run(
            ["shellcheck", "--severity=warning", "-"],
            input=script(site, f"{line} --scale 8"),
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stdout) == (0, "")


def test_any_text_survives_quoting(tmp_path):
    dice = random.Random(7)
    pieces = [
        *" \t\n\r'\"\\$`%#!*?;&|<>(){}[]~=é😀\x01\x7f\udcff",
        "$(touch pwned)",
        "`touch pwned`",
        "a",
        "-n",
    ]
    values = ["".join(dice.choices(pieces, k=dice.randrange(12))) for _ in range(2000)]
    text = "".join(f"export V={quote(value)}; printf '%s\\0' \"$V\"\n" for value in values)
    echoed = subprocess.run(
        ["bash"], input=text.encode(), capture_output=True, cwd=tmp_path, check=True
    )
    assert echoed.stdout.split(b"\0")[:-1] == [os.fsencode(value) for value in values]
    assert not list(tmp_path.iterdir())

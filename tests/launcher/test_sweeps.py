"""`--sweep-env`, and where swept values show."""

import json

import pytest

from support.simulated_slurm import SimulatedSlurm

JOB = "-w pretrain_llama3.1_8b -d bf16 --scale 8"


@pytest.fixture
def site(install):
    image = {"image": "example/torch:1", "runtime": "pyxis"}
    return install(gpu_type="h100", slurm={"gpu_partition": "gpu"}, container=image)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("a,b", ["a", "b"]),
        ("[a, b]", ["a", "b"]),
        ('"mlx5_0,mlx5_1",mlx5_2', ["mlx5_0,mlx5_1", "mlx5_2"]),
        (",Ring", [None, "Ring"]),
        ("=x,$(y)", ["=x", "$(y)"]),
    ],
)
def test_a_job_for_each_value(site, values, expected):
    assert [job["env"].get("X") for job in site.plan(JOB, "--sweep-env", f"X={values}")] == expected


def test_sweeps_multiply_and_win_over_a_job_file(site):
    site.write(
        "jobs.yaml",
        "pretrain_llama3.1_8b:\n  defaults: {env: {X: file, Y: kept}}\n"
        "  tasks:\n    - {dtypes: [bf16], scales: [8]}\n",
    )
    jobs = site.plan("-f jobs.yaml --sweep-env X=a,b --sweep-env Z=1,2 --set 'seed=[1,2]' -r 2")
    seen = [(*map(job["env"].get, "XYZ"), job["params"]["seed"]) for job in jobs]
    assert len(seen) == 16
    assert set(seen) == {(x, "kept", z, seed) for x in "ab" for z in "12" for seed in (1, 2)}


def test_a_list_in_env_stays_text_and_gets_a_hint(site):
    said = site.call(f"submit {JOB} --env 'X=[a,b]' --env 'Y=[::1]' --dry-run --json")
    assert [job["env"] for job in json.loads(said.out)] == [{"X": "[a,b]", "Y": "[::1]"}]
    assert "--sweep-env X=a,b" in said.err and "--sweep-env Y" not in said.err


def test_swept_values_show_in_the_dry_run_and_in_jobs(site):
    line = f"submit {JOB} --sweep-env X=a,b --set 'numa_binding=[true,false]' --env SAME=1"
    swept = [f"numa_binding={flag} X={x}" for x in "ab" for flag in ("true", "false")]
    rows = site.call(f"{line} --dry-run").out.split("SWEPT\n")[1].splitlines()[:4]
    assert [row.split("  ")[-1].strip() for row in rows] == swept
    with SimulatedSlurm().installed() as slurm:
        site.call(f"submit {JOB} --env X=alone")
        assert "SWEPT" not in site.call("jobs").out
        slurm.faults = [None, None, "limit"]
        site.call(line, code=2)
        assert "would change which jobs" in site.call("submit --resume --sweep-env X=c", code=1).err
        site.call("submit --resume")
        alone, *rows = site.call("jobs").out.splitlines()[1:]
        assert "X=" not in alone
        assert all(text in row and "SAME" not in row for text, row in zip(swept, rows, strict=True))
        assert swept[-1] in site.call("jobs --last 1").out
        assert "export X=b" in slurm.jobs[-1].script


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--sweep-env X", "takes NAME=VALUE"),
        ("--sweep-env X=", "has no value"),
        ("--sweep-env X=a,a", "the same value twice"),
        ("--sweep-env 1X=a,b", "'1X'"),
        ("""--sweep-env 'X="a,b'""", "cannot be split"),
        ("--sweep-env X=a,b --env X=c", "Keep one"),
        ("--sweep-env RANK=0,1", "is reserved by the shell"),
        (" ".join(f"--sweep-env V{n}=a,b" for n in range(60)), "more than 10,000 jobs"),
    ],
    ids=range(8),
)
def test_refusals(site, flags, words):
    assert words in site.call(f"submit {JOB} {flags} --dry-run", code=1).err


def test_swept_secrets_are_masked(site):
    said = site.call(f"submit {JOB} --sweep-env MY_TOKEN=first-value,second-value --dry-run")
    assert "-value" not in said.out + said.err and "cannot tell their runs apart" in said.err

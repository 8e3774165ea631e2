"""Every command of the guides is run, and prints what its page shows."""

import json
import os
import random
import re
from datetime import datetime, timedelta

import pytest
import yaml

from support.guides import GUIDES, first_missing, follow, steps_in
from support.install import events
from support.outside_output import bridge_log
from support.recipes import patched_workload, recipe, recorded_run
from support.slurm import Cluster

H100 = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}}


def test_a_page_that_differs_from_the_output_is_noticed():
    page = "```console\n$ a \\\n  -b  # exits with 3\nlink n2: 1,200.5 GB/s\n...\nFAIL\n```\n"
    [step] = steps_in(page)
    assert (step.command, step.exit_code) == ("a -b", 3)
    assert first_missing(step.shown, "link  n2:\n 7 GB/s\nmore\nFAIL") is None
    for output in ("link n3: 7 GB/s FAIL", "link n2: 7 MB/s FAIL", "FAIL link n2: 7 GB/s"):
        assert first_missing(step.shown, output)


def test_every_guide_has_its_test():
    assert all(f"test_{page.stem}" in globals() for page in GUIDES.iterdir())


@pytest.mark.slow
@pytest.mark.train
@pytest.mark.slurm
@pytest.mark.alone
@pytest.mark.timeout(600)
def test_accept(install):
    with Cluster(nodes=6, switches=3) as lab:
        site = install("llmb", cluster=lab)
        site.config.unlink()
        lab.degrade("n1", "cpu", 60)
        lab.degrade("n2", "link", 70)
        lab.degrade("s2", "link", 50)
        outputs = follow("accept.md", site, stop="Repair and retest", login=lab.login)
        [stored] = site.dir.glob("acceptance/*/verdict.json")
        [fabric] = site.dir.glob("workloads/accept_fabric/experiments/*/*")
        lab.control("repair")
        follow("accept.md", site, start="Repair and retest", login=lab.login)
    # Noise may have a healthy node measured again beside n1.
    assert re.search(r"nodes: confirming n(1|\[1[,-]\S+) with", "".join(outputs.values()))
    findings = json.loads(stored.read_text())["findings"]
    assert [(item["part"], item["nodes"] or item["switch"]) for item in findings] == [
        ("device", ["n1"]),
        ("link", ["n2"]),
        ("switch", "s2"),
    ]
    # The lab's links carry 200 Mbit/s, of which TCP's headers take 4%.
    link = findings[1]
    assert (link["measured"], link["expected"]) == pytest.approx((0.7 * 0.024, 0.024), rel=0.05)
    assert len(events(fabric, "pair_transfer")) >= 8


@pytest.mark.slow
@pytest.mark.train
def test_watch(install):
    site = install("llmb", **H100)
    a_month_of_nights(site)
    follow("watch.md", site)


def a_month_of_nights(site):
    """Three runs a night on two of four nodes, with 1% noise. A new driver costs 10%."""
    [job] = site.plan("-w pretrain_llama3.1_8b -d bf16 --scale 16")
    work = {"workload": job["workload"], "params": job["params"], "name": job["workload"]}
    rng = random.Random(0)
    for night in range(31):
        began = datetime.now() - timedelta(days=30 - night, minutes=1)
        rate, driver = (131_000, "570.86") if night < 21 else (0.9 * 131_000, "580.65")
        for _ in range(3):
            hosts = rng.sample(["gpu1", "gpu2", "gpu3", "gpu4"], 2)
            ranks = [
                {"rank": rank, "host": hosts[rank // 8], "device": f"cuda:{rank % 8}"}
                for rank in range(16)
            ]
            run = recorded_run(
                site,
                round(rate * rng.gauss(1, 0.01)),
                scale=16,
                start={"ranks": ranks, "versions": {"driver": driver}},
                submitted_at=began.timestamp(),
                tag="nightly" if night else "healthy",
                **work,
            )
        if night == 0:
            site.write(run.dir / "checkpoints/step-20/shard", bytes(1_000_000))
            for path in (run.dir, *run.dir.rglob("*")):
                os.utime(path, (began.timestamp(),) * 2)


# With real times, the machine's noise would choose the number of trials. test_tuning.py has those.
STEADY_STEPS = """
import random, types
from llmb_run.train import loop, probe

now, run_step = [0.0], loop.run_step

def steady_step(task, *arguments):
    now[0] += (0.1 + 0.1 * task.params.grad_accum) * random.uniform(1, 1.01)
    return run_step(task, *arguments)

loop.time, loop.run_step = types.SimpleNamespace(perf_counter=lambda: now[0]), steady_step
probe.matmul_rate = lambda *arguments: 1.0
"""


@pytest.mark.slow
@pytest.mark.train
@pytest.mark.long
def test_tune(install, tmp_path):
    heading = "See where the step goes"
    follow("tune.md", install("gpus/llmb", **H100), stop=heading)
    steady = patched_workload(tmp_path / "repo", "pretrain_llama3.1", STEADY_STEPS)
    metadata = tmp_path / "repo/pretrain_llama3.1/metadata.yaml"
    metadata.write_text(
        metadata.read_text().replace("num_hidden_layers: 2\n", "num_hidden_layers: 1\n")
    )
    site = install("cpus/llmb", **steady)
    follow("tune.md", site, start=heading)
    assert len(site.json("jobs")) == 1 + 2 * 3


@pytest.mark.slow
@pytest.mark.train
@pytest.mark.slurm
def test_migrate(install, cluster):
    site = install("llmb", cluster=cluster)
    as_nvidias_tool_leaves_it(site, cluster)
    follow("migrate.md", site)


def as_nvidias_tool_leaves_it(site, cluster):
    """A version 1 config, a recipe that replays a log, a job file, a link and an earlier job."""
    played = site.write("played.log", bridge_log())
    repo = site.dir / "llmb_repo"
    sizes = {"model_size": "8b", "dtypes": ["fp8"], "scales": [2, 4]}
    recipe(repo, "pretrain_demo", f"cat {played}", framework="megatron_bridge", **sizes)
    config = {
        "launcher": {"llmb_repo": str(repo), "llmb_install": str(site.dir), "gpu_type": "h100"},
        "slurm": {"account": "bench", "gpu_partition": "gpu", "gpu_gres": 2},
        "workloads": {"installed": ["pretrain_demo"]},
    }
    site.config.write_text(yaml.safe_dump(config))
    site.write("jobs.txt", "pretrain_demo_8b:\n('fp8', [2, 4], 1)\n")
    (site.dir / "llmb-run").symlink_to(site.write("llmb_venv/bin/llmb-run", ""))

    folder = site.dir / "workloads/pretrain_demo/experiments/pretrain_demo_8b_fp8_gpus4/1700000000"
    folder.mkdir(parents=True)
    job_id = cluster.ask(
        *("sbatch", "--parsable", "--wait", "--nodes=2", "--job-name=pretrain_demo_8b_fp8"),
        *(f"--chdir={repo}/pretrain_demo", f"--output={folder}/slurm-%j.out"),
        repo / "pretrain_demo/launch.sh",
    )
    launched = cluster.ask("sacct", "-nX", "-j", job_id, "-o", "Submit")
    described = {
        "job_info": {
            "job_id": job_id,
            "launcher_type": "configured_sbatch",
            "launch_time": launched,
        },
        "workload_info": {"framework": "megatron_bridge"},
        "model_info": {"model_size": "8b", "dtype": "fp8", "scale": 4, "gpu_type": "h100"},
    }
    site.write(folder / f"llmb-config_{job_id}.yaml", yaml.safe_dump(described))

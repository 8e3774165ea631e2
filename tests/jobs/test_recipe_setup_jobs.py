"""A set-up task is done only when all its Slurm jobs are, with all their parts."""

import json
import os
import signal
import subprocess

import pytest

from llmb_run.recipes.setup import jobs
from support import eventually
from support.install import BIN
from support.recipe_setup import KEY, RecipeSite

pytestmark = pytest.mark.slurm
SBATCH = "sbatch --mem=10 --output=/dev/null"


@pytest.fixture
def site(install, cluster, tmp_path, monkeypatch):
    for name, value in cluster.variables.items():
        monkeypatch.setenv(name, value)
    return RecipeSite(install, tmp_path / "tree", cluster=cluster)


def declare(site, *lines, job_type="sbatch"):
    script = "\n".join(["#!/bin/bash", "#SBATCH --mem=10", *lines, ""])
    task = {"name": "work", "cmd": "./work.sh", "job_type": job_type}
    site.declare({"work.sh": script}, setup={"tasks": [task]})


def test_one_failed_task_of_an_array_fails_the_step_and_cancels_the_others(site, cluster):
    declare(
        site,
        "#SBATCH --array=0-9%3",
        "case $SLURM_ARRAY_TASK_ID in 0) ;; 1) echo no shard; exit 1 ;; *) sleep 600 ;; esac",
    )
    message = site.failure()
    assert "_1 is FAILED" in message and "no shard" in message and not cluster.queued()


def test_the_jobs_that_a_task_and_its_jobs_submit_are_waited_for(site):
    inner = f"{SBATCH} --quiet --array=0-1 --wrap 'sleep 1; touch shard-$SLURM_ARRAY_TASK_ID'"
    components = f"{SBATCH} -n1 : --mem=10 -n1 --wrap 'touch both'"
    site.declare(
        {"outer.sh": f"#!/bin/bash\n{inner}\n"},
        setup={
            "tasks": [{"name": "a", "cmd": f"{components}; id=$({SBATCH} --parsable outer.sh)"}]
        },
    )
    assert site.set_up().failures == ()
    made = {path.name for path in (site.dir / "llmb_repo/heron").iterdir()}
    assert made >= {"shard-0", "shard-1", "both"}


def test_a_part_that_leaves_the_queue_without_a_trace_fails(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster.variables["SLURM_CONF"])
    step = jobs.Jobs.create(tmp_path, "step", "")
    env = step.tracking(os.environ, tmp_path / "bin")
    line = f"{SBATCH} --parsable --hold --array=0-2 --wrap true"
    job_id = subprocess.check_output(line, shell=True, env=env, text=True).strip()
    step.check(tmp_path, print)
    # Neither squeue nor sacct shows a pending task that has been cancelled.
    cluster.ask("scancel", f"{job_id}_1")
    with pytest.raises(jobs.UserError, match=f"{job_id}_1 "):
        eventually(lambda: step.check(tmp_path, print) or step.are_done())
    step.cancel()
    assert not cluster.queued()


def test_the_jobs_of_a_killed_installer_are_cancelled(site, cluster):
    declare(site, f"{SBATCH} --hold --wrap true", "srun --mem=10 sleep 600", job_type="local")
    command = [BIN / "llmb-install", "express", site.dir, "--repo", site.tree, "-w", KEY]
    installer = subprocess.Popen(command, start_new_session=True)
    eventually(lambda: len(cluster.ask("squeue", "--noheader").splitlines()) == 2)
    os.killpg(installer.pid, signal.SIGKILL)
    installer.wait()
    eventually(lambda: not cluster.queued())


def test_the_job_that_the_released_version_left_does_not_run_beside_its_step(site, cluster):
    cluster.ask(*SBATCH.split(), "--hold", "--job-name=llmb-setup-old", "--wrap=true")
    job = {"name": "llmb-setup-old", "step": "task 1, work", "fingerprint": "0"}
    record = {"schema_version": 1, "done": {}, "finished": None, "job": job}
    site.site.write(f".llmb/setup/{KEY}.json", json.dumps(record))
    declare(site, "[[ -z $(squeue --noheader) ]]", job_type="local")
    assert site.set_up().failures == ()

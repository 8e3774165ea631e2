"""A job that a real Slurm still has is never reported as ended, to any user on any cluster."""

import os
import pwd
import shutil
import subprocess
import sys

import pytest

from support import ROOT, eventually
from support.install import Install
from support.recipes import echo_recipe
from support.slurm import Cluster

pytestmark = pytest.mark.slurm

HELD = "submit -w probe_echo_1b --scale 1 --slurm-arg hold"


def test_a_look_by_another_user_or_from_another_cluster(short_tmp, cluster, other_users):
    nobody = pwd.getpwnam("nobody")
    with Cluster(nodes=1, PrivateData="jobs") as private:
        (short_tmp / "install").mkdir()
        os.chown(short_tmp / "install", 0, nobody.pw_gid)
        (short_tmp / "install").chmod(0o2775)
        site = Install(short_tmp / "install", private, **echo_recipe(short_tmp / "repo"))
        site.run(HELD)

        def as_nobody(line):
            return subprocess.run(
                [sys.executable, "-m", "llmb_run", *line.split()],
                cwd=site.dir,
                env=site.env | {"PYTHONPATH": str(ROOT / "src"), "HOME": str(short_tmp)},
                user=nobody.pw_uid,
                group=nobody.pw_gid,
                capture_output=True,
                text=True,
            )

        assert " UNKNOWN " in as_nobody("jobs").stdout
        refused = as_nobody(f"{HELD} --resume")
        assert refused.returncode == 2 and "PrivateData" in refused.stderr
        # Both clusters have the same name.
        assert site.json("jobs", env=cluster.variables)[0]["state"] == "UNKNOWN"
        assert (
            "check it from there" in site.run("submit --resume", env=cluster.variables, code=2).err
        )
        assert site.json("jobs")[0]["state"] == "PENDING" and site.json("submit --resume") == []
        assert len(private.queued()) == 1 and cluster.queued() == []


def test_a_job_that_is_renamed_requeued_by_hand_or_deleted(install, cluster, tmp_path):
    site = install(cluster=cluster, **echo_recipe(tmp_path / "repo"))
    [job] = site.json(f"{HELD} --env PYTHONHOME=/nowhere")
    job_id = job["job_id"]
    cluster.ask("scontrol", "update", f"job={job_id}", "name=mine | urgent")
    assert site.job(job_id)["state"] == "PENDING"
    cluster.ask("scontrol", "release", job_id)
    assert site.finished(job, code=2)["state"] == "FAILED"

    cluster.ask("scontrol", "requeuehold", job_id)
    eventually(lambda: cluster.queued() == [job_id])
    assert site.job(job_id)["state"] == "PENDING" and site.json("submit --resume") == []

    shutil.rmtree(site.dir / "workloads")
    assert f"Job {job_id} " in site.run("submit --resume", code=2).err
    cluster.ask("scancel", job_id)
    [again] = site.json("submit --resume")
    assert cluster.queued() == [again["job_id"]] and again["run_dir"] != job["run_dir"]


def test_a_job_whose_launcher_was_killed_is_found_under_any_name(install, cluster, tmp_path):
    site = install(cluster=cluster, **echo_recipe(tmp_path / "repo"))
    real = shutil.which("sbatch")
    shim = site.write("bin/sbatch", f'#!/bin/bash\n{real} -J other "$@"\nkill -KILL $PPID\n')
    shim.chmod(0o755)
    site.run(HELD, env={"PATH": f"{shim.parent}:{os.environ['PATH']}"}, code=-9)
    assert site.json("submit --resume") == []
    assert [job["job_id"] for job in site.json("jobs")] == cluster.queued()


def test_a_job_whose_id_is_lost_is_found_on_the_cluster_that_slurm_chose(install, tmp_path):
    with Cluster(nodes=1, accounting=True, MessageTimeout=2) as home, home.sister("far") as far:
        site = install(cluster=home, **echo_recipe(tmp_path / "repo"))

        def submit(clusters, then, code):
            real = f'{shutil.which("sbatch")} --clusters=far "$@" >/dev/null'
            shim = site.write("bin/sbatch", f"#!/bin/bash\n{real}\n{then}\n")
            shim.chmod(0o755)
            path = f"{shim.parent}:{os.environ['PATH']}"
            site.run(f"{HELD} --slurm-arg clusters={clusters}", env={"PATH": path}, code=code)

        submit("test,far", "echo 'Socket timed out on send/recv operation' >&2; exit 1", code=0)
        submit("all", "kill -KILL $PPID", code=-9)
        assert [job["state"] for job in site.json("jobs")] == ["PENDING"] * 2
        assert site.json("submit --resume") == []
        assert [job["job_id"] for job in site.json("jobs")] == sorted(far.queued(), key=int)
        assert len(far.queued()) == 2 and home.queued() == []

"""Every job is recorded exactly once, and its state is never guessed."""

import json
import os
import random
import signal
import subprocess
from pathlib import Path

import pytest

from support import eventually
from support.recipes import echo_recipe, recipe, seen
from support.slurm import SCRIPT, Cluster

pytestmark = pytest.mark.slurm

ECHO = "-w probe_echo_1b --scale 1"
HELD = f"{ECHO} --slurm-arg hold"


@pytest.fixture
def site(install, cluster, tmp_path):
    return install(cluster=cluster, **echo_recipe(tmp_path / "repo"))


def recorded(site):
    return sorted(job["job_id"] for job in site.json("jobs"))


@pytest.mark.train
def test_values_reach_the_ranks_byte_for_byte_and_secrets_stay_out_of_records(
    install, cluster, tmp_path
):
    rng = random.Random(3)
    touch = f"touch {tmp_path}/pwned"
    pieces = [*" \t\n\r'\"\\$%#,;=é", f"$({touch})", f"`{touch}`", "%j", "010"]
    values = {f"V{n}": "".join(rng.choices(pieces, k=8)) for n in range(30)}
    secrets = {"A_TOKEN": "made up 1", "B_SECRET": "made up $(2)", "C_KEY": "made up 3"}
    environment = {"A_TOKEN": secrets["A_TOKEN"], **dict(list(values.items())[:10])}
    site = install(
        "a $b #c %j 'd'", cluster=cluster, environment=environment, **echo_recipe(tmp_path / "repo")
    )
    task = {
        "overrides": {"env": {"B_SECRET": secrets["B_SECRET"], **dict(list(values.items())[10:20])}}
    }
    file = tmp_path / "jobs.yaml"
    file.write_text(json.dumps({"probe_echo_1b": {"dtypes": "bf16", "scales": 2, "tasks": [task]}}))
    flags = [f"--env={k}={v}" for k, v in [*list(values.items())[20:], ("C_KEY", secrets["C_KEY"])]]
    shown = site.call(f"submit -f {file} --show-script", *flags).out
    inherited = {
        "SLURM_JOB_ID": "1",
        "SLURM_CPU_BIND": "mask_cpu:0x1",
        "SBATCH_TIMELIMIT": "999:00:00",
    }
    answer = site.run(f"-v submit -f {file} --wait", *flags, env=inherited, code=2)

    [folder] = site.dir.glob("workloads/*/experiments/*/*")
    assert (folder / "job.sbatch").read_text() == shown
    for rank in (0, 1):
        assert seen(folder, rank).items() >= (values | secrets | {"MASTER_ADDR": "n1"}).items()
        assert seen(folder, rank).get("SLURM_CPU_BIND") != "mask_cpu:0x1"
    assert not (tmp_path / "pwned").exists()
    records = [
        p.read_text(errors="replace")
        for p in site.dir.rglob("*")
        if p.is_file() and not p.match("seen-*") and p != site.config
    ]
    assert not any(
        "made up" in text
        for text in (answer.out, answer.err, site.call("jobs --json").out, *records)
    )


@pytest.mark.train
def test_a_failing_trainer_fails_the_job_and_post_processing_finalises_it(site, cluster):
    job = site.submit(
        f"{ECHO} --env ECHO_EXIT=3 --env 'ECHO_SAY=CUDA out of memory'", env={"LLMB_SKIP_PP": ""}
    )
    last = str(int(job["job_id"]) + 1)
    assert cluster.ask("squeue", "-h", "-j", last, "-o", "%P %j") == "cpu llmb-postprocess"
    eventually(lambda: not cluster.queued())
    assert (
        "out of memory"
        in json.loads(Path(job["run_dir"], "result.json").read_text())["invalid_reason"]
    )
    assert "JobState=FAILED" in cluster.ask("scontrol", "show", "job", job["job_id"])


@pytest.mark.train
def test_requeues_are_bounded(site, cluster):
    job = site.submit(f"{ECHO} --env ECHO_SLEEP=100 --set max_requeues=1")
    for _ in range(2):
        eventually(Path(job["run_dir"], "seen-0.json").exists)
        Path(job["run_dir"], "seen-0.json").unlink()
        cluster.ask("scontrol", "requeue", job["job_id"])
        cluster.start_now(job["job_id"])
    assert "requeued too often" in site.run(f"jobs wait {job['job_id']}", code=2).err


def test_slurms_refusal_is_shown_unaltered(site):
    answer = site.call(f"submit {ECHO} --slurm-arg account=nobody", code=2)
    assert "Invalid account or account/partition combination specified" in answer.err
    assert recorded(site) == []
    assert "to start at" in site.call(f"submit {ECHO} --test-only").out


def test_a_time_with_a_unit_reaches_slurm(site, cluster):
    times = "--slurm-arg time=2h --slurm-arg time-min=30m"
    assert "to start at" in site.call(f"submit {ECHO} {times} --test-only").out
    job = site.submit(f"{HELD} {times}")
    assert "TimeLimit=02:00:00 TimeMin=00:30:00" in cluster.ask(
        "scontrol", "show", "job", job["job_id"]
    )
    stderr = site.call(f"submit {HELD} --env SBATCH_TIMELIMIT=5h").err
    assert "its time_limit is 05:00:00" in stderr


def test_a_job_that_can_never_start_gets_a_warning(site):
    stderr = site.call("submit -w probe_echo_1b --scale 8 --set time_limit=5h").err
    assert "it needs 8 nodes" in stderr and "allows 04:00:00" in stderr


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_batch_is_resumed_without_doubles(site, cluster, interruption):
    launcher = site.start(f"submit {HELD} -r 60")
    while not launcher.stdout.readline().startswith("Submitted"):
        pass
    launcher.send_signal(interruption)
    stderr = launcher.communicate()[1]
    assert 0 < len(cluster.queued()) < 60
    if interruption == signal.SIGINT:
        assert launcher.returncode == 130 and "of 60 jobs were submitted" in stderr
    site.run("submit --resume")
    # A run that was recorded but never sent is listed as SUBMITTING until its time is up.
    eventually(lambda: all(job["job_id"] for job in site.json("jobs")), pause=1)
    assert recorded(site) == sorted(cluster.queued()) and len(recorded(site)) == 60


def test_a_submit_limit_and_a_failed_job_are_made_good(site, cluster):
    limit = ("sacctmgr", "-i", "modify", "user", "root", "set")
    cluster.ask(*limit, "MaxSubmitJobs=2")
    try:
        eventually(
            lambda: "MaxSubmitJobs=2" in cluster.ask("scontrol", "show", "assoc_mgr", "flags=assoc")
        )
        assert "2 of 5 jobs were submitted" in site.run(f"submit {HELD} -r 5", code=2).err
    finally:
        cluster.ask(*limit, "MaxSubmitJobs=-1")
    eventually(
        lambda: "MaxSubmitJobs=2" not in cluster.ask("scontrol", "show", "assoc_mgr", "flags=assoc")
    )
    cluster.ask("scancel", recorded(site)[0])
    assert len(site.json(f"submit {HELD} -r 5 --resume")) == 4
    assert len(cluster.queued()) == 5 and site.json("submit --resume") == []


def test_two_launchers_at_once(site, cluster):
    for launcher in [site.start(f"submit {HELD} -r 25") for _ in range(2)]:
        site.wait(launcher)
    assert recorded(site) == sorted(cluster.queued())
    assert len({job["run_dir"] for job in site.json("jobs")}) == 50


def test_a_frozen_or_absent_controller_and_purged_or_reused_ids(install, tmp_path):
    repo = tmp_path / "repo"
    echo_recipe(repo)
    with Cluster(nodes=1, MessageTimeout=2, MinJobAge=2) as cluster:
        site = install(cluster=cluster, cluster_name="test", **recipe(repo, "pretrain_x"))

        def submit_during(fault, repair, warning):
            # Breaks the controller, once, just before the real sbatch is called.
            shim = site.write(
                "bin/sbatch", f'#!/bin/bash\nrm "$0"\n{fault}\nexec /usr/bin/sbatch "$@"\n'
            )
            shim.chmod(0o755)
            launcher = site.start(
                f"submit {HELD}", env={"PATH": f"{shim.parent}:{os.environ['PATH']}"}
            )
            assert warning in launcher.stderr.readline()
            repair()
            site.wait(launcher)
            jobs = site.json("jobs")
            assert sorted(job["job_id"] for job in jobs) == sorted(cluster.queued())
            eventually(lambda: all(map(cluster.has_saved, jobs)))

        pid = cluster.pid("slurmctld")
        submit_during(f"kill -STOP {pid}", lambda: os.kill(pid, signal.SIGCONT), "timed out")
        assert len(cluster.queued()) == 1
        submit_during(
            f"{SCRIPT} stop {cluster.dir} slurmctld",
            cluster.restart_controller,
            "Unable to contact",
        )
        assert len(cluster.queued()) == 2
        pid = cluster.pid("slurmctld")
        submit_during(  # it dies with the request on its socket
            f"kill -STOP {pid}; (sleep 1.5; kill -KILL {pid}) &",
            cluster.restart_controller,
            "Looking for the job",
        )
        assert len(cluster.queued()) == 3

        cluster.control("stop", "slurmctld")
        assert {job["state"] for job in site.json("jobs")} == {"UNKNOWN"}
        subprocess.run(["rm", "-r", *(cluster.dir / "state").iterdir()], check=True)
        cluster.control("start", "slurmctld")
        reused = cluster.ask("sbatch", "--parsable", "--output=/dev/null", "--wrap=true")
        assert reused in recorded(site)
        assert {job["state"] for job in site.json("jobs")} == {"PURGED"}


@pytest.mark.train
@pytest.mark.long
def test_without_accounting_a_forgotten_job_keeps_its_true_state(install, tmp_path):
    with Cluster(nodes=1) as cluster:
        site = install(cluster=cluster, **echo_recipe(tmp_path / "repo"))
        for variable in ("ECHO_EXIT=0", "ECHO_EXIT=3"):
            site.submit(f"{ECHO} --env {variable}")
        late = site.submit(f"{ECHO} --env ECHO_SLEEP=200")
        eventually(Path(late["run_dir"], "seen-0.json").exists)
        cluster.ask("scontrol", "update", f"job={late['job_id']}", "EndTime=now")
        eventually(lambda: not cluster.queued())
        cluster.control("stop", "slurmctld")
        subprocess.run(["rm", "-r", *(cluster.dir / "state").iterdir()], check=True)
        cluster.control("start", "slurmctld")
        assert [job["state"] for job in site.json("jobs")] == ["COMPLETED", "FAILED", "TIMEOUT"]


def test_many_jobs_cost_one_query_each_of_sacct_and_squeue(site):
    site.call(f"submit {HELD} -r 20")
    asked = [line.split()[2] for line in site.run("-v jobs").err.splitlines() if "Running" in line]
    assert asked == ["sacct", "squeue"]


def test_rebuild_finds_a_job_whose_record_is_lost(site):
    job = site.submit(HELD)
    Path(job["run_dir"], "run.json").unlink()
    assert "1 of them newly found" in site.call("jobs rebuild").out
    assert site.job(job["job_id"])["state"] == "PENDING"


@pytest.mark.parametrize(("flags", "waits"), [("", True), ("--set exclusive=false", False)])
def test_slurm_holds_a_repeat_back_until_the_one_before_has_ended(site, cluster, flags, waits):
    site.call(f"submit {ECHO} -r 2 --slurm-arg begin=now+1hour {flags}")
    _, second = recorded(site)
    remaining = cluster.ask("squeue", "--noheader", f"--jobs={second}", "--format=%E")
    assert ("singleton(unfulfilled)" in remaining) == waits

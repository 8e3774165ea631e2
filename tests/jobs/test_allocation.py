"""Jobs as steps of the allocation that the launcher is in, on a real Slurm."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from llmb_run.config.cluster.model import read_cluster
from llmb_run.config.placement import Placement
from llmb_run.config.request import JobRequest
from llmb_run.config.workload.catalog import Catalog
from llmb_run.contract.errors import SystemFailure, UserError, ignore
from llmb_run.jobs.run_batch import BatchRunner, Work
from llmb_run.planning.flags import Flags
from llmb_run.planning.planner import Planner
from llmb_run.schedulers.base import configured_scheduler, exclusion_flag
from llmb_run.schedulers.local import supervisor
from support import ROOT, eventually, is_alive
from support.apptainer import empty_sandbox
from support.install import events
from support.recipes import own_workload
from support.slurm import Cluster

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

# Each node waits until MEET nodes have begun, so jobs that take turns would never end.
PROBE = """
import os, pathlib, time
from llmb_run.checks import Check, main

class Probe(Check):
    def run(self):
        env = os.environ
        print(f"on {self.session.node} as {env['SLURM_NODEID']} of {env['MASTER_ADDR']}",
              f"gpus={env.get('CUDA_VISIBLE_DEVICES')} token={env.get('MY_TOKEN')}", flush=True)
        room = pathlib.Path(env["ROOM"])
        (room / self.session.node).write_text(str(os.getpid()))
        while len(list(room.iterdir())) < int(env["MEET"]):
            time.sleep(0.05)
        self.session.measure("latency", 1, "s", better="lower")

main(Probe)
"""


@pytest.fixture(scope="module")
def slurm():
    with Cluster(nodes=4) as cluster:
        yield cluster


@pytest.fixture
def make_site(install, slurm, tmp_path):
    def make(meet=1, **settings):
        (tmp_path / "room").mkdir()
        variables = {"ROOM": str(tmp_path / "room"), "MEET": meet, "MY_TOKEN": "made_up_secret"}
        workload = own_workload(tmp_path / "repo", "check_probe", PROBE, process_group=False)
        return install(cluster=slurm, environment=variables, **workload, **settings)

    yield make
    slurm.drain()


def scheduler_for(config):
    return configured_scheduler(read_cluster(config, pytest.fail), pytest.fail)


class Launcher:
    """What accept does with the interface."""

    def __init__(self, config):
        self.warnings = []
        self.cluster = scheduler_for(config).in_allocation()
        self.scheduler = configured_scheduler(self.cluster, self.warnings.append)
        self.runner = BatchRunner(self.cluster, self.warnings.append)

    def job(self, nodes, **params):
        planner = Planner(self.cluster, Catalog(self.cluster, pytest.fail), Flags(), ignore)
        scale = len(nodes) * self.cluster.config.gpus_per_node
        values = {name: [value] for name, value in params.items()}
        [job] = planner.plan([JobRequest("check_probe_1b", ["fp32"], [scale], params=values)])
        return replace(job, placement=self.scheduler.placement(nodes, "gpu", None))

    def send(self, *jobs):
        submission = self.runner.submit(Work.new(jobs))
        assert not submission.errors and submission.postprocessing_job_id is None
        return submission.sent

    def states(self, runs):
        assert self.runner.wait(runs, timeout_s=60)
        return [run.status.state for run in runs]


@contextlib.contextmanager
def allocation(site, slurm, *options):
    """Puts this process in a new allocation, and gives its id."""
    with mock.patch.dict(os.environ, site.env):
        command = ["salloc", "--no-shell", *options]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        os.environ["SLURM_JOB_ID"] = re.search(r"Granted job allocation (\d+)", said)[1]
        yield os.environ["SLURM_JOB_ID"]


def pid_on(site, node):
    path = site.dir.parent / "room" / node
    return int(eventually(lambda: path.exists() and path.read_text()))


def test_a_stale_variable_is_no_allocation(make_site, slurm):
    site = make_site()
    with allocation(site, slurm, "-N1") as job_id:
        scheduler = scheduler_for(site.config)
        assert scheduler.in_allocation() and not scheduler.is_allocation
        os.environ["SLURM_CLUSTER_NAME"] = "east"
        with pytest.raises(UserError, match="is on the cluster east"):
            scheduler.in_allocation()
        os.environ["SLURM_CLUSTER_NAME"] = "test"
        slurm.drain()
        for stale in (job_id, "999999", "", "abc"):
            os.environ["SLURM_JOB_ID"] = stale
            assert scheduler.in_allocation() is None
        pool = scheduler.node_pool(None, None)
        assert (pool.gpus, pool.allocated_gpus) == (dict.fromkeys(pool.nodes, 2), None)


@pytest.mark.parametrize(
    "wrapper",
    [
        "salloc -N3 -w n[2-4] --exclusive",
        "sbatch -N3 -w n[2-4] --exclusive --wait --wrap",
        # As in an interactive shell, a step already holds the first node's resources.
        "salloc -N3 -w n[2-4] --exclusive srun -N1 -n1 -c8 --gres=gpu:2",
    ],
    ids=["salloc", "sbatch", "srun"],
)
def test_jobs_on_different_nodes_run_at_once(make_site, slurm, wrapper):
    site = make_site(meet=3, gpu_type="h100", gpus_per_node=2)
    command = [sys.executable, __file__, str(site.config)]
    if wrapper.endswith("--wrap"):
        command = [" ".join(command)]
    env = site.env | {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'tests'}"}
    subprocess.run([*wrapper.split(), *command], env=env, cwd=site.dir, check=True, timeout=100)

    single, pair = json.loads(site.call("jobs --json").out)
    assert [(job["state"], job["result"]["valid"]) for job in (single, pair)] == [
        ("COMPLETED", True)
    ] * 2
    assert "on n2 as 0 of n2 gpus=0,1 token=***" in site.call(f"jobs log {single['job_id']}").out
    log = site.call(f"jobs log {pair['job_id']}").out
    assert "on n3 as 0 of n3 gpus=0,1" in log and "on n4 as 1 of n3 gpus=0,1" in log
    assert not any("made_up" in path.read_text() for path in Path(pair["run_dir"]).iterdir())
    assert len(events(pair, "measurement")) == 2


def test_the_pool_is_the_allocation_and_a_job_must_fit(make_site, slurm):
    site = make_site(gpu_type="h100", gpus_per_node=2)
    with allocation(site, slurm, "-N2", "-w", "n[1-2]", "--gpus-per-node=1", "-c2"):
        launcher = Launcher(site.config)
        scheduler = launcher.scheduler
        slurm.ask("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=fan")
        try:
            pool = scheduler.node_pool(None, None)
        finally:
            slurm.ask("scontrol", "update", "NodeName=n2", "State=RESUME")
        assert (pool.name, pool.nodes) == ("gpu", ["n1", "n2"])
        assert {node: str(why) for node, why in pool.unavailable.items()} == {"n2": "drained: fan"}
        assert (pool.gpus, pool.allocated_gpus) == ({"n1": 2, "n2": 2}, 1)
        assert scheduler.is_allocation and scheduler.cluster_name() == "test"
        assert "NodeName=n1 State=DRAIN" in scheduler.drain_command(["n1"], "slow")
        assert exclusion_flag(launcher.cluster.config.scheduler, ["n1"]) == "--exclude n1"

        with pytest.raises(UserError, match="not in the partition cpu"):
            scheduler.node_pool("cpu", None)
        with pytest.raises(UserError, match="too few GPUs: the job needs 2"):
            launcher.send(launcher.job(["n1"]))
        with pytest.raises(UserError, match=r"has n\[1-2\] for this job, not n3"):
            launcher.send(launcher.job(["n3"]))
        with pytest.raises(UserError, match="needs 3 nodes"):
            launcher.send(replace(launcher.job(["n1", "n2", "n3"]), placement=Placement()))


def test_cancelling_and_time_limits_end_only_the_step(make_site, slurm):
    site = make_site(meet=99)
    with allocation(site, slurm, "-N3", "-w", "n[1-3]", "--exclusive") as job_id:
        launcher = Launcher(site.config)
        jobs = [launcher.job(["n1"]), launcher.job(["n2"]), launcher.job(["n3"], time_limit="4s")]
        hung, frozen, late = launcher.send(*jobs)
        [queued] = launcher.send(launcher.job(["n1", "n2"]))
        pids = [pid_on(site, node) for node in ("n1", "n2", "n3")]
        assert site.job(queued.record.job_id)["state"] == "PENDING"
        site.call(f"jobs cancel {queued.record.job_id}")

        stepd = int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(pids[1])]))
        daemons = [slurm.pid("n2"), stepd, pids[1]]
        for pid in daemons:
            os.kill(pid, signal.SIGSTOP)
        try:
            site.call(f"jobs cancel {hung.record.job_id} {frozen.record.job_id}")
            assert launcher.states([hung, frozen, queued]) == ["CANCELLED"] * 3
        finally:
            for pid in daemons:
                os.kill(pid, signal.SIGCONT)
        assert launcher.states([late]) == ["TIMEOUT"]
        eventually(lambda: not any(map(is_alive, pids)), 30)
        assert slurm.queued() == [job_id]


def test_a_step_ends_with_its_allocation_and_resumes_in_another(make_site, slurm):
    site = make_site(meet=2)
    with allocation(site, slurm, "-N1", "-w", "n1") as job_id:
        launcher = Launcher(site.config)
        [run] = launcher.send(launcher.job(["n1"]))
        pid_on(site, "n1")
        slurm.ask("scancel", job_id)
        assert launcher.states([run]) == ["CANCELLED"]
        assert run.status.reason == f"its allocation, {job_id}, has ended"
        with pytest.raises(SystemFailure, match=f"Allocation {job_id} has ended"):
            launcher.send(launcher.job(["n1"]))
    assert "under salloc or sbatch" in site.call(f"jobs resume {job_id}-1", code=2).err

    (site.dir.parent / "room/other").touch()
    with allocation(site, slurm, "-N1", "-w", "n1") as second:
        [job] = json.loads(site.call(f"jobs resume {job_id}-1 --wait --json").out)
    assert (job["job_id"], job["state"]) == (f"{second}-1", "COMPLETED")


def test_a_failed_node_ends_only_its_own_step_and_stays_in_the_pool(make_site, slurm):
    site = make_site(meet=3)
    with allocation(site, slurm, "-N2", "-w", "n[3-4]", "--no-kill"):
        os.environ["SLURM_JOB_NODELIST"] = "n[3-4]"
        launcher = Launcher(site.config)
        healthy, lost = launcher.send(launcher.job(["n3"]), launcher.job(["n4"]))
        for node in ("n3", "n4"):
            pid_on(site, node)
        # Its slurmd still answers, so only a drain keeps it out of service.
        for state in ("DRAIN", "DOWN"):
            slurm.ask("scontrol", "update", "NodeName=n4", f"State={state}", "Reason=power")
        try:
            assert launcher.states([lost]) == ["NODE_FAIL"]
            pool = launcher.scheduler.node_pool(None, None)
        finally:
            slurm.ask("scontrol", "update", "NodeName=n4", "State=RESUME")
        assert (pool.nodes, pool.unavailable["n4"].detail) == (["n3", "n4"], "power")
        (site.dir.parent / "room/other").touch()
        assert launcher.states([healthy]) == ["COMPLETED"]


@pytest.mark.program("apptainer")
def test_a_step_runs_in_a_container(make_site, slurm, short_tmp):
    container = {
        "runtime": "apptainer",
        "image": str(empty_sandbox(short_tmp, "MASTER_ADDR=image")),
        "python": sys.executable,
        "mounts": ["/usr", "/etc/alternatives", sys.prefix, sys.base_prefix],
    }
    site = make_site(meet=2, container=container)
    site.env["APPTAINER_NO_PRIVS"] = "1"
    with allocation(site, slurm, "-N3", "-w", "n[1-3]"):
        launcher = Launcher(site.config)
        [run] = launcher.send(launcher.job(["n2", "n3"]))
        assert launcher.states([run]) == ["COMPLETED"]
    assert "on n3 as 1 of n2" in run.log.read_text()


def test_a_silent_supervisor_on_another_machine_ends_with_the_allocation(make_site, slurm):
    site = make_site()
    with allocation(site, slurm, "-N1", "-w", "n1"):
        launcher = Launcher(site.config)
        [run] = launcher.send(launcher.job(["n1"]))
        launcher.states([run])
        # What is left when Slurm kills a batch script's processes in the middle of a job.
        (run.dir / "exit.json").unlink()
        state = run.dir / supervisor.state_file(run.record.job_id)
        state.write_text(json.dumps({"state": "RUNNING", "started_at": 1, "ended_at": None}))
        os.utime(state, (1, 1))
        run.save(handle=run.record.handle | {"host": "n1"})
        assert launcher.scheduler.poll([run])[0].state == "UNKNOWN"
        slurm.drain()
        assert launcher.scheduler.poll([run])[0].state == "CANCELLED"


def test_users_cannot_select_it(install):
    site = install(scheduler="slurm_step")
    assert "scheduler must be" in site.call("list", code=1).err
    site.config.unlink()
    line = f"express {site.dir} --scheduler slurm_step --gpu-type cpu"
    assert "slurm, local, kubeflow" in site.run(line, program="llmb-install", code=1).err


if __name__ == "__main__":
    inside = Launcher(Path(sys.argv[1]))
    found = inside.scheduler.node_pool(None, None)
    assert (found.nodes, found.unavailable, found.allocated_gpus) == (["n2", "n3", "n4"], {}, 2)
    inside.states(inside.send(inside.job(["n2"]), inside.job(["n4", "n3"])))
    assert inside.warnings == []

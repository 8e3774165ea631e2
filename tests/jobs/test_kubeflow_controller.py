"""Queueing, time limits and failures on Kubeflow, under Kubernetes' real Job controller.

Nobody polls a job until it has ended, unless a test says so.
"""

import json
import sys
import tempfile
import time
from calendar import timegm
from pathlib import Path

import pytest

from support import eventually
from support.install import events
from support.kube_controllers import (
    CORE,
    IMAGE_ID,
    JOB_SET,
    TIME,
    TRAINER,
    conditions_of,
    controllers,
)
from support.kubernetes import kubernetes
from support.recipes import own_workload

pytestmark = [pytest.mark.slow, pytest.mark.program("kube-controller-manager")]

# Ranks that start in an instant. Like ranks that wait in NCCL, they do not notice a peer's end.
RANKS = """
import os, pathlib, sys, time
from llmb_run.contract.records.events import EventWriter

rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PET_NODE_RANK"])
steps = int(os.environ["STEPS"])
if rank == 0:
    run_dir = pathlib.Path(os.environ["LLMB_RUN_DIR"])
    run_dir.mkdir(parents=True, exist_ok=True)
    events = EventWriter(run_dir, echo=True)
    ranks = [{"rank": number, "host": f"n{number}", "device": "cpu", "pid": 1} for number in (0, 1)]
    events.append("start", ranks=ranks, first_step=1, max_steps=steps, planned_world_size=2)
for step in range(1, steps + 1):
    time.sleep(0.1 if steps > 100 else 0)
    while step == 4 and os.path.exists(os.environ.get("HOLD", "")):
        time.sleep(0.05)
    if rank == 0:
        counts = {"samples": 1, "tokens": 1, "flops": 1}
        events.append("step", step=step, step_time_s=0.1, timed=True, loss=1.0, **counts)
        print(f"step {step}")
    if step == 10 and "FAILING_RANK" in os.environ:
        # No rank gets past a step that another never begins.
        arrived = pathlib.Path(os.environ["BARRIER"])
        (arrived / str(rank)).touch()
        while len(list(arrived.iterdir())) < 2 or os.environ["FAILING_RANK"] != str(rank):
            time.sleep(0.05)
        time.sleep(0.5)  # for the other pod's supervisor to pass its last line on
        sys.exit("ModuleNotFoundError: No module named 'planted'")
if rank == 0:
    events.append("end", status="completed")
"""
TORCHRUN = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0])"
ENDLESS = "--env STEPS=3000"


class Lab:
    def __init__(self, server, api, kubelet, site):
        self.server = server
        self.api = api
        self.kubelet = kubelet
        self.site = site

    def submit(self, line, workload="probe_ranks_1b", **faults):
        """`faults` are by the pod's number, as `pod1="pulling"`."""
        self.kubelet.is_paused = True
        out = self.site.call(f"submit -w {workload} -d fp32 --scale 2 --json {line}").out
        [job] = json.loads(out)
        for pod, fault in faults.items():
            self.kubelet.faults[f"{job['job_id']}-node-0-{pod[-1]}"] = fault
        self.kubelet.is_paused = False
        return job

    def pods(self, job, *phases):
        """By their host names."""
        listed = self.api.items(f"{CORE}/pods?labelSelector={JOB_SET}={job['job_id']}")
        chosen = [pod for pod in listed if not phases or pod["status"]["phase"] in phases]
        chosen.sort(key=lambda pod: pod["spec"]["hostname"])
        return [pod["metadata"]["name"] for pod in chosen]

    def reach(self, job, text):
        """Waits until a running pod has printed it, without llmb-run's knowledge."""
        logs = self.server.logs
        eventually(lambda: any(text in logs[p].read_text() for p in self.pods(job, "Running")), 60)

    def train_job(self, job):
        return self.api.call("GET", f"{TRAINER}/trainjobs/{job['job_id']}")

    def suspend(self, job, suspend):
        path = f"{TRAINER}/trainjobs/{job['job_id']}"
        self.api.call("PATCH", path, {"spec": {"suspend": suspend}})

    def outlast(self, job, limit_s):
        """Waits until the job's time limit would have passed, had it run since its creation."""
        created = self.train_job(job)["metadata"]["creationTimestamp"]
        # That time is rounded down to the second.
        eventually(lambda: time.time() > timegm(time.strptime(created, TIME)) + limit_s + 1)

    def ended(self, job):
        """Waits until Kubernetes has ended the job and no pod holds a node, and only then looks."""
        eventually(lambda: conditions_of(self.train_job(job)) & {"Complete", "Failed"}, 90)
        eventually(lambda: not self.pods(job, "Pending", "Running"), 60)
        return self.site.job(job["job_id"])

    def log(self, job):
        return Path(job["run_dir"], f"kubeflow-{job['job_id']}.out").read_text()


@pytest.fixture(scope="module")
def cluster(test_data, tmp_path_factory):
    definitions = test_data / "data/kubeflow-trainer-crds/v2.3.0"
    with (
        kubernetes(tmp_path_factory.mktemp("kube"), definitions) as server,
        tempfile.TemporaryDirectory(prefix="llmb-") as short_folder,
        controllers(server, Path(short_folder)) as (api, kubelet),
    ):
        yield server, api, kubelet


@pytest.fixture
def lab(cluster, install, tmp_path):
    """Gives a function that takes the `kubeflow` settings, and may be called again."""
    workload = own_workload(tmp_path / "repo", "probe_ranks", RANKS)

    def make(folder="install", with_torch=False, **settings):
        kubeflow = {"python": sys.executable, "cpu": "1", "kubeconfig": str(cluster[0].config)}
        light = workload | {"environment": {"PYTHONPATH": str(tmp_path / folder / "light")}}
        site = install(
            folder,
            scheduler="kubeflow",
            gpus_per_node=1,
            kubeflow=kubeflow | settings,
            **({} if with_torch else light | {"resources": {"stop_grace_s": 2}}),
        )
        site.env["KUBECACHEDIR"] = str(cluster[0].dir / "cache")
        site.write("light/torch/__init__.py", "")
        site.write("light/torch/distributed/run.py", TORCHRUN)
        return Lab(*cluster, site)

    return make


def test_time_in_the_queue_does_not_count(lab):
    lab = lab()
    short = "--env STEPS=5 --set time_limit=4s"
    queued = lab.submit(short, pod0="unschedulable", pod1="unschedulable")
    waits_for_peer = lab.submit(short, pod1="unschedulable")
    pulling = lab.submit(short, pod0="pulling")
    jobs = [queued, waits_for_peer, pulling]
    eventually(lambda: lab.pods(waits_for_peer, "Running") and lab.pods(pulling, "Running"))
    lab.outlast(pulling, limit_s=4)
    listed = json.loads(lab.site.call("jobs --json").out)
    assert [job["state"] for job in listed] == ["PENDING"] * 3
    assert "ImagePullBackOff" in lab.site.call("jobs").out

    lab.kubelet.faults.clear()
    for job in jobs:
        ended = lab.ended(job)
        assert (ended["state"], ended["result"]["valid"]) == ("COMPLETED", True)
        assert lab.train_job(job) is None and IMAGE_ID in lab.log(job)


def test_a_failure_or_time_out_keeps_the_log_and_frees_the_nodes(lab, tmp_path_factory):
    lab = lab()
    timed_out = lab.submit(f"{ENDLESS} --set time_limit=3s")
    failed = []
    for rank in (0, 1):
        barrier = tmp_path_factory.mktemp("barrier")
        failed.append(lab.submit(f"{ENDLESS} --env FAILING_RANK={rank} --env BARRIER={barrier}"))
    killed, deleted = lab.submit(ENDLESS), lab.submit(ENDLESS)
    lab.reach(killed, "step 5\n")
    lab.kubelet.kill(lab.pods(killed)[1])
    lab.reach(deleted, "step 5\n")
    # The log of rank 0's pod goes with it, as when it is preempted or its node is drained.
    first_pod = lab.pods(deleted)[0]
    lab.api.call("DELETE", f"{CORE}/pods/{first_pod}")
    eventually(lambda: first_pod not in lab.pods(deleted))

    for job in (timed_out, *failed, killed, deleted):
        ended = lab.ended(job)
        assert ended["state"] == ("TIMEOUT" if job is timed_out else "FAILED")
        steps = [event["step"] for event in events(job, "step")]
        assert steps[:5] == [1, 2, 3, 4, 5] and lab.log(job).count("step 5\n") == 1
        assert "never started" not in ended["result"]["invalid_reason"]
        assert lab.train_job(job) is None
    for job in failed:
        assert lab.site.job(job["job_id"])["cause"]["summary"] == "missing module"


def test_a_pod_that_cannot_start_releases_its_peers(lab):
    patient, impatient = lab(), lab("impatient", start_timeout="2s")
    broken = patient.submit(ENDLESS, pod1="start error")
    alone = impatient.submit(ENDLESS, pod1="unschedulable")
    assert patient.ended(broken)["state"] == "FAILED"
    assert "StartError: nvidia-container-cli: device error" in patient.log(broken)
    assert impatient.ended(alone)["state"] == "FAILED"
    assert "has waited 2 s for pod 1. Raise kubeflow.start_timeout" in impatient.log(alone)


def test_a_job_outlives_suspension_and_pods_lost_before_its_start(lab):
    lab = lab()
    hold = lab.site.write("hold", "")
    rejected = lab.submit("--env STEPS=5", pod1="rejected")
    preempted = lab.submit("--env STEPS=5", pod1="unschedulable")
    suspended = lab.submit(f"--env STEPS=30 --env HOLD={hold} --set time_limit=6s")
    lab.reach(preempted, "is up")
    lab.api.call("DELETE", f"{CORE}/pods/{lab.pods(preempted)[0]}")
    lab.reach(suspended, "step 3\n")
    assert lab.site.job(suspended["job_id"])["state"] == "RUNNING"
    lab.suspend(suspended, True)
    eventually(lambda: not lab.pods(suspended))
    lab.outlast(suspended, limit_s=6)
    assert lab.site.job(suspended["job_id"])["state"] == "PENDING"
    assert lab.site.job(preempted["job_id"])["state"] == "PENDING"

    hold.unlink()
    lab.suspend(suspended, False)
    lab.kubelet.faults.clear()
    for job in (rejected, preempted, suspended):
        ended = lab.ended(job)
        assert (ended["state"], ended["result"]["valid"]) == ("COMPLETED", True)


@pytest.mark.mpi
def test_a_dead_mpi_worker_does_not_take_the_launchers_log(lab):
    lab = lab()
    job = lab.submit(f"{ENDLESS} --set backend=mpi")
    lab.reach(job, "step 5\n")
    _launcher, worker = lab.pods(job)
    lab.kubelet.kill(worker)
    assert lab.ended(job)["state"] == "FAILED" and len(events(job, "step")) >= 5

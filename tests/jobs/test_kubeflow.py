"""Kubeflow Trainer, against a real API server, with the pods' commands run for real."""

import base64
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import yaml

from support import ROOT, eventually
from support.install import ANY_SPEED, SHORT_STAGES, events
from support.kubernetes import SITE_SETTINGS, free_port, kubernetes, with_settings
from support.recipes import LATENCY, own_workload
from support.warm import COLD, warm_variables

QWEN = "-w finetune_qwen_tiny -d fp32 --scale 2 --set backend=mpi --set max_steps=4"
LLAMA = "-w pretrain_llama3.1_tiny -d fp32 --scale 2 --set max_steps=4"
PEER_PORT = str(free_port())
needs_server = [pytest.mark.slow, pytest.mark.program("kube-apiserver")]


@pytest.fixture(
    scope="module", params=[pytest.param(v, marks=needs_server) for v in ("v2.1.0", "v2.3.0")]
)
def server(request, test_data, tmp_path_factory):
    definitions = test_data / "data/kubeflow-trainer-crds" / request.param
    with kubernetes(tmp_path_factory.mktemp("kube"), definitions) as cluster:
        yield cluster


def on_kubeflow(install, server=None, gpus_per_node=1, kubeflow=None, **settings):
    defaults = {
        "python": sys.executable,
        "cpu": "1",
        **({"kubeconfig": str(server.config)} if server else {}),
    }
    site = install(
        scheduler="kubeflow",
        gpus_per_node=gpus_per_node,
        kubeflow=defaults | (kubeflow or {}),
        **settings,
    )
    site.env["KUBECACHEDIR"] = str(site.dir / "kube-cache")
    return site


def rendered(site, line):
    return {
        document["kind"]: document
        for document in yaml.safe_load_all(site.call(f"submit --show-script {line}").out)
    }


def pod_of(server, job_id, folder, node):
    """The command and variables that a kubelet would give, with the mounts beside `folder`."""
    (folder / "tmp").mkdir(parents=True)
    trainer = server.get("trainjob", job_id)["spec"]["trainer"]
    files = server.get("configmap", job_id)
    mounted = folder.parent / "llmb"
    mounted.mkdir(exist_ok=True)
    for name, text in files["data"].items():
        (mounted / name).write_text(text)
    (mounted / "code.zip").write_bytes(base64.b64decode(files["binaryData"]["code.zip"]))
    env = warm_variables() | {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "TMPDIR": str(folder / "tmp"),
        "LLMB_NODE_NAME": node,
        "LLMB_PEER_PORT": PEER_PORT,
    }
    for entry in trainer["env"]:
        if "value" in entry:
            env[entry["name"]] = re.sub(
                "^(?=/llmb)", str(folder.parent), entry["value"].replace("$$", "$")
            )
        elif reference := entry["valueFrom"].get("secretKeyRef"):
            env[entry["name"]] = base64.b64decode(
                server.get("secret", reference["name"])["data"][reference["key"]]
            ).decode()
    return [word.replace("/llmb", str(mounted)) for word in trainer["command"]], env


@contextlib.contextmanager
def worker(command, env):
    keys = Path(env["LLMB_SSH_DIR"])
    port = free_port()
    keys.mkdir(parents=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", keys / "id_rsa"], check=True)
    (keys / "id_rsa.pub").rename(keys / "authorized_keys")
    options = ["-o", "ListenAddress=127.0.0.2", "-o", f"SetEnv=TMPDIR={env['TMPDIR']}"]
    place = {"LLMB_SSH_PORT": str(port), "LLMB_LAUNCHER": "127.0.0.1", "JOB_COMPLETION_INDEX": "0"}
    with subprocess.Popen([*command, "sshd", *options], env=env | place) as sshd:
        try:
            eventually(lambda: socket.socket().connect_ex(("127.0.0.2", port)) == 0, 10)
            yield {"LLMB_SSH_PORT": str(port)}
            assert sshd.wait(30) == 0, "a worker ends with its launcher"
        finally:
            sshd.terminate()


@pytest.mark.train
@pytest.mark.mpi
def test_an_mpi_job_from_manifest_to_result(install, server, short_tmp):
    site = on_kubeflow(
        install, server, environment={"HF_TOKEN": "hf_made_up", "NOTE": "$(HOME) $$ 1e3"}
    )
    job = site.submit(QWEN)
    job_id = job["job_id"]
    assert len(job_id) <= 44 and site.job(job_id)["state"] == "PENDING"
    (short_tmp / "hosts").write_text("localhost slots=1\n127.0.0.2 slots=1\n")
    command, env = pod_of(server, job_id, short_tmp / "launcher", "node-a")
    env |= COLD | {"OMPI_MCA_orte_default_hostfile": str(short_tmp / "hosts")}
    with worker(*pod_of(server, job_id, short_tmp / "worker", "node-b")) as reach:
        ran = subprocess.run(
            command,
            env=env | reach,
            cwd=short_tmp,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    assert ran.returncode == 0, ran.stdout

    lines = ran.stdout.splitlines(keepends=True)
    middle = next(number for number, line in enumerate(lines) if line.startswith("step 2"))
    server.start_pod(job_id, "".join(lines[: middle + 1]))
    server.end(job_id, "Failed", truth="False")
    assert site.job(job_id)["state"] == "RUNNING" and len(events(job, "step")) == 2
    server.logs[job_id] = "".join(lines[middle:])  # rotated, but after we had seen the start
    server.end(job_id, "Complete")
    result = site.finished(job)["result"]
    assert (result["valid"], result["backend"], result["nodes"]) == (
        True,
        "mpi",
        ["node-a", "node-b"],
    )
    assert result["environment"]["NOTE"] == "$(HOME) $$ 1e3"
    [start] = events(job, "start")
    assert result["time_breakdown_s"]["startup"] >= start["time"] - start["launched_at"] - 1e-3
    assert site.call(f"jobs log {job_id}").out.count("step 2/4") == 1
    assert job_id not in server.kubectl("get", "trainjobs,trainingruntimes,configmaps,secrets")
    assert not any(b"hf_made_up" in p.read_bytes() for p in Path(job["run_dir"]).iterdir())

    late = site.submit(QWEN)
    server.start_pod(late["job_id"], "".join(lines[middle:]))
    server.end(late["job_id"], "Complete")
    assert "the log has a gap" in site.finished(late, code=2)["result"]["invalid_reason"]


@pytest.mark.train
def test_a_torchrun_job_is_cancelled_and_resumed(install, server, short_tmp, request):
    site = on_kubeflow(install, server, gpus_per_node=2, kubeflow={"volume_claim": "data"})
    first = site.submit(f"{LLAMA} --set checkpoint_interval=2")["job_id"]
    waiting = {"name": "node", "image": "none", "imageID": "", "ready": False, "restartCount": 0}
    waiting["state"] = {"waiting": {"reason": "ImagePullBackOff"}}
    server.start_pod(first, status={"phase": "Pending", "containerStatuses": [waiting]})
    assert "ImagePullBackOff" in site.call("jobs").out
    site.call(f"jobs cancel {first}")
    assert site.job(first)["state"] == "CANCELLED" and first not in server.kubectl(
        "get", "trainjobs"
    )

    [job] = site.json(f"jobs resume {first}")
    command, env = pod_of(server, job["job_id"], short_tmp / "pod", "node-a")
    env |= {"PET_NNODES": "1", "PET_NPROC_PER_NODE": "2", "PET_NODE_RANK": "0"}
    env |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    if "v2.3.0" in request.node.name:  # once is enough, since the version changes no pod
        env |= COLD
    server.start_pod(
        job["job_id"],
        subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout,
    )
    server.end(job["job_id"], "Complete")
    assert site.finished(job)["result"]["world_size"] == 2


@pytest.mark.train
@pytest.mark.parametrize("server", ["v2.3.0"], indirect=True)
@pytest.mark.slow
@pytest.mark.program("kube-apiserver")
def test_accept_judges_the_nodes_that_its_pods_land_on(install, server, short_tmp):
    site = on_kubeflow(install, server, acceptance=ANY_SPEED)
    assert "--nodes" in site.call("accept", code=1).err
    process = site.start(f"accept --nodes 2 --level quick --peers-only --json {SHORT_STAGES}")
    for stage in ("node", "fabric", "collectives"):
        job_id = eventually(partial(train_job_of, server, f"llmb-accept-{stage}-"), pause=0.5)
        rendezvous = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PET_MASTER_ADDR": "127.0.0.1"}
        rendezvous["PET_MASTER_PORT"] = str(free_port())
        pods = [pod_of(server, job_id, short_tmp / stage / rank, f"box-{rank}") for rank in "01"]
        running = [
            subprocess.Popen(
                command,
                env=env | rendezvous | {"PET_NODE_RANK": str(rank)},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank, (command, env) in enumerate(pods)
        ]
        server.start_pod(job_id, "".join(pod.communicate()[0] for pod in running))
        server.end(job_id, "Complete")
    verdict = json.loads(site.wait(process, code=3).out)
    assert (verdict["nodes"], verdict["findings"]) == ({"box-0": "pass", "box-1": "pass"}, [])
    # A single pair has no peers to be compared with.
    [obstacle] = verdict["obstacles"]
    assert "Link bandwidth" in obstacle and any("storage_mb" in x for x in verdict["not_judged"])


def train_job_of(server, prefix):
    names = [item["metadata"]["name"] for item in server.get("trainjobs")["items"]]
    return next((name for name in names if name.startswith(prefix)), None)


def test_refusals_failures_and_the_doctor(install, server):
    site = on_kubeflow(
        install,
        server,
        kubeflow={"namespace": "nowhere"},
        workloads={"installed": ["pretrain_gpt3"]},
    )
    assert (
        '"nowhere" not found'
        in site.call(f"submit {LLAMA.replace('llama3.1', 'gpt3')}", code=2).err
    )
    assert (
        site.json("jobs") == []
        and "there is no namespace nowhere" in site.call("doctor", code=1).out
    )
    site = on_kubeflow(install, server, gpu_type="h100", gpus_per_node=2)
    failed, lost = site.json("submit -w finetune_qwen_1.5b -d fp32 --scale 2,4")
    server.start_pod(failed["job_id"], "ModuleNotFoundError: No module named 'peft'\n")
    server.end(failed["job_id"], "Failed")
    server.kubectl("delete", "trainjob", lost["job_id"])
    assert [job["state"] for job in site.json("jobs")] == ["FAILED", "PURGED"]
    assert site.job(failed["job_id"])["cause"]["summary"] == "missing module"


def test_the_server_takes_the_pod_template_or_the_job_is_refused(install, server):
    def site_with(text):
        site = install(
            gpu_type="h100", scheduler="kubeflow", workloads={"installed": ["finetune_qwen"]}
        )
        site.env["KUBECACHEDIR"] = str(server.dir / "cache")
        return with_settings(site, f"kubeconfig: {server.config}\n{text}")

    line = "submit -w finetune_qwen_1.5b -d fp32 --scale 16 --json"
    [job] = json.loads(site_with(SITE_SETTINGS).call(line).out)
    labels = server.get("trainjob", job["job_id"])["metadata"]["labels"]
    assert labels["kueue.x-k8s.io/queue-name"] == "gpus"
    for spec, message in (
        ("volumes: [{name: a, hostPath: {pth: /a}}]", "hostPath.pth"),
        ("tolerations: [{key: a, tolerationSeconds: 5}]", "effect must be 'NoExecute'"),
    ):
        site = site_with(f"pod_template: {{spec: {{{spec}}}}}")
        err = " ".join(site.call(line, code=1).err.split())
        line_number = len(site.config.read_text().splitlines())
        assert f"{site.config}:{line_number}: kubeflow.pod_template" in err and message in err


only_newest = pytest.mark.parametrize(
    "server", [pytest.param("v2.3.0", marks=needs_server)], indirect=True
)


@only_newest
def test_an_empty_log_has_not_been_fetched(install, server):
    site = on_kubeflow(install, server)
    job_id = site.submit(LLAMA)["job_id"]
    server.start_pod(job_id)
    server.end(job_id, "Failed")
    for log in ("", "unable to retrieve container logs for containerd://1"):
        server.logs[job_id] = log
        assert "could not be fetched" in site.call(f"jobs refresh {job_id}").err
        assert job_id in server.kubectl("get", "trainjobs")
    server.logs[job_id] = "at last\n"
    site.call(f"jobs refresh {job_id}")
    assert "at last" in site.call(f"jobs log {job_id}").out
    assert job_id not in server.kubectl("get", "trainjobs")


@only_newest
def test_a_look_ends_a_job_whose_pods_wait_for_one_that_has_failed(install, server):
    site = on_kubeflow(install, server)
    job_id = site.submit(LLAMA)["job_id"]
    lost = {"name": "node", "image": "none", "imageID": "", "ready": False, "restartCount": 0}
    lost["state"] = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}
    status = {"phase": "Failed", "reason": "Evicted", "containerStatuses": [lost]}
    server.start_pod(job_id, status=status | {"message": "The node was low on disk."})
    assert site.job(job_id)["state"] == "FAILED"
    assert "Evicted: The node was low on disk." in site.call(f"jobs log {job_id}").out
    assert job_id not in server.kubectl("get", "trainjobs")


@only_newest
def test_a_job_of_the_earlier_release_still_times_out(install, server):
    site = on_kubeflow(install, server)
    job = site.submit(f"{LLAMA} --set time_limit=1s")
    path = Path(job["run_dir"], "run.json")
    record = json.loads(path.read_text())
    released = ("name", "owns_secret", "has_volume", "time_limit_s", "context", "namespace")
    record["handle"] = {name: record["handle"][name] for name in released}
    path.write_text(json.dumps(record))
    assert site.job(job["job_id"])["state"] == "PENDING"
    time.sleep(1)
    server.end(job["job_id"], "Failed")  # by its Job's deadline, which leaves no pod
    assert "its pods have been deleted" in " ".join(site.call("jobs").err.split())
    assert site.job(job["job_id"])["state"] == "TIMEOUT"


@only_newest
def test_the_documented_role_is_enough(install, server, tmp_path):
    page = (ROOT / "docs/kubeflow.md").read_text().partition("## Permissions")[2]
    role = yaml.safe_load(re.search("```yaml\n(.*?)```", page, re.S)[1])
    config = json.loads(server.config.read_text())
    config["users"][0]["user"]["as"] = "alice"
    (tmp_path / "alice").write_text(json.dumps(config))
    site = on_kubeflow(
        install,
        kubeflow={"kubeconfig": str(tmp_path / "alice")},
        environment={"HF_TOKEN": "hf_made_up"},
    )
    server.kubectl("create", "--filename=-", document=role)
    server.kubectl("create", "rolebinding", "alice", "--role=llmb-run", "--user=alice")
    job_id = site.submit(LLAMA)["job_id"]
    server.start_pod(job_id, "a line\n")
    server.end(job_id, "Failed")
    assert site.call("jobs").err == "" and "a line" in site.call(f"jobs log {job_id}").out
    assert job_id not in server.kubectl("get", "trainjobs,trainingruntimes,configmaps,secrets")


def test_one_node_of_mpi_gets_no_worker(install):
    site = on_kubeflow(install, gpu_type="h100", gpus_per_node=2, kubeflow={"secret": "mine"})
    for scale, policy, roles in ((2, "torch", ["node"]), (4, "mpi", ["node", "launcher"])):
        objects = rendered(site, f"-w finetune_qwen_1.5b -d fp32 --scale {scale}")
        runtime = objects["TrainingRuntime"]["spec"]
        trainer = objects["TrainJob"]["spec"]["trainer"]
        jobs = runtime["template"]["spec"]["replicatedJobs"]
        assert policy in runtime["mlPolicy"] and [job["name"] for job in jobs] == roles
        assert {
            job["template"]["spec"]["template"]["spec"]["containers"][0]["image"] for job in jobs
        } == {trainer["image"]}
        assert trainer["resourcesPerNode"]["limits"] == {
            "cpu": "1",
            "memory": "40Gi",
            "nvidia.com/gpu": "2",
        }
        assert {"name": "mine", "key": "HF_TOKEN", "optional": True} in [
            e.get("valueFrom", {}).get("secretKeyRef") for e in trainer["env"]
        ]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--env PET_NNODES=3", "reserved on Kubeflow"),
        ("--set checkpoint_interval=1", "volume_claim"),
    ],
)
def test_what_the_server_would_not_catch(install, more, message):
    assert message in on_kubeflow(install).call(f"submit {LLAMA} {more}", code=1).err


def test_a_check_whose_pods_report_alone(install, server, short_tmp, tmp_path):
    workload = own_workload(tmp_path / "repo", "check_latency", LATENCY, process_group=False)
    site = on_kubeflow(install, server, **workload)
    for fault, failure in (("", None), ("raise", "node-1: the check raised OSError")):
        job_id = site.submit("-w check_latency_1b --scale 2")["job_id"]
        log = ""
        for number in "10":
            command, env = pod_of(server, job_id, short_tmp / job_id / number, f"node-{number}")
            env |= {"PET_NODE_RANK": number, "FAULT": fault, "FAULTY_NODE": "node-1"}
            log += subprocess.check_output(command, env=env, text=True)
        server.start_pod(job_id, log)
        server.end(job_id, "Complete")
        job = site.job(job_id)
        assert job["result"]["nodes"] == ["node-0", "node-1"]
        assert len(job["result"]["measurements"]) == (1 if failure else 2)
        assert job["failure"].startswith(failure) if failure else job["result"]["valid"]

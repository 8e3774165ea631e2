"""Kubernetes' real Job controller and garbage collector, with stand-ins for the rest of a cluster.

`Trainer` follows Trainer 2.3's jobset, torch and mpi plugins and JobSet's `reconcile`. It makes the
Jobs directly, with no JobSet between. `Kubelet` also schedules, and runs each pod as a process.
"""

import base64
import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections import defaultdict
from datetime import datetime, timezone
from pathlib import Path

from support.kubernetes import free_port

CORE = "/api/v1/namespaces/bench"
JOBS = "/apis/batch/v1/namespaces/bench/jobs"
TRAINER = "/apis/trainer.kubeflow.org/v1alpha1/namespaces/bench"
JOB_SET = "jobset.sigs.k8s.io/jobset-name"
ROLE = "jobset.sigs.k8s.io/replicatedjob-name"
INDEX = "batch.kubernetes.io/job-completion-index"
TIME = "%Y-%m-%dT%H:%M:%SZ"
IMAGE_ID = "registry.invalid/image@sha256:" + "ab" * 32


def now():
    return time.strftime(TIME, time.gmtime())


class Api:
    """Calls the server directly, since kubectl is too slow for a control loop."""

    def __init__(self, server):
        self._address = json.loads(server.config.read_text())["clusters"][0]["cluster"]["server"]
        self._tls = ssl.create_default_context(cafile=server.dir / "certs/apiserver.crt")

    def call(self, method, path, body=None):
        """None if the object is gone, or is there already."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": "Bearer made-up", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._address + path, data, headers, method=method)
        try:
            with urllib.request.urlopen(request, context=self._tls) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            assert error.code in (404, 409), error.read()
            return None

    def items(self, path):
        return self.call("GET", path)["items"]


def conditions_of(item):
    entries = item.get("status", {}).get("conditions", ())
    return {entry["type"] for entry in entries if entry["status"] == "True"}


class Trainer:
    """Makes each TrainJob's Jobs, and its status from theirs."""

    def __init__(self, api, folder):
        self._api = api
        self._folder = folder

    def reconcile(self):
        all_jobs = self._api.items(JOBS)
        for train_job in self._api.items(f"{TRAINER}/trainjobs"):
            name = train_job["metadata"]["name"]
            jobs = {
                job["metadata"]["labels"][ROLE]: job
                for job in all_jobs
                if job["metadata"]["labels"][JOB_SET] == name
            }
            if conditions_of(train_job) & {"Complete", "Failed"}:
                self._delete_active(jobs)
            elif runtime := self._api.call("GET", f"{TRAINER}/trainingruntimes/{name}"):
                self._advance(train_job, runtime["spec"], jobs)

    def _delete_active(self, jobs):
        for job in jobs.values():
            if not conditions_of(job) & {"Complete", "Failed"}:
                path = f"{JOBS}/{job['metadata']['name']}"
                self._api.call("DELETE", path, {"propagationPolicy": "Foreground"})

    def _advance(self, train_job, runtime, jobs):
        job_set = runtime["template"]["spec"]
        roles = [entry["name"] for entry in job_set["replicatedJobs"]]
        needed = job_set.get("successPolicy", {}).get("targetReplicatedJobs", roles)
        if any("Failed" in conditions_of(job) for job in jobs.values()):
            return self._set_conditions(train_job, ["Failed"])
        if all("Complete" in conditions_of(jobs.get(role, {})) for role in needed):
            return self._set_conditions(train_job, ["Complete"])
        suspend = train_job["spec"].get("suspend", False)
        for entry in job_set["replicatedJobs"]:
            if job := jobs.get(entry["name"]):
                if job["spec"]["suspend"] != suspend:
                    path = f"{JOBS}/{job['metadata']['name']}"
                    self._api.call("PATCH", path, {"spec": {"suspend": suspend}})
            elif all(_is_ready(jobs.get(other["name"])) for other in entry.get("dependsOn", ())):
                self._create_job(train_job, "mpi" in runtime["mlPolicy"], entry, suspend)
        return self._set_conditions(train_job, ["Suspended"] if suspend else [])

    def _set_conditions(self, train_job, kinds):
        if conditions_of(train_job) != set(kinds):
            common = {"status": "True", "message": "by the stand-in", "lastTransitionTime": now()}
            entries = [{"type": kind, "reason": kind, **common} for kind in kinds]
            resumed = {**common, "type": "Suspended", "reason": "Resumed", "status": "False"}
            path = f"{TRAINER}/trainjobs/{train_job['metadata']['name']}/status"
            self._api.call("PATCH", path, {"status": {"conditions": entries or [resumed]}})

    def _create_job(self, train_job, is_mpi, entry, suspend):
        name = train_job["metadata"]["name"]
        trainer = train_job["spec"]["trainer"]
        owner = {key: train_job[key] for key in ("apiVersion", "kind")}
        owner |= {"name": name, "uid": train_job["metadata"]["uid"]}
        spec = {"completionMode": "Indexed", **entry["template"]["spec"], "suspend": suspend}
        count = trainer["numNodes"]
        if is_mpi:
            count = 1 if entry["name"] == "launcher" else max(count - 1, 1)
            self._create_keys(name, owner)
        else:
            index = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}
            spec["template"]["spec"]["containers"][0]["env"] += [
                {"name": "PET_NNODES", "value": str(count)},
                {"name": "PET_NPROC_PER_NODE", "value": str(trainer["numProcPerNode"])},
                {"name": "PET_NODE_RANK", "valueFrom": index},
                {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
            ]
        labels = {JOB_SET: name, ROLE: entry["name"]}
        spec["template"]["metadata"]["labels"] |= labels
        spec["template"]["spec"]["subdomain"] = name
        metadata = {"name": f"{name}-{entry['name']}-0", "labels": labels}
        job = {
            "metadata": metadata | {"ownerReferences": [owner]},
            "spec": spec | {"parallelism": count, "completions": count},
        }
        self._api.call("POST", JOBS, job)

    def _create_keys(self, name, owner):
        key = self._folder / f"{name}.key"
        if not key.exists():
            subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", key], check=True)
            public = Path(f"{key}.pub").read_text()
            secret = {
                "metadata": {"name": f"{name}-mpi-ssh-auth", "ownerReferences": [owner]},
                "stringData": {"ssh-privatekey": key.read_text(), "ssh-publickey": public},
            }
            self._api.call("POST", f"{CORE}/secrets", secret)


def _is_ready(job):
    status = (job or {}).get("status", {})
    return job and status.get("ready", 0) + status.get("succeeded", 0) >= job["spec"]["parallelism"]


class Kubelet:
    """Runs pods on loopback. A test steers it through `faults`, by a pod's host name.

    A fault is `unschedulable` or `pulling` while it is set, or once, `rejected` or `start error`.
    """

    def __init__(self, api, server, folder):
        self._api = api
        self._server = server
        self._folder = folder
        self._processes = {}
        self._started_at = {}
        self._admitted_at = {}
        self._kill_at = {}
        self._ports = defaultdict(free_port)
        self.faults = {}
        # While set, no pod gets a node, so that a new job can be given its faults.
        self.is_paused = False

    def reconcile(self):
        for pod in self._api.items(f"{CORE}/pods"):
            name = pod["metadata"]["name"]
            is_deleted = "deletionTimestamp" in pod["metadata"]
            if pod["status"]["phase"] in ("Succeeded", "Failed"):
                if is_deleted:
                    self._api.call("DELETE", f"{CORE}/pods/{name}", {"gracePeriodSeconds": 0})
            elif name in self._processes:
                self._watch(pod, is_deleted)
            elif is_deleted or self._is_overdue(pod):
                self._end(pod, 137, "ContainerStatusUnknown")
            elif not self.is_paused:
                self._admit(pod)

    def kill(self, name):
        """End all of a pod's processes, as the end of its container does."""
        mark = f"TMPDIR={self._folder / name}/tmp".encode()
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                # sshd writes its command line over its variables.
                if any(mark in (folder / file).read_bytes() for file in ("environ", "cmdline")):
                    os.kill(int(folder.name), signal.SIGKILL)

    def close(self):
        for name, process in self._processes.items():
            self.kill(name)
            process.wait()

    def _is_overdue(self, pod):
        since = self._admitted_at.get(pod["metadata"]["name"])
        limit_s = pod["spec"].get("activeDeadlineSeconds")
        return since and limit_s and time.time() > since + limit_s

    def _admit(self, pod):
        name = pod["metadata"]["name"]
        host = pod["spec"]["hostname"]
        fault = self.faults.get(host)
        if fault == "unschedulable":
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
            self._set_status(pod, conditions=[condition])
        elif "nodeName" not in pod["spec"]:
            binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "kubelet"}}
            self._api.call("POST", f"{CORE}/pods/{name}/binding", binding)
            self._admitted_at[name] = time.time()
        elif fault == "pulling":
            state = {"waiting": {"reason": "ImagePullBackOff"}}
            self._set_status(pod, startTime=pod["status"].get("startTime", now()), state=state)
        elif fault == "rejected":
            del self.faults[host]
            self._set_status(pod, phase="Failed", reason="UnexpectedAdmissionError")
        elif fault == "start error":
            del self.faults[host]
            self._end(pod, 128, "StartError", message="nvidia-container-cli: device error")
        else:
            self._start(pod)

    def _start(self, pod):
        name = pod["metadata"]["name"]
        root = self._folder / name
        (root / "tmp").mkdir(parents=True)
        # mpirun names the script to other pods by its path, so a job's pods share their mounts.
        mounts = self._folder / pod["spec"]["subdomain"]
        self._mount(pod, mounts)
        env = self._environment(pod, root, mounts)
        command = [
            word.replace("/llmb", f"{mounts}/llmb")
            for word in pod["spec"]["containers"][0]["command"]
        ]
        if command[-1] == "sshd":
            command += ["-o", "ListenAddress=127.0.0.2", "-o", f"SetEnv=TMPDIR={env['TMPDIR']}"]
        self._server.logs[name] = root / "log"
        (root / "log").touch()
        self._processes[name] = subprocess.Popen(
            command,
            env=env,
            cwd=root,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        threading.Thread(target=_keep_log, args=[self._processes[name], root / "log"]).start()
        self._started_at[name] = now()
        state = {"running": {"startedAt": now()}}
        start_time = pod["status"].get("startTime", now())
        self._set_status(pod, phase="Running", startTime=start_time, state=state)

    def _mount(self, pod, mounts):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in pod["spec"]["containers"][0]["volumeMounts"]:
            folder = mounts / mount["mountPath"].lstrip("/")
            if folder.exists():
                continue
            folder.mkdir(parents=True)
            if source := volumes[mount["name"]].get("configMap"):
                files = self._api.call("GET", f"{CORE}/configmaps/{source['name']}")
                for name, text in files["data"].items():
                    (folder / name).write_text(text)
                for name, text in files["binaryData"].items():
                    (folder / name).write_bytes(base64.b64decode(text))
            elif source := volumes[mount["name"]].get("secret"):
                data = self._api.call("GET", f"{CORE}/secrets/{source['secretName']}")["data"]
                for item in source["items"]:
                    (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
                    (folder / item["path"]).chmod(source["defaultMode"])

    def _environment(self, pod, root, mounts):
        job = pod["spec"]["subdomain"]
        (mounts / "hosts").write_text("localhost slots=1\n127.0.0.2 slots=1\n")
        env = {"PATH": os.environ["PATH"], "HOME": str(root), "TMPDIR": str(root / "tmp")}
        env["OMPI_MCA_orte_default_hostfile"] = str(mounts / "hosts")
        # Real pods have an address each, and so can all use the same ports.
        for port in ("PET_MASTER_PORT", "LLMB_PEER_PORT", "LLMB_SSH_PORT"):
            env[port] = str(self._ports[job, port])
        known_hosts = (f"{job}-node-0-0.{job}", f"{job}-launcher-0-0.{job}")
        for entry in pod["spec"]["containers"][0]["env"]:
            value = entry.get("value", "")
            if field := entry.get("valueFrom", {}).get("fieldRef"):
                is_index = INDEX in field["fieldPath"]
                node = pod["spec"]["hostname"].removeprefix(f"{job}-")
                value = pod["metadata"]["annotations"][INDEX] if is_index else node
            elif value in known_hosts:
                value = "127.0.0.1"
            elif value.startswith("/llmb"):
                value = f"{mounts}{value}"
            env[entry["name"]] = value
        return env

    def _watch(self, pod, is_deleted):
        name = pod["metadata"]["name"]
        process = self._processes[name]
        if process.poll() is not None:
            self.kill(name)
            code = process.returncode if process.returncode >= 0 else 128 - process.returncode
            self._end(pod, code, "Error" if code else "Completed")
        elif name in self._kill_at:
            if time.time() > self._kill_at[name]:
                self.kill(name)
        elif is_deleted or self._is_overdue(pod):
            self._kill_at[name] = time.time() + pod["spec"]["terminationGracePeriodSeconds"]
            process.terminate()
        elif "Ready" not in conditions_of(pod) and self._passes_probe(pod):
            self._set_status(pod, conditions=[{"type": "Ready", "status": "True"}])

    def _passes_probe(self, pod):
        if "readinessProbe" not in pod["spec"]["containers"][0]:
            return True
        port = self._ports[pod["spec"]["subdomain"], "LLMB_SSH_PORT"]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.2", port)) == 0

    def _end(self, pod, code, reason, **more):
        started_at = self._started_at.get(pod["metadata"]["name"])
        ending = {"exitCode": code, "reason": reason, "startedAt": started_at, "finishedAt": now()}
        self._set_status(
            pod,
            phase="Failed" if code else "Succeeded",
            reason="DeadlineExceeded" if self._is_overdue(pod) else None,
            conditions=[{"type": "Ready", "status": "False"}],
            state={"terminated": ending | more},
        )

    def _set_status(self, pod, state=None, **status):
        name = pod["metadata"]["name"]
        if state:
            image_id = IMAGE_ID if name in self._processes else ""
            container = {"name": "node", "image": "any", "imageID": image_id, "state": state}
            status["containerStatuses"] = [container | {"ready": False, "restartCount": 0}]
        self._api.call("PATCH", f"{CORE}/pods/{name}/status", {"status": status})


def _keep_log(process, path):
    """With the times that `kubectl logs --timestamps` gives."""
    with process.stdout, path.open("ab", buffering=0) as log:
        for line in process.stdout:
            log.write(f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%S.%f}000Z ".encode() + line)


@contextlib.contextmanager
def controllers(server, folder):
    """Starts the controllers, and yields the API and the kubelet."""
    api = Api(server)
    kubelet = Kubelet(api, server, folder)
    trainer = Trainer(api, folder)
    stop = threading.Event()

    def loop():
        while not stop.wait(0.15):
            trainer.reconcile()
            kubelet.reconcile()

    command = [
        "kube-controller-manager",
        f"--kubeconfig={server.config}",
        "--controllers=job-controller,garbage-collector-controller",
        "--leader-elect=false",
        "--secure-port=0",
    ]
    thread = threading.Thread(target=loop)
    with (
        (server.dir / "controllers.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as manager,
    ):
        thread.start()
        try:
            yield api, kubelet
        finally:
            stop.set()
            thread.join()
            kubelet.close()
            manager.kill()

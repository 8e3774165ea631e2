"""A job as Kubeflow Trainer objects.

Everything about the pods is in a runtime of the job's own, since Trainer's releases disagree on
how a TrainJob may patch one.
"""

import base64
import hashlib
import io
import re
import zipfile
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json, to_json
from llmb_run.contract.hardware import AMD, CPU
from llmb_run.contract.params.base import POD_VOLUME
from llmb_run.launch.yaml_text import yaml_text
from llmb_run.planning.job import Job
from llmb_run.runs.snapshot import Snapshot

API = "trainer.kubeflow.org/v1alpha1"
MANAGED = {"app.kubernetes.io/managed-by": "llmb-run"}
# JobSet must fit NAME-launcher-0-0-xxxxx in 63 characters, and a resume adds -rNN.
_LONGEST_NAME = 40
_CONFIG_MAP_BYTES = 1_000_000
_FILES, _SSH_KEYS = "/llmb", "/home/mpiuser/.ssh"
_RESERVED = re.compile(
    r"PET_(NNODES|NPROC_PER_NODE|NODE_RANK|MASTER_ADDR|MASTER_PORT)|OMPI_MCA_plm_rsh_args|"
    r"OMPI_MCA_orte_(default_hostfile|keep_fqdn_hostnames|set_default_slots)|"
    r"LLMB_(RUN_DIR|SSH_DIR|NODE_NAME|ECHO_EVENTS)"
)
_TRANSFORMERS_IMAGE = "quay.io/opendatahub/odh-training-cuda130-torch210-py312-openmpi41:odh-stable"
_TORCH_IMAGE = "nvcr.io/nvidia/pytorch:26.08-py3"


def object_name(job: Job, run_dir: Path) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", f"llmb-{job.recipe.key}-{job.model_size}".lower())
    return f"{words[: _LONGEST_NAME - 9].rstrip('-')}-{_digest(run_dir)}"


def has_workers(job: Job) -> bool:
    """Trainer's MPI policy adds a worker even to a job of one node, which so does without it."""
    return bool(job.native and job.native.uses_mpi and job.nodes != 1)


def check(cluster: Cluster, job: Job) -> None:
    assert job.native
    if reserved := sorted(filter(_RESERVED.fullmatch, job.native.environment)):
        raise UserError(f"{', '.join(reserved)} is reserved on Kubeflow. Remove it.")
    if job.params.get("checkpoint_interval") and not cluster.config.kubeflow.volume_claim:
        raise UserError(
            f"Checkpoints would go with the pods. Set kubeflow.volume_claim in {cluster.path}."
        )
    if cluster.config.hardware.vendor == AMD and not cluster.pod_image(job.recipe.key):
        raise UserError(
            f"The default images are built for CUDA. Set kubeflow.image in {cluster.path} to one "
            "with ROCm's torch."
        )


def manifest(cluster: Cluster, job: Job, run_dir: Path, code: Snapshot) -> str:
    from llmb_run.launch.script import templates  # jinja2 is slow to import

    assert job.native
    check(cluster, job)
    settings, name = cluster.config.kubeflow, object_name(job, run_dir)
    env = _environment(cluster, job, run_dir)
    script = (
        templates()
        .get_template("kubeflow.sh.j2")
        .render(
            job=job,
            python=settings.python,
            uses_mpi=job.native.uses_mpi,
            uses_nsys=job.native.spec.uses_nsys,
            has_workers=has_workers(job),
            passed=[entry["name"] for entry in env if entry["name"] != "LLMB_NODE_NAME"],
        )
    )
    metadata = {"name": name, "labels": MANAGED}
    metadata |= {"namespace": settings.namespace} if settings.namespace else {}
    files = {
        "data": {"start.sh": script, "spec.json": to_json(job.native.spec.to_json(), 2) + "\n"},
        "binaryData": {"code.zip": _zipped(code, job)},
    }
    trainer = {
        "image": image_of(cluster, job),
        "command": ["bash", f"{_FILES}/start.sh"],
        "numNodes": job.nodes,
        "numProcPerNode": job.ranks_per_node,
        "resourcesPerNode": _resources(cluster, job),
        "env": env,
    }
    runtime = _runtime(cluster, job, name, trainer)
    request = {"runtimeRef": {"name": name, "kind": "TrainingRuntime"}, "trainer": trainer}
    objects = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, **files},
        {"apiVersion": API, "kind": "TrainingRuntime", "metadata": metadata, "spec": runtime},
        {"apiVersion": API, "kind": "TrainJob", "metadata": metadata, "spec": request},
    ]
    return yaml_text(*objects)


def image_of(cluster: Cluster, job: Job) -> str:
    assert job.native
    needs_more = job.native.uses_mpi or "transformers" in job.recipe.schema.modules(job.native.spec)
    return cluster.pod_image(job.recipe.key) or (
        _TRANSFORMERS_IMAGE if needs_more else _TORCH_IMAGE
    )


def _runtime(cluster: Cluster, job: Job, name: str, trainer: Json) -> Json:
    main = {key: trainer[key] for key in ("image", "command", "env")}
    main["resources"] = trainer["resourcesPerNode"]
    if not has_workers(job):
        jobs = [_replicated_job(cluster, job, name, "node", main)]
        return {
            "mlPolicy": {"numNodes": 1, "torch": {}},
            "template": {"spec": {"replicatedJobs": jobs}},
        }
    listening = {"tcpSocket": {"port": 2222}, "initialDelaySeconds": 3}
    worker = main | {"command": [*main["command"], "sshd"], "readinessProbe": listening}
    launcher = _replicated_job(cluster, job, name, "launcher", main)
    policy = {
        "mpiImplementation": "OpenMPI",
        "numProcPerNode": job.ranks_per_node,
        "runLauncherAsNode": True,
        "sshAuthMountPath": _SSH_KEYS,
    }
    job_set = {
        "network": {"publishNotReadyAddresses": True},
        "successPolicy": {"operator": "All", "targetReplicatedJobs": ["launcher"]},
        "replicatedJobs": [
            _replicated_job(cluster, job, name, "node", worker),
            launcher | {"dependsOn": [{"name": "node", "status": "Ready"}]},
        ],
    }
    return {"mlPolicy": {"numNodes": 1, "mpi": policy}, "template": {"spec": job_set}}


def _replicated_job(cluster: Cluster, job: Job, name: str, role: str, container: Json) -> Json:
    assert job.native
    settings, allocation = cluster.config.kubeflow, job.native.allocation
    claim = {"persistentVolumeClaim": {"claimName": settings.volume_claim}}
    volumes: dict[tuple[str, str], Json] = {
        ("files", _FILES): {"configMap": {"name": name}},
        ("shared-memory", "/dev/shm"): {
            "emptyDir": {"medium": "Memory", "sizeLimit": settings.shared_memory}
        },
        ("work", POD_VOLUME): claim if settings.volume_claim else {"emptyDir": {}},
    }
    mounts = [{"name": volume, "mountPath": path} for volume, path in volumes]
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": allocation.stop_grace_s,
        "containers": [{"name": "node", **container, "volumeMounts": mounts}],
        "volumes": [{"name": volume, **source} for (volume, _), source in volumes.items()],
    }
    template: Json = {
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": allocation.time_limit_s,
            "template": {"metadata": {"labels": MANAGED}, "spec": pod},
        }
    }
    if "readinessProbe" not in container:
        template["metadata"] = {
            "labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
        }
    return {"name": role, "template": template}


def _resources(cluster: Cluster, job: Job) -> Json:
    settings = cluster.config.kubeflow
    asked = {
        **cluster.resources,
        **cluster.workload(job.recipe.key).resources.given(),
        **job.overrides,
    }
    memory = str(asked.get("memory", "0"))
    wanted = {
        "cpu": str(asked.get("cpus_per_node", settings.cpu)),
        "memory": settings.memory if memory == "0" else f"{memory}i",
    }
    if cluster.config.gpu_type != CPU:
        usual = "amd.com/gpu" if cluster.config.hardware.vendor == AMD else "nvidia.com/gpu"
        wanted[settings.gpu_resource or usual] = str(job.ranks_per_node)
    return {"requests": wanted, "limits": wanted}


def _environment(cluster: Cluster, job: Job, run_dir: Path) -> list[Json]:
    assert job.native and job.ranks_per_node
    config, spec = cluster.config, job.native.spec
    cpu = _resources(cluster, job)["limits"]["cpu"]
    cores = float(cpu.removesuffix("m")) / (1000 if cpu.endswith("m") else 1)
    values = {
        "LLMB_RUN_DIR": f"{POD_VOLUME}/run-{_digest(run_dir)}",
        "LLMB_SSH_DIR": _SSH_KEYS,
        "LLMB_ECHO_EVENTS": "1",
        "HF_HOME": f"{POD_VOLUME}/huggingface",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(max(int(cores) // job.ranks_per_node, 1)),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(job.native.allocation.stop_grace_s),
        **job.native.environment,
    }
    # The user's own Secret may hold more than the config names.
    optional = ["HF_TOKEN", *config.secrets] if config.kubeflow.secret else []
    holder = config.kubeflow.secret or object_name(job, run_dir)
    secrets: dict[str, Json] = {name: {"optional": True} for name in optional}
    secrets |= {name: {} for name in spec.secrets}
    return [
        # Kubernetes expands $(NAME) and $$ in values.
        *(
            {"name": k, "value": re.sub(r"\$(?=[$(])", "$$", v)}
            for k, v in values.items()
            if k not in secrets
        ),
        *(
            {"name": name, "valueFrom": {"secretKeyRef": {"name": holder, "key": name, **more}}}
            for name, more in secrets.items()
        ),
        {"name": "LLMB_NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
    ]


def _zipped(code: Snapshot, job: Job) -> str:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in code.files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # with no date
    if content.tell() > _CONFIG_MAP_BYTES:
        raise UserError(
            f"{job.recipe.folder} is too large for a ConfigMap. Move its data to the volume."
        )
    return base64.b64encode(content.getvalue()).decode()


def _digest(run_dir: Path) -> str:
    return hashlib.sha256(bytes(run_dir)).hexdigest()[:8]

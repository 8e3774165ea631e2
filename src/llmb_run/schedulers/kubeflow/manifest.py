"""Rendering a job as Kubeflow Trainer objects.

Each job gets its own TrainingRuntime with all the pod settings, because Trainer's releases differ
in how a TrainJob may patch a shared runtime.
"""

import base64
import hashlib
import io
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

from llmb_run.config.cluster.layers import merged_environment, merged_resources
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.schedulers import POD_VOLUME
from llmb_run.config.problems import ProblemWithFix
from llmb_run.config.resources import NO_MEMORY_REQUEST, seconds
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json, to_json
from llmb_run.contract.hardware import AMD, CPU
from llmb_run.contract.secrets.masking import holds_secret, is_secret
from llmb_run.planning.job import NativeJob
from llmb_run.planning.node_sharing import is_asked_to_share
from llmb_run.runs.snapshot import Snapshot
from llmb_run.schedulers.kubeflow import images
from llmb_run.schedulers.kubeflow.failure_policy import failure_policy
from llmb_run.schedulers.kubeflow.names import CONTAINER, OWN_MOUNTS
from llmb_run.schedulers.kubeflow.pod import exit_codes
from llmb_run.schedulers.kubeflow.pod_spec import (
    site_container,
    template_problem,
    with_site_template,
)
from llmb_run.schedulers.kubeflow.settings import settings_of
from llmb_run.schedulers.scripts.render import render_template
from llmb_run.schedulers.scripts.runtime import default_variables
from llmb_run.schedulers.scripts.yaml_text import yaml_text

MANAGED_LABELS = {"app.kubernetes.io/managed-by": "llmb-run"}
# No two pods with this label run on a node at the same time.
_OWN_NODE_LABEL = {"llmb-run/own-node": "true"}
_API_VERSION = "trainer.kubeflow.org/v1alpha1"
# JobSet must fit NAME-launcher-0-0-xxxxx in 63 characters, and a resume adds -rNN.
_MAX_NAME = 40
_CONFIG_MAP_BYTES = 1_000_000
# Enough time for a pod to stop its ranks and its peers after the time limit.
_DEADLINE_MARGIN_S = 300
# Trainer or the start script sets these.
_RESERVED_VARIABLES = re.compile(
    r"PET_(NNODES|NPROC_PER_NODE|NODE_RANK|MASTER_ADDR|MASTER_PORT)|OMPI_MCA_plm_rsh_args|"
    r"OMPI_MCA_orte_(default_hostfile|keep_fqdn_hostnames|set_default_slots)|"
    r"LLMB_(RUN_DIR|SSH_DIR|NODE_NAME|ECHO_EVENTS|LAUNCHER)|JOB_COMPLETION_INDEX"
)


def object_name(job: NativeJob, run_dir: Path) -> str:
    """Return the name that all of the job's objects have."""
    suffix = f"-{_digest(run_dir)}"
    stem = re.sub(r"[^a-z0-9]+", "-", f"llmb-{job.recipe.key}-{job.model_size}".lower())
    return stem[: _MAX_NAME - len(suffix)].rstrip("-") + suffix


def check_job(cluster: Cluster, job: NativeJob) -> None:
    """Reject a job that the API server would accept but that could not work."""
    if reserved := sorted(filter(_RESERVED_VARIABLES.fullmatch, job.environment)):
        detail = f"{', '.join(reserved)} is reserved on Kubeflow"
        raise UserError(ProblemWithFix(detail, "Remove it."))
    if cluster.config.hardware.vendor == AMD and not cluster.pod_image(job.recipe.key):
        fix = f"Set kubeflow.image in {cluster.path} to one with ROCm's torch."
        raise UserError(ProblemWithFix("The default images are built for CUDA", fix))
    if holds_secret("image", cluster.pod_image(job.recipe.key)):
        fix = "Remove it, and name a Secret under kubeflow.pod_template.spec.imagePullSecrets."
        raise UserError(
            ProblemWithFix("Kubernetes does not accept a password in an image's name", fix)
        )
    # Unless the name is known to be secret, the user would not expect the Secret to supply it.
    unlisted = [name for name in job.spec.secrets if not is_secret(name, job.secrets)]
    if unlisted and settings_of(cluster).secret:
        detail = (
            f"{', '.join(unlisted)} contains a secret, and pods get secrets from kubeflow.secret"
        )
        fix = "Add it to that Secret and list it under `secrets`, or remove kubeflow.secret."
        raise UserError(ProblemWithFix(detail, fix))
    _check_site_container(cluster, job)


def _check_site_container(cluster: Cluster, job: NativeJob) -> None:
    """Reject a pod template that sets a variable or a resource which the job also sets."""
    site = site_container(settings_of(cluster))
    ours = {variable["name"] for variable in _own_environment(cluster, job, Path())}
    for name in (variable["name"] for variable in site.get("env", ())):
        if name in ours or _RESERVED_VARIABLES.fullmatch(name):
            fix = "Remove it there. `environment` can change most variables."
            raise UserError(template_problem(cluster, f"sets {name}, which the job also sets", fix))
    for kind in ("limits", "requests"):
        for name in site.get("resources", {}).get(kind, {}).keys() & _own_amounts(cluster, job):
            fix = "Remove it: --scale and gpus_per_node decide how many a pod gets."
            raise UserError(
                template_problem(cluster, f"asks for {name}, which the job also requests", fix)
            )


def sample_pod(cluster: Cluster, job: NativeJob) -> Json:
    """Return a pod template like the job's, for the server to check."""
    return _pod_template(cluster, job, "llmb", _container(cluster, job, Path()))


def render(cluster: Cluster, job: NativeJob, run_dir: Path, code: Snapshot) -> str:
    """Return the job's ConfigMap, TrainingRuntime and TrainJob, in that order."""
    check_job(cluster, job)
    settings = settings_of(cluster)
    name = object_name(job, run_dir)
    container = _container(cluster, job, run_dir)
    env = container["env"]
    script = render_template(
        "kubeflow/start.sh.j2",
        job=job,
        python=settings.python,
        has_workers=_has_workers(job),
        start_timeout_s=seconds(settings.start_timeout),
        cannot_start=exit_codes.CANNOT_START,
        # Each pod has a node name of its own.
        passed_variables=[entry["name"] for entry in env if entry["name"] != "LLMB_NODE_NAME"],
    )
    metadata: Json = {"name": name, "labels": MANAGED_LABELS}
    if settings.namespace:
        metadata["namespace"] = settings.namespace
    files = {
        "data": {"start.sh": script, "spec.json": to_json(job.spec.to_json(), 2) + "\n"},
        "binaryData": {"code.zip": _zipped(code, job)},
    }
    trainer = {
        "image": container["image"],
        "command": container["command"],
        "numNodes": job.nodes,
        "numProcPerNode": job.ranks_per_node,
        "resourcesPerNode": container["resources"],
        "env": env,
    }
    runtime = _runtime(cluster, job, name, container)
    request = {"runtimeRef": {"name": name, "kind": "TrainingRuntime"}, "trainer": trainer}
    return yaml_text(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, **files},
        {
            "apiVersion": _API_VERSION,
            "kind": "TrainingRuntime",
            "metadata": metadata,
            "spec": runtime,
        },
        {
            "apiVersion": _API_VERSION,
            "kind": "TrainJob",
            "metadata": metadata | _train_job_metadata(cluster),
            "spec": request,
        },
    )


def render_secret(name: str, secrets: Mapping[str, str]) -> str:
    """Return the job's Secret, which goes to the server and is never stored."""
    metadata = {"name": name, "labels": MANAGED_LABELS}
    return yaml_text(
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": dict(secrets)}
    )


def _has_workers(job: NativeJob) -> bool:
    """Whether the job uses Trainer's MPI policy, which would add a worker even to one node."""
    return job.uses_mpi and job.nodes > 1


def _train_job_metadata(cluster: Cluster) -> Json:
    settings = settings_of(cluster)
    of_pods = settings.pod_template.get("metadata", {}).get("labels", {})
    # Kueue reads a job's queue and priority from the TrainJob alone.
    for_kueue = {name: text for name, text in of_pods.items() if name.startswith("kueue.x-k8s.io/")}
    metadata = {"labels": MANAGED_LABELS | for_kueue | settings.labels}
    if settings.annotations:
        metadata["annotations"] = settings.annotations
    return metadata


def _container(cluster: Cluster, job: NativeJob, run_dir: Path) -> Json:
    site_variables = site_container(settings_of(cluster)).get("env", ())
    container = {
        "name": CONTAINER,
        "image": images.image_of(cluster, job),
        "command": ["bash", f"{OWN_MOUNTS['files']}/start.sh"],
        "env": [*_own_environment(cluster, job, run_dir), *site_variables],
        "resources": _resources(cluster, job),
    }
    if container["image"] == images.OPEN_DATA_HUB.name:
        # Its tag moves, and each node would run the build that it happens to have.
        container["imagePullPolicy"] = "Always"
    return container


def _runtime(cluster: Cluster, job: NativeJob, name: str, main: Json) -> Json:
    if not _has_workers(job):
        jobs = [_replicated_job(cluster, job, name, "node", main, is_trainer=True)]
        return {
            "mlPolicy": {"numNodes": 1, "torch": {}},
            "template": {"spec": {"replicatedJobs": jobs}},
        }
    sshd_listens = {"tcpSocket": {"port": 2222}, "initialDelaySeconds": 3}
    sshd = main | {"command": [*main["command"], "sshd"], "readinessProbe": sshd_listens}
    workers = _replicated_job(cluster, job, name, "node", sshd, is_trainer=False)
    launcher = _replicated_job(cluster, job, name, "launcher", main, is_trainer=True)
    launcher["dependsOn"] = [{"name": "node", "status": "Ready"}]
    policy = {
        "mpiImplementation": "OpenMPI",
        "numProcPerNode": job.ranks_per_node,
        "runLauncherAsNode": True,
        "sshAuthMountPath": "/home/mpiuser/.ssh",
    }
    job_set = {
        "network": {"publishNotReadyAddresses": True},
        "successPolicy": {"operator": "All", "targetReplicatedJobs": ["launcher"]},
        "replicatedJobs": [workers, launcher],
    }
    return {"mlPolicy": {"numNodes": 1, "mpi": policy}, "template": {"spec": job_set}}


def _replicated_job(
    cluster: Cluster, job: NativeJob, name: str, role: str, container: Json, is_trainer: bool
) -> Json:
    pod = _pod_template(cluster, job, name, container)
    template: Json = {"spec": {**failure_policy(job, is_worker=not is_trainer), "template": pod}}
    if is_trainer:
        template["metadata"] = {
            "labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
        }
    return {"name": role, "template": template}


def _pod_template(cluster: Cluster, job: NativeJob, name: str, container: Json) -> Json:
    settings = settings_of(cluster)
    volumes = _volumes(cluster, job, name)
    mounts = [{"name": volume, "mountPath": OWN_MOUNTS[volume]} for volume in volumes]
    allocation = job.allocation
    longest_life_s = seconds(settings.start_timeout) + allocation.time_limit_s
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": allocation.stop_grace_s,
        # Only for a pod whose supervisor never runs, as when its image cannot be pulled.
        "activeDeadlineSeconds": longest_life_s + allocation.stop_grace_s + _DEADLINE_MARGIN_S,
        "volumes": [{"name": volume, **source} for volume, source in volumes.items()],
    }
    container = container | {"volumeMounts": mounts}
    labels = MANAGED_LABELS
    # One-node jobs only: a larger job fills its nodes, or on CPUs may need two pods on one node.
    if job.nodes == 1 and not is_asked_to_share(cluster, job):
        labels = labels | _OWN_NODE_LABEL
        apart = {
            "labelSelector": {"matchLabels": _OWN_NODE_LABEL},
            "topologyKey": "kubernetes.io/hostname",
        }
        spec["affinity"] = {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        }
    return with_site_template(settings, {"labels": labels}, spec, container)


def _volumes(cluster: Cluster, job: NativeJob, name: str) -> dict[str, Json]:
    settings = settings_of(cluster)
    volumes: dict[str, Json] = {
        "files": {"configMap": {"name": name}},
        "shared-memory": {"emptyDir": {"medium": "Memory", "sizeLimit": settings.shared_memory}},
        "work": {"emptyDir": {}},
    }
    if settings.volume_claim:
        volumes["work"] = {"persistentVolumeClaim": {"claimName": settings.volume_claim}}
    if _has_workers(job):
        # Only root's group may read Trainer's own mount of this Secret. Its runtimes set fsGroup
        # for that, but OpenShift refuses a fixed one, and it would change the owner of the claim.
        items = [
            {"key": "ssh-privatekey", "path": "id_rsa"},
            {"key": "ssh-publickey", "path": "authorized_keys"},
        ]
        secret = {"secretName": f"{name}-mpi-ssh-auth", "defaultMode": 0o444, "items": items}
        volumes["ssh-key"] = {"secret": secret}
    return volumes


def _resources(cluster: Cluster, job: NativeJob) -> Json:
    site = site_container(settings_of(cluster)).get("resources", {})
    limits = site.get("limits", {})
    requests = site.get("requests", {})
    ours = _own_amounts(cluster, job)
    # Kubernetes requires both for a device, and Kueue counts the requests.
    return {**site, "requests": ours | limits | requests, "limits": ours | requests | limits}


def _own_amounts(cluster: Cluster, job: NativeJob) -> dict[str, str]:
    config = cluster.config
    settings = settings_of(cluster)
    # A pod cannot ask for a whole node as an allocation does, so the `kubeflow` defaults apply.
    asked = merged_resources(cluster, job.recipe.key, job.overrides)
    has_amount = asked.memory not in (None, "0", NO_MEMORY_REQUEST)
    amounts = {
        "cpu": str(asked.cpus_per_node or settings.cpu),
        "memory": f"{asked.memory}i" if has_amount else settings.memory,
    }
    if config.gpu_type != CPU:
        usual = "amd.com/gpu" if config.hardware.vendor == AMD else "nvidia.com/gpu"
        amounts[settings.gpu_resource or usual] = str(job.ranks_per_node)
    return amounts


def _own_environment(cluster: Cluster, job: NativeJob, run_dir: Path) -> list[Json]:
    config = cluster.config
    cores = _whole_cores(_own_amounts(cluster, job)["cpu"])
    values = {
        "LLMB_RUN_DIR": f"{POD_VOLUME}/run-{_digest(run_dir)}",
        "LLMB_SSH_DIR": OWN_MOUNTS["ssh-key"],
        "LLMB_ECHO_EVENTS": "1",
        "HF_HOME": f"{POD_VOLUME}/huggingface",
        "OMP_NUM_THREADS": str(max(cores // job.ranks_per_node, 1)),
        **default_variables(job),
        **job.environment,
    }
    job_name = object_name(job, run_dir)
    if _has_workers(job):
        # The name that JobSet gives to the launcher's pod.
        values["LLMB_LAUNCHER"] = f"{job_name}-launcher-0-0.{job_name}"
    secret = settings_of(cluster).secret or job_name
    references: dict[str, Json] = {}
    if settings_of(cluster).secret:
        # The user's Secret may hold more than the job's variables name.
        for name in ["HF_TOKEN", *config.secrets]:
            references[name] = {"name": secret, "key": name, "optional": True}
    configured = merged_environment(cluster, job.recipe.key, job.env, base={})
    for name in job.spec.secrets:
        # A variable that is only set in the user's shell is optional in that Secret.
        if name in configured or name not in references:
            references[name] = {"name": secret, "key": name}
    return [
        *(
            {"name": name, "value": _escaped(value)}
            for name, value in values.items()
            if name not in references
        ),
        *(
            {"name": name, "valueFrom": {"secretKeyRef": reference}}
            for name, reference in references.items()
        ),
        {"name": "LLMB_NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
    ]


def _whole_cores(quantity: str) -> int:
    if quantity.endswith("m"):
        return int(quantity.removesuffix("m")) // 1000
    return int(float(quantity))


def _escaped(value: str) -> str:
    """Keep Kubernetes from expanding $(NAME) and $$ in a variable's value."""
    return re.sub(r"\$(?=[$(])", "$$", value)


def _zipped(code: Snapshot, job: NativeJob) -> str:
    files = dict(code.files)
    for path in sorted(Path(exit_codes.__file__).parent.glob("*.py")):
        files[f"llmb_run/schedulers/kubeflow/pod/{path.name}"] = path.read_bytes()
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            # A bare ZipInfo has a fixed date, so the same code gives the same manifest.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    if content.tell() > _CONFIG_MAP_BYTES:
        raise UserError(
            f"{job.recipe.folder} is too large for a ConfigMap. Move its data to the volume."
        )
    return base64.b64encode(content.getvalue()).decode()


def _digest(run_dir: Path) -> str:
    return hashlib.sha256(bytes(run_dir)).hexdigest()[:8]

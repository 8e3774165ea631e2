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
from llmb_run.config.resources import NO_MEMORY_REQUEST, seconds
from llmb_run.contract.errors import ProblemWithFix, UserError
from llmb_run.contract.files import Json, to_json
from llmb_run.contract.hardware import AMD, CPU
from llmb_run.contract.secrets.masking import holds_secret, is_secret
from llmb_run.planning.allocation import is_asked_to_share
from llmb_run.planning.job import NativeJob
from llmb_run.runs.snapshot import Snapshot
from llmb_run.schedulers.kubeflow import images
from llmb_run.schedulers.kubeflow.failure_policy import failure_policy
from llmb_run.schedulers.kubeflow.names import CONTAINER, OWN_MOUNTS
from llmb_run.schedulers.kubeflow.pod import exit_codes
from llmb_run.schedulers.kubeflow.pod_spec import template_problem, with_site_template
from llmb_run.schedulers.kubeflow.settings import settings_of
from llmb_run.schedulers.scripts.quoting import yaml_text
from llmb_run.schedulers.scripts.render import render_template
from llmb_run.schedulers.scripts.runtime import default_variables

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


class Manifest:
    """One job's Kubernetes objects. `check` and `sample_pod` need no run directory."""

    def __init__(self, cluster: Cluster, job: NativeJob, run_dir: Path = Path()) -> None:
        self._cluster = cluster
        self._job = job
        self._settings = settings_of(cluster)
        self._site = self._settings.site_container
        # Only such a job uses Trainer's MPI policy, which would add a worker even to one node.
        self._has_workers = job.uses_mpi and job.nodes > 1
        self._digest = hashlib.sha256(bytes(run_dir)).hexdigest()[:8]
        suffix = f"-{self._digest}"
        stem = re.sub(r"[^a-z0-9]+", "-", f"llmb-{job.recipe.key}-{job.model_size}".lower())
        # All of the job's objects have this name.
        self.name = stem[: _MAX_NAME - len(suffix)].rstrip("-") + suffix

    def check(self) -> None:
        """Reject a job that the API server would accept but that could not work."""
        job = self._job
        image = self._cluster.pod_image(job.recipe.key)
        if reserved := sorted(filter(_RESERVED_VARIABLES.fullmatch, job.environment)):
            detail = f"{', '.join(reserved)} is reserved on Kubeflow"
            raise UserError(ProblemWithFix(detail, "Remove it."))
        if self._cluster.config.hardware.vendor == AMD and not image:
            fix = f"Set kubeflow.image in {self._cluster.path} to one with ROCm's torch."
            raise UserError(ProblemWithFix("The default images are built for CUDA", fix))
        if holds_secret("image", image):
            fix = "Remove it, and name a Secret under kubeflow.pod_template.spec.imagePullSecrets."
            raise UserError(
                ProblemWithFix("Kubernetes does not accept a password in an image's name", fix)
            )
        # Unless the name is known to be secret, the user would not expect the Secret to supply it.
        unlisted = ", ".join(name for name in job.spec.secrets if not is_secret(name, job.secrets))
        if unlisted and self._settings.secret:
            detail = f"{unlisted} contains a secret, and pods get secrets from kubeflow.secret"
            fix = "Add it to that Secret and list it under `secrets`, or remove kubeflow.secret."
            raise UserError(ProblemWithFix(detail, fix))
        self._check_site_container()

    def sample_pod(self) -> Json:
        """Return a pod template like the job's, for the server to check."""
        return self._pod_template(self._container())

    def render(self, code: Snapshot) -> str:
        """Return the job's ConfigMap, TrainingRuntime and TrainJob, in that order."""
        self.check()
        container = self._container()
        env = container["env"]
        script = render_template(
            "kubeflow/start.sh.j2",
            job=self._job,
            python=self._settings.python,
            has_workers=self._has_workers,
            start_timeout_s=seconds(self._settings.start_timeout),
            cannot_start=exit_codes.CANNOT_START,
            # Each pod has a node name of its own.
            passed_variables=[entry["name"] for entry in env if entry["name"] != "LLMB_NODE_NAME"],
        )
        metadata: Json = {"name": self.name, "labels": MANAGED_LABELS}
        if self._settings.namespace:
            metadata["namespace"] = self._settings.namespace
        files = {
            "data": {"start.sh": script, "spec.json": to_json(self._job.spec.to_json(), 2) + "\n"},
            "binaryData": {"code.zip": _zipped(code, self._job)},
        }
        trainer = {
            "image": container["image"],
            "command": container["command"],
            "numNodes": self._job.nodes,
            "numProcPerNode": self._job.ranks_per_node,
            "resourcesPerNode": container["resources"],
            "env": env,
        }
        request = {"runtimeRef": {"name": self.name, "kind": "TrainingRuntime"}, "trainer": trainer}
        return yaml_text(
            _object("v1", "ConfigMap", metadata, **files),
            _object(_API_VERSION, "TrainingRuntime", metadata, spec=self._runtime(container)),
            _object(_API_VERSION, "TrainJob", metadata | self._train_job_metadata(), spec=request),
        )

    def _check_site_container(self) -> None:
        """Reject a pod template that sets a variable or a resource which the job also sets."""
        ours = {variable["name"] for variable in self._own_environment()}
        for name in (variable["name"] for variable in self._site.get("env", ())):
            if name in ours or _RESERVED_VARIABLES.fullmatch(name):
                fix = "Remove it there. `environment` can change most variables."
                raise UserError(
                    template_problem(self._cluster, f"sets {name}, which the job also sets", fix)
                )
        for kind in ("limits", "requests"):
            for name in self._site.get("resources", {}).get(kind, {}).keys() & self._own_amounts():
                fix = "Remove it: --scale and gpus_per_node decide how many a pod gets."
                raise UserError(
                    template_problem(
                        self._cluster, f"asks for {name}, which the job also requests", fix
                    )
                )

    def _train_job_metadata(self) -> Json:
        of_pods = self._settings.pod_template.get("metadata", {}).get("labels", {})
        # Kueue reads a job's queue and priority from the TrainJob alone.
        for_kueue = {
            name: text for name, text in of_pods.items() if name.startswith("kueue.x-k8s.io/")
        }
        metadata = {"labels": MANAGED_LABELS | for_kueue | self._settings.labels}
        if self._settings.annotations:
            metadata["annotations"] = self._settings.annotations
        return metadata

    def _container(self) -> Json:
        site_variables = self._site.get("env", ())
        container = {
            "name": CONTAINER,
            "image": images.image_of(self._cluster, self._job),
            "command": ["bash", f"{OWN_MOUNTS['files']}/start.sh"],
            "env": [*self._own_environment(), *site_variables],
            "resources": self._resources(),
        }
        if container["image"] == images.OPEN_DATA_HUB.name:
            # Its tag moves, and each node would run the build that it happens to have.
            container["imagePullPolicy"] = "Always"
        return container

    def _runtime(self, main: Json) -> Json:
        if not self._has_workers:
            jobs = [self._replicated_job("node", main, is_trainer=True)]
            return {
                "mlPolicy": {"numNodes": 1, "torch": {}},
                "template": {"spec": {"replicatedJobs": jobs}},
            }
        sshd_listens = {"tcpSocket": {"port": 2222}, "initialDelaySeconds": 3}
        sshd = main | {"command": [*main["command"], "sshd"], "readinessProbe": sshd_listens}
        workers = self._replicated_job("node", sshd, is_trainer=False)
        launcher = self._replicated_job("launcher", main, is_trainer=True)
        launcher["dependsOn"] = [{"name": "node", "status": "Ready"}]
        policy = {
            "mpiImplementation": "OpenMPI",
            "numProcPerNode": self._job.ranks_per_node,
            "runLauncherAsNode": True,
            "sshAuthMountPath": "/home/mpiuser/.ssh",
        }
        job_set = {
            "network": {"publishNotReadyAddresses": True},
            "successPolicy": {"operator": "All", "targetReplicatedJobs": ["launcher"]},
            "replicatedJobs": [workers, launcher],
        }
        return {"mlPolicy": {"numNodes": 1, "mpi": policy}, "template": {"spec": job_set}}

    def _replicated_job(self, role: str, container: Json, is_trainer: bool) -> Json:
        pod = self._pod_template(container)
        template: Json = {
            "spec": {**failure_policy(self._job, is_worker=not is_trainer), "template": pod}
        }
        if is_trainer:
            template["metadata"] = {
                "labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
            }
        return {"name": role, "template": template}

    def _pod_template(self, container: Json) -> Json:
        volumes = self._volumes()
        mounts = [{"name": volume, "mountPath": OWN_MOUNTS[volume]} for volume in volumes]
        allocation = self._job.allocation
        longest_life_s = seconds(self._settings.start_timeout) + allocation.time_limit_s
        spec = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": allocation.stop_grace_s,
            # Only for a pod whose supervisor never runs, as when its image cannot be pulled.
            "activeDeadlineSeconds": longest_life_s + allocation.stop_grace_s + _DEADLINE_MARGIN_S,
            "volumes": [{"name": volume, **source} for volume, source in volumes.items()],
        }
        container = container | {"volumeMounts": mounts}
        labels = MANAGED_LABELS
        # One-node jobs only: a larger one fills its nodes, or on CPUs may put two pods on a node.
        if self._job.nodes == 1 and not is_asked_to_share(self._cluster, self._job):
            labels = labels | _OWN_NODE_LABEL
            apart = {
                "labelSelector": {"matchLabels": _OWN_NODE_LABEL},
                "topologyKey": "kubernetes.io/hostname",
            }
            spec["affinity"] = {
                "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
            }
        return with_site_template(self._settings, {"labels": labels}, spec, container)

    def _volumes(self) -> dict[str, Json]:
        volumes: dict[str, Json] = {
            "files": {"configMap": {"name": self.name}},
            "shared-memory": {
                "emptyDir": {"medium": "Memory", "sizeLimit": self._settings.shared_memory}
            },
            "work": {"emptyDir": {}},
        }
        if self._settings.volume_claim:
            volumes["work"] = {"persistentVolumeClaim": {"claimName": self._settings.volume_claim}}
        if self._has_workers:
            # Only root's group may read Trainer's own mount of this Secret. Its runtimes set
            # fsGroup for that, but OpenShift refuses a fixed one, and it would change the owner of
            # the claim.
            items = [
                {"key": "ssh-privatekey", "path": "id_rsa"},
                {"key": "ssh-publickey", "path": "authorized_keys"},
            ]
            secret = {
                "secretName": f"{self.name}-mpi-ssh-auth",
                "defaultMode": 0o444,
                "items": items,
            }
            volumes["ssh-key"] = {"secret": secret}
        return volumes

    def _resources(self) -> Json:
        site = self._site.get("resources", {})
        limits = site.get("limits", {})
        requests = site.get("requests", {})
        ours = self._own_amounts()
        # Kubernetes requires both for a device, and Kueue counts the requests.
        return {**site, "requests": ours | limits | requests, "limits": ours | requests | limits}

    def _own_amounts(self) -> dict[str, str]:
        config = self._cluster.config
        # A pod cannot ask for a whole node as an allocation does, so the `kubeflow` defaults apply.
        asked = merged_resources(self._cluster, self._job.recipe.key, self._job.overrides)
        has_amount = asked.memory not in (None, "0", NO_MEMORY_REQUEST)
        amounts = {
            "cpu": str(asked.cpus_per_node or self._settings.cpu),
            "memory": f"{asked.memory}i" if has_amount else self._settings.memory,
        }
        if config.gpu_type != CPU:
            usual = "amd.com/gpu" if config.hardware.vendor == AMD else "nvidia.com/gpu"
            amounts[self._settings.gpu_resource or usual] = str(self._job.ranks_per_node)
        return amounts

    def _own_environment(self) -> list[Json]:
        config = self._cluster.config
        cores = _whole_cores(self._own_amounts()["cpu"])
        values = {
            "LLMB_RUN_DIR": f"{POD_VOLUME}/run-{self._digest}",
            "LLMB_SSH_DIR": OWN_MOUNTS["ssh-key"],
            "LLMB_ECHO_EVENTS": "1",
            "HF_HOME": f"{POD_VOLUME}/huggingface",
            "OMP_NUM_THREADS": str(max(cores // self._job.ranks_per_node, 1)),
            **default_variables(self._job),
            **self._job.environment,
        }
        if self._has_workers:
            # The name that JobSet gives to the launcher's pod.
            values["LLMB_LAUNCHER"] = f"{self.name}-launcher-0-0.{self.name}"
        secret = self._settings.secret or self.name
        references: dict[str, Json] = {}
        if self._settings.secret:
            # The user's Secret may hold more than the job's variables name.
            for name in ["HF_TOKEN", *config.secrets]:
                references[name] = {"name": secret, "key": name, "optional": True}
        configured = merged_environment(self._cluster, self._job.recipe.key, self._job.env, base={})
        for name in self._job.spec.secrets:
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


def render_secret(name: str, secrets: Mapping[str, str]) -> str:
    """Return the job's Secret, which goes to the server and is never stored."""
    metadata = {"name": name, "labels": MANAGED_LABELS}
    return yaml_text(_object("v1", "Secret", metadata, stringData=dict(secrets)))


def _object(api_version: str, kind: str, metadata: Json, **content: object) -> Json:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **content}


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

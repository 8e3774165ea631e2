"""Reaching a job through kubectl or oc. No other module reads the text of their errors."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from enum import Enum
from typing import IO

from llmb_run.contract.errors import ProblemWithFix, UserError
from llmb_run.runs.run import Run
from llmb_run.schedulers import commands
from llmb_run.schedulers.base import Handle
from llmb_run.schedulers.kubeflow.settings import KubeflowSettings

TRAIN_JOBS = "trainjobs.trainer.kubeflow.org"
# Every job has one object of each of these kinds. It may also have a Secret.
JOB_KINDS = (TRAIN_JOBS, "trainingruntimes.trainer.kubeflow.org", "configmaps")


class KubectlFailure(Enum):
    """Why a kubectl command failed. Each value is a pattern for the error; the first match wins."""

    ALREADY_EXISTS = "AlreadyExists"
    BAD_POD = r'Pod "\S*" is invalid|cannot be handled as a Pod|violates PodSecurity'
    UNKNOWN_KIND = "resource type"
    NOT_FOUND = "NotFound"
    OTHER = ""


@dataclass(frozen=True)
class Kubectl:
    """The client for one context and namespace. If None, the config or kubeconfig decides."""

    settings: KubeflowSettings
    context: str | None = None
    namespace: str | None = None

    def run(
        self, *arguments: str, stdin: str = "", out_file: IO[str] | None = None
    ) -> commands.CommandResult:
        options = {
            "kubeconfig": self.settings.kubeconfig,
            "context": self.context or self.settings.context,
            "namespace": self.namespace or self.settings.namespace,
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value]
        return commands.run([self._program(), *flags, *arguments], stdin=stdin, out_file=out_file)

    def _program(self) -> str:
        if self.settings.client:
            # Path would drop the ./ of a relative name.
            return os.path.expanduser(self.settings.client)  # noqa: PTH111
        return "oc" if shutil.which("oc") and not shutil.which("kubectl") else "kubectl"


def current_client(settings: KubeflowSettings) -> Kubectl:
    """Look up the context and namespace that new jobs go to."""
    result = Kubectl(settings).run("config", "view", "--minify", "--output=json")
    if result.ok:
        [current] = json.loads(result.out)["contexts"]
        namespace = settings.namespace or current["context"].get("namespace") or "default"
        return Kubectl(settings, current.get("name"), namespace)
    # Inside a pod the client needs no context. Elsewhere it would try a server on localhost.
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return Kubectl(settings, None, settings.namespace)
    fix = "Log in to the cluster, or set kubeflow.kubeconfig."
    raise UserError(ProblemWithFix(result.error, fix))


def classify(result: commands.CommandResult) -> KubectlFailure:
    """Classify a result that failed."""
    return next(failure for failure in KubectlFailure if re.search(failure.value, result.error))


@dataclass(frozen=True)
class KubeflowHandle(Handle):
    """Finds a job's objects, even after the user has switched to another context."""

    # The name in the stored manifest.
    name: str | None = None
    owns_secret: bool = False
    has_volume: bool = False
    time_limit_s: int | None = None
    context: str | None = None
    namespace: str | None = None
    # Its pods enforce the time limit themselves, rather than leaving that to Kubernetes.
    is_supervised: bool = False
    # One pod's failure ends the job. The pods of a check work alone.
    needs_every_pod: bool = False

    def client(self, settings: KubeflowSettings) -> Kubectl:
        return Kubectl(settings, self.context, self.namespace)


def current_name(run: Run) -> str:
    """Return the name of the run's current objects, which is also the job's id."""
    name = KubeflowHandle.of(run).name
    if name is None:
        return str(run.record.job_id)
    resumes = len(run.record.earlier_job_ids)
    return f"{name}-r{resumes}" if resumes else name

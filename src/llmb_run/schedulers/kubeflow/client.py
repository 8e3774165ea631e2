"""Running kubectl or oc, and classifying their errors. No other module reads the errors' text."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from enum import Enum, auto
from typing import IO

from llmb_run.config.problems import ProblemWithFix
from llmb_run.contract.errors import UserError
from llmb_run.schedulers import commands
from llmb_run.schedulers.kubeflow.settings import KubeflowSettings

TRAIN_JOBS = "trainjobs.trainer.kubeflow.org"
# Every job has one object of each of these kinds. It may also have a Secret.
JOB_KINDS = (TRAIN_JOBS, "trainingruntimes.trainer.kubeflow.org", "configmaps")


class KubectlFailure(Enum):
    """Why a kubectl command failed."""

    ALREADY_EXISTS = auto()
    BAD_POD = auto()
    NOT_FOUND = auto()
    UNKNOWN_KIND = auto()
    OTHER = auto()


_PATTERNS = {
    KubectlFailure.ALREADY_EXISTS: "AlreadyExists",
    KubectlFailure.BAD_POD: r'Pod "\S*" is invalid|cannot be handled as a Pod|violates PodSecurity',
    KubectlFailure.UNKNOWN_KIND: "resource type",
    KubectlFailure.NOT_FOUND: "NotFound",
}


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
    for failure, pattern in _PATTERNS.items():
        if re.search(pattern, result.error):
            return failure
    return KubectlFailure.OTHER

"""What a run's record stores about its TrainJob."""

from dataclasses import dataclass

from llmb_run.runs.run import Run
from llmb_run.schedulers.base import Handle
from llmb_run.schedulers.kubeflow.client import Kubectl
from llmb_run.schedulers.kubeflow.settings import KubeflowSettings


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

"""What Kubernetes' Job controller does when one of a job's pods fails.

A Job that fails deletes its active pods, and their logs with them. So once the ranks have started,
a failed pod fails only its own index, and the supervisors stop the others. The Job fails when the
last pod has ended.
"""

from llmb_run.contract.files import Json
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers.kubeflow.names import CONTAINER
from llmb_run.schedulers.kubeflow.pod import exit_codes

# How often to replace a failed pod that matches no rule, such as one that its node rejected.
_MAX_REPLACEMENTS = 10


def failure_policy(job: NativeJob, is_worker: bool) -> Json:
    """Return the failure policy for the Job of the MPI workers, or for the Job with rank 0."""
    rules = [_on_exit("Ignore", "In", exit_codes.REPLACEABLE)]
    # If a pod never starts, its peers wait for nothing and have no log to lose yet. The pods of a
    # check do not wait for each other.
    if not job.is_check:
        rules.append(_on_exit("FailJob", "In", *exit_codes.NEVER_STARTED))
    # A worker is replaced instead: if its Job failed, JobSet would delete the launcher's.
    if not is_worker:
        disrupted = [{"type": "DisruptionTarget", "status": "True"}]
        rules.append(_on_exit("FailIndex", "NotIn", 0))
        rules.append({"action": "FailIndex", "onPodConditions": disrupted})
    return {
        "completionMode": "Indexed",
        "backoffLimitPerIndex": _MAX_REPLACEMENTS,
        "podFailurePolicy": {"rules": rules},
    }


def _on_exit(action: str, operator: str, *codes: int) -> Json:
    requirement = {"containerName": CONTAINER, "operator": operator, "values": list(codes)}
    return {"action": action, "onExitCodes": requirement}

"""The doctor's checks of the Kubernetes cluster."""

from collections.abc import Iterator, Sequence

from llmb_run.config.cluster import Cluster
from llmb_run.contract.errors import UserError
from llmb_run.launch.checks import FAIL, OK, Check, check, problem_check
from llmb_run.launch.kubeflow.client import (
    JOB_KINDS,
    TRAIN_JOBS,
    Failure,
    Kubectl,
    classify,
    current_client,
)
from llmb_run.launch.kubeflow.manifest import check_job
from llmb_run.planning.job import NativeJob


def checks(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[Check]:
    """Check the jobs and the server, then the user's rights and what the config names."""
    try:
        for job in jobs:
            check_job(cluster, job)
        client = current_client(cluster.config.kubeflow)
    except UserError as error:
        for problem in error.problems:
            yield problem_check("scheduler", problem, "Correct the config's kubeflow section.")
        return
    server = _server(client)
    yield server
    if server.status == FAIL:
        return
    denied = [kind for kind in JOB_KINDS if not client.run("auth", "can-i", "create", kind).ok]
    yield check(
        "permissions",
        not denied,
        good="you may create jobs",
        bad=f"you may not create {', '.join(denied)}",
        fix="Ask for a role that may create and delete them in the namespace.",
    )
    yield from _named_objects(client)


def _server(client: Kubectl) -> Check:
    result = client.run("get", TRAIN_JOBS)
    if result.ok:
        return Check("scheduler", OK, "the API server answers, and knows TrainJobs")
    last_line = result.error.rpartition("\n")[2]
    if classify(result) is Failure.UNKNOWN_KIND:
        return Check("scheduler", FAIL, last_line, "Install Kubeflow Trainer v2.")
    return Check("scheduler", FAIL, last_line, "Log in, and check kubeflow.context.", system=True)


def _named_objects(client: Kubectl) -> Iterator[Check]:
    settings = client.settings
    names = {
        "namespace": settings.namespace,
        "secret": settings.secret,
        "pvc": settings.volume_claim,
    }
    for kind, name in names.items():
        if name:
            # A user may be allowed to use an object and not to read it.
            result = client.run("get", kind, name, "--output=name")
            yield check(
                kind,
                result.ok or classify(result) is not Failure.NOT_FOUND,
                good=name,
                bad=f"there is no {kind} {name}",
                fix="Create it, or correct its name.",
            )

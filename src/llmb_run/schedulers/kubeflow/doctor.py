"""The doctor's checks of the Kubernetes cluster."""

from collections.abc import Iterator, Sequence

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import UserError
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers.doctor.checks import FAIL, OK, WARN, DoctorCheck, check, problem_check
from llmb_run.schedulers.kubeflow.client import (
    JOB_KINDS,
    TRAIN_JOBS,
    Kubectl,
    KubectlFailure,
    classify,
    current_client,
)
from llmb_run.schedulers.kubeflow.manifest import Manifest
from llmb_run.schedulers.kubeflow.pod_spec import server_problem
from llmb_run.schedulers.kubeflow.settings import settings_of


def checks(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
    """Check the jobs and the server, then the user's permissions and the configured objects."""
    try:
        for job in jobs:
            Manifest(cluster, job).check()
        client = current_client(settings_of(cluster))
    except UserError as error:
        for problem in error.problems:
            yield problem_check("scheduler", problem, "Correct the config's kubeflow section.")
        return
    server = _server(client)
    yield server
    if server.status == FAIL:
        return
    yield _permissions(client)
    yield from _named_objects(client)
    if jobs and client.settings.pod_template:
        yield _pod_template(cluster, client, jobs[0])


def _permissions(client: Kubectl) -> DoctorCheck:
    rights = [
        *((verb, kind) for kind in JOB_KINDS for verb in ("create", "delete")),
        ("list", "pods"),
        ("get", "pods", "--subresource=log"),
    ]
    denied = [" ".join(right) for right in rights if not client.run("auth", "can-i", *right).ok]
    return check(
        "permissions",
        not denied,
        good="you may create jobs, read their logs and delete them",
        bad=f"you may not {', '.join(denied)}",
        fix="Ask for the Role in docs/kubeflow.md. Kubeflow's own role for users is not enough.",
    )


def _pod_template(cluster: Cluster, client: Kubectl, job: NativeJob) -> DoctorCheck:
    if not client.run("auth", "can-i", "create", "pods").ok:
        detail = "the server cannot check it, since you may not create pods"
        return DoctorCheck(
            "pod template", WARN, detail, "If a job gets no pods, see `kubectl events`."
        )
    if problem := server_problem(cluster, client, Manifest(cluster, job).sample_pod()):
        return problem_check("pod template", problem, "Correct it.")
    return DoctorCheck("pod template", OK, "the server found no invalid field")


def _server(client: Kubectl) -> DoctorCheck:
    result = client.run("get", TRAIN_JOBS)
    if result.ok:
        return DoctorCheck("scheduler", OK, "the API server responds, and supports TrainJobs")
    error = result.last_error_line
    if classify(result) is KubectlFailure.UNKNOWN_KIND:
        return DoctorCheck("scheduler", FAIL, error, "Install Kubeflow Trainer v2.")
    return DoctorCheck("scheduler", FAIL, error, "Log in, and check kubeflow.context.", system=True)


def _named_objects(client: Kubectl) -> Iterator[DoctorCheck]:
    settings = client.settings
    names = {
        "namespace": settings.namespace,
        "secret": settings.secret,
        "pvc": settings.volume_claim,
    }
    for kind, name in names.items():
        if name:
            # A user may be allowed to use an object but not to read it.
            result = client.run("get", kind, name, "--output=name")
            yield check(
                kind,
                result.ok or classify(result) is not KubectlFailure.NOT_FOUND,
                good=name,
                bad=f"there is no {kind} {name}",
                fix="Create it, or correct its name.",
            )

"""Reading the state of TrainJobs, and saving each one's log and end before it is deleted."""

import heapq
import json
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from llmb_run.contract.errors import Warn
from llmb_run.contract.files import Json, write_json
from llmb_run.runs.logs.relay import ingest_log
from llmb_run.runs.record import SCHEMA_VERSION
from llmb_run.runs.run import (
    COMPLETED,
    ENDED,
    EXIT_FILE,
    FAILED,
    NOT_SUBMITTED,
    PENDING,
    PURGED,
    RUNNING,
    SUBMITTING,
    TIMEOUT,
    UNKNOWN,
    Run,
    Status,
)
from llmb_run.schedulers.commands import CommandResult
from llmb_run.schedulers.kubeflow.client import (
    JOB_KINDS,
    TRAIN_JOBS,
    Kubectl,
    KubeflowHandle,
    current_name,
)
from llmb_run.schedulers.kubeflow.manifest import MANAGED_LABELS
from llmb_run.schedulers.kubeflow.names import CONTAINER
from llmb_run.schedulers.kubeflow.pod import exit_codes
from llmb_run.schedulers.kubeflow.pod_status import Pod, epoch
from llmb_run.schedulers.kubeflow.settings import KubeflowSettings

_JOB_SET_LABEL = "jobset.sigs.k8s.io/jobset-name"
# How much longer than their grace period the peers of a failed pod may take to end.
_SHUTDOWN_MARGIN_S = 60
_PARALLEL_DOWNLOADS = 8
_CHUNK_BYTES = 100_000
# The kubelet's timestamps all have the same length, so they sort as text.
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)) ")
# A kubelet that has lost a log sends this instead, and reports success.
_NO_LOG = "unable to retrieve container logs"


def poll(runs: Sequence[Run], settings: KubeflowSettings, warn: Warn) -> list[Status]:
    """Return each run's status, from one listing for each context and namespace."""
    listings: dict[tuple[str | None, str | None], list[Json] | None] = {}
    statuses = []
    for run in runs:
        client = KubeflowHandle.of(run).client(settings)
        place = (client.context, client.namespace)
        if place not in listings:
            listings[place] = _list_objects(client, warn)
        statuses.append(_poll_one(run, client, listings[place], warn))
    return statuses


def save_log(run: Run, client: Kubectl, warn: Warn) -> None:
    """Fetch the log of a job that is about to be deleted."""
    pods = _pods_of(current_name(run), _list_objects(client, warn) or [])
    _, problem = _fetch_log(run, client, pods)
    if pods and problem:
        warn(f"Some of the log of {current_name(run)} is lost ({problem}).")
    _note_pods(run, pods)


def delete_objects(run: Run, client: Kubectl) -> CommandResult:
    """Delete the TrainJob and the objects that were made for it."""
    kinds = ",".join(_kinds_of(run))
    return client.run("delete", kinds, current_name(run), "--ignore-not-found", "--wait=false")


def record_end(run: Run, status: Status) -> None:
    """Write exit.json, the only record of how the job ended once its objects are deleted."""
    completed = status.state == COMPLETED
    write_json(
        run.dir / EXIT_FILE,
        {
            "schema_version": SCHEMA_VERSION,
            "job_id": status.job_id,
            "exit_code": 0 if completed else 1,
            "elapsed_s": status.elapsed_s,
            "stop": "" if completed else status.state,
        },
    )


def _list_objects(client: Kubectl, warn: Warn) -> list[Json] | None:
    """Return our TrainJobs and pods, or None if the server did not answer."""
    selector = ",".join(f"{key}={value}" for key, value in MANAGED_LABELS.items())
    result = client.run("get", f"{TRAIN_JOBS},pods", f"--selector={selector}", "--output=json")
    if not result.ok:
        warn(f"Could not get the job states from Kubernetes: {result.last_error_line}")
        return None
    return list(json.loads(result.out)["items"])


def _poll_one(run: Run, client: Kubectl, listing: list[Json] | None, warn: Warn) -> Status:
    name = current_name(run)
    objects = listing or []
    jobs = [
        item for item in objects if item["kind"] == "TrainJob" and item["metadata"]["name"] == name
    ]
    if not jobs:
        return _status_without_job(run, server_answered=listing is not None)
    pods = _pods_of(name, objects)
    has_events, problem = _fetch_log(run, client, pods)
    status = _status_of(jobs[0], pods, KubeflowHandle.of(run), has_events)
    if not status.ended:
        return status
    record_end(run, status)
    _note_pods(run, pods)
    if len(_image_ids(pods)) > 1:
        warn(f"The pods of {name} ran different builds of their image. Name it by its digest.")
    if problem:
        warn(
            f"The log of {name} could not be fetched: {problem}. `llmb-run jobs refresh "
            f"{name}` tries again, and `kubectl delete {','.join(_kinds_of(run))} {name}` gives up."
        )
    # In a copied install, keep the objects: the original still has to fetch the log.
    elif not run.is_copy and not (deleted := delete_objects(run, client)).ok:
        warn(f"TrainJob {name} has ended, but could not be deleted: {deleted.error}")
    return status


def _pods_of(name: str, objects: Sequence[Json]) -> list[Pod]:
    return [
        Pod(item)
        for item in objects
        if item["kind"] == "Pod" and item["metadata"]["labels"].get(_JOB_SET_LABEL) == name
    ]


def _kinds_of(run: Run) -> list[str]:
    return [*JOB_KINDS, "secrets"] if KubeflowHandle.of(run).owns_secret else list(JOB_KINDS)


def _status_without_job(run: Run, server_answered: bool) -> Status:
    if recorded := run.script_status():
        # `record_end` stores the state in the field for the stop reason.
        if recorded.reason in ENDED:
            return replace(recorded, state=recorded.reason)
        return recorded
    if run.record.job_id is not None:
        return Status(PURGED if server_answered else UNKNOWN, current_name(run))
    return Status(NOT_SUBMITTED if server_answered else SUBMITTING)


def _status_of(
    job: Json, all_pods: Sequence[Pod], handle: KubeflowHandle, has_events: bool
) -> Status:
    """Work out a TrainJob's state. Its conditions do not say whether it runs or timed out."""
    name = job["metadata"]["name"]
    conditions = {
        condition["type"]: condition
        for condition in job.get("status", {}).get("conditions", ())
        if condition["status"] == "True"
    }
    pods = [pod for pod in all_pods if not pod.is_replaced]
    # The ranks start when the last pod is up.
    has_begun = has_events or sum(pod.has_log for pod in pods) >= job["spec"]["trainer"]["numNodes"]
    end = conditions.get("Failed") or conditions.get("Complete")
    until = epoch(end["lastTransitionTime"]) if end else time.time()
    starts = [pod.started_at for pod in pods if pod.started_at]
    elapsed_s = max(round(until - max(starts, default=until)), 0) if has_begun else 0

    if "Failed" in conditions:
        failed_as = _kind_of_failure(pods, has_begun)
        if not handle.is_supervised and failed_as == FAILED:
            # Its Job had the deadline, and Kubernetes has deleted the pods that reached it.
            age_s = until - epoch(job["metadata"]["creationTimestamp"])
            has_own_end = any(pod.has_failed for pod in pods)
            if not has_own_end and handle.time_limit_s and age_s >= handle.time_limit_s:
                return Status(TIMEOUT, name, round(age_s), conditions["Failed"].get("message"))
        return Status(failed_as, name, elapsed_s, conditions["Failed"].get("message"))
    if "Complete" in conditions:
        return Status(COMPLETED, name, elapsed_s)
    if "Suspended" in conditions:
        return Status(PENDING, name, reason="Suspended")
    if handle.needs_every_pod and (failed := _blocking_pod(pods, has_begun)):
        if has_begun:
            elapsed_s = max(round(failed.ended_at - max(starts, default=failed.ended_at)), 0)
        return Status(_kind_of_failure(pods, has_begun), name, elapsed_s, f"{failed.name} failed")
    if has_begun:
        return Status(RUNNING, name, elapsed_s)
    reasons = [reason for pod in [*pods, *all_pods] for reason in pod.reasons]
    return Status(PENDING, name, reason=reasons[0] if reasons else None)


def _blocking_pod(pods: Sequence[Pod], has_begun: bool) -> Pod | None:
    """Return a failed pod whose peers will not exit by themselves, so that the job would hang.

    Before the ranks start, the peers do not learn of the failure. Later, one may be on a dead node.
    """
    for pod in pods:
        is_overdue = time.time() > pod.ended_at + pod.grace_s + _SHUTDOWN_MARGIN_S
        if pod.has_failed and (is_overdue or not has_begun):
            return pod
    return None


def _kind_of_failure(pods: Sequence[Pod], has_begun: bool) -> str:
    reasons = [reason for pod in pods for reason in pod.reasons]
    if "OOMKilled" in reasons:
        return "OUT_OF_MEMORY"
    reached_deadline = has_begun and "DeadlineExceeded" in reasons
    if reached_deadline or any(pod.exit_code == exit_codes.TIMED_OUT for pod in pods):
        return TIMEOUT
    return FAILED


def _fetch_log(run: Run, client: Kubectl, pods: Sequence[Pod]) -> tuple[bool, str | None]:
    """Add the pods' new log lines and events to the run directory.

    Returns whether the log has events, and why it is incomplete, if it is.
    """
    started = [pod for pod in pods if not pod.is_pending]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        folder = Path(name)
        # One call for each pod: with a selector, the first that fails would hide the rest.
        errors = list(pool.map(lambda pod: _download(client, pod, folder / pod.name), started))
        empty = [pod for pod in started if not (folder / pod.name).stat().st_size]
        has_events = bool(started) and ingest_log(run, current_name(run), _lines(folder, started))

    problems = [
        f"{pod.name}: {error}"
        for pod, error in zip(started, errors, strict=True)
        if error and pod.has_log
    ]
    # Without our supervisor, a pod that does not run rank 0 may print nothing.
    if KubeflowHandle.of(run).is_supervised or len(empty) == len(started):
        problems += [f"{pod.name} returned an empty log" for pod in empty if pod.has_log]
    if not pods:
        problems.append("its pods have been deleted")
    return has_events, problems[0] if problems else None


def _note_pods(run: Run, pods: Sequence[Pod]) -> None:
    """Append what only Kubernetes knows to an ended job's log: its images and pod problems."""
    lines = [f"llmb-run: The image was {image}" for image in _image_ids(pods)]
    for pod in pods:
        if pod.problem:
            prefix = "ERROR" if pod.has_failed and not pod.has_log else "llmb-run"
            lines.append(f"{prefix}: Pod {pod.name} on {pod.node}: {pod.problem}")
    ingest_log(run, current_name(run), lines)


def _image_ids(pods: Sequence[Pod]) -> list[str]:
    """Return the distinct builds of the image that these pods ran."""
    return sorted({pod.image_id for pod in pods if pod.image_id})


def _download(client: Kubectl, pod: Pod, path: Path) -> str | None:
    """Write the pod's log to a file, and return the error if there was one."""
    with path.open("w+", encoding="utf-8", errors="replace") as file:
        result = client.run(
            "logs", pod.name, f"--container={CONTAINER}", "--timestamps", out_file=file
        )
        file.seek(0)
        if file.read(len(_NO_LOG)) == _NO_LOG:
            file.truncate(0)
    return None if result.ok else result.last_error_line


def _lines(folder: Path, pods: Sequence[Pod]) -> Iterator[str]:
    """Yield all pods' lines in time order, so that a cause precedes its effects."""
    logs = [_timed_lines(folder / pod.name) for pod in pods]
    for _, line in heapq.merge(*logs, key=lambda timed: timed[0]):
        yield line


def _timed_lines(path: Path) -> Iterator[tuple[str, str]]:
    # Reopen the file for each chunk: a large job has more pods than the limit on open files.
    offset = 0
    while True:
        with path.open("rb") as file:
            file.seek(offset)
            lines = file.readlines(_CHUNK_BYTES)
            offset = file.tell()
        if not lines:
            return
        for line in lines:
            text = line.decode(errors="replace")
            found = _TIMESTAMP.match(text)
            yield (found[1], text[found.end() :]) if found else ("", text)

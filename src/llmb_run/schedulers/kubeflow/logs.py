"""Fetching the logs of a job's pods into its run directory."""

import heapq
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llmb_run.runs.logs.relay import ingest_log
from llmb_run.runs.run import Run
from llmb_run.schedulers.kubeflow.client import Kubectl, KubeflowHandle, current_name
from llmb_run.schedulers.kubeflow.names import CONTAINER
from llmb_run.schedulers.kubeflow.pod_status import Pod

_PARALLEL_DOWNLOADS = 8
_CHUNK_BYTES = 100_000
# The kubelet's timestamps all have the same length, so they sort as text.
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)) ")
# A kubelet that has lost a log sends this instead, and reports success.
_NO_LOG = "unable to retrieve container logs"


def fetch_log(run: Run, client: Kubectl, pods: Sequence[Pod]) -> tuple[bool, str | None]:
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


def note_pods(run: Run, pods: Sequence[Pod]) -> None:
    """Append what only Kubernetes knows to an ended job's log: its images and pod problems."""
    lines = [f"llmb-run: The image was {image}" for image in image_ids(pods)]
    for pod in pods:
        if pod.problem:
            prefix = "ERROR" if pod.has_failed and not pod.has_log else "llmb-run"
            lines.append(f"{prefix}: Pod {pod.name} on {pod.node}: {pod.problem}")
    ingest_log(run, current_name(run), lines)


def image_ids(pods: Sequence[Pod]) -> list[str]:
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

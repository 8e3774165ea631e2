"""The Kubeflow Trainer scheduler, driven through kubectl or oc."""

import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from llmb_run.config.cluster import Kubeflow as Settings
from llmb_run.contract.errors import SystemFailure, UserError
from llmb_run.contract.files import Json, write_json
from llmb_run.contract.params.base import POD_VOLUME
from llmb_run.launch import commands, kubeflow_manifest
from llmb_run.launch.kubeflow_manifest import MANAGED
from llmb_run.launch.scheduler import Halted, InDoubt, Refused, Scheduler
from llmb_run.launch.yaml_text import yaml_text
from llmb_run.planning.job import Job
from llmb_run.runs import state
from llmb_run.runs.relay import ingest_log
from llmb_run.runs.run import EXIT_FILE, SCHEMA_VERSION, Run
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.state import Status

TRAIN_JOBS = "trainjobs.trainer.kubeflow.org"
_JOB_SET = "jobset.sigs.k8s.io/jobset-name"
_SUBMISSION_SETTLES_S = 15


def kubectl(
    settings: Settings, place: Json, *words: str, stdin: str = ""
) -> commands.CommandResult:
    """`place` holds a job's context and namespace, which outlast the user's switching to others."""
    client = settings.client or (
        "oc" if shutil.which("oc") and not shutil.which("kubectl") else "kubectl"
    )
    options = {
        "kubeconfig": settings.kubeconfig,
        "context": place.get("context") or settings.context,
        "namespace": place.get("namespace") or settings.namespace,
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    return commands.run([os.path.expanduser(client), *flags, *words], stdin=stdin)  # noqa: PTH111


class Kubeflow(Scheduler):
    script_name = "trainjob.yaml"
    # The context and namespace of new jobs, which `preflight` looks up.
    _place: Json

    def render(self, job: Job, run_dir: Path, code: Snapshot) -> str:
        return kubeflow_manifest.manifest(self.cluster, job, run_dir, code)

    def handle(self, job: Job, run_dir: Path) -> Json:
        assert job.native
        settings = self.cluster.config.kubeflow
        return {
            "name": kubeflow_manifest.object_name(job, run_dir),
            "owns_secret": bool(job.native.spec.secrets and not settings.secret),
            "has_volume": bool(settings.volume_claim),
            "time_limit_s": job.native.allocation.time_limit_s,
            **self._place,
        }

    def preflight(self, jobs: Sequence[Job]) -> None:
        settings = self.cluster.config.kubeflow
        for job in jobs:
            kubeflow_manifest.check(self.cluster, job)
            for name, value in job.params.items():
                if (
                    job.recipe.schema.params[name].path
                    and value.startswith("/")
                    and not value.startswith(POD_VOLUME)
                ):
                    self.warn(
                        f"Pods see {value} only if it is in the image. The volume is at "
                        f"{POD_VOLUME}."
                    )
            if (job.profile or job.params.get("save_model")) and not settings.volume_claim:
                self.warn(
                    "With no kubeflow.volume_claim, traces and saved models go with the pods."
                )
        # Without a context, kubectl would try a server on localhost.
        current = self._ask({}, "config", "view", "--minify", "--output=json")
        if not current.ok and "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise UserError(f"{current.error} Log in to the cluster, or set kubeflow.kubeconfig.")
        [named] = json.loads(current.out)["contexts"] if current.ok else [{"context": {}}]
        namespace = settings.namespace or named["context"].get("namespace")
        self._place = {
            "context": named.get("name"),
            "namespace": namespace or ("default" if current.ok else None),
        }

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        handle, name = run.record.handle, _name(run)
        if run.record.earlier_job_ids and not handle["has_volume"]:
            raise Refused(
                "It ran with no kubeflow.volume_claim, so nothing is left to resume. Submit it "
                "again."
            )
        documents = (
            (run.dir / self.script_name).read_text().replace(handle["name"], name).split("\n---\n")
        )
        if handle["owns_secret"]:
            metadata = {"name": name, "labels": MANAGED}
            secret = {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": metadata,
                "stringData": dict(secrets),
            }
            documents.insert(-1, yaml_text(secret))
        # kubectl goes on after an error, and the TrainJob must not start without the rest.
        for group in (documents[:-1], documents[-1:]):
            answer = self._ask(handle, "create", "--filename=-", stdin="\n---\n".join(group))
            if not answer.ok:
                self._after_failure(run, name, answer, may_exist=group == documents[-1:])
        run.save(job_id=name)

    def poll(self, runs: Sequence[Run]) -> list[Status]:
        listings: dict[tuple[str, str], list[Json] | None] = {}
        statuses = []
        for run in runs:
            handle = run.record.handle
            if (place := (handle["context"], handle["namespace"])) not in listings:
                listings[place] = self._list(handle)
            statuses.append(self._status(run, listings[place]))
        return statuses

    def cancel(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self._fetch_log(run)
            if not (answer := self._delete(run, _name(run))).ok:
                raise SystemFailure(answer.error)
            _record_end(run, Status(state.CANCELLED, _name(run), run.status.elapsed_s))

    def _after_failure(
        self, run: Run, name: str, answer: commands.CommandResult, may_exist: bool
    ) -> None:
        """Returns only if the job went in after all."""
        if "AlreadyExists" in answer.error:
            raise Refused(
                f"{answer.error}\nAn earlier install in the same folder left it. Delete it."
            )
        found = self._ask(
            run.record.handle, "get", TRAIN_JOBS, name, "--ignore-not-found", "--output=name"
        )
        if may_exist and not found.ok:
            raise InDoubt(
                f"{answer.error} The job may yet exist; `llmb-run jobs` will then find it."
            )
        if not found.out.strip():
            self._delete(run, name)
            raise (Refused if found.ok else Halted)(
                f"{answer.error}\n`llmb-run doctor` checks the set-up."
            )

    def _list(self, place: Json) -> list[Json] | None:
        selector = ",".join(f"{key}={value}" for key, value in MANAGED.items())
        answer = self._ask(
            place, "get", f"{TRAIN_JOBS},pods", f"--selector={selector}", "--output=json"
        )
        if not answer.ok:
            last_line = answer.error.rpartition("\n")[2]
            self.warn(f"Kubernetes gave no state: {last_line}")
        return list(json.loads(answer.out)["items"]) if answer.ok else None

    def _status(self, run: Run, listing: list[Json] | None) -> Status:
        name, own = _name(run), run.own_status()
        jobs = [
            i for i in listing or () if i["kind"] == "TrainJob" and i["metadata"]["name"] == name
        ]
        if own and not jobs:
            return replace(own, state=own.reason) if own.reason in state.ENDED else own
        if not jobs and run.record.job_id is None:
            is_open = (
                listing is None or time.time() - run.record.submitted_at < _SUBMISSION_SETTLES_S
            )
            return Status(state.SUBMITTING if is_open else state.NOT_SUBMITTED)
        if not jobs:
            return Status(state.UNKNOWN if listing is None else state.PURGED, name)
        pods = [
            item
            for item in listing or ()
            if item["metadata"].get("labels", {}).get(_JOB_SET) == name
        ]
        status = _status_of(jobs[0], pods, run.record.handle["time_limit_s"])
        fetched = status.state != state.PENDING and self._fetch_log(run)
        if status.ended and fetched:
            _record_end(run, status)
            if not (answer := self._delete(run, name)).ok:
                self.warn(f"TrainJob {name} has ended, but could not be deleted: {answer.error}")
        elif status.ended:
            self.warn(
                f"The log of {name} is out of reach. `llmb-run jobs refresh {name}` tries again."
            )
        return status

    def _fetch_log(self, run: Run) -> bool:
        name = _name(run)
        answer = self._ask(run.record.handle, "logs", f"--selector={_JOB_SET}={name}", "--tail=-1")
        ingest_log(run, name, answer.out)
        return answer.ok

    def _delete(self, run: Run, name: str) -> commands.CommandResult:
        kinds = [TRAIN_JOBS, "trainingruntimes.trainer.kubeflow.org", "configmaps"]
        kinds += ["secrets"] * run.record.handle["owns_secret"]
        return self._ask(
            run.record.handle, "delete", ",".join(kinds), name, "--ignore-not-found", "--wait=false"
        )

    def _ask(self, place: Json, *words: str, stdin: str = "") -> commands.CommandResult:
        return kubectl(self.cluster.config.kubeflow, place, *words, stdin=stdin)


SCHEDULER = Kubeflow


def _name(run: Run) -> str:
    resumes = len(run.record.earlier_job_ids)
    return str(run.record.handle["name"]) + f"-r{resumes}" * bool(resumes)


def _status_of(job: Json, pods: Sequence[Json], limit_s: int) -> Status:
    """There is no condition for running, and none that tells a time-out from another failure."""
    name, said = job["metadata"]["name"], job.get("status", {})
    true = {each["type"]: each for each in said.get("conditions", ()) if each["status"] == "True"}
    end = true.get("Failed") or true.get("Complete")
    of_pods = [pod.get("status", {}) for pod in pods]
    began = min(
        (p["startTime"] for p in of_pods if "startTime" in p),
        default=job["metadata"]["creationTimestamp"],
    )
    elapsed = max(
        round((_epoch(end["lastTransitionTime"]) if end else time.time()) - _epoch(began)), 0
    )
    reasons = [
        *(
            s.get("reason")
            for p in of_pods
            for c in p.get("containerStatuses", ())
            for s in c["state"].values()
        ),
        *(
            c.get("reason")
            for p in of_pods
            for c in p.get("conditions", ())
            if c["type"] == "PodScheduled"
        ),
    ]
    if "Failed" in true:
        word = (
            "OUT_OF_MEMORY"
            if "OOMKilled" in reasons
            else state.TIMEOUT
            if elapsed >= limit_s
            else state.FAILED
        )
        return Status(word, name, elapsed, true["Failed"].get("message"))
    if end:
        return Status(state.COMPLETED, name, elapsed)
    phases = [pod.get("phase") for pod in of_pods]
    active = any(each.get("active") or each.get("ready") for each in said.get("jobsStatus", ()))
    if "Suspended" not in true and (set(phases) - {"Pending"} or (active and not phases)):
        return Status(state.RUNNING, name, elapsed)
    return Status(
        state.PENDING,
        name,
        reason="Suspended" if "Suspended" in true else next(filter(None, reasons), None),
    )


def _record_end(run: Run, status: Status) -> None:
    """The only word of how the job ended, once its objects are deleted."""
    is_good = status.state == state.COMPLETED
    said = {"job_id": status.job_id, "exit_code": int(not is_good), "elapsed_s": status.elapsed_s}
    write_json(
        run.dir / EXIT_FILE,
        {"schema_version": SCHEMA_VERSION, **said, "stop": "" if is_good else status.state},
    )


def _epoch(stamp: str) -> float:
    return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()

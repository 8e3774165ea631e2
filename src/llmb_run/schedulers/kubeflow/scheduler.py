"""The Kubeflow Trainer scheduler."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from llmb_run.config.cluster.schedulers import POD_VOLUME
from llmb_run.contract.errors import SystemFailure, UserError
from llmb_run.planning.job import Job, NativeJob, native_jobs
from llmb_run.runs.run import CANCELLED, Run, Status
from llmb_run.runs.snapshot import Snapshot
from llmb_run.schedulers.base import Halted, InDoubt, Refused, Scheduler
from llmb_run.schedulers.commands import CommandResult
from llmb_run.schedulers.doctor.checks import DoctorCheck
from llmb_run.schedulers.installer import DeviceSettings, Prompt, SchedulerSetup, Setting
from llmb_run.schedulers.kubeflow import doctor, images, state
from llmb_run.schedulers.kubeflow.client import (
    TRAIN_JOBS,
    Kubectl,
    KubectlFailure,
    KubeflowHandle,
    classify,
    current_client,
    current_name,
)
from llmb_run.schedulers.kubeflow.manifest import Manifest, render_secret
from llmb_run.schedulers.kubeflow.pod_spec import server_problem
from llmb_run.schedulers.kubeflow.settings import KubeflowSettings, settings_of
from llmb_run.schedulers.scripts.quoting import quote
from llmb_run.schedulers.scripts.runtime import input_paths

_DOCUMENT_SEPARATOR = "\n---\n"


class KubeflowInstaller(SchedulerSetup):
    """Never proposed by default: a kubeconfig does not mean that benchmarks should run there."""

    _image: str | None = None

    def ask_details(self, prompt: Prompt) -> None:
        self._image = prompt.optional_text(
            "Image with the workloads' libraries (Enter for the default)"
        )

    def config_section(self, device: DeviceSettings) -> list[Setting]:
        return [
            Setting(
                "image", self._image, "registry.example.org/llmb:1", "has the workloads' libraries"
            ),
            Setting("namespace", None, "benchmarks", "default: the current one"),
        ]


class Kubeflow(Scheduler):
    """Creates a TrainJob for each job. Code is sent in a ConfigMap; events return in the log."""

    script_name = "trainjob.yaml"
    installer = KubeflowInstaller

    def render(self, job: NativeJob, run_dir: Path, code: Snapshot) -> str:
        return Manifest(self.cluster, job, run_dir).render(code)

    def handle(self, job: NativeJob, run_dir: Path) -> KubeflowHandle:
        return KubeflowHandle(
            name=Manifest(self.cluster, job, run_dir).name,
            owns_secret=bool(job.spec.secrets) and not self._settings.secret,
            has_volume=bool(self._settings.volume_claim),
            time_limit_s=job.allocation.time_limit_s,
            context=self._current_client.context,
            namespace=self._current_client.namespace,
            is_supervised=True,
            needs_every_pod=not job.is_check,
        )

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        handle = KubeflowHandle.of(run)
        if handle.name is None:
            raise Refused("Its record was rebuilt, and lacks the namespace. Submit it again.")
        if run.record.earlier_job_ids and not handle.has_volume:
            raise Refused(
                "It ran with no kubeflow.volume_claim, so nothing is left to resume. Submit it "
                "again."
            )
        name = current_name(run)
        text = (run.dir / self.script_name).read_text().replace(handle.name, name)
        *dependencies, train_job = text.split(_DOCUMENT_SEPARATOR)
        if handle.owns_secret:
            dependencies.append(render_secret(name, secrets))
        client = handle.client(self._settings)
        # In two calls: kubectl continues after an error, and the TrainJob must not start alone.
        result = client.run("create", "--filename=-", stdin=_DOCUMENT_SEPARATOR.join(dependencies))
        if not result.ok:
            _raise_unless_created(run, client, result, may_exist=False)
        result = client.run("create", "--filename=-", stdin=train_job)
        if not result.ok:
            _raise_unless_created(run, client, result, may_exist=True)
        run.save(job_id=name)

    def why_misplaced(self, run: Run) -> str | None:
        # The manifest names no path of the install, so moving the install is harmless.
        if run.is_copy:
            return f"it is a copy, and would write to the volume's folder of {run.origin}"
        return None

    def poll(self, runs: Sequence[Run]) -> list[Status]:
        return state.poll(runs, self._settings, self.warn)

    def cancel(self, runs: Sequence[Run]) -> None:
        for run in runs:
            client = KubeflowHandle.of(run).client(self._settings)
            state.save_log(run, client, self.warn)
            deleted = state.delete_objects(run, client)
            if not deleted.ok:
                raise SystemFailure(deleted.error)
            state.record_end(run, Status(CANCELLED, current_name(run), run.status.elapsed_s))

    def doctor_checks(self, jobs: Sequence[NativeJob]) -> Iterator[DoctorCheck]:
        return doctor.checks(self.cluster, jobs)

    def job_problems(self, job: NativeJob) -> list[str]:
        return images.problems(self.cluster, job)

    def preflight(self, jobs: Sequence[Job]) -> None:
        native = native_jobs(jobs)
        for job in native:
            Manifest(self.cluster, job).check()
            self._warn_about(job)
        # If the user is not logged in, this fails before the batch is recorded.
        client = self._current_client
        if native and self._settings.pod_template:
            pod = Manifest(self.cluster, native[0]).sample_pod()
            if problem := server_problem(self.cluster, client, pod):
                raise UserError(problem)

    def drain_command(self, nodes: Sequence[str], reason: str) -> str:
        return f"kubectl cordon {' '.join(map(quote, nodes))}"

    def _warn_about(self, job: NativeJob) -> None:
        mounts = self._settings.site_container.get("volumeMounts", ())
        mounted = (POD_VOLUME, *(mount["mountPath"] for mount in mounts))
        for path in input_paths(job):
            if not path.startswith(mounted):
                self.warn(
                    f"Pods see {path} only if it is in the image. The volume is at {POD_VOLUME}."
                )
        if images.image_of(self.cluster, job) == images.OPEN_DATA_HUB.name:
            self.warn(
                f"The tag of {images.OPEN_DATA_HUB.name} moves with each build. To keep runs "
                "comparable, set kubeflow.image to the digest at the end of a job's log."
            )

    @cached_property
    def _settings(self) -> KubeflowSettings:
        return settings_of(self.cluster)

    @cached_property
    def _current_client(self) -> Kubectl:
        return current_client(self._settings)


def _raise_unless_created(
    run: Run, client: Kubectl, failed: CommandResult, may_exist: bool
) -> None:
    """Clean up after a failed `create` and raise, unless the TrainJob exists after all."""
    if classify(failed) is KubectlFailure.ALREADY_EXISTS:
        raise Refused(f"{failed.error}\nAn earlier install in the same folder left it. Delete it.")
    found = client.run("get", TRAIN_JOBS, current_name(run), "--ignore-not-found", "--output=name")
    if may_exist and not found.ok:
        raise InDoubt(f"{failed.error} The job may still exist; `llmb-run jobs` will then find it.")
    if found.out.strip():
        return
    state.delete_objects(run, client)
    message = f"{failed.error}\n`llmb-run doctor` checks the set-up."
    if found.ok:
        raise Refused(message)
    raise Halted(message)

"""Launching a native job on any scheduler."""

from dataclasses import dataclass
from pathlib import Path

from llmb_run.config.cluster.hub import hf_home
from llmb_run.contract.files import write_atomically
from llmb_run.contract.records.spec import SPEC_FILE
from llmb_run.planning.job import NativeJob
from llmb_run.runs.run import Run
from llmb_run.runs.snapshot import Snapshot
from llmb_run.schedulers.base import Scheduler


@dataclass(frozen=True)
class NativeLaunch:
    """The steps that send one native job. `RecipeLaunch` has the same for an outside recipe."""

    scheduler: Scheduler
    job: NativeJob
    code: Snapshot

    def first_run_number(self) -> int:
        """Return the lowest number that the run directory may get."""
        return 1

    def script(self, run_dir: Path) -> str:
        return self.scheduler.render(self.job, run_dir, self.code)

    def write_intent(self, run: Run) -> None:
        """Store all that the job needs, and its record, before the scheduler hears of it."""
        self.code.install()
        hf_home(self.scheduler.cluster).mkdir(parents=True, exist_ok=True)  # a container mounts it
        self.job.spec.save(run.dir / SPEC_FILE)
        write_atomically(run.dir / self.scheduler.script_name, self.script(run.dir))
        run.save(handle=self.scheduler.handle(self.job, run.dir).to_json())

    def submit(self, run: Run) -> None:
        secrets = {name: self.job.environment[name] for name in self.job.spec.secrets}
        self.scheduler.submit(run, secrets)

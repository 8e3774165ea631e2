"""The Spool scheduler. A job's id is the process id of its script."""

import os
import signal
import subprocess

from llmb_run.contract.records.host import node_name
from llmb_run.contract.records.spec import STOP_FILE
from llmb_run.runs.run import NOT_SUBMITTED, PENDING, Status
from llmb_run.schedulers.base import Handle, NodePool, Scheduler
from llmb_run.schedulers.doctor.checks import OK, DoctorCheck
from llmb_run.schedulers.installer import SchedulerSetup, Setting
from llmb_run.schedulers.scripts.render import render_script


class SpoolInstaller(SchedulerSetup):
    def config_section(self, device):
        return [Setting("queue", self.options.partition, example="batch")]


class Spool(Scheduler):
    script_name = "job.spool"
    installer = SpoolInstaller
    max_poll_interval_s = 0.2

    @property
    def settings(self):
        return self.cluster.config.section("spool")

    def render(self, job, run_dir, code):
        placement = job.placement
        directives = {
            "queue": placement.partition or self.settings.queue,
            "priority": self.settings.priority,
            "on": placement.nodelist,
            "not-on": placement.exclude,
            "booking": placement.reservation,
        }
        given = {name: value for name, value in directives.items() if value}
        return render_script(
            "spool/job.sh.j2", self.cluster, job, run_dir, code.dir, directives=given
        )

    def handle(self, job, run_dir):
        return Handle()

    def submit(self, run, secrets):
        with (run.dir / "starting.log").open("wb") as log:
            job = subprocess.Popen(
                ["bash", self.script_name],
                cwd=run.dir,
                env={**os.environ, **secrets},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        (run.dir / "starting.log").rename(run.log_of(str(job.pid)))
        run.save(job_id=str(job.pid))

    def poll(self, runs):
        return [
            run.script_status()
            or Status(PENDING if run.record.job_id else NOT_SUBMITTED, run.record.job_id)
            for run in runs
        ]

    def cancel(self, runs):
        for run in runs:
            (run.dir / STOP_FILE).write_text("cancelled\n")
            os.killpg(int(run.record.job_id), signal.SIGTERM)

    def doctor_checks(self, jobs):
        yield DoctorCheck("scheduler", OK, f"jobs go to the queue {self.settings.queue}")

    def node_pool(self, partition, reservation):
        return NodePool(partition or self.settings.queue, [node_name()])

"""Showing planned jobs: the job list, their resources, and their JSON."""

from collections import Counter
from collections.abc import Sequence

from llmb_run.cli.output import print_err, print_json, print_out, table
from llmb_run.config.resources import clock
from llmb_run.contract.files import Json
from llmb_run.planning.job import Job, NativeJob
from llmb_run.workflows.plan import PlannedJob


def show_plan(jobs: Sequence[Job], heading: str, as_json: bool) -> None:
    """Print what a dry run prints."""
    if as_json:
        print_json([planned_json(job) for job in jobs])
        return
    print_out(job_list(jobs, heading))
    native = [job for job in jobs if isinstance(job, NativeJob)]
    if native:
        device_hours = sum(job.scale * job.allocation.time_limit_s for job in native) / 3600
        total = f"At their time limits these jobs take {device_hours:,.1f} device-hours."
        if len(native) < len(jobs):
            total += " Outside recipes set their own limits and are not counted."
        print_out(f"\n{_resource_table(native)}\n{total}")
    print_err("Dry run: nothing was submitted.")


def job_list(jobs: Sequence[Job], heading: str) -> str:
    """A line for each job, in a format that users' scripts read."""
    # Repeats are one object, whose line is made once.
    distinct = {id(job): job for job in jobs}
    lines = {key: _line(job) for key, job in distinct.items()}
    return "\n".join([f"{heading} ({len(jobs)}):", *(lines[id(job)] for job in jobs)])


def planned_json(job: Job) -> Json:
    """A planned job, with null for what only a submitted one has."""
    unknown = dict.fromkeys(("job_id", "state", "run_dir", "result"))
    return unknown | vars(PlannedJob.of(job))


def _line(job: Job) -> str:
    described = job.describe()
    fields = [
        f"{job.recipe.key}_{job.model_size}".ljust(30),
        f"dtype={job.dtype}".ljust(12),
        f"scale={job.scale}".ljust(12),
        f"profile={job.profile}".ljust(15),
        f"proxy={job.proxy}",
    ]
    if described["env"]:
        fields.append(f"env={described['env']}")
    if described["overrides"]:
        fields.append(f"params={described['overrides']}")
    return "  - " + " ".join(fields)


def _resource_table(jobs: Sequence[NativeJob]) -> str:
    counts = Counter(
        (
            f"{job.recipe.key}_{job.model_size}",
            job.dtype,
            str(job.scale),
            str(job.nodes),
            "-" if job.memory_gb is None else f"{job.memory_gb:.1f} GB",
            clock(job.allocation.time_limit_s),
        )
        for job in jobs
    )
    header = ["WORKLOAD", "DTYPE", "SCALE", "NODES", "MEMORY/DEVICE", "TIME LIMIT", "JOBS"]
    return table(header, [[*row, str(count)] for row, count in counts.items()])

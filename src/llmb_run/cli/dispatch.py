"""What `submit` and `exemplar` do with their planned jobs: list, show or send them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from llmb_run.cli.output import print_err, print_json, print_out, table
from llmb_run.config.cluster import Cluster
from llmb_run.config.resources import clock
from llmb_run.contract.files import Json
from llmb_run.planning.job import Job, NativeJob, native_jobs, outside_jobs


@dataclass(frozen=True)
class Mode:
    dry_run: bool = False
    show_script: bool = False
    test_only: bool = False
    wait: bool = False
    resume: bool = False
    as_json: bool = False
    dump_env: bool = False
    heading: str = "Jobs"


def dispatch(jobs: Sequence[Job], cluster: Cluster, mode: Mode) -> None:
    if mode.dry_run and not (mode.show_script or mode.resume):
        show_plan(jobs, mode)
    else:
        # A dry run is quicker without the schedulers and their templates.
        from llmb_run.cli.sending import send

        send(jobs, cluster, mode)


def show_plan(jobs: Sequence[Job], mode: Mode) -> None:
    if mode.as_json:
        print_json([planned_json(job) for job in jobs])
        return
    print_out(job_list(jobs, mode.heading))
    if native_jobs(jobs):
        print_out("\n" + _resources(jobs))
    print_err("Dry run: nothing was submitted.")


def job_list(jobs: Sequence[Job], heading: str) -> str:
    lines = {key: _line(job) for key, job in {id(job): job for job in jobs}.items()}
    return "\n".join([f"{heading} ({len(jobs)}):", *(lines[id(job)] for job in jobs)])


def planned_json(job: Job) -> Json:
    described = job.describe()
    native = job if isinstance(job, NativeJob) else None
    return {
        "job_id": None,
        **{
            name: described[name]
            for name in ("workload", "model_size", "dtype", "scale", "profile")
        },
        "params": job.params,
        "state": None,
        "run_dir": None,
        "result": None,
        "nodes": job.nodes,
        "estimated_memory_gb": native.memory_gb if native else None,
        "time_limit_s": native.allocation.time_limit_s if native else None,
    }


def _line(job: Job) -> str:
    """Scripts read this format."""
    described = job.describe()
    fields = [
        f"{job.recipe.key}_{job.model_size}".ljust(30),
        f"dtype={job.dtype}".ljust(12),
        f"scale={job.scale}".ljust(12),
        f"profile={job.profile}".ljust(15),
        f"proxy={job.proxy}",
        *(
            f"{name}={described[key]}"
            for name, key in (("env", "env"), ("params", "overrides"))
            if described[key]
        ),
    ]
    return "  - " + " ".join(fields)


def _resources(jobs: Sequence[Job]) -> str:
    rows, device_hours = Counter[tuple[str, ...]](), 0.0
    for job in jobs:
        if isinstance(job, NativeJob):
            limit = job.allocation.time_limit_s
            device_hours += job.scale * limit / 3600
            name = f"{job.recipe.key}_{job.model_size}"
            memory = "-" if job.memory_gb is None else f"{job.memory_gb:.1f} GB"
            rows[name, job.dtype, str(job.scale), str(job.nodes), memory, clock(limit)] += 1
    header = ["WORKLOAD", "DTYPE", "SCALE", "NODES", "MEMORY/DEVICE", "TIME LIMIT", "JOBS"]
    outside = ""
    if outside_jobs(jobs):
        outside = " Outside recipes set their own limits and are not counted."
    listed = table(header, [[*row, str(count)] for row, count in rows.items()])
    return (
        f"{listed}\nAt their time limits these jobs take {device_hours:,.1f} device-hours.{outside}"
    )

"""Showing planned jobs: the job list, their resources, and their JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence

from llmb_run.cli.terminal.output import print_err, print_json, print_out, table
from llmb_run.config.resources import clock
from llmb_run.contract.files import Json
from llmb_run.planning.job import Job, NativeJob, native_jobs
from llmb_run.planning.sweeps import differing, in_words


def show_plan(jobs: Sequence[Job], heading: str, as_json: bool) -> None:
    """Print the output of a dry run."""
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
        for text in dict.fromkeys(map(_layouts, {id(job): job for job in native}.values())):
            if text:
                print_out(f"\n{text}")
    print_err("Dry run: nothing was submitted.")


def show_data_files(jobs: Sequence[Job]) -> None:
    """Say which files of each data folder the jobs will read, and which they leave out."""
    choices = {id(job.data_files): job.data_files for job in native_jobs(jobs) if job.data_files}
    for text in dict.fromkeys(choice.describe() for choice in choices.values()):
        print_err(text)


def job_list(jobs: Sequence[Job], heading: str) -> str:
    """Return a line for each job, in a format that users' scripts read."""
    # Repeats are the same object, so their line is built only once.
    distinct = {id(job): job for job in jobs}
    lines = {key: _line(job) for key, job in distinct.items()}
    return "\n".join([f"{heading} ({len(jobs)}):", *(lines[id(job)] for job in jobs)])


def planned_json(job: Job) -> Json:
    """Return a planned job's JSON, with null in the fields that only a submitted job has."""
    from llmb_run.jobs.plan import PlannedJob  # it would slow a plain dry run

    unknown = dict.fromkeys(("job_id", "state", "run_dir", "result"))
    planned = PlannedJob.of(job)
    parts = {
        "layouts": [vars(choice) for choice in planned.layouts],
        "data_files": vars(planned.data_files) if planned.data_files else None,
    }
    return unknown | vars(planned) | parts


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


def _swept(jobs: Sequence[NativeJob]) -> dict[int, str]:
    """Return, by each job's `id()`, the settings that differ from otherwise identical jobs."""
    alike: dict[tuple[str, int], dict[int, Json]] = {}
    for key, job in {id(job): job for job in jobs}.items():
        settings = job.masked({**job.overrides, **job.env})
        alike.setdefault((job.name, job.scale), {})[key] = settings
    return {
        key: in_words(swept)
        for group in alike.values()
        for key, swept in zip(group, differing(list(group.values())), strict=True)
    }


def _resource_table(jobs: Sequence[NativeJob]) -> str:
    swept = _swept(jobs)
    counts = Counter(
        (
            f"{job.recipe.key}_{job.model_size}",
            job.dtype,
            str(job.scale),
            str(job.nodes),
            "-" if job.memory is None else f"{job.memory.total:.1f} GB",
            clock(job.allocation.time_limit_s),
            swept[id(job)],
        )
        for job in jobs
    )
    header = ["WORKLOAD", "DTYPE", "SCALE", "NODES", "MEMORY/DEVICE", "TIME LIMIT", "JOBS"]
    header.append("SWEPT" if any(swept.values()) else "")
    return table(header, [[*row, str(count), values] for (*row, values), count in counts.items()])


def _layouts(job: NativeJob) -> str:
    """Describe the layouts that layout=auto considered. Empty if the job does not use it."""
    if not job.layouts:
        return ""
    from llmb_run.jobs.plan import PlannedJob  # it would slow a plain dry run

    planned = PlannedJob.of(job)
    rows = [
        [
            ("* " if place == 0 else "  ") + choice.layout,
            f"{choice.params['batch_size']} × {choice.params['grad_accum']}",
            _kept_unsharded(choice.params),
            str(choice.params["recompute_layers"]),
            f"{choice.estimated_memory_gb:.1f} GB",
            f"{choice.relative_step_time:.2f}",
            *(f"{choice.shares[part]:.0%}" for part in ("traffic", "bubble", "host")),
        ]
        for place, choice in enumerate(planned.layouts)
    ]
    header = ["  LAYOUT", "BATCH", "KEEPS", "RECOMPUTED", "MEMORY", "TIME"]
    header += ["TRAFFIC", "BUBBLE", "HOST"]
    kinds = ", ".join(f"{kind} {gb:.1f}" for kind, gb in (planned.memory_by_kind_gb or {}).items())
    return (
        f"layout=auto for {job.label}, with {job.params['global_batch_size']} sequences per step "
        f"(* is chosen):\n{table(header, rows)}\nEstimated memory in GB: {kinds}."
    )


def _kept_unsharded(params: Mapping[str, object]) -> str:
    """Name what FSDP keeps unsharded during a step."""
    if params["keep_unsharded"]:
        return "all"
    return "-" if params["reshard_weights"] else "weights"

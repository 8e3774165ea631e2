"""The public view of a planned job."""

from dataclasses import dataclass, field

from llmb_run.contract.dataset.folders import FileChoice
from llmb_run.contract.estimate.layout_search import Option
from llmb_run.planning.job import Job, NativeJob


@dataclass(frozen=True)
class LayoutChoice:
    """One of the layouts that layout=auto ranked."""

    # Such as `dp_shard=8 tp=8 pp=8 interleaved`.
    layout: str
    # The --set values that select this layout.
    params: dict[str, object]
    estimated_memory_gb: float | None
    # Its estimated step time, relative to the chosen layout's.
    relative_step_time: float
    # The fractions of that time spent in `compute`, `traffic`, `bubble` and `host`.
    shares: dict[str, float]


@dataclass(frozen=True)
class PlannedJob:
    """The public view of a job before it is submitted."""

    workload: str
    model_size: str
    dtype: str
    scale: int
    profile: bool
    params: dict[str, object]
    # None where they are unknown, as for an outside recipe.
    nodes: int | None
    estimated_memory_gb: float | None
    time_limit_s: int | None
    # The parts of `estimated_memory_gb`: weights, optimizer, gradients and so on.
    memory_by_kind_gb: dict[str, float] | None = None
    # With layout=auto, the layout that was chosen and then the runners-up.
    layouts: list[LayoutChoice] = field(default_factory=list)
    # The environment variables set for this job only, with secrets masked.
    env: dict[str, str] = field(default_factory=dict)
    # For a fine-tune whose data set is a local folder: which files are read and which are not.
    data_files: FileChoice | None = None

    @classmethod
    def of(cls, job: Job) -> "PlannedJob":
        native = job if isinstance(job, NativeJob) else None
        memory = native.memory if native else None
        return cls(
            workload=job.recipe.key,
            model_size=job.model_size,
            dtype=job.dtype,
            scale=job.scale,
            profile=job.profile,
            params=dict(job.params),
            nodes=job.nodes,
            estimated_memory_gb=memory.total if memory else None,
            time_limit_s=native.allocation.time_limit_s if native else None,
            memory_by_kind_gb=dict(vars(memory)) if memory else None,
            layouts=[_choice(option, native.layouts[0]) for option in native.layouts]
            if native
            else [],
            data_files=native.data_files if native else None,
            env=job.masked(job.env),
        )


def _choice(option: Option, chosen: Option) -> LayoutChoice:
    time = option.time
    return LayoutChoice(
        layout=option.layout.describe(),
        params=option.settings,
        estimated_memory_gb=option.memory_gb,
        relative_step_time=round(time.total / chosen.time.total, 3),
        shares={name: round(seconds / time.total, 3) for name, seconds in vars(time).items()},
    )

"""Fitting a training job to its device: its layout, micro-batch and recomputation."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from llmb_run.contract.estimate.memory import (
    estimate_gb,
    layers_of,
    needed_and_reserved_gb,
    shape_of,
)
from llmb_run.contract.estimate.step_time import Machine, Schedule, StepModel, StepTime
from llmb_run.contract.hardware import CPU, Hardware
from llmb_run.contract.model.layout import AXES, Layout
from llmb_run.contract.model.shape import Shape
from llmb_run.contract.params import splitting
from llmb_run.contract.params.base import AUTO
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.contract.params.splitting import divisors
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec

# The number of layouts to keep: the chosen one and its runners-up.
_OPTIONS_KEPT = 4
# The limits of the search. Values that the user sets may exceed them.
_MAX_MICRO_BATCH = 16
_MAX_PIPELINE = 16
_MIN_SLICE = 4096
# For a device whose peak is unknown, such as a CPU. Only the ratios to the links' rates matter.
_NOMINAL_TFLOPS = 500
# The share of memory that a job may use. The rest is left for fragmentation and for errors in the
# estimate.
USABLE_SHARE = 0.9
# The same, including the allocator's idle pools. A job that needs more runs, but slowly: in every
# step the allocator waits for the device, and moves memory between pools.
_RESERVABLE_SHARE = 0.97
# The parameters that fitting may set differently at each scale. They do not change the model.
FITTED_PARAMS = (
    "batch_size",
    "grad_accum",
    "global_batch_size",
    "recompute_layers",
    *AXES,
    "pp_schedule",
    "strategy",
    "keep_unsharded",
    "reshard_weights",
)


@dataclass(frozen=True)
class Option:
    """One way to run a job, with its estimated step time."""

    spec: JobSpec
    layout: Layout
    time: StepTime
    memory_gb: float | None
    # The parameters that the search set.
    settings: dict[str, Any]


def can_choose_layout(spec: JobSpec) -> bool:
    """Return whether a search is possible: it needs FSDP2, the shape and the memory size."""
    knows_memory = bool(spec.device_memory_gb) or spec.gpu_type == CPU
    params = PretrainParams.of(spec.params)
    return knows_memory and params.has_fsdp2_and_dtensor(spec) and shape_of(spec) is not None


def ranked_layouts(plain: JobSpec, given: Mapping[str, Any], hardware: Hardware) -> list[Option]:
    """Return the fastest layouts for `plain`'s global batch, each with different degrees.

    The `given` parameters are kept. The list is empty if no layout is valid and fits.
    """
    params = PretrainParams.of(plain.params)
    model = step_model(plain, hardware)
    shape = model.shape
    recompute_layers = given.get("recompute_layers", AUTO)
    schedules = [
        schedule
        for layout in _layouts(plain.scale, shape, params, given, model.machine.domain)
        for schedule in _schedules(layout, params, given)
    ]
    # Recomputation only adds time, so stop at the first schedule that is too slow even without it.
    least_times = [model.time(schedule).total for schedule in schedules]
    best: list[Option] = []
    for least_s, index in sorted(zip(least_times, range(len(schedules)), strict=True)):
        if len(best) == _OPTIONS_KEPT and least_s >= best[-1].time.total:
            break
        schedule = schedules[index]
        spec = with_params(plain, **_params_of(schedule), recompute_layers=recompute_layers)
        spec = _with_least_recomputation(spec, PretrainParams)
        if not fits(spec, PretrainParams) or not _is_valid(spec):
            continue
        recomputed = PretrainParams.of(spec.params).recomputed(shape.layers)
        time = model.time(replace(schedule, recompute_layers=recomputed))
        settings = _params_of(schedule) | {"recompute_layers": recomputed}
        memory_gb = estimate_gb(spec, PretrainParams)
        best = _with_option(best, Option(spec, schedule.layout, time, memory_gb, settings))
    return best


def step_model(
    spec: JobSpec, hardware: Hardware, group: type[TrainParams] = PretrainParams
) -> StepModel:
    """Return the step-time model of this job, which works for any layout."""
    assert spec.architecture
    params = group.of(spec.params)
    dtype = params.compute_dtype(spec.dtype)
    machine = _machine(hardware, spec.scale, dtype, params.peak_dtype(spec.dtype) == "fp8")
    shape = Shape.of(spec.architecture)
    element_bytes = 4 if dtype == "fp32" else 2
    return StepModel(shape, params.seq_len, element_bytes, machine, params.trains_base_weights)


def planned_step_s(spec: JobSpec, hardware: Hardware, group: type[TrainParams]) -> float:
    """Return the modelled time of a step in the job's own layout, if every sequence is full."""
    params = group.of(spec.params)
    model = step_model(spec, hardware, group)
    layout = params.layout_at(spec.scale)
    is_sharded = params.strategy != "ddp"
    if not is_sharded:
        layout = replace(layout, dp_replicate=layout.data_ranks, dp_shard=1)
    schedule = Schedule(
        layout,
        params.batch_size,
        params.grad_accum,
        params.recomputed(model.shape.layers),
        keeps_weights=params.keeps_weights or not is_sharded,
        keeps_gradients=params.keep_unsharded or not is_sharded,
    )
    return model.time(schedule).total


def _machine(hardware: Hardware, scale: int, dtype: str, has_fp8: bool) -> Machine:
    per_node = hardware.per_node or 1
    tflops = hardware.peak_tflops.get(dtype, _NOMINAL_TFLOPS)
    domain = per_node * hardware.segment(math.ceil(scale / per_node))
    return Machine(
        flops_per_s=1e12 * tflops,
        fp8_flops_per_s=1e12 * hardware.peak_tflops.get("fp8", 2 * tflops) if has_fp8 else None,
        domain=domain if hardware.nvlink_gb_per_s > 0 else 1,
        nvlink_bytes_per_s=1e9 * (hardware.nvlink_gb_per_s or hardware.network_gb_per_s),
        network_bytes_per_s=1e9 * hardware.network_gb_per_s,
    )


def _layouts(
    scale: int, shape: Shape, params: PretrainParams, given: Mapping[str, Any], domain: int
) -> Iterator[Layout]:
    """Yield every layout that can split the model and keeps the degrees that were given."""

    def tried(name: str, degrees: list[Any]) -> list[Any]:
        return [given[name]] if name in given else degrees

    in_domain = [degree for degree in splitting.tensor_degrees(shape) if domain % degree == 0]
    max_slices = max(params.seq_len // _MIN_SLICE, 1)
    slices = [degree for degree in divisors(shape.heads) if degree <= max_slices]
    lengths = [degree for degree in divisors(scale) if degree <= _MAX_PIPELINE]
    expert_degrees = divisors(shape.experts or 1)
    if params.ep > 1:  # keep it: the workload exists to measure that all-to-all
        expert_degrees = [math.gcd(params.ep, params.layout_at(scale).shard_ranks)]
    for tp, cp, pp in product(tried("tp", in_domain), tried("cp", slices), tried("pp", lengths)):
        if scale % (tp * cp * pp):
            continue
        data_ranks = scale // (tp * cp * pp)
        # A pipeline reduces once a step anyway. Replicas within a node would only take memory.
        copies = [
            count
            for count in divisors(data_ranks)
            if count == 1 or (pp == 1 and scale // count % max(domain, 8) == 0)
        ]
        for replicas, ep, schedule in product(
            tried("dp_replicate", copies),
            tried("ep", expert_degrees),
            tried("pp_schedule", ["1f1b", "interleaved"] if pp > 1 else ["1f1b"]),
        ):
            shards = data_ranks // replicas
            layout = Layout(replicas, shards, tp, cp, pp, ep, schedule == "interleaved")
            is_whole = layout.size == scale and layout.shard_ranks % ep == 0
            can_split = is_whole and params.seq_len % (tp * cp) == 0
            if can_split and not any(splitting.model_faults(layout, shape)):
                yield layout


def _schedules(
    layout: Layout, params: PretrainParams, given: Mapping[str, Any]
) -> Iterator[Schedule]:
    """Yield each way to run the global batch on this layout, without recomputation."""
    sequences, left_over = divmod(params.global_batch_size, layout.data_ranks)
    if left_over:
        return
    keeping = [(True, True)] if layout.pp > 1 else [(False, False), (True, False), (True, True)]
    for batch_size in divisors(sequences):
        if batch_size > _MAX_MICRO_BATCH and "batch_size" not in given:
            break
        passes = sequences // batch_size
        if any(splitting.pipeline_faults(layout, passes)):
            continue
        for keeps_weights, keeps_gradients in keeping:
            schedule = Schedule(layout, batch_size, passes, 0, keeps_weights, keeps_gradients)
            if all(given.get(name, value) == value for name, value in _params_of(schedule).items()):
                yield schedule


def _params_of(schedule: Schedule) -> dict[str, Any]:
    layout = schedule.layout
    return {name: getattr(layout, name) for name in AXES} | {
        "pp_schedule": "interleaved" if layout.interleaved else "1f1b",
        "batch_size": schedule.batch_size,
        "grad_accum": schedule.grad_accum,
        "keep_unsharded": schedule.keeps_gradients,
        "reshard_weights": schedule.keeps_gradients or not schedule.keeps_weights,
    }


def _is_valid(spec: JobSpec) -> bool:
    return all(problem.forceable for problem in PretrainParams.of(spec.params).problems(spec))


def _with_option(best: list[Option], new: Option) -> list[Option]:
    """Insert an option by speed. Each layout appears once, so that the runners-up differ."""
    if any(old.layout == new.layout and old.time.total <= new.time.total for old in best):
        return best
    ranked = [old for old in best if old.layout != new.layout]
    bisect.insort(ranked, new, key=lambda option: option.time.total)
    return ranked[:_OPTIONS_KEPT]


def fits(spec: JobSpec, group: type[TrainParams]) -> bool:
    """Return whether the job fits in device memory. True if that cannot be estimated."""
    memory_gb = spec.hardware.memory_gb
    if not memory_gb:
        return True
    return all(
        needed <= USABLE_SHARE * memory_gb and reserved <= _RESERVABLE_SHARE * memory_gb
        for needed, reserved in needed_and_reserved_gb(spec, group)
    )


def first_that_fits(layouts: Sequence[JobSpec], group: type[TrainParams]) -> JobSpec:
    """Return the first layout that fits, with the least recomputation, or else the smallest."""
    tried = []
    for layout in layouts:
        candidate = _with_least_recomputation(layout, group)
        if fits(candidate, group):
            return candidate
        tried.append(candidate)
    return min(tried, key=lambda spec: estimate_gb(spec, group) or 0)


def _with_least_recomputation(spec: JobSpec, group: type[TrainParams]) -> JobSpec:
    """Turn recompute_layers=auto into the fewest blocks with which the job fits, or else all."""
    layers = layers_of(spec)
    if spec.params["recompute_layers"] != AUTO or layers is None:
        return spec

    def fits_with(count: int) -> bool:
        return fits(with_params(spec, recompute_layers=count), group)

    if fits_with(0):
        return with_params(spec, recompute_layers=0)
    if not fits_with(layers):
        return with_params(spec, recompute_layers=layers)
    count = bisect.bisect_left(range(layers), True, lo=1, key=fits_with)
    return with_params(spec, recompute_layers=count)


def with_largest_micro_batch(spec: JobSpec, group: type[TrainParams]) -> JobSpec:
    """Merge a step's micro-batches as far as memory allows, keeping the global batch."""
    batch_size = spec.params["batch_size"]
    grad_accum = spec.params["grad_accum"]
    largest = spec
    for factor in range(2, grad_accum + 1):
        if grad_accum % factor == 0:
            merged = with_params(
                spec, batch_size=batch_size * factor, grad_accum=grad_accum // factor
            )
            if not fits(merged, group):
                break
            largest = merged
    return largest


def with_params(spec: JobSpec, **changes: object) -> JobSpec:
    """Return a copy of the spec with these parameters changed."""
    return replace(spec, params=spec.params | changes)

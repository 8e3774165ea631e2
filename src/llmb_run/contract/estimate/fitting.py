"""Fitting a training job to its device: the layout, the micro-batch and the recomputation."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from llmb_run.contract.estimate.memory import estimate_gb, layers_of, needed_and_reserved_gb
from llmb_run.contract.model.layout import AXES
from llmb_run.contract.params.base import AUTO
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.spec import JobSpec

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
        candidate = with_least_recomputation(layout, group)
        if fits(candidate, group):
            return candidate
        tried.append(candidate)
    return min(tried, key=lambda spec: estimate_gb(spec, group) or 0)


def with_least_recomputation(spec: JobSpec, group: type[TrainParams]) -> JobSpec:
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

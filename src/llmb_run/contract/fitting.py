"""Fitting a training job to its device: the layout, the micro-batch and the recomputation."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from llmb_run.contract.memory import estimate_gb, shape_of
from llmb_run.contract.params.base import AUTO
from llmb_run.contract.spec import JobSpec

# The rest is left for fragmentation, and for what the estimate misses.
USABLE_SHARE = 0.9
# What fitting may choose differently for each scale, with the same arithmetic.
FITTED_PARAMS = (
    "batch_size",
    "grad_accum",
    "global_batch_size",
    "recompute_layers",
    "tp",
    "strategy",
    "keep_unsharded",
    "reshard_weights",
)


def fits(spec: JobSpec) -> bool:
    """True also where that cannot be known."""
    memory_gb = spec.hardware.memory_gb
    return not memory_gb or (estimate_gb(spec) or 0) <= USABLE_SHARE * memory_gb


def first_that_fits(layouts: Sequence[JobSpec]) -> JobSpec:
    """Each is tried with the least recomputation that it needs. If none fits, the smallest."""
    tried = []
    for layout in layouts:
        tried.append(with_least_recomputation(layout))
        if fits(tried[-1]):
            return tried[-1]
    return min(tried, key=lambda spec: estimate_gb(spec) or 0)


def with_least_recomputation(spec: JobSpec) -> JobSpec:
    """Turns recompute_layers=auto into a count."""
    shape = shape_of(spec)
    if spec.params["recompute_layers"] != AUTO or shape is None:
        return spec
    if fits(without := with_params(spec, recompute_layers=0)):
        return without
    count = bisect.bisect_left(
        range(shape.layers), True, 1, key=lambda n: fits(with_params(spec, recompute_layers=n))
    )
    return with_params(spec, recompute_layers=count)


def with_largest_micro_batch(spec: JobSpec) -> JobSpec:
    """Merges a step's micro-batches as far as memory allows. The global batch stays."""
    size, passes = spec.params["batch_size"], spec.params["grad_accum"]
    largest = spec
    for factor in range(2, passes + 1):
        if passes % factor == 0:
            merged = with_params(spec, batch_size=size * factor, grad_accum=passes // factor)
            if not fits(merged):
                break
            largest = merged
    return largest


def with_params(spec: JobSpec, **changes: object) -> JobSpec:
    return replace(spec, params=spec.params | changes)

"""A job's checkpoint: its size, and the time to save and to load it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from llmb_run.config.workload.recipe import size_order
from llmb_run.contract.estimate.checkpoint_size import checkpoint_bytes
from llmb_run.contract.records.result import CheckpointFigures
from llmb_run.estimate.matching import Match, Matches
from llmb_run.estimate.model import SourcedFigure
from llmb_run.estimate.speed import train_params
from llmb_run.estimate.storage_rates import Direction, StorageTests
from llmb_run.planning.job import Job, NativeJob

# Megatron saves its weights in bf16, beside the fp32 ones and their two moments.
_RECIPE_BYTES_PER_PARAMETER = 14
# Planning a save or a load, and syncing its files, whatever their size.
_FIXED_S = 0.1
# For each rank, as a background save copies its state to host memory.
_COPY_GB_PER_S = 2
_UNKNOWN_SIZE_S = 60


class CheckpointCosts(NamedTuple):
    """See `EstimateInputs`."""

    checkpoint_gb: SourcedFigure | None
    save_s: SourcedFigure
    stall_s: SourcedFigure
    load_s: SourcedFigure


def checkpoint_costs(job: Job, matches: Matches, rates: StorageTests) -> CheckpointCosts:
    """Return what the nearest runs have measured, and else what follows from the size."""
    params = train_params(job)
    in_background = params is not None and params.checkpoint_background
    size = _size_gb(job, matches)

    def from_size(direction: Direction, scale: int) -> SourcedFigure:
        if size is None:
            return SourcedFigure.assumed(_UNKNOWN_SIZE_S, "the checkpoint's size is not known")
        nodes = -(-scale // (job.ranks_per_node or scale))
        rate = rates.gb_per_s(direction, nodes, scale)
        return replace(rate, value=_FIXED_S + size.value / rate.value)

    def timed(direction: Direction, found: tuple[SourcedFigure, int] | None) -> SourcedFigure:
        own = from_size(direction, job.scale)
        if found is None:
            return own
        measured, scale = found
        factor = own.value / from_size(direction, scale).value
        # Only a test of the storage can show that more ranks are faster.
        if factor == 1 or (factor < 1 and own.basis == "model"):
            return measured
        return measured.scaled(factor, "by the storage's rates")

    def save_s(figures: CheckpointFigures) -> float | None:
        return figures.save_s if figures.background == in_background else None

    save = timed("write", _measured(matches, save_s) or _measured(matches, lambda of: of.save_s))
    load = timed("read", _measured(matches, lambda of: of.load_s, with_drills=True))
    stall = _background_stall(job, matches, size, save) if in_background else save
    return CheckpointCosts(size, save, stall, load)


def _background_stall(
    job: Job, matches: Matches, size: SourcedFigure | None, save: SourcedFigure
) -> SourcedFigure:
    if found := _measured(matches, lambda of: of.stall_s if of.background else None):
        stall, scale = found
        return (
            stall.scaled(scale / job.scale, "by each rank's share") if job.scale < scale else stall
        )
    if size is None:
        return save
    seconds = min(_FIXED_S + size.value / job.scale / _COPY_GB_PER_S, save.value)
    return SourcedFigure.assumed(seconds, f"each rank copies {_COPY_GB_PER_S} GB/s to host memory")


def _size_gb(job: Job, matches: Matches) -> SourcedFigure | None:
    if found := _measured(matches, lambda of: of.bytes):
        # It is the same at every scale.
        return replace(found[0], value=found[0].value / 1e9, basis="measured")
    params = train_params(job)
    if params and isinstance(job, NativeJob):
        size = checkpoint_bytes(job.spec, type(params))
        source = "the trained weights and AdamW's two moments"
        return None if size is None else SourcedFigure(size / 1e9, "model", source)
    count, _ = size_order(job.model_size)
    if count == float("inf") or job.recipe.metadata.general.workload_type != "pretrain":
        return None
    reason = f"{_RECIPE_BYTES_PER_PARAMETER} bytes for each of {job.model_size} parameters"
    return SourcedFigure.assumed(count * _RECIPE_BYTES_PER_PARAMETER / 1e9, reason)


def _measured(
    matches: Matches, pick: Callable[[CheckpointFigures], float | None], with_drills: bool = False
) -> tuple[SourcedFigure, int] | None:
    """Return a figure of the nearest runs that have it, and their scale."""

    def value(match: Match) -> float:
        return pick(match.result.checkpoint or CheckpointFigures()) or 0

    found = matches.nearest(
        lambda result: result.checkpoint and pick(result.checkpoint), with_drills
    )
    if not found:
        return None
    runs = [match.run for match in found]
    return SourcedFigure.of_runs(list(map(value, found)), runs, matches.scale), found[0].job.scale

"""A run's measurements: those that it reported, and those of its checkpoints, time and restarts.

The latter are derived as a result is read, so an outside recipe's result has them too.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

from llmb_run.contract.records.measurement import Labels, Measurement
from llmb_run.contract.records.result import RECOVERY_PHASES, CheckpointFigures, Recovery, Result

GOODPUT = "goodput"
# With the label `part`.
JOB_TIME = "job_time"
SAVE = "checkpoint_save"
STALL = "checkpoint_stall"
LOAD = "checkpoint_load"
# A drill's total, and with the label `phase` each of its phases.
RECOVERY = "recovery"
RECOVERY_PHASE = "recovery_phase"
# Checkpoints are not part of a configuration, so one of its runs may lack these.
OPTIONAL = frozenset({SAVE, STALL, LOAD})
# A run has only a few samples of these, and other people's jobs move them. The gate gives them a
# wide margin in place of a confidence interval: at least this many seconds. Which process notices a
# dead rank first can by itself change a recovery by 5 s.
COARSE = dict.fromkeys(OPTIONAL, 1) | dict.fromkeys((RECOVERY, RECOVERY_PHASE), 10)
# The queue decides the first, and the steps' speed and the checkpoint interval the second.
_UNJUDGED_PHASES = ("waiting", "repeated")


def measurements_of(result: Result) -> list[Measurement]:
    """Return all of a result's measurements."""
    # A drill that someone had to resume says how long they took, and not the cluster.
    drills = [recovery for recovery in result.recoveries if recovery.drill and recovery.requeued]
    unplanned = [recovery for recovery in result.recoveries if recovery not in drills]
    measurements = list(result.measurements)
    if result.checkpoint:
        # The next run is unlikely to restart by chance as this one did.
        is_load_planned = bool(drills) or not unplanned
        measurements += _of_checkpoint(result.checkpoint, is_load_planned)
    # Most of a short run's time is start-up, which varies too much to judge.
    if result.goodput is not None:
        measurements.append(Measurement(GOODPUT, result.goodput, "share", "higher", judged=False))
    if result.time_breakdown_s:
        for part, seconds in vars(result.time_breakdown_s).items():
            measurements.append(_time(JOB_TIME, seconds, {"part": part}, judged=False))
    measurements += _of_recoveries(drills, RECOVERY, RECOVERY_PHASE, judged=True)
    if unplanned:
        measurements.append(Measurement("restarts", len(unplanned), "count", "lower", judged=False))
        measurements += _of_recoveries(unplanned, "restart", "restart_phase", judged=False)
    return measurements


def _of_checkpoint(figures: CheckpointFigures, is_load_planned: bool) -> Iterator[Measurement]:
    if figures.bytes is not None:
        yield Measurement("checkpoint_size", figures.bytes / 1e9, "GB", "lower", judged=False)
    if figures.save_s is not None:
        yield _time(SAVE, figures.save_s, {}, judged=True)
    if figures.stall_s is not None:
        # Otherwise it only repeats the save's time.
        yield _time(STALL, figures.stall_s, {}, judged=figures.background)
    if figures.load_s is not None:
        yield _time(LOAD, figures.load_s, {}, judged=is_load_planned)


def _of_recoveries(
    recoveries: Sequence[Recovery], name: str, phase_name: str, judged: bool
) -> Iterator[Measurement]:
    """Yield the mean total, and the mean of each phase that is known for all of them."""
    if not recoveries:
        return
    yield _time(name, fmean(recovery.total for recovery in recoveries), {}, judged)
    for phase in RECOVERY_PHASES:
        seconds = [getattr(recovery, phase) for recovery in recoveries]
        if None not in seconds:
            is_judged = judged and phase not in _UNJUDGED_PHASES
            yield _time(phase_name, fmean(seconds), {"phase": phase}, is_judged)


def _time(name: str, seconds: float, labels: Labels, judged: bool) -> Measurement:
    return Measurement(name, seconds, "s", "lower", labels, judged)

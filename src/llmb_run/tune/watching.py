"""The cost of trials in device-hours, and cancelling those that overrun or cannot start."""

import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.resources import seconds
from llmb_run.contract.errors import SystemFailure, Warn
from llmb_run.jobs import tracking
from llmb_run.jobs.diagnosis import causes
from llmb_run.jobs.diagnosis.diagnose import diagnose
from llmb_run.jobs.submitted import cancel
from llmb_run.runs.run import FAILED, PENDING, RUNNING, Run
from llmb_run.tune.record import Candidate, Stop, StopReason, TuningRequest, save_stop, stop_of

# A cancelled job may take this long to exit: Slurm's default KillWait.
_KILL_WAIT_S = 30
_QUEUED = (PENDING, "REQUEUED", "REQUEUE_HOLD")
# Slurm's reason for a job whose nodes are down or drained. For busy nodes, the text differs.
_NODES_DOWN = re.compile(r"ReqNodeNotAvail(, ?UnavailableNodes:\S+)?")
# Two of a scheduler's reports of the elapsed time may disagree by this much.
_ELAPSED_JITTER_S = 5
_CANCEL_PAUSE_S = 3
_CANCEL_TRIES = 3
# A job that is still running this long after it was cancelled is not going to end.
_CANCEL_WAIT_S = 150


@dataclass(frozen=True)
class Budget:
    """A tuning's budget, and the costs of its trials on this cluster."""

    cluster: Cluster
    request: TuningRequest

    def spent(self, runs: Iterable[Run]) -> float:
        """Return the device-hours that these trials have used so far."""
        return sum(self.cost(run, _seconds_held(run)) for run in runs)

    def cost(self, run: Run, held_s: float) -> float:
        """Return the device-hours that a trial uses in `held_s` seconds."""
        devices = _devices_held(self.cluster, run.record.scale, run.record.resources or {})
        return devices * held_s / 3600

    def next_trial_cost(self, runs: Iterable[Run] = ()) -> float:
        """Return the most that a new trial can cost, allowing for the worst overrun in `runs`."""
        allowed_s = effective_limit_s(self.cluster, self.request.trial_time_s)
        overruns = [(run.status.elapsed_s or 0) - self.allowed_s(run) for run in runs]
        devices = max_devices(self.cluster, self.request.candidates)
        return devices * (allowed_s + max([0, *overruns])) / 3600

    def room(self, runs: Sequence[Run]) -> int:
        """Return how many more trials the budget covers after these finished ones."""
        left = self.request.budget_device_hours - self.spent(runs)
        return max(math.floor(round(left / self.next_trial_cost(runs), 6)), 0)

    def allowed_s(self, run: Run) -> int:
        """Return the time that the budget reserves for this trial."""
        return effective_limit_s(self.cluster, time_limit_s(run))

    def deadline_s(self, run: Run) -> float:
        """Return the run time at which to cancel a trial, so that it exits within `allowed_s`."""
        allowed_s = self.allowed_s(run)
        return min(time_limit_s(run), allowed_s - min(_KILL_WAIT_S, allowed_s / 4))


def max_devices(cluster: Cluster, candidates: Sequence[Candidate]) -> int:
    """Return the number of devices that the most expensive candidate occupies."""
    return max(_devices_held(cluster, each.job["scale"], each.setup) for each in candidates)


def effective_limit_s(cluster: Cluster, limit_s: int) -> int:
    """Return how long a job with this limit can run. Slurm rounds up to whole minutes."""
    return 60 * math.ceil(limit_s / 60) if cluster.config.traits.takes_sbatch_options else limit_s


def time_limit_s(run: Run) -> int:
    """Return the time limit that a trial was submitted with."""
    return seconds(run.record.overrides["time_limit"])


def _devices_held(cluster: Cluster, scale: int, resources: Mapping[str, object]) -> int:
    """Return the devices that a job occupies. An exclusive job occupies its whole node."""
    # sbatch's own --exclusive is recorded with its value, which may be None.
    is_exclusive = resources.get("exclusive", False) is not False
    if is_exclusive and cluster.config.traits.takes_sbatch_options:
        return max(scale, node_size.for_native_jobs(cluster) or 0)
    return scale


def _seconds_held(run: Run) -> int:
    """Return the time to charge. An attempt whose end was not seen is charged its whole limit."""
    stop = stop_of(run)
    held_s = run.status.elapsed_s
    if held_s is None:
        held_s = time_limit_s(run) if run.script_status() else 0
    unseen = len(run.record.earlier_job_ids)
    if stop:
        held_s = held_s + stop.held_s if stop.reason == "requeued" else max(held_s, stop.held_s)
    elif run.status.state == FAILED:
        cause = diagnose(run)
        unseen += cause is not None and cause.is_any(causes.REQUEUES)
    return held_s + unseen * time_limit_s(run)


class Watcher:
    """Keeps a group of trials within their time limits and the budget."""

    def __init__(
        self, runs: Sequence[Run], budget: Budget, spent: float, patience_s: float, warn: Warn
    ) -> None:
        """`spent` is the cost of all other trials. `patience_s` limits the wait for nodes."""
        self._runs = runs
        self._budget = budget
        self._cluster = budget.cluster
        self._spent = spent
        self._patience_s = patience_s
        self._warn = warn
        self._began = self._last_active = time.monotonic()
        self._started_at: dict[Run, float] = {}
        self._elapsed_s: dict[Run, int] = {}
        self._ended_cost: dict[Run, float] = {}
        self._stopped_at: dict[Run, float] = {}
        self._cancelled_at = -math.inf
        self._failed_cancels = 0
        # How long it took until the first trial started.
        self.waited_s = 0.0
        self.gave_up_waiting = False

    def enforce_limits(self) -> None:
        """Cancel the trials that must stop now. Raises SystemFailure if one cannot be cancelled."""
        if self._due():
            # The last poll may be several seconds old.
            tracking.refresh(self._live(), self._cluster, self._warn)
            self._record_stops(self._due())
        self._cancel_stopped()

    def _live(self) -> list[Run]:
        return [run for run in self._runs if not run.status.ended]

    def _held_s(self, run: Run) -> float:
        """Return a trial's run time: the scheduler's last figure plus the time since then."""
        now = time.monotonic()
        return now - self._started_at.get(run, now)

    def _due(self) -> dict[Run, StopReason]:
        """Return the trials that must be cancelled now, each with the reason."""
        self._update_timers()
        # A job that the scheduler does not show cannot be cancelled.
        shown = [r for r in self._live() if not r.status.doubt and r not in self._stopped_at]
        due: dict[Run, StopReason] = {run: "requeued" for run in shown if self._was_requeued(run)}
        running = [run for run in shown if run.status.state == RUNNING and run not in due]
        queued = [run for run in shown if run.status.state in _QUEUED and run not in due]
        for run in running:
            if self._held_s(run) >= self._budget.deadline_s(run):
                due[run] = "time_limit"
        for run in [*self._beyond_budget(running, queued), *filter(self._is_stuck, queued)]:
            due.setdefault(run, "withdrawn")
        return due

    def _update_timers(self) -> None:
        now = time.monotonic()
        for run in self._runs:
            status = run.status
            if status.ended and run not in self._ended_cost:
                self._ended_cost[run] = self._budget.spent([run])
                self._last_active = now
            elif status.state == RUNNING and not (status.doubt or self._was_requeued(run)):
                self._elapsed_s[run] = status.elapsed_s or 0
                started_at = now - self._elapsed_s[run]
                self._started_at[run] = min(started_at, self._started_at.get(run, started_at))
            elif status.state == "SUSPENDED":  # its elapsed time is paused
                self._started_at.pop(run, None)
            if not status.ended and status.state not in _QUEUED:
                self._last_active = now
        if self._last_active == self._began:
            self.waited_s = now - self._began

    def _was_requeued(self, run: Run) -> bool:
        """Whether Slurm restarted a trial and its clock, as it can if --no-requeue is banned."""
        if run not in self._elapsed_s:
            return False
        status = run.status
        has_restarted = (status.elapsed_s or 0) < self._elapsed_s[run] - _ELAPSED_JITTER_S
        return status.state in _QUEUED or (status.state == RUNNING and has_restarted)

    def _beyond_budget(self, running: Sequence[Run], queued: Sequence[Run]) -> list[Run]:
        """Return the trials that the budget no longer covers, after an overrun or a budget cut."""
        budget = self._budget
        limit = budget.request.budget_device_hours
        taken = self._spent + sum(self._ended_cost.values())
        taken += sum(budget.cost(run, self._held_s(run)) for run in self._live())
        if taken > limit:
            return [*running, *queued]
        for run in running:
            taken += budget.cost(run, max(budget.allowed_s(run) - self._held_s(run), 0))
        beyond = []
        for run in queued:
            taken += budget.cost(run, budget.allowed_s(run))
            if round(taken / limit, 5) > 1:
                beyond.append(run)
        return beyond

    def _is_stuck(self, run: Run) -> bool:
        idle_s = time.monotonic() - self._last_active
        if self._patience_s < math.inf and _NODES_DOWN.fullmatch(run.status.reason or ""):
            return idle_s > _CANCEL_PAUSE_S
        return idle_s > self._patience_s

    def _record_stops(self, due: dict[Run, StopReason]) -> None:
        for run, reason in due.items():
            self.gave_up_waiting |= run.status.state in _QUEUED and self._is_stuck(run)
            held_s = self._held_s(run)
            if reason == "requeued":
                held_s = min(held_s, self._budget.allowed_s(run))
            save_stop(run, Stop(reason, round(held_s)))
            self._stopped_at[run] = time.monotonic()
            self._cancelled_at = -math.inf

    def _cancel_stopped(self) -> None:
        now = time.monotonic()
        active = [run for run in self._stopped_at if run.status.state in (RUNNING, *_QUEUED)]
        if not active or now < self._cancelled_at + _CANCEL_PAUSE_S:
            return
        self._cancelled_at = now
        try:
            list(cancel(active, self._cluster, self._warn))
        except SystemFailure as error:
            self._failed_cancels += 1
            if self._failed_cancels >= _CANCEL_TRIES:
                raise _cannot_cancel(active, str(error)) from None
        else:
            self._failed_cancels = 0
        if now > self._stopped_at[active[0]] + _CANCEL_WAIT_S:
            raise _cannot_cancel(active, f"it is still {active[0].status.state}")


def withdraw(runs: Sequence[Run], cluster: Cluster, warn: Warn) -> None:
    """Cancel the trials that have not ended, without waiting for them."""
    live = [run for run in runs if not run.status.ended]
    for run in live:
        if not stop_of(run):
            save_stop(run, Stop("withdrawn", run.status.elapsed_s or 0))
    try:
        list(cancel(live, cluster, warn))
    except SystemFailure as error:
        warn(str(_cannot_cancel(live, str(error))))


def _cannot_cancel(runs: Sequence[Run], why: str) -> SystemFailure:
    ids = " ".join(str(run.record.job_id) for run in runs)
    return SystemFailure(
        f"Job {ids} could not be cancelled ({why.rstrip('.')}), so no more trials are sent. End "
        f"it with `llmb-run jobs cancel {ids}`, or it may spend more than the budget."
    )

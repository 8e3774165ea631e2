"""The cost of trials in device-hours, and how many more trials the budget covers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from llmb_run.config.cluster import node_size
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.resources import seconds
from llmb_run.jobs.diagnosis import causes
from llmb_run.jobs.diagnosis.diagnose import diagnose
from llmb_run.runs import state
from llmb_run.runs.run import Run
from llmb_run.tune.record import Candidate, TuningRequest, stop_of

# A cancelled job may take this long to exit: Slurm's default KillWait.
_KILL_WAIT_S = 30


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
    elif run.status.state == state.FAILED:
        cause = diagnose(run)
        unseen += cause is not None and cause.is_any(causes.REQUEUES)
    return held_s + unseen * time_limit_s(run)

"""What trials cost, in device-hours, and how many more the budget covers."""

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
from llmb_run.tune.record import Candidate, TuningRequest
from llmb_run.tune.stops import stop_of

# A cancelled job may take this long to go: Slurm's default KillWait.
_KILL_WAIT_S = 30


@dataclass(frozen=True)
class Budget:
    """A tuning's budget, and the costs of its trials on this cluster."""

    cluster: Cluster
    request: TuningRequest

    @property
    def device_hours(self) -> float:
        return self.request.budget_device_hours

    def spent(self, runs: Iterable[Run]) -> float:
        """What these trials have taken so far."""
        return sum(self.cost(run, _seconds_held(run)) for run in runs)

    def cost(self, run: Run, held_s: float) -> float:
        """What a trial takes in this time."""
        devices = _devices_held(self.cluster, run.record.scale, run.record.resources or {})
        return devices * held_s / 3600

    def of_next_trial(self, runs: Iterable[Run] = ()) -> float:
        """The most that a new trial takes, if it overruns as far as one of these has."""
        allowed_s = longest_s(self.cluster, self.request.trial_time_s)
        overruns = [(run.status.elapsed_s or 0) - self.allowed_s(run) for run in runs]
        devices = most_devices(self.cluster, self.request.candidates)
        return devices * (allowed_s + max([0, *overruns])) / 3600

    def room(self, runs: Sequence[Run]) -> int:
        """How many trials may be sent after these, which have ended."""
        left = self.device_hours - self.spent(runs)
        return max(math.floor(round(left / self.of_next_trial(runs), 6)), 0)

    def allowed_s(self, run: Run) -> int:
        """The time that the budget has set aside for this trial."""
        return longest_s(self.cluster, time_limit_s(run))

    def deadline_s(self, run: Run) -> float:
        """When a running trial must be cancelled, to be gone within that time."""
        allowed_s = self.allowed_s(run)
        return min(time_limit_s(run), allowed_s - min(_KILL_WAIT_S, allowed_s / 4))


def most_devices(cluster: Cluster, candidates: Sequence[Candidate]) -> int:
    """The devices that a trial of the most costly candidate holds."""
    return max(_devices_held(cluster, each.job["scale"], each.setup) for each in candidates)


def longest_s(cluster: Cluster, limit_s: int) -> int:
    """Slurm rounds a time limit up to whole minutes."""
    return 60 * math.ceil(limit_s / 60) if cluster.config.traits.takes_sbatch_options else limit_s


def time_limit_s(run: Run) -> int:
    """The limit that a trial was sent with."""
    return seconds(run.record.overrides["time_limit"])


def _devices_held(cluster: Cluster, scale: int, resources: Mapping[str, object]) -> int:
    """A job with a node to itself keeps all of that node's devices from others."""
    # sbatch's own --exclusive is recorded with its value, which may be None.
    is_exclusive = resources.get("exclusive", False) is not False
    if is_exclusive and cluster.config.traits.takes_sbatch_options:
        return max(scale, node_size.for_native_jobs(cluster) or 0)
    return scale


def _seconds_held(run: Run) -> int:
    """An attempt that has started, and whose end nobody saw, is charged its whole limit."""
    stop = stop_of(run)
    held_s = run.status.elapsed_s
    if held_s is None:
        held_s = time_limit_s(run) if run.script_status() else 0
    unseen = len(run.record.earlier_job_ids)
    if stop:
        held_s = held_s + stop.held_s if stop.reason == "requeued" else max(held_s, stop.held_s)
    elif run.status.state == state.FAILED:
        cause = diagnose(run)
        unseen += cause is not None and cause.summary == causes.REQUEUES.summary
    return held_s + unseen * time_limit_s(run)

"""Builds the request for a new or resumed tuning, and plans the jobs of its trials."""

import math
from dataclasses import dataclass, replace

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.durations import duration_flag
from llmb_run.config.placement import Placement
from llmb_run.config.resources import clock
from llmb_run.config.workload.catalog import Catalog
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.secrets.masking import MASK
from llmb_run.jobs.resume import plan_again
from llmb_run.planning.flags import Flags
from llmb_run.planning.job import NativeJob, native_jobs
from llmb_run.planning.selection import Selection
from llmb_run.runs.store import Store
from llmb_run.tune.candidates import SearchSpace, search_space, setup_of
from llmb_run.tune.ranking import CLOSE_RUNS, FIRST_RUNS
from llmb_run.tune.record import Candidate, TuningRequest, my_tunings
from llmb_run.tune.watching import effective_limit_s, max_devices

# The bounds of a trial's default time limit.
_MIN_TRIAL_S = 5 * 60
_MAX_TRIAL_S = 30 * 60
# The default budget lets this many leaders run all their trials to the time limit.
_LEADERS_IN_BUDGET = 3


@dataclass(frozen=True)
class Limits:
    """The user's limits on what a tuning may spend. None means the default."""

    budget_device_hours: float | None = None
    trial_time: str | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        budget = self.budget_device_hours
        if budget is not None and not 0 < budget < math.inf:
            raise UserError(f"--budget takes a number of device-hours above zero, not {budget}.")

    def trial_time_s(self) -> int | None:
        return None if self.trial_time is None else duration_flag("--trial-time", self.trial_time)


def new_request(
    cluster: Cluster, selection: Selection, flags: Flags, limits: Limits, warn: Warn
) -> TuningRequest:
    """Return the request for a new tuning. Its budget must cover at least one trial."""
    search = search_space(cluster, selection, flags, limits.steps, warn)
    devices = max_devices(cluster, search.candidates)
    count = len(search.candidates)
    trial_time_s = limits.trial_time_s() or _default_trial_time_s(search, devices, limits)
    trials = count * FIRST_RUNS + min(count, _LEADERS_IN_BUDGET) * (CLOSE_RUNS - FIRST_RUNS)
    limit_s = effective_limit_s(cluster, trial_time_s)
    trial_device_hours = devices * limit_s / 3600
    request = TuningRequest(
        candidates=search.candidates,
        skipped=search.skipped,
        metric=search.metric,
        budget_device_hours=limits.budget_device_hours or trials * trial_device_hours,
        trial_time_s=trial_time_s,
        slurm_extras=flags.placement.as_options(),
    )
    if request.budget_device_hours < trial_device_hours:
        raise UserError(
            f"A trial may take {trial_device_hours:.3g} device-hours, on {devices} device(s) for "
            f"{clock(limit_s)}. Raise --budget, or lower --trial-time."
        )
    return request


def resumed_request(
    cluster: Cluster, selection: Selection, flags: Flags, limits: Limits, warn: Warn
) -> TuningRequest:
    """Return the user's last tuning, or the last with these candidates, with any new limits."""
    tunings = my_tunings(Store(cluster.config.llmb_install))
    if selection.is_empty():
        stored = next(tunings, None)
        if stored is None:
            raise UserError("You have no tuning in this install to resume. Leave out --resume.")
        _refuse_other_candidates(stored, flags, limits)
    else:
        wanted = _jobs_and_trials(search_space(cluster, selection, flags, limits.steps, warn))
        stored = next((each for each in tunings if _jobs_and_trials(each) == wanted), None)
        if stored is None:
            raise UserError(
                "None of your tunings has these candidates. Leave out --resume to start one, or "
                "give --resume alone to continue your last tuning."
            )
    return replace(
        stored,
        budget_device_hours=limits.budget_device_hours or stored.budget_device_hours,
        trial_time_s=limits.trial_time_s() or stored.trial_time_s,
        slurm_extras=stored.slurm_extras | flags.placement.as_options(),
    )


def trial_jobs(
    cluster: Cluster, request: TuningRequest, flags: Flags, warn: Warn
) -> list[NativeJob]:
    """Plan a short job for each candidate. Only the secrets are taken from the flags."""
    catalog = Catalog(cluster, warn)
    # The trial's time limit replaces sbatch's --time.
    extras = {name: value for name, value in request.slurm_extras.items() if name != "time"}
    jobs = []
    for candidate in request.candidates:
        secrets = _secret_names(candidate)
        overrides = candidate.trial | {"time_limit": clock(request.trial_time_s)}
        on_top = Flags(
            env={name: value for name, value in flags.env.items() if name in secrets},
            params={name: values for name, values in flags.params.items() if name in secrets}
            | {name: [str(value)] for name, value in overrides.items()},
            placement=Placement.of(extras),
        )
        [job] = native_jobs([plan_again(candidate.job, cluster, catalog, on_top, warn)])
        _check_trial(job, candidate, request)
        jobs.append(replace(job, ends_itself=True))
    return jobs


def _default_trial_time_s(search: SearchSpace, devices: int, limits: Limits) -> int:
    """Return the longest time limit that lets every candidate run once within the budget."""
    limit_s = min(search.time_limit_s, _MAX_TRIAL_S)
    if limits.budget_device_hours is None:
        return limit_s
    minutes = math.floor(60 * limits.budget_device_hours / devices / len(search.candidates))
    return min(max(60 * minutes, _MIN_TRIAL_S), limit_s)


def _jobs_and_trials(tuning: SearchSpace | TuningRequest) -> list[object]:
    return [(candidate.job, candidate.trial) for candidate in tuning.candidates]


def _secret_names(candidate: Candidate) -> set[str]:
    given = {**candidate.job["env"], **candidate.job["overrides"]}
    return {name for name, value in given.items() if MASK in str(value)}


def _refuse_other_candidates(stored: TuningRequest, flags: Flags, limits: Limits) -> None:
    changes = [*flags.params, *flags.env, *flags.env_sweeps]
    if limits.steps:
        changes.append("--steps")
    for name in changes:
        if name not in _secret_names(stored.candidates[0]):
            raise UserError(
                f"{name} would change the trials of the last tuning. Leave it out, or start "
                "a new tuning without --resume."
            )


def _check_trial(job: NativeJob, candidate: Candidate, request: TuningRequest) -> None:
    if job.allocation.time_limit_s != request.trial_time_s:
        raise UserError("SBATCH_TIMELIMIT would override the trials' limit. Use --trial-time.")
    setup = setup_of(job)
    # Only the stored parameters are compared. Any other has a default that changes nothing.
    names = [*candidate.setup, *job.resources]
    if changed := [name for name in names if setup.get(name) != candidate.setup.get(name)]:
        raise UserError(
            f"{changed[0]} has changed since this tuning began, so new trials would not be "
            "comparable with the old ones. Undo the change, or start a new tuning without --resume."
        )

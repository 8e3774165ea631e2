"""From a tuning's trials to its ranking and its verdict."""

import shlex
import statistics
from collections.abc import Sequence
from dataclasses import replace

from llmb_run.config.placement import Placement
from llmb_run.contract.records.breakdown import pooled_breakdown
from llmb_run.contract.secrets.masking import MASK, masked_texts
from llmb_run.planning.flags import DEDICATED_FLAGS
from llmb_run.planning.sweeps import assignment
from llmb_run.report.statistics import statistic_of
from llmb_run.runs.batch import JobDescription
from llmb_run.runs.run import Run
from llmb_run.tune import reasons
from llmb_run.tune.budget import Budget
from llmb_run.tune.model import Place, TunedCandidate, Tuning
from llmb_run.tune.ranking import Ranking
from llmb_run.tune.trials import Trials, TuningState


def plan_of(budget: Budget, runs: Sequence[Run]) -> Tuning:
    """A tuning before any of its trials is looked at."""
    request = budget.request
    first = request.candidates[0]
    untried = [
        TunedCandidate(
            number=number,
            settings=candidate.settings,
            place="untried",
            estimated_memory_gb=candidate.estimated_memory_gb,
            submit=submit_line(candidate.job, request.placement),
        )
        for number, candidate in enumerate(request.candidates, 1)
    ]
    skipped = [
        TunedCandidate(number=None, settings=each.settings, place="skipped", reason=each.reason)
        for each in request.skipped
    ]
    return Tuning(
        id=request.id,
        workload=first.job["workload"],
        model_size=first.job["model_size"],
        scale=request.scale,
        verdict="planned",
        budget_device_hours=request.budget_device_hours,
        spent_device_hours=float(budget.spent(runs)),
        trial_time_s=request.trial_time_s,
        trial_device_hours=budget.of_next_trial(runs),
        timed_steps=first.trial["max_steps"] - first.trial["timing_warmup_steps"],
        candidates=[*untried, *skipped],
    )


def outcome_of(budget: Budget, standing: TuningState, is_settled: bool) -> Tuning:
    """Rank the candidates. There is a winner only if no more trials are wanted."""
    plan = plan_of(budget, standing.runs)
    ranking = standing.ranking
    by_number = {
        number: _with_trials(plan.candidates[number - 1], trials)
        for number, trials in standing.trials.items()
    }
    ranked = _placed([by_number.pop(number) for number in ranking.order], ranking, is_settled)
    skipped = [candidate for candidate in plan.candidates if candidate.number is None]
    tuning = replace(
        plan,
        candidates=[*ranked, *by_number.values(), *skipped],
        notes=list(reasons.notes(budget.request, standing)),
    )
    if not is_settled:
        return replace(tuning, verdict="incomplete", reason=reasons.of_budget(plan, standing))
    if not ranked:
        return replace(tuning, verdict="failed", reason="Every candidate failed.")
    if ranked[0].place == "winner":
        reason = reasons.of_win(ranked)
        return replace(tuning, verdict="winner", reason=reason, submit=ranked[0].submit)
    return replace(tuning, verdict="tie", reason=reasons.of_tie(ranked))


def submit_line(job: JobDescription, placement: Placement) -> str:
    """The command that sends this job. A secret is left to the shell's variable of its name."""
    target = f"{job['workload']}_{job['model_size']}"
    words = [shlex.join(["llmb-run", "submit", "-w", target, "-d", job["dtype"]])]
    words.append(f"--scale {job['scale']}")
    for flag, values in (("--set", job["overrides"]), ("--env", job["env"])):
        for name, value in masked_texts(values).items():  # an earlier release masked less
            if MASK in str(value):
                words.append(f'{flag} "{name}=${name}"')
            else:
                words.append(shlex.join([flag, assignment(name, value)]))
    for name, text in placement.as_options().items():
        if name in DEDICATED_FLAGS:
            words.append(shlex.quote(f"--{name}={text}"))
        else:
            words.append(shlex.join(["--slurm-arg", name if text is None else f"{name}={text}"]))
    return " ".join(words)


def _with_trials(candidate: TunedCandidate, trials: Trials) -> TunedCandidate:
    candidate = replace(candidate, job_ids=[str(run.record.job_id) for run in trials.runs])
    if trials.given_up:
        return replace(candidate, place="failed", reason=trials.given_up)
    results = trials.results
    if not results:
        return candidate
    breakdown, bound = pooled_breakdown(results)
    peaks = [result.peak_memory_gb for result in results if result.peak_memory_gb]
    return replace(
        candidate,
        tokens_per_s=statistic_of([sample.rate for sample in trials.samples]),
        step_time_s=statistics.fmean(result.step_time_s.mean or 0 for result in results),
        step_breakdown_s=breakdown,
        bound_by=bound,
        peak_memory_gb=max(peaks, default=None),
    )


def _placed(
    ranked: list[TunedCandidate], ranking: Ranking, is_settled: bool
) -> list[TunedCandidate]:
    leaders = ranking.leaders()
    leading: Place = "winner" if is_settled and len(leaders) == 1 else "leader"
    placed = [replace(first, place=leading, relative=1.0) for first in ranked[:1]]
    for number, candidate in zip(ranking.order[1:], ranked[1:], strict=True):
        lead = ranking.lead_over(number)
        placed.append(
            replace(
                candidate,
                place=leading if number in leaders else "slower",
                relative=1 / lead.ratio,
                relative_ci95=lead.interval and (1 / lead.interval[1], 1 / lead.interval[0]),
            )
        )
    return placed

"""Turns a tuning's trials into its ranking, its verdict and the explanation of that verdict."""

import shlex
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from llmb_run.config.placement import Placement
from llmb_run.contract.kinds.main_metric import TOKENS_PER_S
from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.slow_parts import nodes_to_avoid
from llmb_run.contract.records.steps import pooled_breakdown
from llmb_run.contract.secrets.masking import MASK, masked_texts
from llmb_run.planning.flags import DEDICATED_FLAGS
from llmb_run.planning.sweeps import assignment, in_words
from llmb_run.report.statistics import statistic_of
from llmb_run.runs.batch import JobDescription
from llmb_run.runs.run import Run
from llmb_run.schedulers.base import exclusion_flag
from llmb_run.tune.model import Place, TunedCandidate, Tuning
from llmb_run.tune.pairs import changed_conditions
from llmb_run.tune.ranking import Ranking
from llmb_run.tune.record import TuningRequest
from llmb_run.tune.trials import Trials, TuningState, job_ids
from llmb_run.tune.watching import Budget

# Candidates that differ in these do not train the same model in the same way.
_TRAINING_PARAMS = ("model", "dataset", "seq_len", "adapter", "lora_r", "master_weights")


def plan_of(budget: Budget, runs: Sequence[Run]) -> Tuning:
    """Return the tuning with its candidates and its budget, but no results."""
    request = budget.request
    job = request.candidates[0].job
    trial = request.candidates[0].trial
    untried = [
        TunedCandidate(
            number=number,
            settings=candidate.settings,
            place="untried",
            estimated_memory_gb=candidate.estimated_memory_gb,
            submit=_submit_command(candidate.job, request.placement),
        )
        for number, candidate in enumerate(request.candidates, 1)
    ]
    skipped = [
        TunedCandidate(number=None, settings=each.settings, place="skipped", reason=each.reason)
        for each in request.skipped
    ]
    return Tuning(
        id=request.id,
        workload=job["workload"],
        model_size=job["model_size"],
        scale=request.scale,
        metric=request.metric,
        verdict="planned",
        budget_device_hours=request.budget_device_hours,
        spent_device_hours=float(budget.spent(runs)),
        trial_time_s=request.trial_time_s,
        trial_device_hours=budget.next_trial_cost(runs),
        timed_steps=int(trial.get("max_steps", 0)) - int(trial.get("timing_warmup_steps", 0)),
        candidates=[*untried, *skipped],
    )


def outcome_of(budget: Budget, state: TuningState, is_settled: bool) -> Tuning:
    """Rank the candidates. There is a winner only if no more trials are wanted."""
    plan = plan_of(budget, state.runs)
    ranking = state.ranking
    by_number = {
        number: _with_trials(plan.candidates[number - 1], trials, plan.metric)
        for number, trials in state.trials.items()
    }
    ranked = _placed([by_number.pop(number) for number in ranking.order], ranking, is_settled)
    skipped = [candidate for candidate in plan.candidates if candidate.number is None]
    tuning = replace(
        plan,
        candidates=[*ranked, *by_number.values(), *skipped],
        notes=list(_notes(budget, state)),
    )
    if not is_settled:
        return replace(tuning, verdict="incomplete", reason=_budget_reason(plan, state))
    if not ranked:
        return replace(tuning, verdict="failed", reason="Every candidate failed.")
    if ranked[0].place == "winner":
        reason = _win_reason(ranked)
        return replace(tuning, verdict="winner", reason=reason, submit=ranked[0].submit)
    return replace(tuning, verdict="tie", reason=_tie_reason(ranked))


def _submit_command(job: JobDescription, placement: Placement) -> str:
    """Return the command that submits this job. Secrets are written as shell variables."""
    target = f"{job['workload']}_{job['model_size']}"
    words = [shlex.join(["llmb-run", "submit", "-w", target, "-d", job["dtype"]])]
    words.append(f"--scale {job['scale']}")
    for flag, values in (("--set", job["overrides"]), ("--env", job["env"])):
        for name, value in masked_texts(values).items():  # the stored job may be less masked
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


def _with_trials(candidate: TunedCandidate, trials: Trials, metric: str) -> TunedCandidate:
    candidate = replace(candidate, job_ids=[str(run.record.job_id) for run in trials.runs])
    if trials.given_up:
        return replace(candidate, place="failed", reason=trials.given_up)
    results = trials.results
    if not results:
        return candidate
    breakdown, bound = pooled_breakdown(results)
    peaks = [result.peak_memory_gb for result in results if result.peak_memory_gb]
    figure = statistic_of(trials.values)
    return replace(
        candidate,
        main_metric=figure,
        tokens_per_s=figure if metric == TOKENS_PER_S else None,
        step_time_s=statistics.fmean(result.step_time_s.mean or 0 for result in results) or None,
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


def _win_reason(ranked: Sequence[TunedCandidate]) -> str:
    """Say how far the winner leads the runner-up, and in which part of the step."""
    winner = ranked[0]
    if len(ranked) == 1:
        return f"{_name(winner)} is the only candidate that ran."
    runner_up = ranked[1]
    assert runner_up.relative and runner_up.relative_ci95
    low, high = runner_up.relative_ci95
    lead = (
        f"{_name(winner)} is {1 / runner_up.relative - 1:.1%} faster than {_name(runner_up)}, "
        f"with a 95% confidence interval of {1 / high - 1:.1%} to {1 / low - 1:.1%}."
    )
    return f"{lead} {_saving(winner, runner_up)}".rstrip()


def _tie_reason(ranked: Sequence[TunedCandidate]) -> str:
    """Say which candidates are tied, and how large a difference could have gone unnoticed."""
    leaders = [candidate for candidate in ranked if candidate.place == "leader"]
    if unmatched := [f"#{leader.number}" for leader in leaders[1:] if not leader.relative_ci95]:
        return (
            f"#{leaders[0].number} is tied with {', '.join(unmatched)}: too few of their trials "
            "ran on the same nodes and software to show that the settings made the difference. "
            "Tune on idle nodes, with --reservation or --nodelist."
        )
    lowest = min(leader.relative_ci95[0] for leader in leaders if leader.relative_ci95)
    numbers = ", ".join(f"#{leader.number}" for leader in leaders)
    return (
        f"The leaders ({numbers}) are tied: with 95% confidence, none is more than "
        f"{1 - lowest:.1%} slower than the first. A higher --steps may separate them."
    )


def _budget_reason(plan: Tuning, state: TuningState) -> str:
    """Say how many trials are left in this round, and what budget is certain to cover them."""
    missing = sum(map(len, state.missing()))
    enough = plan.spent_device_hours + missing * plan.trial_device_hours
    return (
        f"This round needs {missing} more trial(s), but the budget does not cover one that runs to "
        f"its time limit. Continue with `llmb-run tune --resume --budget {enough * 1.01:.3g}`."
    )


def _notes(budget: Budget, state: TuningState) -> Iterator[str]:
    """Yield the caveats about the trials that the table does not show."""
    order = state.ranking.order
    results = [result for trials in state.trials.values() for result in trials.results]
    if blamed := nodes_to_avoid(finding for result in results for finding in result.findings):
        title, nodes = blamed
        flag = exclusion_flag(budget.cluster.config.scheduler, nodes)
        advice = f"Tune with {flag}." if flag else f"They are {', '.join(nodes)}."
        yield f"{title} took part in some trials, and may have slowed them down. {advice}"
    for number in order:
        if failed := state.trials[number].failed:
            yield f"#{number} also had trials that failed: job {job_ids(failed)}."
    yield from _notes_on_pairs(state)
    training = [_training(budget.request, number) for number in order]
    names = training[0] if training else {}
    if differ := [name for name in names if len({each[name] for each in training}) > 1]:
        yield f"The candidates differ in {', '.join(differ)}, so they do not train the same way."


def _notes_on_pairs(state: TuningState) -> Iterator[str]:
    order = state.ranking.order
    changed = {name: 0 for n in order for name in changed_conditions(state.trials[n].samples)}
    if changed:
        yield (
            f"The trials differ in {', '.join(changed)}. Only trials that match were compared "
            "with each other."
        )
    leads = {number: state.ranking.lead_over(number) for number in order[1:]}
    if apart := [f"#{n}" for n, lead in leads.items() if lead.interval and not lead.on_same_nodes]:
        yield (
            f"#{order[0]} rarely ran on the same nodes as {', '.join(apart)}, so the intervals "
            "include the variation between nodes."
        )
    for number, lead in leads.items():
        if pair := lead.outlier:
            yield (
                f"Jobs {pair.first.job_id} and {pair.second.job_id} were left out of the "
                f"comparison of #{order[0]} with #{number}: their ratio of {pair.ratio:.3g} is an "
                "outlier."
            )


def _name(candidate: TunedCandidate) -> str:
    return f"#{candidate.number} ({in_words(candidate.settings)})"


def _saving(winner: TunedCandidate, runner_up: TunedCandidate) -> str:
    """Say which part of the step the winner saves most time in, for the same number of tokens."""
    if not (winner.step_breakdown_s and runner_up.step_breakdown_s):
        return ""
    assert winner.step_time_s and runner_up.step_time_s and runner_up.relative
    # Their steps may differ in size, so scale the runner-up's times to the winner's step.
    stretch = winner.step_time_s / runner_up.relative / runner_up.step_time_s
    ours = asdict(winner.step_breakdown_s)
    theirs = {part: stretch * time_s for part, time_s in asdict(runner_up.step_breakdown_s).items()}
    part = max(ours, key=lambda part: theirs[part] - ours[part])
    return (
        f"It saves the most time in {part}: {ours[part]:.3g} s per step, compared with "
        f"{theirs[part]:.3g} s for the same tokens."
    )


def _training(request: TuningRequest, number: int) -> dict[str, str]:
    candidate = request.candidates[number - 1]
    setup = candidate.setup
    # A fine-tune has no global_batch_size, and all candidates have the same scale.
    params = TrainParams.of(setup)
    batch = setup.get("global_batch_size") or params.batch_size * params.grad_accum
    facts = {"dtype": candidate.job["dtype"], "the global batch": batch}
    return {name: str(value) for name, value in facts.items()} | {
        name: str(setup.get(name)) for name in _TRAINING_PARAMS
    }

"""A tuning's verdict in words: why a candidate won, why none did, and what to beware of."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from llmb_run.contract.params.training import TrainParams
from llmb_run.contract.records.node_checks import exclusion
from llmb_run.planning.sweeps import in_words
from llmb_run.tune.failures import job_ids
from llmb_run.tune.model import TunedCandidate, Tuning
from llmb_run.tune.pairs import changed_conditions
from llmb_run.tune.record import TuningRequest
from llmb_run.tune.trials import TuningState

# Candidates that differ in these do not train the same model in the same way.
_TRAINING_PARAMS = ("model", "dataset", "seq_len", "adapter", "lora_r", "master_weights")


def of_win(ranked: Sequence[TunedCandidate]) -> str:
    """By how much the first candidate leads the second, and in which part of the step."""
    winner = ranked[0]
    if len(ranked) == 1:
        return f"{_name(winner)} is the only candidate that ran."
    runner_up = ranked[1]
    assert runner_up.relative and runner_up.relative_ci95
    low, high = runner_up.relative_ci95
    lead = (
        f"{_name(winner)} is {1 / runner_up.relative - 1:.1%} faster than {_name(runner_up)}, "
        f"with 95% confidence from {1 / high - 1:.1%} to {1 / low - 1:.1%}."
    )
    return f"{lead} {_saving(winner, runner_up)}".rstrip()


def of_tie(ranked: Sequence[TunedCandidate]) -> str:
    """Which candidates cannot be told apart, and how large a difference could hide."""
    leaders = [candidate for candidate in ranked if candidate.place == "leader"]
    if unmatched := [f"#{leader.number}" for leader in leaders[1:] if not leader.relative_ci95]:
        return (
            f"#{leaders[0].number} cannot be told apart from {', '.join(unmatched)}: too few of "
            "their trials had the same nodes and software, which could explain any lead. Tune on "
            "nodes that are free, with --reservation or --nodelist."
        )
    lowest = min(leader.relative_ci95[0] for leader in leaders if leader.relative_ci95)
    numbers = ", ".join(f"#{leader.number}" for leader in leaders)
    return (
        f"The leaders ({numbers}) cannot be told apart: with 95% confidence, none is more than "
        f"{1 - lowest:.1%} slower than the first. More --steps may narrow that."
    )


def of_budget(plan: Tuning, standing: TuningState) -> str:
    """What is left to run, and the budget that would surely cover it."""
    missing = sum(map(len, standing.missing()))
    enough = plan.spent_device_hours + missing * plan.trial_device_hours
    return (
        f"The budget does not cover another trial at its time limit, and this round lacks "
        f"{missing}. `llmb-run tune --resume --budget {enough * 1.01:.3g}` covers them."
    )


def notes(request: TuningRequest, standing: TuningState) -> Iterator[str]:
    """What happened in the trials that the table does not show."""
    order = standing.ranking.order
    results = [result for trials in standing.trials.values() for result in trials.results]
    if blamed := exclusion(finding for result in results for finding in result.findings):
        title, flag = blamed
        yield f"{title} took part in some trials, and may have held them back. Tune with {flag}."
    for number in order:
        if failed := standing.trials[number].failed:
            yield f"#{number} also has trials that gave no result: job {job_ids(failed)}."
    yield from _notes_on_pairs(standing)
    training = [_training(request, number) for number in order]
    names = training[0] if training else {}
    if differ := [name for name in names if len({each[name] for each in training}) > 1]:
        yield f"The candidates differ in {', '.join(differ)}, which also changes what is learnt."


def _notes_on_pairs(standing: TuningState) -> Iterator[str]:
    order = standing.ranking.order
    changed = {name: 0 for n in order for name in changed_conditions(standing.trials[n].samples)}
    if changed:
        yield (
            f"The trials differ in {', '.join(changed)}. Each was compared only with trials that "
            "had the same."
        )
    leads = {number: standing.ranking.lead_over(number) for number in order[1:]}
    if apart := [f"#{n}" for n, lead in leads.items() if lead.interval and not lead.on_same_nodes]:
        yield (
            f"#{order[0]} seldom had the same nodes as {', '.join(apart)}, so the intervals "
            "include the spread between nodes."
        )
    for number, lead in leads.items():
        if pair := lead.outlier:
            yield (
                f"Jobs {pair.first.job_id} and {pair.second.job_id} are left out of the comparison "
                f"of #{order[0]} with #{number}: their ratio of {pair.ratio:.3g} is far from that "
                "of all other pairs."
            )


def _name(candidate: TunedCandidate) -> str:
    return f"#{candidate.number} ({in_words(candidate.settings)})"


def _saving(winner: TunedCandidate, runner_up: TunedCandidate) -> str:
    """The part of the step in which the winner saves most, for the same number of tokens."""
    if not (winner.step_breakdown_s and runner_up.step_breakdown_s):
        return ""
    assert winner.step_time_s and runner_up.step_time_s and runner_up.relative
    # Their steps may differ in size, so take the runner-up's time for one of the winner's.
    stretch = winner.step_time_s / runner_up.relative / runner_up.step_time_s
    ours = asdict(winner.step_breakdown_s)
    theirs = {part: stretch * time_s for part, time_s in asdict(runner_up.step_breakdown_s).items()}
    part = max(ours, key=lambda part: theirs[part] - ours[part])
    return (
        f"It saves most in {part}: {ours[part]:.3g} s a step, against {theirs[part]:.3g} s for "
        "the same tokens."
    )


def _training(request: TuningRequest, number: int) -> dict[str, str]:
    candidate = request.candidates[number - 1]
    setup = candidate.setup
    # A fine-tune has no global batch of its own, and its candidates all have one scale.
    params = TrainParams.of(setup)
    batch = setup.get("global_batch_size") or params.batch_size * params.grad_accum
    facts = {"dtype": candidate.job["dtype"], "the global batch": batch}
    return {name: str(value) for name, value in facts.items()} | {
        name: str(setup.get(name)) for name in _TRAINING_PARAMS
    }

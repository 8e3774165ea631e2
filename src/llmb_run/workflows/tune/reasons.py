"""A tuning's verdict in words: why a candidate won, why none did, and what to beware of."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from llmb_run.contract.node_checks import exclusion, findings_of
from llmb_run.contract.params.training import TrainParams
from llmb_run.planning.sweeps import in_words
from llmb_run.results.ranking import Ranking
from llmb_run.workflows.tune.model import TunedCandidate
from llmb_run.workflows.tune.record import Request
from llmb_run.workflows.tune.trials import Standing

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
    lowest = min(leader.relative_ci95[0] for leader in leaders if leader.relative_ci95)
    numbers = ", ".join(f"#{leader.number}" for leader in leaders)
    return (
        f"The leaders ({numbers}) cannot be told apart: with 95% confidence, none is more than "
        f"{1 - lowest:.1%} slower than the first. More --steps may narrow that."
    )


def of_budget(request: Request, standing: Standing) -> str:
    """What is left to run, and the budget that would surely cover it."""
    missing = len(standing.missing())
    enough = standing.spent_device_hours + missing * request.trial_device_hours
    return (
        f"The budget does not cover another trial at its time limit, and this round lacks "
        f"{missing}. `llmb-run tune --resume --budget {enough * 1.01:.3g}` covers them."
    )


def notes(request: Request, standing: Standing, ranking: Ranking) -> Iterator[str]:
    """What may have decided the ranking, other than the speed of the settings."""
    results = [result for trials in standing.trials.values() for result in trials.results]
    if blamed := exclusion(finding for result in results for finding in findings_of(result)):
        title, flag = blamed
        yield f"{title} took part in some trials, and may have held them back. Tune with {flag}."
    for number in ranking.order:
        if failed := standing.trials[number].failed:
            ids = ", ".join(str(run.record.job_id) for run in failed)
            yield f"#{number} also has trials that gave no result: job {ids}."
    if len(ranking.order) < 2:
        return
    first, second = ranking.order[:2]
    if not _node_sets(standing, first) & _node_sets(standing, second):
        yield (
            f"#{first} and #{second} never ran on the same nodes, which may differ in speed. "
            "--nodelist keeps the trials on the same ones."
        )
    training = [_training(request, number) for number in ranking.order]
    if differ := [name for name in training[0] if len({each[name] for each in training}) > 1]:
        yield f"The candidates differ in {', '.join(differ)}, which also changes what is learnt."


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


def _node_sets(standing: Standing, number: int) -> set[frozenset[str]]:
    return {frozenset(result.nodes) for result in standing.trials[number].results}


def _training(request: Request, number: int) -> dict[str, str]:
    candidate = request.candidates[number - 1]
    setup = candidate.setup
    # A fine-tune has no global batch of its own, and its candidates all have one scale.
    params = TrainParams.of(setup)
    batch = setup.get("global_batch_size") or params.batch_size * params.grad_accum
    facts = {"dtype": candidate.job["dtype"], "the global batch": batch}
    return {name: str(value) for name, value in facts.items()} | {
        name: str(setup.get(name)) for name in _TRAINING_PARAMS
    }

"""How `tune` compares and orders its candidates, on made-up trials."""

import math

import pytest
from scipy import stats

from llmb_run.tune.pairs import TrialSample, compare
from llmb_run.tune.ranking import FIRST_RUNS, Ranking, in_turns

NOISE = (1.0, 1.004, 0.997, 0.995, 1.002, 1.003, 0.999)


def settled(rates, speed=lambda trial: 1, nodes=lambda trial, number: ["n1"], **facts):
    """The ranking once no more trials are wanted. The functions get the count of trials so far."""
    samples = {number: [] for number in range(len(rates))}
    wanted, trial = dict.fromkeys(samples, FIRST_RUNS), 0
    while True:
        for turn in in_turns({number: len(each) for number, each in samples.items()}, wanted):
            for number in turn:
                rate = rates[number] * speed(trial) * NOISE[trial % len(NOISE)]
                place = frozenset(nodes(trial, number))
                known = {kind: {"version": str(of(trial, number))} for kind, of in facts.items()}
                samples[number].append(TrialSample(str(trial), rate, trial, place, **known))
                trial += 1
        ranking = Ranking(samples)
        if not ranking.next_round():
            return ranking
        wanted |= ranking.next_round()


def test_pairs_on_nodes_of_their_own_give_the_paired_t_interval():
    rates = [(103, 100), (81.5, 80), (62.7, 60), (93, 90.5)]
    sides = [
        [
            TrialSample("", pair[side], 2 * turn + (side + turn) % 2, frozenset({f"n{turn}"}))
            for turn, pair in enumerate(rates)
        ]
        for side in (0, 1)
    ]
    logs = [[math.log(pair[side]) for pair in rates] for side in (0, 1)]
    expected = [math.exp(end) for end in stats.ttest_rel(*logs).confidence_interval()]
    assert compare(*sides).interval == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "speed",
    [
        lambda trial: 0.99**trial,
        lambda trial: 1.01**trial,
        lambda trial: 0.94 if trial % 2 else 1,
        *(lambda trial, at=at: 0.8 if trial >= at else 1 for at in (1, 3, 4, 7)),
        *(lambda trial, at=at: 0.7 if trial == at else 1 for at in range(6)),
    ],
)
def test_a_change_that_leaves_no_trace_makes_no_winner_and_hides_none(speed):
    assert len(settled([1, 1, 1], speed).leaders()) > 1
    for best in range(3):
        assert settled([1.08 if n == best else 1 for n in range(3)], speed).leaders() == [best]


def test_a_slow_spell_over_both_first_trials_drops_nobody():
    assert 2 in settled([1, 0.9, 1.05], lambda trial: 0.7 if trial in (2, 3) else 1).leaders()


def test_a_candidate_that_is_often_slow_is_not_excused():
    ranking = settled([1.03, 1], lambda trial: 0.6 if trial in (0, 8, 16) else 1)
    assert ranking.order[0] == 1


@pytest.mark.parametrize("cycle", [2, 3, 4, 5, 8, 1000])
@pytest.mark.parametrize("count", [2, 3])
def test_nodes_that_are_given_in_a_cycle(cycle, count):
    def nodes(trial, number):
        return [f"n{trial % cycle}"]

    assert settled([1] * (count - 1) + [1.03], nodes=nodes).leaders() == [count - 1]
    uneven = settled([1] * count, lambda trial: 0.94 if trial % cycle % 3 else 1, nodes)
    assert len(uneven.leaders()) > 1


def test_one_node_in_all_of_a_candidates_trials_could_explain_its_loss():
    ranking = settled([1, 0.9], nodes=lambda trial, n: [f"n{trial}", "slow" if n else f"m{trial}"])
    assert ranking.leaders() == [0, 1] and ranking.lead_over(1).interval is None


def test_a_candidate_may_choose_its_libraries_but_not_its_driver():
    assert settled([1, 0.9], software=lambda trial, number: number).leaders() == [0]
    assert settled([1, 0.9], platform=lambda trial, number: number).leaders() == [0, 1]

"""What `history` makes of made-up nights whose truth is known."""

import random

import pytest

from llmb_run.contract.records.result import StepBreakdown
from llmb_run.watch.history.documents.document import HistoryDocument
from llmb_run.watch.history.node_tests import _fisher
from llmb_run.watch.history.samples import Measured
from support.nightlies import (
    correlated,
    heavy_tailed,
    history_of,
    night,
    normal,
    sample,
    slide,
    trend_of,
)

NODES = [f"n{number}" for number in range(8)]


@pytest.fixture
def rng():
    return random.Random(7)


def noisy(rng, *spans, noise=normal):
    """Each span is a level and its number of nights."""
    return [level and level * (1 + noise(rng)) for level, count in spans for _ in range(count)]


def dates(trend):
    return [(change.night, change.is_loss) for change in trend.changes]


def lines(samples):
    """By label, less the part that all share, the number of runs."""
    return {
        item.label.removeprefix("pretrain_x_8b bf16 x8").strip(): sum(n.runs for n in item.nights)
        for item in history_of(samples).configurations
    }


def statuses(samples):
    return {item.node: item.status for item in history_of(samples).nodes if item.status != "ok"}


def rows(samples, title):
    tables = HistoryDocument(history_of(samples), "slurm").blocks()
    return {table.title: table.rows for table in tables}[title]


@pytest.mark.parametrize("noise", [normal, heavy_tailed])
def test_a_loss_is_dated_within_a_night_and_a_steady_history_shows_none(rng, noise):
    dated = false_alarms = 0
    for _ in range(60):
        start = rng.randint(3, 57)
        found = trend_of(noisy(rng, (100, start), (95, 60 - start), noise=noise)).changes
        steps = [change.night for change in found if not change.is_gradual]
        dated += len(found) == len(steps) == 1 and night(start - 1) <= steps[0] <= night(start + 1)
        false_alarms += bool(trend_of(noisy(rng, (100, 60), noise=noise)).changes)
    assert dated >= 57 and false_alarms < 3


@pytest.mark.parametrize("nights", [14, 30, 60])
def test_a_slide_of_a_tenth_is_found_through_noise(rng, nights):
    levels = [(100 * level, 1) for level in slide(0.1, nights)]
    trends = [trend_of(noisy(rng, *levels)) for _ in range(20)]
    assert sum(trend.has_standing_loss for trend in trends) >= 19
    assert sum([item.is_gradual for item in trend.changes] == [True] for trend in trends) >= 17


def test_correlated_noise_is_seldom_a_slide(rng):
    trends = [trend_of([1 + offset for offset in correlated(rng, 0.6, 20)]) for _ in range(60)]
    assert sum(any(item.is_gradual for item in trend.changes) for trend in trends) < 3


def falling(nights, start=100):
    """2% less on each of these nights than on the one before."""
    return [start * 0.98**number for number in range(1, nights + 1)]


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ([100, *falling(13)], [(1, 13, -0.231)]),
        ([100] * 40 + falling(6), [(40, 45, -0.114)]),
        ([100, *falling(6), *[88.58] * 20], [(1, 6, -0.114)]),
        ([100, *falling(13)][::-1], [(1, 13, 0.3)]),
        ([100, *falling(5), 50, None, None, *falling(13)[8:]], [(1, 13, -0.231)]),
        ([100, *falling(3), *[None] * 9, *falling(16)[12:]], [(1, 16, -0.276)]),
        ([100, *falling(10), *[100] * 5], [(1, 10, -0.183), (11, 11, 0.224)]),
        ([100, *falling(10), *falling(9)[::-1], 100], [(1, 10, -0.183), (11, 20, 0.224)]),
        (
            [100, *falling(7), *falling(15, 90)[7:]],
            [(1, 7, -0.132), (8, 8, -0.118), (9, 15, -0.132)],
        ),
        ([100] * 9 + [95] * 9 + [90] * 9, [(9, 9, -0.05), (18, 18, -0.053)]),
    ],
    ids=["all", "late", "levels-off", "rise", "bad-night", "gap", "repair", "v", "step", "stairs"],
)
def test_slides_and_steps_are_told_apart_and_dated(rates, expected):
    trend = trend_of(rates)
    found = [(item.night, item.end_night, item.is_gradual, item.relative) for item in trend.changes]
    assert found == [
        (night(first), night(last), first != last, pytest.approx(size, abs=0.002))
        for first, last, size in expected
    ]
    assert not trend.recent
    assert [point.value for point in trend.points if point.is_outlier] == [50] * (50 in rates)


@pytest.mark.parametrize("slows", [False, True])
def test_a_curved_slide_is_one_gradual_loss(slows):
    levels = slide(0.2, 30, power=2)
    [change] = trend_of([1.8 - level for level in levels[::-1]] if slows else levels).changes
    assert change.is_gradual and change.relative == pytest.approx(-0.2, abs=0.025)


def test_a_sudden_loss_at_the_end_of_a_slide_is_not_yet_lasting():
    trend = trend_of([100, *falling(12), 60])
    assert [item.end_night for item in trend.changes] == [night(12)]
    assert (trend.recent.night, trend.recent.after) == (night(13), 60)


def test_a_slide_lists_what_changed_during_it_and_the_part_that_grew():
    samples = [
        sample(
            number,
            100 / (0.9 + wait),
            driver="old" if number < 12 else "new",
            step_breakdown_s=StepBreakdown(0.05, 0.8, 0.05, wait),
        )
        for number, wait in enumerate([0.1] * 5 + [1.01**n - 0.9 for n in range(1, 15)])
    ]
    [[*_, state]] = rows(samples, "Configurations")
    assert state == f"gradual loss of 13.0% from {night(5)} to {night(18)}"
    [[nights, *_, kind, what]] = rows(samples, "Changes")
    assert (nights, kind) == (f"{night(5)} to {night(18)}", "gradual loss")
    assert what.startswith(f"driver: old -> new (on {night(12)}); optimizer took 0.2")


def test_a_loss_and_its_repair_are_two_changes_and_a_gain_is_one(rng):
    repaired = trend_of(noisy(rng, (100, 20), (90, 4), (100, 20)))
    assert dates(repaired) == [(night(20), True), (night(24), False)]
    assert repaired.changes[0].relative == pytest.approx(-0.1, abs=0.015)
    assert not repaired.has_standing_loss
    assert trend_of(noisy(rng, (100, 20), (80, 9), (90, 9))).has_standing_loss
    assert dates(trend_of(noisy(rng, (100, 20), (108, 9)))) == [(night(20), False)]


@pytest.mark.parametrize("count", [1, 2])
def test_a_bad_night_or_two_is_odd_or_at_the_end_not_yet_lasting(rng, count):
    trend = trend_of(noisy(rng, (100, 20), (50, count), (100, 20)))
    assert not trend.changes and not trend.recent
    odd = [point.night for point in trend.points if point.is_outlier]
    assert odd == [night(20), night(21)][:count]
    trend = trend_of(noisy(rng, (100, 20), (92, count)))
    assert not trend.changes and (trend.recent.night, trend.recent.nights) == (night(20), count)


def test_two_bad_nights_and_a_middling_one_have_not_lasted():
    trend = trend_of([99, 101] * 15 + [99, 95, 95])
    assert not trend.changes and trend.recent.night == night(31)


def test_few_nights_claim_no_more_than_they_show(rng):
    for count in range(1, 6):
        trend = trend_of(noisy(rng, (100, count)))
        assert not (trend.changes or trend.recent or trend.can_show_change)
    assert trend_of([100, 101, 99.5, 80]).recent.night == night(3)
    assert dates(trend_of([100, 101, 99.5, 70, 70.5, 70])) == [(night(3), True)]
    assert not trend_of([100] * 20 + [99] * 20).changes  # sure, but too small to matter


def test_repeats_that_share_a_nights_noise_count_as_one(rng):
    samples = [
        sample(number, rate * (1 + rng.gauss(0, 0.0005)), hour=2 + repeat / 60)
        for number, rate in enumerate(noisy(rng, (100, 30), (90, 1), (100, 10)))
        for repeat in range(10)
    ]
    [trend] = history_of(samples).trends
    assert len(trend.points) == 41 and not trend.changes


def test_repeats_on_both_sides_of_midnight_are_one_night():
    samples = [sample(number, 100, hour) for number in range(3) for hour in (23.8, 24.3)]
    [line] = history_of(samples).configurations
    assert [(item.night, item.runs) for item in line.nights] == [(night(n), 2) for n in range(3)]


def test_failed_and_missed_nights_are_shown_and_widen_the_date(rng):
    rates = noisy(rng, (100, 8), (None, 2), (90, 6), (None, 1))
    samples = [
        sample(number, rate, driver="1" if number < 8 else "2")
        for number, rate in enumerate(rates)
        if number != 8
    ]
    [[*_, failed, marks, _, state]] = rows(samples, "Configurations")
    assert (failed, marks[8:10], marks[-1]) == ("2", "·x", "x")
    assert min(marks[:8]) > max(marks[10:-1]) and f"FAILING since {night(16)}" in state
    [change] = rows(samples, "Changes")
    assert change[-1] == f"driver: 1 -> 2 (the previous value is from {night(7)})"
    assert [row[0] for row in rows(samples, "Failed runs")] == [night(9), night(16)]


def test_a_line_follows_a_variable_that_is_set_and_taken_back(rng):
    samples = [
        sample(
            number,
            rate,
            env={"NCCL_ALGO": "Tree"} if 10 <= number < 20 else {},
            driver="old" if number < 4 else "new",
            nodes=["n1", "n2" if number < 10 else "n3"],
        )
        for number, rate in enumerate(noisy(rng, (100, 10), (90, 10), (100, 10)))
    ]
    assert [(row[0], row[-1]) for row in rows(samples, "Changes")] == [
        (night(10), "NCCL_ALGO: unset -> Tree; nodes: n3 joined, n2 left"),
        (night(20), "NCCL_ALGO: Tree -> unset"),
    ]
    [other] = rows(samples, "Other differences, with no change in the metrics")
    assert (other[0], other[-1]) == (night(4), "driver: old -> new")


def test_a_change_names_the_part_of_the_step_that_moved():
    samples = [
        sample(number, 100 / (0.9 + wait), step_breakdown_s=StepBreakdown(0.05, 0.8, wait, 0.05))
        for number, wait in enumerate([0.1] * 5 + [0.3] * 5)
    ]
    [change] = rows(samples, "Changes")
    assert change[-1] == "nothing recorded; communication took 0.3 s per step instead of 0.1"


def test_a_sweeps_variants_stay_apart_through_changes_that_they_share(rng):
    samples = [
        sample(
            number,
            rate * (1 + normal(rng)) * (0.9 if number >= 10 else 1),
            env={"A": name, "STAMP": str(number), "B": str(number >= 10)},
        )
        for number in range(20)
        for name, rate in (("x", 100), ("y", 150))
    ]
    history = history_of(samples)
    assert len(history.configurations) == 2
    for trend in history.trends:
        [change] = trend.changes
        assert change.relative == pytest.approx(-0.1, abs=0.02)
        assert [item.name for item in change.differences] == ["B"]  # STAMP explains nothing


@pytest.mark.parametrize(
    ("nights", "expected"),
    [
        ({"a": range(0, 20, 2), "b": range(1, 20, 2)}, {"V=a": 10, "V=b": 10}),
        (
            {name: range(first, 20, 5) for first, name in enumerate("abcde")},
            {f"V={name}": 4 for name in "abcde"},
        ),
        ({"a": range(20), "b": [0, 7, 14, 21]}, {"V=a": 20, "V=b": 4}),
        ({"a": [*range(9), *range(10, 20)], "b": [9]}, {"V=a": 19, "V=b": 1}),
        ({"a": range(10), "b": [10], "c": [10]}, {"V=a": 10, "V=b": 1, "V=c": 1}),
        ({"a": range(10), "b": [3, *range(10, 20)]}, {"V=b": 20, "V=b (2)": 1}),
        ({"a": range(10), "b": range(8, 20)}, {"V=b": 20, "V=b (2)": 2}),
        ({"a": range(10), "b": [10]}, {"V=b": 11}),
    ],
    ids=["alternate", "rotate", "weekly", "one-off", "sweep", "adopted", "overlap", "just-set"],
)
def test_only_a_setup_that_takes_over_continues_a_line(nights, expected):
    samples = [sample(n, 100, env={"V": name}) for name, own in nights.items() for n in own]
    assert lines(samples) == expected


def test_an_experiment_under_another_tag_is_not_the_nightlys_last_night():
    samples = [sample(number, 100, tag="nightly") for number in range(10)]
    assert lines([*samples, sample(10, 50, env={"V": "b"})]) == {"": 10, "V=b": 1}


def measured(title, by_node, better="lower"):
    middle = sorted(by_node.values())[len(by_node) // 2]
    return Measured(title, title, "ms", better, True, middle, by_node)


def check(number, *measurements):
    return sample(number, 1, nodes=NODES, metrics={}, measured=list(measurements))


def test_a_rise_is_a_loss_where_lower_is_better_and_a_count_needs_no_ratio(rng):
    samples = [
        check(
            number, measured("latency", {"n0": ms}), measured("errors", {"n0": 3 * (number > 14)})
        )
        for number, ms in enumerate(noisy(rng, (10, 10), (12, 10)))
    ]
    latency, errors = history_of(samples).trends
    assert dates(latency) == [(night(10), True)] and dates(errors) == [(night(15), True)]
    assert errors.changes[0].relative is None


def test_a_latency_or_a_count_that_creeps_up_is_a_gradual_loss():
    samples = [
        check(n, measured("latency", {"n0": 10 * 1.01**n}), measured("errors", {"n0": 2 * n}))
        for n in range(15)
    ]
    [latency], [errors] = (trend.changes for trend in history_of(samples).trends)
    assert latency.is_gradual and latency.is_loss and errors.is_gradual and errors.is_loss
    assert (errors.before, errors.after) == pytest.approx((0, 28), abs=1e-6)


def test_a_slow_majority_is_named():
    latencies = {node: 1.25 if node in NODES[:5] else 1 for node in NODES}
    samples = [check(number, measured("latency", latencies)) for number in range(5)]
    assert statuses(samples) == dict.fromkeys(NODES[:5], "slow")


def test_a_node_is_named_on_repeated_evidence_and_recovers(rng):
    slow = {"n1": range(24, 30), "n2": range(5, 12), "n3": [8], "n4": [29], "n5": range(0, 30, 4)}

    def latencies(number):
        return {n: (1 + normal(rng)) * (1.3 if number in slow.get(n, []) else 1) for n in NODES}

    samples = [check(number, measured("latency", latencies(number))) for number in range(30)]
    assert statuses(samples) == {"n1": "slow", "n5": "slow", "n4": "watch", "n2": "recovered"}
    notes = HistoryDocument(history_of(samples), "slurm").notes()
    assert notes == ["Repeatedly slow or faulty: --exclude 'n[1,5]'"]


def test_a_noisy_measurement_names_no_node(rng):
    samples = [
        check(number, measured("latency", {node: rng.lognormvariate(0, 0.3) for node in NODES}))
        for number in range(60)
    ]
    assert not any(node.is_named for node in history_of(samples).nodes)


def test_findings_count_by_the_night_and_in_failed_runs_too():
    sound = [sample(number, 100) for number in range(10)]
    one_night = [sample(5, None, flagged={"xid": ["n2"]}) for _ in range(5)]
    assert statuses(sound + one_night) == {}
    three_nights = [sample(number, None, flagged={"xid": ["n2"]}) for number in (7, 8, 9)]
    assert statuses(sound + three_nights) == {"n2": "faulty"}


def placed(rng, is_slow, pick=lambda rng: rng.sample(NODES, 3)):
    samples = []
    for number in range(60):
        nodes = pick(rng)
        rate = 100 * (1 + normal(rng)) * (0.9 if is_slow(number, nodes) else 1)
        samples.append(sample(number, rate, nodes=nodes))
    return {item.node: item for item in history_of(samples).nodes if item.evidence}


def test_a_node_is_named_if_runs_are_slow_just_when_they_include_it(rng):
    named = placed(rng, lambda _, nodes: "n3" in nodes)
    assert list(named) == ["n3"] and named["n3"].status == "slow"
    assert named["n3"].evidence[0].speed == pytest.approx(0.9, abs=0.02)
    named = placed(rng, lambda number, nodes: "n3" in nodes and number < 35)
    assert list(named) == ["n3"] and named["n3"].status == "recovered"
    assert not placed(rng, lambda number, _: number > 30)
    assert not placed(rng, lambda number, _: 30 <= number < 34)


def test_nodes_that_always_run_together_are_named_together(rng):
    racks = [NODES[first : first + 2] for first in range(0, 8, 2)]
    named = placed(rng, lambda _, nodes: "n3" in nodes, lambda rng: rng.choice(racks))
    assert {node: item.evidence[0].together_with for node, item in named.items()} == {
        "n2": ["n3"],
        "n3": ["n2"],
    }


@pytest.mark.parametrize("table", [(3, 3, 3, 60), (5, 20, 9, 200), (1, 400, 700, 5000)])
def test_fishers_test_agrees_with_scipy(table):
    from scipy.stats import hypergeom

    slow_with, included, slow, total = table
    expected = hypergeom.sf(slow_with - 1, total, slow, included)
    assert _fisher(*table) == pytest.approx(expected, rel=1e-9)

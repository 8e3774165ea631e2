"""The same figures name the same slow parts in every feature, also when most parts are slow."""

import itertools
import json
import random

import pytest

from llmb_run.topology.pairwise import blame_ends
from llmb_run.topology.peers import limit_of, typical_of
from llmb_run.topology.ranks import ComputeTimes, RankLimits
from support.nightlies import history_of, nightly_run, sample

NODES = [f"n{number}" for number in range(1, 9)]
ALL_PAIRS = list(itertools.combinations(NODES, 2))
LIMITS = RankLimits(on_cpu=False)


@pytest.fixture(params=[2, 5])
def slow(request):
    return NODES[: request.param]


@pytest.fixture
def speeds(slow):
    rng = random.Random(0)
    return {node: rng.gauss(0.8 if node in slow else 1, 0.003) for node in NODES}


@pytest.fixture
def blame():
    """The node benchmark's rule, over a full round robin at these rates."""
    from support.ranks import load_module

    rule = load_module("microbenchmark_nodes").blame
    return lambda rate: rule([{"nodes": list(pair), "gb_per_s": rate(*pair)} for pair in ALL_PAIRS])


def assert_named_by_report_and_history(site, slow):
    listed = json.loads(site.call("report --json").out)["node_speeds"]
    named = {item["node"]: item["speed"] for item in listed if item["is_slow"]}
    assert named == pytest.approx(dict.fromkeys(slow, 0.8), abs=0.02)
    nodes = json.loads(site.call("history --json").out)["nodes"]
    assert [item["node"] for item in nodes if item["status"] != "ok"] == slow
    assert {item["status"] for item in nodes} == {"slow", "ok"}


def test_a_training_jobs_compute_times(slow, speeds):
    times = ComputeTimes(len(NODES), LIMITS)
    for _ in range(20):
        times.add_step([0.3 / speed for speed in speeds.values()], 1)
    named = {NODES[rank]: speed for rank, (speed, _) in times.slow_ranks().items()}
    assert named == pytest.approx(dict.fromkeys(slow, 0.8), abs=0.02)


@pytest.mark.train
def test_the_matmuls_of_the_probe_and_the_node_benchmark(slow, speeds):
    from llmb_run.train.probe import relative

    shares = relative([600e12 * speed for speed in speeds.values()], LIMITS)
    confirmed = LIMITS.confirm(LIMITS.slow_among(shares), lambda: shares)
    named = {NODES[rank]: speed for rank, speed in confirmed.items()}
    assert named == pytest.approx(dict.fromkeys(slow, 0.8), abs=0.02)


@pytest.mark.train
def test_the_pairs_of_the_node_benchmark(blame, slow, speeds):
    def rate(one, other):
        return 45 * min(speeds[one], speeds[other])

    assert blame(rate) == (slow, [])
    # The slow nodes do not hide a slow link between two healthy ones.
    link = ("n7", "n8")
    assert blame(lambda *pair: 45 * 0.75 if pair == link else rate(*pair)) == (slow, [list(link)])


@pytest.mark.train
def test_the_node_benchmark_blames_no_node_behind_a_slow_uplink(blame):
    behind = {"n1", "n2"}
    assert blame(lambda one, other: 45 if (one in behind) == (other in behind) else 20)[0] == []


def test_report_and_history_of_one_node_jobs(install, slow, speeds):
    site = install(gpu_type="h100")
    for night, node in itertools.product(range(5), NODES):
        ranks = [{"rank": n, "host": node, "device": f"cuda:{n}"} for n in range(8)]
        nightly_run(site, night, 80_000 * speeds[node], start={"ranks": ranks})
    assert_named_by_report_and_history(site, slow)


# Earlier releases stored each rank's speed as a share of the median, which may be a slow rank's.
@pytest.mark.parametrize("unit", [1, 0.8])
def test_report_and_history_of_jobs_on_all_nodes(install, slow, speeds, unit):
    site = install(gpu_type="h100")
    ranks = [{"rank": n, "host": node, "device": "cuda:0"} for n, node in enumerate(NODES)]
    stored = [speed / unit for speed in speeds.values()]
    for night in range(5):
        options = {"start": {"ranks": ranks}, "end": {"slow_ranks": []}}
        nightly_run(site, night, 64_000, speeds=stored, **options)
    assert_named_by_report_and_history(site, slow)


def test_history_widens_the_limit_for_peers_that_differ():
    speeds = dict(zip(NODES, [0.91, 0.95, 0.97, 0.99, 1, 1.02, 1.03, 1.05], strict=True))
    assert LIMITS.slow_among(list(speeds.values())) == set()
    samples = [sample(night, 1000, nodes=NODES, rank_speeds=speeds) for night in range(5)]
    assert {item.status for item in history_of(samples).nodes} == {"ok"}


def test_the_typical_rate_is_that_of_the_limit(speeds):
    rates = list(speeds.values())
    assert typical_of(rates) == limit_of(rates).typical == pytest.approx(1, abs=0.01)


def test_bad_pairs_are_blamed_on_their_common_end(slow):
    bad = [(other, one) for one, other in ALL_PAIRS if one in slow]
    assert blame_ends(bad, ALL_PAIRS) == (slow, [])
    assert blame_ends([*bad, ("n8", "n7")], ALL_PAIRS) == (slow, [("n7", "n8")])
    assert blame_ends([], ALL_PAIRS) == ([], [])


def test_most_partners_are_enough_unless_every_one_is_asked_for():
    bad = [("n1", other) for other in NODES[1:5]]
    assert blame_ends(bad, ALL_PAIRS) == (["n1"], [])
    assert blame_ends(bad[:3], ALL_PAIRS) == ([], bad[:3])
    assert blame_ends(bad, ALL_PAIRS, every_partner=True) == ([], bad)

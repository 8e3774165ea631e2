"""The judging of `accept`, on simulated clusters whose faults are known."""

import json
import random
import re
import sys
from xml.etree import ElementTree

import pytest

from llmb_run.accept.evidence import Rules
from llmb_run.accept.jobs import cluster_for_stages
from llmb_run.accept.references import ExpectedValue, published
from llmb_run.config.cluster.model import read_cluster
from llmb_run.contract.errors import UserError
from llmb_run.contract.records.summary import summarise
from llmb_run.schedulers.base import Unavailable
from llmb_run.schedulers.scripts.runtime import job_python
from llmb_run.topology.hostlist import compress, expand
from llmb_run.topology.peers import limit_of
from llmb_run.topology.ranks import ComputeTimes, RankLimits
from llmb_run.topology.tree import Topology
from support import in_browser
from support.clusters import Simulation, store
from support.fabrics import Network, tree
from support.recipes import recipe, recorded_run

H100 = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}}


def blamed(judgement, severity="fail"):
    return {
        (finding.part, finding.switch or compress(finding.nodes))
        for finding in judgement.findings
        if finding.severity == severity
    }


def faulty(cluster=None, **faults):
    cluster = cluster or Simulation()
    vars(cluster).update(faults)
    return cluster


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n[1-3,7]", "n1 n2 n3 n7"),
        ("gpu[008-011],login", "gpu008 gpu009 gpu010 gpu011 login"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("n[9-10],n09,a-1.ib", "n9 n10 n09 a-1.ib"),
    ],
)
def test_lists_of_nodes(text, names):
    assert expand(text) == names.split()
    assert sorted(expand(compress(names.split()))) == sorted(names.split())


@pytest.mark.parametrize("text", ["n[1-", "n[3-1]", "n[a]", "n[1-99999999]", "[1-999]x[1-999]"])
def test_what_is_no_list_of_nodes(text):
    with pytest.raises(UserError):
        expand(text)


def test_trees_and_blocks():
    topology = Topology.parse(
        "SwitchName=spine Level=1 LinkSpeed=1 Nodes=n[1-4] Switches=s[1-2]\n"
        "SwitchName=s1 Level=0 LinkSpeed=1 Nodes=n[1-2]\nSwitchName=s2 Level=0 Nodes=n[3-4]\n"
        "SwitchName=s1 Switches=spine\n"
    )
    assert topology.above("n3") == ["s2", "spine"] and topology.above("n1") == ["s1", "spine"]
    assert Topology.parse(topology.as_text()) == topology
    blocks = Topology.parse(
        "BlockName=b1 BlockIndex=0 Nodes=n[001-018] BlockSize=18\nBlockName=b2 BlockIndex=1\n"
        "BlockName=b3 BlockIndex=2 Nodes=(null)\nAggregatedBlock=b[1-2] Nodes=n[001-036]"
    )
    assert set(blocks.leaf_of.values()) == {"b1"} and len(blocks.leaf_of) == 18


def test_the_limit_follows_the_spread_within_bounds():
    rng = random.Random(0)
    tolerances = [
        limit_of([rng.gauss(100, spread) for _ in range(4096)]).tolerance for spread in (0.2, 2, 9)
    ]
    # By SciPy, one part in 4096 / 0.003 is 4.82 standard deviations behind.
    assert tolerances == pytest.approx([0.07, 4.82 * 0.02, 0.12], rel=0.06)
    assert limit_of([50, 51, 52, 53, 99, 100]).typical == 100
    assert limit_of([100, 99, 98], fixed=0.01).floor == pytest.approx(99)


def test_a_healthy_cluster_passes_on_published_figures():
    judgement = Simulation(level="standard").accept()
    assert (judgement.verdict, judgement.findings, judgement.obstacles) == ("pass", [], [])
    references = {check.check: check.reference for check in judgement.checks}
    assert (references["matmul"].value, references["pair_bandwidth"].value) == (730, 48)
    assert references["weak_scaling"].value == 97
    assert "storage_write" in judgement.not_judged[0]
    assert [switch.verdict for switch in judgement.switches] == ["pass"] * 3 + [None]


def test_a_figure_holds_only_with_its_method_and_its_device():
    method = {"size": 8192, "dtype": "bf16"}
    assert published("matmul", "NVIDIA A100-SXM4-80GB", method).value == 270
    assert published("matmul", "NVIDIA A100 80GB PCIe", method).value == 224
    assert published("matmul", "NVIDIA H100 PCIe", method) is None
    assert published("matmul", "NVIDIA H100 80GB HBM3", method | {"size": 1024}) is None


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({"slow": {("matmul", "n5", "cuda:2"): 0.85}}, {("device", "n5")}),
        ({"slow": {("host_to_device", "n5", "cuda:2"): 0.5}}, {("device", "n5")}),
        ({"slow": {("node_all_reduce", "n5"): 0.78}}, {("host", "n5")}),
        ({"slow": {("storage_read", "n5"): 0.03}}, {("storage", "n5")}),
        ({"slow": {"matmul": 0.7}}, {("device", "n[1-12]")}),
        ({"slow": {"all_reduce": 0.4}}, {("switch", "")}),
        ({"digests": {("n5", "cuda:2"): "1-3"}}, {("device", "n5")}),
        ({"facts": {("n5", "cuda:2"): {"NVLinks up": "17"}}}, {("device", "n5")}),
        ({"facts": {"n5": {"ports up": "7"}}}, {("link", "n5")}),
        ({"links": {("n5", 3): 0.8}}, {("link", "n5")}),
        ({"links": {"n5": 0.8}}, {("host", "n5")}),
        ({"links": {"s2": 0.6}}, {("switch", "s2")}),
        ({"links": {("s2", 7): 0.6, ("n1", 7): 0.5}}, {("switch", "s2"), ("link", "n1")}),
        ({"links": {(f"n{n}", 0): 0.7 for n in range(5, 9)}}, {("switch", "s2")}),
        ({"links": {("n5", 3): 0.8}, "has_topology": False}, {("link", "n5")}),
        ({"hangs_in": {"n5": "nodes"}}, {("host", "n5")}),
        ({"hangs_in": {"n5": "fabric"}}, {("host", "n5")}),
        ({"hangs_in": {"n5": "training"}, "level": "standard"}, {("host", "n5")}),
        ({"slow": {("training", "n5"): 0.85}, "level": "standard"}, {("host", "n5")}),
    ],
)
def test_the_faulty_part_is_named_and_passes_after_its_repair(faults, expected):
    cluster = faulty(**faults)
    judgement = cluster.accept()
    assert (judgement.verdict, blamed(judgement)) == ("fail", expected)
    at_fault = {node for part, place in expected if part != "switch" for node in expand(place)}
    assert set(judgement.nodes_with("fail")) == at_fault and not judgement.nodes_with("untested")
    assert blamed(cluster.retest()) == expected
    faulty(cluster, slow={}, links={}, facts={}, digests={}, hangs_in={})
    judgement = cluster.retest()
    assert (judgement.verdict, judgement.findings) == ("pass", [])


def test_a_fault_is_told_once_with_the_conditions_of_its_seconds():
    slow = {("matmul", "n5", "cuda:2"): 0.7, ("node_all_reduce", "n5"): 0.7}
    [finding] = faulty(slow=slow).accept().findings
    assert (finding.part, finding.check) == ("device", "matmul")
    assert finding.measured == pytest.approx(0.7 * finding.expected, rel=0.05)
    assert "88 °C, throttled by thermal slow-down" in finding.message
    assert "All-reduce within the node is at" in finding.message


def test_a_fabric_that_is_slow_throughout_fails_by_its_ports_own_rate():
    [finding] = Simulation(rate=24).accept().findings
    assert (finding.part, finding.expected, len(finding.nodes)) == ("link", 48, 12)


def test_the_sites_own_figures_come_first():
    cluster = faulty(slow={"matmul": 0.7})
    cluster.rules = Rules(expect={"matmul": ExpectedValue(500, 0.1, "site", "")})
    assert cluster.accept().verdict == "pass"
    cluster.rules = Rules(expect={"storage_write": ExpectedValue(5, 0.1, "site", "")})
    cluster.slow = {}
    judgement = cluster.accept()
    assert blamed(judgement) == {("storage", "")} and not judgement.nodes_with("fail")
    cluster.slow = {"storage_write": 5}
    assert cluster.retest().verdict == "pass"
    cluster = faulty(Simulation(spread=0.002), slow={("matmul", "n5", "cuda:2"): 0.96})
    assert cluster.accept().verdict == "pass"
    cluster.rules = Rules(tolerance={"matmul": 0.03})
    assert blamed(cluster.judgement()) == {("device", "n5")}


def test_burn_in_names_a_device_that_slows_down_when_it_is_hot():
    cluster = faulty(Simulation(level="burn-in"), slow={("burn_in", "n5", "cuda:2"): 0.8})
    [finding] = cluster.accept().findings
    assert (finding.check, finding.part, finding.nodes) == ("burn_in", "device", ["n5"])
    assert finding.severity == "fail" and "cuda:2" in finding.message


@pytest.mark.parametrize(
    ("cold", "hot", "expected", "verdict"),
    [
        (1, 1, None, "pass"),
        (1, 0.6, None, "fail"),
        (0.8, 1, 580, "pass"),  # capped, as ordered
        (1.3, 0.8, 950, "fail"),  # still above the published figure
    ],
)
def test_burn_in_is_held_to_the_matmuls_reference(cold, hot, expected, verdict):
    cluster = faulty(Simulation(level="burn-in"), slow={"matmul": cold, "burn_in": hot})
    cluster.rules = Rules(
        expect={"matmul": ExpectedValue(expected, 0.1, "site", "")} if expected else {}
    )
    judgement = cluster.accept()
    assert judgement.verdict == verdict
    assert {finding.check for finding in judgement.findings} <= {"burn_in"}


def test_without_a_reference_only_peers_only_passes():
    names = {(f"n{n}", "cuda:0"): {"device": "Unheard-of GPU"} for n in range(1, 13)}
    cluster = faulty(Simulation(devices=1, rate=48), facts=names, slow={"all_reduce": 0.13})
    judgement = cluster.accept()
    assert judgement.verdict == "inconclusive" and "expect.matmul" in judgement.obstacles[0]
    cluster.rules = Rules(peers_only=True)
    assert cluster.judgement().verdict == "pass"


def test_a_node_whose_health_was_not_read_is_untested_until_it_is():
    cluster = faulty(unread={"n2": {"GPU health": "no NVML"}, "n3": {"Xids": "not permitted"}})
    judgement = cluster.accept()
    assert (judgement.verdict, judgement.nodes_with("untested")) == ("inconclusive", ["n2"])
    assert "Could not read Xids (not permitted) on n3." in judgement.not_judged
    del cluster.unread["n2"]
    assert cluster.retest().verdict == "pass"


def test_part_of_a_switchs_nodes_does_not_clear_its_uplink():
    cluster = faulty(nodes=["n1", "n2", "n5", "n6", "n7", "n8", "n9", "n10", "n11", "n12"])
    judgement = cluster.accept()
    assert judgement.verdict == "pass"
    assert [switch.verdict for switch in judgement.switches[:3]] == ["untested", "pass", "pass"]


def test_other_software_is_a_warning():
    judgement = faulty(facts={"n2": {"kernel": "5.15"}, "n3": {"kernel": "5.15"}}).accept()
    assert judgement.verdict == "pass" and blamed(judgement, "warn") == {("host", "n[2-3]")}


def test_an_oversubscribed_fabric_passes_only_if_the_site_says_so():
    cluster = Simulation(leaves=6, taper=2)
    judgement = cluster.accept()
    assert (judgement.verdict, blamed(judgement)) == ("inconclusive", set())
    cluster.rules = Rules(oversubscription=2)
    assert cluster.judgement().verdict == "pass"
    cluster.links = {"s4": 0.6}
    assert blamed(cluster.accept()) == {("switch", "s4")}
    cluster = faulty(Simulation(leaves=2), links={"s1": 0.5}, rules=Rules(oversubscription=1))
    assert blamed(cluster.accept()) == {("switch", "pod1")}


def test_slow_paths_with_no_topology_prevent_a_pass_and_blame_no_node():
    judgement = faulty(links={"s1": 0.4}, has_topology=False).accept()
    assert (judgement.verdict, judgement.findings) == ("inconclusive", [])
    assert "topology" in judgement.obstacles[0]


@pytest.mark.parametrize(("leaves", "each", "taper"), [(2, 2, 2), (4, 4, 2), (8, 8, 4)])
@pytest.mark.parametrize("share", [0.3, 0.8])
def test_unknown_narrow_uplinks_do_not_blame_a_slow_ports_neighbour(leaves, each, taper, share):
    cluster = Simulation(leaves, each, devices=1, taper=taper)
    faulty(cluster, links={"n1": share}, has_topology=False, slow={"all_reduce": 0.13})
    judgement = cluster.accept()
    assert blamed(judgement) == {("link", "n1")} and not judgement.nodes_with("untested")


@pytest.mark.parametrize("has_topology", [False, True])
def test_rates_that_the_processors_set_blame_only_a_very_slow_link(has_topology):
    """Healthy nodes on loopback were measured at 0.23 to 1.2 GB/s."""
    cluster = Simulation(devices=1, rate=1.2)
    links = {"n2": 0.2, "n3": 0.25, "s3": 0.4, "n7": 0.02}
    faulty(cluster, links=links, has_topology=has_topology, slow={"all_reduce": 0.13})
    expect = {"pair_bandwidth": ExpectedValue(0.2, 0.1, "site", "")}
    cluster.rules = Rules(on_cpu=True, expect=expect)
    judgement = cluster.accept()
    assert blamed(judgement) == {("link", "n7")} and not judgement.obstacles
    assert judgement.findings[0].expected == pytest.approx(1.2, rel=0.05)
    assert any("only had to reach 0.11 GB/s" in line for line in judgement.not_judged)
    assert "pass" not in {switch.verdict for switch in judgement.switches}


def test_an_upper_switch_is_told_from_its_leaves():
    cluster = faulty(Simulation(leaves=12, devices=1, pods=4), slow={"all_reduce": 0.13})
    cluster.links = {"pod2": 0.5}
    assert blamed(cluster.accept()) == {("switch", "pod2")}
    cluster.links = {}
    assert cluster.retest().verdict == "pass"


def test_an_untested_node_prevents_a_pass_until_a_retest_reaches_it():
    cluster = faulty(
        unavailable={
            "n3": Unavailable("drained", "fan"),
            "n9": Unavailable("busy"),
            "n10": Unavailable("down"),
        }
    )
    judgement = cluster.accept()
    assert judgement.verdict == "inconclusive" and blamed(judgement, "warn") == {("host", "n10")}
    assert judgement.reasons == {"n3": "drained: fan", "n9": "busy", "n10": "down"}
    assert "Too few healthy nodes" in judgement.not_judged[-1]
    assert judgement.switches[2].verdict == "untested"
    cluster.unavailable = {"n3": Unavailable("drained", "fan")}
    assert cluster.retest().nodes_with("untested") == ["n3"]
    cluster.unavailable = {}
    judgement = cluster.retest()
    assert judgement.verdict == "pass" and "fail" not in {
        item.verdict for item in judgement.switches
    }


def test_a_retest_runs_little_and_cannot_clear_a_node_that_it_does_not_reach():
    cluster = faulty(Simulation(leaves=8), links={("n5", 3): 0.5})
    cluster.accept()
    cluster.links = {}
    cluster.unavailable = {"n5": Unavailable("drained")}
    assert blamed(cluster.retest()) == {("link", "n5")}
    cluster.unavailable = {}
    before = len(cluster.steps)
    assert cluster.retest().verdict == "pass"
    used = {node for step in cluster.steps[before:] for group in step.groups for node in group}
    assert used == {"n5", "n6", "n7", "n8"}


def test_a_retest_holds_a_part_against_its_partners_as_they_are_now():
    cluster = faulty(Simulation(spread=0), slow={("matmul", "n5", "cuda:1"): 0.85})
    cluster.accept()
    cluster.slow = {"matmul": 0.92, ("matmul", "n5", "cuda:1"): 0.85 * 0.92}
    assert blamed(cluster.retest()) == {("device", "n5")}
    cluster.slow = {"matmul": 0.92}
    judgement = cluster.retest()
    assert judgement.verdict == "pass"
    [remark] = [line for line in judgement.not_judged if "below the peers' limit" in line]
    assert remark.startswith("Matmul on n5 ") and "8% slower" in remark


def test_nodes_that_shared_a_job_with_a_hung_one_are_still_judged():
    cluster = faulty(Simulation(leaves=9, each=8, devices=1), hangs_in={"n7": "nodes"})
    cluster.slow = {("matmul", "n8", "cuda:0"): 0.8, "all_reduce": 0.13}
    judgement = cluster.accept()
    assert ["n7", "n8"] in cluster.steps[0].groups
    assert blamed(judgement) == {("host", "n7"), ("device", "n8")}
    assert not judgement.nodes_with("untested")


@pytest.mark.parametrize(("links", "switches"), [(1, 0), (2, 0), (0, 1), (1, 1), (2, 1), (0, 2)])
def test_six_nodes_under_three_switches_never_blame_a_healthy_part(links, switches):
    rng = random.Random(0)
    for _ in range(40):
        slow = {f"n{n}": rng.uniform(0.3, 0.8) for n in rng.sample(range(1, 7), links)}
        slow |= {f"s{n}": rng.uniform(0.35, 0.6) for n in rng.sample(range(1, 4), switches)}
        fabric = Network(tree(3, 2), slow=slow, noise=0.01, rng=rng).test()
        named = {lane.owner for lane in fabric.slow_ports | fabric.slow_uplinks}
        assert named <= slow.keys()
        if links == 0 or switches == 0:
            assert named == slow.keys()


@pytest.mark.parametrize("uplink", [0.35, 0.5, 0.6])
@pytest.mark.parametrize(
    ("hung", "links"), [((), {}), (["n6"], {}), ((), {"n5": 0.5}), (["n6"], {"n5": 0.5})]
)
def test_a_slow_uplink_among_three_is_named_and_no_other_switch(uplink, hung, links):
    expected = {("switch", "s1"), *(("host", n) for n in hung), *(("link", n) for n in links)}
    for seed in range(10):
        cluster = Simulation(each=2, devices=1, spread=0.004, seed=seed, noise=0.01)
        faulty(cluster, links=links | {"s1": uplink}, hangs_in=dict.fromkeys(hung, "nodes"))
        judgement = cluster.accept()
        assert (blamed(judgement), blamed(judgement, "warn")) == (expected, set())


def test_an_uplink_with_no_peer_at_its_load_is_named_only_if_it_was_the_bottleneck():
    down = dict.fromkeys(("n4", "n6"), Unavailable("busy"))
    cluster = faulty(Simulation(each=2), links={"s1": 0.5}, unavailable=down)
    judgement = cluster.accept()
    assert (judgement.verdict, blamed(judgement, "warn")) == ("inconclusive", {("switch", "s1")})
    cluster.rules = Rules(oversubscription=1)
    assert blamed(cluster.judgement()) == {("switch", "s1")}
    judgement = faulty(Simulation(leaves=2, each=2), links={"s1": 0.5}).accept()
    assert (judgement.verdict, judgement.findings) == ("inconclusive", [])


@pytest.mark.parametrize("leaves", [4, 33, 100])
def test_the_rounds_do_not_grow_with_the_cluster(leaves):
    fabric = Network(tree(leaves, 7), slow={"n9": 0.8, "s3": 0.6}).test()
    assert {lane.owner for lane in fabric.slow_ports | fabric.slow_uplinks} == {"n9", "s3"}
    assert fabric.rounds <= 6


@pytest.mark.parametrize(
    ("on_cpu", "speeds", "named", "rounds_taken"),
    [
        (False, [0.9] * 30, {1: 0.9}, 6),
        (False, [1] * 30, {}, 1),
        (False, [0.1] + [1] * 29, {}, 3),
        (True, [0.8] * 30, {1: 0.8}, 24),
        (True, [0.8] * 21 + [1] * 9, {1: 0.825}, 24),
        (True, [0.6] * 12 + [1] * 18, {}, 17),
    ],
)
def test_a_suspect_is_named_only_if_it_stays_slow(on_cpu, speeds, named, rounds_taken):
    rounds = [[1, speed] for speed in speeds]
    assert RankLimits(on_cpu).confirm({1}, lambda: rounds.pop(0)) == pytest.approx(named)
    assert len(speeds) - len(rounds) == rounds_taken


@pytest.mark.parametrize(
    ("slowness", "when"),
    [
        (lambda step: 1, None),
        (lambda step: 1 / 0.88, "in 200 of 200 training steps"),
        (lambda step: 2 if step % 40 < 4 else 1, "in 5 bursts"),
        (lambda step: 3 if 50 <= step < 53 else 1, None),
    ],
)
def test_a_rank_that_is_slow_only_in_its_steps(slowness, when):
    rng = random.Random(0)
    times = ComputeTimes(16, RankLimits(on_cpu=False))
    for step in range(200):
        seconds = [rng.gauss(0.3, 0.003) for _ in range(16)]
        seconds[5] *= slowness(step)
        times.add_step(seconds, 1)
    slow = times.slow_ranks()
    assert list(slow) == ([5] if when else [])
    assert when is None or when in slow[5][1]


def test_one_node_jobs_are_held_against_other_nodes(install):
    site = install()

    def train_on(node, rate):
        ranks = [{"rank": n, "host": node, "device": f"cuda:{n}"} for n in range(8)]
        recorded_run(site, rate, start={"ranks": ranks})

    def speeds():
        listed = json.loads(site.call("report --json").out)["node_speeds"]
        return {item["node"]: (item["speed"], item["is_slow"]) for item in listed}

    train_on("a", 60_000)
    assert speeds() == {}
    for node, rate in (("b", 60_000), ("c", 51_000), ("d", 60_600), ("c", 51_000)):
        train_on(node, rate)
    assert speeds() == {"c": (0.85, True), "a": (1, False), "b": (1, False), "d": (1.01, False)}
    assert "c at 85% in 2 job(s)" in site.call("report").out
    train_on("c", 60_000)
    assert speeds()["c"][1] is False


def test_spikes_in_step_time():

    def spikes(tokens):
        start = {"event": "start", "ranks": [], "first_step": 1, "max_steps": 20}
        steps = [
            {"event": "step", "step": n, "timed": True, "step_time_s": 1, "padded_tokens": 100}
            for n in range(1, 21)
        ]
        steps[6] |= {"step_time_s": 6, "padded_tokens": tokens}
        return summarise([start | {"planned_world_size": 0}, *steps]).step_spikes

    assert vars(spikes(100)) == {"count": 1, "worst_step": 7, "worst_ratio": 6, "lost_share": 0.2}
    assert spikes(600) is None


@pytest.fixture
def stored(install):
    site = install(**H100, cluster_name="<b>orion")
    cluster = faulty(
        links={("n5", 3): 0.5, "s3": 0.5},
        unavailable={"n2": Unavailable("drained", "<script>\x07")},
    )
    cluster.slow = {("matmul", "n7", "cuda:1"): 0.8}
    cluster.accept()
    site.attempt = store(site, cluster)
    return site


def test_the_command_judges_stored_runs_in_every_format(stored):
    answer = stored.call("accept --resume --json --junit out.xml -o out.html", code=3)
    verdict = json.loads(answer.out)
    assert verdict == json.loads((stored.attempt.dir / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["nodes"]["n2"]) == ("fail", "untested")
    assert [(item["part"], item["nodes"], item["switch"]) for item in verdict["findings"]] == [
        ("device", ["n7"], None),
        ("link", ["n5"], None),
        ("switch", [], "s3"),
    ]
    assert verdict["exclude"] == "--exclude 'n[5,7]'"
    assert verdict["drain"][0].startswith("scontrol update NodeName=n5 State=DRAIN Reason=")
    suite = ElementTree.parse(stored.dir / "out.xml").getroot()
    failed = [case.get("name") for case in suite if case.find("failure") is not None]
    assert (failed, suite.get("errors")) == (["n5", "n7", "s3", "verdict"], "1")
    page = (stored.dir / "out.html").read_text()
    assert "<script>" not in page and "<b>orion" not in page and "GPU-n7-1" in page
    assert "FAIL: 3 faults" in stored.call("accept --resume", code=3).out


def test_its_runs_are_listed_but_are_no_benchmarks(stored):
    assert {job["tag"] for job in json.loads(stored.call("jobs --json").out)} == {stored.attempt.id}
    answer = stored.call("report --json")
    assert json.loads(answer.out)["configurations"] == [] and "left out" in answer.err
    assert json.loads(stored.call(f"report --json --tag {stored.attempt.id}").out)["configurations"]


@pytest.mark.parametrize("name", ["request.json", "step-01/step.json", "events"])
def test_damage_is_named_and_never_passes(stored, name):
    path = stored.attempt.dir / name
    if name == "events":
        path = next(stored.dir.glob("workloads/accept_nodes/experiments/*/*/events-0.jsonl"))
    path.write_text(
        path.read_text().replace('"nodes"', "7", 1).replace('"value": ', '"value": x', 1)
    )
    error = stored.call("accept --resume", code=1).err
    assert path.name in error and "damaged" in error


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--level fast", "quick, standard, burn-in"),
        ("--level quick --duration 1h", "--level burn-in"),
        ("--duration soon", "90s, 30m"),
        ("--nodelist n[1-", "is not a valid node list"),
        ("--nodelist elsewhere", "this machine has no elsewhere"),
        ("--partition gpu", "no effect with this scheduler"),
        ("--nodes 2", "Choose the nodes with --nodelist"),
        ("--set matmul_second=1", "matmul_seconds"),
        ("--set matmul_seconds=[1,2]", "not a sweep"),
        ("--set matmul_seconds=never", "matmul_seconds"),
        ("--retest", "no acceptance"),
        ("-o report.pdf", ".html"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_stored(install, line, words):
    site = install()
    assert words in site.call(f"accept {line}", code=1).err
    assert not (site.dir / "acceptance").exists()


def test_bad_settings_name_their_line(install):
    site = install(acceptance={"expect": {"matmull": 700, "pair_bandwidth": -1}})
    error = site.call("accept --dry-run", code=1).err
    assert re.search(r"yaml:\d+: acceptance.expect.matmull is not a known check.*matmul", error)
    assert re.search(r"yaml:\d+: acceptance.expect.pair_bandwidth.value must be greater", error)


@pytest.mark.parametrize(
    ("gpu_type", "devices", "model"), [("h100", 8, "8b"), ("gb200", 4, "8b"), ("t4", 1, "tiny")]
)
def test_the_plan_for_one_machine(install, gpu_type, devices, model):
    site = install(gpu_type=gpu_type, gpus_per_node=devices)
    plan = json.loads(site.call("accept --dry-run --json --duration 2h").out)
    assert [(stage["stage"], stage["workload"]) for stage in plan["stages"]] == [
        ("nodes", "accept_node_default"),
        ("training", f"pretrain_llama3.1_{model}"),
        ("burn-in", "accept_node_default"),
    ]
    burn_in = plan["stages"][-1]
    assert burn_in["time_limit_s"] > burn_in["params"]["hang_timeout_s"] > 7200
    assert burn_in["params"]["burn_in_s"] == 7200
    assert "accept" not in site.call("list").out and not (site.dir / "acceptance").exists()


def test_an_outside_recipe_of_the_same_name_does_not_lend_its_python(install, tmp_path):
    recipe(tmp_path / "repo", "pretrain_llama3.1")
    settings = {"pretrain_llama3.1": {"venv_path": str(tmp_path / "theirs")}}
    site = install(llmb_repo=str(tmp_path / "repo"), workloads={"config": settings})
    cluster = cluster_for_stages(read_cluster(site.config, print), print)
    assert job_python(cluster, "pretrain_llama3.1") == sys.executable


@pytest.mark.slow
@pytest.mark.program("chromium")
def test_the_report_in_a_browser(stored, tmp_path):
    stored.call("accept --resume", code=3)
    page = in_browser(stored.attempt.dir / "report.html", tmp_path)
    assert re.findall(r"<h2>(.*?)</h2>", page) == [
        "FAIL: 3 faults (1 device, 1 link, 1 switch)",
        "Faults and warnings",
        "Fabric",
        "Nodes",
        "Criteria",
        "Not judged",
        "What most nodes have",
        "Sign-off",
    ]

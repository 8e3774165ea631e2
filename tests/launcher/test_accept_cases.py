"""Clusters that `accept` once passed against its own evidence, each through the command."""

import json

import pytest

from llmb_run.schedulers.base import Unavailable
from support.accepting import SETTINGS, AcceptingSlurm
from support.clusters import Simulation, faulty
from support.prometheus import Metrics
from support.recipes import recorded_run
from support.simulated_slurm import Killed
from support.tuning import nodes_in

pytestmark = pytest.mark.slow
A100 = {"device": "NVIDIA A100-SXM4-80GB"}
BUSY = Unavailable("busy")


@pytest.fixture
def cluster():
    return Simulation(leaves=2, each=4)


@pytest.fixture
def slurm(cluster):
    return AcceptingSlurm(cluster)


@pytest.fixture
def site(install):
    return install(**SETTINGS)


def found(verdict):
    return [(item["kind"], item["check"], item["nodes"]) for item in verdict["findings"]]


def exported(slurm, site):
    return Metrics(slurm.call(site, "report --format prometheus", code=0).out)


def partition_verdict(slurm, site):
    [verdict] = exported(slurm, site).by("verdict", "accept_verdict", partition="gpu")
    return verdict


def test_the_healthy_cluster_gets_a_plain_pass(slurm, site):
    assert "\nPASS: every node meets" in slurm.call(site, "accept --duration 10m", code=0).out
    assert partition_verdict(slurm, site) == "pass"


def test_a_retest_on_two_nodes_does_not_clear_eight(cluster, slurm, site):
    cluster.slow = {"wide": 0.3}
    assert slurm.accept(site)["failed_stages"] == ["collectives"]
    cluster.unavailable = dict.fromkeys(cluster.nodes[2:], BUSY)
    assert slurm.accept(site, "--retest")["verdict"] == "fail"
    assert slurm.ran[-1][2].finished == ["n1", "n2"]
    faulty(cluster, slow={}, unavailable={})
    assert slurm.accept(site, "--retest")["verdict"] == partition_verdict(slurm, site) == "pass"


def test_corruption_counts_though_its_job_then_crashes(cluster, slurm, site):
    faulty(cluster, wrong_in={"n3": "collectives"}, crashes=[False, True])
    verdict = slurm.accept(site)
    assert found(verdict) == [("wrong_answer", "wrong_answer", ["n3"])]
    assert [node for node, given in verdict["nodes"].items() if given != "pass"] == ["n3"]


def test_a_partners_own_speed_counts(cluster, slurm, site):
    cluster.slow = {("matmul", "n8", "cuda:0"): 0.7}
    slurm.accept(site)
    cluster.slow = {("matmul", "n5", "cuda:0"): 0.4}
    assert found(slurm.accept(site, "--retest")) == [("slow", "matmul", ["n5"])]


def test_weak_scaling_is_judged_beyond_the_published_size(site):
    slurm = AcceptingSlurm(faulty(Simulation(leaves=5), slow={"scaling": 0.1}))
    assert found(slurm.accept(site, "")) == [("slow", "weak_scaling", [])]


@pytest.mark.parametrize(
    "check", ["all_gather", "reduce_scatter", "all_to_all", "training", "device_to_host"]
)
def test_a_speed_with_no_published_figure_is_judged(cluster, slurm, site, check):
    cluster.slow = {check: 0.02}
    assert [item[:2] for item in found(slurm.accept(site, ""))] == [("slow", check)]


@pytest.mark.parametrize("count", [1, 8])
def test_another_gpu_than_the_configs_fails(cluster, slurm, site, count):
    cluster.facts = {(node, f"cuda:{n}"): A100 for node in cluster.nodes[:count] for n in range(8)}
    assert found(slurm.accept(site)) == [
        ("mismatch", "inventory", [node]) for node in cluster.nodes[:count]
    ]


def test_the_sites_matmul_figure_reaches_the_burn_in(cluster, slurm, install):
    site = install(**SETTINGS | {"gpu_type": "h100-nvl"}, acceptance={"expect": {"matmul": 730}})
    name = {"device": "NVIDIA H100 NVL"}
    cluster.facts = {(node, f"cuda:{n}"): name for node in cluster.nodes for n in range(8)}
    cluster.slow = {"burn_in": 0.5}
    assert found(slurm.accept(site, "--level burn-in")) == [("slow", "burn_in", cluster.nodes)]


def test_a_misspelt_section_is_refused(slurm, install):
    site = install(**SETTINGS, acceptance={"expected": {"storage_write": 20}})
    assert "'expect'" in slurm.call(site, "accept", code=1).err and not slurm.jobs


def test_set_does_not_hide_a_fault_and_every_format_names_it(cluster, slurm, site, install):
    cluster.links = {("n2", 5): 0.1}
    assert slurm.accept(site)["nodes"]["n2"] == "fail"
    weakened = "--level quick --set rails=1 --set matmul_seconds=60"
    assert slurm.accept(site, weakened)["nodes"]["n2"] == "fail"
    assert partition_verdict(slurm, site) == "fail"
    fresh = install("fresh", **SETTINGS)
    answer = slurm.call(fresh, f"accept {weakened} --junit j.xml -o page.html", code=0)
    assert answer.out.splitlines()[-1].startswith(
        "PASS, with a narrower claim: the tests ran with rails=1."
    )
    assert all(
        "ran with rails=1" in (fresh.dir / name).read_text() for name in ("j.xml", "page.html")
    )
    assert exported(slurm, fresh).by("by", "accept_narrowed") == {"set": 1}


def test_other_sizes_keep_a_limit(cluster, slurm, site):
    cluster.slow = {"memory_bandwidth": 0.3}
    assert slurm.accept(site, "--level quick --set copy_mb=1000")["verdict"] == "fail"


def test_a_stray_variable_does_not_halve_the_gpus(slurm, site):
    slurm.call(site, "accept --level quick", code=0, env={"GPUS_PER_NODE": "1"})
    assert all("--gpus-per-node=8" in job.script for job in slurm.jobs)


def test_a_majority_that_lacks_ports_fails(cluster, slurm, site):
    cluster.facts = {node: {"ports up": "4"} for node in cluster.nodes[:5]}
    assert found(slurm.accept(site)) == [
        ("mismatch", "inventory", [node]) for node in cluster.nodes[:5]
    ]


def test_a_nodelist_does_not_clear_the_partition(cluster, slurm, site):
    cluster.slow = {"wide": 0.3}
    slurm.accept(site)
    assert slurm.accept(site, "--level quick --nodelist n1,n2")["narrowed"].keys() == {"nodes"}
    assert partition_verdict(slurm, site) == "fail"


def test_a_retest_does_not_forget_the_partitions_failure(cluster, slurm, site):
    cluster.slow = {("matmul", "n3", "cuda:0"): 0.5}
    slurm.accept(site)
    assert slurm.accept(site, "--level quick --nodelist n7,n8")["verdict"] == "pass"
    assert found(slurm.accept(site, "--retest --partition gpu")) == [("slow", "matmul", ["n3"])]


@pytest.mark.parametrize("sent_before", [1, 4, 7])
def test_a_resume_beside_a_live_launcher_doubles_no_job(cluster, slurm, site, sent_before):
    cluster.wrong_in = dict.fromkeys(cluster.nodes, "nodes")

    def resume_once():
        if len(slurm.jobs) == sent_before:
            slurm.before_sending = lambda: None
            slurm.call(site, "accept --resume")

    slurm.before_sending = resume_once
    assert set(slurm.accept(site)["nodes"].values()) == {"fail"}
    assert (
        sorted(node for job in slurm.jobs for node in nodes_in(job.script, "nodelist"))
        == cluster.nodes
    )


def test_a_run_that_tests_nothing_changes_no_status(cluster, slurm, site):
    slurm.accept(site)
    before = exported(slurm, site)
    cluster.unavailable = dict.fromkeys(cluster.nodes, BUSY)
    assert slurm.accept(site)["verdict"] == "inconclusive"
    after = exported(slurm, site)
    for name in ("accept_verdict", "accept_node_verdict", "accept_switch_verdict"):
        assert after.named(name) == before.named(name) != []


def test_a_fault_that_an_interrupted_acceptance_measured_still_counts(cluster, slurm, site):
    slurm.accept(site)
    cluster.wrong_in = {"n3": "burn-in"}

    def kill_after_the_burn_in():
        if slurm.ran[-1][0] == "burn-in":
            raise Killed

    slurm.before_sending = kill_after_the_burn_in
    assert slurm.call(site, "accept --level burn-in") is None
    slurm.before_sending = lambda: None
    assert exported(slurm, site).by("node", "accept_node_verdict", verdict="fail") == {"n3": 1}
    assert slurm.accept(site)["nodes"]["n3"] == "fail"
    cluster.wrong_in = {}
    assert slurm.accept(site, "--duration 10m")["nodes"]["n3"] == "fail"
    verdict = slurm.accept(site, "--level burn-in")
    assert verdict["verdict"] == "pass" and "GPU-n3-1" in verdict["findings"][0]["message"]


def test_a_lower_limit_clears_a_failure_only_by_judging_again(cluster, slurm, site):
    cluster.slow = {("host_to_device", "n3", "cuda:0"): 0.84}
    slurm.accept(site)
    site.config.write_text(
        site.config.read_text() + "acceptance: {tolerance: {host_to_device: 25%}}\n"
    )
    assert slurm.accept(site, "--retest")["nodes"]["n3"] == "fail"
    [finding] = slurm.accept(site)["findings"]
    assert "judge again with --resume" in finding["action"]
    assert slurm.accept(site, "--resume")["reasons"] == {
        "n3": "it has not run the collectives stage"
    }
    verdict = slurm.accept(site, "--retest")
    assert (verdict["verdict"], list(verdict["narrowed"])) == ("pass", ["tolerance"])


def test_a_pass_clears_a_jobs_alert_and_a_smaller_or_older_one_does_not(cluster, slurm, site):
    def slow_training_job():
        ranks = [{"rank": n, "host": f"n{n // 4 + 1}", "device": f"cuda:{n % 4}"} for n in range(8)]
        with slurm.installed():
            recorded_run(site, 60_000, speeds=[1] * 7 + [0.5], start={"ranks": ranks})
        slurm.sleep(100)

    def open_faults():
        return list(exported(slurm, site).by("node", "open_fault_timestamp_seconds"))

    def history_of(node):
        nodes = json.loads(slurm.call(site, "history --json").out)["nodes"]
        return next((item["status"], item["accept"]) for item in nodes if item["node"] == node)

    slurm.accept(site)
    slow_training_job()
    assert open_faults() == ["n2"]
    for flags in (
        "--resume",
        "--level smoke",
        "--level quick --nodelist n3,n4",
        "--level quick --set matmul_seconds=1",
    ):
        assert slurm.accept(site, flags)["verdict"] == "pass" and open_faults() == ["n2"]
    cluster.slow = {("matmul", "n2", "cuda:3"): 0.5}
    slurm.accept(site)
    assert open_faults() == ["n2"] and history_of("n2") == ("faulty", "fail")
    assert "Failed `accept`, and not cleared by a retest: n2." in slurm.call(site, "report").out
    cluster.slow = {}
    slurm.accept(site, "--retest")
    assert open_faults() == [] and history_of("n2")[1] == "pass"
    assert "passed when retested" in slurm.call(site, "report").out

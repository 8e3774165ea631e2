"""The storage stage's verdicts: the real leader and judge, on simulated file systems."""

import errno
import json
from dataclasses import replace

import pytest

from llmb_run.accept.evidence import Contract, JobEvidence
from llmb_run.checks.storage.turns import take_turns
from llmb_run.contract.errors import UserError
from llmb_run.schedulers.base import Unavailable
from llmb_run.topology.hostlist import compress
from llmb_run.topology.storage_tiers import StorageRates, needed_for, tiers_reached
from support.accepting import SETTINGS, AcceptingSlurm
from support.clusters import Simulation
from support.storage import PARAMS, FileSystems

WRITE, READ = "storage_write_alone", "storage_read_alone"


def cluster_with(nodes=8, paths=("/fs",), contract=None, **storage):
    cluster = Simulation(leaves=2, each=nodes // 2, devices=2)
    cluster.paths = list(paths)
    if contract:
        cluster.rules = replace(cluster.rules, contract=Contract(gpu="h100", storage=contract))
    vars(cluster.storage).update(storage)
    return cluster


def faults(judgement):
    return [
        (item.kind, compress(item.nodes), item.path)
        for item in judgement.findings
        if item.severity == "fail"
    ]


def test_healthy_file_systems_pass_and_are_described():
    judgement = cluster_with(paths=["/fs", "/raid"], local={"/raid"}).accept()
    assert (judgement.verdict, judgement.findings) == ("pass", [])
    shared, local = judgement.storage
    assert shared.startswith("/fs (lustre) is shared") and "tier `better`" in shared
    assert local.startswith("/raid (xfs) is local to each node")
    totals = {item.check: item.typical for item in judgement.checks if "total" in item.check}
    expected = {"storage_write_total": 25, "storage_read_total": 50}
    assert totals == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("nodes", [2, 8, 64])
@pytest.mark.parametrize("check", [WRITE, READ])
def test_a_slow_mount_is_named_until_it_is_repaired(nodes, check):
    cluster = cluster_with(nodes)
    cluster.slow = {(check, "n2"): 0.7}
    assert faults(cluster.accept()) == faults(cluster.retest()) == [("slow", "n2", "/fs")]
    cluster.slow = {}
    assert cluster.retest().verdict == "pass"


@pytest.mark.parametrize("seed", range(3))
def test_other_clients_traffic_gets_no_node_blamed(seed):
    cluster = cluster_with(12)
    cluster.storage = FileSystems(seed=seed)
    cluster.storage.noise = 0.4
    assert faults(cluster.accept()) == []


def test_a_lucky_turn_blames_nobody_and_a_disturbed_one_excuses_nobody():
    def slow_nodes(**turns):
        def turn(nodes):
            return {n: turns[n].pop(0) if len(turns[n]) > 1 else turns[n][0] for n in nodes}

        return [node for node, own in take_turns(list(turns), 1, turn).items() if own.is_slow]

    assert slow_nodes(n1=[0.86], n2=[1.27, 0.9], n3=[1.81, 0.9], n4=[2.58, 0.9]) == []
    assert slow_nodes(n1=[0.53, 0.62, 0.51, 0.44, 0.6], n2=[0.41, 0.35, 0.4, 0.31, 0.38]) == []
    assert slow_nodes(n1=[1, 0.3, 1], n2=[0.7]) == ["n2"]


def test_many_slow_mounts_do_not_excuse_each_other():
    cluster = cluster_with(32)
    cluster.slow = {(WRITE, f"n{number}"): 0.6 for number in range(1, 15)}
    assert compress(cluster.accept().nodes_with("fail")) == "n[1-14]"
    cluster.unavailable = dict.fromkeys(cluster.nodes[14:], Unavailable("busy", ""))
    assert compress(cluster.retest().nodes_with("fail")) == "n[1-14]"


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (errno.ENOENT, "error", "is missing"),
        (errno.ESTALE, "error", "Stale file handle"),
        (errno.EROFS, "error", "Read-only"),
        ("hung", "error", "has hung"),
        ("unmounted", "error", "xfs at /, where the others have lustre at /fs"),
        ("misreads", "wrong_answer", "that n2 had written"),
        ("miswrites", "wrong_answer", "gave back wrong data"),
    ],
)
def test_a_broken_mount_is_named_and_its_neighbours_are_not(fault, kind, words):
    cluster = cluster_with(paths=["/fs", "/other"], faults={("n3", "/fs"): fault})
    judgement = cluster.accept()
    assert faults(judgement) == [(kind, "n3", "/fs")] and words in judgement.findings[0].message
    assert len(judgement.nodes_with("pass")) == 7
    cluster.storage.faults = {}
    assert cluster.retest().verdict == "pass"


def test_the_nodes_that_have_lost_a_mount_are_named_even_if_they_are_most():
    lost = dict.fromkeys(("n1", "n2", "n4"), "unmounted")
    assert [nodes for _, nodes, _ in faults(cluster_with(4, faults=lost).accept())] == [*lost]
    local = cluster_with(4, local={"/fs"}, faults={"n2": "unmounted"})
    assert faults(local.accept()) == [("error", "n2", "/fs")]


def test_a_file_system_that_hangs_for_all_is_the_one_fault():
    cluster = cluster_with()
    cluster.storage.faults = dict.fromkeys(cluster.nodes, "hung")
    judgement = cluster.accept()
    assert faults(judgement) == [("error", "", "/fs")] and not judgement.nodes_with("fail")
    cluster.storage.faults = {}
    assert cluster.retest().verdict == "pass"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (errno.ENOENT, "is missing"),
        (errno.EACCES, "denied"),
        (errno.ENOSPC, "is full"),
        (0, "free"),
    ],
)
def test_a_wrong_or_full_path_neither_passes_nor_blames(fault, words):
    cluster = cluster_with(free_gb=1e6 if fault else 1)
    cluster.storage.faults = dict.fromkeys(cluster.nodes, fault) if fault else {}
    judgement = cluster.accept()
    assert (judgement.verdict, faults(judgement)) == ("inconclusive", [])
    assert words in judgement.obstacles[0]


def test_the_total_is_held_to_the_contract():
    contract = {"/fs": {"write": 25, "read": 50}}
    assert cluster_with(contract=contract).accept().verdict == "pass"
    cluster = cluster_with(contract=contract, servers=0.8)
    judgement = cluster.accept()
    assert faults(judgement) == [("slow", "", "/fs")] * 2 and not judgement.nodes_with("fail")
    assert "acceptance.contract.storage" in judgement.findings[0].message
    assert cluster.retest().verdict == "fail"
    cluster.storage.servers = 1
    assert cluster.retest().verdict == "pass"


def test_a_slow_node_explains_its_share_of_the_total():
    cluster = cluster_with(4, contract={"/fs": {"write": 20}})
    cluster.slow = {(WRITE, "n2"): 0.3}
    assert faults(cluster.accept()) == [("slow", "n2", "/fs")]
    cluster.slow = {}
    assert cluster.retest().verdict == "pass" and len(cluster.steps[-1].groups) == 4


def test_a_promised_file_system_that_is_mounted_nowhere_does_not_pass():
    judgement = cluster_with(contract={"/fs": {"read": 1}}, local={"/fs"}).accept()
    assert judgement.verdict == "inconclusive" and "is local" in judgement.obstacles[0]


def test_it_is_bounded_in_time_and_space_at_any_size():
    storage = FileSystems(lambda check, node: 0.5 if node.endswith("7") else 1)
    storage.free_gb = 8000
    params = PARAMS | {"path": "/fs", "meeting_size": 1024}
    storage.test([f"n{n}" for n in range(1024)], params, 8, JobEvidence("1"))
    assert storage.most_gb <= 2000 and storage.seconds < 720


def test_by_itself_the_workload_flags_faults_and_refuses_to_skip_a_path():
    storage = FileSystems(lambda *part: 0.6 if part == (READ, "n2") else 1)
    storage.faults = {"n4": "hung"}
    storage.import_s = 45
    job, nodes = JobEvidence("1"), ["n1", "n2", "n3", "n4"]
    params = PARAMS | {"path": "/fs", "meeting_size": 0}
    storage.test(nodes, params, 8, job)
    assert [(item.severity, item.check, item.nodes) for item in job.findings] == [
        ("fail", "storage_mount", ["n4"]),
        ("fail", READ, ["n2"]),
        ("warn", "cold_import", nodes),
    ]
    storage.faults = dict.fromkeys(nodes, errno.ENOENT)
    with pytest.raises(UserError, match="/fs is missing"):
        storage.test(nodes, params, 8, job)


def test_the_tiers_are_nvidias():
    assert [needed_for(1, nodes) for nodes in (1, 32, 128, 256)] == [
        (8, 4),
        (40, 20),
        (160, 80),
        (320, 160),
    ]
    best_node = StorageRates(40, 20)
    totals = [(125, 62), (125, 61), (39, 62), (15, 6)]
    assert [tiers_reached(best_node, StorageRates(*own), 32) for own in totals] == [3, 2, 1, 0]
    assert tiers_reached(StorageRates(7, 20), StorageRates(125, 62), 32) == 1


def test_over_days_through_the_command(install):
    contract = {"storage": {"/fs/": {"write": "20 GB/s"}}}
    site = install(**SETTINGS, acceptance={"contract": contract})
    slurm = AcceptingSlurm(Simulation(leaves=2, each=2))

    def planned(flags):
        return json.loads(slurm.call(site, f"accept --dry-run --json {flags}").out)["paths"]

    assert planned("") == [str(site.dir), "/fs"] and planned("--level quick") == []
    assert planned("--path data --path /fs//") == [str(site.dir / "data"), "/fs"]
    assert "no colon" in slurm.call(site, "accept --path host:/export").err

    slurm.cluster.storage.faults = {("n3", "/old fs"): "hung"}
    assert "no space" in slurm.call(site, "accept --path '/old fs'").err
    slurm.cluster.storage.faults = {("n3", "/old"): "hung"}
    [finding] = slurm.accept(site, "--level quick --path /old")["findings"]
    assert "--path /old" in finding["reproduce"] and finding["confirm"].endswith("df -T /old")
    script = next(site.dir.glob("workloads/microbenchmark_storage/**/*.sbatch")).read_text()
    assert "/old:/old," in script
    assert "--path differs" in slurm.call(site, "accept --retest --path /fs").err
    # A test of another path does not clear it. Only that path's, or its removal from all nodes.
    assert slurm.accept(site, "--level quick --path /fs")["nodes"]["n3"] == "fail"
    slurm.cluster.storage.faults = {(node, "/old"): errno.ENOENT for node in slurm.cluster.nodes}
    assert slurm.accept(site, "--level quick --path /old")["verdict"] == "inconclusive"
    assert slurm.accept(site, "--level quick --path /fs")["verdict"] == "pass"
    page = max(site.dir.glob("acceptance/*/report.html"), key=lambda path: path.stat().st_mtime)
    assert "/fs (lustre) is shared" in page.read_text() and "/fs write 20 GB/s" in page.read_text()

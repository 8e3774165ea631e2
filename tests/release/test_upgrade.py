"""Records in older formats that the stored releases happen not to contain."""

import json

import pytest

from llmb_run.accept.record import GivenUp
from llmb_run.contract.errors import UserError
from llmb_run.contract.records.events import EventWriter, stream_events
from llmb_run.contract.records.hang import Hang
from llmb_run.runs import records
from llmb_run.runs.logs.reading import hang_in
from llmb_run.runs.result_file import check_replaceable, read_result
from llmb_run.schedulers.base import Unavailable

RANKS = [{"rank": rank, "host": f"n{rank}", "device": "cpu"} for rank in range(4)]
NODE_CHECKS = {
    "matmul_tflops": [700, 350, 700, 700],
    "all_reduce": [{"bytes": 1024, "busbw_gb_per_s": 4, "time_s": 1e-5}],
    "pairs": [{"nodes": ["n0", "n3"], "gb_per_s": 20}],
    "slow_nodes": ["n1", "n2"],
    "slow_links": [["n0", "n3"]],
}


def store(path, **fields):
    path.write_text(json.dumps({"schema_version": 1, **fields}))
    return path


def store_result(folder, **fields):
    return store(folder / "result.json", valid=True, step_time_s={}, ranks=RANKS, **fields)


def test_node_checks_become_measurements_and_findings(tmp_path):
    path = store_result(tmp_path, slow_ranks=[1], node_checks=NODE_CHECKS)
    before = path.read_bytes()
    result = read_result(tmp_path)
    assert [(item.name, item.value, item.labels) for item in result.measurements][1::2] == [
        ("matmul", 350, {"node": "n1", "device": "cpu:0"}),
        ("matmul", 700, {"node": "n3", "device": "cpu:0"}),
        ("pair_bandwidth", 20, {"node": "n0", "peer": "n3"}),
    ]
    assert [(item.severity, item.part, item.nodes) for item in result.findings] == [
        ("fail", "device", ["n1"]),
        ("fail", "link", ["n2"]),
        ("fail", "link", ["n0", "n3"]),
    ]
    check_replaceable(tmp_path)  # the field is not taken for a later release's
    assert path.read_bytes() == before


def test_a_slow_rank_that_was_stored_as_a_warning_fails(tmp_path):
    store_result(tmp_path, slow_ranks=[1])
    [finding] = read_result(tmp_path).findings
    store_result(tmp_path, slow_ranks=[1], findings=[vars(finding) | {"severity": "warn"}])
    assert read_result(tmp_path).findings == [finding] and finding.severity == "fail"


@pytest.mark.parametrize("fields", [{"findings": [1]}, {"environment": []}, {"slow_ranks": 1}])
def test_a_record_that_cannot_be_upgraded_is_damaged(tmp_path, fields):
    store_result(tmp_path, **fields)
    with pytest.raises(UserError, match=r"result\.json is damaged"):
        read_result(tmp_path)


def test_a_nodes_state_gets_its_kind(tmp_path):
    texts = {"n1": "down: Not responding", "n2": "busy", "n3": "downtown: moved"}
    skipped = records.load(store(tmp_path / "given-up-12.json", skipped=texts), GivenUp).skipped
    assert skipped == {
        "n1": Unavailable("down", "Not responding"),
        "n2": Unavailable("busy"),
        "n3": Unavailable("other", "downtown: moved"),
    }
    assert {node: str(reason) for node, reason in skipped.items()} == texts


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"reason": "the check took over hang_timeout_s=4"}, "timeout"),
        ({"reason": "the job was stopped"}, "stopped"),
        ({"reason": "the check raised OSError"}, None),
        # Today's events say their kind, so a check's own words cannot be mistaken for ours.
        ({"reason": "the check took over the port", "kind": None}, None),
    ],
)
def test_a_checks_failure_gets_its_kind(tmp_path, fields, kind):
    EventWriter(tmp_path, node_rank=0).append("end", status="failed", **fields)
    assert [event.get("kind") for event in stream_events(tmp_path)] == [kind]


def test_a_hang_is_found_with_or_without_its_mark(tmp_path):
    log = tmp_path / "job.out"
    reason = "step 5 took over 9 s: rank 3 on n2, rank 4 on n3 hangs"
    log.write_text(f"step 4\n3: ERROR: {reason}\n")
    assert hang_in(log) == Hang(reason, ["n2", "n3"])
    reworded = Hang("any other words", ["n7"])
    log.write_text(f"ERROR: any other words\n3: {reworded.as_line()}\n")
    assert hang_in(log) == reworded
    log.write_text("ERROR: step 5 took over 9 s: all ranks wait for a transfer\n")
    assert hang_in(log) is None

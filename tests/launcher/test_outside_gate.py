"""How outside recipes' results reach the gate, the report and archives."""

import json
import tarfile
from pathlib import Path

import pytest
import zstandard

from llmb_run.contract.records.result import Result, StepTimes
from llmb_run.contract.records.result_block import result_block
from support.outside_output import (
    MIB,
    megatron_log,
    nccl_table,
)
from support.outside_runs import NCCL, ended


@pytest.fixture
def site(install):
    return install()


def verdicts(site, code):
    called = site.call("compare --baseline base.json --json", code=code)
    return json.loads(called.out), called.err


@pytest.mark.slow
def test_the_gate_on_a_fabric(site):
    table = nccl_table()
    ended(site, table, batch="base", **NCCL)
    site.call("report --output base.json")
    changes = [
        (table.replace(" 20.00", " 68.14", 1).replace("76.78", "72.00"), 0, None),
        (nccl_table(gb_per_s=85), 3, "all_reduce_busbw"),
        (nccl_table(latency_us=23), 3, "all_reduce_latency"),
        (table.replace("76.78", "38.00"), 3, "all_reduce_midsize_busbw"),
        (nccl_table("all_gather"), 3, "all_reduce_latency"),
    ]
    for number, (log, code, metric) in enumerate(changes):
        ended(site, log, batch=f"night{number}", **NCCL)
        [verdict], _ = verdicts(site, code)
        assert metric is None or verdict["metric"] == metric
    [entry] = json.loads((site.dir / "base.json").read_text())["configurations"]
    by_hand = {name: entry[name] for name in ("workload", "model_size", "dtype", "scale")}
    by_hand["measurements"] = [
        {"name": "all_gather_busbw", "labels": {"bytes": 2 * MIB}, "mean": 60}
    ]
    site.write("hand.json", json.dumps({"configurations": [by_hand]}))
    assert "64.0% of the baseline" in site.call("compare --baseline hand.json", code=3).out
    site.call("report --baseline base.json --output page.html", code=None)
    assert "all_gather_busbw" in (site.dir / "page.html").read_text()


@pytest.mark.slow
def test_the_gate_names_every_job_that_completed_with_no_result(site):
    info = {"workload": "microbenchmark_system_info", "framework": "host-megatron_bridge"}
    ended(site, "lscpu\n", batch="a", **info)
    ended(site, megatron_log(), batch="b")
    site.call("report --output base.json")
    ended(site, megatron_log(), batch="c")
    assert "completed with no result: job 1 (microbenchmark_system_info" in verdicts(site, 0)[1]
    ended(site, "lscpu\n", batch="d", **info)
    found, said = verdicts(site, 3)
    assert found[1]["reason"] == "job 4 completed with no result to judge" and "job 1" not in said


@pytest.mark.slow
def test_an_archive_has_the_results_and_not_the_generated_prompts(site):
    files = {"dataset_1000_1000_64.txt": "prompts", "other.txt": "kept"}
    ended(site, nccl_table(), files, **NCCL)
    site.call("archive --output runs.tar.zst")
    with (
        zstandard.open(site.dir / "runs.tar.zst") as stream,
        tarfile.open(fileobj=stream, mode="r|") as tar,
    ):
        assert {Path(member.name).name for member in tar} & files.keys() == {"other.txt"}
    ended(site, nccl_table(gb_per_s=50), batch="later", **NCCL)
    assert "all_reduce_busbw" in site.call("compare --baseline runs.tar.zst", code=3).out


def test_the_result_block_has_rates_without_a_step_time_and_data_warnings():
    data = {"warnings": ["Tools were left out."]}
    result = Result(valid=True, step_time_s=StepTimes(), tokens_per_s=2100, data=data)
    block = result_block("x", result, {})
    assert "2,100.00 tokens/s" in block and "Data warning:       Tools were left out." in block

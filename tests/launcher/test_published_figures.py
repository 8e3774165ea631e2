"""NVIDIA's recipes against the figures that NVIDIA publishes."""

import csv
import io
import json
from dataclasses import astuple

import pytest

from llmb_run import api
from llmb_run.jobs.tracking import finalise
from llmb_run.recipes.published.table import published_rows
from llmb_run.runs.run import Status
from support.bridge_runs import NAME, PUBLISHED, bridge_run
from support.recipes import recorded_run


@pytest.fixture
def site(install):
    return install()


def judged(site, code, flags=""):
    return json.loads(site.call(f"compare --baseline published --json {flags}", code=code).out)


def shown(site, archive=""):
    return json.loads(site.call(f"report {archive} --json").out)["published"]


def test_the_table_has_one_row_for_each_setting_and_is_consistent():
    rows = published_rows()
    assert len({astuple(row)[:-2] for row in rows}) == len(rows) == 233
    # The matching relies on a model having the same FLOPs for each token throughout a release.
    flops = {}
    for row in rows:
        ratio = row.tflops_per_device / row.tokens_per_s_per_device
        assert ratio == pytest.approx(
            flops.setdefault((row.release, row.task, row.model), ratio), rel=0.035
        )


@pytest.mark.parametrize(
    ("share", "verdict"), [(1, "pass"), (0.98, "pass"), (0.955, "inconclusive"), (0.9, "fail")]
)
def test_a_match_is_judged_at_95_percent(site, share, verdict):
    bridge_run(site, share)
    [found] = judged(site, 0 if verdict == "pass" else 3)
    assert (found["verdict"], found["baseline"]) == (verdict, PUBLISHED)
    [figure] = shown(site)
    assert figure["ratio"] == found["ratio"] == pytest.approx(share, abs=1e-3)
    assert (figure["row"]["release"], figure["differences"]) == ("26.06.01", [])


@pytest.mark.parametrize(
    "how",
    [
        {"summary": None, "image": None},
        {"name": "pretrain_qwen3_30b_a3b_fp8_mx_gpus8_gb300"},
        {"env": {"NCCL_DEBUG": "WARN"}},
    ],
    ids=["name-and-recipe", "log-and-script", "variables"],
)
def test_either_source_of_the_settings_gives_a_match(site, how):
    bridge_run(site, **how)
    assert judged(site, 0)[0]["verdict"] == "pass"


@pytest.mark.parametrize(
    ("how", "difference"),
    [
        ({"image": "/images/nvidia+nemo+25.11.sqsh"}, "release 25.11, not 26.08"),
        ({"image": "/images/nvidia+nemo+26.06.01-patched.sqsh"}, "release unknown"),
        ({"image": None, "env": {"RUN_CONF_IMAGE": "/my.sqsh"}}, "release unknown"),
        ({"image": None, "settings": {}}, "release unknown"),
        ({"gpu_type": "h200", "share": 0.9}, "device h200, not"),
        ({"summary": {"fp8_recipe": "'tensorwise'"}}, "precision FP8, not MXFP8"),
        ({"summary": None, "name": NAME.replace("fp8_mx", "fp8_cs")}, "precision FP8, not MXFP8"),
        ({"summary": {"fp8_recipe": None}}, "precision FP8 with delayed scaling"),
        ({"scale": 16}, "scale 16, not 8"),
        # Here the job's name still has the published layout.
        ({"summary": {"tensor_model_parallel_size": 2}}, "tp 2, not 1"),
        ({"summary": {"context_parallel_size": 2}}, "cp 2, not 1"),
        ({"summary": {"virtual_pipeline_model_parallel_size": 4}}, "vp 4, not 1"),
        ({"summary": {"expert_model_parallel_size": None}}, "ep 1, not 8"),
        ({"summary": {"use_megatron_fsdp": True}}, "fsdp 1, not 0"),
        ({"summary": {"sequence_length": 2048}}, "seq_len 2048, not 4096"),
        ({"summary": None, "name": NAME.replace("mbs8", "mbs4")}, "micro_batch_size 4, not 8"),
        ({"summary": None, "name": "experiment"}, "layout unknown"),
        ({"summary": None, "env": {"LLMB_MBRIDGE_EXTRA_ARGS": "-tp 2"}}, "layout unknown"),
        ({"batch": 1024}, "global_batch_size 1024, not 512"),
        ({"flops": 0.5}, "50% of the FLOPs"),
        ({"proxy": True}, "a proxy of the model"),
        ({"framework": "nemo2"}, "framework nemo2"),
    ],
)
def test_anything_else_shows_the_nearest_row_and_never_passes(site, how, difference):
    bridge_run(site, **{"share": 1.1} | how)
    [verdict] = judged(site, 3)
    assert (verdict["verdict"], verdict["ratio"]) == ("inconclusive", None)
    assert difference in verdict["reason"] and "the nearest is" in verdict["reason"]
    [figure] = shown(site)
    assert figure["ratio"] is None and figure["row"]["model"] == "Qwen3_30B_a3B"


def test_each_release_has_its_own_figure(site):
    """The two are one configuration, since a recipe's update changes no parameter."""
    bridge_run(site, 0.7, image="nvcr.io#nvidia/nemo:26.04.01", batch_id="old")
    assert judged(site, 0)[0]["baseline"] == 729
    bridge_run(site, 0.7, batch_id="new")
    assert [(item["verdict"], item["baseline"]) for item in judged(site, 3)] == [
        ("fail", PUBLISHED)
    ]
    assert [item["verdict"] for item in judged(site, 3, "--all-runs")] == ["pass", "fail"]
    assert [item["row"]["tflops_per_device"] for item in shown(site)] == [729, PUBLISHED]


def test_a_match_does_not_stand_in_for_other_runs(site):
    bridge_run(site)
    bridge_run(
        site, overrides={"tp": 2}, params={"tp": 2}, summary={"tensor_model_parallel_size": 2}
    )
    bridge_run(site, workload="pretrain_llama3.1", model_size="8b")
    first, second, third = judged(site, 3)
    assert (first["verdict"], second["verdict"]) == ("pass", "inconclusive")
    assert third["reason"] == "NVIDIA publishes no figure for this model"


def test_the_gates_other_rules_apply(site):
    bridge_run(site, batch_id="a", submitted_at=1e9)
    assert "--max-age" in judged(site, 3, "--max-age 1h")[0]["reason"]
    failed = bridge_run(site, batch_id="b")
    failed.log.write_text("CUDA error\n")
    failed.status = Status("FAILED", failed.record.job_id, 60)
    failed.remember_status()
    finalise(failed, True, print)
    assert judged(site, 3)[0]["verdict"] == "fail"
    bridge_run(site, batch_id="c")
    judged(site, 0)
    (bridge_run(site, batch_id="d").dir / "run.json").write_text("{")
    assert "cannot be read" in judged(site, 3)[0]["reason"]


def test_the_bundled_trainer_is_never_held_to_them(site):
    recorded_run(
        site, 60_000, workload="pretrain_llama3.1", model_size="70b", scale=64, dtype="fp8"
    )
    assert shown(site) == [] and "published" not in site.call("report").out
    assert (
        "only to its own training recipes" in site.call("compare --baseline published", code=1).err
    )
    bridge_run(site)
    answer = site.call("compare --baseline published")
    assert "1 of 1 pass" in answer.out and "pretrain_llama3.1_70b" in answer.err


def test_every_way_in_and_out(site):
    bridge_run(site, 0.99)
    site.call("archive -o runs.tar.zst")
    assert shown(site, "runs.tar.zst") == shown(site)
    site.call("compare runs.tar.zst --baseline published --junit out.xml")
    assert api.open_install(site.dir).compare("published").report.published[0].ratio < 1
    text = site.call("report --baseline published").out
    assert "PASS" in text and "1,029" in text and "0.990" in text and "xemplar" not in text
    [row] = csv.DictReader(io.StringIO(site.call("report --format csv").out))
    assert row["published_tflops_per_device"] == "1029"
    assert "pretrain_qwen3" in site.call("report --baseline published --format prometheus").out
    # Such a report is still a baseline, and a file can have that name.
    site.call("report --json -o published")
    assert "no run since" in site.call("compare --baseline ./published", code=3).out

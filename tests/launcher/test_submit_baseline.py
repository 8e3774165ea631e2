"""`submit --baseline` does a baseline's work again, though the defaults have changed since."""

import json
import os
import re
import shutil

import pytest
import yaml

from llmb_run.contract.records.events import EventWriter
from llmb_run.runs.store import Store
from support import WORKLOADS
from support.recipes import complete_runs, end_run, recipe
from support.releases import restore

KEY = "pretrain_llama3.1"
TINY = f"-w {KEY}_tiny -d fp32"
AGAIN = "--baseline base.json"
REFERENCE = {"workload": KEY, "model_size": "tiny", "dtype": "fp32", "scale": 1, "tokens_per_s": 9}


@pytest.fixture
def site(install, tmp_path, monkeypatch):
    """An install with a copy of a workload and an outside recipe, whose jobs never start."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, script in {"sbatch": "echo $$", "squeue": "", "sacct": "", "scontrol": ""}.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    shutil.copytree(WORKLOADS / KEY, tmp_path / "repo" / KEY)
    settings = recipe(tmp_path / "repo", "pretrain_out", proxy_scales=[4])
    return install(slurm={"gpu_partition": "gpu"}, gpus_per_node=2, **settings)


def change_defaults(site, **params):
    path = site.dir.parent / "repo" / KEY / "metadata.yaml"
    metadata = yaml.safe_load(path.read_text())
    size = metadata["sizes"]["tiny"]
    size["params"] = size.get("params", {}) | params
    size["resources"] = {"memory": "77G", "cpus_per_node": 12}
    path.write_text(yaml.safe_dump(metadata))


def work_of(records):
    fields = ("workload", "scale", "proxy", "params", "env", "resources")
    return sorted(
        json.dumps([getattr(record, name) for name in fields], sort_keys=True) for record in records
    )


def write_baseline(site, *changes):
    configurations = [REFERENCE | change for change in changes]
    site.write("base.json", json.dumps({"configurations": configurations}))


@pytest.mark.train
@pytest.mark.slow
@pytest.mark.parametrize("baseline", ["base.json", "base.tar.zst"])
def test_the_same_work_is_sent_after_the_defaults_have_changed(site, baseline):
    site.env["A_TOKEN"] = "made_up_2"
    for line in (
        f"{TINY} --scale 1,2",
        f"{TINY} --scale 2 --set batch_size=1 --env NCCL_ALGO=Tree --env A_TOKEN=made_up_1",
        f"{TINY} --scale 4 --set gradient_checkpointing=true --set exclusive=true",
        f"{TINY} --scale 4 --slurm-arg partition=old",
        f"{TINY} --scale 4 --slurm-arg partition=new",
        f"{TINY} --scale 4 --set cpus_per_node=4",
        "-w pretrain_out_1b --scale 4 --proxy --set mbs=2 --slurm-arg exclusive",
    ):
        site.call(f"submit {line}")
    before = complete_runs(site)
    site.call("report --output base.json")
    site.call("archive --output base.tar.zst")
    change_defaults(site, seq_len=48, global_batch_size=64, recompute_layers=1, strategy="ddp")
    assert site.plan(f"{TINY} --scale 1")[0]["params"]["seq_len"] == 48

    again = f"submit --baseline {baseline} -r 2"
    site.call(f"{again} --tag again")
    after = complete_runs(site)
    assert work_of(after) == work_of(before * 2)
    assert {record.tag for record in after} == {"again"}
    verdicts = json.loads(site.call(f"compare --baseline {baseline} --json", code=None).out)
    assert [verdict["ratio"] for verdict in verdicts] == [1] * len(before)
    assert "16 of 16 jobs are done" in site.call(f"{again} --resume").out


def use_h100s(site):
    config = yaml.safe_load(site.config.read_text())
    site.config.write_text(yaml.safe_dump(config | {"gpu_type": "h100", "gpus_per_node": 8}))


def ratios(site):
    verdicts = json.loads(site.call(f"compare {AGAIN} --json", code=None).out)
    return [verdict["ratio"] for verdict in verdicts]


@pytest.mark.train
@pytest.mark.slow
def test_a_baseline_of_the_release_keeps_its_layout(site, tmp_path):
    use_h100s(site)
    shutil.copy(
        restore("4e8338a", "baselines", tmp_path).dir / "large.json", site.dir / "base.json"
    )
    site.call(f"submit {AGAIN}")
    assert {record.params["pp"] for record in complete_runs(site)} == {1}
    assert ratios(site) == [1] * 4


@pytest.mark.train
def test_a_chosen_layout_is_sent_again_though_auto_would_now_choose_another(site):
    use_h100s(site)
    site.call(f"submit -w {KEY}_70b,{KEY}_405b -d bf16 --scale 128")
    site.call(f"submit -w {KEY}_8b -d bf16 --scale 8 --set seq_len=131072 --set layout=auto")
    before = complete_runs(site)
    site.call("report --output base.json")
    site.config.write_text(f"{site.config.read_text()}device_memory_gb: 141\n")
    site.call(f"submit {AGAIN}")
    assert len(complete_runs(site)) == len(before) and ratios(site) == [1, 1, 1]
    [today] = site.plan(f"-w {KEY}_70b -d bf16 --scale 128")
    assert today["params"] not in [record.params for record in before]


@pytest.mark.train
def test_a_baseline_knows_when_its_config_json_was_edited(site):
    shutil.copytree(WORKLOADS / "pretrain_custom", site.dir.parent / "repo/pretrain_custom")
    site.config.write_text(site.config.read_text().replace(KEY, "pretrain_custom"))
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 250}
    line = "submit -w pretrain_custom --scale 2 --set model=./config.json"
    site.write("config.json", json.dumps(config))
    site.call(line)
    complete_runs(site)
    site.call("report --output base.json")

    site.write("config.json", json.dumps(config | {"n_layer": 1}))
    assert "config.json has changed" in site.call(f"submit {AGAIN}", code=1).err
    site.call(line)
    complete_runs(site)
    assert "model_hash" in site.call(f"compare {AGAIN}", code=3).out
    site.write("config.json", json.dumps(config))
    site.call(f"submit {AGAIN}")
    complete_runs(site)
    assert 1 in ratios(site)


@pytest.mark.train
@pytest.mark.slow
def test_a_baseline_of_the_release_gets_no_newer_default(site, tmp_path):
    shutil.copy(restore("4e8338a", "baselines", tmp_path).dir / "tiny.json", site.dir / "base.json")
    change_defaults(site, recompute_layers=1, reshard_weights=False)

    site.call(f"submit {AGAIN}")
    assert [record.params["reshard_weights"] for record in complete_runs(site)] == [True, True]
    assert ratios(site) == [1, 1]


def test_a_hand_written_baseline_sets_only_what_it_names(site):
    write_baseline(site, {"dtype": "FP32", "params": {"Seq_Len": "32"}}, {"scale": 2})
    change_defaults(site, seq_len=48, weight_decay=0.5)
    params = [job["params"] for job in site.plan(AGAIN)]
    assert [(job["seq_len"], job["weight_decay"]) for job in params] == [(48, 0.5), (32, 0.5)]


@pytest.mark.train
def test_a_resume_tells_apart_what_differs_only_in_its_partition(site):
    write_baseline(site, {"resources": {"partition": "old"}}, {"resources": {"partition": "new"}})
    site.call(f"submit {AGAIN}")
    first, _ = Store(site.dir).load(pytest.fail).runs
    end_run(first, "FAILED")
    complete_runs(site)
    scripts = site.call(f"submit {AGAIN} --resume --show-script").out
    assert re.findall(r"--partition=(\w+)", scripts) == ["old"]


def test_flags_narrow_it_or_apply_to_it(site):
    write_baseline(site, {"params": {"seq_len": 32}}, {"scale": 2})
    assert [job["scale"] for job in site.plan(f"{AGAIN} -s tiny --scale 2 -r 2")] == [2, 2]
    done = site.call(f"submit {AGAIN} --dry-run --json --scale 1,8 -p --set seq_len=16")
    [job] = json.loads(done.out)
    assert job["profile"] and job["params"]["seq_len"] == 16
    assert "--scale 8 selects no" in done.err and "your flags change seq_len" in done.err
    assert "No configuration of" in site.call(f"submit {AGAIN} -d bf16", code=1).err
    for flag in ("-f jobs.txt", "--max-scale 2", "--min-scale", "--proxy"):
        assert "conflicts with --baseline" in site.call(f"submit {AGAIN} {flag}", code=1).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"workload": "pretrain_gone"}, "pretrain_gone"),
        ({"model_size": "huge"}, "huge"),
        ({"dtype": "fp4"}, "no dtype 'fp4'"),
        ({"params": {"seq_length": 8}}, "no parameter 'seq_length'"),
        ({"params": {"tp": 3}}, "tp=3"),
        ({"resources": {"nodes": 2}}, "it ran on 2 node(s)"),
        ({"resources": {"partiton": "a"}}, "partition"),
        ({"env": {"A_TOKEN": "***"}}, "needs the secret A_TOKEN"),
        ({"env": {"PATH": "***"}}, "PATH was a secret. List it"),
        ({"env": {"A B": "1"}}, "is not a variable name"),
    ],
)
def test_a_configuration_that_cannot_be_planned_is_named(site, change, message):
    write_baseline(site, {"scale": 2}, change)
    err = site.call(f"submit {AGAIN} --dry-run", code=1).err
    assert "base.json" in err and "configuration 2" in err and message in err
    assert [job["scale"] for job in site.plan(f"{AGAIN} --skip-invalid")] == [2]


def test_masked_secrets_are_read_afresh(site):
    outside = {"workload": "pretrain_out", "model_size": "1b", "dtype": "bf16"}
    write_baseline(site, outside | {"env": {"A": "http://a:***@b"}, "params": {"api_key": "***"}})
    line = f"submit {AGAIN} --show-script"
    assert "secret api_key. Give it with --set" in site.call(f"{line} --env A=1", code=1).err
    done = site.call(line, env={"A": "http://a:made_up@c", "API_KEY": "made_up"})
    assert "A was http://a:***@b in the baseline, and is http://a:***@c now" in done.err
    assert "made_up" not in done.out


@pytest.mark.train
def test_a_rerun_saves_as_the_baseline_did_so_that_its_saves_are_measured(site):
    site.call(f"submit {TINY} --scale 1 --set checkpoint_interval=4 --set restart_drill=true")
    site.call(f"submit {TINY} --scale 1")
    drill, _ = Store(site.dir).load(pytest.fail).runs
    EventWriter(drill.dir).append("checkpoint", step=4, bytes=9, save_s=1, stall_s=1)
    before = complete_runs(site)
    site.call("report --output base.json")
    site.call(f"submit {AGAIN}")
    assert work_of(complete_runs(site)) == work_of(before)

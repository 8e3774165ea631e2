"""Real jobs on the local scheduler."""

import contextlib
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from support import WORKLOADS, eventually, is_alive
from support.install import ANY_RANK_SPEED, events, losses, reach_step, sets, stopping_at
from support.ranks import launcher
from support.recipes import echo_recipe
from support.slowing import slowed
from support.warm import COLD

pytestmark = [pytest.mark.train, pytest.mark.slow]

LLAMA = "-w pretrain_llama3.1_tiny -d fp32"
ON_TWO = f"{LLAMA} --scale 2 {ANY_RANK_SPEED}"
ENDLESS = f"{ON_TWO} --set max_steps=100000"
ECHO = "-w probe_echo_1b --scale 1"


def test_a_profiled_job_leaves_the_promised_records(install):
    site = install(
        environment={"HF_TOKEN": "hf_made_up", "NCCL_DEBUG": "WARN"}, peak_tflops={"fp32": 1}
    )
    job = site.submit(
        f"-w finetune_granite -s tiny --dtype fp32 --scale 2 {ANY_RANK_SPEED} -p --wait", env=COLD
    )
    folder, result, steps = Path(job["run_dir"]), job["result"], events(job, "step")
    assert (job["state"], result["valid"], result["world_size"]) == ("COMPLETED", True, 2)
    timed = [step for step in steps if step["timed"]]
    assert [step["step"] for step in timed] == [3, 4, 5, 6, 7, 8]
    assert result["tokens_per_s"] == pytest.approx(
        sum(s["tokens"] for s in timed) / sum(s["step_time_s"] for s in timed)
    )
    assert result["mfu"] == result["tflops_per_device"] > 0
    assert result["environment"].items() >= {"HF_TOKEN": "***", "NCCL_DEBUG": "WARN"}.items()
    assert all(rank["cpus"] for rank in events(job, "start")[0]["ranks"])
    assert sum(result["step_breakdown_s"].values()) == pytest.approx(result["step_time_s"]["mean"])
    [trace] = site.json("jobs show 1")["traces"]
    names = [
        item.get("name") for item in json.loads(Path(trace["path"]).read_text())["traceEvents"]
    ]
    assert "aten::mm" in names
    top = trace["summary"]["top_operators"]
    assert len(top) == 10 and all(
        item["calls"] == names.count(item["name"]) for item in top if item["name"] == "aten::mm"
    )
    assert {item["name"] for item in top} <= set(names) and trace["summary"]["steps"] == 2
    config = yaml.safe_load((folder / "llmb-config_1.yaml").read_text())
    assert list(config) == [
        "job_info",
        "workload_info",
        "model_info",
        "cluster_info",
        "container_info",
        "job_config",
    ]
    assert "BENCHMARK RESULTS" in site.call("jobs log 1").out
    leaks = [p for p in site.dir.rglob("*") if p.is_file() and b"hf_made_up" in p.read_bytes()]
    assert leaks == [site.config]


def test_jobs_outlive_their_command_run_in_turn_and_keep_their_code(install, tmp_path):
    site = install(**echo_recipe(tmp_path / "repo"))
    site.run(f"submit {ECHO} -r 3 --env ECHO_SLEEP=1 --env ECHO_SAY=old")
    (tmp_path / "repo/probe_echo/train.py").write_text("raise SystemExit('new')")
    site.run("jobs cancel 2")
    assert "old" in site.run("jobs log -f 3").out
    first, second, third = (
        json.loads(path.read_text()) for path in sorted(site.dir.rglob("local-?.json"))
    )
    assert first["ended_at"] <= third["started_at"] and second["started_at"] is None
    assert [job["state"] for job in site.json("jobs")] == ["COMPLETED", "CANCELLED", "COMPLETED"]
    assert "the workload never started" in site.run("jobs wait 3", code=2).err


def test_after_a_reboot_a_running_job_is_not_running(install, tmp_path):
    site = install(**echo_recipe(tmp_path / "repo"))
    job = site.submit(f"{ECHO} --env ECHO_SLEEP=60")
    eventually(Path(job["run_dir"], "seen-0.json").exists)
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").samefile(job["run_dir"]):
                os.kill(int(process.name), signal.SIGKILL)
    assert site.finished(job, code=2)["state"] == "NODE_FAIL"


def test_cancel_saves_and_resume_continues_with_fresh_secrets(install):
    site = install()
    line = f"{ON_TWO} {sets(max_steps=30, checkpoint_interval=1000)}"
    job = site.submit(f"{line} --env MY_TOKEN=made_up")
    with stopping_at(job, 3):
        site.call("jobs cancel 1")
    assert site.finished(job, code=2)["state"] == "CANCELLED"
    stopped_at = len(losses(job))
    assert "needs the secret MY_TOKEN" in site.call("jobs resume 1", code=1).err
    [resumed] = site.json("jobs resume 1 --wait", env={"MY_TOKEN": "made_up"})
    assert resumed["run_dir"] == job["run_dir"]
    [recovery] = resumed["result"]["recoveries"]
    assert recovery["lost_steps"] == 0 and min(recovery["waiting"], recovery["loading"]) > 0
    assert events(job, "start")[-1]["first_step"] == stopped_at + 1 < 30
    assert losses(job) == pytest.approx(losses(site.submit(f"{line} --wait")), abs=1e-6)


@pytest.mark.parametrize(
    ("fault", "verdict"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "hangs")]
)
def test_a_dead_or_hung_rank_is_named_and_leaves_no_orphan(install, fault, verdict):
    site = install()
    job = site.submit(f"{ENDLESS} --set hang_timeout_s=3", env=COLD)
    ranks = reach_step(job, 5)
    os.kill(ranks[1]["pid"], fault)
    reason = site.finished(job, code=2)["result"]["invalid_reason"]
    assert f"rank 1 on {ranks[1]['host']} {verdict}" in reason
    assert not any(is_alive(rank["pid"]) for rank in ranks)
    if verdict == "hangs":
        trace = pickle.loads(Path(job["run_dir"], "flight_recorder/rank_0").read_bytes())
        assert trace["entries"][-1]["profiling_name"].startswith("gloo:")


# As under NCCL, the survivor neither notices the death nor heeds torchrun's TERM.
_DEAF = """
import os, signal, time
from llmb_run.train.entry import main
from llmb_run.train.workload import Workload

class Deaf(Workload):
    def run(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.world.barrier()
        if self.world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000)

main(Deaf)
"""


def test_the_others_do_not_wait_out_the_grace_period_for_a_dead_rank(install, tmp_path):
    site = install(**echo_recipe(tmp_path / "repo"))
    (tmp_path / "repo/probe_echo/train.py").write_text(_DEAF)
    job = site.submit("-w probe_echo_1b --scale 2 --set stop_grace_s=300 --wait", env=COLD, code=2)
    assert re.fullmatch(r"rank 1 on \S+ died", job["result"]["invalid_reason"])


# Rank 3 still answers the watchdog. Rank 2 waits for its experts, and the first stage for both.
_STUCK_IN_A_BLOCK = """
import time
from llmb_run.train.entry import main
from llmb_run.train.pretrain.task import Pretrain

class Stuck(Pretrain):
    def after_step(self, number, parallel):
        if self.world.rank == 3 and number == 4:
            hang = lambda *_: time.sleep(1000)
            parallel.blocks[0].HOOK

main(Stuck)
"""


@pytest.mark.parametrize(
    "hook",
    ["attention.register_forward_hook(hang)", "mlp.experts.activation_backward = hang"],
)
@pytest.mark.long
def test_a_rank_that_hangs_within_a_pipelines_stage_is_named(tmp_path, hook):
    shutil.copy(WORKLOADS / "pretrain_qwen3/metadata.yaml", tmp_path)
    (tmp_path / "train.py").write_text(_STUCK_IN_A_BLOCK.replace("HOOK", hook))
    flags = "--model_size=tiny --dtype=fp32 --pp=2 --ep=2 --hang_timeout_s=6 --output_dir=run"
    flags += " --slow_tolerance=0.99"
    command = [*launcher(4), "train.py", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and re.search(
        r"step 5 timed out after 6 s: rank 3 on \S+ hangs", done.stderr
    )


def test_an_evaluation_gives_way_to_the_checkpoint_of_a_job_that_must_stop(install):
    site = install()
    endless = sets(split="8,1,0", eval_interval=2, eval_iters=10**6, checkpoint_interval=10**6)
    job = site.submit(f"{ENDLESS} {endless}")
    reach_step(job, 2)
    site.run(f"jobs cancel {job['job_id']}")
    site.finished(job, code=2)
    assert Path(job["run_dir"], "checkpoints/step-3").is_dir()
    assert not events(job, "evaluation")


@pytest.mark.long
def test_the_time_limit(install):
    site = install()
    endless = sets(max_steps=10**6, time_limit="30s", checkpoint_interval=10**6)
    job = site.submit(f"{LLAMA} --scale 1 {endless}")
    with stopping_at(job, 1):
        pass  # until the warning, which comes 7.5 s before the limit
    job = site.finished(job, code=2)
    assert job["state"] == "TIMEOUT" and "time limit" in job["result"]["invalid_reason"]
    assert Path(job["run_dir"], f"checkpoints/step-{len(losses(job))}").is_dir()


@pytest.mark.parametrize("layout", ["strategy=ddp", "tp=2", "pp=2"])
@pytest.mark.alone
def test_a_slowed_rank_is_named(install, layout):
    site = install()
    job = site.submit(f"{LLAMA} --scale 2 --set {layout} --set max_steps=30")
    with slowed(reach_step(job, 1)[1]["pid"]):
        assert site.finished(job)["result"]["slow_ranks"] == [1]


@pytest.mark.alone
def test_the_gate_on_real_ranks(install):
    site, line = install(), f"{LLAMA} --scale 1 --set max_steps=80"
    site.submit(f"{line} --wait")
    site.call("report --output base.json")
    job = site.submit(line)
    with slowed(reach_step(job, 1)[0]["pid"], speed=2 / 3):
        site.finished(job)
    assert site.json("compare --baseline base.json", code=3)[0]["ratio"] < 0.95


def test_a_train_script_runs_under_plain_torchrun_with_the_original_flags(tmp_path):
    flags = (
        "--model_size tiny --dtype fp32 --use_qlora --no_fsdp --batch_size_per_device 2 "
        "--num_epochs 2 --num_examples 6 --slow_tolerance 0.99"
    )
    command = [
        *launcher(2),
        WORKLOADS / "finetune_granite/train.py",
        *flags.split(),
        "--output_dir",
        tmp_path,
    ]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "gloo (via DDP)" in out and "step 3/3" in out and "Goodput:" in out
    assert "bitsandbytes" in events(tmp_path, "start")[0]["versions"]


def test_a_full_disk_gives_a_clear_error_and_harms_no_record(install, tmp_path):
    small = tmp_path / "small"
    small.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", small]).returncode:
        pytest.skip("cannot mount a small file system")
    try:
        site = install(llmb_install=str(small))
        job = site.submit(f"{LLAMA} --scale 1 --set checkpoint_interval=2 --wait", code=2)
        assert "Cannot write" in job["result"]["invalid_reason"]
        subprocess.run(["cp", "/dev/zero", small / "filler"], capture_output=True)
        assert "No space left" in site.run(f"submit {LLAMA} --scale 1", code=2).err
        subprocess.run(["mount", "-o", "remount,ro", small], check=True)
        assert "Read-only" in site.run(f"submit {LLAMA} --scale 1", code=2).err
        assert site.json("jobs") == [job]
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)

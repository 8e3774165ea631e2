"""Real training across the nodes of a real Slurm."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import WORKLOADS, eventually, is_alive
from support.apptainer import empty_sandbox
from support.install import ANY_RANK_SPEED, Install, events, losses, reach_step, sets, stopping_at
from support.recipes import patched_workload
from support.slowing import held, slowed
from support.slurm import Cluster
from support.warm import COLD, cold_at_first

pytestmark = [pytest.mark.train, pytest.mark.slurm]

LLAMA = f"-w pretrain_llama3.1_tiny -d fp32 --scale 2 {ANY_RANK_SPEED}"
RESUMABLE = f"{LLAMA} {sets(tp=2, max_steps=40, checkpoint_interval=10)}"


@pytest.fixture(scope="module")
def uninterrupted(shared_cluster, tmp_path_factory):
    return Install(tmp_path_factory.mktemp("whole"), shared_cluster).submit(f"{RESUMABLE} --wait")


def test_tensor_parallel_across_two_nodes(uninterrupted):
    result = uninterrupted["result"]
    assert len(result["nodes"]) == 2 and result["loss"]["last"] < result["loss"]["first"]
    assert result["environment"]["MASTER_ADDR"] == result["nodes"][0]


def test_real_weights_learn_real_data_on_two_nodes(install, cluster, test_data):
    site = install(cluster=cluster)
    data = sets(
        dataset=test_data / "data/gsm8k/train.jsonl",
        max_steps=6,
        batching="unpadded",
        max_examples=4,
        batch_size=1,
        adapter="lora",
        learning_rate=0.003,
        slow_tolerance=0.99,
    )
    job = site.submit(f"-w finetune_qwen -s 135m --dtype fp32 --scale 2 {data} --wait")
    assert len(job["result"]["nodes"]) == 2
    assert sum(losses(job)[4:]) < 0.9 * sum(losses(job)[:2])
    assert f"{job['result']['tokens_per_s']:.0f}" in site.call("jobs").out


def test_the_main_job_compiled_on_two_nodes_has_eagers_losses(install, cluster, test_data):
    """On GSM8K's text as Megatron files, in bytes, for which the tiny vocabulary has room."""
    from llmb_run.train.finetune.random_model import byte_tokenizer

    site = install(cluster=cluster)
    rows = map(json.loads, (test_data / "data/gsm8k/train.jsonl").read_text().splitlines()[:500])
    texts = [json.dumps({"text": f"{row['question']}\n{row['answer']}"}) for row in rows]
    site.write("gsm8k.jsonl", "\n".join(texts))
    byte_tokenizer().save_pretrained(site.dir / "bytes")
    flags = ["--input=gsm8k.jsonl", "--tokenizer=./bytes", "--output-prefix=gsm8k"]
    build = [sys.executable, WORKLOADS / "pretrain_gpt3/build_tokens.py", *flags]
    subprocess.run(build, cwd=site.dir, check=True)
    settings = sets(dataset="./gsm8k", tp=2, recompute_layers=1, compile="[no,yes]")
    eager, compiled = site.json(f"submit {LLAMA} {settings} --wait")
    assert compiled["params"]["compile"] and len(compiled["result"]["nodes"]) == 2
    compiling_s = [job["result"]["time_breakdown_s"]["compiling"] for job in (eager, compiled)]
    assert compiling_s[0] == 0 and compiling_s[1] > events(compiled, "step")[0]["step_time_s"] / 2
    assert losses(compiled) == pytest.approx(losses(eager), abs=1e-4)
    assert losses(eager)[-1] < losses(eager)[0] - 0.5 and compiled["result"]["timed_steps"] == 8


@pytest.mark.mpi
@pytest.mark.long
def test_mpi_gives_the_losses_of_gloo(install, cluster):
    line = (
        "-w finetune_qwen_tiny -d fp32 --scale 2 --env BENCH_MAX_STEPS=4 --env BENCH_GRAD_ACCUM=2 "
        f"{ANY_RANK_SPEED} --wait"
    )
    expected = losses(install(cluster=cluster).submit(line))
    for starter in ("srun", "mpirun"):
        job = install(starter, cluster=cluster, mpi_launcher=starter).submit(
            f"{line} --set backend=mpi", env=COLD if starter == "srun" else {}
        )
        assert (job["result"]["backend"], len(job["result"]["nodes"])) == ("mpi", 2)
        assert events(job, "start")[0]["launched_at"]
        assert losses(job) == pytest.approx(expected, abs=1e-5) and len(expected) == 4


def test_the_warning_cancel_and_resume_lose_no_step(install, cluster, uninterrupted):
    site = install(cluster=cluster)
    job = site.submit(RESUMABLE, env=COLD)
    with stopping_at(job, 2):
        cluster.ask("scancel", "--batch", "--signal=USR1", job["job_id"])  # what --signal sends
    assert site.finished(job, code=2)["state"] == "TIMEOUT"
    [job] = site.json(f"jobs resume {job['job_id']}")
    with stopping_at(job, 1, attempt=2):
        cancelling = site.start(f"jobs cancel {job['job_id']}")
    site.wait(cancelling)
    assert site.finished(job, code=2)["state"] == "CANCELLED"
    site.json(f"jobs resume {job['job_id']} --wait")
    assert [step["step"] for step in events(job, "step")] == list(range(1, 41))
    assert losses(job) == pytest.approx(losses(uninterrupted), abs=1e-6)
    assert len(site.json("jobs")) == 1


# In the first attempt rank 0 looks slow after step 3, and confirming that would outlast KillWait.
SLOW_AT_FIRST = """
import os, time
from llmb_run.train import probe

def matmul_rate(device, dtype, size, seconds):
    time.sleep(4 * seconds)
    return 0.001 if os.environ["RANK"] == "0" else 1.0

if "SLURM_RESTART_COUNT" not in os.environ:
    probe.matmul_rate = matmul_rate
"""


@pytest.mark.long
def test_preemption_and_a_dead_node_requeue_the_job(install, uninterrupted, short_tmp):
    urgent = {
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "PartitionName": "urgent Nodes=ALL PriorityTier=9",
    }
    # The save must fit in KillWait, so it gets Slurm's default rather than the test cluster's 5 s.
    with Cluster(nodes=3, SlurmdTimeout=5, KillWait=30, **urgent) as cluster:
        workload = patched_workload(short_tmp / "repo", "pretrain_llama3.1", SLOW_AT_FIRST)
        site = install(cluster=cluster, **workload)
        cold, warm_up = cold_at_first(short_tmp)
        job = site.submit(RESUMABLE, env=cold)
        with stopping_at(job, 3):
            whole_cluster = ("--partition=urgent", "--nodes=3", "--exclusive")
            cluster.ask("sbatch", *whole_cluster, "--output=/dev/null", "--wrap=true")
        warm_up()
        cluster.start_now(job["job_id"])
        ranks = reach_step(job, 22, attempt=2)
        with held(ranks[1]["pid"]):
            cluster.control("stop", ranks[1]["host"])
        cluster.start_now(job["job_id"])
        result = site.finished(job)["result"]
    assert result["valid"]
    preempted, crashed = result["recoveries"]
    assert preempted["lost_steps"] == 0 and crashed["lost_steps"] > 0
    firsts = [start["first_step"] for start in events(job, "start")]
    log = Path(job["run_dir"], f"slurm-{job['job_id']}.out").read_text()
    assert firsts[0] == 1 and 3 < firsts[1] < firsts[2] and len(firsts) == 3, log
    assert losses(job) == pytest.approx(losses(uninterrupted), abs=1e-6)


def test_a_dead_rank_ends_the_job_which_does_not_loop(install, cluster):
    site = install(cluster=cluster)
    job = site.submit(f"{LLAMA} --set max_steps=100000", env=COLD)
    ranks = reach_step(job, 3)
    os.kill(ranks[1]["pid"], signal.SIGKILL)
    ended = site.finished(job, code=2)
    assert (
        ended["state"] == "FAILED"
        and f"rank 1 on {ranks[1]['host']} died" in ended["result"]["invalid_reason"]
    )
    eventually(lambda: not any(is_alive(rank["pid"]) for rank in ranks), 30)
    assert len(events(job, "start")) == 1


@pytest.mark.long
def test_a_pipeline_of_experts_is_killed_and_resumes(install, cluster):
    site = install(cluster=cluster)
    work = sets(max_steps=20, global_batch_size=4, batch_size=1, routing="learned")
    line = f"-w pretrain_qwen3_tiny -d fp32 {work}"
    job = site.submit(f"{line} --scale 2 {sets(pp=2, checkpoint_interval=4)} {ANY_RANK_SPEED}")
    ranks = reach_step(job, 9)
    os.kill(ranks[1]["pid"], signal.SIGKILL)
    reason = site.finished(job, code=2)["result"]["invalid_reason"]
    assert f"rank 1 on {ranks[1]['host']} died" in reason
    [resumed] = site.json(f"jobs resume {job['job_id']} --wait")
    assert resumed["result"]["valid"] and len(resumed["result"]["nodes"]) == 2
    assert events(job, "start")[-1]["first_step"] > 4
    alone = site.submit(f"{line} --scale 1 --wait")
    assert losses(job) == pytest.approx(losses(alone), abs=1e-5) and len(losses(job)) == 20


@pytest.mark.alone
def test_the_node_benchmark_names_a_slowed_node(install, cluster):
    site = install(cluster=cluster)
    job = site.submit(
        "-w microbenchmark_nodes --scale 4 "
        f"{sets(max_message_mb=1, pair_message_mb=1, iterations=4)}"
    )
    [start] = eventually(lambda: events(job, "start"), pause=0.02)
    with slowed(start["ranks"][2]["pid"], speed=0.4):
        result = site.finished(job)["result"]
    assert {node for finding in result["findings"] for node in finding["nodes"]} == {"n3"}
    names = [item["name"] for item in result["measurements"]]
    assert (names.count("matmul"), names.count("pair_bandwidth")) == (4, 6)
    *_, largest = (item for item in result["measurements"] if item["name"] == "all_reduce")
    assert largest["labels"] == {"bytes": 2**20} and largest["value"] > 0
    assert "--exclude n3" in site.call(f"jobs show {job['job_id']}").out


@pytest.mark.program("apptainer")
def test_two_nodes_train_in_an_apptainer_sandbox(install, cluster, short_tmp):
    sandbox = empty_sandbox(short_tmp, "LAYER=image")
    mounts = ["/usr", "/etc/alternatives", sys.prefix, sys.base_prefix]
    container = {
        "runtime": "apptainer",
        "image": str(sandbox),
        "python": sys.executable,
        "mounts": mounts,
    }
    site = install(cluster=cluster, container=container, environment={"LAYER": "$(config) two"})
    # As for an ordinary user: root in a container lacks capabilities that Apptainer would ask for.
    job = site.submit(f"{LLAMA} --wait", env={"APPTAINER_NO_PRIVS": "1"})
    assert (
        len(job["result"]["nodes"]) == 2
        and job["result"]["environment"]["LAYER"] == "$(config) two"
    )
    assert events(job, "start")[0]["launched_at"]
    assert "apptainer exec" in Path(job["run_dir"], "job.sbatch").read_text()
    assert json.loads(site.call("jobs --json").out)[0]["result"]["valid"]

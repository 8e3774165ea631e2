"""Recipes that bring their own stack, on a real Slurm."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from support.outside_output import megatron_log, nccl_table, rl_metrics
from support.recipes import recipe

pytestmark = pytest.mark.slurm

SLURM = {"account": "other", "gpu_partition": "gpu", "gpu_gres": 2}
NEMO = (
    'echo "Training epoch 0, iteration $i/49 | global_batch_size: 128 | reduced_train_loss: 7.5 | '
    'train_step_timing in s: $((i < 35 ? 9 : 2)).0 | TFLOPS_per_GPU: 494.5"'
)
BRIDGE = (
    'echo "Step Time : 2s GPU utilization: 494.5MODEL_TFLOP/s/GPU"; echo " iteration $i/ 49 | '
    "elapsed time per iteration (ms): 2000.0 | global batch size: 128 | lm loss: 7.5E+00 | grad "
    'norm: ${NORM:-1.0} |"'
)
# Leaves a test's output where the launcher that NVIDIA's nccl recipe generates does.
NCCL_LAUNCHER = """
logs=$LLMB_INSTALL/workloads/microbenchmark_nccl/experiments
logs+=/${SLURM_JOB_NAME}_container-nccl_${USER}_$SLURM_JOB_ID
logs+=/LOG_$(date +%Y%m%d-%H%M)_${SLURM_JOB_ID}_h100_sweep_N1
step=$logs/1_1_LOG_all_reduce_env1_args1_job$SLURM_JOB_ID
mkdir -p "$step"
tee "${step}_iter1.txt" <PLAYED
"""


def h100(install, cluster, **settings):
    return install(cluster=cluster, gpu_type="h100", gpus_per_node=2, slurm=SLURM, **settings)


def test_the_environment_contract(install, cluster, tmp_path):
    settings = recipe(tmp_path / "repo", "pretrain_x", 'env -0 >"$LLMB_EXPERIMENT_DIR/env"')
    settings["workloads"]["config"] = {
        "pretrain_x": {"environment": {"LAYER": "workload", "B": "workload"}}
    }
    site = h100(install, cluster, environment={"LAYER": "cluster", "A": "1:30:00"}, **settings)
    job = site.submit("-w pretrain_x_1b --scale 4 -p --env 'LAYER=two words' --set mbs=2 --wait")
    seen = dict(
        line.split("=", 1) for line in Path(job["run_dir"], "env").read_text().split("\0")[:-1]
    )
    expected = {
        "MODEL_SIZE": "1b",
        "DTYPE": "bf16",
        "JOB_TOTAL_GPUS": "4",
        "GPU_TYPE": "h100",
        "ENABLE_PROFILE": "true",
        "LLMB_INSTALL": str(site.dir),
        "SLURM_JOB_ACCOUNT": "other",
        "SLURM_JOB_NUM_NODES": "2",
        "LAYER": "two words",
        "A": "1:30:00",
        "B": "workload",
        "MBS": "2",
    }
    assert seen.items() >= expected.items()


@pytest.mark.parametrize(("framework", "line"), [("nemo2", NEMO), ("megatron_bridge", BRIDGE)])
def test_their_logs_become_results(install, cluster, tmp_path, framework, line):
    script = f"for i in $(seq 1 ${{LAST:-49}}); do {line}; done"
    site = h100(
        install, cluster, **recipe(tmp_path / "repo", "pretrain_x", script, framework=framework)
    )
    result = site.submit("-w pretrain_x_1b --scale 2 --wait")["result"]
    assert (result["step_time_s"]["mean"], result["samples_per_s"], result["mfu"]) == (2, 64, 0.5)
    site.call("report --output base.json")
    fault, reason = (
        ("LAST=46", "ends at iteration 46") if framework == "nemo2" else ("NORM=nan", "NaN")
    )
    assert reason in site.run(f"submit -w pretrain_x_1b --scale 2 --env {fault} --wait", code=2).err
    assert reason in site.call("compare --baseline base.json", code=3).out


def test_a_tree_with_every_launcher_type(install, cluster, test_data):
    config = yaml.safe_load((test_data / "compat/configs/h100.yaml").read_text())
    venvs = {
        key: {"venv_path": sys.prefix, "venv_type": "venv"}
        for key in config["workloads"]["installed"]
    }
    site = h100(
        install,
        cluster,
        llmb_repo=str(test_data / "compat/repo"),
        workloads={"installed": list(venvs), "config": venvs},
    )
    kinds = set()
    for key in ("pretrain_aurora", "pretrain_birch2.1", "inference_ember", "rl_grove"):
        first = site.plan(f"-w {key} --min-scale")[-1]
        job = site.submit(
            f"-w {key} -s {first['model_size']} -d {first['dtype']} --scale 2 --force"
        )
        assert site.json(f"jobs wait {job['job_id']}", code=None)[0]["state"] == "COMPLETED"
        record = yaml.safe_load(
            Path(job["run_dir"], f"llmb-config_{job['job_id']}.yaml").read_text()
        )
        kinds.add(record["job_info"]["launcher_type"])
    assert kinds == {"nemo", "megatron_bridge", "sbatch", "configured_sbatch"}
    assert "on 2 x h100" in site.call(f"jobs log {job['job_id']}").out
    assert len(json.loads(site.call("jobs --json").out)) == 4


def test_megatron_lms_rate(install, cluster, tmp_path):
    (tmp_path / "job.log").write_text(megatron_log())
    script = f"cat {tmp_path}/job.log"
    settings = recipe(tmp_path / "repo", "pretrain_x", script, framework="megatron_lm")
    result = h100(install, cluster, **settings).submit("-w pretrain_x_1b --scale 2 --wait")[
        "result"
    ]
    assert (round(result["step_time_s"]["mean"], 3), result["tflops_per_device"]) == (2.395, 460.5)


def test_a_slower_fabric_fails_the_gate(install, cluster, tmp_path):
    played = tmp_path / "played.txt"
    script = NCCL_LAUNCHER.replace("PLAYED", str(played))
    settings = recipe(tmp_path / "repo", "microbenchmark_nccl", script, "sbatch", "megatron_bridge")
    site = h100(install, cluster, **settings)

    def submit(table, code=0):
        played.write_text(table)
        return site.run("submit -w microbenchmark_nccl -s 1b --scale 2 --wait", code=code)

    shown = submit(nccl_table(ranks=2)).out
    assert "all_reduce_busbw 1 GiB variant=env1_args1: 99.81 GB/s" in shown
    assert "all_reduce_busbw 1 GiB" in site.call("report").out
    site.call("report --output base.json")
    submit(nccl_table(ranks=2, gb_per_s=99.5))
    site.call("compare --baseline base.json")
    submit(nccl_table(ranks=2, gb_per_s=60))
    [verdict] = site.json("compare --baseline base.json", code=3)
    assert (verdict["verdict"], verdict["current"]) == ("fail", 59.93)
    assert "12 FAILED" in submit(nccl_table(ranks=2).replace("0 OK", "12 FAILED"), code=2).err
    assert "12 FAILED" in site.call("compare --baseline base.json", code=3).out


def test_a_slower_rl_run_fails_the_gate(install, cluster, tmp_path):
    played = tmp_path / "played.json"
    script = f'cp {played} "$LLMB_EXPERIMENT_DIR/metrics.json"'
    site = h100(install, cluster, **recipe(tmp_path / "repo", "rl_x", script, framework="nemo-rl"))
    played.write_text(rl_metrics())
    job = site.submit("-w rl_x_1b --scale 2 --wait")
    # The first release stored no result for such a run.
    Path(job["run_dir"], "result.json").unlink()
    site.call(f"jobs refresh {job['job_id']}")
    assert "tokens_per_gpu:     20 tokens/s" in site.call(f"jobs show {job['job_id']}").out
    site.call("report --output base.json")
    played.write_text(rl_metrics(speed=0.5))
    site.submit("-w rl_x_1b --scale 2 --wait")
    [verdict] = site.json("compare --baseline base.json", code=3)
    assert (verdict["metric"], verdict["ratio"]) == ("tokens_per_s", 0.5)

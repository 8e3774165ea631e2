"""Small recipe trees and run directories for tests."""

import json
import os
import shutil
import time
import uuid
from unittest import mock

import pytest
import yaml

from llmb_run.checks import NodeSession
from llmb_run.contract.records.events import EventWriter
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.records.summary import write_result
from llmb_run.runs.record import Record
from llmb_run.runs.run import Status
from llmb_run.runs.store import Store
from llmb_run.topology.ranks import RankLimits
from support import WORKLOADS

# A native workload that needs no model: it reports its environment, and ends as it is told to.
_ECHO = """\
import json, os, pathlib, sys, time
pathlib.Path(f"seen-{os.environ['RANK']}.json").write_text(json.dumps(dict(os.environ)))
print(os.environ.get("ECHO_SAY", ""), flush=True)
time.sleep(float(os.environ.get("ECHO_SLEEP", 0)))
sys.exit(int(os.environ.get("ECHO_EXIT", 0)))
"""

# A check whose latency is real: the time that a sleep takes. Variables plant the faults.
LATENCY = """
import os, sys, time
from llmb_run.checks import Check, main

class Latency(Check):
    def run(self):
        is_faulty = self.session.node == os.environ.get("FAULTY_NODE", self.session.node)
        fault = os.environ.get("FAULT") if is_faulty else None
        if fault == "raise":
            raise OSError(f"no disk at {os.environ.get('MY_TOKEN')}")
        if fault == "exit":
            sys.exit(0)
        began = time.perf_counter()
        time.sleep(2 if fault == "slow" else 0.5)
        self.session.measure("latency", time.perf_counter() - began, "s", better="lower")
        assert "torch" not in sys.modules
        if fault == "hang":
            time.sleep(100)

main(Latency)
"""


def recipe(repo, key, script="true", launcher="configured_sbatch", framework="other", **entry):
    kind, name = key.split("_", 1)
    configs = {
        "model_configs": [{"model_size": "1b", "dtypes": ["bf16"], "scales": [1, 2], **entry}]
    }
    metadata = {
        "general": {"workload": name, "workload_type": kind, "framework": framework},
        "run": {"launcher_type": launcher, "gpu_configs": {"h100": configs, "cpu": configs}},
        "sizes": {"1b": {"host_memory_gb_per_rank": 1}},
    }
    folder = repo / key
    folder.mkdir(parents=True)
    (folder / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    (folder / "launch.sh").write_text(f"#!/bin/bash\n{script}\n")
    (folder / "launch.sh").chmod(0o755)
    (folder / "train.py").write_text(_ECHO)
    return {"llmb_repo": str(repo), "workloads": {"installed": [p.name for p in repo.iterdir()]}}


def echo_recipe(repo):
    return recipe(repo, "probe_echo", launcher="torchrun")


def seen(run_dir, rank=0):
    return json.loads((run_dir / f"seen-{rank}.json").read_text())


def own_workload(repo, key, script, process_group=True):
    """A native workload in a folder of its own, and the settings that install it."""
    settings = recipe(repo, key, launcher="torchrun", dtypes=["fp32"])
    path = repo / key / "metadata.yaml"
    metadata = yaml.safe_load(path.read_text())
    metadata["run"]["process_group"] = process_group
    path.write_text(yaml.safe_dump(metadata))
    (repo / key / "train.py").write_text(script)
    return settings


def patched_workload(repo, name, code):
    """A bundled workload whose train.py begins with this code, and the settings that select it."""
    folder = shutil.copytree(WORKLOADS / name, repo / name)
    script = folder / "train.py"
    script.write_text(f"{code}\n{script.read_text()}")
    return {"llmb_repo": str(repo), "workloads": {"installed": [name]}}


def new_run(install, scale, **record):
    """A run directory with nothing but its record."""
    fields = {
        "id": uuid.uuid4().hex,
        "workload": "pretrain_x",
        "model_size": "8b",
        "dtype": "bf16",
        "scale": scale,
        "gpu_type": "h100",
        "profile": False,
        "proxy": False,
        "scheduler": "slurm",
        "launcher_type": "torchrun",
        "framework": "pytorch",
        "name": "x",
        "submitted_at": time.time(),
        "params": {"seq_len": 1000},
        "job_id": str(len(list(install.dir.glob("workloads/*/experiments/*/*"))) + 1),
    }
    run = Store(install.dir).create(Record(**fields | record))
    run.save()
    return run


def record_exit(run_dir, job_id, code=0, elapsed_s=60):
    """Write exit.json as the job script does. A `code` of None says that it has only started."""
    stored = {"job_id": job_id, "exit_code": code, "stop": "", "elapsed_s": elapsed_s}
    (run_dir / "exit.json").write_text(json.dumps({"schema_version": 1, **stored}))


def end_run(run, state="COMPLETED"):
    write_result(run.dir)
    run.status = Status(state, run.record.job_id, 60)
    run.remember_status()
    return run


def complete_runs(site):
    """End the new runs as the trainer and the job script would, and give their records."""
    runs = Store(site.dir).load(pytest.fail).runs
    new = [run for run in runs if not (run.dir / "result.json").exists()]
    for run in new:
        scale = run.record.scale
        ranks = [{"rank": rank, "host": "n1", "device": "cpu"} for rank in range(scale)]
        log = EventWriter(run.dir)
        log.append("start", ranks=ranks, first_step=1, max_steps=3, planned_world_size=scale)
        for step in (1, 2, 3):
            counts = {"tokens": 1000, "samples": 1, "flops": 1e9}
            log.append("step", step=step, loss=1, step_time_s=1, timed=True, **counts)
        log.append("end", status="completed")
        record_exit(run.dir, run.record.job_id)
        end_run(run)
    return [run.record for run in new]


def recorded_check(install, report, nodes=("n1", "n2", "n3"), **record):
    """A run of a check, in which `report` is called with each node's session."""
    run = new_run(install, len(nodes), workload="check_x", params={}, **record)
    spec = JobSpec("check_x", "8b", "bf16", len(nodes), "h100", {})
    for node_rank, node in enumerate(nodes):
        with mock.patch.dict(os.environ, LLMB_NODE_NAME=node):
            session = NodeSession(spec, run.dir, node_rank, len(nodes))
        session.start()
        report(session)
        session.complete()
    return end_run(run)


def recorded_run(
    install,
    rate,
    scale=8,
    state="COMPLETED",
    jitter=0.01,
    speeds=None,
    start=None,
    end=None,
    **record,
):
    """A run of 20 steps at `rate` tokens/s, as the trainer and the launcher would leave it."""
    return finish_run(new_run(install, scale, **record), rate, state, jitter, speeds, start, end)


def finish_run(run, rate, state="COMPLETED", jitter=0.01, speeds=None, start=None, end=None):
    """Give a submitted run the events and the result that `recorded_run` would."""
    scale = run.record.scale
    log = EventWriter(run.dir)
    usual = {
        "ranks": [
            {"rank": n, "host": f"node{n // 4}", "device": f"cuda:{n % 4}"} for n in range(scale)
        ],
        "first_step": 1,
        "max_steps": 20,
        "planned_world_size": scale,
        "backend": "nccl",
        "device_name": "NVIDIA H100 80GB HBM3",
        "peak": {"tflops": 989, "dtype": "bf16", "source": "H100 SXM"},
        "flops_convention": "6W+A",
        "versions": {"driver": "580.1"},
    }
    log.append("start", **usual | (start or {}))
    for step in range(1, 21 if state == "COMPLETED" else 4):
        seconds = 1 + jitter * (-1) ** step
        counts = {"tokens": rate, "samples": rate / 1000, "flops": rate * 5e10}
        log.append("step", step=step, loss=9 / step, step_time_s=seconds, timed=True, **counts)
    if state == "COMPLETED":
        speeds = speeds or [1.0] * scale
        slow = sorted(RankLimits(on_cpu=False).slow_among(speeds))
        figures = {"peak_memory_gb": 40.0, "slow_ranks": slow, "rank_speeds": speeds}
        log.append("end", status="completed", **figures | (end or {}))
    return end_run(run, state)

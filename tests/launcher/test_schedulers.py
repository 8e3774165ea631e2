"""The scheduler registry, and what a submission records, with stand-ins for the clients."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import yaml

from llmb_run.config.cluster.model import read_cluster
from llmb_run.config.cluster.schedulers import SCHEDULERS
from llmb_run.config.request import JobRequest
from llmb_run.config.workload.catalog import Catalog
from llmb_run.contract.errors import ProblemWithFix, UserError
from llmb_run.jobs.submission import Submitter
from llmb_run.planning.flags import Flags
from llmb_run.planning.planner import Planner
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store
from llmb_run.schedulers.base import configured_scheduler
from llmb_run.schedulers.commands import CommandResult, login_name
from llmb_run.schedulers.slurm.client import SlurmFailure, classify
from support import ROOT, WORKLOADS, eventually, is_alive
from support.install import events
from support.recipes import LATENCY, own_workload, recipe, recorded_run
from support.warm import COLD

SLURM = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}}


def planned(site, target="pretrain_llama3.1_8b", scale=8):
    cluster = read_cluster(site.config, pytest.fail)
    planner = Planner(cluster, Catalog(cluster, pytest.fail), Flags(), pytest.fail)
    [job] = planner.plan([JobRequest(target, ["bf16"], [scale])])
    return cluster, job


def only_program(site, monkeypatch, name, output):
    site.write(f"bin/{name}", f"#!/bin/sh\necho '{output}'\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(site.dir / "bin"))


SPOOL_ENTRY = '    "spool": SchedulerTraits(has_settings=True, takes_placement=True),\n'
PLACED = "--nodelist n[1-2] --exclude n3 --reservation night --slurm-arg partition=fast"


@pytest.fixture(scope="module")
def with_spool(tmp_path_factory):
    """A copy of the package with one more folder, and one more line in the registry."""
    checkout = tmp_path_factory.mktemp("checkout")
    package = checkout / "src/llmb_run"
    shutil.copytree(ROOT / "src/llmb_run", package)
    (checkout / "workloads").symlink_to(WORKLOADS)
    shutil.copytree(ROOT / "tests/extensions/scheduler", package / "schedulers/spool")
    registry = package / "config/cluster/schedulers.py"
    before, start, after = registry.read_text().partition("SCHEDULERS = {\n")
    registry.write_text(before + start + SPOOL_ENTRY + after)
    return {"PYTHONPATH": str(package.parent), **COLD}


@pytest.fixture
def spool_site(install, tmp_path, with_spool):
    check = own_workload(tmp_path / "repo", "check_latency", LATENCY, process_group=False)
    site = install(scheduler="spool", spool={"priority": 7}, **check)
    site.env |= with_spool
    return site


def directives_of(job):
    script = Path(job["run_dir"], "job.spool").read_text()
    return dict(re.findall(r"^#SPOOL (\S+?)=(.*)", script, re.MULTILINE))


@pytest.mark.slow
def test_an_added_scheduler_is_installed_and_runs_lists_and_cancels_jobs(spool_site, tmp_path):
    site = spool_site
    site.config.unlink()
    site.run(
        f"express {site.dir} --scheduler spool --gpu-type cpu --partition short "
        f"--repo {tmp_path / 'repo'} --workloads check_latency",
        program="llmb-install",
    )
    assert yaml.safe_load(site.config.read_text())["spool"] == {"queue": "short"}
    assert "jobs go to the queue short" in site.run("doctor", code=None).out

    done = site.finished(site.submit("-w check_latency_1b --scale 1"))
    assert (done["state"], done["result"]["valid"]) == ("COMPLETED", True)
    assert directives_of(done) == {"queue": "short", "priority": "1"}

    hanging = site.submit("-w check_latency_1b --scale 1 --env FAULT=hang")
    eventually(lambda: events(hanging, "start"))
    site.run(f"jobs cancel {hanging['job_id']}")
    eventually(lambda: not is_alive(hanging["job_id"]), 30)
    listed = {job["job_id"]: job["state"] for job in site.json("jobs")}
    assert listed == {done["job_id"]: "COMPLETED", hanging["job_id"]: "CANCELLED"}


@pytest.mark.slow
def test_a_placement_reaches_an_added_scheduler(spool_site):
    line = f"submit -w check_latency_1b --scale 1 {PLACED}"
    answer = spool_site.run(f"{line} --wait --json")
    assert "Slurm" not in answer.err
    assert directives_of(json.loads(answer.out)[0]) == {
        "queue": "fast",
        "priority": "7",
        "on": "'n[1-2]'",
        "not-on": "n3",
        "booking": "night",
    }
    err = " ".join(spool_site.run(f"{line} --slurm-arg qos=high --dry-run").err.split())
    assert "Slurm flags have no effect with scheduler spool. Ignored: qos." in err


@pytest.mark.slow
def test_accept_chooses_the_partition_of_an_added_scheduler(spool_site):
    assert "fast" in spool_site.run("accept --partition fast --dry-run").out


@pytest.mark.slow
def test_an_added_section_is_checked_and_published_without_its_scheduler(spool_site, tmp_path):
    site = spool_site
    profile = {"PYTHONVERBOSE": "1"}  # unlike -X importtime, this shows import_module's too
    err = site.run("submit -w check_latency_1b --scale 1 --dry-run", env=profile).err
    imported = set(re.findall(r"^import 'llmb_run\.schedulers\.([\w.]+)'", err, re.MULTILINE))
    assert imported == {"spool", "spool.settings"}

    command = [sys.executable, "-m", "llmb_run.config.schemas", tmp_path]
    subprocess.run(command, env=site.env, check=True)
    schema = json.loads((tmp_path / "cluster_config.schema.json").read_text())
    assert schema["properties"]["scheduler"]["enum"] == ["spool", *SCHEDULERS]
    assert schema["properties"]["spool"] == {"$ref": "#/$defs/SpoolSettings"}
    assert list(schema["$defs"]["SpoolSettings"]["properties"]) == ["queue", "priority"]

    text = site.config.read_text().replace("priority: 7", "priority: high\n  queu: a")
    site.config.write_text(text)
    line = text.splitlines().index("  priority: high") + 1
    err = " ".join(site.run("list", code=1).err.split())
    assert f"{site.config}:{line}: spool.priority must be a whole number." in err
    assert f"{site.config}:{line + 1}: unknown key 'queu'. Did you mean 'queue'?" in err


@pytest.mark.slow
def test_a_dry_run_on_kubeflow_imports_only_its_settings(install):
    site = install(gpu_type="h100", scheduler="kubeflow", kubeflow={"labels": {"a": "b"}})
    line = "submit -w pretrain_gpt3_5b --scale 8 --dry-run"
    err = site.run(line, env=COLD | {"PYTHONVERBOSE": "1"}).err
    imported = set(re.findall(r"^import 'llmb_run\.schedulers\.([\w.]+)'", err, re.MULTILINE))
    assert imported == {"kubeflow", "kubeflow.settings", "kubeflow.names"}


def test_a_scheduler_that_takes_no_placement_warns_of_one(install):
    line = f"submit -w pretrain_gpt3_5b --scale 8 --dry-run {PLACED}"
    err = " ".join(install(gpu_type="h100").call(line).err.split())
    assert "scheduler local. Ignored: nodelist, exclude, partition, reservation." in err


def test_a_record_of_an_unknown_scheduler_is_named(install):
    site = install()
    run = recorded_run(site, 1000, state="RUNNING", scheduler="pbs")
    assert f"{run.dir}/run.json names the scheduler 'pbs'" in site.call("jobs").err


def test_a_local_record_without_a_handle_has_an_unknown_state(install):
    site = install()
    recorded_run(site, 1000, state="RUNNING", scheduler="local", submitted_at=time.time() - 60)
    assert [job["state"] for job in json.loads(site.call("jobs --json").out)] == ["UNKNOWN"]


@pytest.mark.parametrize("launcher", ["torchrun", "configured_sbatch"])
def test_a_record_has_its_batch_tag_and_user(install, tmp_path, monkeypatch, launcher):
    site = install(**SLURM, **recipe(tmp_path / "repo", "probe_x", launcher=launcher))
    only_program(site, monkeypatch, "sbatch", "17;east")
    monkeypatch.setenv("LOGNAME", "ada")
    cluster, job = planned(site, "probe_x_1b", scale=2)
    batch = Batch.create(Store(site.dir))
    batch.tag = "nightly"
    run = Submitter(cluster, pytest.fail).submit(job, batch, job.identity())
    record = Run.load(run.dir).record
    assert (record.batch, record.tag, record.user) == (batch.id, "nightly", "ada")
    assert (record.job_id, record.handle["cluster"]) == ("17", "east")


def test_a_user_without_a_passwd_entry_is_named_by_uid():
    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch("os.getuid", return_value=1_234_567_890),
    ):
        assert login_name() == "1234567890"


def test_a_kubeflow_handle_needs_no_preflight(install, monkeypatch):
    site = install(gpu_type="h100", scheduler="kubeflow")
    kubeconfig = {"contexts": [{"name": "lab", "context": {"namespace": "bench"}}]}
    only_program(site, monkeypatch, "kubectl", json.dumps(kubeconfig))
    cluster, job = planned(site)
    handle = configured_scheduler(cluster, pytest.fail).handle(job, Path("/run"))
    assert (handle.context, handle.namespace) == ("lab", "bench")


def test_a_pool_counts_only_whole_gpus(install, monkeypatch):
    site = install(**SLURM)
    states = [f"gpu*|n{number}|idle|none" for number in range(1, 5)]
    gres = ["n1|gpu:h100:8(S:0-1),shard:64", "n2|gpu:a100:3,gpu:1g.5gb:7", "n3|(null)", "n9|gpu:1"]
    only_program(site, monkeypatch, "sinfo", "\n".join([*states, *gres]))
    scheduler = configured_scheduler(read_cluster(site.config, pytest.fail), pytest.fail)
    assert scheduler.node_pool(None, None).gpus == {"n1": 8, "n2": 3}


def test_only_native_jobs_on_slurm_can_be_tested(install, tmp_path):
    local = install("local", gpu_type="h100")
    outside = install("outside", **SLURM, **recipe(tmp_path / "repo", "probe_x"))
    for site, line in (
        (local, "pretrain_gpt3_5b --scale 8"),
        (outside, "probe_x_1b --scale 2"),
    ):
        assert "--test-only needs" in site.call(f"submit --test-only -w {line}", code=1).err


@pytest.mark.parametrize(
    ("code", "error", "expected"),
    [
        (1, "Socket timed out on send/recv operation", SlurmFailure.UNANSWERED),
        (-9, "", SlurmFailure.UNANSWERED),
        (1, "Unable to contact slurm controller (connect failure)", SlurmFailure.TRANSIENT),
        (1, "AssocMaxSubmitJobLimit", SlurmFailure.SUBMIT_LIMIT),
        (1, "Invalid generic resource (gres) specification", SlurmFailure.BAD_GPU_REQUEST),
        (1, "Operation now in progress", SlurmFailure.OTHER),
    ],
)
def test_slurms_errors_are_classified(code, error, expected):
    assert classify(CommandResult(code, "", error)) is expected


def test_an_error_keeps_its_fix_on_the_way_to_another_process():
    error = pickle.loads(pickle.dumps(UserError(ProblemWithFix("It is late", "Go home."))))
    assert (str(error), error.problems[0].fix) == ("It is late. Go home.", "Go home.")

"""The scheduler registry, and what a submission records, with stand-ins for the clients."""

import json
import os
import pickle
import time
from pathlib import Path
from unittest import mock

import pytest

from llmb_run.config.cluster.model import ClusterConfig, read_cluster
from llmb_run.config.cluster.schedulers import SCHEDULERS as SCHEDULER_TRAITS
from llmb_run.config.problems import ProblemWithFix
from llmb_run.config.request import JobRequest
from llmb_run.config.workload.catalog import Catalog
from llmb_run.contract.errors import UserError
from llmb_run.jobs.submission import Submitter
from llmb_run.planning.flags import Flags
from llmb_run.planning.planner import Planner
from llmb_run.runs.batch import Batch
from llmb_run.runs.run import Run
from llmb_run.runs.store import Store
from llmb_run.schedulers.commands import CommandResult, login_name
from llmb_run.schedulers.registry import SCHEDULERS, configured_scheduler, scheduler_class
from llmb_run.schedulers.slurm.failures import SlurmFailure, classify
from support.recipes import recipe, recorded_run

SLURM = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}}


def planned(site, target="pretrain_llama3.1_8b", scale=8):
    cluster = read_cluster(site.config, pytest.fail)
    planner = Planner(cluster, Catalog(cluster, pytest.fail), Flags(), pytest.fail)
    [job] = planner.plan([JobRequest(target, ["bf16"], [scale])])
    return cluster, job


def only_program(site, monkeypatch, name, output):
    site.write(f"bin/{name}", f"#!/bin/sh\necho '{output}'\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(site.dir / "bin"))


def test_the_config_and_the_registry_know_the_same_schedulers():
    in_config = ClusterConfig.model_json_schema()["properties"]["scheduler"]["enum"]
    assert in_config == list(SCHEDULER_TRAITS) == list(SCHEDULERS)
    assert [scheduler_class(name).__name__.lower() for name in SCHEDULERS] == in_config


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

"""The doctor's checks that need no cluster: how problems are reported, and the hub."""

import json
import re
import socket

import pytest

from support.hub import hub

MODEL = "acme/tiny-model"


def checks_named(site, name, env=None):
    checks = json.loads(site.call("doctor --json", code=None, env=env).out)
    assert all(list(check) == ["name", "status", "detail", "fix"] for check in checks)
    assert all(check["fix"] for check in checks if check["status"] != "ok")
    return [check for check in checks if check["name"] == name]


def test_an_unknown_node_size_is_one_failure_with_its_fix(install):
    site = install(gpu_type="l40s", slurm={"gpu_partition": "gpu"})
    failure = checks_named(site, "workloads", {"PATH": "", "HF_HUB_OFFLINE": "1"})[0]
    assert (failure["status"], failure["detail"]) == ("fail", "l40s nodes vary in size")
    assert failure["fix"] == f"Set gpus_per_node in {site.config}."


def test_a_message_is_not_cut_at_a_full_stop(install):
    site = install("St. Paul", gpus_per_node="eight")
    [failure] = checks_named(site, "config")
    assert str(site.config) in failure["detail"] and "whole number" in failure["detail"]


@pytest.fixture
def model_check(install, tmp_path):
    """Returns a function that checks MODEL with these variables in the workload's config."""

    def run(shell=None, **environment):
        settings = {"environment": {"BENCH_MODEL": MODEL, **environment}}
        site = install(
            gpu_type="h100",
            workloads={"installed": ["finetune_qwen"], "config": {"finetune_qwen": settings}},
        )
        # No test reaches the real hub, or sees the user's token.
        usual = {"PATH": "", "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": ""}
        [check] = checks_named(site, "model", usual | {"HF_HUB_OFFLINE": "1"} | (shell or {}))
        return check["status"], check["detail"]

    return run


@pytest.mark.slow
@pytest.mark.train
def test_a_new_install_passes_offline_until_a_workload_is_named(install, tmp_path):
    site = install()
    site.config.unlink()
    out = site.run("express . --scheduler local --gpu-type cpu", program="llmb-install").out
    assert re.findall(r"^  llmb-run (\w+)", out, re.M) == ["doctor", "accept"]
    offline = {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    assert "SmolLM" not in site.call("doctor", env=offline).out
    assert "not in the cache" in site.call("doctor -w finetune_qwen", code=1, env=offline).out


@pytest.mark.slow
def test_offline_a_model_that_is_only_listed_is_a_warning(install, tmp_path):
    site = install(gpu_type="h100", workloads={"installed": ["finetune_llama2"]})
    env = {"PATH": "", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert [check["status"] for check in checks_named(site, "model", env)] == ["warn"]


def cache_with(folder, file_name):
    snapshot = folder / f"models--{MODEL.replace('/', '--')}" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / file_name).write_text("x")


@pytest.mark.slow
def test_the_jobs_cache_is_searched(model_check, tmp_path):
    cache_with(tmp_path / "home/hub", "config.json")
    cache_with(tmp_path / "other/hub", "model.safetensors")
    # A reference to a revision that was never fetched does not make the others unusable.
    [repository] = (tmp_path / "other/hub").iterdir()
    (repository / "refs").mkdir()
    (repository / "refs/next").write_text("b" * 40)
    assert model_check() == ("fail", f"{MODEL} is not in the cache, and the hub cannot be reached")
    assert model_check(HF_HOME=str(tmp_path / "other"))[0] == "ok"
    assert model_check(HF_HUB_CACHE=str(tmp_path / "other/hub"))[0] == "ok"


@pytest.mark.slow
def test_the_jobs_endpoint_token_and_offline_switch_count(model_check, tmp_path):
    with hub() as address:
        online = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0"}
        assert model_check(**online) == (
            "fail",
            f"the hub returned HTTP 401 for {MODEL} without an HF_TOKEN",
        )
        assert "with this HF_TOKEN" in model_check(**online, HF_TOKEN="hf_bad")[1]
        assert "can be fetched" in model_check(**online, HF_TOKEN="hf_good")[1]
        assert "cannot be reached" in model_check(shell=online, HF_HUB_OFFLINE="1")[1]
        # A login is kept, though the job has another cache.
        (tmp_path / "home").mkdir(exist_ok=True)
        (tmp_path / "home/token").write_text("hf_good\n")
        assert "can be fetched" in model_check(**online, HF_HOME=str(tmp_path / "other"))[1]


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_a_hub_that_never_answers_times_out(model_check):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "cannot be reached" in model_check(HF_ENDPOINT=address, HF_HUB_OFFLINE="0")[1]


@pytest.mark.slow
def test_an_invalid_hub_name(model_check):
    assert "nor a valid name" in model_check(BENCH_MODEL="acme/two words")[1]

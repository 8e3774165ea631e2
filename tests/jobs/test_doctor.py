"""Misconfigurations planted on a real Slurm."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.hub import hub

pytestmark = [pytest.mark.slurm, pytest.mark.train]

SLURM = {"account": "bench", "gpu_partition": "gpu", "cpu_partition": "cpu"}
SOUND = {
    "gpu_type": "h100",
    "gpus_per_node": 2,
    "slurm": SLURM,
    "workloads": {"installed": ["microbenchmark_nodes"]},
}
NO_LIBRARIES = {"microbenchmark_nodes": {"venv_path": sys.base_prefix}}


def failures(site, code=1, **options):
    checks = json.loads(site.call("doctor --json", code=code, **options).out)
    assert all(check["fix"] for check in checks if check["status"] != "ok")
    return [(check["name"], check["detail"]) for check in checks if check["status"] == "fail"]


def test_a_sound_cluster(install, cluster):
    out = install(cluster=cluster, **SOUND).call("doctor").out
    assert "sees the install" in out and "Slurm would accept" in out and "0 failure(s)" in out


@pytest.mark.parametrize(
    ("planted", "name", "detail"),
    [
        ({"gpus_per_node": "eight"}, "config", "gpus_per_node must be a whole number"),
        ({"gpu_type": "h10"}, "workloads", "no installed workload runs on h10"),
        ({"slurm": SLURM | {"account": "bnech"}}, "account", "bnech"),
        ({"slurm": SLURM | {"gpu_partition": "gpus"}}, "partition", "gpus"),
        ({"slurm": SLURM | {"cpu_partition": "batch"}}, "partition", "batch"),
        ({"gpus_per_node": 8}, "gpu request", "gpu has 2"),
        (
            {"slurm": SLURM | {"gpu_request": "typed-gres"}},
            "request",
            "node configuration is not available",
        ),
        ({"slurm": SLURM | {"qos": "gold"}}, "request", "Invalid qos"),
        ({"slurm": SLURM | {"time_min": "soon"}}, "request", "--time-min must be a time"),
        ({"resources": {"time_limit": "9:00:00"}}, "limits", "allows 04:00:00"),
        ({"resources": {"memory": "900G"}}, "request", "configuration is not available"),
        ({"llmb_install": "/proc/llmb"}, "install", "cannot write"),
        (
            {"workloads": {"installed": list(NO_LIBRARIES), "config": NO_LIBRARIES}},
            "environment",
            "needs torch",
        ),
        ({"install": {"node_architecture": "ppc64le"}}, "environment", "ppc64le"),
        ({"container": {"image": "a#b"}}, "container", "no Pyxis"),
        ({"environment": {"HF_TOKEN": "hf_made_up"}}, "config mode", "644"),
    ],
)
def test_a_planted_fault_is_pinpointed(install, cluster, planted, name, detail):
    [(found, text)] = failures(install(cluster=cluster, **SOUND | planted))
    assert found == name and detail in text


def test_an_install_that_the_nodes_cannot_see(install, cluster, tmp_path):
    (tmp_path / "hidden").mkdir()
    # The nodes have mount tables of their own, which a later mount does not reach.
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp_path / "hidden"], check=True)
    try:
        site = install(cluster=cluster, **SOUND, llmb_install=str(tmp_path / "hidden"))
        assert [name for name, _ in failures(site)] == ["nodes"]
    finally:
        subprocess.run(["umount", tmp_path / "hidden"], check=True)


def test_open_credentials(install, cluster):
    site = install(cluster=cluster, **SOUND, container={"image": "a#b"})
    site.write("enroot/.credentials", "machine a login b password c").chmod(0o644)
    assert "credentials" in dict(
        failures(site, env={"ENROOT_CONFIG_PATH": str(site.dir / "enroot")})
    )


def test_a_controller_that_is_down(install, cluster):
    site = install(cluster=cluster, **SOUND)
    text = Path(cluster.variables["SLURM_CONF"]).read_text()
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        port = unheard.getsockname()[1]
        conf = site.write("slurm.conf", f"{text}\nSlurmctldPort={port}\nMessageTimeout=1\n")
        found = failures(site, code=2, env={"SLURM_CONF": str(conf)})
    assert [name for name, _ in found] == ["scheduler"]


def test_a_gated_model(install, cluster, tmp_path):
    site = install(cluster=cluster, **SOUND | {"workloads": {"installed": ["finetune_llama2"]}})
    with hub() as address:
        env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache")}
        assert "without an HF_TOKEN" in dict(failures(site, env=env))["model"]
        assert failures(site, code=0, env=env | {"HF_TOKEN": "hf_good"}) == []

"""Sites' rules and kinds of node, on a real Slurm."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import yaml

from llmb_run.schedulers.slurm.doctor import node as trial_node
from support import eventually
from support.recipes import own_workload, recipe
from support.slurm import SCRIPT, Cluster

pytestmark = pytest.mark.slurm

SLURM = {"gpu_partition": "gpu", "cpu_partition": "cpu"}
CHECK = """
from llmb_run.checks import Check, main

class Nothing(Check):
    def run(self):
        self.session.measure("answer", 42, "s", better="lower")

main(Nothing)
"""
# The values that Slurm's plugin sees for an option that was not given are nil or NO_VAL.
BANS = """
function slurm_job_submit(job, partitions, uid)
    local given = {
        mem = job.min_mem_per_node ~= nil or job.min_mem_per_cpu ~= nil,
        time = job.time_limit ~= slurm.NO_VAL,
        exclusive = job.shared == 0,
        requeue = job.requeue ~= slurm.NO_VAL16,
        partition = job.partition ~= nil,
    }
    for option, is_given in pairs(given) do
        if is_given then
            slurm.log_user("No --" .. option .. " here.")
            return slurm.ERROR
        end
    end
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end
"""


def doctor(site, code=0, **options):
    checks = json.loads(site.call("doctor --json", code=code, **options).out)
    return [f"{check['status']} {check['name']}: {check['detail']}" for check in checks]


def restart(cluster, edit):
    """Restarts the cluster, with its slurm.conf edited."""
    conf = cluster.dir / "slurm.conf"
    conf.write_text(edit(conf.read_text()))
    for name in ("n1", "n2", "slurmctld"):
        cluster.control("stop", name)
    for path in (cluster.dir / "state").iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name in ("slurmctld", "n1", "n2"):
        cluster.control("start", name)
    eventually(lambda: cluster.ask("sinfo", "-hp", "gpu", "-o", "%D %t") == "2 idle")


@pytest.fixture
def workload(tmp_path):
    return own_workload(tmp_path / "repo", "probe_check", CHECK, process_group=False)


def test_a_site_that_bans_options(install, workload, tmp_path):
    with Cluster() as cluster:
        (cluster.dir / "job_submit.lua").write_text(BANS)
        restart(cluster, lambda text: f"{text}JobSubmitPlugins=lua\n")
        line = "submit -w probe_check_1b --scale 2"
        error = install(cluster=cluster, **workload).call(f"{line} --test-only", code=2).err
        assert "here." in error

        omit = (
            "mem, time, exclusive, requeue, partition, signal, job-name, ntasks-per-node, ntasks, "
            "mincpus, cpus-per-task, chdir, output, open-mode, export, kill-on-bad-exit, wait"
        )
        # Slurm knows a job's directory without its links.
        (tmp_path / "link").symlink_to(tmp_path / "install")
        site = install(
            cluster=cluster,
            llmb_install=str(tmp_path / "link"),
            slurm=SLURM | {"omit": omit},
            **workload,
        )
        said = doctor(site)
        assert "ok nodes: n1 sees the install" in said
        assert any(text.startswith("ok omitted: --mem is left out; effect: ") for text in said)

        shell = {"LLMB_SKIP_PP": "", "SBATCH_MEM_PER_NODE": "1G"}
        done = site.call(f"{line} --set memory=1G --wait --json", env=shell)
        [job] = json.loads(done.out)
        assert job["result"]["valid"] and len(job["result"]["nodes"]) == 2
        assert "memory has no effect" in done.err and "will finalise" in done.err
        script = Path(job["run_dir"], "job.sbatch").read_text()
        assert [text for text in script.splitlines() if "#SBATCH" in text] == ["#SBATCH --nodes=2"]

        site = install(cluster=cluster, slurm=SLURM | {"omit": ["nodes"]}, **workload)
        assert "needs --nodes" in site.call(line, code=1).err


def test_a_node_with_two_types_of_gpu(install, workload):
    with Cluster() as cluster:
        (cluster.dir / "gres.conf").write_text(
            f"Name=gpu Type=h100_a File={cluster.dir}/dev/gpu0\n"
            f"Name=gpu Type=h100_b File={cluster.dir}/dev/gpu1\n"
        )
        restart(cluster, lambda text: text.replace("gpu:2", "gpu:h100_a:1,gpu:h100_b:1"))
        settings = {"cluster": cluster, "gpu_type": "h100", "gpus_per_node": 2, **workload}
        said = doctor(install(**settings))
        assert "ok gpu request: the config has 2 GPU(s) per node, and gpu has 2" in said
        assert "warn gpu types: gpu has h100_a and h100_b, and a job may get any of them" in said

        site = install(**settings, slurm=SLURM | {"gpu_gres": "h100_b:2"})
        assert any(text.endswith("gpu has 2, of which 1 h100_b") for text in doctor(site, code=1))

        site.config.unlink()
        site.run("express --workloads microbenchmark_nodes", site.dir, program="llmb-install")
        assert yaml.safe_load(site.config.read_text())["gpus_per_node"] == 2


def test_doctor_waits_for_a_node_to_boot(install, workload, short_tmp, monkeypatch):
    resume = short_tmp / "resume"
    resume.touch(mode=0o755)
    power = {"ResumeProgram": resume, "SuspendProgram": "/bin/true", "SuspendTime": 3600}
    with Cluster(nodes=1, ResumeTimeout=200, SuspendTimeout=1, **power) as cluster:
        # With -b, slurmd tells the controller that its machine has just booted.
        (short_tmp / "slurmd").write_text('#!/bin/bash\nexec /usr/sbin/slurmd -b "$@"\n')
        (short_tmp / "slurmd").chmod(0o755)
        start = f"PATH={short_tmp}:{os.environ['PATH']} {SCRIPT} start {cluster.dir} n1"
        resume.write_text(f"#!/bin/bash\nsleep 5\n{start}\n")
        cluster.ask("scontrol", "update", "NodeName=n1", "State=POWER_DOWN")
        eventually(lambda: cluster.ask("sinfo", "-hp", "gpu", "-o", "%t") == "idle~")
        cluster.control("stop", "n1")
        # The boot takes longer than doctor would otherwise wait.
        monkeypatch.setattr(trial_node, "_QUEUE_WAIT_S", 3)
        monkeypatch.setattr(trial_node, "_MARGIN_S", 0)
        said = doctor(install(cluster=cluster, **workload))
        assert "ok nodes: some are powered down; one may take 200 s to boot now" in said
        assert "ok nodes: n1 sees the install" in said
        eventually(lambda: not cluster.queued())


@pytest.fixture
def own_cluster():
    """A cluster cannot be taken out of the accounting again once it has run jobs."""
    with Cluster(nodes=1, accounting=True) as cluster:
        yield cluster


def test_the_checks_ask_the_cluster_that_jobs_go_to(install, own_cluster, workload):
    cluster = own_cluster
    sister = cluster.sister("distant")
    cluster.ask("sacctmgr", "-i", "add", "account", "bench", "cluster=distant")
    cluster.ask("sacctmgr", "-i", "add", "user", "root", "account=bench", "cluster=distant")
    with sister as far:
        far.ask("scontrol", "create", "PartitionName=there", "Nodes=n1", "MaxTime=30")
        slurm = {"gpu_partition": "there", "clusters": "distant", "account": "bench"}
        site = install(cluster=cluster, slurm=slurm, resources={"time_limit": "1h"}, **workload)
        said = doctor(site, code=1)
    assert {"ok partition: there", "ok nodes: n1 sees the install"} <= set(said)
    assert any(text.endswith("partition there allows 00:30:00") for text in said)


def test_a_lost_submission_is_awaited_for_the_sites_own_timeout(install, workload):
    with Cluster(nodes=1, MessageTimeout=60) as cluster:
        site = install(cluster=cluster, **workload)
        site.write("bin/sbatch", "#!/bin/bash\nkill -KILL $PPID\n").chmod(0o755)
        path = f"{site.dir}/bin:{os.environ['PATH']}"
        site.run("submit -w probe_check_1b --scale 1", env={"PATH": path}, code=-9)
        [record] = site.dir.glob("workloads/*/experiments/*/*/run.json")
        for age_s, states in ((40, ["SUBMITTING"]), (70, [])):
            stored = json.loads(record.read_text()) | {"submitted_at": time.time() - age_s}
            record.write_text(json.dumps(stored))
            assert [job["state"] for job in json.loads(site.call("jobs --json").out)] == states


def test_an_outside_recipes_plugins_are_checked(install, cluster, tmp_path):
    script = 'srun --mpi=pmix --container-image "$IMAGE" true'
    site = install(cluster=cluster, **recipe(tmp_path / "repo", "pretrain_x", script))
    said = doctor(site, code=1)
    assert {"fail container: srun has no Pyxis plugin", "ok mpi: srun has pmix"} <= set(said)

    # After an upgrade, Slurm names a stale plugin in an error and leaves it out of the list.
    stale = "srun: error: Incompatible Slurm plugin /usr/lib/slurm/mpi_pmix.so version (24.05.1)"
    shim = f"#!/bin/bash\necho '{stale}' >&2\nprintf 'MPI plugin types are...\\n\\tnone\\n'\n"
    site.write("bin/srun", shim).chmod(0o755)
    path = f"{site.dir}/bin:{os.environ['PATH']}"
    assert "fail mpi: srun has no pmix" in doctor(site, code=1, env={"PATH": path})

    plain = install(cluster=cluster, **recipe(tmp_path / "other", "pretrain_y", f"# {script}"))
    assert not any(text.startswith("fail") for text in doctor(plain))


def test_an_outside_recipes_missing_image_is_named(install, cluster, tmp_path):
    script = 'srun --container-image "$LLMB_INSTALL/images/acme+tool+1.sqsh" true'
    site = install(cluster=cluster, **recipe(tmp_path / "repo", "pretrain_x", script))
    with (tmp_path / "repo/pretrain_x/metadata.yaml").open("a") as metadata:
        metadata.write("container: {images: ['registry.example.org#acme/tool:1']}\n")
    failures = [text for text in doctor(site, code=1) if text.startswith("fail environment")]
    assert len(failures) == 1 and f"{site.dir}/images/acme+tool+1.sqsh" in failures[0]

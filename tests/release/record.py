"""Run a released commit, and pack what it stores into tests/release/stored.

    sudo .venv/bin/python tests/release/record.py COMMIT [PART...]

It needs git's history, Slurm and an idle machine. A pack is made once, and then never changed.
The commit runs under /srv on a host named `login`, in private namespaces, so that nothing of this
machine is in the packs.
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import yaml
import zstandard

sys.path[0] = str(Path(__file__).resolve().parents[1])

from support import ROOT
from support.install import ANY_RANK_SPEED, Install, program_of, sets, stopping_at
from support.recipe_setup import KEY, metadata, write_files
from support.recipes import complete_runs
from support.releases import HOME, LINES, PACKED, VENV
from support.slurm import Cluster
from support.warm import COLD, warm_starts

CHECKOUT = HOME / "release"
# A Llama whose checkpoint is small enough to commit.
SPECK = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 64}
SPECK |= {"num_attention_heads": 2, "num_key_value_heads": 2}
# Large, and made again from the seed or by the installer.
LEFT_OUT = {"__pycache__", "random_base", "tmp", "bin"}


def new_site(name, **settings):
    site = Install(HOME / name, **settings)
    site.program = CHECKOUT / "llmb-run"
    return site


def note(site, name, line, code=0):
    site.write(f"said/{name}.json", site.run(line, code=code).out)


def runs():
    path = CHECKOUT / "workloads/pretrain_llama3.1/metadata.yaml"
    llama = yaml.safe_load(path.read_text())
    tiny = llama["sizes"]["tiny"]
    llama["sizes"]["speck"] = tiny | {"architecture": tiny["architecture"] | SPECK}
    on_cpu = llama["run"]["gpu_configs"]["cpu"]["model_configs"]
    on_cpu.append({"model_size": "speck", "dtypes": ["fp32"], "scales": [1, 2]})
    path.write_text(yaml.safe_dump(llama))

    site = new_site("runs")
    has_tolerance = "slow_tolerance" in site.run("list -w microbenchmark_nodes").out
    any_speed = ANY_RANK_SPEED if has_tolerance else ""
    for key, line in LINES.items():
        # A fork server has given transformers the settings of today's trainer.
        site.submit(f"-w {key} {line} {any_speed} --wait", env=COLD if "finetune" in key else {})
    site.run("report --output base.json")
    site.run("compare --baseline base.json")
    site.run("archive --output runs.tar.zst")
    speck = "-w pretrain_llama3.1 -s speck -d fp32"
    site.submit(f"{speck} --scale 2 {sets(max_steps=6, checkpoint_interval=4, tp=2)} --wait")
    cancelled = site.submit(
        f"{speck} --scale 1 {sets(max_steps=40, checkpoint_interval=99)}", env=COLD
    )
    with stopping_at(cancelled, 2):
        site.run(f"jobs cancel {cancelled['job_id']}")
    site.run(f"jobs wait {cancelled['job_id']}", code=2)
    note(site, "jobs", "jobs --json")
    note(site, "report", "report --format json")
    return site


def baselines():
    """Of jobs that the release plans and reports, and that never run."""
    programs = {"sbatch": "echo $$", "squeue": "", "sacct": "", "scontrol": ""}
    write_files(HOME / "bin", {name: f"#!/bin/sh\n{text}\n" for name, text in programs.items()})
    kept = new_site("baselines")
    llama = "pretrain_llama3.1"
    for name, gpu_type, per_node, line in (
        ("large", "h100", 8, f"{llama}_70b,{llama}_405b -d bf16 --scale 256,512"),
        ("tiny", "cpu", 2, f"{llama}_tiny -d fp32 --scale 2 --set gradient_checkpointing=[yes,no]"),
    ):
        slurm = {"gpu_partition": "gpu"}
        site = new_site(name, gpu_type=gpu_type, gpus_per_node=per_node, slurm=slurm)
        site.env["PATH"] = f"{HOME / 'bin'}:{site.env['PATH']}"
        site.run(f"submit -w {line}")
        complete_runs(site)
        site.run(f"report --output {kept.dir / name}.json")
    return kept


def tuning():
    site = new_site("tuning")
    work = sets(global_batch_size=16, batch_size="[1,8,5]")
    note(site, "tune", f"tune -w pretrain_llama3.1_tiny -d fp32 --scale 1 {work} --json")
    note(site, "jobs", "jobs --json")
    return site


def acceptance():
    """In the fault lab, with three faults, and a retest after they are repaired."""
    with Cluster(nodes=6, switches=3) as lab:
        site = new_site("acceptance", cluster=lab)
        faults = [("n1", "cpu", 60), ("n2", "link", 70), ("s2", "link", 50)]
        for fault in faults:
            lab.degrade(*fault)
        note(site, "first", "accept --level quick --peers-only --json", code=3)
        for name, part, _ in faults:
            lab.degrade(name, part, 100)
        note(site, "retest", "accept --retest --json")
        note(site, "jobs", "jobs --json")
    return site


def recipe():
    site = new_site("recipe", gpu_type="h100", slurm={"gpu_partition": "gpu"})
    count = {"name": "count", "cmd": 'echo >>"$LLMB_INSTALL/count"'}
    declared = metadata(setup={"tasks": [count]})
    declared["run"]["launcher_type"] = "sbatch"
    files = {"metadata.yaml": yaml.safe_dump(declared), "launch.sh": "#!/bin/sh\n"}
    write_files(site.dir / "tree/heron", files)
    site.env["PYTHONPATH"] = str(CHECKOUT / "src")
    installer = ["-c", "from llmb_run.cli.install import main; main()"]
    site.run("", *installer, "express", ".", "--repo=tree", "-w", KEY, program=sys.executable)
    return site


PARTS = {part.__name__: part for part in (runs, baselines, tuning, acceptance, recipe)}


def pack(target, root, paths, private):
    """Refuses a file with any of the `private` texts."""
    with tarfile.open(HOME / "draft", "w:xz", preset=9) as archive:
        for path in sorted(paths):
            name = path.relative_to(root)
            if LEFT_OUT.isdisjoint(name.parts):
                content = path.read_bytes() if path.is_file() else bytes(path.resolve())
                if path.suffix == ".zst":
                    content = zstandard.open(io.BytesIO(content)).read()
                assert not (found := [text for text in private if text.encode() in content]), (
                    path,
                    found,
                )
                archive.add(path, str(name), recursive=False)
    target.write_bytes((HOME / "draft").read_bytes())


def main(commit, *names):
    if sys.prefix != str(VENV):
        os.environ["PRIVATE"] = f"{ROOT}:{sys.base_prefix}:{Path.home()}/"
        script = (
            f"mount -t tmpfs tmpfs {HOME}; mkdir {VENV} {HOME}/tmp; hostname login; "
            f'mount --bind "$0" {VENV}; TMPDIR={HOME}/tmp exec {VENV}/bin/python "$@"'
        )
        os.execvp("unshare", ["unshare", "-mu", "sh", "-ec", script, sys.prefix, *sys.argv])
    private = os.environ.pop("PRIVATE").split(":")
    CHECKOUT.mkdir()
    packed = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", CHECKOUT], input=packed, check=True)
    program_of(CHECKOUT, CHECKOUT)
    with warm_starts():
        for name in names or ["docs", *PARTS]:
            target = PACKED / f"{commit}-{name}.tar.xz"
            if name == "docs":
                pages = [*CHECKOUT.rglob("*.md"), *CHECKOUT.glob("examples/*.*")]
                pack(target, CHECKOUT, set(pages), private)
            else:
                folder = PARTS[name]().dir
                if name != "runs":  # only a job that is resumed needs its snapshot
                    shutil.rmtree(folder / ".llmb/code", ignore_errors=True)
                pack(target, folder, folder.rglob("*"), private)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The launcher's start-up, large plans, many runs and, as root with Slurm, many submissions.

python benchmarks/launcher.py [--peer PATH/llmb-run --recipes ITS_RECIPE_TREE]
"""

import argparse
import compileall
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import yaml
from measure import ROOT, alternate, report, timed

from llmb_run.config.workload.catalog import read_recipes
from support.install import BIN, Install
from support.recipes import recorded_run
from support.slurm import Cluster, slurm_is_usable

H100 = {
    "gpu_type": "h100",
    "slurm": {"account": "a", "gpu_partition": "gpu", "cpu_partition": "cpu"},
}
FLOOR = """
import pathlib, sys, pydantic, typer, yaml
pydantic.create_model("Recipe", name=(str, ...))
for path in pathlib.Path(sys.argv[1]).rglob("metadata.yaml"):
    yaml.load(path.read_bytes(), yaml.CSafeLoader)
"""


def command(site, line, program=BIN / "llmb-run"):
    return partial(timed, [program, *line.split()], cwd=site.dir, env=site.env)


def seconds(results):
    return [elapsed for elapsed, _ in results]


def against_the_peer(folder, peer, recipes):
    keys = [key for key, recipe in read_recipes(recipes, print).items() if not recipe.native]
    site = Install(folder)
    launcher = {"llmb_repo": str(recipes), "llmb_install": str(folder), "gpu_type": "h100"}
    config = {"launcher": launcher, "slurm": H100["slurm"], "workloads": {"installed": keys}}
    site.config.write_text(yaml.safe_dump(config))
    floor = partial(timed, [sys.executable, "-c", FLOOR, recipes])
    times = alternate(15, floor=floor, peer=command(site, "list", peer))
    report(
        "our libraries alone, over the peer's `list`",
        seconds(times["floor"]),
        seconds(times["peer"]),
        "none",
    )
    for line, target in (("list", 0.5), ("submit --max-scale 512 --dry-run", 0.7)):
        times = alternate(15, ours=command(site, line), peer=command(site, line, peer))
        report(
            f"`{line}`, our seconds over the peer's",
            seconds(times["ours"]),
            seconds(times["peer"]),
            f"<= {target}",
        )


def large_plans(folder):
    site = Install(folder, **H100)
    line = (
        "submit -w pretrain_llama3.1_8b -d bf16 --scale 8 --dry-run --set seed=[{}] --set "
        "max_steps=[{}]"
    )
    # Every job differs from every other, which is the costly case.
    lists = [",".join(map(str, range(10, 10 + count))) for count in (10, 100)]
    times = alternate(
        5,
        large=command(site, line.format(lists[1], lists[1])),
        small=command(site, line.format(*lists)),
    )
    report(
        "a dry run of 10,000 jobs over one of 1,000",
        seconds(times["large"]),
        seconds(times["small"]),
        "<= 10",
    )
    print(f"  peak {max(memory for _, memory in times['large']):.0f} MB; target < 150")


def many_runs(folder):
    site = Install(folder, **H100)
    [job] = site.plan("-w pretrain_llama3.1_8b -d bf16 --scale 8")
    for scale in (8, 16, 32, 64):
        first = recorded_run(site, 7000 * scale, scale, params=job["params"]).dir
        for number in range(2, 2501):
            shutil.copytree(first, first.with_name(f"{number:04}"))
    for line in ("jobs", "report"):
        _, *warm = (command(site, line)() for _ in range(6))
        middle, peak = sorted(seconds(warm))[2], max(memory for _, memory in warm)
        print(f"`{line}` over 10,000 runs: {middle:.2f} s, {peak:.0f} MB; target 2 s, 300 MB")


def many_submissions(folder):
    with Cluster(nodes=2, accounting=True) as cluster:
        site = Install(folder, cluster)
        line = "submit -w finetune_qwen_tiny -d fp32 --scale 2 --slurm-arg hold"
        script = site.write("job.sbatch", site.call(f"{line} --show-script").out)
        loop = ["bash", "-ec", f"for _ in $(seq 200); do sbatch --parsable {script}; done"]

        def drained(submit):
            result = submit()
            assert len(cluster.queued()) == 200
            cluster.drain()
            return result

        times = alternate(
            7,
            ours=partial(drained, command(site, f"{line} -r 200")),
            loop=partial(drained, partial(timed, loop, env=site.env)),
        )
    report(
        "200 submissions, our seconds over a shell loop's",
        seconds(times["ours"]),
        seconds(times["loop"]),
        "<= 1.5",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="NVIDIA's llmb-run")
    parser.add_argument("--recipes", type=Path, help="the recipe tree for both")
    flags = parser.parse_args()
    if bool(flags.peer) != bool(flags.recipes):
        sys.exit("--peer and --recipes go together.")
    compileall.compile_dir(ROOT / "src", quiet=1)  # as install.sh does
    with tempfile.TemporaryDirectory() as scratch:
        if flags.peer:
            against_the_peer(Path(scratch, "peer"), flags.peer.absolute(), flags.recipes.absolute())
        large_plans(Path(scratch, "plans"))
        many_runs(Path(scratch, "runs"))
        if slurm_is_usable():
            many_submissions(Path(scratch, "slurm"))
        else:
            print("Submission was not measured: that needs root and Slurm's daemons.")

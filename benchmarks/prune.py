"""The time and memory of `prune` over 10,000 runs, beside those of `jobs`.

python benchmarks/prune.py
"""

import json
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import alternate, report, timed

from support.install import BIN, Install
from support.simulated_slurm import SimulatedSlurm

RUNS = 10_000


def nightly_install(folder):
    """Each run has a script, a batch and a checkpoint. Half are old, and all name one model."""
    site = Install(folder, slurm={"gpu_partition": "gpu"})
    with SimulatedSlurm(private=True).installed() as slurm:
        site.call("submit -w pretrain_llama3.1_tiny -d fp32 --scale 1 --env BASE=/x/0002/model")
        [job] = slurm.jobs
        slurm.end(job, "COMPLETED")
        slurm.purge()
        site.call("jobs")
    first = job.run_dir
    [batch] = folder.glob(".llmb/batches/*")
    texts = {path.name: path.read_text() for path in first.iterdir() if path.is_file()}
    [link] = (path for path in batch.iterdir() if path.is_symlink())
    for number in range(2, RUNS + 1):
        run = first.with_name(f"{number:04}")
        moment = time.time() - (40 if number <= RUNS // 2 else 1) * 86_400
        for name, text in texts.items():
            site.write(run / name, text.replace(str(first), str(run)))
        record = json.loads(texts["run.json"]) | {"id": f"{number:032x}", "user": None}
        record["submitted_at"] = moment
        site.write(run / "run.json", json.dumps(record))
        site.write(run / "checkpoints/step-1/weights", "x")
        if number == 2:
            site.write(run / "model/weights", "x")
        for path in run.rglob("*"):
            os.utime(path, (moment, moment))
        copy = batch.with_name(f"{int(moment * 1e9)}-{number:08x}")
        copy.mkdir()
        shutil.copy(batch / "batch.json", copy)
        (copy / link.name).symlink_to(run)
    return site


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        site = nightly_install(Path(scratch))
        listing = site.json("prune")
        print(f"{len(listing['items'])} items can go, and {len(listing['kept'])} must stay")
        command = partial(timed, cwd=site.dir, env=site.env)
        lines = {name: partial(command, [BIN / "llmb-run", name]) for name in ("prune", "jobs")}
        results = alternate(3, **lines)
        seconds = {name: [elapsed for elapsed, _ in results[name]] for name in lines}
        report("`prune` over `jobs`", seconds["prune"], seconds["jobs"], "none")
        print(f"  peak {max(memory for _, memory in results['prune']):.0f} MB")

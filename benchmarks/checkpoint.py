"""Save and load a checkpoint of 1.1 GB on a lab node with a limited disk, beside fio.

python benchmarks/checkpoint.py [--disk PERCENT] [--ranks N] [--set NAME=VALUE]...

One job saves in the background and is killed during its second save. It is resumed with a cold page
cache, and then cancelled, which makes it save while it waits. It needs root and fio, and takes
about four minutes.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import measure  # noqa: F401  (makes the tests' support importable)

from support import eventually
from support.install import Install, events, reach_step, sets
from support.slurm import SCRIPT, Cluster

# 93 million weights, each stored with AdamW's two moments.
MODEL = {"model_type": "llama", "num_hidden_layers": 6, "hidden_size": 1024, "vocab_size": 8192}
MODEL |= {"num_attention_heads": 8, "intermediate_size": 2816}
WAIT_S = 600


def fio_rate(lab, path, direction, megabytes):
    """Node n1's bytes a second, past the page cache."""
    options = f"--name=rate --rw={direction} --bs=4M --size={megabytes}M --direct=1 --end_fsync=1"
    options += " --ioengine=libaio --iodepth=4 --output-format=json"
    printed = lab.ask(SCRIPT, "on", lab.dir, "n1", "fio", *options.split(), f"--filename={path}")
    return json.loads(printed)["jobs"][0][direction]["bw_bytes"]


def drop_from_page_cache(paths):
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def kill_and_resume(site, line, interval):
    """Return the ended job, and the checkpoints that the kill left."""
    job = site.submit(line)
    folder = Path(job["run_dir"], "checkpoints")
    eventually(lambda: any(folder.glob(f"incomplete-{2 * interval}/*.distcp")), WAIT_S, 0.02)
    os.kill(events(job, "start")[0]["ranks"][-1]["pid"], signal.SIGKILL)
    site.finished(job, code=None)
    left = sorted(path.name for path in folder.iterdir())
    drop_from_page_cache(folder.glob("step-*/*"))
    [job] = site.json(f"jobs resume {job['job_id']}")
    eventually(lambda: len(events(job, "start")) == 2, WAIT_S, 0.5)
    reach_step(job, interval + 3, attempt=2)
    site.run(f"jobs cancel {job['job_id']}")
    site.finished(job, code=None)
    return job, left


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", type=int, default=100, help="percent of 40 MB/s; 0 is no limit")
    parser.add_argument("--ranks", type=int, default=1, help="all on the one node")
    parser.add_argument("--interval", type=int, default=40, help="steps; they must outlast a save")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    flags = parser.parse_args()
    interval = flags.interval
    with Cluster(nodes=1, switches=1) as lab, tempfile.TemporaryDirectory() as scratch:
        if flags.disk:
            lab.degrade("n1", "disk", flags.disk)
        site = Install(Path(scratch), cluster=lab, gpus_per_node=flags.ranks)
        sample = site.dir / "fio"
        megabytes = 256 if flags.disk else 1024
        rates = {way: fio_rate(lab, sample, way, megabytes) for way in ("write", "read")}
        sample.unlink()
        model = site.write("config.json", json.dumps(MODEL))
        line = f"-w pretrain_custom -s config -d fp32 --scale {flags.ranks} "
        line += sets(model=model, seq_len=64, max_steps=10_000, memory="8G") + " "
        line += sets(checkpoint_interval=interval, checkpoint_background=True)
        line += "".join(f" --set {setting}" for setting in flags.set)
        job, left = kill_and_resume(site, line, interval)
        background, blocking = events(job, "checkpoint")
        [load] = events(job, "restore")
        steps = events(job, "step")

    size = blocking["bytes"]
    print(f"A checkpoint of {size / 1e9:.2f} GB, from {flags.ranks} rank(s):")
    shares = []
    for name, seconds, way in [
        ("Save", blocking["save_s"], "write"),
        ("Save in the background", background["save_s"], "write"),
        ("Load", load["load_s"], "read"),
    ]:
        shares.append(size / seconds / rates[way])
        print(
            f"{name}: {seconds:.1f} s, {size / seconds / 1e6:.1f} MB/s, {shares[-1]:.0%} of fio's "
            f"{rates[way] / 1e6:.1f} MB/s; target 80% on a limited disk"
        )
    stall = background["stall_s"] / blocking["save_s"]
    print(f"Stall: {background['stall_s']:.2f} s, {stall:.1%} of a save; target under 20%")
    first_losses = {step["step"]: step["loss"] for step in reversed(steps)}
    repeated = [step for step in steps if step["time"] > load["time"]]
    gap = max(abs(step["loss"] - first_losses[step["step"]]) for step in repeated)
    print(
        f"The kill left {' and '.join(left)}. The job went on after step {load['step']}, and "
        f"{len(repeated)} repeated losses differ by {gap:g}; target step {interval}, and 1e-6"
    )
    is_fast = not flags.disk or (size >= 1e9 and min(shares) >= 0.8 and stall < 0.2)
    sys.exit(0 if is_fast and load["step"] == interval and gap <= 1e-6 else 1)


if __name__ == "__main__":
    main()

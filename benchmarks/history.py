"""How well `history` dates changes and names nodes, and its time and memory over 10,000 runs.

python benchmarks/history.py [changes] [slides] [nodes] [speed] [--trials N]
"""

import argparse
import compileall
import json
import os
import random
import shutil
import statistics
import tempfile
import time
import uuid
from pathlib import Path

from measure import ROOT, timed

from support.install import BIN, Install
from support.nightlies import (
    correlated,
    heavy_tailed,
    history_of,
    moment,
    night,
    nightly_run,
    normal,
    sample,
    slide,
    trend_of,
)

NIGHTS = 60
NODES = [f"n{number:02}" for number in range(16)]


def rates(rng, noise, loss=0.0, start=NIGHTS, end=NIGHTS):
    return [1000 * (1 - loss * (start <= n < end)) * (1 + noise(rng)) for n in range(NIGHTS)]


def is_step_near(change, number):
    return not change.is_gradual and night(number - 1) <= change.night <= night(number + 1)


def changes(trials):
    """A trial counts only if it shows the planted changes and no other."""
    rng = random.Random(0)

    def steady(noise):
        return bool(trend_of(rates(rng, noise)).changes)

    def steady_with_remark(noise):
        trend = trend_of(rates(rng, noise))
        return bool(trend.changes or trend.recent)

    def dated(noise, loss=0.05):
        start = rng.randint(3, NIGHTS - 3)
        found = trend_of(rates(rng, noise, loss, start)).changes
        return len(found) == 1 and is_step_near(found[0], start)

    def repaired(noise):
        start = rng.randint(5, NIGHTS - 15)
        end = start + rng.randint(4, 10)
        found = trend_of(rates(rng, noise, 0.05, start, end)).changes
        return len(found) == 2 and is_step_near(found[0], start) and is_step_near(found[1], end)

    def bad_nights(noise):
        start = rng.randrange(NIGHTS)
        return bool(trend_of(rates(rng, noise, 0.1, start, start + rng.randint(1, 2))).changes)

    cases = [
        ("A lasting loss of 5% is dated within one night", dated, ">= 95%"),
        ("A steady history shows a change", steady, "< 5%"),
        ("  or one that is not yet lasting", steady_with_remark, "none"),
        ("A lasting loss of 3% is dated within one night", lambda n: dated(n, 0.03), "none"),
        ("A loss of 5% and its repair 4 to 10 nights later are both dated", repaired, "none"),
        ("One or two nights that lose 10% show as a lasting change", bad_nights, "none"),
    ]
    print(f"{trials} histories of {NIGHTS} nights with 1% noise, normal / heavy-tailed:")
    for title, trial, target in cases:
        shares = [
            sum(trial(noise) for _ in range(trials)) / trials for noise in (normal, heavy_tailed)
        ]
        print(f"{title}: {shares[0]:.1%} / {shares[1]:.1%}; target {target}", flush=True)


def wandering(trials):
    for correlation, nights in ((0.6, NIGHTS), (0.6, 14), (0.8, NIGHTS), (0.8, 14)):
        rng = random.Random(0)
        false_alarms = 0
        for _ in range(trials):
            offsets = correlated(rng, correlation, nights)
            false_alarms += bool(trend_of([1000 * (1 + offset) for offset in offsets]).changes)
        title = f"Steady for {nights} nights, with a correlation of {correlation} between them"
        print(f"{title}: {false_alarms / trials:.1%} show a change", flush=True)


def slides(trials):
    """A slide is found if there is a lasting loss and no gain, be it called a step or gradual."""
    rng = random.Random(0)
    cases = {f"10% over {nights} nights": slide(0.1, nights) for nights in (14, 20, 30, 60)}
    cases |= {
        "15% over 20 nights": slide(0.15, 20),
        "30% over 14 nights": slide(0.3, 14),
        "5% over 30 nights": slide(0.05, 30),
        "10% over 14 nights, after 46 steady ones": [1] * 46 + slide(0.1, 14),
        "10% over 14 nights, then 46 steady ones": slide(0.1, 14) + [0.9] * 46,
        "10% over 30 nights, ever faster": slide(0.1, 30, power=2),
        "10% over 30 nights, ever slower": slide(0.1, 30, power=0.5),
        "10% over 30 nights, without weekends": [
            level if number % 7 < 5 else 0 for number, level in enumerate(slide(0.1, 30))
        ],
        "10% over 14 nights, one of which loses 10% more": [
            level * (0.9 if number == 5 else 1) for number, level in enumerate(slide(0.1, 14))
        ],
    }

    def changes_in(levels, noise):
        return trend_of([1000 * level * (1 + noise(rng)) for level in levels]).changes

    def shares(levels, noise):
        found = gradual = 0
        for _ in range(trials):
            changes = changes_in(levels, noise)
            found += bool(changes) and all(change.is_loss for change in changes)
            gradual += [(change.is_loss, change.is_gradual) for change in changes] == [(True, True)]
        return f"{found / trials:.1%} ({gradual / trials:.1%})"

    print("Slides that are found (as one gradual loss), normal / heavy-tailed; target >= 95%:")
    for title, levels in cases.items():
        print(f"{title}: {shares(levels, normal)} / {shares(levels, heavy_tailed)}", flush=True)
    print(f"20% over 30 nights, 0.2% noise: {shares(slide(0.2, 30), lambda r: normal(r) / 5)}")
    stepped = [level * (0.95 if n >= 30 else 1) for n, level in enumerate(slide(0.1, NIGHTS))]
    dated = [
        sum(
            any(is_step_near(item, 30) for item in changes_in(stepped, noise))
            for _ in range(trials)
        )
        for noise in (normal, heavy_tailed)
    ]
    title = "A 5% step amid 10% over 60 nights is dated"
    print(f"{title}: {dated[0] / trials:.1%} / {dated[1] / trials:.1%}", flush=True)


def nodes(trials):
    """One run a night on 4 nodes drawn from 16. No rank or check reveals the slow node."""
    rng = random.Random(0)

    def named(slowdown):
        samples = []
        for number in range(NIGHTS):
            used = rng.sample(NODES, 4)
            rate = 1000 * (1 + normal(rng)) * (1 - slowdown * (NODES[0] in used))
            samples.append(sample(number, rate, nodes=used))
        return [item.node for item in history_of(samples).nodes if item.is_named]

    for slowdown in (0.1, 0.05):
        share = sum(named(slowdown) == NODES[:1] for _ in range(trials)) / trials
        print(f"A node that slows its runs by {slowdown:.0%} is named, and no other: {share:.1%}")
    share = sum(bool(named(0)) for _ in range(trials)) / trials
    print(f"A node is named where none is slow: {share:.1%}", flush=True)


def many_runs(site):
    """250 nights of 8 configurations, 5 repeats each, on nodes that differ from run to run."""
    rng = random.Random(0)
    [job] = site.plan("-w pretrain_llama3.1_8b -d bf16 --scale 8")
    job_id = 0
    for scale in (8, 16, 32, 64):
        for algorithm in ("Ring", "Tree"):
            env = {"NCCL_ALGO": algorithm}
            options = {"scale": scale, "params": job["params"], "env": env, "resources": {}}
            first = nightly_run(site, 0, 7000 * scale, name=algorithm, **options).dir
            names = ("run.json", "state.json", "result.json")
            record, state, result = (json.loads((first / name).read_text()) for name in names)
            shutil.rmtree(first)
            for number in range(1250):
                job_id += 1
                used = [f"node{n}" for n in rng.sample(range(64), scale // 4)]
                record |= {"id": uuid.uuid4().hex, "job_id": str(job_id)}
                record["submitted_at"] = moment(number // 5) + job_id / 10
                state["status"]["job_id"] = str(job_id)
                is_late = number >= 1000
                rate = 7000 * scale * (1 + normal(rng)) * (0.95 if is_late else 1)
                result |= {"tokens_per_s": rate, "nodes": used}
                result["versions"]["driver"] = "580.2" if is_late else "580.1"
                for rank in result["ranks"]:
                    rank |= {"host": used[rank["rank"] // 4], "speed": 1 + normal(rng)}
                folder = first.with_name(f"{number + 1:04}")
                folder.mkdir()
                for name, content in zip(names, (record, state, result), strict=True):
                    (folder / name).write_text(json.dumps(content))


def cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def speed(folder):
    slurm = {"account": "a", "gpu_partition": "gpu", "cpu_partition": "cpu"}
    site = Install(folder, gpu_type="h100", slurm=slurm)
    many_runs(site)
    compileall.compile_dir(ROOT / "src", quiet=1)  # as install.sh does
    time.sleep(3)  # files that were written a moment ago are not indexed

    def measure(title, line, before=lambda: None):
        results = []
        began = cpu_seconds()
        for _ in range(3):
            before()
            results.append(timed([BIN / "llmb-run", *line.split()], cwd=site.dir, env=site.env))
        seconds = statistics.median(elapsed for elapsed, _ in results)
        cpu = (cpu_seconds() - began) / len(results)
        peak = max(megabytes for _, megabytes in results)
        print(f"{title}: {seconds:.2f} s ({cpu:.2f} s of CPU), {peak:.0f} MB", flush=True)

    print("Over 10,000 runs; the target for `history` is 3 s and 300 MB:")
    index = site.dir / f".llmb/history-{os.getuid()}.json.gz"
    measure("`history`, first call", "history", lambda: index.unlink(missing_ok=True))
    measure("`history`, later calls", "history")
    measure("`history --json`, later calls", "history --json")
    measure("`history --format csv`, later calls", "history --format csv")
    measure("`report`, for comparison", "report")
    history = site.json("history")
    dates = [
        [change["night"] for change in item["trends"][0]["changes"]]
        for item in history["configurations"]
    ]
    assert len(history["runs"]) == 10_000 and dates == [[night(200)]] * 8, dates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="changes, slides, nodes or speed; by default all")
    parser.add_argument("--trials", type=int, default=1000)
    flags = parser.parse_args()
    parts = flags.parts or ["changes", "slides", "nodes", "speed"]
    if unknown := set(parts) - {"changes", "slides", "nodes", "speed"}:
        parser.error(f"{min(unknown)} is not a valid part. Use changes, slides, nodes or speed")
    if "speed" in parts:  # first, as a child's peak memory is never less than this process's
        with tempfile.TemporaryDirectory() as scratch:
            speed(Path(scratch))
    if "changes" in parts:
        changes(flags.trials)
        wandering(flags.trials)
    if "slides" in parts:
        slides(flags.trials)
    if "nodes" in parts:
        nodes(flags.trials)

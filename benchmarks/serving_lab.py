"""Serve a model on two lab nodes, slow one's processor, and see what the gate names.

python benchmarks/serving_lab.py [--faulty RUNS] [--healthy RUNS] [--percent N] [--model MODEL]

It needs root, llama-server on the PATH and an otherwise idle machine. The installer fetches AIPerf
and SmolLM2-135M. A run takes about two minutes. It also reads the servers' own counts of tokens.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure  # noqa: F401  (makes the tests' support importable)

from support import eventually
from support.install import Install
from support.slurm import SCRIPT, Cluster

NODES = ["n1", "n2"]
# Runs on a node until its server has gone, and prints the time and the count.
READ_COUNTER = """
import http.client, re, sys, time
while True:
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    print(time.time(), re.search(r"^llamacpp:tokens_predicted_total (.*)", text, re.M)[1])
    time.sleep(0.2)
"""


def read_counter(lab, node, run_dir):
    def port():
        logs = "".join(log.read_text() for log in run_dir.glob("*.out"))
        return re.search(rf"^{node}: .* is ready on port (\d+)", logs, re.M)

    found = eventually(port, 300, 0.2)
    command = [SCRIPT, "on", lab.dir, node, sys.executable, "-S", "-c", READ_COUNTER, found[1]]
    with (run_dir / f"counter-{node}").open("w") as file:
        return subprocess.Popen(command, stdout=file, stderr=subprocess.DEVNULL)


def counted_rate(run_dir, node):
    """The server's tokens a second over the timed requests of the highest level's rounds."""
    lines = (run_dir / f"counter-{node}").read_text().splitlines()
    samples = [tuple(map(float, line.split())) for line in lines]
    rates = []
    for path in run_dir.glob(f"servers/{node}-*/concurrency-4*/profile_export.jsonl"):
        requests = [json.loads(line)["metadata"] for line in path.read_text().splitlines()]
        timed = [item for item in requests if item["benchmark_phase"] == "profiling"]
        began = min(item["request_start_ns"] for item in timed) / 1e9
        ended = max(item["request_end_ns"] for item in timed) / 1e9
        before, after = (next(n for at, n in samples if at >= edge) for edge in (began, ended))
        rates.append((after - before) / (ended - began))
    return sum(rates) / len(rates)


def serve(lab, site, flags):
    """Return each node's reported throughput, and that over its server's count."""
    job = site.submit(f"-w inference_serving --scale 2 --set engine_args=--metrics {flags}")
    run_dir = Path(job["run_dir"])
    readers = [read_counter(lab, node, run_dir) for node in NODES]
    site.finished(job, code=None)
    for reader in readers:
        reader.wait()
    result = json.loads((run_dir / "result.json").read_text())
    assert result["valid"], result["invalid_reason"]
    rates = {
        item["labels"]["node"]: item["value"]
        for item in result["measurements"]
        if item["name"] == "output_throughput"
    }
    return rates, [rates[node] / counted_rate(run_dir, node) for node in NODES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faulty", type=int, default=2)
    parser.add_argument("--healthy", type=int, default=2)
    parser.add_argument("--percent", type=int, default=70)
    parser.add_argument("--model", help="a folder or a GGUF file, in place of SmolLM2")
    flags = parser.parse_args()
    model = f"--set model={flags.model}" if flags.model else ""
    faults = [None] * flags.healthy + [NODES[(n + 1) % 2] for n in range(flags.faulty)]
    named = blamed = 0
    with Cluster(nodes=2, switches=1) as lab, tempfile.TemporaryDirectory() as scratch:
        # The lab cannot reach the hub, so this runs outside it.
        Install(Path(scratch)).run("express --workloads inference_serving", program="llmb-install")
        site = Install(Path(scratch), cluster=lab)
        rates, ratios = serve(lab, site, model)
        site.run("report --output baseline.json")
        print(f"baseline: {rates}", flush=True)
        for slow in faults:
            for node in NODES:
                lab.degrade(node, "cpu", flags.percent if node == slow else 100)
            began = time.time()
            rates, own = serve(lab, site, model)
            ratios += own
            gate = site.run("compare --baseline baseline.json --json", code=None)
            [verdict] = json.loads(gate.out)
            failing = [item for item in verdict["findings"] if item["severity"] == "fail"]
            found = {node for item in failing for node in item["nodes"]}
            named += slow in found and gate.code == 3
            blamed += len(found - {slow})
            fault = f"{slow} at {flags.percent}%" if slow else "healthy"
            shown = ", ".join(f"{node} {rate:.1f}" for node, rate in rates.items())
            print(f"{time.time() - began:.0f} s, {verdict['verdict']}: {fault}; tokens/s: {shown}")
            for item in verdict["findings"]:
                print(f"  {item['message']}")
            sys.stdout.flush()
        site.run("report --output report.html", code=None)
        is_drawn = "tokens/s for each user" in Path(scratch, "report.html").read_text()
    print(
        f"Named {named} of {flags.faulty} slow nodes, and blamed {blamed} healthy one(s). "
        f"{len(ratios)} rates were {min(ratios):.3f} to {max(ratios):.3f} of the servers' counts."
    )
    is_close = all(0.95 <= ratio <= 1.05 for ratio in ratios)
    sys.exit(0 if named == flags.faulty and not blamed and is_close and is_drawn else 1)


if __name__ == "__main__":
    main()

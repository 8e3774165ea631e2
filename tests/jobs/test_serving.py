"""The serving benchmark with real llama.cpp and AIPerf, through the installed commands."""

import http.client
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from llmb_run.checks.serving import guard
from llmb_run.checks.serving.engines import DeviceGroup
from llmb_run.checks.serving.gguf import convert
from llmb_run.checks.serving.server import ModelServer, free_port
from llmb_run.config.workload.recipe import Recipe
from support import WORKLOADS, eventually
from support.install import ANY_RANK_SPEED, Install, events, sets
from support.serving import processes_with, write_model

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.program("llama-server")]

TOKEN = "hf_" + "aB3dE5fG7h" * 4


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """An install for which the installer has fetched AIPerf."""
    site = Install(tmp_path_factory.mktemp("serving"))
    # Keeps the converted models out of the user's cache, and shares the hub's.
    site.env["HF_HUB_CACHE"] = f"{site.env.pop('HF_HOME')}/hub"
    site.env["HF_HOME"] = str(site.dir / "hf")
    site.run("express --workloads inference_serving", program="llmb-install")
    assert len(list(site.dir.glob("hf/llmb-gguf/*/model.gguf"))) == 1
    # With a smaller model, AIPerf would be the bottleneck.
    model = write_model(site.dir / "model", width=512, blocks=8)
    short = sets(model=model, input_tokens=8, output_tokens=24)
    site.flags = f"-w inference_serving {short} {ANY_RANK_SPEED}"
    yield site
    site.end_local_jobs()


def leftovers(site):
    return processes_with(f"LLMB_AIPERF_HOME={site.dir}")


def titles(site):
    """The job's processes by id. AIPerf's lose their environment as they set their titles."""
    marked = leftovers(site)
    found = {}
    for pid, _, session in guard.processes():
        if session in marked:
            with suppress(OSError):
                found[pid] = Path(f"/proc/{pid}/cmdline").read_bytes()
    return found


def test_two_servers_reach_the_report_the_gate_and_the_history(site):
    limits = sets(waves=2, max_ttft_ms=60000, max_tpot_ms=1)
    job = site.submit(f"{site.flags} --scale 2 {limits} --env HF_TOKEN={TOKEN}")
    site.finished(job, code=None)
    folder = Path(job["run_dir"])
    result = json.loads((folder / "result.json").read_text())
    assert result["valid"], result["invalid_reason"]
    assert {"llama.cpp", "aiperf"} <= result["versions"].keys()
    judged = {m["labels"]["device"]: m["value"] for m in result["measurements"] if m["judged"]}
    spans = []
    for device, rate in judged.items():
        [export] = folder.glob(f"servers/*-{device.replace(':', '')}/concurrency-4/*.jsonl")
        requests = [json.loads(text)["metadata"] for text in export.read_text().splitlines()]
        timed = [item for item in requests if item["benchmark_phase"] == "profiling"]
        began = min(item["request_start_ns"] for item in timed)
        ended = max(item["request_end_ns"] for item in timed)
        assert rate == pytest.approx(2 * 4 * 24 / (ended - began) * 1e9, rel=0.05)
        first_reply = min(item["request_end_ns"] for item in requests)
        spans.append((min(item["request_start_ns"] for item in requests), first_reply))
    assert list(judged) == ["cpu:0", "cpu:1"]
    # Neither server answered until both had their requests.
    assert max(sent for sent, _ in spans) < min(answered for _, answered in spans)
    assert not leftovers(site)
    assert not [p for p in folder.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()]
    site.call("report --output report.html", code=None)
    assert "tokens/s for each user" in (site.dir / "report.html").read_text()
    site.call("report --output baseline.json", code=None)
    assert "No level met the latency" in site.call("compare --baseline baseline.json", code=3).out
    assert "output_throughput" in site.call("history", code=None).out


def test_tune_ranks_by_throughput(site):
    sweep = "--set 'concurrency=[1,8]' --set levels=1 --set waves=2"
    tuning = site.json(f"tune {site.flags} --scale 1 {sweep}")
    assert tuning["metric"] == "output_throughput"
    best = tuning["candidates"][0]
    assert best["settings"] == {"concurrency": "8"} and best["place"] != "slower"


def test_a_server_that_does_not_start_is_diagnosed(site):
    done = site.run(f"submit {site.flags} --scale 1 --set engine_args=--fast --wait", code=None)
    assert done.code and "a model server failed" in done.err
    assert "did not start (exit status 1): error: invalid argument: --fast" in done.err


@pytest.mark.parametrize("victim", ["server", "rank", "job"])
def test_nothing_outlives_the_job(site, victim):
    job = site.submit(f"{site.flags} --scale 1 --set waves=1000")
    eventually(lambda: any(b"aiperf worker_" in t for t in titles(site).values()), pause=0.2)
    started = titles(site)
    if victim == "server":
        [server] = (pid for pid, title in started.items() if title.startswith(b"llama-server"))
        os.kill(server, signal.SIGKILL)
    elif victim == "rank":
        os.kill(events(job, "start")[0]["ranks"][0]["pid"], signal.SIGKILL)
    else:
        site.run(f"jobs cancel {job['job_id']}")
    ending = site.run(f"jobs wait {job['job_id']}", code=None)
    eventually(lambda: not started.keys() & {pid for pid, _, _ in guard.processes()}, 10)
    assert not leftovers(site)
    assert ending.code and ("cpu:0 died (signal 9)" in ending.err) == (victim == "server")


@pytest.mark.train
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_a_converted_model_continues_a_prompt_as_transformers_does(tmp_path, dtype):
    import torch
    from transformers import LlamaForCausalLM

    folder = write_model(tmp_path / "model")
    convert(folder, tmp_path / "model.gguf", dtype)
    schema = Recipe.read(WORKLOADS / "inference_serving/metadata.yaml").schema
    spec = schema.spec("135m", dtype, 1, "cpu", {})
    port = free_port([])
    server = ModelServer(spec, tmp_path / "model.gguf", DeviceGroup("cpu:0"), port, tmp_path)
    prompt = list(range(260, 290))
    try:
        eventually(lambda: server.check_alive() or server.is_ready())
        request = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"*'}
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/completion", json.dumps(request | {"ignore_eos": True}))
        [token] = json.load(connection.getresponse())["completion_probabilities"]
    finally:
        server.process.close()
    logits = LlamaForCausalLM.from_pretrained(folder)(torch.tensor([prompt])).logits[0, -1]
    expected = logits.log_softmax(0).tolist()
    found = {item["id"]: item["logprob"] for item in token["top_logprobs"]}
    assert len(found) == 20
    assert found == pytest.approx(
        {n: expected[n] for n in found}, abs=0.2 if dtype == "bf16" else 0.03
    )

"""The serving benchmark without an engine: its plans, its rules, and its hold on its processes."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from llmb_run.checks.serving import engines
from llmb_run.checks.serving.figures import BadLoad, CpuUse, LoadFigures, read_figures
from llmb_run.checks.serving.gguf import convert
from llmb_run.checks.serving.judging import ServingJudge
from llmb_run.checks.serving.load import write_prompts
from llmb_run.checks.serving.process import GuardedProcess, ProgramFailed
from llmb_run.checks.serving.server import ModelServer
from llmb_run.config.workload.recipe import Recipe
from llmb_run.contract.errors import LlmbError, UserError
from llmb_run.contract.params.serving import ServingParams
from llmb_run.contract.records.measurement import Finding, Measurement, Reporter
from llmb_run.jobs.diagnosis.wordings import cause_in
from support import ROOT, WORKLOADS, eventually
from support.hub import serving
from support.serving import processes_with, write_model

SCHEMA = Recipe.read(WORKLOADS / "inference_serving/metadata.yaml").schema
H100S = {"gpu_type": "h100", "gpus_per_node": 8, "slurm": {"gpu_partition": "gpu"}}
TOKEN = "hf_" + "aB3dE5fG7h" * 4


def spec_of(gpu_type="h100", scale=8, **params):
    return SCHEMA.spec("8b", "bf16", scale, gpu_type, params)


def script_of(site, flags=""):
    return site.call(f"submit --dry-run --show-script -w inference_serving --scale 16 {flags}").out


def test_each_gpu_engine_gets_its_image_and_the_installs_aiperf(install):
    site = install(**H100S)
    script = script_of(site)
    assert "--container-image=vllm/vllm-openai:v0.35.0" in script
    assert f"LLMB_AIPERF_HOME={site.dir}/cache/aiperf" in script
    assert f"cache_mounts={site.dir}/cache:" in script
    assert "--container-image=lmsysorg/sglang:" in script_of(site, "--set engine=sglang")
    assert "--container-image" not in script_of(site, "--set engine=llama.cpp")


def test_the_workloads_own_settings_replace_the_image_and_the_clusters_do_not(install):
    shared = {"image": "training:1", "runtime": "apptainer", "mounts": ["/data"]}
    script = script_of(install("a", **H100S, container=shared))
    assert "docker://vllm/vllm-openai:" in script and "--bind /data:/data" in script
    for name, own, expected in [
        ("b", {"container": {"image": "mine:1"}}, "--container-image=mine:1"),
        ("c", {"venv_path": "/opt/vllm"}, "/opt/vllm/bin/python3"),
    ]:
        script = script_of(install(name, **H100S, workloads={"config": {"inference_serving": own}}))
        assert expected in script and "vllm-openai" not in script


@pytest.mark.parametrize(
    ("settings", "flags", "expected"),
    [
        (H100S, "--scale 16 --set tp=16", "cannot span nodes"),
        (H100S, "--scale 4 --set tp=3", "does not divide the 4"),
        (H100S, "--scale 1 --set 'engine_args=--host=0.0.0.0'", "cannot have --host"),
        (H100S, "--scale 1 --set 'engine_args=--hf_token abc'", "cannot have --hf-token"),
        (H100S, f"--scale 1 --set 'engine_args=--x {TOKEN}'", "has a secret"),
        (H100S, '--scale 1 --set "engine_args=--x \'a"', "not a valid command line"),
        (H100S | {"gpu_type": "mi300x"}, "--scale 1", "built for CUDA"),
        ({}, "--scale 1 --set engine=vllm", "needs GPUs"),
    ],
)
def test_a_job_that_cannot_work_is_refused(install, settings, flags, expected):
    err = install(**settings).call(f"submit --dry-run -w inference_serving {flags}", code=1).err
    assert expected in err and TOKEN not in err


def test_it_needs_its_tools_only_when_it_is_named(install):
    site = install()
    assert "inference_serving" not in site.call("submit --dry-run --min-scale").out
    site.env["PATH"] = str(site.dir)
    err = site.call("submit -w inference_serving --scale 1", code=1).err
    assert "llama-server is not on the PATH" in err
    assert "llmb-install express --workloads inference_serving_135m" in err


def test_installing_all_workloads_does_not_fetch_it(install, monkeypatch):
    from llmb_run.config.cluster.model import read_cluster
    from llmb_run.site.install import installer

    monkeypatch.setattr(installer, "prepare", lambda *arguments: None)
    cluster = read_cluster(install().config, print)
    with installer.installing(cluster, None, print) as adding:
        keys = [recipe.key for recipe in installer.installable(adding.catalog)]
        everything = adding.add_workloads(keys, True, installer.InstallProgress())
        named = adding.add_workloads(["inference_serving"], True, installer.InstallProgress())
    assert "inference_serving" in everything.installed
    assert not [name for name in everything.fetched if "serving" in name]
    assert named.fetched == ("inference_serving_135m",)


@pytest.mark.parametrize(
    ("gpu_type", "env", "expected"),
    [
        ("h100", {}, ["0,1", "2,3"]),
        ("h100", {"CUDA_VISIBLE_DEVICES": "4,5,GPU-a,GPU-b"}, ["4,5", "GPU-a,GPU-b"]),
        ("mi300x", {"HIP_VISIBLE_DEVICES": "2,3,6,7"}, ["2,3", "6,7"]),
        (
            "mi300x",
            {"ROCR_VISIBLE_DEVICES": "4,5,6,7", "CUDA_VISIBLE_DEVICES": "4"},
            ["0,1", "2,3"],
        ),
    ],
)
def test_each_server_sees_only_its_own_devices(gpu_type, env, expected):
    groups = engines.device_groups(spec_of(gpu_type, tp=2), 4, env)
    assert [set(group.variables.values()) for group in groups] == [{own} for own in expected]
    assert [group.label for group in groups] == ["cuda:0-1", "cuda:2-3"]
    with pytest.raises(LlmbError, match="needs 4 GPU"):
        engines.device_groups(spec_of(), 4, {"CUDA_VISIBLE_DEVICES": ""})


def test_a_server_gets_no_secret_and_sends_no_statistics(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("SITE_WORD", "listed-as-secret")
    spec = replace(spec_of(), secrets=["SITE_WORD"])
    env = engines.server_environment(spec, engines.DeviceGroup("cuda:0"))
    assert not {"HF_TOKEN", "SITE_WORD"} & env.keys()
    assert env["VLLM_NO_USAGE_STATS"] == env["HF_HUB_OFFLINE"] == "1"


def test_servers_get_the_same_prompts_and_levels_get_others(tmp_path):
    params = ServingParams(input_tokens=16)
    prompts = {}
    for name in ("a/concurrency-1", "b/concurrency-1", "a/concurrency-4"):
        (tmp_path / name).mkdir(parents=True)
        write_prompts(tmp_path / name / "p", params, 50, 1000)
        rows = map(json.loads, (tmp_path / name / "p").read_text().splitlines())
        prompts[name] = [tuple(row["extra"]["prompt"]) for row in rows]
    assert prompts["a/concurrency-1"] == prompts["b/concurrency-1"]
    distinct = {*prompts["a/concurrency-1"], *prompts["a/concurrency-4"]}
    assert len(distinct) == 100 and {len(prompt) for prompt in distinct} == {16}


def request(number, gap_s=0.01, **counts):
    """A line of AIPerf's export for one user, whose first request is the warm-up."""
    counts = {"prompt_tokens": 128, "completion_tokens": 128} | counts
    return {
        "metadata": {
            "conversation_id": str(number),
            "benchmark_phase": "profiling" if number else "warmup",
            "request_start_ns": number * 1e9,
            "request_end_ns": (number + 1 - gap_s) * 1e9,
        },
        "metrics": {f"usage_{name}": {"value": n} for name, n in counts.items() if n is not None},
    }


def figures_of(folder, requests, client=(), shared_cores=0):
    (folder / "profile_export.jsonl").write_text("\n".join(map(json.dumps, requests)))
    summary = {"aiperf_version": "0.13.0", "output_token_throughput": {"avg": 128}}
    summary |= {"time_to_first_token": {"p50": 1, "p99": 2}}
    summary |= {"inter_token_latency": {"p50": 3, "p99": 4}}
    (folder / "profile_export_aiperf.json").write_text(json.dumps(summary))
    return read_figures(folder, ServingParams(waves=2), 1, client, shared_cores)


GOOD = [request(number) for number in range(3)]


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([request(0) | {"error": {"message": "reset"}}, *GOOD[1:]], "1 of 3 requests failed"),
        ([*GOOD[:2], request(2, completion_tokens=127)], "127 tokens in a reply of 128"),
        ([*GOOD[:2], request(2, completion_tokens=None)], "no tokens in a reply"),
        ([*GOOD[:2], request(2, prompt_tokens=64)], "64 tokens in a prompt"),
        ([*GOOD[:2], request(2, prompt_cache_read_tokens=16)], "from its cache"),
        ([*GOOD[:2], GOOD[1]], "a prompt twice"),
        (GOOD[:2], "timed 1 of 2"),
        ([request(number, gap_s=0.3) for number in range(3)], "0.7 requests in flight"),
    ],
)
def test_other_work_than_was_asked_for_is_invalid(tmp_path, requests, expected):
    with pytest.raises(BadLoad, match=expected):
        figures_of(tmp_path, requests)


def test_a_busy_client_counts_only_while_it_limits_the_timed_requests(tmp_path):
    starting = CpuUse(True, [(0, 0), (1, 1), (2, 1.1), (3, 2)])
    busy = [(1, 0), (2, 0.95)]
    figures = figures_of(tmp_path, GOOD, [starting, CpuUse(False, busy)])
    assert figures == LoadFigures(128, 1, 2, 3, 4, pytest.approx(0.1))
    with pytest.raises(BadLoad, match="95% busy"):
        figures_of(tmp_path, GOOD, [CpuUse(True, busy)])
    with pytest.raises(BadLoad, match="of the server's cores"):
        figures_of(tmp_path, GOOD, [CpuUse(False, busy)], shared_cores=2)


class Reports(Reporter):
    def __init__(self):
        super().__init__("n1", [])
        self.items = []

    def _keep(self, item):
        self.items.append(item)

    def values(self, name):
        return [i.value for i in self.items if isinstance(i, Measurement) and i.name == name]

    @property
    def findings(self):
        return [item for item in self.items if isinstance(item, Finding)]


def round_of(*rates, ttft=100, tpot=10):
    """Only the last server has these latencies."""
    figures = [LoadFigures(rate, 1, 1, 1, 1, 0) for rate in rates]
    figures[-1] = replace(figures[-1], ttft_p99=ttft, tpot_p99=tpot)
    return {(f"n{number + 1}", "cuda:0"): own for number, own in enumerate(figures)}


def test_a_server_is_named_only_if_it_is_slow_twice_and_only_throughput_is_judged():
    reports = Reports()
    judge = ServingJudge(reports, spec_of(scale=8, tp=2))
    rounds = [round_of(1000, 850, 980, 800), round_of(1000, 860, 990, 1000)]
    judge.report_level(256, rounds[0])
    judge.report_servers(rounds)
    assert [(f.severity, f.nodes) for f in reports.findings] == [("fail", ["n2"]), ("warn", ["n4"])]
    assert reports.values("output_throughput")[:2] == [500, 425]
    assert reports.values("total_output_throughput") == [3630, 3850]
    assert {i.name for i in reports.items if getattr(i, "judged", 0)} == {"output_throughput"}
    assert not reports.values("share_of_published")


def test_only_the_published_work_is_compared_with_the_published_figure():
    for gpu_type, expected in (("h100", [pytest.approx(0.5)]), ("h200", [])):
        reports = Reports()
        ServingJudge(reports, spec_of(gpu_type)).report_servers([round_of(*[108_790 / 16] * 8)])
        assert reports.values("share_of_published") == expected


@pytest.mark.parametrize(
    ("ttft", "tpot", "rate"), [(2000, 100, 900), (2000, 20, 400), (150, 0, 100), (50, 100, 0)]
)
def test_the_rate_within_limits_is_that_of_a_level_that_every_server_met(ttft, tpot, rate):
    reports = Reports()
    levels = {
        1: [round_of(100, 100, ttft=100)],
        4: [round_of(400, 400, ttft=200)],
        16: [round_of(900, 900, ttft=900, tpot=30)],
    }
    ServingJudge(reports, spec_of(max_ttft_ms=ttft, max_tpot_ms=tpot)).report_limits(levels)
    assert reports.values("throughput_within_limits") == [rate]
    found = [(finding.severity, finding.nodes_to_exclude) for finding in reports.findings]
    assert found == ([] if rate else [("fail", [])])


def test_another_server_on_the_port_is_never_taken_for_ours(tmp_path, monkeypatch):
    paths = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "other"}], "usage": {"completion_tokens": 2}}')

        do_POST = do_GET

    monkeypatch.setattr(engines, "server_command", lambda *arguments: ["sleep", "60"])
    with serving(Other) as port:
        server = ModelServer(spec_of(), tmp_path, engines.DeviceGroup("cuda:0"), port, tmp_path)
        try:
            assert not server.is_ready() and paths == ["/v1/models"]
        finally:
            server.process.close()


# The first is how vLLM ends on a GPU that is in use.
@pytest.mark.parametrize(
    ("log", "quoted", "cause"),
    [
        (
            "WARNING [x.py:1] ImportError: optional\n"
            "(EngineCore pid=7) ERROR [core.py:9] ValueError: Free memory on device cuda:0\n"
            "(APIServer pid=6) RuntimeError: Engine core initialization failed.",
            "ValueError: Free memory",
            "Raise tp",
        ),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "ECC", "nvidia-smi"),
        ("vllm: error: unrecognized arguments: --fast", "--fast", "engine_args"),
    ],
)
def test_a_server_that_does_not_start_is_explained(tmp_path, monkeypatch, log, quoted, cause):
    command = ["sh", "-c", 'echo "$0"; exit 1', log]
    monkeypatch.setattr(engines, "server_command", lambda *arguments: command)
    server = ModelServer(spec_of(), tmp_path, engines.DeviceGroup("cuda:3"), 0, tmp_path)
    eventually(lambda: server.process.status, pause=0.02)
    server.process.close()
    with pytest.raises(
        ProgramFailed, match=rf"cuda:3 did not start \(exit status 1\).*{quoted}"
    ) as e:
        server.check_alive()
    assert e.value.lines == log.splitlines()
    assert cause in cause_in(f"ERROR: n1: {e.value}").advice


# It ignores TERM, and leaves an orphan in a session of its own.
STUBBORN = ["sh", "-c", "trap '' TERM; (setsid sleep 60 &); sleep 60 & echo $TMPDIR; wait"]


@pytest.mark.parametrize("is_held", [False, True])
def test_nothing_outlives_a_killed_rank(tmp_path, is_held):
    log = tmp_path / "log"
    script = f"""
import os, pathlib, time
from llmb_run.checks.serving.process import GuardedProcess
child = GuardedProcess({STUBBORN}, os.environ, log := pathlib.Path({str(log)!r}))
while not log.read_text():
    time.sleep(0.01)
if {is_held}:
    child.hold()
print(flush=True)
time.sleep(60)
"""
    env = os.environ | {"MARK": str(tmp_path), "PYTHONPATH": str(ROOT / "src")}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, start_new_session=True) as rank:
        rank.stdout.readline()
        assert len(processes_with(f"MARK={tmp_path}")) == 5
        os.killpg(rank.pid, signal.SIGKILL)
    eventually(lambda: not processes_with(f"MARK={tmp_path}"), 20, 0.02)
    assert not Path(log.read_text().strip()).exists()


def test_a_killed_guard_leaves_nothing_either(tmp_path):
    command = ["sh", "-c", "sleep 60 & echo $PPID $TMPDIR; wait"]
    child = GuardedProcess(command, os.environ | {"MARK": str(tmp_path)}, tmp_path / "log")
    guard, scratch = eventually(child.log.read_text, pause=0.02).split()
    os.kill(int(guard), signal.SIGKILL)
    child.close()
    Path(scratch).rmdir()
    assert child.ending == "signal 9"
    eventually(lambda: not processes_with(f"MARK={tmp_path}"), 20, 0.02)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "qwen3"}, "its type is qwen3"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "positions are scaled"),
        ({"num_hidden_layers": 1}, "tensor model.layers.1"),
    ],
)
def test_a_model_that_would_convert_wrongly_is_refused(tmp_path, change, expected):
    config = write_model(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=f"{expected}.*convert_hf_to_gguf"):
        convert(config.parent, tmp_path / "model.gguf", "fp16")

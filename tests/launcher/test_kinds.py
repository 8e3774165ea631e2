"""The kinds of workload: adding one, and what the bundled ones decide."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from llmb_run.contract.errors import UserError
from llmb_run.contract.kinds.main_metric import main_figure
from llmb_run.contract.kinds.schema import ParamSchema
from llmb_run.contract.model.architecture import Architecture
from llmb_run.contract.records.measurement import Measurement
from llmb_run.contract.records.result import Result, StepTimes
from llmb_run.yamlfile import read_metadata
from support import ROOT, WORKLOADS
from support.recipes import own_workload
from support.warm import COLD

ENTRY = '    "serving": "latency.kind.ServingKind",\n'
# Each request waits for those in flight, so the latency rises with the concurrency.
QUEUE = """
from llmb_run.checks import Check, main

class Queue(Check):
    def run(self):
        jitter = 1 + int(self.session.run_dir.name) % 3 / 10_000
        self.session.measure("latency", jitter * self.spec.params["concurrency"], "ms", "lower")

main(Queue)
"""
JOB = "-w serving_queue_1b -d fp32 --scale 1"


@pytest.fixture(scope="module")
def with_serving(tmp_path_factory):
    """The variables that select a copy of the package with one more folder and one more line."""
    checkout = tmp_path_factory.mktemp("checkout")
    package = checkout / "src/llmb_run"
    shutil.copytree(ROOT / "src/llmb_run", package)
    (checkout / "workloads").symlink_to(WORKLOADS)
    shutil.copytree(ROOT / "tests/extensions/kind", package / "contract/kinds/latency")
    registry = package / "contract/kinds/registry.py"
    registry.write_text(re.sub(r"(?s)(KINDS = \{.*?)\}", rf"\1{ENTRY}}}", registry.read_text()))
    return {"PYTHONPATH": str(package.parent), **COLD}


@pytest.fixture
def serving(install, tmp_path, with_serving):
    def make(**settings):
        workload = own_workload(tmp_path / "repo", "serving_queue", QUEUE, process_group=None)
        site = install(**workload, **settings)
        site.env |= with_serving
        return site

    return make


def test_an_added_kind_has_its_own_parameters_checks_and_estimate(serving):
    site = serving(gpu_type="h100", gpus_per_node=8, slurm={"gpu_partition": "gpu"})
    listed = site.run("list -w serving_queue").out
    assert "requests in flight at a time" in listed and "backend" not in listed

    def refusal(settings):
        return site.run(f"submit {JOB} --dry-run {settings}", code=1).err

    assert "'concurrency' must be at least 1" in refusal("--set concurrency=0")
    assert "above the number of requests" in refusal("--set requests=1")
    assert "about 266 GB on each device" in refusal("--set concurrency=500")
    [job] = site.json(f"submit {JOB} --dry-run --set concurrency=8")
    assert job["params"] == {"hang_timeout_s": 900, "requests": 1000, "concurrency": 8}
    assert job["estimated_memory_gb"] == 20


@pytest.mark.slow
def test_jobs_shows_an_added_kinds_main_metric_and_tune_ranks_by_it(serving):
    site = serving()
    assert site.submit(f"{JOB} --set concurrency=3 --wait")["result"]["valid"]
    header, row = site.run("jobs").out.splitlines()
    assert row[header.index("LATENCY") :].startswith("3 ms")

    sweep = f"tune {JOB} --set concurrency=[8,2]"
    assert "Remove --steps" in site.run(f"{sweep} --steps 5", code=1).err
    assert "LATENCY" in site.run(sweep).out
    tuning = site.json("tune --resume")
    assert (tuning["verdict"], tuning["metric"]) == ("winner", "latency")
    winner, slower = tuning["candidates"]
    assert (winner["settings"], slower["settings"]) == ({"concurrency": "2"}, {"concurrency": "8"})
    assert winner["main_metric"]["mean"] == pytest.approx(2, rel=0.001)
    assert slower["relative"] == pytest.approx(0.25, rel=0.001)
    trial = site.json(f"jobs show {winner['job_ids'][0]}")
    assert json.loads(Path(trial["run_dir"], "spec.json").read_text())["params"]["requests"] == 64


def test_the_main_figure_is_the_jobs_value_or_else_the_median_of_the_nodes():
    def figure(*values):
        found = [Measurement("latency", value, "ms", "lower", labels) for value, labels in values]
        result = Result(valid=True, step_time_s=StepTimes(), measurements=found)
        return main_figure(result, "latency")

    nodes = [(1, {"node": "a"}), (2, {"node": "b"}), (9, {"node": "c"})]
    sized = (50, {"node": "a", "bytes": 4096})
    assert figure(*nodes, sized) == Measurement("latency", 2, "ms", "lower")
    assert figure(*nodes, (7, {})).value == 7
    assert figure(sized) is None


@pytest.mark.parametrize("workload", ["pretrain_llama3.1", "finetune_qwen"])
def test_the_type_decides_the_estimate(workload):
    metadata = yaml.safe_load((WORKLOADS / workload / "metadata.yaml").read_text())
    sizes = {"tiny": {"architecture": metadata["sizes"]["tiny"]["architecture"]}}

    def memory(**general):
        schema = ParamSchema({"general": metadata["general"] | general, "sizes": sizes})
        return schema.kind.memory(schema.spec("tiny", "bf16", 1, "h100", {}))

    assert memory().total > 0 and memory(workload="other") == memory()
    assert memory(workload_type=f"{workload.partition('_')[0]}_foo") is None


def bundled(workload):
    return ParamSchema(read_metadata(WORKLOADS / workload / "metadata.yaml"))


@pytest.mark.parametrize(
    ("given", "recorded"),
    [
        ({}, (True, 40)),  # the workload's default on a CPU
        ({"gradient_checkpointing": "no"}, (False, 0)),
        ({"recompute_layers": "3"}, (False, 3)),
        ({"recompute_layers": "all"}, (True, 40)),
        ({"gradient_checkpointing": "yes", "recompute_layers": "40"}, (True, 40)),
        ({"model": "not/cached"}, (True, "all")),
    ],
)
def test_gradient_checkpointing_means_all_blocks(given, recorded):
    schema = bundled("finetune_granite")
    params = schema.spec("2b", "bf16", 1, "cpu", schema.parse(given)).params
    assert (params["gradient_checkpointing"], params["recompute_layers"]) == recorded
    count = 40 if recorded[0] else recorded[1]
    assert schema.kind.params.of(params).recomputed(40) == count


def test_gpt3_has_no_dropout_and_norm_eps_is_refused():
    config = bundled("pretrain_gpt3").spec("5b", "bf16", 8, "cpu", {}).architecture
    gpt = Architecture.of(config)
    assert (gpt.attention_dropout, gpt.residual_dropout, gpt.embedding_dropout) == (0, 0, 0)
    assert (gpt.gelu, gpt.norm_eps) == ("none", 1e-5)
    with pytest.raises(UserError, match="Use layer_norm_epsilon"):
        Architecture.of(config | {"norm_eps": 1e-5})

"""Pretraining gives the same losses under tensor and data parallelism, and on XLA."""

import itertools
import os
import shutil
from unittest import mock

import pytest
import torch.distributed.checkpoint as dcp
import yaml

from llmb_run.contract.model.architecture import Architecture
from llmb_run.train import loop
from llmb_run.train.models.decoder import Decoder
from llmb_run.train.parallel.plan import planned
from support import WORKLOADS
from support.install import events, losses
from support.ranks import XLA_ON_THE_CPU, assert_lag_is_communication, case, result, run_cases

pytestmark = pytest.mark.train

MODELS = ("pretrain_gpt3", "pretrain_llama3.1")
ON_TWO = {
    "tp": {"tp": 2},
    "tp-recomputed": {"tp": 2, "gradient_checkpointing": True, "keep_unsharded": False},
    "collectives": {"tp": 2, "tp_engine": "collectives"},
    "fsdp2": {},
    "gathered-once": {"reshard_weights": False, "keep_unsharded": False, "recompute_layers": 1},
    "fsdp": {"strategy": "fsdp"},
    "ddp": {"strategy": "ddp"},
}
ON_FOUR = {"tp-dp": {"tp": 2}, "collectives-dp": {"tp": 2, "tp_engine": "collectives"}}


def tiny(model, **flags):
    """In two micro-batches on two ranks, whatever their layout."""
    usual = {
        "global_batch_size": 4,
        "batch_size": flags.get("tp", 1),
        "split": "8,1,1",
        "eval_iters": 1,
    }
    return case(model, **usual | {"checkpoint_interval": 3, "seq_len": 32} | flags)


def layouts(chosen, **more):
    return {
        f"{m}-{name}": tiny(m, **flags | more) for m in MODELS for name, flags in chosen.items()
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrain")
    found = run_cases(folder / "4", 4, layouts(ON_FOUR, batch_size=1))
    on_two = layouts(ON_TWO)
    for name in ON_TWO:
        on_two[f"{MODELS[1]}-{name}"]["lagging"] = True
    on_one = {model: tiny(model) for model in MODELS}
    on_two |= {d: tiny(MODELS[1], tp=2, dtype=d, save_model=True) for d in ("bf16", "fp16", "fp8")}
    on_one["evaluated"] = tiny(MODELS[0], eval_interval=2)
    for model in MODELS:
        for source, target, cases, flags in (
            ("tp-dp", "1", on_one, {}),
            ("collectives-dp", "2", on_two, {"tp": 2, "tp_engine": "collectives"}),
        ):
            shutil.copytree(found[f"{model}-{source}"], folder / target / f"{model}-from-{source}")
            cases[f"{model}-from-{source}"] = tiny(model, **flags)
    return found | run_cases(folder / "2", 2, on_two) | run_cases(folder / "1", 1, on_one)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "layout"), list(itertools.product(MODELS, [*ON_TWO, *ON_FOUR])))
def test_a_layout_matches_one_process(runs, model, layout):
    run = runs[f"{model}-{layout}"]
    alone = runs[model]
    assert result(run)["evaluation"] == pytest.approx(result(alone)["evaluation"], abs=1e-5)
    assert losses(run) == pytest.approx(losses(alone), abs=1e-5)
    norms = [[step["grad_norm"] for step in events(side, "step")] for side in (run, alone)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ON_TWO)
def test_waiting_for_a_late_rank_is_communication(runs, layout):
    assert_lag_is_communication(runs[f"{MODELS[1]}-{layout}"])


@pytest.mark.slow
@pytest.mark.parametrize(("model", "source"), list(itertools.product(MODELS, ON_FOUR)))
def test_a_checkpoint_loads_in_another_layout(runs, model, source):
    run = runs[f"{model}-from-{source}"]
    assert result(run)["evaluation"] == pytest.approx(result(runs[model])["evaluation"], abs=1e-5)
    assert events(run, "start")[-1]["first_step"] == 4
    assert losses(run) == pytest.approx(losses(runs[model]), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp8"])
def test_tensor_parallel_in_low_precision(runs, dtype):
    assert result(runs[dtype])["valid"]
    assert losses(runs[dtype]) == pytest.approx(losses(runs[MODELS[1]]), abs=0.03)
    saved = dcp.FileSystemReader(runs[dtype] / "model").read_metadata().state_dict_metadata
    assert saved["model.head.weight"].size == (1024, 128)


@pytest.mark.slow
def test_validation_leaves_training_alone_and_tensorboard_has_the_losses(runs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = runs["evaluated"]
    assert losses(run) == losses(runs[MODELS[0]])
    evaluations = [(event["step"], event["split"]) for event in events(run, "evaluation")]
    assert evaluations == [(2, "validation"), (4, "validation"), (4, "test")]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("loss")] == pytest.approx(losses(run))


@pytest.mark.slow
def test_the_xla_step_matches_eager_and_stops_compiling(runs, tmp_path):
    python = os.environ.get("LLMB_TEST_XLA_PYTHON")
    if not python:
        pytest.skip("LLMB_TEST_XLA_PYTHON names no environment with torch-xla")
    env = XLA_ON_THE_CPU | {
        "XLA_FLAGS": "--xla_backend_optimization_level=0",  # compiles sooner
        "PT_XLA_DEBUG_LEVEL": "2",
        "PT_XLA_DEBUG_FILE": str(tmp_path / "xla.log"),
    }
    flags = {"backend": "xla", "tensorboard": False, "lr_decay_steps": 4}
    cases = {"short": tiny(MODELS[0], **flags), "resumed": tiny(MODELS[0], **flags, stop_at=2)}
    short = run_cases(tmp_path / "a", 1, cases, python=python, env=env)["short"]
    assert result(short)["backend"] == "xla"
    assert result(short)["step_breakdown_s"] is None
    assert "XLA" in result(short)["no_breakdown_reason"]
    assert losses(short) == pytest.approx(losses(runs[MODELS[0]]), abs=1e-5)
    resumed = run_cases(tmp_path / "a", 1, {"resumed": cases["short"]}, python=python, env=env)
    assert losses(resumed["resumed"]) == pytest.approx(losses(short), abs=1e-6)

    def compilations(steps):
        (tmp_path / "xla.log").unlink()
        plain = tiny(
            MODELS[0], **flags | {"lr_decay_steps": 99}, max_steps=steps, checkpoint_interval=0
        )
        run_cases(tmp_path / str(steps), 1, {"run": plain}, python=python, env=env)
        return (tmp_path / "xla.log").read_text().count("Compilation Cause")

    assert 0 < compilations(3) == compilations(9)


@pytest.mark.slow
def test_a_compile_pass_takes_65_steps_and_records_nothing(task, monkeypatch):
    monkeypatch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
    ours = task(
        MODELS[1],
        max_steps=100,
        global_batch_size=1,
        batch_size=1,
        seq_len=32,
        tensorboard=True,
        checkpoint_interval=3,
    )
    with mock.patch.object(loop, "run_step", wraps=loop.run_step) as run_step:
        assert ours.run() == 0
    assert run_step.call_count == 65
    assert list(ours.session.run_dir.iterdir()) == []


@pytest.mark.parametrize("model", MODELS)
def test_the_default_plan_covers_every_weight(model):
    decoder = Decoder(architecture(model))
    covered = {module for module, _ in planned(decoder, decoder.default_plan())}
    with_weights = {
        module for module in decoder.modules() if list(module.parameters(recurse=False))
    }
    assert with_weights <= covered


def test_a_workloads_plan_replaces_the_default(task, monkeypatch):
    ours = task(MODELS[1], tp_engine="collectives")
    monkeypatch.setattr(type(ours), "plan", {"*.up": "column"})
    with mock.patch("llmb_run.train.parallel.collective_tp.apply_plan") as apply_plan:
        ours.build()
    assert apply_plan.call_args.args[1] == {"*.up": "column"}


def architecture(workload):
    metadata = yaml.safe_load((WORKLOADS / workload / "metadata.yaml").read_text())
    return Architecture.of(metadata["sizes"]["tiny"]["architecture"])

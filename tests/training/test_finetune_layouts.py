"""However a fine-tune is spread over ranks, it is the same computation."""

import itertools
import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from support import ROOT
from support.install import events, losses
from support.ranks import case, result, run_cases

pytestmark = [pytest.mark.train, pytest.mark.slow]

STRATEGIES = ("ddp", "fsdp", "fsdp2")
ADAPTERS = ("none", "lora", "qlora")
PAIRS = list(itertools.product(STRATEGIES, ADAPTERS))
PRECISIONS = list(itertools.product(STRATEGIES, ADAPTERS, ("bf16", "fp16", "fp8")))
EXAMPLE = yaml.safe_load((ROOT / "examples/granite-configurations.yaml").read_text())
TABLE = [
    (dtype, task["overrides"]["params"])
    for task in EXAMPLE["finetune_granite_2b"]["tasks"]
    for dtype in task["dtypes"]
]


def qwen(**flags):
    usual = {"batching": "unpadded", "batch_size": 2, "lora_dropout": 0, "max_grad_norm": 0.5}
    return case("finetune_qwen", **usual | {"num_examples": 16} | flags)


def resumable(strategy, adapter, **flags):
    """12 examples in batches of 4: step 5 is in the middle of the second epoch."""
    usual = {"num_examples": 12, "max_steps": 8, "lr_schedule": "cosine", "checkpoint_interval": 3}
    return qwen(strategy=strategy, adapter=adapter, **usual | flags)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    cases = {f"{s}-{a}": qwen(strategy=s, adapter=a) for s, a in PAIRS}
    cases |= {f"{s}-{a}-{d}": qwen(strategy=s, adapter=a, dtype=d) for s, a, d in PRECISIONS}
    for strategy in STRATEGIES:
        split = {"strategy": strategy, "batch_size": 1, "grad_accum": 2}
        cases[f"{strategy}-accumulated"] = qwen(**split)
        cases[f"{strategy}-unsharded"] = qwen(**split, keep_unsharded=True)
        cases[f"{strategy}-recomputed"] = qwen(
            strategy=strategy, adapter="qlora", gradient_checkpointing=True
        )
    cases["padded"] = qwen(batching="padded", seq_len=128)
    for number, (dtype, params) in enumerate(TABLE):
        small = {"batch_size": 1, "max_steps": 2, "learning_rate": 0.01, "dtype": dtype}
        cases[f"table-{number}"] = qwen(**params | small)
    for strategy, adapter in PAIRS:
        cases[f"whole-{strategy}-{adapter}"] = resumable(strategy, adapter, lora_dropout=0.1)
        cases[f"cut-{strategy}-{adapter}"] = resumable(
            strategy, adapter, lora_dropout=0.1, stop_at=5
        )
    cases["whole-fp16"] = resumable("fsdp2", "none", dtype="fp16")
    cases["cut-fp16"] = resumable("fsdp2", "none", dtype="fp16", stop_at=5)
    return run_cases(folder, 2, cases)


@pytest.fixture(scope="module")
def resumed(two_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resumed")
    cases = {}
    for name, flags in json.loads((two_ranks["padded"].parent / "cases.json").read_text()).items():
        if flags.pop("stop_at", None):
            shutil.copytree(two_ranks[name], folder / name)
            (folder / name / "checkpoints/incomplete").mkdir()  # as a kill while saving leaves it
            cases[name] = flags
    return run_cases(folder, 2, cases)


@pytest.fixture(scope="module")
def one_rank(two_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    cases = {adapter: qwen(adapter=adapter, batch_size=4) for adapter in ADAPTERS}
    cases["fsdp-alone"] = qwen(adapter="lora", strategy="fsdp", batch_size=4)
    for strategy in STRATEGIES:
        shutil.copytree(two_ranks[f"cut-{strategy}-none"], folder / f"shrunk-{strategy}")
        cases[f"shrunk-{strategy}"] = resumable(strategy, "none", batch_size=4)
    shutil.copytree(two_ranks["cut-ddp-none"], folder / "other-batch")
    cases["other-batch"] = resumable("ddp", "none", batch_size=3)
    cases["diverging"] = qwen(learning_rate=1e30, max_grad_norm=0)
    return run_cases(folder, 1, cases)


def assert_same(run, reference, within=1e-5):
    assert result(run)["valid"]
    assert losses(run) == pytest.approx(losses(reference), abs=within)


@pytest.mark.parametrize(("strategy", "adapter"), PAIRS)
def test_two_ranks_match_one_process(two_ranks, one_rank, strategy, adapter):
    run = two_ranks[f"{strategy}-{adapter}"]
    assert_same(run, one_rank[adapter])
    norms = [[step["grad_norm"] for step in events(r, "step")] for r in (run, one_rank[adapter])]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


@pytest.mark.parametrize(("strategy", "adapter"), PAIRS)
def test_the_saved_weights_are_those_of_one_process(two_ranks, one_rank, strategy, adapter):
    """Adapters that ranks failed to reduce would have drifted apart."""
    saved, expected = (
        load_file(next((run / "model").glob("*.safetensors")))
        for run in (two_ranks[f"{strategy}-{adapter}"], one_rank[adapter])
    )
    assert saved.keys() == expected.keys()
    # The key's bias has no gradient but rounding, which Adam blows up.
    for name in (name for name in saved if "k_proj.bias" not in name):
        torch.testing.assert_close(saved[name], expected[name], atol=2e-4, rtol=0)
    assert all(weight.abs().max() > 0 for weight in saved.values())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_splitting_a_batch_of_uneven_examples_changes_nothing(two_ranks, one_rank, strategy):
    assert len({step["supervised_tokens"] for step in events(one_rank["none"], "step")}) > 1
    assert_same(two_ranks[f"{strategy}-accumulated"], one_rank["none"])
    assert_same(two_ranks[f"{strategy}-unsharded"], one_rank["none"])
    assert_same(two_ranks[f"{strategy}-recomputed"], one_rank["qlora"])


def test_packed_examples_do_not_see_each_other(two_ranks, one_rank):
    assert_same(two_ranks["padded"], one_rank["none"])


def test_padding_is_not_counted_as_tokens(two_ranks, one_rank):
    padded, packed = (events(run, "step")[0] for run in (two_ranks["padded"], one_rank["none"]))
    assert padded["tokens"] == packed["tokens"] == packed["padded_tokens"]
    assert padded["supervised_tokens"] < padded["tokens"] < padded["padded_tokens"] == 4 * 128


def test_fsdp_on_one_rank(one_rank):
    assert_same(one_rank["fsdp-alone"], one_rank["lora"])


@pytest.mark.parametrize(("strategy", "adapter", "dtype"), PRECISIONS)
def test_every_precision_follows_fp32(two_ranks, one_rank, strategy, adapter, dtype):
    run = two_ranks[f"{strategy}-{adapter}-{dtype}"]
    assert_same(run, one_rank[adapter], within=0.03)
    assert losses(run) != losses(two_ranks[f"{strategy}-{adapter}"])
    assert all(step["grad_norm"] != 0 for step in events(run, "step"))
    in_fp32 = "fp32, with only the adapters in fp8" if adapter != "none" else "else fp32"
    assert result(run)["precision"].endswith(in_fp32 if dtype == "fp8" else dtype)
    assert any("emulated" in text for text in result(run)["stand_ins"]) == (dtype == "fp8")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_fsdp2_leaves_four_bit_weights_whole_though_it_copies_as_on_cuda(two_ranks, dtype):
    assert_same(two_ranks[f"fsdp2-qlora-{dtype}"], two_ranks[f"ddp-qlora-{dtype}"], within=3e-4)


@pytest.mark.parametrize("number", range(len(TABLE)))
def test_each_working_configuration_trains(two_ranks, number):
    run = two_ranks[f"table-{number}"]
    assert result(run)["valid"]
    assert all(step["grad_norm"] > 0 for step in events(run, "step"))


@pytest.mark.parametrize("name", [*(f"{s}-{a}" for s, a in PAIRS), "fp16"])
def test_a_resumed_run_equals_an_uninterrupted_one(two_ranks, resumed, name):
    assert "stopped after step 5 of 8" in result(two_ranks[f"cut-{name}"])["invalid_reason"]
    run = resumed[f"cut-{name}"]
    assert_same(run, two_ranks[f"whole-{name}"], within=1e-6)
    assert [start["first_step"] for start in events(run, "start")] == [1, 6]
    assert [step["step"] for step in events(run, "step") if step["timed"]] == [3, 4, 5, 8]
    recorded = events(run, "step_breakdown")
    assert [event["step"] for event in recorded] == [3, 5, 8]
    assert result(run)["step_breakdown_s"]["communication"] > 0
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-6"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_checkpoint_loads_on_another_number_of_ranks(two_ranks, one_rank, strategy):
    assert_same(one_rank[f"shrunk-{strategy}"], two_ranks[f"whole-{strategy}-none"])
    assert events(one_rank[f"shrunk-{strategy}"], "start")[-1]["first_step"] == 6


def test_a_checkpoint_of_another_global_batch_is_refused(one_rank):
    assert (
        "global_batch 4, and this run has 3" in (one_rank["other-batch"] / "error.txt").read_text()
    )


def test_a_diverging_run_is_invalid(one_rank):
    assert "not finite at step" in result(one_rank["diverging"])["invalid_reason"]


def test_without_an_interval_nothing_is_checkpointed(two_ranks):
    assert not (two_ranks["ddp-none"] / "checkpoints").exists()

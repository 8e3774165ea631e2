"""Pipeline, context and expert parallelism and HSDP give one process's losses and gradients."""

import json
import shutil

import pytest

from support.install import events, losses
from support.ranks import assert_lag_is_communication, case, result, run_cases

# The first test waits for every run.
pytestmark = [pytest.mark.train, pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(900)]

# A tied head, biases, a stretched RoPE, one key-value head for each tp rank, and uneven stages.
DENSE = {
    "model_type": "qwen2",
    "num_hidden_layers": 5,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 250,
    "tie_word_embeddings": True,
    "initializer_range": 0.1,
    "rope_scaling": {"type": "linear", "factor": 2},
}
GPT = {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 250}
GPT |= {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "initializer_range": 0.1}
# Its runs have so few tokens that some ranks get none for their experts.
SPARSE = DENSE | {"model_type": "qwen3_moe", "moe_intermediate_size": 16, "num_experts": 8}
SPARSE |= {"num_experts_per_tok": 1}
INTERLEAVED = {"pp": 2, "pp_schedule": "interleaved"}
ON_TWO = [
    ("dense", {"pp": 2}),
    ("dense", INTERLEAVED | {"recompute_layers": 2}),
    ("dense", {"cp": 2}),
    ("dense", {"cp": 2, "compile": True}),
    ("dense", {"dp_replicate": 2}),
    ("gpt", {"pp": 2}),
    ("gpt", {"cp": 2}),
    ("balanced", {"ep": 2}),
    ("learned", {"ep": 2, "gradient_checkpointing": True}),
    ("learned", {"tp": 2}),
]
ON_FOUR = [
    ("dense", {"pp": 4}),
    ("dense", INTERLEAVED),
    ("dense", {"pp": 2, "tp": 2}),
    ("dense", {"pp": 2, "cp": 2}),
    ("dense", {"pp": 2, "dp_replicate": 2}),
    ("dense", {"cp": 2, "tp": 2, "gradient_checkpointing": True}),
    ("dense", {"cp": 2, "dp_replicate": 2}),
    ("dense", {"dp_replicate": 2}),
    ("dense", {"dp_replicate": 2, "tp": 2}),
    ("balanced", {"ep": 2, "tp": 2}),
    ("balanced", {"ep": 4, "cp": 2}),
    ("balanced", {"ep": 2, "pp": 2, "compile": True}),
    ("sparse", {"ep": 4}),
    ("learned", {"ep": 2, "reshard_weights": False}),
    ("learned", {"ep": 2, "dp_replicate": 2}),
    ("learned", INTERLEAVED | {"ep": 2, "recompute_layers": 2}),
]
# The layout that saves step 3, and the two-rank layout that resumes from it.
RESUMED = [
    ("dense", {"pp": 2, "tp": 2}, {"cp": 2}),
    ("dense", {"cp": 2, "dp_replicate": 2}, INTERLEAVED),
    ("balanced", {"ep": 2, "tp": 2}, {"pp": 2}),
    ("learned", INTERLEAVED | {"ep": 2, "recompute_layers": 2}, {"tp": 2}),
]
IN_BF16 = [("balanced", {"ep": 2}), ("dense", INTERLEAVED)]


def name_of(model, *layouts):
    words = [f"{name}={value}" for layout in layouts for name, value in layout.items()]
    return "-".join([model, *words])


def each(cases):
    return pytest.mark.parametrize("entry", cases, ids=lambda entry: name_of(*entry))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    models = {name: case("pretrain_qwen3", routing=name) for name in ("balanced", "learned")}
    for name, config in (("dense", DENSE), ("gpt", GPT), ("sparse", SPARSE)):
        (folder / f"{name}.json").write_text(json.dumps(config))
        models[name] = case(
            "pretrain_custom", model_size="config", model=str(folder / f"{name}.json")
        )
    models["sparse"] |= {"routing": "learned", "seq_len": 2}
    shared = {"global_batch_size": 8, "seq_len": 16, "learning_rate": 0.003}
    shared |= {"split": "8,1,0", "eval_iters": 1, "eval_interval": 2}

    def run_on(ranks, model, layout, **flags):
        """In as few micro-batches as still accumulate, and fill a pipeline."""
        tp, cp, pp = (layout.get(axis, 1) for axis in ("tp", "cp", "pp"))
        sequences = shared["global_batch_size"] * tp * cp * pp // ranks
        passes = 2 if pp == 1 else 4
        return shared | models[model] | layout | flags | {"batch_size": sequences // passes}

    saving = [name_of(model, layout) for model, layout, _ in RESUMED]
    on_four = {name_of(*entry): run_on(4, *entry) for entry in ON_FOUR}
    for name in saving:
        on_four[name] |= {"checkpoint_interval": 3, "checkpoint_background": True}
    found = {4: run_cases(folder / "4", 4, on_four)}
    on_two = {name_of(*entry): run_on(2, *entry, lagging=True) for entry in ON_TWO}
    on_two |= {f"bf16-{name_of(*entry)}": run_on(2, *entry, dtype="bf16") for entry in IN_BF16}
    for entry, source in zip(RESUMED, saving, strict=True):
        shutil.copytree(found[4][source], folder / "2" / name_of(*entry))
        on_two[name_of(*entry)] = run_on(2, entry[0], entry[2])
    found[2] = run_cases(folder / "2", 2, on_two)
    found[1] = run_cases(folder / "1", 1, {model: run_on(1, model, {}) for model in models})
    return found


def assert_same(run, alone):
    assert result(run)["valid"]
    assert result(run)["evaluation"] == pytest.approx(result(alone)["evaluation"], abs=1e-5)
    assert len(losses(run)) == 4 and losses(run) == pytest.approx(losses(alone), abs=1e-5)
    norms = [
        {step["step"]: step["grad_norm"] for step in events(side, "step")} for side in (run, alone)
    ]
    assert norms[0] == pytest.approx(norms[1], abs=1e-5)


@each(ON_TWO)
def test_two_ranks_match_one_process(runs, entry):
    assert_same(runs[2][name_of(*entry)], runs[1][entry[0]])


@each(ON_TWO)
def test_waiting_for_a_late_rank_is_communication(runs, entry):
    assert_lag_is_communication(runs[2][name_of(*entry)])


@each(ON_FOUR)
def test_four_ranks_match_one_process(runs, entry):
    assert_same(runs[4][name_of(*entry)], runs[1][entry[0]])


@each(RESUMED)
def test_a_checkpoint_loads_in_another_layout(runs, entry):
    run = runs[2][name_of(*entry)]
    assert_same(run, runs[1][entry[0]])
    assert events(run, "start")[-1]["first_step"] == 4


@each(IN_BF16)
def test_in_bf16(runs, entry):
    run = runs[2][f"bf16-{name_of(*entry)}"]
    assert result(run)["valid"]
    assert losses(run) == pytest.approx(losses(runs[1][entry[0]]), abs=0.03)


def test_the_result_names_the_routing_and_counts_active_weights(runs):
    balanced, learned = (result(runs[1][name]) for name in ("balanced", "learned"))
    assert any("balanced routing" in text for text in balanced["stand_ins"])
    assert not any("routing" in text for text in learned["stand_ins"])
    assert losses(runs[1]["balanced"]) != losses(runs[1]["learned"])
    count = balanced["parameter_count"]
    # In each of 4 blocks, a token skips 6 of the 8 experts.
    assert count["total"] - count["active"] == 4 * 6 * 3 * 64 * 32

"""Our losses and saved models, against plain transformers and peft."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmb_run.train.models.head import chunked_cross_entropy
from support.install import events, losses

pytestmark = pytest.mark.train

ROWS = [
    {"question": "Two and two?", "answer": "That makes 4.\n#### 4"},
    {
        "question": "A hall has 12 rows of 15 seats, and 20 are taken. How many are free?",
        "answer": "#### 160",
    },
    {"question": "Half of 9?", "answer": "9 / 2 = <<9/2=4.5>>4.5, which is not whole.\n#### 4.5"},
]


@pytest.fixture
def dataset(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


def plain_batch(tokenizer):
    prompts = []
    whole = []
    for row in ROWS:
        question = {"role": "user", "content": row["question"]}
        answer = {"role": "assistant", "content": row["answer"]}
        prompts.append(
            tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        )
        whole.append(tokenizer.apply_chat_template([question, answer], tokenize=False).rstrip())
    batch = tokenizer(
        whole, padding=True, padding_side="right", add_special_tokens=False, return_tensors="pt"
    )
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, prompt in enumerate(prompts):
        labels[row, : len(prompt)] = -100
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "labels": labels,
    }


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["padded", "unpadded"])
def test_the_first_loss_of_real_weights(task, dataset, batching):
    ours = task(
        "finetune_qwen",
        model_size="135m",
        dataset=dataset,
        batch_size=3,
        max_steps=1,
        seq_len=96,
        batching=batching,
        save_model=False,
    )
    assert ours.run() == 0
    name = ours.params.model
    batch = plain_batch(AutoTokenizer.from_pretrained(name))
    expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(**batch).loss.item()
    [step] = events(ours.session.run_dir, "step")
    assert step["loss"] == pytest.approx(expected, abs=1e-5)
    assert step["tokens"] == batch["attention_mask"].sum() + len(ROWS)  # each ends in a newline


@pytest.mark.parametrize("workload", ["finetune_qwen", "finetune_granite"])
@pytest.mark.slow
def test_whole_steps_and_the_saved_model(task, dataset, workload):
    base = task(workload)
    base.build()
    folder = base.session.run_dir / "random_base"
    ours = task(
        "finetune_qwen",
        model=folder,
        dataset=dataset,
        batch_size=3,
        max_steps=4,
        batching="unpadded",
        max_grad_norm=0.5,
        lr_warmup_fraction=0.5,
        weight_decay=0,
    )
    assert ours.run() == 0
    model = AutoModelForCausalLM.from_pretrained(folder)
    batch = plain_batch(AutoTokenizer.from_pretrained(folder))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    expected = []
    for rate in (0.001, 0.002, 0.002, 0.002):
        optimizer.param_groups[0]["lr"] = rate
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses(ours.session.run_dir) == pytest.approx(expected, abs=1e-5)
    saved = AutoModelForCausalLM.from_pretrained(ours.session.run_dir / "model")
    assert saved(**batch).loss.item() == pytest.approx(model(**batch).loss.item(), abs=1e-4)


@pytest.mark.parametrize("adapter", ["lora", "qlora"])
@pytest.mark.slow
def test_a_saved_adapter_loads_on_transformers_own_base(task, dataset, adapter):
    from peft import AutoPeftModelForCausalLM
    from transformers import BitsAndBytesConfig

    flags = {
        "dataset": dataset,
        "batch_size": 3,
        "batching": "unpadded",
        "adapter": adapter,
        "lora_dropout": 0,
    }
    shorter, longer = (task("finetune_qwen", max_steps=steps, **flags) for steps in (3, 4))
    assert shorter.run() == longer.run() == 0
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    folder = shorter.session.run_dir / "model"
    options = {"quantization_config": nf4} if adapter == "qlora" else {}
    model = AutoPeftModelForCausalLM.from_pretrained(folder, **options).train()
    loss = model(**plain_batch(AutoTokenizer.from_pretrained(folder))).loss.item()
    assert loss == pytest.approx(losses(longer.session.run_dir)[3], abs=1e-5)


def test_all_linear_adapts_every_layer_of_a_block(task):
    model = task("finetune_qwen", adapter="lora", lora_target_modules="all-linear").build().model
    adapted = {name.split(".")[-2] for name, _ in model.named_modules() if name.endswith("lora_A")}
    assert adapted == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}


def test_the_flops_are_those_that_torch_counts(task, dataset):
    from torch.utils.flop_counter import FlopCounterMode

    # The convention counts a gradient for the first layer's input, which LoRA does not need.
    for adapter, within in (("none", 1e-3), ("lora", 0.08)):
        ours = task(
            "finetune_qwen", dataset=dataset, batch_size=3, batching="unpadded", adapter=adapter
        )
        parallel = ours.build()
        step = ours.step(1)
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            parallel.loss(step.micro_batches[0]).backward()
        assert step.flops == pytest.approx(counter.get_total_flops(), rel=within)


@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-5), (torch.float16, 0.02)])
def test_the_chunked_head(monkeypatch, dtype, within):
    """In fp16, the vocabulary of 51 is padded."""
    monkeypatch.setattr("llmb_run.train.models.head.LOGITS_PER_CHUNK", 200)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((19, 8), (51, 8))]
    labels = torch.randint(51, (19,))
    ours = chunked_cross_entropy(*(x.to(dtype) for x in inputs), labels) / 19
    theirs = torch.nn.functional.cross_entropy(inputs[0] @ inputs[1].T, labels)
    torch.testing.assert_close(
        (ours, torch.autograd.grad(ours, inputs)),
        (theirs, torch.autograd.grad(theirs, inputs)),
        atol=within,
        rtol=0,
    )


@pytest.mark.slow
@pytest.mark.long
def test_compiling_an_unpadded_fine_tune_changes_no_loss_and_happens_once(task):
    """With dropout, and with the first block recomputed, whose input needs no gradient."""
    from torch._dynamo.utils import counters

    flags = {"batching": "unpadded", "adapter": "lora", "lora_dropout": 0.3, "learning_rate": 0.02}
    flags |= {"max_steps": 6, "timing_warmup_steps": 1, "recompute_layers": 1}
    plain, compiled = (task("finetune_qwen", **flags, compile=on) for on in (False, True))
    counters.clear()
    assert plain.run() == compiled.run() == 0
    steps = events(compiled.session.run_dir, "step")
    assert [step["loss"] for step in steps] == pytest.approx(
        losses(plain.session.run_dir), abs=1e-5
    )
    assert len({step["tokens"] for step in steps}) > 3 and all(step["timed"] for step in steps[1:])
    # Each of the two blocks, and the loss.
    assert counters["stats"]["unique_graphs"] == 3 and not counters["graph_break"]


def test_a_step_that_compiles_is_not_timed(task, monkeypatch):
    counts = iter([0, 2, 2, 2, 2, 3, 3, 3])
    monkeypatch.setattr("llmb_run.train.loop.graphs_compiled", lambda: next(counts))
    ours = task("finetune_qwen", max_steps=4, timing_warmup_steps=1, seq_len=64)
    assert ours.run() == 0
    timed = [step["timed"] for step in events(ours.session.run_dir, "step")]
    assert timed == [False, True, False, True]

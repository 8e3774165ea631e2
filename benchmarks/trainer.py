"""Our fine-tuning against TRL's SFTTrainer, our padded batches and a large matmul.

uv run --group benchmark python benchmarks/trainer.py GSM8K_TRAIN.jsonl
"""

import argparse
import itertools
import json
import runpy
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import ROOT, alternate, report

from llmb_run.train.device import peak_resident_gb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = 2
RATE = 2e-5


def ours(flags, folder):
    import torch

    from llmb_run.contract.records.events import stream_events
    from llmb_run.train.arguments import parse_arguments
    from llmb_run.train.probe import matmul_rate
    from llmb_run.train.session import Session
    from llmb_run.train.world import join_world

    workload = ROOT / "workloads/finetune_qwen"
    settings = {
        "model_size": "135m",
        "dataset": flags.dataset,
        "max_examples": flags.steps * flags.batch,
        "max_steps": flags.steps,
        "batch_size": flags.batch,
        "batching": flags.contender,
        "adapter": flags.adapter,
        "lora_dropout": 0,
        "max_grad_norm": 1,
        "save_model": False,
        "output_dir": folder,
    }
    spec = parse_arguments(workload, {}, [f"--{k}={v}" for k, v in settings.items()]).spec
    session = Session(spec, folder, join_world(spec))
    runpy.run_path(str(workload / "train.py"))["Qwen"](session).run()
    steps = [event for event in stream_events(folder) if event["event"] == "step"]
    measured = {
        name: [step[name] for step in steps] for name in ("loss", "tokens", "step_time_s", "flops")
    }
    measured["memory"] = peak_resident_gb()
    return measured | {"matmul": matmul_rate(session.world.device, torch.float32, 4096, 1)}


def trl(flags, folder):
    import torch
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from llmb_run.train.data.order import samples_at
    from llmb_run.train.finetune.encoding import encode_chat

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    count = flags.steps * flags.batch
    rows = []
    with flags.dataset.open() as lines:
        source = [json.loads(line) for line in itertools.islice(lines, count)]
    for index in samples_at(0, count, 0, count):
        turns = [
            {"role": role, "content": source[index][key]}
            for role, key in (("user", "question"), ("assistant", "answer"))
        ]
        example = encode_chat(tokenizer, turns)
        rows.append(
            {"input_ids": example.tokens, "completion_mask": list(map(int, example.supervised))}
        )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if flags.adapter == "lora":
        torch.manual_seed(0)
        model = get_peft_model(
            model,
            LoraConfig(
                r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
            ),
        )
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments, **more):
            ends.append(time.perf_counter())

    config = SFTConfig(
        output_dir=folder,
        max_steps=flags.steps,
        per_device_train_batch_size=flags.batch,
        train_sampling_strategy="sequential",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_length=None,
        completion_only_loss=True,
        padding_free=True,  # its fastest setting here, with the same losses
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Clock()],
    )
    trainer.train()
    lengths = [len(row["input_ids"]) for row in rows]
    return {
        "loss": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "tokens": [
            sum(lengths[start : start + flags.batch]) for start in range(0, count, flags.batch)
        ],
        "step_time_s": [0, *(later - earlier for earlier, later in itertools.pairwise(ends))],
        "memory": peak_resident_gb(),
    }


def in_a_process(flags, adapter, contender):
    words = [
        flags.dataset,
        f"--steps={flags.steps}",
        f"--batch={flags.batch}",
        f"--adapter={adapter}",
        f"--contender={contender}",
    ]
    done = subprocess.run([sys.executable, __file__, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def rates(runs, name="tokens"):
    return [sum(run[name][WARM_UP:]) / sum(run["step_time_s"][WARM_UP:]) for run in runs]


def compare(flags, adapter):
    names = ("unpadded", "trl", "padded")
    runs = alternate(
        flags.rounds, **{name: partial(in_a_process, flags, adapter, name) for name in names}
    )
    unpadded = runs["unpadded"]
    for name in names[1:]:
        gap = max(
            abs(a - b) for a, b in zip(unpadded[0]["loss"], runs[name][0]["loss"], strict=True)
        )
        assert gap < 1e-3 and unpadded[0]["tokens"] == runs[name][0]["tokens"], (
            f"{name} does other work"
        )
        title = f"{adapter}: tokens/s against {name} (losses within {gap:.0e})"
        report(
            title,
            rates(unpadded),
            rates(runs[name]),
            ">= 3" if name == "padded" else ">= 1.5",
        )
    report(
        f"{adapter}: FLOP/s against a matmul",
        rates(unpadded, "flops"),
        [run["matmul"] for run in unpadded],
        ">= 0.75",
    )
    theirs = [run["memory"] for run in runs["trl"]]
    report(f"{adapter}: peak GB against TRL", [run["memory"] for run in unpadded], theirs, "<= 1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--adapter", choices=["none", "lora"])
    parser.add_argument("--contender", help="run only this contender, and print its steps")
    given = parser.parse_args()
    if given.contender:
        with tempfile.TemporaryDirectory() as scratch:
            train = trl if given.contender == "trl" else ours
            print(json.dumps(train(given, Path(scratch))))
    elif given.adapter:
        compare(given, given.adapter)
    else:
        compare(given, "none")
        compare(given, "lora")

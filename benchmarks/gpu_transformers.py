"""transformers' side of gpu.py: the work of a spec.json, done as transformers' users do it."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

from llmb_run.contract.model.architecture import Architecture
from llmb_run.contract.records.spec import JobSpec
from llmb_run.train.data.order import samples_at
from llmb_run.train.device import TORCH_DTYPES, peak_memory_gb, synchronize

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now():
    synchronize(DEVICE)
    return time.perf_counter()


def pretraining(spec, folder):
    """Autocast, fused attention and AdamW, and the whole model compiled if our blocks are."""
    params = spec.params
    ours = Architecture.of(spec.architecture)
    config = transformers.AutoConfig.for_model(
        **spec.architecture | {"rms_norm_eps": ours.norm_eps, "max_position_embeddings": 2**17}
    )
    # Autocast leaves a grouped matmul alone, so fp32 experts would not run in bf16.
    dtype = torch.bfloat16 if ours.shape.experts else torch.float32
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    compiled = torch.compile(model, disable=not params["compile"])
    optimizer = torch.optim.AdamW(model.parameters(), params["learning_rate"], fused=True)
    shape = (params["grad_accum"], params["batch_size"], params["seq_len"])
    ends = []
    for _ in range(params["max_steps"]):
        for tokens in torch.randint(config.vocab_size, shape, device=DEVICE):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = compiled(input_ids=tokens, labels=tokens, use_cache=False).loss
            (loss / params["grad_accum"]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), params["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        ends.append(now())
    return ends, [torch.Size(shape).numel()] * len(ends), []


def lora_by_trainer(spec, folder):
    """The same examples in the same order, each batch padded to its longest."""
    from peft import LoraConfig, get_peft_model

    params = spec.params
    ends = []
    stored = [json.loads(line) for line in Path(params["dataset"]).read_text().splitlines()]
    rows = [stored[index] for index in samples_at(params["seed"], len(stored), 0, len(stored))]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        params["model"], dtype=TORCH_DTYPES[spec.dtype]
    )
    model.config.use_cache = False
    torch.manual_seed(params["seed"])
    adapters = LoraConfig(
        r=params["lora_r"],
        lora_alpha=params["lora_alpha"],
        target_modules=params["lora_target_modules"].split(","),
        task_type="CAUSAL_LM",
    )

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *arguments):
            return torch.utils.data.SequentialSampler(rows)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **more):
            ends.append(now())

    size = params["batch_size"]
    settings = transformers.TrainingArguments(
        output_dir=folder,
        max_steps=params["max_steps"],
        per_device_train_batch_size=size,
        learning_rate=params["learning_rate"],
        lr_scheduler_type="constant",
        weight_decay=params["weight_decay"],
        optim="adamw_torch_fused",
        bf16=spec.dtype == "bf16",
        use_cpu=DEVICE.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    # Of several GPUs, the Trainer would use all.
    settings._n_gpu = min(settings.n_gpu, 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(params["model"], padding_side="right")
    trainer = InOrder(
        get_peft_model(model, adapters),
        settings,
        transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8),
        rows,
        callbacks=[Clock()],
    )
    trainer.train()
    lengths = [len(row["input_ids"]) for row in rows]
    tokens = [sum(lengths[start : start + size]) for start in range(0, len(rows), size)]
    return ends, tokens, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    spec = JobSpec.load(path)
    train = lora_by_trainer if "adapter" in spec.params else pretraining
    ends, tokens, losses = train(spec, path.parent)
    warm_up = spec.params["timing_warmup_steps"]
    measured = {
        "tokens_per_s": sum(tokens[warm_up:]) / (ends[-1] - ends[warm_up - 1]),
        "peak_memory_gb": peak_memory_gb(DEVICE, spec.gpu_type),
        "losses": losses,
    }
    print(json.dumps(measured))

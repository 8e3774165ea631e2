"""Training on CUDA's code path: every workload, precision, adapter and axis, and the defaults."""

import json

import pytest

from llmb_run.contract.model.layout import AXES
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.records.trace_summary import TORCH_FOLDER, TRACE_SUFFIX
from support.install import events
from support.null_gpu import default_jobs, line_of, one_for_each_mix, run_job
from support.ranks import result
from support.warm import COLD

pytestmark = [pytest.mark.train, pytest.mark.slow, pytest.mark.long]

UNPADDED = "batching=unpadded lora_dropout=0"
# Each job with its GPU, the host's waits in a step beside those of `wrappers_waits`, and the
# attention kernel. A step waits once, at its end. Learned routing adds a wait for each block (the
# tiny Qwen3 has four) under ep or without a grouped matmul, and padding one for each micro-batch.
TINY = [
    ("pretrain_llama3.1 tiny fp32 2 strategy=ddp", "h100", 1, "memory-efficient"),
    ("pretrain_llama3.1 tiny bf16 8 tp=2 cp=2 dp_replicate=2", "h100", 1, "cudnn"),
    ("pretrain_qwen3 tiny bf16 2 pp=2 pp_schedule=interleaved grad_accum=2", "h100", 1, "cudnn"),
    ("pretrain_llama3.1 tiny fp8 2 strategy=fsdp", "b200", 1, "cudnn"),
    ("pretrain_gpt3 tiny fp16 2", "a100", 1, "flash"),
    ("pretrain_gpt3 tiny bf16 2 tp=2 tp_engine=collectives", "h100", 1, "cudnn"),
    ("pretrain_qwen3 tiny bf16 1 routing=learned", "b200", 1, "cudnn"),
    ("pretrain_qwen3 tiny bf16 4 routing=learned ep=2 pp=2 grad_accum=2", "h100", 5, "cudnn"),
    ("pretrain_qwen3 tiny bf16 1 compile=true", "h100", 1, "cudnn"),
    ("pretrain_qwen3 tiny bf16 2 ep=2", "a100", 1, "flash"),
    ("pretrain_qwen3 tiny fp32 1 routing=learned", "h100", 5, "memory-efficient"),
    (f"finetune_chess tiny fp32 1 adapter=none {UNPADDED}", "h100", 1, "memory-efficient"),
    (
        f"finetune_granite tiny fp8 2 adapter=lora fp8_library=torchao {UNPADDED}",
        "h100",
        1,
        "memory-efficient",  # all but the adapters is in fp32
    ),
    (f"finetune_llama2 tiny fp16 2 adapter=qlora strategy=fsdp2 {UNPADDED}", "h100", 1, "flash"),
    ("finetune_qwen tiny bf16 2 adapter=lora batching=padded", "b200", 2, "cudnn"),
]
MIXTRAL = {"model_type": "mixtral", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 512}
MIXTRAL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}


def ended_well(line, run_dir, gpu="h100", waits=1, **variables):
    found = run_job(f"{line} run_dir={run_dir}", gpu, **variables)
    assert result(run_dir)["valid"] and result(run_dir)["ranks"][0]["device"] == "cuda:0"
    assert gpu.upper() in found["device"] and found["launches"] > 0
    assert not any(found["graphs_by_step"][1:])
    assert found["network_calls"] == 0
    assert (
        waits <= found["host_waits"] <= waits + wrappers_waits(JobSpec.load(run_dir / "spec.json"))
    )
    return found


def wrappers_waits(spec):
    """The most that torch's DDP and FSDP add. They wait for events, which drains no queue."""
    blocks = spec.architecture["num_hidden_layers"]
    by_strategy = {"ddp": 8, "fsdp": (2 * blocks + 1) * spec.params["grad_accum"], "fsdp2": 0}
    return by_strategy[spec.params["strategy"]] if spec.scale > 1 else 0


def last_step(run_dir):
    return (
        (run_dir / "calls.log").read_text().rpartition("step begins")[2].partition("step ends")[0]
    )


@pytest.mark.parametrize(("line", "gpu", "waits", "attention"), TINY, ids=[job[0] for job in TINY])
def test_a_tiny_job(tmp_path, line, gpu, waits, attention):
    ended_well(line, tmp_path, gpu, waits)
    assert result(tmp_path)["attention_kernel"] == attention
    assert "kernels" not in result(tmp_path)["versions"]


@pytest.mark.parametrize("spec", one_for_each_mix(default_jobs()), ids=line_of)
def test_a_default_job_at_its_full_width_with_few_blocks(tmp_path, spec):
    params = spec.params
    stages = params.get("pp", 1) * (2 if params.get("pp_schedule") == "interleaved" else 1)
    waits = 1 + params["grad_accum"] * (params.get("batching") == "padded")
    found = ended_well(f"{line_of(spec)} layers={max(2 * stages, 4)}", tmp_path, waits=waits)
    assert all(found["params"].get(axis) == params.get(axis) for axis in AXES)
    assert (found["graphs_by_step"][0] > 0) == params["compile"] and found["graphs_by_step"][0] < 12
    assert found["peak_gb"] == pytest.approx(found["estimate_gb"], rel=0.1)
    assert "index_put" not in last_step(tmp_path)


def test_the_estimate_of_an_interleaved_pipeline_with_many_micro_batches(tmp_path):
    line = "pretrain_llama3.1 8b bf16 8 layers=4 pp=2 pp_schedule=interleaved compile=false"
    found = ended_well(f"{line} batch_size=1 grad_accum=32 recompute_layers=0", tmp_path)
    assert found["peak_gb"] == pytest.approx(found["estimate_gb"], rel=0.05)


def test_one_halfs_all_to_all_runs_beside_the_other_halfs_matmuls(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(MIXTRAL | {"num_hidden_layers": 1}))
    ended_well(f"pretrain_custom config bf16 2 model={config} ep=2 compile=false", tmp_path)
    signs = {"nccl AlltoAll": "T", "nccl SendRecv": "T", "gemm batched": "m"}
    calls = (" ".join(call.split()[:2]) for call in last_step(tmp_path).splitlines())
    order = "".join(signs.get(call, "") for call in calls)
    forward, backward = ("TT" + 2 * ("m" * matmuls + "T") for matmuls in (3, 6))
    assert order and not order.replace(forward + backward, "")


def test_a_job_resumes_and_is_traced(tmp_path):
    line = "pretrain_llama3.1 tiny bf16 1 checkpoint_interval=3 checkpoint_background=true"
    ended_well(line, tmp_path, **COLD)  # so that the log has torch's own imports too
    ended_well(f"{line} max_steps=9 profile=true", tmp_path)
    assert [start["first_step"] for start in events(tmp_path, "start")] == [1, 4]
    assert (tmp_path / TORCH_FOLDER / f"rank0{TRACE_SUFFIX}").stat().st_size > 0


def test_the_probes_matmuls_dwarf_the_hosts_wait(tmp_path):
    ended_well("pretrain_llama3.1 tiny bf16 2", tmp_path)
    between_steps = (tmp_path / "calls.log").read_text().rpartition("step ends")[2]
    assert "gemm plain 8192 8192 8192\n" * 4 + "wait device\n" in between_steps
    assert result(tmp_path)["ranks"][0]["speed"] == 1


def test_a_pipeline_has_a_communicator_for_each_neighbour_and_direction(tmp_path):
    def pairs_made(name, **variables):
        line = "pretrain_qwen3 tiny bf16 4 pp=4 batch_size=1 grad_accum=4 rank=1"
        run_job(f"{line} run_dir={tmp_path / name}", **variables)
        return (tmp_path / name / "calls.log").read_text().count("communicator 2\n")

    shared = pairs_made("shared", TORCH_DISTRIBUTED_PIPELINE_PER_EDGE_P2P="0")
    assert pairs_made("default") == shared + 4

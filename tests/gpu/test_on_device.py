"""The first tests to run on a GPU: `tests/run --gpu`.

Tiny jobs go through `llmb-run submit`, several at once, and are compared with fp32 on the CPU.
Without a GPU, a few of the same jobs run on the CPU, so that this file works when one comes.
"""

import importlib.util
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from llmb_run.contract.estimate.memory import tensors_gb
from llmb_run.contract.kinds.registry import kind_class
from llmb_run.contract.records.spec import JobSpec
from llmb_run.train.device import local_gpu_type, local_hardware
from llmb_run.train.models.attention import prepare_kernel
from support import ROOT
from support.experts import check_experts
from support.flash import check_packed_attention, register_flash_attention
from support.install import Install, events, losses, program_of, sets, stopping_at
from support.null_gpu import is_null
from support.ranks import case, run_cases
from support.warm import COLD

pytestmark = [pytest.mark.train, pytest.mark.slow, pytest.mark.long]

GPU_TYPE = local_gpu_type()
HARDWARE = local_hardware(GPU_TYPE)
ON_GPU = HARDWARE.is_gpu
ON_NULL = ON_GPU and is_null(torch.cuda.get_device_name())
MAX_RANKS = min(torch.cuda.device_count(), 2) if ON_GPU else 2
PRETRAINS = ("pretrain_gpt3", "pretrain_llama3.1")
# pretrain_custom's model.
MIXTRAL = {"model_type": "mixtral", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 512}
MIXTRAL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
FINETUNES = ("finetune_chess", "finetune_granite", "finetune_llama2", "finetune_qwen")
ADAPTERS = ("none", "lora", "qlora")
# In the loss, and as a share of the gradient's norm.
WITHIN = {"fp32": (1e-4, 0.01), "bf16": (0.03, 0.1), "fp16": (0.03, 0.1), "fp8": (0.06, 0.25)}


def job_case(workload, dtype, scale=1, **params):
    return {"workload": workload, "dtype": dtype, "scale": scale, "params": params}


# The default configurations come first, since compiling takes longest.
QLORA = {"adapter": "qlora", "batching": "unpadded"}
JOBS = [
    job_case(
        "finetune_granite",
        "bf16",
        MAX_RANKS,
        **QLORA,
        strategy="fsdp",
        compile=True,
        gradient_checkpointing=True,
    ),
    job_case("pretrain_llama3.1", "fp32", MAX_RANKS, compile=True),
    job_case("pretrain_gpt3", "fp16"),
    job_case("pretrain_custom", "bf16", MAX_RANKS, routing="learned", layout="auto"),
    job_case("finetune_chess", "fp32", adapter="none"),
    job_case("finetune_llama2", "fp16", **QLORA, strategy="fsdp2"),
    job_case("finetune_qwen", "fp8", adapter="lora", fp8_library="torchao"),
]
if ON_GPU:
    JOBS[2:2] = [
        job_case("pretrain_llama3.1", "bf16", MAX_RANKS, compile=True),
        job_case("pretrain_llama3.1", "fp8", MAX_RANKS, compile=True),
        job_case("pretrain_llama3.1", "fp8", MAX_RANKS, compile=True, reshard_weights=False),
        job_case("pretrain_gpt3", "bf16", MAX_RANKS, compile=True, recompute_layers=1),
        job_case("pretrain_qwen3", "bf16", MAX_RANKS, compile=True, recompute_layers=2),
        job_case("pretrain_qwen3", "bf16", routing="learned"),
        job_case("pretrain_qwen3", "fp32"),
        job_case(
            "finetune_chess",
            "bf16",
            MAX_RANKS,
            compile=True,
            strategy="fsdp2",
            master_weights=True,
        ),
        job_case("finetune_llama2", "bf16", MAX_RANKS, **QLORA, compile=True),
        job_case(
            "finetune_llama2", "fp16", MAX_RANKS, **QLORA, strategy="fsdp2", master_weights=True
        ),
        job_case("finetune_qwen", "fp8", adapter="lora", fp8_library="transformer_engine"),
        job_case("finetune_qwen", "fp32", MAX_RANKS, backend="mpi"),
        *(job_case(name, dtype) for name in PRETRAINS for dtype in WITHIN),
        *(
            job_case(name, dtype, adapter=adapter, fp8_library="torchao")
            for name in FINETUNES
            for dtype in WITHIN
            for adapter in ADAPTERS
        ),
    ]
if ON_GPU and MAX_RANKS > 1:
    JOBS[2:2] = (
        [
            job_case("pretrain_llama3.1", "bf16", 2, tp=2, compile=True, async_tp=on)
            for on in (False, True)
        ]
        + [
            job_case("pretrain_llama3.1", "bf16", 2, tp=2, compile=True, recompute_layers=1),
            job_case("pretrain_qwen3", "bf16", 2, ep=2, routing="learned"),
        ]
        + [
            job_case("pretrain_qwen3", "bf16", 2, batch_size=1, compile=True, **{axis: 2})
            for axis in ("pp", "cp", "ep", "dp_replicate")
        ]
    )


def name_of(job):
    words = [job["workload"], job["dtype"], f"x{job['scale']}"]
    return "-".join(words + [f"{name}={value}" for name, value in job["params"].items()])


def skip_reason(job):
    """Return why the job cannot run here, or None."""
    params = job["params"]
    dtype = job["dtype"]
    if dtype not in HARDWARE.dtypes:
        return f"the {HARDWARE.name} has no {dtype}"
    needs = {"lora": ["peft"], "qlora": ["peft", "bitsandbytes"]}.get(params.get("adapter"), [])
    if dtype == "fp8":
        needs = [*needs, params.get("fp8_library", "torchao")]
    if params.get("backend") == "mpi":
        needs = [*needs, "mpi4py"]
        if not shutil.which("mpirun"):
            return "mpirun is not installed"
    if ON_NULL and (params.get("backend") == "mpi" or params.get("async_tp")):
        return "it reads the device's memory, which the null device lacks"
    for name in needs:
        if not importlib.util.find_spec(name):
            return f"{name} is not installed"
    return None


class Machine:
    """Gives each job a separate install, and so a separate queue."""

    def __init__(self, folder):
        self.folder = folder
        self.program = program_of(ROOT, folder)
        self._names = iter(range(10**6))
        self.games = folder / "games.jsonl"  # the synthetic ones need python-chess
        openings = (
            "e2e4 e7e5 g1f3",
            "d2d4 d7d5 c2c4 e7e6",
            "c2c4 g8f6",
            "g1f3 d7d5 g2g3 c7c5 f1g2",
        )
        self.games.write_text("".join(json.dumps({"text": moves}) + "\n" for moves in openings * 2))
        self.config = folder / "config.json"
        self.config.write_text(json.dumps(MIXTRAL))

    def site(self, **settings):
        settings |= (
            {"device_memory_gb": HARDWARE.memory_gb, "gpu_vendor": HARDWARE.vendor}
            if ON_GPU
            else {}
        )
        site = Install(self.folder / f"site{next(self._names)}", gpu_type=GPU_TYPE, **settings)
        site.program = self.program
        site.env["HF_HUB_OFFLINE"] = "1"
        if ON_GPU:  # CUDA does not survive a fork
            site.env |= COLD
        return site

    def work(self, job, data_ranks):
        """The parameters that a job and its reference share: four steps of four examples."""
        params = {"max_steps": 4, "timing_warmup_steps": 1, "batch_size": 4 // data_ranks}
        if job["workload"] == "pretrain_custom":
            params |= {"model": str(self.config), "seq_len": 64, "learning_rate": 0.003}
        if job["workload"].startswith("pretrain"):
            routing = job["params"].get("routing", "balanced")
            return params | {"global_batch_size": 4, "tensorboard": False, "routing": routing}
        params |= {"adapter": job["params"].get("adapter", "none"), "lora_dropout": 0}
        if "chess" in job["workload"]:
            params["dataset"] = str(self.games)
        return params

    def train(self, job):
        data_ranks = job["scale"] // job["params"].get("tp", 1)
        line = (
            f"-w {job['workload']}_{size_of(job)} -d {job['dtype']} --scale {job['scale']} --wait"
        )
        one_core = {"cpus_per_node": job["scale"], "slow_tolerance": 0.99}
        return self.site().submit(
            f"{line} {sets(**self.work(job, data_ranks) | job['params'] | one_core)}"
        )


def size_of(job):
    return "config" if job["workload"] == "pretrain_custom" else "tiny"


def reference_of(job):
    params = job["params"]
    return f"{job['workload']}-{params.get('adapter', 'none')}-{params.get('routing', 'balanced')}"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("gpu"))


@pytest.fixture(scope="module")
def started(machine, request):
    """The chosen tests' jobs and references, as futures."""
    chosen = [
        item.callspec.params["job"]
        for item in request.session.items
        if "started" in item.fixturenames
    ]
    chosen = [job for job in chosen if not skip_reason(job)]
    cases = {
        reference_of(job): case(job["workload"], model_size=size_of(job), **machine.work(job, 1))
        for job in chosen
    }
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) // 2, 8) or 1) as pool:
        cases = {} if ON_NULL else cases
        references = pool.submit(run_cases, machine.folder / "references", 1, cases)
        yield references, {name_of(job): pool.submit(machine.train, job) for job in chosen}
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("job", JOBS, ids=name_of)
def test_a_job_follows_fp32_on_the_cpu(started, job, needs_values):
    if reason := skip_reason(job):
        pytest.skip(reason)
    references, jobs = started
    done = jobs[name_of(job)].result()
    result = done["result"]
    usual = "nccl" if ON_GPU else "gloo"
    assert result["valid"] and result["backend"] == job["params"].get("backend", usual)
    assert result["ranks"][0]["device"] == ("cuda:0" if ON_GPU else "cpu")
    needs_values()
    assert result["timed_steps"] == 3, "a later step compiled again"
    reference = references.result()[reference_of(job)]
    is_tf32 = any("TF32" in text for text in result["stand_ins"])
    in_loss, in_norm = WITHIN["fp16" if is_tf32 and job["dtype"] == "fp32" else job["dtype"]]
    assert losses(done) == pytest.approx(losses(reference), abs=in_loss)
    norms = [events(run, "step")[0]["grad_norm"] for run in (done, reference)]
    assert norms[0] == pytest.approx(norms[1], rel=in_norm)
    if not job["params"].get("async_tp"):
        parts = result["step_breakdown_s"]
        assert parts["compute"] > 0 and parts["optimizer"] > 0
        assert (parts["communication"] > 0) == (job["scale"] > 1)


def test_variable_length_attention():
    device = torch.device("cuda" if ON_GPU else "cpu")
    if ON_GPU:
        check_packed_attention(device, has_kernel=False)
        assert prepare_kernel(device) == (torch.cuda.get_device_capability() >= (8, 0))
    else:
        register_flash_attention()
    check_packed_attention(device, has_kernel=not ON_GPU or prepare_kernel(device))


@pytest.mark.parametrize("counts", [(3, 0, 21, 1), (0, 0, 0, 0), None], ids=str)
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_uneven_idle_and_interleaved_experts(dtype, counts):
    if dtype not in HARDWARE.dtypes:
        pytest.skip(f"the {HARDWARE.name} has no {dtype}")
    check_experts("cuda" if ON_GPU else "cpu", dtype, counts)


def test_the_node_benchmark(machine):
    quick = sets(matmul_rounds=2, matmul_seconds=0.2, max_message_mb=4, iterations=2)
    line = f"-w microbenchmark_nodes --scale {MAX_RANKS} {quick} --wait"
    result = machine.site().submit(line)["result"]
    rates = [item["value"] for item in result["measurements"] if item["name"] == "matmul"]
    assert result["valid"] and len(rates) == MAX_RANKS and min(rates) > 0


def test_the_device_checks_of_accept(machine, needs_values):
    """On a GPU, use the same sizes as the published figures, to test those sizes too."""
    quick = sets(
        matmul_seconds=10 if ON_GPU and not ON_NULL else 0.2, copy_seconds=0.5, storage_mb=8
    )
    verdict = machine.site(gpus_per_node=MAX_RANKS).json(
        f"accept --level quick --peers-only {quick}", code=None
    )
    checks = {item["check"]: item for item in verdict["checks"]}
    copies = {"host_to_device", "device_to_host"} if ON_GPU else set()
    assert checks.keys() >= {"matmul", "memory_bandwidth", "storage_write", *copies}
    needs_values()
    # On a CPU, other tests may have slowed a rank.
    faults = [item for item in verdict["findings"] if item["severity"] == "fail"]
    assert [item for item in faults if ON_GPU or item["check"] not in checks] == []
    if ON_GPU:
        peak = HARDWARE.peak_tflops.get("bf16") or HARDWARE.peak_tflops.get("fp16")
        assert peak is None or 0.3 * peak < checks["matmul"]["lowest"] < peak
        assert HARDWARE.vendor != "nvidia" or {"driver", "VBIOS"} <= verdict["inventory"].keys()


def test_a_cancelled_job_resumes(machine, needs_values):
    needs_values()  # the ranks agree to stop through an all-reduce on the device
    site = machine.site()
    steps = 300 if ON_GPU else 20
    saving = sets(max_steps=steps, checkpoint_interval=999)
    line = f"-w pretrain_llama3.1_tiny -d fp32 --scale 1 {saving}"
    cut = site.submit(line)
    with stopping_at(cut, 2):
        site.call("jobs cancel 1")
    site.finished(cut, code=2)
    site.json("jobs resume 1 --wait")
    assert 2 < events(cut, "start")[-1]["first_step"] <= steps
    # Atomic additions make a GPU's runs drift apart.
    assert losses(cut) == pytest.approx(
        losses(site.submit(f"{line} --wait")), abs=0.01 if ON_GPU else 1e-6
    )


MEASURED = {
    "pretraining": "-w pretrain_llama3.1_1b -d bf16",
    "lora": "-w finetune_qwen_1.5b -d bf16 "
    + sets(
        model="random",
        dataset="synthetic",
        adapter="lora",
        backend="auto",
        batch_size=4,
        save_model=False,
    ),
}


@pytest.mark.parametrize("name", MEASURED if ON_GPU else ["pretraining"])
def test_the_memory_estimate_against_the_allocator(machine, name):
    def estimated_and_peak(line):
        done = machine.site().submit(f"{line} --scale 1 --set max_steps=3 --wait")
        spec = JobSpec.load(Path(done["run_dir"], "spec.json"))
        return tensors_gb(spec, kind_class(spec.workload.partition("_")[0], None).params), done[
            "result"
        ]["peak_memory_gb"]

    if ON_GPU:
        needs = {"dtype": "bf16", "params": {"adapter": "lora" if name == "lora" else "none"}}
        if reason := skip_reason(needs):
            pytest.skip(reason)
        if HARDWARE.memory_gb < 32:
            pytest.skip("it needs 32 GB")
        estimated, peak = estimated_and_peak(MEASURED[name])
        assert estimated == pytest.approx(peak, rel=0.1)
    else:
        # Host memory also includes about 0.4 GB of libraries, and malloc's fragmentation.
        large = sets(batch_size=256, seq_len=256)
        estimated, peak = estimated_and_peak(f"-w pretrain_llama3.1_tiny -d fp32 {large}")
        assert estimated < peak < 2 * estimated

"""The model that ranks layouts, and the memory that plans count on."""

import pytest

from llmb_run.contract.estimate.layout_search import step_model
from llmb_run.contract.estimate.step_time import Schedule
from llmb_run.contract.hardware import HARDWARE, planned_memory_gb
from llmb_run.contract.kinds.schema import ParamSchema
from llmb_run.contract.model.layout import Layout
from llmb_run.yamlfile import read_metadata
from support import WORKLOADS


def step_time(job, gpu, batch_size, grad_accum, ep=1):
    workload, size, dtype, scale = job.split()
    schema = ParamSchema(read_metadata(WORKLOADS / workload / "metadata.yaml"))
    spec = schema.spec(size, dtype, int(scale), gpu, {"layout": "manual"})
    layout = Layout(dp_replicate=1, dp_shard=spec.scale, tp=1, cp=1, pp=1, ep=ep, interleaved=False)
    schedule = Schedule(layout, batch_size, grad_accum, 0, True, keeps_gradients=False)
    return step_model(spec, HARDWARE[gpu]).time(schedule)


def test_fp8_is_faster_than_bf16_but_far_from_twice():
    def speed_up(size):
        jobs = (f"pretrain_llama3.1 {size} {dtype} 64" for dtype in ("bf16", "fp8"))
        bf16, fp8 = (step_time(job, "h100", 1, 2).total for job in jobs)
        return bf16 / fp8

    # torchao's README gives 1.5 for this model on H100s.
    assert speed_up("70b") == pytest.approx(1.5, rel=0.1)
    assert 1.2 < speed_up("8b") < speed_up("70b")


def test_small_micro_batches_of_experts_wait_for_the_host_the_more_on_a_faster_gpu():
    def host_share(gpu, batch_size):
        time = step_time("pretrain_qwen3 30b bf16 8", gpu, batch_size, 8 // batch_size, ep=8)
        return time.host / time.total

    assert host_share("b200", 1) > host_share("h100", 1) > 0.2
    assert host_share("b200", 8) == host_share("h100", 8) == 0


def test_a_rack_is_one_nvlink_domain_as_far_as_its_segment_goes():
    def traffic(gpu, scale):
        return step_time(f"pretrain_qwen3 235b bf16 {scale}", gpu, 2, 4, ep=32).traffic

    # The B200 has the same links, in nodes of eight.
    assert traffic("gb200", 64) < traffic("b200", 64) / 5
    # 152 nodes divide into segments of 8 at most, which still hold an all-to-all of 32 ranks.
    assert HARDWARE["gb200"].segment(152) == 8 and HARDWARE["gb200"].segment(19) == 1


@pytest.mark.parametrize(
    ("gpu_type", "mib", "gb"),
    [
        ("h100", 81559, 85),  # by nvidia-smi
        ("h100", 81079, 85),  # by CUDA
        ("h200", 143771, 150),
        ("a100", 40960, 42),
        ("l4", 23034, 24),
        ("h100", 76000, 79),
        ("unlisted", 24564, 25),
    ],
)
def test_plans_count_the_devices_bytes(gpu_type, mib, gb):
    assert planned_memory_gb(gpu_type, mib * 2**20) == gb <= mib * 2**20 / 1e9

"""Published speeds of healthy hardware. Each applies only if it is measured in the same way."""

from dataclasses import dataclass, field, replace

from llmb_run.contract.hardware import gpu_type_of
from llmb_run.contract.records.measurement import Labels
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.topology.criteria import MATMUL, SCALING

# NCCL's maintainer gives 24 GB/s as the practical peak of a 200 Gb/s port.
_GB_PER_S_PER_GBIT = 24 / 200
# Weak scaling was published up to this size.
_MAX_SCALED_DEVICES = 128
_AZURE = "Azure/AI-benchmarking-guide"


@dataclass(frozen=True)
class ExpectedValue:
    """An expected value in its criterion's unit, and the fraction by which a part may miss it."""

    value: float
    tolerance: float
    source: str
    method: str
    # It applies only to measurements with these labels.
    labels: Labels = field(default_factory=dict)

    @property
    def floor(self) -> float:
        return self.value * (1 - self.tolerance)


def _matmul(tflops: float) -> ExpectedValue:
    # Cards and their power limits differ more between sites than within one.
    method = "bf16 matmuls of 8192³, sustained"
    return ExpectedValue(
        tflops, 0.15, "huggingface/gpu-fryer", method, {"size": 8192, "dtype": "bf16"}
    )


def _from_best_shape(tflops: float) -> ExpectedValue:
    method = f"85% of the best shape's {tflops:g} TFLOPS, the lowest known ratio for any GPU"
    labels: Labels = {"size": 8192, "dtype": "bf16"}
    return ExpectedValue(0.85 * tflops, 0.15, "stas00/ml-engineering", method, labels)


def _memory(gb_per_s: float) -> ExpectedValue:
    method = "a copy on the device, reads and writes counted"
    return ExpectedValue(gb_per_s, 0.2, _AZURE, method, {"bytes": 2**30})


def _dcgm_floor(gb_per_s: float) -> ExpectedValue:
    return ExpectedValue(
        gb_per_s, 0, "NVIDIA/DCGM", "the minimum in its diagnostic", {"bytes": 2**30}
    )


def _copy(gb_per_s: float) -> ExpectedValue:
    return replace(_memory(gb_per_s), method="a copy of pinned memory, one GPU at a time")


def _all_reduce(gb_per_s: float, ranks: int, source: str) -> ExpectedValue:
    method = f"bus bandwidth of 1 GiB over {ranks} GPUs"
    return ExpectedValue(gb_per_s, 0.1, source, method, {"bytes": 2**30, "ranks": ranks})


_PUBLISHED: dict[str, dict[str, ExpectedValue]] = {
    "t4": {"memory_bandwidth": _dcgm_floor(183)},
    "l4": {"memory_bandwidth": _dcgm_floor(198.5)},
    "l40s": {"memory_bandwidth": _dcgm_floor(525)},
    "a100-sxm-80": {
        MATMUL: _matmul(270),
        "memory_bandwidth": _memory(1610),
        "host_to_device": _copy(26.3),
        "node_all_reduce": _all_reduce(228.1, 8, _AZURE),
    },
    "a100-pcie": {MATMUL: _matmul(224), "memory_bandwidth": _dcgm_floor(970)},
    "h100": {
        MATMUL: _matmul(730),
        "memory_bandwidth": _memory(2900),
        "host_to_device": _copy(51),
        "node_all_reduce": _all_reduce(466.3, 8, "NVIDIA/dgxc-benchmarking"),
    },
    "h100-nvl": {"memory_bandwidth": _dcgm_floor(2043)},
    "h200": {
        MATMUL: replace(_matmul(730), method="the H100's figure, as it has the same cores"),
        "memory_bandwidth": _memory(4010),
        "host_to_device": _copy(52),
        "node_all_reduce": _all_reduce(467.6, 8, _AZURE),
    },
    "gh200": {MATMUL: _matmul(705)},
    "b200": {
        MATMUL: _from_best_shape(1745),
        "memory_bandwidth": _dcgm_floor(4072),
        "node_all_reduce": _all_reduce(723.3, 8, "stas00/ml-engineering"),
    },
    "b300": {MATMUL: _from_best_shape(1769), "memory_bandwidth": _dcgm_floor(4623)},
    "gb200": {
        MATMUL: _matmul(1550),
        "host_to_device": _copy(201),
        "device_to_host": _copy(193),
        "node_all_reduce": _all_reduce(646.9, 4, _AZURE),
    },
    "mi300x": {MATMUL: _from_best_shape(668.4)},
    "mi325x": {MATMUL: _from_best_shape(784.9)},
    "mi355x": {MATMUL: _from_best_shape(1565)},
}


def published(check: str, device_name: str, labels: Labels) -> ExpectedValue | None:
    """Return the published figure for a device name, if one was measured in the same way."""
    figures = _PUBLISHED.get(_variant(device_name) or "", {})
    found = figures.get(check)
    if check == SCALING and figures and int(labels.get("ranks", 0)) <= _MAX_SCALED_DEVICES:
        method = f"Llama 3.1 8B under FSDP, from 8 to {_MAX_SCALED_DEVICES} GPUs"
        found = ExpectedValue(97, 0.1, "pytorch/torchtitan", method, {"model": "8b"})
    if found and found.labels.items() <= labels.items():
        return found
    return None


def of_ports(check: str, gbit_per_s: float) -> ExpectedValue | None:
    """Return the speed that a line rate allows: one rail's for a link, a node's for all-reduce."""
    rate = gbit_per_s * _GB_PER_S_PER_GBIT
    method = f"96% of {gbit_per_s:g} Gb/s, NCCL's practical peak"
    if check == PAIR_BANDWIDTH:
        return ExpectedValue(rate, 0.15, "the ports' line rate", method)
    if check == "all_reduce":
        # The wide tolerance allows for ring latency and for NVLink within each node.
        return ExpectedValue(rate, 0.4, "the ports' line rate", method)
    return None


def _variant(device_name: str) -> str | None:
    gpu_type = gpu_type_of(device_name)
    if gpu_type != "a100":
        return gpu_type
    if "pcie" in device_name.lower():
        return "a100-pcie"
    return "a100-sxm-80" if "80GB" in device_name else None

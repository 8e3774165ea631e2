"""Where limits come from, besides peers: the site, publications and the last pass.

A published figure applies only if it was measured in the same way.
"""

from dataclasses import replace

from llmb_run.accept.evidence import ExpectedValue, Rules
from llmb_run.contract.hardware import gpu_type_of
from llmb_run.contract.records.measurement import Labels
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.topology.criteria import BURN_IN, CRITERIA, MATMUL
from llmb_run.topology.fabric import CPU_BOUND_RATE

# NCCL's maintainer gives 24 GB/s as the practical peak of a 200 Gb/s port.
GB_PER_S_PER_GBIT = 24 / 200
_AZURE = "Azure/AI-benchmarking-guide"
# How much slower than in an earlier acceptance a part may be, unless its peers' tolerance is wider.
_EARLIER_TOLERANCE = 0.1
_EARLIER_CLUSTER_TOLERANCE = 0.25
# Other work on a CPU's host changes from day to day.
_EARLIER_CPU_TOLERANCE = 0.5
_EARLIER_CPU_CLUSTER_TOLERANCE = 0.75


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


def of_check(check: str, device_name: str, labels: Labels, rules: Rules) -> list[ExpectedValue]:
    """Return the references that apply to all parts of one kind. The site's replaces the others."""
    same_work = MATMUL if check == BURN_IN else check
    if agreed := rules.expect.get(check) or rules.expect.get(same_work):
        return [agreed]
    found = (published(same_work, device_name, labels), _earlier(check, device_name, labels, rules))
    return [item for item in found if item]


def published(check: str, device_name: str, labels: Labels | None) -> ExpectedValue | None:
    """Return a device's published figure, if it has these labels. None stands for any."""
    found = _PUBLISHED.get(_variant(device_name) or "", {}).get(check)
    return found if found and (labels is None or found.labels.items() <= labels.items()) else None


def has_published(check: str, gpu_type: str) -> bool:
    """Whether some variant of this GPU has a published figure."""
    variants = ("a100-sxm-80", "a100-pcie") if gpu_type == "a100" else (gpu_type,)
    return any(check in _PUBLISHED.get(name, {}) for name in variants)


def of_port(gbit_per_s: float, source: str) -> ExpectedValue:
    """Return the speed that one rail's line rate allows."""
    method = f"96% of {gbit_per_s:g} Gb/s, NCCL's practical peak"
    return ExpectedValue(gbit_per_s * GB_PER_S_PER_GBIT, 0.15, source, method)


def widened(reference: ExpectedValue, check: str, rules: Rules) -> ExpectedValue:
    """Apply the site's tolerance to a limit that comes from other measurements, if it is wider."""
    allowed = rules.tolerance.get(check, 0)
    return replace(reference, tolerance=allowed) if allowed > reference.tolerance else reference


def is_independent(reference: ExpectedValue, rules: Rules, check: str) -> bool:
    """False for an earlier acceptance that had nothing but peers to go by."""
    baseline = rules.baseline
    if baseline is None or reference.source != baseline.id:
        return True
    return all(figure.is_reference for figure in baseline.figures if figure.check == check)


def _earlier(check: str, device_name: str, labels: Labels, rules: Rules) -> ExpectedValue | None:
    if rules.baseline is None:
        return None
    criterion = CRITERIA[check]
    own = criterion.min_tolerance(rules.on_cpu)
    tolerance = max(own, _EARLIER_TOLERANCE) if own else _EARLIER_CLUSTER_TOLERANCE
    for figure in rules.baseline.figures:
        if (figure.check, figure.device, figure.labels) != (check, device_name, labels):
            continue
        value = figure.value
        if rules.on_cpu and check == PAIR_BANDWIDTH:
            value = min(value, CPU_BOUND_RATE)
        elif rules.on_cpu:
            tolerance = max(
                tolerance, _EARLIER_CPU_TOLERANCE if own else _EARLIER_CPU_CLUSTER_TOLERANCE
            )
        method = "the typical value in that acceptance"
        return widened(ExpectedValue(value, tolerance, rules.baseline.id, method), check, rules)
    return None


def _variant(device_name: str) -> str | None:
    gpu_type = gpu_type_of(device_name)
    if gpu_type != "a100":
        return gpu_type
    if "pcie" in device_name.lower():
        return "a100-pcie"
    return "a100-sxm-80" if "80GB" in device_name else None

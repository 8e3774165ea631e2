"""Where limits come from, besides peers: the site, publications and the last pass.

A published figure applies only if it was measured in the same way.
"""

from dataclasses import replace

from llmb_run.accept.evidence import ExpectedValue, Rules
from llmb_run.contract.hardware import gpu_type_of
from llmb_run.contract.records.measurement import Labels
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.topology.criteria import (
    BURN_IN,
    CRITERIA,
    MATMUL,
    MEMORY,
    NODE_ALL_REDUCE,
    NVLINK_ALL_REDUCE,
    TO_DEVICE,
    TO_HOST,
)
from llmb_run.topology.fabric import CPU_BOUND_RATE

_AZURE = "Azure/AI-benchmarking-guide"
_AMD = "ROCm/system-acceptance-docs"
_COREWEAVE = "coreweave/nccl-tests"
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


def _ring(gb_per_s: float, method: str) -> ExpectedValue:
    labels: Labels = {"bytes": 2**30, "ranks": 8, "nvls": "off"}
    return ExpectedValue(gb_per_s, 0.15, "stas00/ml-engineering", method, labels)


def _amd_floor(gb_per_s: float) -> list[ExpectedValue]:
    method = "AMD's own limit for 8 GB over 8 GPUs"
    limit = ExpectedValue(gb_per_s, 0, _AMD, method, {"bytes": 2**33, "ranks": 8})
    smaller = replace(limit, tolerance=0.1, labels={"bytes": 2**30, "ranks": 8})
    return [limit, replace(smaller, method=f"{method}; its sample has 1 GiB within 2% of that")]


def _like(gpu: str, figure: ExpectedValue) -> ExpectedValue:
    return replace(figure, method=f"the {gpu}'s figure: {figure.method}")


def _assumed(value: float, tolerance: float, method: str, **labels: str | int) -> ExpectedValue:
    return ExpectedValue(value, tolerance, "its data sheet", f"{method}, assumed", labels)


_HOPPER_RING = _ring(367.6, "bus bandwidth of a ring of 8 H200s, at 16 GiB")
_B200_ALL_REDUCE = [
    _ring(588, "81% of the figure with NVLink SHARP, as a ring reaches at 8 GiB"),
    _all_reduce(723.3, 8, "stas00/ml-engineering"),
]
_GH200 = {
    MATMUL: [_matmul(705)],
    MEMORY: [_like("H100", _memory(2900))],
    TO_DEVICE: [_assumed(360, 0.3, "80% of NVLink-C2C's 450 GB/s", bytes=2**30)],
    NODE_ALL_REDUCE: [_assumed(340, 0.3, "75% of its NVLinks' 450 GB/s", bytes=2**30, ranks=4)],
}
_GB200 = {
    MATMUL: [_matmul(1550)],
    MEMORY: [_like("B200", _dcgm_floor(4072))],
    TO_DEVICE: [_copy(201)],
    TO_HOST: [_copy(193)],
    NODE_ALL_REDUCE: [_all_reduce(646.9, 4, _AZURE)],
    NVLINK_ALL_REDUCE: [
        ExpectedValue(681.2, 0.15, _COREWEAVE, "bus bandwidth of 1 GiB in a rack", {"bytes": 2**30})
    ],
}
_MI300X_MEMORY = ExpectedValue(4177, 0.3, _AMD, "BabelStream's copy", {"bytes": 2**30})
# Of a check's figures, the first whose labels match applies. A copy over PCIe has none, since its
# rate is the host's and not the GPU's.
_PUBLISHED: dict[str, dict[str, list[ExpectedValue]]] = {
    "t4": {MEMORY: [_dcgm_floor(183)]},
    "l4": {MEMORY: [_dcgm_floor(198.5)]},
    "l40s": {
        MATMUL: [_assumed(199, 0.2, "55% of its dense peak", size=8192, dtype="bf16")],
        MEMORY: [_dcgm_floor(525)],
    },
    "a100-sxm-80": {
        MATMUL: [_matmul(270)],
        MEMORY: [_memory(1610)],
        NODE_ALL_REDUCE: [_all_reduce(228.1, 8, _AZURE)],
    },
    "a100-pcie": {MATMUL: [_matmul(224)], MEMORY: [_dcgm_floor(970)]},
    "h100": {
        MATMUL: [_matmul(730)],
        MEMORY: [_memory(2900)],
        NODE_ALL_REDUCE: [_HOPPER_RING, _all_reduce(466.3, 8, "NVIDIA/dgxc-benchmarking")],
    },
    "h100-nvl": {MEMORY: [_dcgm_floor(2043)]},
    "h200": {
        MATMUL: [_like("H100", _matmul(730))],
        MEMORY: [_memory(4010)],
        NODE_ALL_REDUCE: [_HOPPER_RING, _all_reduce(467.6, 8, _AZURE)],
    },
    "gh200-480": _GH200,
    # The modules of a node of four share a lower power limit.
    "gh200": _GH200 | {MATMUL: [replace(_like("480 GB model", _matmul(705)), tolerance=0.25)]},
    "b200": {
        MATMUL: [_from_best_shape(1745)],
        MEMORY: [_dcgm_floor(4072)],
        NODE_ALL_REDUCE: _B200_ALL_REDUCE,
    },
    "b300": {
        MATMUL: [_from_best_shape(1769)],
        MEMORY: [_dcgm_floor(4623)],
        NODE_ALL_REDUCE: [_like("B200", figure) for figure in _B200_ALL_REDUCE],
    },
    "gb200": _GB200,
    "gb300": {check: [_like("GB200", figure)] for check, [figure] in _GB200.items()},
    "mi300x": {
        MATMUL: [_from_best_shape(668.4)],
        MEMORY: [_MI300X_MEMORY],
        NODE_ALL_REDUCE: _amd_floor(304),
    },
    "mi325x": {
        MATMUL: [_from_best_shape(784.9)],
        MEMORY: [_like("MI300X", _MI300X_MEMORY)],
        NODE_ALL_REDUCE: _amd_floor(304),
    },
    "mi355x": {MATMUL: [_from_best_shape(1565)], NODE_ALL_REDUCE: _amd_floor(350)},
}
# The bus bandwidth of 1 GiB over two racks of GB200s, from the same source as that of one.
ACROSS_RACKS_GB_PER_S = 596.1


def of_check(check: str, device_name: str, labels: Labels, rules: Rules) -> list[ExpectedValue]:
    """Return the references that apply to all parts of one kind. The site's replaces the others."""
    same_work = MATMUL if check == BURN_IN else check
    if agreed := rules.expect.get(check) or rules.expect.get(same_work):
        return [agreed]
    found = (published(same_work, device_name, labels), _earlier(check, device_name, labels, rules))
    return [item for item in found if item]


def published(check: str, device_name: str, labels: Labels | None) -> ExpectedValue | None:
    """Return a device's published figure, if it has these labels. None stands for any."""
    figures = _PUBLISHED.get(_variant(device_name) or "", {}).get(check, [])
    if labels is None:
        return figures[-1] if figures else None
    return next((item for item in figures if item.labels.items() <= labels.items()), None)


def has_published(check: str, gpu_type: str) -> bool:
    """Whether some variant of this GPU has a published figure."""
    variants = ("a100-sxm-80", "a100-pcie") if gpu_type == "a100" else (gpu_type,)
    return any(check in _PUBLISHED.get(name, {}) for name in variants)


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
    tolerance = max(tolerance, 1 - 1 / (criterion.drift or 1))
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
    if gpu_type == "gh200" and "480GB" in device_name:
        return "gh200-480"
    if gpu_type != "a100":
        return gpu_type
    if "pcie" in device_name.lower():
        return "a100-pcie"
    return "a100-sxm-80" if "80GB" in device_name else None

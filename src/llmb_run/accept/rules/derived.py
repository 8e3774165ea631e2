"""Limits that follow from other measurements, for the speeds that have no published figure.

Each is meant to catch a fault, and lies well below what healthy systems are known to reach.
The margins are assumed, and so is any constant whose comment gives no source.
"""

import math

from llmb_run.accept.evidence import ExpectedValue, Rules
from llmb_run.contract.records.measurement import Labels
from llmb_run.topology.criteria import MID_SIZE

# The L4 has the lowest ratio that we know of, about 2.5 GB/s for each TFLOPS.
_MEMORY_PER_TFLOPS = 2.5
# In µs: what one step of a collective adds, and how long a launch from Python takes.
_STEP_US = 5
_LAUNCH_US = 50
_CPU_LATENCY_FACTOR = 200
# torchtitan's eager FSDP trains Llama 3.1 8B at this share of the H100's sustained matmul rate.
_TRAINING_SHARE = 0.38
# FSDP gathers the bf16 weights twice and reduces fp32 gradients, once for each micro-batch.
_BYTES_PER_PARAMETER = 8
# Below this many, Python limits a model's speed more than its device does.
_MIN_PARAMETERS = 10**9
# Traffic that takes less than this share of a step can be hidden behind compute.
_HIDDEN_SHARE = 0.3
# Azure's guide has 51 GB/s for an H100 on PCIe 5.0 x16, and 26 for an A100 on 4.0.
_PCIE_SHARE = 0.8
# Weak scaling and the collectives were published up to this size.
_MAX_SCALED_DEVICES = 128
COPY_TO_DEVICE = ExpectedValue(
    6.3, 0.3, "PCIe 3.0 x8", "the slowest link that we expect a GPU to have"
)


def over_pcie(gb_per_s: float) -> ExpectedValue:
    method = f"{_PCIE_SHARE:.0%} of the {gb_per_s:.3g} GB/s of its narrowest link"
    return ExpectedValue(_PCIE_SHARE * gb_per_s, 0.2, "its PCIe path", method)


def memory(tflops: float) -> ExpectedValue:
    method = f"{_MEMORY_PER_TFLOPS} GB/s for each TFLOPS"
    return ExpectedValue(_MEMORY_PER_TFLOPS * tflops, 0.4, "its matmul", method)


def copy_to_host(to_device: float) -> ExpectedValue:
    return ExpectedValue(to_device, 0.5, "its copy to the device", "the same link, the other way")


def node_all_reduce(to_device: float) -> ExpectedValue:
    method = "a fifth of it, as for GPUs that talk through host memory"
    return ExpectedValue(to_device / 5, 0.5, "its copy to the device", method)


def cold_matmul(tflops: float, rules: Rules) -> ExpectedValue:
    tolerance = 0.3 if rules.on_cpu else 0.1
    return ExpectedValue(tflops, tolerance, "its own rate when cold", "the nodes stage's matmul")


def latency(rules: Rules) -> ExpectedValue:
    launch_us = _LAUNCH_US * (_CPU_LATENCY_FACTOR if rules.on_cpu else 1)
    return ExpectedValue(launch_us, 0.95, "an assumed bound", "a small message, sent from Python")


def across_rails(rail_rate: float, rules: Rules) -> ExpectedValue:
    rate = rail_rate / (rules.oversubscription or 1)
    return ExpectedValue(rate, 0.8, "the measured links", "one rail's rate")


def collective(
    check: str, size: int, ranks: int, devices: int, node_rate: float, source: str, rules: Rules
) -> ExpectedValue:
    """Return the bus bandwidth that a node's ports allow, less the latency of its steps."""
    name = check.removesuffix(MID_SIZE)
    moved = (2 if name == "all_reduce" else 1) * size * (ranks - 1) / ranks / 1e9
    rate = node_rate
    # NCCL reduces over a tree. The others go round a ring, or to each rank in turn.
    steps = 10 * math.log2(ranks) if name == "all_reduce" else ranks
    tolerance = 0.4 if name == "all_reduce" else 0.5
    if name == "all_to_all":  # every rank has its own share of the ports, and crosses the uplinks
        rate /= devices * (rules.oversubscription or 1)
        tolerance = 0.7
    elif ranks > _MAX_SCALED_DEVICES:
        tolerance += 0.2
    latency_s = (_LAUNCH_US + steps * _STEP_US) / 1e6
    if check != name:
        tolerance = 0.8
    if rules.on_cpu:  # gloo does a whole all-reduce for a reduce-scatter
        latency_s *= _CPU_LATENCY_FACTOR
        tolerance = 0.9 if check != name else 0.8
    method = f"{rate:.3g} GB/s, and {latency_s * 1e3:.2g} ms of latency over {ranks} ranks"
    return ExpectedValue(moved / (moved / rate + latency_s), tolerance, source, method)


def training(labels: Labels, tflops: float, node_all_reduce: float | None) -> ExpectedValue | None:
    """Return the tokens/s of one device, from its matmul and the traffic within its node."""
    parameters = int(labels.get("parameters", 0))
    if parameters < _MIN_PARAMETERS:
        return None
    token_s = 6 * parameters / (_TRAINING_SHARE * tflops * 1e12)
    if node_all_reduce:
        token_s += _gb_per_token(labels) / node_all_reduce
    method = f"{_TRAINING_SHARE:.0%} of it as in pytorch/torchtitan, plus FSDP's traffic"
    return ExpectedValue(1 / token_s, 0.4, "its matmul", method)


def scaling(labels: Labels, tokens_per_s: float, node_rate: float, rules: Rules) -> ExpectedValue:
    """Return the weak scaling to expect, given one node's speed for each device."""
    traffic_share = _gb_per_token(labels) / node_rate * tokens_per_s
    is_large = int(labels.get("parameters", 0)) >= _MIN_PARAMETERS
    if is_large and traffic_share < _HIDDEN_SHARE:
        tolerance = 0.1 if int(labels["ranks"]) <= _MAX_SCALED_DEVICES else 0.3
        method = f"Llama 3.1 8B under FSDP, from 8 to {_MAX_SCALED_DEVICES} GPUs"
        return ExpectedValue(97, tolerance, "pytorch/torchtitan", method)
    method = f"FSDP's traffic adds {traffic_share:.0%} to a step, with no overlap"
    tolerance = 0.5 if is_large and not rules.on_cpu else 0.9
    return ExpectedValue(100 / (1 + traffic_share), tolerance, "the fabric's rate", method)


def _gb_per_token(labels: Labels) -> float:
    return _BYTES_PER_PARAMETER * int(labels["parameters"]) / int(labels["tokens"]) / 1e9

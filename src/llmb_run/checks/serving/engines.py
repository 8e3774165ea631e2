"""Each engine's command line, its variables, and the devices that it may use.

The flags were checked against the source of vLLM 0.35.0 and SGLang 0.5.23, the default images'
releases, and by running llama.cpp 9222.
"""

import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.files import Json
from llmb_run.contract.hardware import AMD
from llmb_run.contract.libraries import installed_version
from llmb_run.contract.params.serving import DTYPE_NAMES, LLAMA_CPP, SGLANG, VLLM, ServingParams
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.secrets.masking import holds_secret
from llmb_run.contract.serving_tools import LLAMA_SERVER

LOOPBACK = "127.0.0.1"
# SGLang cuts a reply short a few tokens before the end of its context.
_SPARE_TOKENS = 16
_NO_TELEMETRY = dict.fromkeys(
    ("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1"
)
# These would give every server of a node the same port, or make it ask for a key.
_UNWANTED = ("MASTER_ADDR", "MASTER_PORT", "VLLM_PORT", "VLLM_API_KEY", "LLAMA_API_KEY")


@dataclass(frozen=True)
class DeviceGroup:
    """The devices of one server."""

    # As in `cuda:2` or `cpu:0-3`, numbered among the job's devices on this node.
    label: str
    variables: dict[str, str] = field(default_factory=dict)
    # Empty if it may use all the job's cores.
    cores: list[int] = field(default_factory=list)


def device_groups(spec: JobSpec, devices: int, env: Mapping[str, str]) -> list[DeviceGroup]:
    """Split this node's devices into groups of `tp`."""
    tp = spec.params["tp"]
    starts = range(0, devices, tp)
    spans = [f"{start}-{start + tp - 1}" if tp > 1 else str(start) for start in starts]
    if not spec.hardware.is_gpu:
        cores = sorted(os.sched_getaffinity(0))
        share = len(cores) // len(spans)
        return [
            DeviceGroup(f"cpu:{span}", cores=cores[number * share : (number + 1) * share])
            for number, span in enumerate(spans)
        ]
    names = ["CUDA_VISIBLE_DEVICES"]
    if spec.hardware.vendor == AMD:
        names.insert(0, "HIP_VISIBLE_DEVICES")
    listed = next((env[name] for name in names if name in env), None)
    # HIP numbers its devices among those that ROCr's own variable leaves visible.
    if spec.hardware.vendor == AMD and "ROCR_VISIBLE_DEVICES" in env:
        listed = env.get("HIP_VISIBLE_DEVICES")
    visible = list(map(str, range(devices))) if listed is None else re.findall(r"[^,\s]+", listed)
    if len(visible) < devices:
        raise SystemFailure(f"The job needs {devices} GPU(s) here, but {names[0]} is '{listed}'.")
    return [
        DeviceGroup(f"cuda:{span}", dict.fromkeys(names, ",".join(visible[start : start + tp])))
        for start, span in zip(starts, spans, strict=True)
    ]


def child_environment(spec: JobSpec) -> dict[str, str]:
    """Our variables without any secret. The model is already here, and logs are not masked."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in _UNWANTED and not holds_secret(name, value, spec.secrets)
    }
    return kept | _NO_TELEMETRY


def server_environment(spec: JobSpec, group: DeviceGroup) -> dict[str, str]:
    env = child_environment(spec)
    # Servers that start together must not compile into one folder.
    cache = Path(tempfile.gettempdir(), f"vllm-{os.getuid()}-{group.label.replace(':', '')}")
    env.setdefault("VLLM_CACHE_ROOT", str(cache))
    # An engine that compiles kernels needs the programs of its own environment, such as ninja.
    env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    # A server's ranks talk only to each other.
    env |= dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), LOOPBACK)
    env |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    return env | {"HF_HUB_OFFLINE": "1"} | group.variables


def server_command(spec: JobSpec, model: Path, name: str, port: int) -> list[str]:
    """Return the command that serves the model under this name, with no cache of prompts."""
    params = ServingParams.of(spec.params)
    context = params.input_tokens + params.output_tokens + _SPARE_TOKENS
    words: list[object]
    if params.engine == VLLM:
        words = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        words += ["--dtype", DTYPE_NAMES[spec.dtype], "--tensor-parallel-size", params.tp]
        words += ["--max-model-len", context, "--max-num-seqs", params.concurrency]
        words += ["--no-enable-prefix-caching", "--enable-prompt-tokens-details"]
        words += ["--generation-config", "vllm", "--disable-uvicorn-access-log"]
    elif params.engine == SGLANG:
        words = [sys.executable, "-m", "sglang.launch_server", "--model-path", model]
        words += ["--dtype", DTYPE_NAMES[spec.dtype], "--tp-size", params.tp]
        words += ["--context-length", context, "--max-running-requests", params.concurrency]
        words += ["--disable-radix-cache", "--enable-cache-report"]
    else:
        words = [LLAMA_SERVER, "--model", model, "--parallel", params.concurrency]
        # The context is shared out among the slots, in units of 256.
        words += ["--ctx-size", params.concurrency * math.ceil(context / 256) * 256]
        words += ["--no-cache-prompt", "--cache-ram", 0, "--offline", *_llama_devices(spec)]
    naming = "--alias" if params.engine == LLAMA_CPP else "--served-model-name"
    # Of a repeated flag the last counts, so the user's can override all but these.
    words += [*params.engine_words, naming, name, "--host", LOOPBACK, "--port", port]
    return list(map(str, words))


def thread_count(spec: JobSpec) -> int:
    """Return a server's share of the cores. The job's script gives that of one device."""
    per_device = os.environ.get("OMP_NUM_THREADS", "1").partition(",")[0]
    return int(per_device) * int(spec.params["tp"])


def _llama_devices(spec: JobSpec) -> list[object]:
    """Name the GPUs, so that a build without them fails and does not run on the CPU."""
    tp = spec.params["tp"]
    threads = thread_count(spec)
    if not spec.hardware.is_gpu:
        return ["--threads", threads, "--device", "none"]
    prefix = "ROCm" if spec.hardware.vendor == AMD else "CUDA"
    devices = ",".join(f"{prefix}{number}" for number in range(tp))
    return ["--threads", threads, "--device", devices, "--n-gpu-layers", "all", "--fit", "off"]


def request_options(params: ServingParams) -> Json:
    """Return what makes every reply equally long, and gives each of its tokens some text."""
    options: Json = {"max_tokens": params.output_tokens, "ignore_eos": True, "temperature": 0}
    if params.engine == LLAMA_CPP:
        # It fails a request whose reply is not valid UTF-8, which random prompts can cause.
        return options | {"grammar": r"root ::= [ -~\n]*"}
    return options | {"skip_special_tokens": False}


def engine_version(engine: str) -> str | None:
    if engine != LLAMA_CPP:
        return installed_version(engine)
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run([LLAMA_SERVER, "--version"], capture_output=True, timeout=60)
        if found := re.search(rb"^version: (.*)", done.stderr + done.stdout, re.MULTILINE):
            return found[1].decode(errors="replace")
    return None

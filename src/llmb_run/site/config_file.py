"""Writing a new cluster_config.yaml."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmb_run.contract.files import write_atomically
from llmb_run.contract.hardware import CPU, HARDWARE

_PRIVATE = 0o600  # it may come to hold a token


@dataclass(frozen=True)
class InstallSettings:
    install: Path
    scheduler: str
    gpu_type: str
    gpus_per_node: int | None = None
    account: str | None = None
    gpu_partition: str | None = None
    cpu_partition: str | None = None
    request_gpus: bool = False
    repo: Path | None = None
    image: str | None = None
    hf_token: str | None = None
    gpu_vendor: str | None = None
    device_memory_gb: float | None = None


def render_config(answers: InstallSettings, workloads: Sequence[str]) -> str:
    def setting(name: str, value: object, example: str, meaning: str = "") -> str:
        indent = name[: len(name) - len(name.lstrip())]
        line = (
            f"{indent}# {name.strip()}: {example}" if value is None else f"{name}: {_scalar(value)}"
        )
        return f"{line:<44}  # {meaning}" if meaning else line

    slurm = [
        "slurm:",
        setting("  account", answers.account, "my-account"),
        setting(
            "  gpu_partition",
            answers.gpu_partition or "gpu",
            "",
            "" if answers.gpu_partition else "a guess: no Slurm answered",
        ),
        setting("  cpu_partition", answers.cpu_partition, "cpu", "for post-processing"),
        setting(
            "  gpu_request",
            "gpus-per-node" if answers.request_gpus else "none",
            "",
            "gpus-per-node, gres, typed-gres, gpus or none",
        ),
        "",
    ]
    kubeflow = [
        "kubeflow:",
        setting(
            "  image", answers.image, "registry.example.org/llmb:1", "has the workloads' libraries"
        ),
        setting("  namespace", None, "benchmarks", "default: the current one"),
        "",
    ]
    device = [setting("device_memory_gb", answers.device_memory_gb, "40", "if it is not the usual")]
    if answers.gpu_type not in HARDWARE:
        device += [
            setting("gpu_vendor", answers.gpu_vendor, "amd", "nvidia or amd"),
            setting("peak_tflops", None, "{bf16: 362, fp8: 733}", "dense, for an MFU"),
        ]
    lines = [
        "# llmb-run's settings. docs/configuration.md describes every key.",
        "schema_version: 2",
        setting(
            "llmb_install", answers.install, "", "runs, code and caches; the nodes must see it"
        ),
        setting("llmb_repo", answers.repo, "~/recipes", "more recipes, beside the bundled ones"),
        setting("scheduler", answers.scheduler, "", "slurm, local or kubeflow"),
        setting("gpu_type", answers.gpu_type, "", "cpu runs the ranks on CPUs"),
        setting("gpus_per_node", answers.gpus_per_node, "8"),
        *(device if answers.gpu_type != CPU else []),
        "",
        *{"slurm": slurm, "kubeflow": kubeflow}.get(answers.scheduler, []),
        "# Variables for every job. Secret ones never appear in scripts or records.",
        "environment:",
        setting("  HF_TOKEN", answers.hf_token, "hf_...", "for gated models"),
        "",
        "workloads:",
        "  installed:" + " []" * (not workloads),
        *(f"    - {_scalar(key)}" for key in workloads),
    ]
    return "\n".join(lines) + "\n"


def write_config(path: Path, answers: InstallSettings, workloads: Sequence[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, render_config(answers, workloads), _PRIVATE)


def _scalar(value: object) -> str:
    text = str(value)
    is_plain = re.fullmatch(r"[\w/][\w./-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)

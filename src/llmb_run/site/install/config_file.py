"""Writing a new cluster_config.yaml, with the settings that were left out shown as comments."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmb_run.config.cluster.edit import scalar
from llmb_run.contract.files import write_atomically
from llmb_run.contract.hardware import CPU, HARDWARE
from llmb_run.contract.sharing import shared_access, writing_in
from llmb_run.schedulers.installer import DeviceSettings, Setting
from llmb_run.schedulers.registry import scheduler_choices

_PRIVATE_MODE = 0o600  # a token may be added to the file later
_SHARED_MODE = 0o664
_COMMENT_COLUMN = 44


@dataclass(frozen=True)
class InstallSettings:
    """The contents of a new config."""

    install: Path
    scheduler: str
    device: DeviceSettings
    # The settings that go under the scheduler's name.
    scheduler_section: Sequence[Setting]
    repo: Path | None = None
    hf_token: str | None = field(default=None, repr=False)


def write_config(path: Path, settings: InstallSettings) -> None:
    """Write the file, which lists no workload yet.

    Only its owner can read it, unless the folder is shared. In that case it gets no token.
    """
    is_shared = bool(shared_access(path.parent))
    with writing_in(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = _SHARED_MODE if is_shared else _PRIVATE_MODE
        write_atomically(path, _render(settings, is_shared), mode)


def _render(settings: InstallSettings, is_shared: bool) -> str:
    top_level = [
        Setting(
            "llmb_install", settings.install, comment="runs, code and caches; the nodes must see it"
        ),
        Setting("llmb_repo", settings.repo, "~/recipes", "more recipes, besides the bundled ones"),
        Setting("scheduler", settings.scheduler, comment=scheduler_choices()),
        *_device_settings(settings.device),
    ]
    lines = [
        "# llmb-run's settings. docs/configuration.md describes every key.",
        "schema_version: 2",
        *(_line(setting) for setting in top_level),
        "",
    ]
    if settings.scheduler_section:
        lines += _section(settings.scheduler, settings.scheduler_section)
    if is_shared:
        lines.append("# Variables for every job. The group reads this file, so put no secret here.")
        variable = Setting("NCCL_DEBUG", None, "WARN")
    else:
        lines.append("# Variables for every job. Secrets never appear in scripts or records.")
        variable = Setting("HF_TOKEN", settings.hf_token, "hf_...", "for gated models")
    lines += _section("environment", [variable])
    lines += ["workloads:", "  installed: []"]
    return "\n".join(lines) + "\n"


def _device_settings(device: DeviceSettings) -> list[Setting]:
    settings = [
        Setting("gpu_type", device.gpu_type, comment="cpu runs the ranks on CPUs"),
        Setting("gpus_per_node", device.gpus_per_node, "8"),
    ]
    if device.gpu_type == CPU:
        return settings
    settings.append(
        Setting("device_memory_gb", device.device_memory_gb, "42", "if not the standard size")
    )
    if device.gpu_type not in HARDWARE:
        settings += [
            Setting("gpu_vendor", device.gpu_vendor, "amd", "nvidia or amd"),
            Setting("peak_tflops", None, "{bf16: 362, fp8: 733}", "dense; needed for MFU"),
        ]
    return settings


def _section(name: str, settings: Sequence[Setting]) -> list[str]:
    return [f"{name}:", *(_line(setting, indent="  ") for setting in settings), ""]


def _line(setting: Setting, indent: str = "") -> str:
    if setting.value is None:
        line = f"{indent}# {setting.name}: {setting.example}"
    else:
        line = f"{indent}{setting.name}: {scalar(str(setting.value))}"
    if setting.comment:
        return f"{line:<{_COMMENT_COLUMN}}  # {setting.comment}"
    return line

"""Proposing the settings of a new cluster_config.yaml, and writing it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmb_run.config.cluster.edit import scalar
from llmb_run.config.cluster.schedulers import SCHEDULERS
from llmb_run.contract.errors import UserError
from llmb_run.contract.files import write_atomically
from llmb_run.contract.hardware import CPU, HARDWARE
from llmb_run.contract.sharing import shared_access, writing_in
from llmb_run.schedulers.base import scheduler_choices, scheduler_class
from llmb_run.schedulers.installer import (
    DeviceSettings,
    InstallOptions,
    Prompt,
    SchedulerSetup,
    Setting,
)

_PRIVATE_MODE = 0o600  # a token may be added to the file later
_SHARED_MODE = 0o664
_COMMENT_COLUMN = 44
_OTHER_GPU = "other"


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


def propose_settings(install: Path, options: InstallOptions) -> InstallSettings:
    """Return the settings from the options, and detect those that were not given."""
    scheduler = options.scheduler or _detected_scheduler(options)
    installer = scheduler_class(scheduler).installer(options)
    device = installer.propose_device(options.gpu_type)
    if options.gpus_per_node:
        device = replace(device, gpus_per_node=options.gpus_per_node)
    repo = options.repo.absolute() if options.repo else None
    return InstallSettings(install, scheduler, device, installer.config_section(device), repo=repo)


def ask_settings(install: Path, prompt: Prompt) -> InstallSettings:
    """Ask for each setting, with what is detected as the default."""
    options = InstallOptions()
    scheduler = prompt.choose("Scheduler", list(SCHEDULERS), _detected_scheduler(options))
    installer = scheduler_class(scheduler).installer(options)
    installer.ask_placement(prompt)
    device = _ask_device(installer, prompt)
    installer.ask_details(prompt)
    token = None
    if not shared_access(install):  # in a shared install, each user sets their own
        question = "Hugging Face token, for gated models (Enter for none)"
        token = prompt.optional_text(question, hidden=True)
    section = installer.config_section(device)
    return InstallSettings(install, scheduler, device, section, hf_token=token)


def _detected_scheduler(options: InstallOptions) -> str:
    for name in SCHEDULERS:
        if scheduler_class(name).installer(options).is_detected():
            return name
    raise UserError(f"No scheduler was detected. Give --scheduler: {', '.join(SCHEDULERS)}.")


def _ask_device(installer: SchedulerSetup, prompt: Prompt) -> DeviceSettings:
    default = installer.default_gpu_type()
    choices = [*HARDWARE, CPU]
    if default and default not in choices:
        choices.append(default)
    gpu_type = prompt.choose("GPU type", [*choices, _OTHER_GPU], default)
    if gpu_type == _OTHER_GPU:
        gpu_type = prompt.choose("Name of the GPU type", [], None).lower()
    device = installer.propose_device(gpu_type)
    if gpu_type == CPU:
        return device
    device = replace(device, gpus_per_node=prompt.count("GPUs per node", device.gpus_per_node))
    if gpu_type not in HARDWARE and not device.device_memory_gb:
        device = replace(device, device_memory_gb=prompt.count("Memory of one GPU, in GB", None))
    return device

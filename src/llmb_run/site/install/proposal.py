"""Deciding the settings of a new config, by detection or by asking the user."""

from dataclasses import replace
from pathlib import Path

from llmb_run.config.cluster.schedulers import SCHEDULERS
from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import CPU, HARDWARE
from llmb_run.contract.sharing import shared_access
from llmb_run.schedulers.installer import DeviceSettings, InstallOptions, Prompt, SchedulerSetup
from llmb_run.schedulers.registry import scheduler_class
from llmb_run.site.install.config_file import InstallSettings

_OTHER_GPU = "other"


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

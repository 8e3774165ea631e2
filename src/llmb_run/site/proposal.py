"""The settings that an install gets unless the user says otherwise."""

from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.hardware import CPU, HARDWARE, hardware_of
from llmb_run.launch.gpus import find_gpus
from llmb_run.launch.slurm import detect
from llmb_run.site.config_file import InstallSettings

SCHEDULERS = ("slurm", "local", "kubeflow")


def propose(
    install: Path, scheduler: str | None, gpu_type: str | None, partition: str | None
) -> InstallSettings:
    if scheduler not in (None, *SCHEDULERS):
        raise UserError(f"The scheduler must be one of {', '.join(SCHEDULERS)}, not '{scheduler}'.")
    partitions = detect.partitions() if scheduler in (None, "slurm") else []
    scheduler = scheduler or ("slurm" if partitions or partition else "local")
    if scheduler == "local":
        return _for_this_machine(install, gpu_type)
    if scheduler == "kubeflow":
        return InstallSettings(install, scheduler, _required(gpu_type), _usual_size(gpu_type))
    fitting = [
        p for p in partitions if p.name == partition or (not partition and gpu_type == p.gpu_type)
    ]
    chosen = next(iter(fitting or ([] if partition else partitions)), None)
    gpus = chosen.gpus_per_node if chosen else 0
    gpu_type = _required(
        gpu_type or (chosen and (chosen.gpu_type or (None if gpus else CPU))) or None
    )
    return InstallSettings(
        install,
        scheduler,
        gpu_type,
        gpus_per_node=None if gpu_type == CPU else gpus or _usual_size(gpu_type),
        device_memory_gb=chosen.memory_gb if chosen and chosen.gpu_type == gpu_type else None,
        account=next(iter(detect.accounts()), None),
        gpu_partition=chosen.name if chosen else partition,
        cpu_partition=next(
            (p.name for p in partitions if not p.gpus_per_node or "cpu" in p.name), None
        ),
        request_gpus=gpu_type != CPU and (gpus > 0 or chosen is None),
    )


def _for_this_machine(install: Path, gpu_type: str | None) -> InstallSettings:
    found = None if gpu_type == CPU else find_gpus()
    if found is None:
        return InstallSettings(install, "local", gpu_type or CPU)
    listed = hardware_of(gpu_type or found.gpu_type)
    return InstallSettings(
        install,
        "local",
        gpu_type or found.gpu_type,
        found.count,
        gpu_vendor=None if found.vendor == listed.vendor else found.vendor,
        device_memory_gb=None if found.memory_gb == listed.memory_gb else found.memory_gb,
    )


def _required(gpu_type: str | None) -> str:
    if gpu_type is None:
        raise UserError(
            f"The GPU type cannot be detected. Give --gpu-type: {', '.join([*HARDWARE, CPU])}."
        )
    return gpu_type


def _usual_size(gpu_type: str | None) -> int | None:
    return HARDWARE[gpu_type].per_node if gpu_type in HARDWARE else None

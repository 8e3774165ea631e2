"""Proposing a config from this machine's GPUs."""

from llmb_run.contract.hardware import CPU, hardware_of
from llmb_run.launch.gpus import find_gpus
from llmb_run.launch.installer import Device, Installer


class LocalInstaller(Installer):
    """Writes down only where the GPUs differ from the hardware table."""

    def is_detected(self) -> bool:
        return True

    def propose_device(self, gpu_type: str | None) -> Device:
        found = None if gpu_type == CPU else find_gpus()
        if found is None:
            return Device(gpu_type or CPU)
        gpu_type = gpu_type or found.gpu_type
        listed = hardware_of(gpu_type)
        return Device(
            gpu_type,
            gpus_per_node=found.count,
            gpu_vendor=None if found.vendor == listed.vendor else found.vendor,
            device_memory_gb=None if found.memory_gb == listed.memory_gb else found.memory_gb,
        )

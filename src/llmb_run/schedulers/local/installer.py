"""Proposing a config from this machine's GPUs."""

from llmb_run.contract.hardware import CPU, hardware_of
from llmb_run.schedulers.gpus import find_gpus
from llmb_run.schedulers.installer import DeviceSettings, SchedulerSetup


class LocalInstaller(SchedulerSetup):
    """Sets the vendor and the memory only if they differ from the hardware table."""

    def is_detected(self) -> bool:
        return True

    def propose_device(self, gpu_type: str | None) -> DeviceSettings:
        found = None if gpu_type == CPU else find_gpus()
        if found is None:
            return DeviceSettings(gpu_type or CPU)
        gpu_type = gpu_type or found.gpu_type
        listed = hardware_of(gpu_type)
        return DeviceSettings(
            gpu_type,
            gpus_per_node=found.count,
            gpu_vendor=None if found.vendor == listed.vendor else found.vendor,
            device_memory_gb=None if found.memory_gb == listed.memory_gb else found.memory_gb,
        )

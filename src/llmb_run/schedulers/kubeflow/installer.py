"""Proposing a config for Kubeflow, whose nodes cannot be seen from here."""

from llmb_run.contract.hardware import hardware_of
from llmb_run.schedulers.installer import (
    DeviceSettings,
    Prompt,
    SchedulerSetup,
    Setting,
    require_gpu_type,
)


class KubeflowInstaller(SchedulerSetup):
    """Takes the GPU type from the user, and the node size from the hardware table."""

    _image: str | None = None

    def is_detected(self) -> bool:
        # Having a kubeconfig does not mean that benchmarks should go to its cluster.
        return False

    def propose_device(self, gpu_type: str | None) -> DeviceSettings:
        gpu_type = require_gpu_type(gpu_type)
        return DeviceSettings(gpu_type, hardware_of(gpu_type).per_node)

    def ask_details(self, prompt: Prompt) -> None:
        self._image = prompt.optional_text(
            "Image with the workloads' libraries (Enter for the default)"
        )

    def config_section(self, device: DeviceSettings) -> list[Setting]:
        return [
            Setting(
                "image", self._image, "registry.example.org/llmb:1", "has the workloads' libraries"
            ),
            Setting("namespace", None, "benchmarks", "default: the current one"),
        ]

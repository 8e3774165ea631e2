"""Proposing a config for Kubeflow, whose nodes cannot be seen from here."""

from llmb_run.schedulers.installer import DeviceSettings, Prompt, SchedulerSetup, Setting


class KubeflowInstaller(SchedulerSetup):
    """Never proposed by default: a kubeconfig does not mean that benchmarks should run there."""

    _image: str | None = None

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

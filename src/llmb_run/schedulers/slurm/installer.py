"""Proposing a config from Slurm's partitions and accounts."""

from dataclasses import replace
from functools import cached_property

from llmb_run.contract.hardware import CPU
from llmb_run.schedulers.installer import DeviceSettings, Prompt, SchedulerSetup, Setting
from llmb_run.schedulers.slurm import detect


class SlurmInstaller(SchedulerSetup):
    """Takes the GPU type and count from the partition that jobs will use."""

    def is_detected(self) -> bool:
        return bool(self.options.partition or self._partitions)

    def ask_placement(self, prompt: Prompt) -> None:
        names = [partition.name for partition in self._partitions]
        chosen = prompt.choose("GPU partition", names, names[0] if names else None)
        self.options = replace(self.options, partition=chosen)

    def default_gpu_type(self) -> str | None:
        partition = self._gpu_partition(None)
        if partition is None:
            return None
        if partition.gpu_type is None and partition.gpus_per_node == 0:
            return CPU
        # An unrecognised GPU gets no default, since pressing Enter would accept a wrong one.
        return partition.gpu_type

    def propose_device(self, gpu_type: str | None) -> DeviceSettings:
        usual = super().propose_device(gpu_type or self.default_gpu_type())
        if usual.gpu_type == CPU:
            return DeviceSettings(CPU)
        partition = self._gpu_partition(usual.gpu_type)
        if partition is None:
            return usual
        return replace(
            usual,
            gpus_per_node=partition.gpus_per_node or usual.gpus_per_node,
            device_memory_gb=partition.memory_gb if partition.gpu_type == usual.gpu_type else None,
        )

    def ask_details(self, prompt: Prompt) -> None:
        if self._accounts:
            chosen = prompt.choose("Account", self._accounts, self._accounts[0])
            self.options = replace(self.options, account=chosen)

    def config_section(self, device: DeviceSettings) -> list[Setting]:
        account = self.options.account or next(iter(self._accounts), None)
        partition = self._gpu_partition(device.gpu_type)
        if name := (partition.name if partition else self.options.partition):
            gpu_partition = Setting("gpu_partition", name)
        else:
            gpu_partition = Setting(
                "gpu_partition", "gpu", comment="a guess: Slurm did not respond"
            )
        # If a partition has no GPU GRES, jobs get the GPUs along with its nodes.
        has_gres = partition is None or partition.gpus_per_node > 0
        style = "gpus-per-node" if has_gres and device.gpu_type != CPU else "none"
        return [
            Setting("account", account, example="my-account"),
            gpu_partition,
            Setting("cpu_partition", self._cpu_partition(), "cpu", "for post-processing"),
            Setting("gpu_request", style, comment="gpus-per-node, gres, typed-gres, gpus or none"),
        ]

    def _gpu_partition(self, gpu_type: str | None) -> detect.Partition | None:
        """Return the partition that the user named, else one with that GPU, else the first."""
        if self.options.partition:
            by_name = {partition.name: partition for partition in self._partitions}
            return by_name.get(self.options.partition)
        for partition in self._partitions:
            if gpu_type is not None and partition.gpu_type == gpu_type:
                return partition
        return self._partitions[0] if self._partitions else None

    def _cpu_partition(self) -> str | None:
        for partition in self._partitions:
            if partition.gpus_per_node == 0 or "cpu" in partition.name:
                return partition.name
        return None

    @cached_property
    def _partitions(self) -> list[detect.Partition]:
        return detect.partitions()

    @cached_property
    def _accounts(self) -> list[str]:
        return detect.accounts()

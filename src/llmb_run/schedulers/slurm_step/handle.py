"""What a step needs from its allocation, and which of the allocation's nodes it gets."""

from dataclasses import dataclass

from llmb_run.schedulers.base import Refused
from llmb_run.schedulers.local.supervised import LocalHandle
from llmb_run.schedulers.slurm.allocation import SlurmAllocation
from llmb_run.topology.hostlist import compress, expand


@dataclass(frozen=True)
class StepHandle(LocalHandle):
    """A step's limits and needs. They name no allocation, so it can be resumed in another."""

    node_count: int = 1
    nodelist: str | None = None
    exclude: str | None = None
    # On each node. `gpus` is 0 if the job does not ask Slurm for any.
    cpus: int = 1
    gpus: int = 0
    saves_checkpoints: bool = False
    # As in SlurmHandle, to tell whether Slurm may be hiding the allocation.
    uid: int | None = None
    controller: str | None = None

    @property
    def cancel_grace_s(self) -> int | None:
        return self.stop_grace_s if self.saves_checkpoints else 0

    def nodes_in(self, allocation: SlurmAllocation) -> list[str]:
        """Return the step's nodes, in Slurm's order. Raises Refused if it does not fit."""
        label = f"Allocation {allocation.id}"
        excluded = set(expand(self.exclude)) if self.exclude else set()
        usable = [node for node in allocation.nodes if node not in excluded]
        pinned = set(expand(self.nodelist)) if self.nodelist else set()
        if missing := pinned.difference(usable):
            raise Refused(f"{label} has {compress(usable)} for this job, not {compress(missing)}.")
        if len(pinned) > self.node_count:
            raise Refused(f"The job uses {self.node_count} of the nodes {self.nodelist}.")
        if len(usable) < self.node_count:
            raise Refused(
                f"The job needs {self.node_count} nodes, and allocation {allocation.id} has "
                f"{len(usable)} for it."
            )
        others = [node for node in usable if node not in pinned]
        chosen = pinned.union(others[: self.node_count - len(pinned)])
        shares = {node: share for node, share in allocation.nodes.items() if node in chosen}
        if min(share.gpus.total() for share in shares.values()) < self.gpus:
            raise Refused(
                f"{label} has too few GPUs: the job needs {self.gpus} on each node. Allocate the "
                f"nodes with --gpus-per-node={self.gpus}."
            )
        if min(share.cpus for share in shares.values()) < self.cpus:
            raise Refused(
                f"{label} has too few cores: the job needs {self.cpus} on each node. Allocate the "
                "nodes with --exclusive."
            )
        return list(shares)

"""What the training loop asks of a fine-tune or a pretraining run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from llmb_run.contract.files import Json
from llmb_run.contract.params.training import TrainParams
from llmb_run.train.parallel import Parallel
from llmb_run.train.workload import Workload

# The keyword arguments of the model, which gives the sum of the losses of its supervised tokens.
MicroBatch = dict[str, Any]


@dataclass(frozen=True)
class Step:
    """This rank's micro-batches, and counts over all ranks."""

    micro_batches: list[MicroBatch]
    samples: int
    tokens: int
    supervised_tokens: int
    padded_tokens: int
    flops: int

    def pinned(self) -> "Step":
        for batch in self.micro_batches:
            batch |= {k: v.pin_memory() for k, v in batch.items() if isinstance(v, torch.Tensor)}
        return self


def on_device(batch: MicroBatch, device: torch.device) -> MicroBatch:
    return {
        name: value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
        for name, value in batch.items()
    }


class Task(Workload, ABC):
    params: TrainParams
    max_steps: int
    # What was read and what was left out, for the record.
    data: Json | None = None

    @abstractmethod
    def build(self) -> Parallel:
        """Prepare the data, and the model in the form in which it trains."""

    @abstractmethod
    def step(self, number: int) -> Step:
        """A function of the seed and the number alone, so that a restart sees the same data."""

    def after_step(self, number: int, parallel: Parallel) -> None:
        """Work between steps, which is not timed."""

    @abstractmethod
    def finish(self, parallel: Parallel) -> dict[str, float] | None:
        """Save the model if that is wanted, and give the evaluation if there is one."""

    def run(self) -> int:
        from llmb_run.train.loop import train

        return train(self)

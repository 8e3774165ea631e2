"""Pipeline parallelism, on torch's stages and schedules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from llmb_run.train.data.step import MicroBatch, on_device
from llmb_run.train.monitoring.progress import Progress
from llmb_run.train.parallel.model import ParallelModel, local_gradient


class _WatchedStage(PipelineStage):
    """Tells the watchdog when this rank computes, and so does not wait for a neighbour."""

    progress: Progress

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self.progress.computing():
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with self.progress.computing():
            return super().backward_one_chunk(*args, **kwargs)


@dataclass(kw_only=True)
class PipelinedModel(ParallelModel):
    """A model of which this rank has one or two stages. `model` holds them under their names."""

    # By their number.
    stages: Mapping[int, nn.Module]
    group: dist.ProcessGroup
    # A meta tensor like those that pass between stages.
    activation: torch.Tensor
    # The embedding, on the two ranks that each have a copy because the head is tied to it.
    tied: nn.Module | None
    _losses: list[torch.Tensor] = field(init=False, default_factory=list)
    _weighted: Callable[[torch.Tensor], torch.Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self._stages = [self._stage(number, module) for number, module in self.stages.items()]
        # The loss is a sum, which the caller weights. torch would divide by the micro-batches.
        options: dict[str, Any] = {"loss_fn": self._note_loss, "scale_grads": False}
        self._schedule: Schedule1F1B | ScheduleInterleaved1F1B
        if len(self._stages) == 1:
            self._schedule = Schedule1F1B(self._stages[0], self.params.grad_accum, **options)
        else:
            self._schedule = ScheduleInterleaved1F1B(
                [*self._stages], self.params.grad_accum, **options
            )

    def copies(self, parameter: nn.Parameter) -> int:
        is_tied = self.tied is not None and parameter is self.tied.weight
        return super().copies(parameter) * (2 if is_tied else 1)

    def _backward_passes(
        self,
        batches: Sequence[MicroBatch],
        weighted: Callable[[torch.Tensor], torch.Tensor],
        progress: Progress,
    ) -> torch.Tensor:
        self._weighted = weighted
        return self._run(self._schedule.step, batches, progress)

    def _forward_passes(self, batches: Sequence[MicroBatch], progress: Progress) -> torch.Tensor:
        self._weighted = torch.clone
        return self._run(self._schedule.eval, batches, progress)

    def _run(
        self, passes: Callable[..., Any], batches: Sequence[MicroBatch], progress: Progress
    ) -> torch.Tensor:
        device = self.world.device
        moved = [on_device(batch, device) for batch in batches]
        # The schedule cuts them up again.
        tokens = torch.cat([batch["tokens"] for batch in moved])
        labels = torch.cat([batch["labels"] for batch in moved])
        for stage in self._stages:
            stage.progress = progress
        self._losses = [torch.zeros((), device=device)]
        with progress.in_pipeline(self.group.rank()):
            passes(tokens, labels=labels, target=labels, return_outputs=False)
            if self.tied is not None and torch.is_grad_enabled():
                self._add_other_ends_gradient(local_gradient(self.tied.weight))
        return torch.stack(self._losses).sum()

    def _note_loss(self, loss: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """torch's loss function. The last stage has computed the loss already, in chunks."""
        self._losses.append(loss.detach())
        return self._weighted(loss)

    def _add_other_ends_gradient(self, gradient: torch.Tensor) -> None:
        peer = dist.get_global_rank(self.group, self.layout.pp - 1 - self.group.rank())
        theirs = torch.empty_like(gradient)
        send = dist.P2POp(dist.isend, gradient, peer, self.group)
        receive = dist.P2POp(dist.irecv, theirs, peer, self.group)
        for transfer in dist.batch_isend_irecv([send, receive]):
            transfer.wait()
        gradient.add_(theirs)

    def _stage(self, number: int, module: nn.Module) -> _WatchedStage:
        """Given the shapes, torch needs no trial pass to find them."""
        count = self.layout.stages
        params = self.params
        length = params.seq_len // self.layout.cp
        tokens = torch.empty(params.batch_size, length, dtype=torch.int64, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        return _WatchedStage(
            module,
            number,
            count,
            self.world.device,
            input_args=tokens if number == 0 else self.activation,
            output_args=loss if number == count - 1 else self.activation,
            group=self.group,
        )

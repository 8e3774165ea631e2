"""Pipeline parallelism, on torch's stages and schedules."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from llmb_run.train.data.order import MicroBatch, on_device
from llmb_run.train.monitoring.progress import RankProgress
from llmb_run.train.parallel.model import ParallelModel
from llmb_run.train.parallel.plan import local_shard

_META = torch.device("meta")


class _WatchedStage(PipelineStage):
    """A stage that tells the watchdog when it is computing, not waiting for a neighbour.

    It also frees receive buffers and sent activations after use, as torch 2.16 does by itself.
    Earlier releases keep those of every micro-batch, which adds up to 17 GB in a 405B job.
    """

    progress: RankProgress

    @cached_property
    def _activations(self) -> dict[int, list[weakref.ref[torch.UntypedStorage]]]:
        """The storage that each micro-batch has received and sent in its forward pass."""
        return {}

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        sends = super().get_fwd_send_ops(fwd_chunk_id)
        self._activations.setdefault(fwd_chunk_id, []).extend(_memory_of(sends))
        return sends

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        _move_buffers([self.args_recv_info[fwd_chunk_id]], self.device)
        receives = super().get_fwd_recv_ops(fwd_chunk_id)
        self._activations[fwd_chunk_id] = _memory_of(receives)
        return receives

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.has_backward:
            _move_buffers([self.grad_recv_info.get(bwd_chunk_id, ())], self.device)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self.progress.computing():
            output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        _move_buffers([self.args_recv_info[fwd_chunk_id]], _META)
        return output

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self.progress.computing():
            output = super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        _move_buffers([self.grad_recv_info.get(bwd_chunk_id, ())], _META)
        for reference in self._activations.pop(bwd_chunk_id, []):
            # The gradient is back, so the send has finished. Evaluation has no gradient to prove
            # it.
            if self.has_backward and (storage := reference()) is not None:
                storage.resize_(0)
        return output

    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
        output = super()._prepare_forward_infra(*args, **kwargs)
        _move_buffers(self.args_recv_info.values(), _META)
        return output

    def _prepare_backward_infra(self, *args: Any, **kwargs: Any) -> Any:
        output = super()._prepare_backward_infra(*args, **kwargs)
        _move_buffers(self.grad_recv_info.values(), _META)
        return output


def _memory_of(transfers: Iterable[dist.P2POp]) -> list[weakref.ref[torch.UntypedStorage]]:
    return [weakref.ref(transfer.tensor.untyped_storage()) for transfer in transfers]


def _move_buffers(micro_batches: Iterable[Iterable[Any]], device: torch.device) -> None:
    """Replace the buffers of these receives with empty ones on the device."""
    for receive in chain.from_iterable(micro_batches):
        buffer = getattr(receive, "buffer", None)
        if buffer is not None and buffer.device != device:
            receive.buffer = torch.empty_like(
                buffer, device=device, requires_grad=buffer.requires_grad
            )


def _use_a_communicator_for_each_edge() -> None:
    """Stop transfers to different neighbours from waiting for each other on one communicator.

    torch supports this from 2.16 on. Its environment variable takes precedence.
    """
    config: Any = sys.modules.get("torch.distributed.config")
    is_chosen = "TORCH_DISTRIBUTED_PIPELINE_PER_EDGE_P2P" in os.environ
    if hasattr(config, "pipeline_per_edge_p2p") and not is_chosen:
        config.pipeline_per_edge_p2p = True


@dataclass(kw_only=True)
class PipelinedModel(ParallelModel):
    """A model with one or two stages on this rank. `model` holds them under their usual names."""

    # This rank's stages, by stage number.
    stages: Mapping[int, nn.Module]
    group: dist.ProcessGroup
    # A meta tensor like those that pass between stages.
    activation: torch.Tensor
    # The embedding, on the two ranks that each have a copy because the head is tied to it.
    tied: nn.Embedding | None
    _losses: list[torch.Tensor] = field(init=False, default_factory=list)
    _weighted: Callable[[torch.Tensor], torch.Tensor] = field(init=False)

    def __post_init__(self) -> None:
        _use_a_communicator_for_each_edge()
        self._stages = [self._stage(number, module) for number, module in self.stages.items()]
        # The loss is a sum, which the caller weights. torch would divide by the micro-batches.
        options: dict[str, Any] = {"loss_fn": self._record_loss, "scale_grads": False}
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
        progress: RankProgress,
    ) -> torch.Tensor:
        self._weighted = weighted
        return self._run(self._schedule.step, batches, progress)

    def _forward_passes(
        self, batches: Sequence[MicroBatch], progress: RankProgress
    ) -> torch.Tensor:
        self._weighted = torch.clone
        return self._run(self._schedule.eval, batches, progress)

    def _run(
        self, passes: Callable[..., Any], batches: Sequence[MicroBatch], progress: RankProgress
    ) -> torch.Tensor:
        device = self.world.device
        moved = [on_device(batch, device) for batch in batches]
        # The schedule splits them into micro-batches again.
        tokens = torch.cat([batch["tokens"] for batch in moved])
        labels = torch.cat([batch["labels"] for batch in moved])
        for stage in self._stages:
            stage.progress = progress
        self._losses = [torch.zeros((), device=device)]
        with progress.in_pipeline(self.group.rank()):
            passes(tokens, labels=labels, target=labels, return_outputs=False)
            if self.tied is not None and torch.is_grad_enabled():
                self._add_other_ends_gradient(local_shard(self.tied.weight.grad))
        return torch.stack(self._losses).sum()

    def _record_loss(self, loss: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Record and weight the loss, which the last stage has already computed in chunks."""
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
        """Create a stage. Passing the shapes saves torch a trial pass to infer them."""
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

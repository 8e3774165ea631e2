"""Builds a decoder on the meta device, splits it, and initialises it alike in any layout."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from llmb_run.contract.model.architecture import Architecture
from llmb_run.contract.params.pretrain import PretrainParams
from llmb_run.train.data.order import derived_seed
from llmb_run.train.device import TORCH_DTYPES, end_graph
from llmb_run.train.models.decoder import Attention, Decoder, DecoderStage, rotation_table
from llmb_run.train.models.experts import Mixture
from llmb_run.train.models.fp8 import convert_trained_linears
from llmb_run.train.models.head import chunked_cross_entropy
from llmb_run.train.parallel.collective_tp import split_of
from llmb_run.train.parallel.compiling import compile_decoder_block, compile_expert_block
from llmb_run.train.parallel.plan import Plan, matching
from llmb_run.train.session import Session

# Each tile of a matrix has its own seed, so a rank generates only those that its shard overlaps.
_TILE = (32, 2048)


class RandomInitModel:
    """The ModelBuilder for pretraining. Without a `plan`, it uses the decoder's default."""

    def __init__(self, params: PretrainParams, plan: Plan | None, session: Session) -> None:
        assert session.spec.architecture
        world = session.world
        self._architecture = Architecture.of(session.spec.architecture)
        self._params = params
        self._session = session
        self._device = world.device
        self._compute = TORCH_DTYPES[params.compute_dtype(session.spec.dtype)]
        shape = self._architecture.shape
        layout = params.layout_at(world.size)
        with torch.device("meta"):
            self.model = Decoder(self._architecture, params.is_balanced)
        self.model.to(torch.float32 if params.master_weights else self._compute)
        self.model.cross_entropy = partial(chunked_cross_entropy, compiled=params.compile)
        self.blocks = self.model.blocks

        self.plan = dict(self.model.default_plan() if plan is None else plan)
        if shape.tied:  # the head is split with the embedding
            self.plan.pop("head", None)
        self.stages: dict[int, nn.Module] = {}
        if layout.pp > 1:
            self._cut_into(layout.stages_of(layout.pipeline_rank(world.rank), shape.layers))
        self.mixtures = [module for module in self.model.modules() if isinstance(module, Mixture)]
        self.tied_embedding = self.model.embedding if shape.tied else None

        length = params.seq_len // layout.cp
        self.model.first_position = layout.context_rank(world.rank) * length
        self._positions = range(self.model.first_position, self.model.first_position + length)
        share = length // layout.tp
        for mixture in self.mixtures:
            mixture.first_position = self.model.first_position + world.rank % layout.tp * share
        size = (params.batch_size, share, shape.hidden)
        self.activation = torch.empty(size, dtype=self._compute, device="meta", requires_grad=True)
        self._names = {module: name for name, module in self.model.named_modules()}

    def use_fp8(self) -> None:
        convert_trained_linears(self.blocks, "torchao", self._params, self._session)
        self._names = {module: name for name, module in self.model.named_modules()}

    def share_sequences(self, group: dist.ProcessGroup | None) -> None:
        for module in self.model.modules():
            if isinstance(module, Attention):
                module.group = group

    def compile(self, block: nn.Module, recompute: bool) -> None:
        if self.mixtures:
            compile_expert_block(block, recompute)
        else:
            compile_decoder_block(block, recompute, has_fp8=self._session.spec.dtype == "fp8")

    def place(self, part: nn.Module) -> None:
        if self._params.strategy == "fsdp2":
            return  # it shards meta tensors, which `initialise` then fills
        for module in part.modules():
            for leaf, empty in list(module.named_parameters(recurse=False)):
                if empty.is_meta:
                    offsets = [0] * empty.dim()
                    if split := split_of(empty):
                        offsets[split.dim] = split.index * empty.shape[split.dim]
                    values = self._values(f"{self._names[module]}.{leaf}", offsets, empty.shape)
                    filled = nn.Parameter(values.to(empty.dtype).to(self._device))
                    vars(filled).update(vars(empty))  # keeps its `tp_split`
                    setattr(module, leaf, filled)

    def initialise(self) -> None:
        """Fill FSDP2's shards and make RoPE's table. Call it after `parallelize`."""
        if self._params.strategy == "fsdp2":
            for root in self.stages.values() or [self.model]:
                root.to_empty(device=self._device)
            for name, parameter in self.model.named_parameters():
                assert isinstance(parameter, DTensor)
                with torch.no_grad():
                    shard = parameter.to_local()
                    shard.copy_(self._values(name, _shard_offsets(parameter), shard.shape))
        if rope := self._architecture.rope:
            head_size = self._architecture.shape.head_size
            table = rotation_table(rope, head_size, self._positions, self._params.seq_len)
            self.model.rotation = table.to(self._compute).to(self._device)
        end_graph(self._device)

    def _cut_into(self, spans: dict[int, range]) -> None:
        """Keep only these stages, and drop plan patterns that matched only other ranks' modules."""
        elsewhere = {pattern for pattern in self.plan if matching(self.model, pattern)}
        self.stages = {number: DecoderStage(self.model, span) for number, span in spans.items()}
        self.model.keep_only(list(spans.values()))
        for pattern in elsewhere:
            if not matching(self.model, pattern):
                del self.plan[pattern]

    def _values(self, name: str, offsets: Sequence[int], size: Sequence[int]) -> torch.Tensor:
        if len(size) == 1:
            return torch.zeros(size) if name.endswith("bias") else torch.ones(size)
        std = self._architecture.initializer_range
        if name.endswith(".out.weight"):  # these add up along the residual stream
            std /= math.sqrt(2 * len(self.blocks))
        return normal_region(derived_seed(self._params.seed, name), offsets, size).mul_(std)


def normal_region(seed: int, offsets: Sequence[int], size: Sequence[int]) -> torch.Tensor:
    """Return a region of the infinite standard-normal matrix that this seed defines."""
    region = torch.empty(size)
    rows = _spans(offsets[0], size[0], _TILE[0])
    columns = _spans(offsets[1], size[1], _TILE[1])

    def fill(row: int, tile_rows: slice, region_rows: slice) -> None:
        for column, tile_columns, region_columns in columns:
            tile = _normal_tile(derived_seed(seed, row, column))
            region[region_rows, region_columns] = tile[tile_rows, tile_columns]

    # One core would take minutes over a large model's shard, while its GPU waits.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        futures = [pool.submit(fill, *span) for span in rows]
        for future in futures:
            future.result()
    return region


def _normal_tile(seed: int) -> torch.Tensor:
    return torch.randn(_TILE, generator=torch.Generator().manual_seed(seed))


def _shard_offsets(parameter: DTensor) -> list[int]:
    """Return where this rank's shard starts. The plan splits first, and FSDP splits the result."""
    mesh = parameter.device_mesh
    offsets = [0] * parameter.dim()
    size = list(parameter.shape)
    for axis, placement in reversed(list(enumerate(parameter.placements))):
        if (dim := getattr(placement, "dim", None)) is not None:
            size[dim] = math.ceil(size[dim] / mesh.size(axis))
            offsets[dim] += size[dim] * mesh.get_local_rank(axis)
    return offsets


def _spans(start: int, length: int, tile: int) -> list[tuple[int, slice, slice]]:
    """For each tile that a range overlaps, return its index and the overlap's slice of both."""
    if length == 0:
        return []
    spans = []
    for number in range(start // tile, math.ceil((start + length) / tile)):
        low = max(start, number * tile)
        high = min(start + length, (number + 1) * tile)
        in_tile = slice(low - number * tile, high - number * tile)
        spans.append((number, in_tile, slice(low - start, high - start)))
    return spans

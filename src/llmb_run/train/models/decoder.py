"""GPT and Llama as one decoder, written so that a tensor-parallel plan can split it.

The modules' names are the keys of a checkpoint, and what a workload's plan refers to.
"""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from llmb_run.contract.files import Json
from llmb_run.contract.shape import Shape
from llmb_run.train.models.head import chunked_cross_entropy
from llmb_run.train.parallel.plan import Plan, Style


class Attention(nn.Module):
    """Causal self-attention, with grouped keys and values if the shape has fewer of them."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.query = nn.Linear(shape.hidden, shape.hidden, bias=shape.is_gpt)
        self.key = nn.Linear(shape.hidden, shape.kv_width, bias=shape.is_gpt)
        self.value = nn.Linear(shape.hidden, shape.kv_width, bias=shape.is_gpt)
        self.out = nn.Linear(shape.hidden, shape.hidden, bias=shape.is_gpt)

    def forward(self, x: torch.Tensor, *, rotation: torch.Tensor | None) -> torch.Tensor:
        # The number of heads is left open: a rank may have only some.
        query, key, value = (
            layer(x).unflatten(-1, (-1, self.head_size))
            for layer in (self.query, self.key, self.value)
        )
        # Rotating first keeps the tokens outermost in memory, so the output needs no copy.
        if rotation is not None:
            query, key = _rotated(query, rotation), _rotated(key, rotation)
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        attended = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=key.shape[1] != query.shape[1]
        )
        output: torch.Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return output


class Mlp(nn.Module):
    """GPT's GELU network, or Llama's SwiGLU."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate = None if shape.is_gpt else nn.Linear(shape.hidden, shape.mlp, bias=False)
        self.up = nn.Linear(shape.hidden, shape.mlp, bias=shape.is_gpt)
        self.out = nn.Linear(shape.mlp, shape.hidden, bias=shape.is_gpt)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.gate is None:
            inner = functional.gelu(self.up(x))
        else:
            inner = functional.silu(self.gate(x)) * self.up(x)
        output: torch.Tensor = self.out(inner)
        return output


class Block(nn.Module):
    """One pre-norm transformer layer."""

    def __init__(self, shape: Shape, epsilon: float) -> None:
        super().__init__()
        self.attention_norm = _norm(shape, epsilon)
        self.attention = Attention(shape)
        self.mlp_norm = _norm(shape, epsilon)
        self.mlp = Mlp(shape)

    def forward(self, x: torch.Tensor, rotation: torch.Tensor | None) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x), rotation=rotation)
        output: torch.Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class Decoder(nn.Module):
    """The whole model, from tokens and labels to the summed loss."""

    def __init__(self, architecture: Json) -> None:
        super().__init__()
        shape = Shape.of(architecture)
        epsilon = architecture["norm_eps"]
        self.embedding = nn.Embedding(shape.vocabulary, shape.hidden)
        self.positions = nn.Embedding(shape.positions, shape.hidden) if shape.is_gpt else None
        self.blocks = nn.ModuleList(Block(shape, epsilon) for _ in range(shape.layers))
        self.norm = _norm(shape, epsilon)
        self.head_input = nn.Identity()  # where a plan gathers the sequence
        # A tied head is no module at all, so nothing that copies modules can untie it.
        self.head = None if shape.tied else nn.Linear(shape.hidden, shape.vocabulary, bias=False)
        # RoPE's table, set once the model is on its device. GPT has none.
        self.rotation: torch.Tensor | None = None
        self.cross_entropy: Callable[..., torch.Tensor] = chunked_cross_entropy

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        if self.positions is not None:
            x = x + self.positions(torch.arange(tokens.shape[1], device=tokens.device)[None])
        for block in self.blocks:
            x = block(x, self.rotation)
        weight = self.embedding.weight if self.head is None else self.head.weight
        return self.cross_entropy(self.head_input(self.norm(x)), weight, labels)

    def default_plan(self) -> Plan:
        """Megatron's tensor and sequence parallelism, for the modules that this model has."""
        plan: dict[str, Style] = {
            "embedding": "lookup",
            "*norm": "sequence",
            "*.attention": "gather",
            "*.query": "column",
            "*.key": "column",
            "*.value": "column",
            "*.mlp": "gather",
            "*.up": "column",
            "*.out": "row",
            "head_input": "gather",
        }
        if self.positions is not None:  # GPT
            plan["positions"] = "lookup"
        else:
            plan["*.gate"] = "column"
        if self.head is not None:
            plan["head"] = "column"
        return plan


def rotation_table(architecture: Json, length: int) -> torch.Tensor:
    """RoPE's cosine and sine for each position and pair of channels, with Llama 3.1's scaling."""
    size = Shape.of(architecture).head_size
    frequencies = architecture["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    if scaling := architecture.get("rope_scaling"):
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low = scaling["low_freq_factor"]
        high = scaling["high_freq_factor"]
        unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (unscaled_share + (1 - unscaled_share) / scaling["factor"])
    angles = torch.outer(torch.arange(length), frequencies)
    return torch.stack([angles.cos(), angles.sin()])


def _rotated(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    cos, sin = rotation.to(x.dtype).unsqueeze(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _norm(shape: Shape, epsilon: float) -> nn.Module:
    if shape.is_gpt:
        return nn.LayerNorm(shape.hidden, epsilon)
    return nn.RMSNorm(shape.hidden, epsilon)

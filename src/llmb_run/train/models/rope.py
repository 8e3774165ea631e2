"""Rotary position embeddings."""

import math

import torch

from llmb_run.contract.model.architecture import Rope


def rotation_table(rope: Rope, head_size: int, positions: range) -> torch.Tensor:
    """Return the cosine and sine for each of these positions and each pair of channels."""
    frequencies = rope.theta ** -(torch.arange(0, head_size, 2) / head_size)
    if rope.kind != "default":
        kept = _unstretched_share(rope, frequencies)
        frequencies = frequencies * (kept + (1 - kept) / rope.factor)
    angles = torch.outer(torch.arange(positions.start, positions.stop), frequencies)
    return rope.amplitude * torch.stack([angles.cos(), angles.sin()])


def rotated(x: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    """Rotate queries or keys of the shape (batch, position, head, channel) by the table."""
    cos, sin = rotation.to(x.dtype).unsqueeze(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _unstretched_share(rope: Rope, frequencies: torch.Tensor) -> torch.Tensor:
    """Return 1 for high-frequency channels and 0 for low-frequency ones, with a ramp between."""
    if rope.kind == "linear":
        return torch.zeros_like(frequencies)
    if rope.kind == "llama3":
        turns = rope.original_positions * frequencies / (2 * math.pi)
        return ((turns - rope.fewest_turns) / (rope.most_turns - rope.fewest_turns)).clamp(0, 1)

    # YaRN's ramp is linear in the index of the pair, not in its number of turns.
    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        return pairs * math.log(rope.original_positions / (2 * math.pi * turns), rope.theta)

    first = max(math.floor(pair_with(rope.most_turns)), 0)
    last = min(math.ceil(pair_with(rope.fewest_turns)), 2 * pairs - 1)
    return 1 - ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)

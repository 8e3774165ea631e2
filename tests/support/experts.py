"""The experts' hand-written passes, against autograd on one expert at a time."""

import torch
from torch.nn import functional

from llmb_run.contract.model.shape import Shape
from llmb_run.train.device import TORCH_DTYPES
from llmb_run.train.models.experts import Experts

CONFIG = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 32, "vocab_size": 64}
CONFIG |= {"num_attention_heads": 2, "moe_intermediate_size": 16, "intermediate_size": 16}
CONFIG |= {"num_experts": 4, "num_experts_per_tok": 2}


def check_experts(device, dtype, counts):
    """Two parts with these counts of rows for each expert. With None, the rows take turns."""
    torch.manual_seed(0)
    experts = Experts(Shape.of(CONFIG)).to(device, TORCH_DTYPES[dtype])
    weights = [torch.nn.init.normal_(weight, std=0.2) for weight in experts.parameters()]
    owners = [0, 1, 2, 3] * 4
    if counts is not None:
        owners = [expert for expert, count in enumerate(counts) for _ in range(count)]
        counts = torch.tensor([counts, counts], device=device)
    parts = [torch.randn(len(owners), 32).to(weights[0]).requires_grad_() for _ in range(2)]
    upstream = [torch.randn_like(part) for part in parts]

    def plainly(rows):
        gate, up, out = (weight.unflatten(0, (4, -1))[owners] for weight in weights)
        column = rows.unsqueeze(2)
        return (out @ (functional.silu(gate @ column) * (up @ column))).squeeze(2)

    found, expected = (
        (*outputs, *torch.autograd.grad(outputs, (*parts, *weights), upstream))
        for outputs in (experts(*parts, counts=counts), [plainly(part) for part in parts])
    )
    within = {"atol": 0.25, "rtol": 0.03} if dtype == "bf16" else {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(found, expected, **within)

"""Frozen linear layers in bitsandbytes' four-bit NormalFloat format."""

import torch
from torch import nn


class Nf4Linear(nn.Module):
    """A frozen linear layer in four bits. The packed bytes are stored as dtype `storage`."""

    def __init__(
        self, layer: nn.Linear, device: torch.device, dtype: torch.dtype, storage: torch.dtype
    ) -> None:
        import bitsandbytes

        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        packed, self._quantisation = bitsandbytes.functional.quantize_4bit(
            layer.weight.detach().to(device, dtype),
            quant_type="nf4",
            compress_statistics=True,
            quant_storage=storage,
        )
        self.weight = nn.Parameter(packed.view(-1), requires_grad=False)
        self.bias = layer.bias
        self._dtype = dtype
        self._matmul = bitsandbytes.matmul_4bit

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(self._dtype)
        # Pass one row, which bitsandbytes before 0.50 treats as the transposed matrix it needs.
        packed = self.weight.view(1, -1)
        output: torch.Tensor = self._matmul(
            x.to(self._dtype), packed, self._quantisation, bias=bias
        )
        return output


def holds_floats(module: nn.Module, parameter: nn.Parameter) -> bool:
    """Whether a module's parameter may be cast. Packed bytes may not, whatever their dtype."""
    is_packed = isinstance(module, Nf4Linear) and parameter is module.weight
    return parameter.is_floating_point() and not is_packed


def quantise_frozen_linears(
    block: nn.Module, device: torch.device, dtype: torch.dtype, storage: torch.dtype
) -> None:
    """Replace the block's frozen linear layers with four-bit ones on the device."""
    for name, layer in list(block.named_modules()):
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            block.set_submodule(name, Nf4Linear(layer, device, dtype, storage))

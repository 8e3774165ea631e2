"""FP8 linear layers. Both libraries scale by a tensor's current maximum, so they keep no state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from llmb_run.contract.errors import UserError
from llmb_run.contract.params.finetune import FP8_MULTIPLE
from llmb_run.contract.params.training import TrainParams
from llmb_run.train.session import Session


def convert_trained_linears(
    blocks: nn.Module, library: str, params: TrainParams, session: Session
) -> None:
    """Replace the blocks' trained linear layers with this library's FP8 ones."""
    emulated = session.world.device.type == "cpu"
    convert = _torchao(emulated) if library == "torchao" else _transformer_engine()
    for name, layer in list(blocks.named_modules()):
        if type(layer) is not nn.Linear or not layer.weight.requires_grad:
            continue
        # A CPU would accept these shapes and a GPU would not.
        if layer.in_features % FP8_MULTIPLE or layer.out_features % FP8_MULTIPLE:
            raise UserError(
                f"fp8 needs layer sizes that are multiples of {FP8_MULTIPLE}, but layer {name} is "
                f"{layer.in_features} by {layer.out_features}. Use bf16."
            )
        blocks.set_submodule(name, convert(layer))
    # If FSDP must gather the weights in each pass, there is no memory for FP8 copies either.
    if library == "torchao" and params.keeps_weights:
        from llmb_run.train.models.fp8_weights import cast_once_a_step

        cast_once_a_step(blocks, params.compile)
    if emulated:
        session.stand_ins.append("FP8 emulated by torchao on the CPU")


def _torchao(emulated: bool) -> Callable[[nn.Linear], nn.Module]:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=emulated)
    return lambda layer: convert_to_float8_training(layer, config=config)


def _transformer_engine() -> Callable[[nn.Linear], nn.Module]:
    try:
        from transformer_engine import pytorch as engine
        from transformer_engine.common.recipe import Float8CurrentScaling
    except (ImportError, RuntimeError) as error:  # RuntimeError: only the meta package is present
        raise UserError(
            f"Transformer Engine cannot be imported: {error} Install llmb-run's `fp8` extra, or "
            "set fp8_library=torchao."
        ) from None
    recipe = Float8CurrentScaling()

    class Fp8Linear(engine.Linear):  # type: ignore[misc]
        def forward(self, x: torch.Tensor) -> Any:
            # Here, not around the model, so that a recomputed block is in FP8 too.
            with engine.autocast(enabled=True, recipe=recipe):
                return super().forward(x)

    def convert(layer: nn.Linear) -> nn.Module:
        converted = Fp8Linear(layer.in_features, layer.out_features, bias=layer.bias is not None)
        with torch.no_grad():
            for name, parameter in layer.named_parameters():
                getattr(converted, name).copy_(parameter)
        return converted

    return convert

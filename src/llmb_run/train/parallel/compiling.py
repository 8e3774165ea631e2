"""Compiling and recomputing a model's blocks."""

import os
import shutil
import socket
import sysconfig
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from llmb_run.contract.errors import UserError
from llmb_run.contract.libraries import release

# Blocks share their code, and so this limit. They need graphs with and without recomputation, with
# and without input gradients, and for evaluation. Past the limit, a block runs uncompiled.
_MAX_GRAPHS = 64
# When recomputing inside a graph, these torch releases save a device mesh as if it were a tensor,
# and crash. On them we rerun the whole compiled block, including its last matmul.
_CANNOT_RECOMPUTE_DTENSORS = ((2, 12), (2, 13))


def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a forward pass so that backward recomputes its activations."""
    return partial(checkpoint, forward, use_reentrant=False)


def compile_decoder_block(block: nn.Module, recompute: bool, has_fp8: bool) -> None:
    """Compile a block of our decoder as one graph. Only what backward needs is recomputed."""
    is_split = any(isinstance(weight, DTensor) for weight in block.parameters())
    around = recompute and is_split and release(torch.__version__) in _CANNOT_RECOMPUTE_DTENSORS
    # Pass the block as an argument, so that all blocks share a graph. A partial would not.
    function = _recomputing_forward if recompute and not around else type(block).forward
    forward = partial(compiled(function, fullgraph=True, merges_launches=has_fp8), block)
    block.forward = recomputed(forward) if around else forward


def compile_expert_block(block: Any, recompute: bool) -> None:
    """Compile a block, except for its experts' matmuls and the all-to-alls around them.

    Those cannot be in a graph: FSDP gathers the experts' weights there, and with learned routing
    the host reads how many tokens each rank gets.
    """
    for module, name in ((block, "before_mlp"), (block.mlp, "dispatch"), (block.mlp, "combine")):
        method = compiled(getattr(type(module), name), fullgraph=True)
        setattr(module, name, partial(method, module))
    experts = block.mlp.experts
    for name in ("activation", "activation_backward"):
        function = compiled(getattr(experts, name), fullgraph=True)
        setattr(experts, name, partial(_for_any_rows, function))
    if recompute:
        block.forward = recomputed(block.forward)


def _for_any_rows(function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return function(*tensors)


def _recomputing_forward(block: nn.Module, *args: Any) -> Any:
    return checkpoint(type(block).forward, block, *args, use_reentrant=False)


def compile_transformers_block(block: nn.Module, recompute: bool, varying_length: bool) -> None:
    """Compile a block of a transformers model.

    Recomputation goes around the compiled code: inside it, one graph break would leave all eager.
    """
    forward = compiled(block.forward, fullgraph=False)
    if varying_length:
        forward = partial(_for_any_length, forward)
    block.forward = recomputed(forward) if recompute else forward


def _for_any_length(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Mark the token dimension as dynamic, so that the first graph handles all later batches."""
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, torch.Tensor):
            torch._dynamo.maybe_mark_dynamic(value, min(value.dim() - 1, 1))
    return forward(*args, **kwargs)


def compiled(
    forward: Callable[..., Any], fullgraph: bool, merges_launches: bool = False
) -> Callable[..., Any]:
    """Call torch.compile with our settings.

    `merges_launches` lets independent kernels share a launch, which helps FP8's many tiny ones.
    """
    torch._dynamo.config.recompile_limit = _MAX_GRAPHS
    # Inductor's random numbers would change the dropout masks, and so the losses.
    options: dict[str, Any] = {"fallback_random": True, "combo_kernels": merges_launches}
    return torch.compile(forward, fullgraph=fullgraph, options=options)


def graphs_compiled() -> int:
    """Return the number of graphs that this process has compiled so far."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def overlap_tensor_parallel(mesh: DeviceMesh) -> None:
    """Make Inductor split each transfer, and overlap its parts with the matmul that needs them."""
    from torch._inductor import config
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    # Deprecated in torch 2.16, but an earlier Inductor skips a group that was not enabled.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        enable_symm_mem_for_group(mesh.get_group().group_name)
    config._micro_pipeline_tp = True


def check_compiler(device: torch.device) -> None:
    """Refuse to compile on a node that lacks the tools.

    Triton builds its launchers with a C compiler, and Inductor its CPU kernels with C++.
    """
    if device.type == "cuda":
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    elif device.type == "cpu":
        names = [torch._inductor.config.cpp.cxx[-1]]
    else:
        return
    if not any(shutil.which(name) for name in names):
        missing = f"a compiler ({' or '.join(names)})"
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing = "Python's headers (Python.h)"
    else:
        return
    raise UserError(
        f"compile=true needs {missing}, which {socket.gethostname()} does not have. Install it "
        "there or in the image, or use --set compile=false."
    )

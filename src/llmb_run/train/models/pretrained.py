"""Loads a transformers model, adds any adapters, and moves it to the device block by block."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.functional import cross_entropy

from llmb_run.contract.errors import UserError
from llmb_run.contract.model.flops import ModelCost
from llmb_run.contract.params.finetune import FinetuneParams
from llmb_run.train.device import TORCH_DTYPES
from llmb_run.train.hub import explained
from llmb_run.train.models import attention, nf4
from llmb_run.train.models.fp8 import convert_trained_linears
from llmb_run.train.models.head import chunked_cross_entropy
from llmb_run.train.parallel.compiling import compile_transformers_block
from llmb_run.train.session import Session

# Models whose logits are just the head's output, apart from Granite's scaling.
_PACKABLE = ("llama", "qwen2", "qwen3", "granite", "mistral", "phi3", "gpt2", "smollm3", "olmo2")


class SummedLoss(nn.Module):
    """A causal language model that returns the summed loss of a padded or packed micro-batch."""

    def __init__(self, language_model: Any, has_kernel: bool, compiled: bool) -> None:
        super().__init__()
        self.lm = language_model
        self._has_kernel = has_kernel
        self._compiled = compiled

    def forward(
        self,
        tokens: torch.Tensor,
        labels: torch.Tensor,
        logit_indices: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
        **packing: Any,
    ) -> torch.Tensor:
        if logit_indices is None:  # a padded batch
            logits = self.lm(input_ids=tokens, use_cache=False).logits
            return cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        hidden = self.lm.base_model(
            input_ids=tokens,
            position_ids=positions,
            use_cache=False,
            packing=attention.Packing(**packing, has_kernel=self._has_kernel),
        ).last_hidden_state
        logits_scaling = getattr(self.lm.config, "logits_scaling", 1)
        hidden = hidden[0].index_select(0, logit_indices) / logits_scaling
        weight = self.lm.get_output_embeddings().weight
        return chunked_cross_entropy(hidden, weight, labels, self._compiled)


class PretrainedModel:
    """The ModelBuilder for fine-tuning: a transformers model, with any adapters.

    Until they are placed, the weights stay memory-mapped, and so are shared by a node's ranks.
    """

    def __init__(
        self, folder: Path, params: FinetuneParams, session: Session, packed: bool
    ) -> None:
        from transformers import AttentionInterface, AutoModelForCausalLM

        self._params = params
        self._session = session
        self._packed = packed
        self._compute = TORCH_DTYPES[params.compute_dtype(session.spec.dtype)]
        AttentionInterface.register(attention.NAME, attention.packed_attention)
        with explained("model", params.model):
            self.lm = AutoModelForCausalLM.from_pretrained(
                folder,
                dtype="auto",
                attn_implementation=attention.NAME if packed else None,
                trust_remote_code=False,
            )
        config = self.lm.config
        if packed and config.model_type not in _PACKABLE:
            raise UserError(f"{config.model_type} models cannot be packed. Set batching=padded.")
        longest = getattr(config, "n_positions", params.seq_len)
        if params.seq_len > longest:
            raise UserError(f"{params.model} has only {longest} positions. Lower seq_len.")
        has_kernel = packed and attention.prepare_kernel(session.world.device)
        self.model = SummedLoss(self.lm, has_kernel, params.compile)
        self.blocks: nn.ModuleList = max(
            (module for module in self.lm.modules() if isinstance(module, nn.ModuleList)), key=len
        )
        # What `save_pretrained` is called on: the model, or peft's wrapper with the adapters.
        self.saved_as = self.lm if params.adapter == "none" else self._add_adapters()
        self.cost = self._cost()

    def use_fp8(self) -> None:
        library = self._params.resolved_fp8_library(self._session.spec)
        convert_trained_linears(self.blocks, library, self._params, self._session)

    def compile(self, block: nn.Module, recompute: bool) -> None:
        compile_transformers_block(block, recompute, varying_length=self._packed)

    def place(self, part: nn.Module) -> None:
        device = self._session.world.device
        if self._params.adapter == "qlora" and part is not self.model:
            # FSDP needs the block's own dtype, and before torch 2.13 FSDP2 needs floats. It copies
            # those through fp32, which would change every pair of bytes that reads as a half NaN.
            by_strategy = {"ddp": torch.uint8, "fsdp": self._compute, "fsdp2": torch.float32}
            storage = by_strategy[self._params.strategy]
            nf4.quantise_frozen_linears(part, device, self._compute, storage)
        trained_dtype = torch.float32 if self._params.master_weights else self._compute
        for module in _unsharded_modules(part):
            for parameter in module.parameters(recurse=False):
                dtype = trained_dtype if parameter.requires_grad else self._compute
                if nf4.holds_floats(module, parameter):
                    parameter.data = parameter.data.to(device, dtype)
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    def load_trained(self, trained: dict[str, torch.Tensor]) -> None:
        """Load the weights that `gather_trained` collected."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                parameter.data = trained[name]

    def for_generation(self) -> Any:
        """Return the transformers model on the device, in the compute dtype and in eval mode."""
        for part in (*self.blocks, self.model):
            self.place(part)
        for module in self.lm.modules():
            for parameter in module.parameters(recurse=False):
                if nf4.holds_floats(module, parameter):
                    parameter.data = parameter.data.to(self._compute)
        return self.lm.eval()

    def _add_adapters(self) -> Any:
        from peft import LoraConfig, get_peft_model

        params = self._params
        linear_names = {
            name.rpartition(".")[2]
            for name, module in self.blocks.named_modules()
            if getattr(module, "weight", torch.empty(0)).dim() == 2
        }
        targets = params.lora_target_modules.replace(",", " ").split()
        if targets == ["all-linear"]:
            targets = sorted(linear_names)
        if unknown := [name for name in targets if name not in linear_names]:
            raise UserError(
                f"The model's blocks have no layer named {unknown[0]}. Set lora_target_modules to "
                f"all-linear, or to some of {','.join(sorted(linear_names))}."
            )
        config = LoraConfig(
            r=params.lora_r,
            lora_alpha=params.lora_alpha,
            lora_dropout=params.lora_dropout,
            target_modules=targets,
            task_type="CAUSAL_LM",
        )
        torch.manual_seed(params.seed)
        return get_peft_model(self.lm, config)

    def _cost(self) -> ModelCost:
        config = self.lm.config
        head = self.lm.get_output_embeddings().weight
        matrices = [parameter for parameter in self.blocks.parameters() if parameter.dim() > 1]
        if getattr(config, "num_experts_per_tok", None):
            raise UserError(
                "Fine-tuning cannot count the FLOPs of a mixture of experts. Use a dense model."
            )
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return ModelCost(
            trained_weights=sum(matrix.numel() for matrix in matrices if matrix.requires_grad),
            frozen_weights=sum(matrix.numel() for matrix in matrices if not matrix.requires_grad),
            head_weights=head.numel(),
            head_is_trained=head.requires_grad,
            layers=len(self.blocks),
            attention_width=heads * head_size,
        )


def _unsharded_modules(part: nn.Module) -> list[nn.Module]:
    """Return the module and its descendants, except those that FSDP has already wrapped."""
    modules = [part]
    for child in part.children():
        if not isinstance(child, FSDP | FSDPModule):
            modules += _unsharded_modules(child)
    return modules

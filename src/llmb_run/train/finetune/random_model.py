"""Creates a model with random weights, and a tokenizer that needs no download."""

from pathlib import Path
from typing import Any

import torch

from llmb_run.contract.files import Json, atomic_folder
from llmb_run.contract.sharing import open_like_folder

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def byte_tokenizer() -> Any:
    """Return a tokenizer with one token per byte, a BOS, an EOS and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=_TEMPLATE,
    )


def write_random_model(folder: Path, architecture: Json, seed: int) -> Path:
    """Save a model with seeded random weights in the folder, unless the folder exists.

    Saving it lets it load like any other model, and gives adapters a base model to refer to.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    if folder.exists():
        return folder
    special_tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**architecture, **special_tokens))
    with atomic_folder(folder) as draft:
        model.save_pretrained(draft)
        open_like_folder(draft, "*.safetensors")
        byte_tokenizer().save_pretrained(draft)
    return folder

"""A model of a size's architecture with random weights, and a tokenizer that needs no download."""

import shutil
import uuid
from pathlib import Path
from typing import Any

import torch

from llmb_run.contract.files import Json

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=_TEMPLATE,
    )


def write_random_model(folder: Path, architecture: Json, seed: int) -> Path:
    """On disk, so that it loads as any other does and an adapter has a base to name."""
    from transformers import AutoConfig, AutoModelForCausalLM

    if folder.exists():
        return folder
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**architecture, **special))
    draft = folder.with_name(f".{folder.name}-{uuid.uuid4().hex}")
    try:
        model.save_pretrained(draft)
        byte_tokenizer().save_pretrained(draft)
        draft.rename(folder)
    except OSError:
        if not folder.exists():  # else another node was quicker
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder

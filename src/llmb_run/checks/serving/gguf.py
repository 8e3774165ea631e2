"""Converts a Llama model from safetensors to GGUF, the only format that llama.cpp loads.

llama.cpp's packages leave out its own converter, which also needs torch. This one needs numpy. The
format is described in docs/gguf.md of ggml-org/ggml.
"""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json

_ALIGNMENT = 32
# The format's numbers for the types of values, of tensors and of tokens.
_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = 4, 5, 6, 7, 8, 9
_TENSOR_TYPES = {"fp32": 0, "fp16": 1, "bf16": 30}
_NORMAL, _CONTROL, _UNUSED = 1, 3, 5
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_OF_MODEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_OF_BLOCK = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


class _Unsupported(Exception):
    """What the model has that this converter does not handle."""


def convert(folder: Path, target: Path, dtype: str) -> None:
    """Write the model in `folder` to the file `target`, with its matrices in this dtype."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        settings = _model_settings(config) | _tokenizer_settings(folder, config)
        tensors = dict(_tensors(folder, config))
        if not tensors:
            raise _Unsupported("it has no safetensors files")
    except (_Unsupported, OSError, ValueError, KeyError, struct.error) as error:
        why = f"it lacks the setting {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{folder} cannot be converted for llama.cpp: {why}. Convert it with llama.cpp's "
            "convert_hf_to_gguf.py, and give the .gguf file as `model`."
        ) from None
    with target.open("wb") as file:
        _write(file, settings, tensors, dtype)


def _model_settings(config: Json) -> Json:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config["model_type"] != "llama":
        raise _Unsupported(f"its type is {config['model_type']}, and only llama is converted")
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise _Unsupported("its rotary positions are scaled")
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    settings = {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": config.get("num_key_value_heads") or heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.dimension_count": head_size,
        "rope.freq_base": float(rope.get("rope_theta") or config.get("rope_theta") or 10000),
    }
    return {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in settings.items()}


def _tokenizer_settings(folder: Path, config: Json) -> Json:
    """The server only turns tokens into text here, since prompts are sent as token ids."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    if model["type"] != "BPE" or "ByteLevel" not in json.dumps(tokenizer["decoder"]):
        raise _Unsupported("its tokenizer is not a byte-level BPE")
    known = {number: (text, _NORMAL) for text, number in model["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        known[added["id"]] = (added["content"], _CONTROL if added["special"] else _NORMAL)
    tokens = [known.get(n, (f"<unused {n}>", _UNUSED)) for n in range(config["vocab_size"])]
    settings: Json = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [text for text, _ in tokens],
        "token_type": [kind for _, kind in tokens],
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]],
        "add_bos_token": False,
    }
    for name in ("bos_token_id", "eos_token_id"):
        if (ids := config.get(name)) is not None:
            settings[name] = ids[0] if isinstance(ids, list) else ids
    return {f"tokenizer.ggml.{name}": value for name, value in settings.items()}


def _tensors(folder: Path, config: Json) -> Iterator[tuple[str, Any]]:
    """Yield each weight under llama.cpp's name, mapped from its file."""
    names = dict(_OF_MODEL)
    for block in range(config["num_hidden_layers"]):
        names |= {f"model.layers.{block}.{k}": f"blk.{block}.{v}" for k, v in _OF_BLOCK.items()}
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            [length] = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, path.stat().st_size)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            stem = name.removesuffix(".weight")
            if stem not in names or entry["dtype"] not in _STORED_AS:
                raise _Unsupported(f"it has the {entry['dtype']} tensor {name}")
            offset = 8 + length + entry["data_offsets"][0]
            stored = np.memmap(path, _STORED_AS[entry["dtype"]], "r", offset, tuple(entry["shape"]))
            yield f"{names[stem]}.weight", stored


def _write(file: BinaryIO, settings: Json, tensors: Json, dtype: str) -> None:
    file.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings)))
    for name, value in settings.items():
        kind, data = _encoded(value)
        file.write(_text(name) + struct.pack("<I", kind) + data)
    # llama.cpp needs the norms' weights in fp32.
    dtypes = {name: dtype if tensor.ndim > 1 else "fp32" for name, tensor in tensors.items()}
    offset = 0
    for name, tensor in tensors.items():
        file.write(_text(name) + struct.pack(f"<I{tensor.ndim}Q", tensor.ndim, *tensor.shape[::-1]))
        file.write(struct.pack("<IQ", _TENSOR_TYPES[dtypes[name]], offset))
        size = tensor.size * (4 if dtypes[name] == "fp32" else 2)
        offset += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
    for name, tensor in tensors.items():
        file.write(bytes(-file.tell() % _ALIGNMENT))
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            tensor = _paired(tensor, settings["llama.rope.dimension_count"])
        file.write(_as_dtype(tensor, dtypes[name]).tobytes())
    file.write(bytes(-file.tell() % _ALIGNMENT))


def _paired(weight: Any, head_size: int) -> Any:
    """transformers rotates a head's two halves with each other, and llama.cpp adjacent rows."""
    order = np.arange(head_size).reshape(2, -1).T.ravel()
    return weight.reshape(-1, head_size, weight.shape[1])[:, order].reshape(weight.shape)


def _as_dtype(tensor: Any, dtype: str) -> Any:
    # numpy has no bf16, which is the upper half of an fp32.
    is_bf16 = tensor.dtype == np.uint16
    full = (tensor.astype("<u4") << 16).view("<f4") if is_bf16 else tensor.astype("<f4")
    if dtype == "bf16":
        return ((full.view("<u4") + 0x8000) >> 16).astype("<u2")
    return full.astype("<f2") if dtype == "fp16" else full


def _encoded(value: Any) -> tuple[int, bytes]:
    """Return a setting's type and bytes."""
    if isinstance(value, str):
        return _STRING, _text(value)
    if isinstance(value, bool):
        return _BOOL, struct.pack("<?", value)
    if isinstance(value, int):
        return _UINT32, struct.pack("<I", value)
    if isinstance(value, float):
        return _FLOAT32, struct.pack("<f", value)
    if value and isinstance(value[0], int):
        return _ARRAY, struct.pack(f"<IQ{len(value)}i", _INT32, len(value), *value)
    return _ARRAY, struct.pack("<IQ", _STRING, len(value)) + b"".join(map(_text, value))


def _text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data

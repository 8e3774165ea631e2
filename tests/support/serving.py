"""A small Llama with random weights, and what else the tests of the serving benchmark share."""

import json
import os
import struct
from pathlib import Path

import numpy as np


def _byte_symbols():
    """How a byte-level BPE writes each byte: as itself if printable, else from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = (chr(256 + number) for number in range(256))
    return [chr(byte) if byte in printable else next(others) for byte in range(256)]


def write_model(folder, width=64, blocks=2):
    """Half of its tokens are single bytes, so its replies are seldom valid UTF-8."""
    folder.mkdir(parents=True)
    letters = "abcdefghijklmnop"
    merges = [[first, second] for first in letters for second in letters]
    tokens = [*_byte_symbols(), *map("".join, merges)]
    end = {"id": len(tokens), "content": "<end>", "special": True}
    tokenizer = {
        "added_tokens": [end],
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges},
    }
    config = {
        "model_type": "llama",
        "vocab_size": len(tokens) + 1,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": blocks,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "bos_token_id": end["id"],
        "eos_token_id": end["id"],
    }
    shapes = {"model.norm": [width]}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (config["vocab_size"], width))
    of_block = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,)),
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (width, width)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (width // 2, width)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (4 * width, width)),
        "mlp.down_proj": (width, 4 * width),
    }
    for block in range(blocks):
        shapes |= {f"model.layers.{block}.{name}": shape for name, shape in of_block.items()}
    random = np.random.default_rng(0)
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, shape in shapes.items():
        weight = random.normal(len(shape) == 1, 1.5 / shape[-1] ** 0.5, shape).astype("<f4")
        span = [len(data), len(data) + weight.nbytes]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": span}
        data += weight.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def processes_with(text):
    """The live processes, other than this one, that have this text in their environment."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if str(text).encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
        except OSError:
            continue
    return [pid for pid in found if pid != os.getpid()]

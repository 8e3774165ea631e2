"""The layout of Megatron's .idx and .bin files, used to check them before submission."""

import struct
from dataclasses import dataclass
from pathlib import Path

from llmb_run.contract.errors import UserError

MAGIC = b"MMIDIDX\0\0"
# The magic number, the version, the token type, the sequence count and the document count plus one.
HEADER = struct.Struct("<9sQBQQ")
TOKEN_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_REMAKE = "Copy both files again, or rebuild them with build_tokens.py."


@dataclass(frozen=True)
class IndexLayout:
    """The paths, counts and offsets of a Megatron .idx and .bin pair.

    After its header, the index has each sequence's length (int32), each sequence's byte offset
    (int64), and each document's first sequence (int64).
    """

    index: Path
    tokens: Path
    token_type: str
    sequences: int
    documents: int

    @property
    def token_bytes(self) -> int:
        return int(self.token_type[-1])

    @property
    def offsets_at(self) -> int:
        return HEADER.size + 4 * self.sequences

    @property
    def documents_at(self) -> int:
        return HEADER.size + 12 * self.sequences


def read_layout(dataset: str) -> IndexLayout:
    """Read the index's header, and check that both files have the sizes that it implies."""
    prefix = dataset.removesuffix(".idx").removesuffix(".bin")
    index = Path(f"{prefix}.idx")
    tokens = Path(f"{prefix}.bin")
    for path in (index, tokens):
        if not path.is_file():
            raise UserError(
                f"{path} is missing. Pretraining reads a Megatron .idx and .bin, which "
                "pretrain_gpt3's build_tokens.py makes from JSONL."
            )
    with index.open("rb") as file:
        header = file.read(HEADER.size).ljust(HEADER.size)  # a short one fails the check below
        magic, version, type_code, sequences, bounds = HEADER.unpack(header)
        if magic != MAGIC or version != 1 or type_code not in TOKEN_TYPES:
            raise UserError(f"{index} is not a Megatron index of integer tokens. {_REMAKE}")
        layout = IndexLayout(index, tokens, TOKEN_TYPES[type_code], sequences, bounds - 1)
        if not sequences or index.stat().st_size < layout.documents_at + 8 * bounds:
            raise UserError(f"{index} is truncated or empty. {_REMAKE}")
        file.seek(layout.offsets_at - 4)
        last_length = int.from_bytes(file.read(4), "little")
        file.seek(layout.documents_at - 8)
        last_offset = int.from_bytes(file.read(8), "little")
    expected = last_offset + last_length * layout.token_bytes
    size = tokens.stat().st_size
    if size != expected or size == 0:
        raise UserError(
            f"{tokens} has {size} bytes, but {index.name} describes {expected}: it is truncated, "
            f"or belongs to another index. {_REMAKE}"
        )
    return layout

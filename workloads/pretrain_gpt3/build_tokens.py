"""Build a Megatron .bin and .idx from JSONL text: one document per row, each ending in EOS."""

import argparse
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from llmb_run.contract.errors import UserError
from llmb_run.contract.megatron import HEADER, MAGIC, TOKEN_TYPES
from llmb_run.train.hub import explained, fetch_model
from llmb_run.train.rows import BadRow, read_rows, text_field

# Megatron's codes for the type of a token.
_UINT16 = 8
_INT32 = 4


def documents(source: Path, field: str, tokenizer: Any) -> Iterator[list[int]]:
    """Yield each usable row's tokens, ending in EOS. Other rows are skipped with a warning."""
    for row in read_rows(str(source)):
        try:
            text = text_field(row.fields(), field)
            tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            yield [*tokens, tokenizer.eos_token_id]
        except BadRow as fault:
            print(f"WARNING: Skipped {row.where}: {fault}.", file=sys.stderr)


def build(source: Path, prefix: Path, field: str, tokenizer_name: str) -> None:
    """Write PREFIX.bin and PREFIX.idx, renaming them into place only when both are complete."""
    from transformers import AutoTokenizer

    if not source.exists():
        raise UserError(f"{source} does not exist. Give a JSONL file as --input.")
    with explained("tokenizer of", tokenizer_name):
        tokenizer = AutoTokenizer.from_pretrained(
            fetch_model(tokenizer_name, weights=False), trust_remote_code=False
        )
    type_code = _UINT16 if len(tokenizer) < 65500 else _INT32
    token_type = np.dtype(TOKEN_TYPES[type_code])
    lengths = array("q")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    drafts = {suffix: Path(f"{prefix}.{suffix}.partial") for suffix in ("bin", "idx")}
    try:
        with drafts["bin"].open("wb") as file:
            for tokens in documents(source, field, tokenizer):
                file.write(np.array(tokens, token_type).tobytes())
                lengths.append(len(tokens))
        if not lengths:
            raise UserError(
                f"{source} has no row with text in `{field}`. Set --field to the text column."
            )
        sizes = np.array(lengths)
        with drafts["idx"].open("wb") as file:
            file.write(HEADER.pack(MAGIC, 1, type_code, len(sizes), len(sizes) + 1))
            file.write(sizes.astype("<i4").tobytes())
            file.write(((sizes.cumsum() - sizes) * token_type.itemsize).astype("<i8").tobytes())
            file.write(np.arange(len(sizes) + 1, dtype="<i8").tobytes())
        for draft in drafts.values():
            draft.replace(draft.with_suffix(""))
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    print(f"{len(lengths)} documents, {sum(lengths)} tokens. Train with --set dataset={prefix}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, required=True, help="JSONL, Parquet or a folder")
    parser.add_argument("--output-prefix", type=Path, required=True, help="without .bin or .idx")
    parser.add_argument("--field", default="text", help="default: %(default)s")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="default: %(default)s")
    flags = parser.parse_args()
    try:
        build(flags.input, flags.output_prefix, flags.field, flags.tokenizer)
    except (UserError, OSError) as error:
        sys.exit(f"ERROR: {error}")

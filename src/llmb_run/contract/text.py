"""Text files as editors save them: UTF-8 or UTF-16, with or without a BOM, any line ending."""

import codecs
from pathlib import Path
from typing import TextIO

from llmb_run.contract.errors import UserError


def open_text(path: Path, errors: str = "strict") -> TextIO:
    try:
        with path.open("rb") as file:
            head = file.read(4)
        return path.open(encoding=_encoding(head), errors=errors)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if head[:1] == b"\0" else "utf-8-sig"

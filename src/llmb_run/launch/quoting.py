"""Keeping users' text as text in scripts."""

import os
import re
import shlex

from llmb_run.contract.errors import UserError

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\udc80-\udcff]")


def quote(value: object) -> str:
    """One bash word. It stays on one line, since sbatch refuses a script with a CR in it."""
    text = str(value)
    if not _UNPRINTABLE.search(text):
        return shlex.quote(text)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"


def directive(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH --{name}"
    if _UNPRINTABLE.search(value):
        raise UserError(f"sbatch's --{name} cannot hold a line break or control character.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"


def log_pattern(folder: os.PathLike[str]) -> str:
    if "\\" in str(folder):
        raise UserError(f"Slurm cannot write logs under {folder}. Use a path with no backslash.")
    return str(folder).replace("%", "%%") + "/slurm-%j.out"

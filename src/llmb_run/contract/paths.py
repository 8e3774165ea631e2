"""Paths that users give: expanding them, and checking an output before the work is done."""

import errno
import os
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from llmb_run.contract.errors import UserError

_Format = TypeVar("_Format")
FOLDER_SEPARATOR = ":"


def user_path(path: str | Path) -> Path:
    """Expand a leading `~` or `~user`. Raise UserError for text that cannot be a path."""
    text = os.fspath(path)
    if not is_system_text(text):
        raise UserError(
            f"The path {text!a} contains a character that is not allowed in a path. Remove it."
        )
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise UserError(
            f"{text} starts with {Path(text).parts[0]}, whose home directory is unknown here. "
            "Correct the name, or give the full path."
        ) from None


def node_folder(path: str | Path) -> str:
    """Return the absolute name of a folder that the nodes have. It is not looked up here."""
    text = os.fspath(path)
    if not text.strip() or FOLDER_SEPARATOR in text or not text.isprintable():
        raise UserError(
            f"{text!r} cannot be used as a folder. Give a name with no colon or control character."
        )
    # Here it may be missing, hung, or a link to somewhere else.
    return "/" + os.path.abspath(user_path(text)).lstrip("/")  # noqa: PTH100


def is_system_text(text: str) -> bool:
    """Return whether the text can be used as a path, an argument or an environment variable."""
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def output_path(path: str | Path) -> Path:
    """Expand the path of a file to write, and raise OSError now if it cannot be written."""
    output = user_path(path)
    with suppress(FileNotFoundError):
        mode = output.stat().st_mode
        if stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(output))
        if not stat.S_ISREG(mode):  # such as /dev/stdout
            return output
    folder = next(parent for parent in output.resolve().parents if parent.exists())
    try:
        tempfile.NamedTemporaryFile(dir=folder, prefix=".llmb-").close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(output)) from None
    return output


def format_by_ending(path: Path, formats: Mapping[str, _Format], advice: str = "") -> _Format:
    """Return the format for an output file's extension. Raise UserError if it is unknown."""
    if (ending := path.suffix.lower()) not in formats:
        raise UserError(f"End {path} in one of {', '.join(filter(None, formats))}{advice}.")
    return formats[ending]

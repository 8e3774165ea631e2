"""Quoting users' text for bash, so that a script never evaluates it."""

import os
import re
import shlex

UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\udc80-\udcff]")
# The bytes that stand for themselves inside $'...'.
_LITERAL_BYTES = set(range(32, 127)) - set(b"'\\")


def quote(value: object) -> str:
    """Return the value as one bash word on one line: sbatch rejects a script with a CR in it."""
    text = str(value)
    if not UNPRINTABLE.search(text):
        return shlex.quote(text)
    escaped = "".join(
        chr(byte) if byte in _LITERAL_BYTES else f"\\x{byte:02x}" for byte in os.fsencode(text)
    )
    return f"$'{escaped}'"

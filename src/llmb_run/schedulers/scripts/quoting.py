"""Quoting users' text for bash and for YAML, so that no reader evaluates it or changes its type."""

import os
import re
import shlex

import yaml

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


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if text.count("\n") > 3:
            style = "|"
        elif re.fullmatch(r"[A-Za-z/][\w./:-]+", text):
            style = None
        else:
            # Go's YAML parser reads more words as numbers and booleans than PyYAML does.
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def yaml_text(*documents: object) -> str:
    """Return the documents as YAML that Kubernetes reads as PyYAML does."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)

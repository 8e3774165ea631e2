"""Recognising a job's secrets in its files later, without storing them.

Nobody who reads a run has the values that were given with `--env`. So the run keeps a salted hash
of each, which can find any copy of it. Only those who may change the run can read the hashes,
and no archive has them.
"""

import contextlib
import hashlib
import json
import os
import re
import shlex
import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from pydantic import Field

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import write_atomically
from llmb_run.runs import records

FINGERPRINTS_FILE = ".fingerprints.json"
_SCHEMA_VERSION = 1
# Three bits of each of the first three bytes let a search skip all but 1 in 512 places.
_HINT_BYTES = 3
_HINT_CLASSES = 8


@dataclass(frozen=True)
class Fingerprint:
    """What is kept of one spelling of a secret."""

    length: int
    hint: Annotated[str, Field(pattern=f"^[0-7]{{{_HINT_BYTES}}}$")]
    salt: str
    digest: str

    @classmethod
    def of(cls, secret: bytes, salt: str) -> "Fingerprint":
        hint = "".join(str(byte % _HINT_CLASSES) for byte in secret[:_HINT_BYTES])
        return cls(len(secret), hint, salt, _digest(salt, secret))

    def find(self, data: bytes) -> bytes | None:
        """The secret, if the data has it."""
        places = _hint_pattern(self.hint).finditer(data)
        for candidate in {data[place.start() : place.start() + self.length] for place in places}:
            if _digest(self.salt, candidate) == self.digest:
                return candidate
        return None


@dataclass(frozen=True)
class _FingerprintFile:
    fingerprints: list[Fingerprint]


def add_fingerprints(run_dir: Path, secrets: Iterable[str]) -> None:
    """Store the fingerprints of these secrets, and keep those of the run's earlier attempts."""
    spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
    if not spellings:
        return
    # The runs of a workload share a salt, so that a secret of many is looked for only once.
    salt = hashlib.sha256(os.fsencode(run_dir.parents[1])).hexdigest()[:32]
    fingerprints = {Fingerprint.of(os.fsencode(spelling), salt) for spelling in spellings}
    with contextlib.suppress(UserError):  # a damaged file must not keep a job from resuming
        fingerprints.update(read_fingerprints(run_dir))
    stored = {"schema_version": _SCHEMA_VERSION, "fingerprints": list(map(vars, fingerprints))}
    mode = 0o660 if run_dir.stat().st_mode & stat.S_IWGRP else 0o600
    write_atomically(run_dir / FINGERPRINTS_FILE, json.dumps(stored) + "\n", mode)


def read_fingerprints(run_dir: Path) -> list[Fingerprint]:
    """A run's fingerprints. Raises UserError if they are damaged, or not the user's to read."""
    stored = records.load_if_present(run_dir / FINGERPRINTS_FILE, _FingerprintFile, strict=True)
    return stored.fingerprints if stored else []


def secrets_in(text: str, fingerprints: Collection[Fingerprint]) -> set[str]:
    """The secrets with these fingerprints that the text has."""
    data = text.encode(errors="surrogateescape") if fingerprints else b""
    found = (fingerprint.find(data) for fingerprint in fingerprints)
    return {secret.decode(errors="surrogateescape") for secret in found if secret}


def _spellings(secret: str) -> set[str]:
    """The secret as it is, and as JSON, Python, a shell and a URL write it."""
    return {
        secret,
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        repr(secret)[1:-1],
        secret.replace("'", shlex.quote("'")[1:-1]),
        secret.replace("'", r"'\''"),
        quote(os.fsencode(secret)),
        quote(os.fsencode(secret), safe=""),
    }


def _digest(salt: str, secret: bytes) -> str:
    return hashlib.sha256(salt.encode() + secret).hexdigest()[:32]


@cache
def _hint_pattern(hint: str) -> re.Pattern[bytes]:
    first, *rest = (
        b"[" + re.escape(bytes(range(int(digit), 256, _HINT_CLASSES))) + b"]" for digit in hint
    )
    return re.compile(first + b"(?=" + b"".join(rest) + b")")

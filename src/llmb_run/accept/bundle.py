"""Reads a bundle: one file with an acceptance's verdict, its evidence, and its jobs' logs."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from llmb_run.accept.dossier import Circumstances, Collected, Dossier
from llmb_run.accept.model import Acceptance
from llmb_run.accept.revisions import StoredVerdict
from llmb_run.contract.errors import LaterRelease, UserError, Warn
from llmb_run.contract.files import MB
from llmb_run.report.standing import VERDICT_FILE
from llmb_run.runs.archive import top_level_files

EVIDENCE_FILE = "evidence.json"
CIRCUMSTANCES_FILE = "circumstances.json"
# In the format of sha256sum. It begins with this line, which sha256sum skips.
CHECKSUMS_FILE = "SHA256SUMS"
CHECKSUMS_HEADER = "# llmb-run bundle, version 1\n"
_MAX_FILE_BYTES = 1024 * MB
_T = TypeVar("_T")


def judge_bundle(path: Path, peers_only: bool, warn: Warn) -> Acceptance:
    """Judge a bundle's evidence by its own settings, and warn if its own verdict differs."""
    files = _checked_files(path, (EVIDENCE_FILE, CIRCUMSTANCES_FILE, VERDICT_FILE))
    stored = _parsed(path, files, VERDICT_FILE, StoredVerdict)
    digest = hashlib.sha256(files[EVIDENCE_FILE]).hexdigest()
    circumstances = _parsed(path, files, CIRCUMSTANCES_FILE, Circumstances)
    if peers_only:
        circumstances = replace(circumstances, rules=replace(circumstances.rules, peers_only=True))
    collected = _parsed(path, files, EVIDENCE_FILE, Collected)
    if not collected.requests:
        raise UserError(
            f"{path} is damaged ({EVIDENCE_FILE} has no request). Make the bundle again."
        )
    acceptance = Dossier(collected, circumstances).acceptance(None, digest)
    if from_json(files[VERDICT_FILE]).get("evidence_sha256") != digest:
        warn(f"The evidence in {path} is not byte for byte what its verdict was given on.")
    if (stored.verdict, stored.nodes) != (acceptance.verdict, acceptance.nodes):
        warn(f"The verdict stored in {path} is `{stored.verdict}`, and differs from this one.")
    return acceptance


def verdict_in(path: Path) -> StoredVerdict:
    return _parsed(path, _checked_files(path, [VERDICT_FILE]), VERDICT_FILE, StoredVerdict)


def _checked_files(path: Path, names: Collection[str]) -> dict[str, bytes]:
    files = top_level_files(path, {*names, CHECKSUMS_FILE}, _MAX_FILE_BYTES)
    if missing := sorted({*names, CHECKSUMS_FILE} - files.keys()):
        raise UserError(
            f"{path} is not a bundle: it has no {missing[0]}. Make one with `accept --bundle`."
        )
    listed = files[CHECKSUMS_FILE].decode(errors="replace")
    if not listed.startswith(CHECKSUMS_HEADER):
        raise LaterRelease.of(path)
    for name in names:
        if f"{hashlib.sha256(files[name]).hexdigest()}  {name}" not in listed.splitlines():
            raise UserError(
                f"{name} in {path} has changed since it was packed. Ask for the bundle again."
            )
    return files


def _parsed(path: Path, files: dict[str, bytes], name: str, declared: type[_T]) -> _T:
    try:
        return TypeAdapter(declared).validate_json(files[name])
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(
            f"{name} in {path} is damaged ({field or 'not JSON'}). Make the bundle again."
        ) from None

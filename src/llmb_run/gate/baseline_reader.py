"""Reading a baseline's file, within limits of size and depth."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from llmb_run.config.models import validate
from llmb_run.contract.errors import UserError
from llmb_run.contract.reading import is_too_deep
from llmb_run.contract.text import open_text
from llmb_run.gate.baseline import Baseline
from llmb_run.report.model import SCHEMA_VERSION
from llmb_run.yamlfile import MAX_DEPTH, parse_yaml

_MAX_MEGABYTES = 64
_MAX_VALUES = 3_000_000
_MAX_PROBLEMS = 20


def read_baseline(path: Path) -> Baseline:
    """Read a baseline's JSON. An error names the line."""
    text = _bounded_text(path)
    data = _parsed(text, path)
    if not isinstance(data, dict):
        raise UserError(f'{path}:1: expected an object such as {{"configurations": [...]}}.')
    if isinstance(data.get("schema_version"), int) and data["schema_version"] > SCHEMA_VERSION:
        raise UserError(f"{path} was written by a later llmb-run. Upgrade to read it.")
    try:
        return validate(Baseline, data, path)
    except UserError as error:
        raise UserError(*_with_lines(text, path, error)[:_MAX_PROBLEMS]) from None


def _bounded_text(path: Path) -> str:
    limit = _MAX_MEGABYTES * 2**20
    with open_text(path, errors="replace") as file:
        text = file.read(limit + 1)
    fix = "Make a smaller baseline with the filters of `llmb-run report`."
    if len(text) > limit:
        raise UserError(f"{path} is larger than {_MAX_MEGABYTES} MB. {fix}")
    # Counted before parsing, since each value takes many times its length in memory.
    if sum(map(text.count, ",[{")) > _MAX_VALUES:
        raise UserError(f"{path} holds over {_MAX_VALUES:,} values. {fix}")
    return text


def _parsed(text: str, path: Path) -> object:
    def without_repeats(pairs: Sequence[tuple[str, object]]) -> dict[str, object]:
        found = dict(pairs)
        if len(found) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{path}: an object has the key '{key}' twice. Keep one.")
        return found

    too_deep = UserError(f"{path} is nested more than {MAX_DEPTH} deep, which no baseline is.")
    try:
        data = json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UserError(
            f"{path}:{getattr(error, 'lineno', 1)}: not valid JSON. Make a baseline with "
            "`llmb-run report --format json --output FILE`, or name an archive that ends in .zst."
        ) from None
    if is_too_deep(data, MAX_DEPTH):
        raise too_deep
    return data


def _with_lines(text: str, path: Path, error: UserError) -> Sequence[str]:
    """The error's problems, each with its line. JSON is also YAML, whose reader knows the lines."""
    without_lines = [f"{path}: {problem}" for problem in error.problems]
    try:
        with_lines = parse_yaml(text.replace("\t", " "), path)
    except UserError:
        return without_lines
    try:
        validate(Baseline, with_lines, path)
    except UserError as located:
        return located.problems
    return without_lines

"""Loading a baseline from a report, an archive or a JSON file of limited size and depth."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from llmb_run.config.models import validate
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import is_too_deep, plain
from llmb_run.contract.paths import user_path
from llmb_run.contract.text import open_text
from llmb_run.gate.baseline import Baseline
from llmb_run.report.build import report_of
from llmb_run.report.filters import Filter
from llmb_run.report.model import SCHEMA_VERSION, Report
from llmb_run.report.selection import RunSelection
from llmb_run.runs.archive import archived_records
from llmb_run.yamlfile import MAX_DEPTH, parse_yaml

_MAX_MEGABYTES = 64
_MAX_VALUES = 3_000_000
_MAX_PROBLEMS = 20


def load_baseline(source: Path | Report, warn: Warn, chosen: Filter) -> Baseline:
    """Load a baseline. An archive may have unreadable records only where `chosen` excludes them."""
    if isinstance(source, Report):
        return _from_report(source, "This report")
    if source.suffix.lower() != ".zst":
        return read_baseline(user_path(source))
    with archived_records(source, warn) as records:
        # Tags, batches and times choose among the current runs, not among the baseline's.
        if damaged := list(RunSelection(records, chosen.by_identity()).damaged()):
            raise UserError(
                f"{source} cannot be a baseline because {len(damaged)} of its records cannot be "
                f"read. To skip them, make one with `llmb-run report {source} --output FILE.json`."
            )
        report = report_of(RunSelection(records, Filter()))
    if report.unfinished:
        count = len(report.unfinished)
        warn(f"{count} job(s) in {source} have no result, so they are not part of the baseline.")
    return _from_report(report, str(source))


def _from_report(report: Report, name: str) -> Baseline:
    if not report.configurations:
        raise UserError(f"{name} has no valid run, so it cannot be a baseline.")
    return validate(Baseline, plain(report), None)


def read_baseline(path: Path) -> Baseline:
    """Read a baseline's JSON file. Errors include the line number."""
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
        raise UserError(f"{path} has more than {_MAX_VALUES:,} values. {fix}")
    return text


def _parsed(text: str, path: Path) -> object:
    def without_duplicates(pairs: Sequence[tuple[str, object]]) -> dict[str, object]:
        found = dict(pairs)
        if len(found) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{path}: an object has the key '{key}' twice. Keep one.")
        return found

    too_deep = UserError(
        f"{path} is nested more than {MAX_DEPTH} levels deep, so it is not a baseline."
    )
    try:
        data = json.loads(text, object_pairs_hook=without_duplicates)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UserError(
            f"{path}:{getattr(error, 'lineno', 1)}: not valid JSON. Make a baseline with "
            "`llmb-run report --format json --output FILE`, or use an archive that ends in .zst."
        ) from None
    if is_too_deep(data, MAX_DEPTH):
        raise too_deep
    return data


def _with_lines(text: str, path: Path, error: UserError) -> Sequence[str]:
    """Return the problems with line numbers, by parsing the JSON again with the YAML reader."""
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

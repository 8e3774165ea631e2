"""Job files in plain text: a `KEY_SIZE:` header, then `(dtypes, scales, repeats[, profile])`."""

import ast
import re
from pathlib import Path
from typing import Any

from llmb_run.config.request import MAX_JOBS, JobRequest
from llmb_run.contract.errors import UserError

_MAX_LINE = 10_000
_HEADER = re.compile(r"([\w.+-]+)\s*:")
_YAML_LINE = re.compile(r"- |[\w.+-]+\s*:\s")
_FORM = "Write it as ('fp8', [64, 128], 2), with True as a fourth field to profile."
_STRAIGHT_QUOTES = str.maketrans("‘’“”\xa0", "''\"\" ")


def parse_text_jobs(text: str, path: Path) -> tuple[list[JobRequest], list[str]]:
    """Return the requests that could be read, and the problems with the other lines."""
    requests: list[JobRequest] = []
    problems: list[str] = []
    header = None
    header_at = ""
    # The headers that have no job line yet, by location.
    unused: dict[str, str] = {}
    for number, written in enumerate(text.split("\n"), 1):
        line = written.partition("#")[0].translate(_STRAIGHT_QUOTES).strip()
        if not line:
            continue
        where = f"{path}:{number}: "
        if len(requests) + len(problems) + len(unused) > MAX_JOBS:
            raise UserError(f"{where}more than {MAX_JOBS:,} jobs in one call. Split the file.")
        if match := _HEADER.fullmatch(line):
            header = match[1]
            header_at = where
            unused[where] = header
        elif header is None:
            problems.append(f"{where}expected a header such as `pretrain_llama3.1_8b:` first.")
        else:
            unused.pop(header_at, None)
            try:
                requests.append(
                    JobRequest(header, *_fields(line), where=where, where_is={"target": header_at})
                )
            except ValueError as error:
                problem = f"{where}{error}. {_FORM}"
                if _YAML_LINE.match(line):
                    problem += " If the file is YAML, give each header its `tasks:`."
                problems.append(problem)
    problems += [
        f"{where}{name} has no job line. Add one, or remove the header."
        for where, name in unused.items()
    ]
    if not requests and not problems:
        raise UserError(f"{path}:1: the file is empty. Start with a header such as `KEY_SIZE:`.")
    return requests, problems


def _fields(line: str) -> tuple[list[str], list[int], int, bool]:
    """Return a job line's dtypes, scales, repeats and whether to profile."""
    try:
        fields = ast.literal_eval(line.rstrip(",")) if len(line) <= _MAX_LINE else None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        fields = None
    if not isinstance(fields, tuple) or len(fields) not in (3, 4):
        raise ValueError("this is neither a header nor a job line")
    dtypes = _listed(fields[0])
    scales = _listed(fields[1])
    profile = str(fields[3]).lower() if len(fields) == 4 else "false"
    if not dtypes or not all(isinstance(dtype, str) for dtype in dtypes):
        raise ValueError("the first field must be a dtype in quotes, or a list of them")
    if not scales:
        raise ValueError("the list of scales is empty")
    if profile not in ("true", "false", "1", "0"):
        raise ValueError("the fourth field must be True or False")
    return (
        [dtype.strip().lower() for dtype in dtypes],
        [_count(scale, "a scale") for scale in scales],
        _count(fields[2], "repeats"),
        profile in ("true", "1"),
    )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _count(value: Any, what: str) -> int:
    text = str(value).strip()
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{what} must be a whole number of at least 1")
    return int(text)

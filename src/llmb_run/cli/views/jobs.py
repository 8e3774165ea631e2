"""Submitted jobs as a table, and one job in detail."""

import time
from collections.abc import Sequence

from llmb_run.cli.terminal.output import table
from llmb_run.cli.views.outcomes import describe_outcome
from llmb_run.config.resources import clock
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.node_checks import is_about_speed
from llmb_run.contract.records.result import Result
from llmb_run.jobs.traces import traces_of
from llmb_run.planning.sweeps import differing, in_words
from llmb_run.runs.run import Run
from llmb_run.runs.tags import is_acceptance_tag

_HEADER = [
    *("WORKLOAD", "DTYPE", "SCALE", "JOB", "PROFILE", "SUBMITTED", "STATE", "ELAPSED"),
    *("S/ITER", "TFLOPS/GPU", "TOKENS/S", "NOTE"),
]


def jobs_table(runs: Sequence[Run], every_run: Sequence[Run]) -> str:
    """A row for each run, with its state and its main figures. The others show what was swept."""
    if not runs:
        return "No jobs."
    swept = _swept(every_run)
    if not any(swept.get(run) for run in runs):
        return table(_HEADER, [_row(run) for run in runs])
    rows = [_before_note(_row(run), swept.get(run) or "-") for run in runs]
    return table(_before_note(_HEADER, "SWEPT"), rows)


def _before_note(cells: list[str], cell: str) -> list[str]:
    return [*cells[:-1], cell, cells[-1]]


def _swept(runs: Sequence[Run]) -> dict[Run, str]:
    """What tells a run from the others of its batch that have its size, dtype and scale."""
    swept: dict[Run, str] = {}
    for alike in grouped(runs, lambda run: (run.record.batch, run.identity)):
        if alike[0].record.batch and not is_acceptance_tag(alike[0].record.tag):
            settings = differing([run.record.overrides | run.record.env for run in alike])
            swept |= zip(alike, map(in_words, settings), strict=True)
    return swept


def job_details(run: Run) -> str:
    """A run's settings, its outcome, and any traces."""
    record = run.record
    earlier = [f"(earlier {job_id})" for job_id in record.earlier_job_ids]
    facts = {
        "Job": " ".join([str(record.job_id), *earlier]),
        "Workload": run.label,
        "State": run.status.state,
        "Submitted": _submitted(run),
        "User": record.user,
        "Batch": record.batch,
        "Tag": record.tag,
        "Elapsed": clock(run.status.elapsed_s) if run.status.elapsed_s else None,
        "Nodes": ", ".join(run.result.nodes) if run.result else None,
        "Parameters": " ".join(f"{name}={value}" for name, value in record.overrides.items()),
        "Variables": " ".join(f"{name}={value}" for name, value in record.env.items()),
        "Directory": run.output_dir,
        "Log": run.log,
    }
    lines = [f"{name + ':':<12}{value}" for name, value in facts.items() if value]
    return "\n".join([*lines, "", describe_outcome(run), *_trace_lines(run)])


def _trace_lines(run: Run) -> list[str]:
    """The first trace's path and top operators. `--json` has those of every rank."""
    traces = traces_of(run)
    if not traces:
        if run.record.profile and run.status.ended:
            return ["", f"Trace:      none in {run.output_dir}. It was deleted, or never written."]
        return []
    first = traces[0]
    lines = ["", f"Trace:      {first.path}{'' if first.exists else ' (deleted)'}"]
    if len(traces) > 1:
        lines.append(f"            and {len(traces) - 1} more, which --json lists")
    if (summary := first.summary) is None:
        return [*lines, f"            {first.note}"]
    rows = [
        [f"{item.share:.1%}", f"{item.seconds:.4f}", str(item.calls), item.name]
        for item in summary.top_operators
    ]
    return [
        *lines,
        f"Top operators, by their own {summary.timed_on.upper()} time in {summary.steps} step(s):",
        table(["SHARE", "SECONDS", "CALLS", "OPERATOR"], rows, indent="  "),
    ]


def _row(run: Run) -> list[str]:
    record = run.record
    status = run.status
    figures = ["-", "-", "-"]
    if run.result and run.fault is None:
        figures = [
            _figure(run.result.step_time_s.mean, ".3f"),
            _figure(run.result.tflops_per_device, ".4g"),
            _figure(run.result.tokens_per_s, ".0f"),
        ]
        note = _note(run.result)
    elif run.failed:
        note = f"invalid: {' '.join(str(run.fault).split())[:100]}"
    else:
        note = status.reason if status.reason and status.reason != "None" else ""
    return [
        f"{record.workload}_{record.model_size}",
        record.dtype,
        str(record.scale),
        record.job_id or "-",
        "yes" if record.profile else "no",
        _submitted(run),
        status.state,
        "-" if status.elapsed_s is None else clock(status.elapsed_s),
        *figures,
        note,
    ]


def _note(result: Result) -> str:
    """The most serious thing to know of a valid result."""
    failing = [finding for finding in result.findings if finding.severity == "fail"]
    if faults := [finding.check for finding in failing if not is_about_speed(finding)]:
        return f"fault: {','.join(dict.fromkeys(faults))}"
    if slow := [node for finding in failing for node in finding.nodes_to_exclude]:
        return f"slow: {','.join(dict.fromkeys(slow))}"
    if failing:
        return f"slow link: {','.join('-'.join(finding.nodes) for finding in failing)}"
    if result.findings:
        return f"warning: {','.join(dict.fromkeys(finding.check for finding in result.findings))}"
    return "stand-in" if result.stand_ins else ""


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _submitted(run: Run) -> str:
    return time.strftime("%Y-%m-%dT%H:%M", time.localtime(run.record.submitted_at))

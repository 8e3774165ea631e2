"""Showing submitted jobs: as a table, one in detail, and how they ended after a wait."""

import time
from collections.abc import Sequence

from llmb_run.cli.terminal.output import error, print_err, print_json, print_out, table, warn
from llmb_run.cli.terminal.progress import ProgressListener
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.resources import clock
from llmb_run.contract.grouping import grouped
from llmb_run.contract.kinds.main_metric import TOKENS_PER_S, main_figure
from llmb_run.contract.records.result import Result
from llmb_run.contract.records.result_block import result_block
from llmb_run.contract.records.slow_parts import is_about_speed
from llmb_run.jobs.diagnosis.diagnose import UNKNOWN, diagnose
from llmb_run.jobs.run_batch import BatchRunner
from llmb_run.jobs.submitted import SubmittedJob
from llmb_run.jobs.traces import traces_of
from llmb_run.planning.sweeps import differing, in_words
from llmb_run.render.text import formatted
from llmb_run.runs.run import COMPLETED, Run
from llmb_run.runs.tags import is_acceptance_tag
from llmb_run.topology.hostlist import some_nodes


def jobs_table(runs: Sequence[Run], every_run: Sequence[Run]) -> str:
    """Return a row for each of `runs`. `every_run` is needed to see which settings were swept."""
    if not runs:
        return "No jobs."
    rows = [_cells(run) for run in runs]
    for metric in dict.fromkeys(run.record.main_metric for run in runs):
        if metric != TOKENS_PER_S:
            for row, run in zip(rows, runs, strict=True):
                row[metric] = _main_metric(run, metric)
    swept = _swept(every_run)
    has_sweep = any(swept.get(run) for run in runs)
    for row, run in zip(rows, runs, strict=True):
        if has_sweep:
            row["SWEPT"] = swept.get(run) or "-"
        row["NOTE"] = "; ".join(filter(None, [_tested_nodes(run), _note(run)]))
    return table([name.upper() for name in rows[0]], [list(row.values()) for row in rows])


def _swept(runs: Sequence[Run]) -> dict[Run, str]:
    """Return the settings in which each run differs from similar runs of its batch."""
    swept: dict[Run, str] = {}
    for alike in grouped(runs, lambda run: (run.record.batch, run.identity)):
        if alike[0].record.batch and not is_acceptance_tag(alike[0].record.tag):
            settings = differing([run.record.overrides | run.record.env for run in alike])
            swept |= zip(alike, map(in_words, settings), strict=True)
    return swept


def job_details(run: Run) -> str:
    """Describe a run's settings, its outcome, and any traces."""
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
    return "\n".join([*lines, "", _describe_outcome(run), *_trace_lines(run)])


def _trace_lines(run: Run) -> list[str]:
    """Return the first trace's path and top operators. `--json` has those of every rank."""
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
        f"Top operators, by self {summary.timed_on.upper()} time in {summary.steps} step(s):",
        table(["SHARE", "SECONDS", "CALLS", "OPERATOR"], rows, indent="  "),
    ]


def _cells(run: Run) -> dict[str, str]:
    """Return the cells that every table has, by column."""
    record, status = run.record, run.status
    result = run.result if run.fault is None else None
    return {
        "WORKLOAD": f"{record.workload}_{record.model_size}",
        "DTYPE": record.dtype,
        "SCALE": str(record.scale),
        "JOB": record.job_id or "-",
        "PROFILE": "yes" if record.profile else "no",
        "SUBMITTED": _submitted(run),
        "STATE": status.state,
        "ELAPSED": "-" if status.elapsed_s is None else clock(status.elapsed_s),
        "S/ITER": formatted(result.step_time_s.mean if result else None, ".3f"),
        "TFLOPS/GPU": formatted(result.tflops_per_device if result else None, ".4g"),
        "TOKENS/S": formatted(result.tokens_per_s if result else None, ".0f"),
    }


def _main_metric(run: Run, metric: str) -> str:
    applies = run.record.main_metric == metric and run.fault is None
    found = main_figure(run.result, metric) if applies else None
    return f"{found.value:.4g} {found.unit}" if found else "-"


def _tested_nodes(run: Run) -> str:
    """An acceptance's jobs differ only in their nodes."""
    nodes = run.result.nodes if run.result and is_acceptance_tag(run.record.tag) else []
    return f"on {some_nodes(nodes)}" if nodes else ""


def _note(run: Run) -> str:
    if run.result and run.fault is None:
        return _result_note(run.result)
    if run.failed:
        return f"invalid: {' '.join(str(run.fault).split())[:100]}"
    reason = run.status.reason
    return reason if reason and reason != "None" else ""


def _result_note(result: Result) -> str:
    """Return the most serious issue of a valid result."""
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


def _submitted(run: Run) -> str:
    return time.strftime("%Y-%m-%dT%H:%M", time.localtime(run.record.submitted_at))


def wait_and_show(runs: Sequence[Run], cluster: Cluster, as_json: bool) -> int:
    """Wait, show the outcomes, and return the exit code: 2 if any has no valid result."""
    try:
        BatchRunner(cluster, warn, ProgressListener[None]()).wait(runs)
    except KeyboardInterrupt:
        print_err("The jobs are still running. Use `llmb-run jobs wait` or `llmb-run jobs cancel`.")
        raise
    if as_json:
        print_jobs_json(runs)
    for run in runs:
        if run.failed:
            error(_describe_outcome(run))
        elif not as_json:
            print_out(_describe_outcome(run))
    return 2 if any(run.failed for run in runs) else 0


def print_jobs_json(runs: Sequence[Run]) -> None:
    """Print submitted jobs as a JSON list."""
    print_json([SubmittedJob.of(run) for run in runs])


def _describe_outcome(run: Run) -> str:
    """Describe a run's result, its state, or the likely cause of its failure."""
    job = f"{run.record.job_id}: {run.label}"
    state = run.status.state
    if run.result and run.fault is None:
        return result_block(f"job {job}", run.result, run.record.params)
    if not run.failed and state == COMPLETED:
        return f"Job {job} is {state}. Its log has no results that llmb-run can read."
    if not run.failed:
        return f"Job {job} is {state}."
    lines = [f"Job {job} is {state} and has no valid result: {str(run.fault).rstrip('.')}."]
    if cause := diagnose(run):
        lines.append(f"  Likely cause: {cause.summary}. {cause.advice}")
        lines += [f"    | {line}" for line in cause.lines]
    else:
        # A completed job did not crash, and the line above says why its result is invalid.
        if state != COMPLETED:
            lines.append(f"  Likely cause: {UNKNOWN.summary}. {UNKNOWN.advice}")
        if run.status.reason:
            lines.append(f"  Reason: {run.status.reason}")
    if run.result:
        lines += [f"  {finding.describe()}" for finding in run.result.findings]
    lines.append(f"  Log: {run.log}")
    return "\n".join(lines)

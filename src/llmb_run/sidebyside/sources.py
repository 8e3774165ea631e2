"""Reads an archive or a bundle: its cluster's name, its work, its facts and what is left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmb_run.accept.bundle import CHECKSUMS_FILE, EVIDENCE_FILE, judge_bundle
from llmb_run.accept.model import Acceptance
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.files import MB
from llmb_run.contract.text import first_few
from llmb_run.report.build import report_of, valid_runs
from llmb_run.report.documents.tables import left_out_reason
from llmb_run.report.filters import Filter
from llmb_run.report.model import LeftOutRun, Report
from llmb_run.report.selection import RunSelection
from llmb_run.runs.archive import archived_records, top_level_files
from llmb_run.runs.run import Run
from llmb_run.sidebyside.acceptances import summary_of, work_of_checks
from llmb_run.sidebyside.benchmarks import work_of_runs
from llmb_run.sidebyside.model import ComparedCluster
from llmb_run.sidebyside.work import DoneWork

_MAX_CHECKSUMS_BYTES = 1024 * MB


@dataclass(frozen=True)
class ClusterFile:
    """What one file holds. Its cluster's name may be empty, or the same as another's."""

    cluster: ComparedCluster
    work: list[DoneWork]
    without_result: list[LeftOutRun]
    # Of its runs and its acceptance. Two files that share one are not independent.
    ids: frozenset[str]


def read_file(
    number: int, path: Path, price: float | None, chosen: Filter, warn: Warn
) -> ClusterFile:
    """Read the file of the cluster in this place of the report."""
    if path.suffix.lower() == ".json":
        raise UserError(
            f"{path} is not an archive or a bundle. Make one with `llmb-run archive` or "
            "`llmb-run accept --bundle`."
        )
    warnings: list[str] = []
    acceptance = None
    if top_level_files(path, (CHECKSUMS_FILE, EVIDENCE_FILE), _MAX_CHECKSUMS_BYTES):
        acceptance = judge_bundle(path, peers_only=False, warn=warnings.append)
    with archived_records(path, warn) as records:
        if not (records.runs or records.damaged or acceptance):
            raise UserError(
                f"{path} has no run that this llmb-run recorded. If another launcher made it, "
                "unpack it into an install's `workloads`, and run `llmb-run jobs rebuild` and "
                "`llmb-run archive` there."
            )
        selection = RunSelection(records, chosen)
        report = report_of(selection)
        by_id = {run.record.id: run for run in selection.runs}
        work = [
            work_of_runs(number, item, valid_runs(by_id[name] for name in item.run_ids))
            for item in report.configurations
        ]
        left_out = list(_left_out(selection, report, has_acceptance=acceptance is not None))
    names = list(_recorded(selection.runs or records.runs, "cluster_name"))
    if acceptance is not None:
        work += work_of_checks(number, acceptance, records.runs)
        names = [acceptance.cluster] if acceptance.cluster else names
    if len(names) > 1:
        warnings.append(f"Its runs come from several clusters: {first_few(names)}.")
    run_ids = [name for item in report.configurations for name in item.run_ids]
    cluster = ComparedCluster(
        name=" + ".join(names),
        file=str(path),
        price=price,
        valid_runs=len(run_ids),
        acceptance=None if acceptance is None else summary_of(acceptance),
        facts=_facts(report, selection.runs, acceptance),
        left_out=left_out,
        warnings=[*warnings, *_warnings(report)],
    )
    ids = frozenset([*run_ids, *([] if acceptance is None else [acceptance.evidence_sha256])])
    return ClusterFile(cluster, work, [*report.invalid, *report.unfinished], ids)


def unique_names(clusters: Sequence[ComparedCluster]) -> list[str]:
    """Return each cluster's name. Its file's name, and then its number, tell equal ones apart."""
    stems = [Path(item.file).name.removesuffix(".zst").removesuffix(".tar") for item in clusters]
    counts = Counter(item.name for item in clusters)
    names = [
        f"{item.name} ({stem})" if item.name and counts[item.name] > 1 else item.name or stem
        for item, stem in zip(clusters, stems, strict=True)
    ]
    if len(set(names)) < len(names):
        return [f"{name} #{number}" for number, name in enumerate(names, 1)]
    return names


def _recorded(runs: Iterable[Run], name: str) -> Iterable[str]:
    """Return the distinct values that the runs' records have for a fact of their cluster."""
    infos = (run.record.settings.get("cluster_info") for run in runs)
    return dict.fromkeys(
        str(info[name]) for info in infos if isinstance(info, dict) and info.get(name)
    )


def _facts(report: Report, runs: Sequence[Run], acceptance: Acceptance | None) -> dict[str, str]:
    systems: list[Mapping[str, str | None]] = [
        {"gpu_type": item.gpu_type, "device": item.device, **item.versions, **item.environment}
        for item in report.configurations
    ]
    systems += [{"gpus_per_node": count} for count in _recorded(runs, "gpus_per_node")]
    if acceptance is not None:
        systems.append(acceptance.inventory)
    seen: dict[str, dict[str, None]] = {}
    for system in systems:
        for name, value in system.items():
            if value:
                seen.setdefault(name, {}).update(dict.fromkeys(value.split(" | ")))
    return {name: first_few(sorted(values), " | ") for name, values in seen.items()}


def _left_out(selection: RunSelection, report: Report, has_acceptance: bool) -> Iterator[str]:
    for run in (*report.invalid, *report.unfinished):
        yield f"Job {run.job_id or '-'} ({run.label}): {left_out_reason(run)}"
    for damage in selection.damaged():
        yield damage.message
    every_run = selection.chosen.with_acceptance().apply(selection.records.runs)
    if not has_acceptance and (count := len(every_run) - len(selection.runs)):
        yield f"{count} run(s) of `accept` or `tune`. To compare an acceptance, give its bundle."


def _warnings(report: Report) -> Iterator[str]:
    if faults := [item.message for item in report.findings if item.is_open_fault]:
        listed = first_few([text.rstrip(".") for text in dict.fromkeys(faults)], "; ", limit=3)
        yield f"Its runs found {len(faults)} fault(s), which its figures include: {listed}."
    for item in report.configurations:
        if item.outliers:
            jobs = first_few([str(job_id) for job_id in item.outliers])
            yield f"The mean of {item.label} includes an outlier: job {jobs}."
    stand_ins = (text for item in report.configurations for text in item.stand_ins)
    if listed := "; ".join(dict.fromkeys(stand_ins)):
        yield f"Some runs used stand-ins: {listed}."

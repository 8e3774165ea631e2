"""A report and its verdicts as rows of text, and as CSV, Markdown and JUnit."""

import csv
import io
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from llmb_run.contract.files import Json
from llmb_run.results.report import IDENTITY, METRICS, findings, label, rate_of

Table = tuple[list[str], list[list[str]]]


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def configuration_table(report: Json) -> Table:
    header = ["CONFIGURATION", "RUNS", "S/STEP", "TOKENS/S", "TFLOPS/DEVICE", "SPREAD", "95% CI"]
    rows = []
    for entry in report["configurations"]:
        means = {name: entry[name] and entry[name]["mean"] for name in METRICS}
        rate = entry[rate_of(entry)]
        notes = {
            "slow": entry["slow_nodes"],
            "outlier": entry["outliers"],
            "stand-in": entry["stand_ins"],
        }
        rows.append(
            [
                label(entry),
                str(len(entry["run_ids"])),
                *(number(means[n]) for n in ("step_time_s", "tokens_per_s", "tflops_per_device")),
                _percent(rate["stdev"] and rate["stdev"] / rate["mean"]),
                f"±{rate['ci95'][1] / rate['mean'] - 1:.1%}" if rate["ci95"] else "-",
                _percent(means["mfu"]),
                f"{means['peak_memory_gb']:.1f} GB" if means["peak_memory_gb"] else "-",
                _percent(entry["scaling_efficiency"]),
                ", ".join(name for name, found in notes.items() if found),
            ]
        )
    return [*header, "MFU", "MEMORY", "SCALING", "NOTE"], rows


def left_out_tables(report: Json) -> dict[str, Table]:
    titles = {"invalid": "Invalid runs, in no average", "unfinished": "Runs with no result yet"}
    return {
        title: (
            ["JOB", "CONFIGURATION", "STATE", "REASON"],
            [
                [run["job_id"] or "-", label(run), run["state"], " ".join(run["reason"].split())]
                for run in report[kind]
            ],
        )
        for kind, title in titles.items()
        if report[kind]
    }


def verdict_table(verdicts: Sequence[Json]) -> Table:
    header = [
        "CONFIGURATION",
        "VERDICT",
        "METRIC",
        "BASELINE",
        "CURRENT",
        "RATIO",
        "95% CI",
        "REASON",
    ]
    return header, [
        [
            label(verdict),
            verdict["verdict"].upper(),
            verdict["metric"] or "-",
            number(verdict["baseline"]),
            number(verdict["current"]),
            "-" if verdict["ratio"] is None else f"{verdict['ratio']:.3f}",
            "{:.3f}-{:.3f}".format(*verdict["interval"]) if verdict["interval"] else "-",
            " ".join((verdict["reason"] or "").split()),
        ]
        for verdict in verdicts
    ]


def changes(verdicts: Sequence[Json]) -> list[str]:
    texts = dict.fromkeys(text for verdict in verdicts for text in verdict["changes"])
    return [f"Changed since the baseline: {text}" for text in texts]


def remarks(verdicts: Sequence[Json]) -> list[str]:
    slow = sorted({node for verdict in verdicts for node in verdict["slow_nodes"]})
    return [*changes(verdicts), *[f"Slow nodes: --exclude {','.join(slow)}"] * bool(slow)]


def as_csv(report: Json) -> str:
    parts = ("mean", "stdev", "ci95_low", "ci95_high")
    lists = ("job_ids", "outliers", "slow_nodes", "stand_ins")
    columns = [*IDENTITY, "gpu_type", "configuration", "valid", "runs"]
    columns += [f"{metric}_{part}" for metric in METRICS for part in parts]
    text = io.StringIO()
    writer = csv.DictWriter(
        text, [*columns, "scaling_efficiency", *lists, "reason"], extrasaction="ignore"
    )
    writer.writeheader()
    rows = []
    for entry in report["configurations"]:
        row = entry | {name: "; ".join(entry[name]) for name in lists}
        for metric in (name for name in METRICS if entry[name]):
            own = [entry[metric]["mean"], entry[metric]["stdev"], *(entry[metric]["ci95"] or ())]
            row |= {f"{metric}_{part}": value for part, value in zip(parts, own, strict=False)}
        rows.append(row | {"valid": True, "runs": len(entry["run_ids"])})
    rows += [
        run | {"valid": False, "runs": 1, "job_ids": run["job_id"]} for run in report["invalid"]
    ]
    for row in rows:
        writer.writerow({k: _inert(v) for k, v in (row | {"configuration": label(row)}).items()})
    return text.getvalue()


def as_markdown(report: Json, verdicts: Sequence[Json]) -> str:
    tables = {"Against the baseline": verdict_table(verdicts)} if verdicts else {}
    tables |= {"Configurations": configuration_table(report), **left_out_tables(report)}
    lines = ["# Benchmark report", ""]
    lines += [f"- {_escaped(text)}" for text in (*findings(report), *changes(verdicts))]
    for title, (header, rows) in tables.items():
        cells = [header, ["---"] * len(header), *([_escaped(cell) for cell in row] for row in rows)]
        lines += ["", f"## {title}", "", *(f"| {' | '.join(row)} |" for row in cells)]
    return "\n".join(lines) + "\n"


def as_junit(verdicts: Sequence[Json]) -> str:
    """An inconclusive verdict is an error, not a skip, since it too fails the gate."""
    tags = {"fail": "failure", "inconclusive": "error"}
    counts = {
        f"{tag}s": str(sum(v["verdict"] == word for v in verdicts)) for word, tag in tags.items()
    }
    suite = ElementTree.Element("testsuite", counts, name="llmb-run", tests=str(len(verdicts)))
    for verdict, row in zip(verdicts, verdict_table(verdicts)[1], strict=True):
        case = ElementTree.SubElement(suite, "testcase", classname=verdict["workload"], name=row[0])
        if verdict["verdict"] in tags:
            ElementTree.SubElement(case, tags[verdict["verdict"]], message=verdict["reason"])
        said = ["  ".join(row[1:-1]), *remarks([verdict])]
        ElementTree.SubElement(case, "system-out").text = "\n".join(said)
    ElementTree.indent(suite)
    text = (
        '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(suite, "unicode") + "\n"
    )
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]", "\ufffd", text)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula else value


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))

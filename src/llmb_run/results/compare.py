"""Judging runs against a baseline."""

import math
from collections.abc import Sequence
from typing import Any

from llmb_run.contract.files import Json
from llmb_run.contract.params.schema import core_default
from llmb_run.results.baseline import JUDGED, Baseline, Reference
from llmb_run.results.intervals import Estimate, ratio_interval, repeats_needed
from llmb_run.results.report import BUS, IDENTITY, build_report, grouped
from llmb_run.runs.run import Run
from llmb_run.runs.state import CANCELLED

PASS, FAIL, INCONCLUSIVE = "pass", "fail", "inconclusive"
_WORST_FIRST = (FAIL, INCONCLUSIVE, PASS)


def compare(
    runs: Sequence[Run], baseline: Baseline, threshold: float
) -> tuple[list[Json], list[Json]]:
    """A verdict for each configuration, and the current ones that the baseline does not cover."""
    references = baseline.configurations
    own = {id_ for reference in references for id_ in reference.run_ids}
    own |= {entry.get("run_id", "") for entry in baseline.invalid}
    covered = {_identity(reference) for reference in references}
    # The baseline's own runs would water down a regression, so they count only if they are all.
    newer = [run for run in runs if run.record.id not in own]
    any_newer = any(_identity(run.record) in covered for run in newer)
    report = build_report(newer if any_newer else runs)
    report["invalid"] = [entry for entry in report["invalid"] if entry["run_id"] not in own]
    failures = [entry for entry in report["invalid"] if entry["state"] != CANCELLED]

    verdicts, judged = [], set[int]()
    for reference in references:
        candidates = _of_identity(report["configurations"], reference)
        like, failed = (
            _like(candidates, reference, references),
            _like(failures, reference, references),
        )
        judged |= {id(entry) for entry in (*like, *failed)}
        found = [_judge(entry, reference, threshold) for entry in like]
        for verdict in found or [_absent(reference, candidates, report, runs)]:
            verdicts.append(verdict | (_failure(failed) if failed else {}))
    others = [entry for entry in failures if id(entry) not in judged]
    for group in grouped(others, lambda entry: repr([entry[n] for n in (*IDENTITY, "params")])):
        verdicts.append(_verdict(group[0], FAIL, None) | _failure(group))
    return verdicts, [entry for entry in report["configurations"] if id(entry) not in judged]


def _identity(holder: object) -> tuple[Any, ...]:
    return tuple(getattr(holder, name) for name in IDENTITY)


def _of_identity(entries: Sequence[Json], reference: Reference) -> list[Json]:
    return [e for e in entries if tuple(e[name] for name in IDENTITY) == _identity(reference)]


def _like(
    entries: Sequence[Json], reference: Reference, references: Sequence[Reference]
) -> list[Json]:
    """Other variables or devices are what is being tried, unless another reference has them."""

    def fits_exactly(entry: Json, other: Reference) -> bool:
        same_setting = entry["env"] == other.env and other.gpu_type in (None, entry["gpu_type"])
        return same_setting and bool(_of_identity([entry], other)) and not _unlike(entry, other)

    return [
        entry
        for entry in _of_identity(entries, reference)
        if not _unlike(entry, reference)
        and (fits_exactly(entry, reference) or not any(fits_exactly(entry, r) for r in references))
    ]


def _unlike(entry: Json, reference: Reference) -> list[str]:
    # A parameter that a later release added is compared only if the user set it.
    names = {*reference.params, *(entry["overrides"] if reference.run_ids else ())}
    if reference.params.get("gradient_checkpointing"):
        names.discard("recompute_layers")  # all of them, which an older record does not count
    before = {name: reference.params.get(name, core_default(name)) for name in names}
    now = {name: entry["params"].get(name, core_default(name)) for name in names}
    before["proxy"], now["proxy"] = reference.proxy, entry["proxy"]
    for name in ("stand_ins", "flops_convention"):
        if getattr(reference, name) is not None and name in entry:
            before[name], now[name] = getattr(reference, name), entry[name]
    return _differences(before, now)


def _differences(before: Json, now: Json) -> list[str]:
    return [
        f"{name}: {before.get(name, 'unset')} -> {now.get(name, 'unset')}"
        for name in sorted({*before, *now})
        if before.get(name) != now.get(name)
    ]


def _judge(entry: Json, reference: Reference, threshold: float) -> Json:
    shared = [name for name in JUDGED if entry[name] and getattr(reference, name)]
    if not shared:
        return _verdict(entry, INCONCLUSIVE, "the runs have none of the baseline's metrics")
    names = dict.fromkeys([shared[0], *[BUS] * (BUS in shared)])
    worst = min(
        (_by_metric(name, entry, reference, threshold) for name in names),
        key=lambda verdict: _WORST_FIRST.index(verdict["verdict"]),
    )
    before = {"device": reference.device, **reference.versions, **reference.environment}
    now = {"device": entry["device"], **entry["versions"], **entry["environment"]}
    changes = _differences(before, now) if reference.run_ids else []
    return worst | {
        "changes": changes,
        "slow_nodes": entry["slow_nodes"],
        "job_ids": entry["job_ids"],
    }


def _by_metric(name: str, entry: Json, reference: Reference, threshold: float) -> Json:
    figure = getattr(reference, name).model_dump()
    current = _estimate(name, entry[name], entry["step_spread"], entry["timed_steps"])
    base = _estimate(name, figure, reference.step_spread, reference.timed_steps)
    ratio = current.mean / base.mean
    low, high = ratio_interval(current, base)
    if set(entry["run_ids"]) == set(reference.run_ids):
        low = high = ratio = 1.0 if math.isclose(ratio, 1) else ratio  # no sampling between them
    word = PASS if low >= threshold else FAIL if high < threshold else INCONCLUSIVE
    needed = repeats_needed(current, base, threshold) if word == INCONCLUSIVE else None
    needed = needed and max(needed, entry[name]["n"] + 1)
    reasons = {
        PASS: None,
        FAIL: f"{ratio:.1%} of the baseline, below the threshold of {threshold:.1%}",
        INCONCLUSIVE: f"the interval spans the threshold; run about {needed} repeats on each side"
        if needed
        else "too close to the threshold for any practical number of repeats",
    }
    return _verdict(entry, word, reasons[word]) | {
        "metric": name,
        "baseline": figure["mean"],
        "current": entry[name]["mean"],
        "ratio": ratio,
        "interval": [low, high],
        "repeats_needed": needed,
    }


def _estimate(name: str, figure: Json, step_spread: float | None, steps: int) -> Estimate:
    """As a speed, so that more is better."""
    mean = 1 / figure["mean"] if name == "step_time_s" else figure["mean"]
    if figure["n"] > 1 and figure["stdev"] is not None:
        return Estimate(mean, figure["stdev"] / figure["mean"], figure["n"])
    return Estimate(mean, step_spread or 0, max(steps, 2))


def _absent(
    reference: Reference, unlike: Sequence[Json], report: Json, runs: Sequence[Run]
) -> Json:
    entry = reference.model_dump()
    if _of_identity(report["unfinished"], reference):
        return _verdict(entry, INCONCLUSIVE, "its runs have no result yet")
    if differences := [own for other in unlike if (own := _unlike(other, reference))]:
        closest = min(differences, key=len)
        told = "; ".join(closest)
        return _verdict(entry, INCONCLUSIVE, f"not compared, as the work differs ({told})")
    if any(run.record.id in reference.run_ids for run in runs):
        return _verdict(entry, INCONCLUSIVE, "not run again since the baseline, as others were")
    return _verdict(entry, FAIL, "missing: there is no valid run of it")


def _failure(failed: Sequence[Json]) -> Json:
    last = failed[-1]
    reason = f"{len(failed)} run(s) failed; job {last['job_id']}: {last['reason']}"
    return {"verdict": FAIL, "reason": reason}


def _verdict(entry: Json, word: str, reason: str | None) -> Json:
    return {
        **{name: entry[name] for name in (*IDENTITY, "overrides", "env")},
        "verdict": word,
        "reason": reason,
        **dict.fromkeys(("metric", "baseline", "current", "ratio", "interval", "repeats_needed")),
        **{name: [] for name in ("changes", "slow_nodes", "job_ids")},
    }

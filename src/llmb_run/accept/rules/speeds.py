"""Turns measured speeds into samples, by holding each to every limit that it has."""

import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from llmb_run.accept.evidence import SITE, ExpectedValue, JobEvidence, Rules, StageRun
from llmb_run.accept.model import JudgedCheck
from llmb_run.accept.rules import references
from llmb_run.accept.rules.assessment import Assessment, found, scope_of
from llmb_run.accept.rules.requirements import Sample
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import Labels, Measurement
from llmb_run.report.faults import CLUSTER, AcceptFinding, Scope, Subject
from llmb_run.topology.criteria import CRITERIA, Criterion
from llmb_run.topology.hostlist import some_nodes
from llmb_run.topology.peers import Limit, limit_of

PEERS = "its peers"
# The labels that say where a value was measured. All others say how.
_PLACES = ("node", "device", "rail", "peer")
# The largest change in the partners' speed that a repeated measurement is corrected for. GPUs vary
# by 1 to 2% with the time of day. A CPU may have to share its core.
_MAX_DRIFT = 1.03
_MAX_CPU_DRIFT = 1.25
# A smoke test is too short for the usual tolerance.
_SMOKE_WIDENING = 2


class Reading(NamedTuple):
    """One measurement, and where it comes from."""

    subject: Subject
    measurement: Measurement
    run: StageRun
    job: JobEvidence
    # Its peers' value at that time, if its job has measured that.
    usual: float | None = None


# Gives the limits that follow from a reading's hardware, or from other measurements.
Derive = Callable[[Reading], Iterable[ExpectedValue | None]]
Judged = tuple[Reading, Sample | None]


def readings_of(assessment: Assessment, checks: Iterable[str]) -> list[Reading]:
    """Return all of a stage's measurements of these checks, however their jobs ended."""
    wanted = set(checks)
    return [
        Reading(_subject_of(item.labels), item, run, job)
        for run, job in assessment.jobs()
        for item in job.measurements
        if item.name in wanted
    ]


def add_speeds(assessment: Assessment, readings: Sequence[Reading], derive: Derive) -> None:
    for reading, sample in judged(assessment, readings, derive):
        if sample:
            assessment.add(reading.measurement.name, reading.subject, sample)


def judged(assessment: Assessment, readings: Sequence[Reading], derive: Derive) -> Iterator[Judged]:
    """Yield each reading with its sample, or with None if it has no limit.

    Peers have the same check, method and device. Each check is judged before the next, which may
    derive its limit from it.
    """
    names = assessment.known.device_names
    any_device = next(iter(names.values()), "unknown")

    def device_of(reading: Reading) -> str:
        return names.get(reading.subject.name, any_device)

    def peer_group(reading: Reading) -> Hashable:
        return reading.measurement.name, device_of(reading), *method_of(reading.measurement).items()

    order = {check: place for place, check in enumerate(CRITERIA)}
    for group in sorted(grouped(readings, peer_group), key=lambda g: order[g[0].measurement.name]):
        yield from _PeerGroup(assessment, group, device_of(group[0]), derive).judged()


def method_of(measurement: Measurement) -> Labels:
    return {name: value for name, value in measurement.labels.items() if name not in _PLACES}


def speed_of(value: float, criterion: Criterion) -> float:
    """Convert a value to a scale where higher is better, or back."""
    return value if criterion.better == "higher" or not value else 1 / value


def floor_of(reference: ExpectedValue, criterion: Criterion) -> float:
    """Return the lowest speed that a reference allows."""
    return speed_of(reference.value, criterion) * (1 - reference.tolerance)


def limit_value(speed: float, criterion: Criterion) -> float | None:
    return speed_of(speed, criterion) if speed > 0 else None


def slow_finding(
    check: str, subject: Subject, value: float, expected: float, floor: float, source: str
) -> AcceptFinding:
    criterion = CRITERIA[check]
    place = " and ".join(subject.nodes) if subject.kind == "pair" else subject.label
    against = source if source == PEERS else f"the reference ({source})"
    message = f"{criterion.title} is at {value / expected:.0%} of {against}."
    finding = found(
        "slow",
        criterion.part,
        subject,
        check,
        f"{place}: {message}" if place else message,
        criterion.action,
    )
    return replace(
        finding,
        measured=value,
        expected=expected,
        unit=criterion.unit,
        limit=limit_value(floor, criterion),
        limit_source=source,
    )


def conditions_text(conditions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in conditions.items())


def max_drift(criterion: Criterion, rules: Rules) -> float:
    return criterion.drift or (_MAX_CPU_DRIFT if rules.on_cpu else _MAX_DRIFT)


def needed_later(floor: float, speed: float, drift: float) -> float:
    """Return the speed that clears a failure against peers, who may be slower on another day."""
    return max(floor / drift, min(floor, speed * (1 + (drift - 1) / 3)))


def note_lower_expectation(
    assessment: Assessment, check: str, replaced: Iterable[ExpectedValue | None], device: str = ""
) -> None:
    """Record it if the site's figure for a check allows less than one that it replaces."""
    criterion = CRITERIA[check]
    if agreed := assessment.rules.for_device(device).expect.get(check):
        for usual in filter(None, replaced):
            if floor_of(agreed, criterion) < floor_of(usual, criterion):
                text = f"{check} ({agreed.value:g} {criterion.unit}, not {usual.value:.4g})"
                assessment.lowered.setdefault(check, text)


def record_check(
    assessment: Assessment,
    measurements: Sequence[Measurement],
    device: str,
    peers: Limit | None,
    applied: Sequence[ExpectedValue],
) -> None:
    """Add a check to the report. If it needs a reference and has none, prevent a pass."""
    check = measurements[0].name
    criterion = CRITERIA[check]
    rules = assessment.rules
    speeds = [speed_of(item.value, criterion) for item in measurements]
    typical = speed_of(peers.typical if peers else statistics.median(speeds), criterion)
    reference = max(applied, key=lambda item: floor_of(item, criterion), default=None)
    has_reference = any(references.is_independent(item, rules, check) for item in applied)
    assessment.measurements += measurements
    assessment.checks.append(
        JudgedCheck(
            check=check,
            title=criterion.title,
            device=device,
            labels=method_of(measurements[0]),
            unit=criterion.unit,
            count=len(speeds),
            typical=typical,
            lowest=speed_of(min(speeds), criterion),
            spread=peers.spread if peers else None,
            tolerance=peers.tolerance if peers else None,
            peer_limit=limit_value(peers.floor, criterion) if peers else None,
            reference=reference,
            reference_limit=limit_value(floor_of(reference, criterion), criterion)
            if reference
            else None,
            has_reference=has_reference,
        )
    )
    if has_reference or not criterion.needs_reference:
        return
    figure = f"{criterion.title} ({typical:.4g} {criterion.unit})"
    if peers is None:
        assessment.obstacles.append(
            f"{figure} has no peers and no reference value. Set {SITE}.{check}."
        )
    elif rules.peers_only:
        assessment.peers_only.append(check)
    else:
        assessment.obstacles.append(
            f"{figure} has no reference value, so a uniformly slow cluster would pass. "
            f"Set {SITE}.{check} in the config, or give --peers-only."
        )


class _PeerGroup:
    """The readings of one check that can be compared with each other, oldest first."""

    def __init__(
        self, assessment: Assessment, readings: Sequence[Reading], device: str, derive: Derive
    ) -> None:
        self._assessment = assessment
        self._rules = assessment.rules.for_device(device)
        self._readings = readings
        self._device = device
        self._derive = derive
        self._check = readings[0].measurement.name
        self._criterion = CRITERIA[self._check]
        self._method = method_of(readings[0].measurement)
        self._common = references.of_check(self._check, device, self._method, self._rules)
        self._is_agreed = any(item.source == SITE for item in self._common)
        self._drifts: dict[int, float] = {}
        self._scopes: dict[int, Scope] = {}
        self._peers = self._peer_limit()
        note_lower_expectation(
            assessment, self._check, [references.published(self._check, device, None)], device
        )

    def judged(self) -> Iterator[Judged]:
        assessment = self._assessment
        figures = assessment.known.figures.setdefault(self._check, {})
        shown: dict[Subject, Reading] = {}
        applied = self._common
        excused = []
        for reading in self._readings:
            applied = self._references(reading)
            sample = self._sample(reading, applied)
            value = figures[reading.subject] = reading.measurement.value
            # The report shows each part's worst value in its last attempt.
            before = shown.get(reading.subject)
            if (
                not before
                or before.run.attempt < reading.run.attempt
                or self._is_worse(value, before)
            ):
                shown[reading.subject] = reading
            if sample is None:
                self._note_no_limit(reading)
            elif (
                sample.grade == "good" and self._peers and self._speed(reading) < self._peers.floor
            ):
                excused.append(reading)
            yield reading, sample
        measurements = [reading.measurement for reading in shown.values()]
        record_check(assessment, measurements, self._device, self._peers, applied)
        if excused:
            loss = 1 - min(map(self._drift_at, excused))
            nodes = some_nodes({node for reading in excused for node in reading.subject.nodes})
            assessment.remarks.append(
                f"{self._criterion.title} on {nodes} is below the peers' limit, but passed because "
                f"the healthy nodes retested with it also ran up to {loss:.0%} slower than before."
            )

    def _speed(self, reading: Reading) -> float:
        return speed_of(reading.measurement.value, self._criterion)

    def _is_worse(self, value: float, than: Reading) -> bool:
        return speed_of(value, self._criterion) < self._speed(than)

    def _peer_limit(self) -> Limit | None:
        """Return the limit from each part's first value, and find each later run's drift."""
        first: dict[Subject, float] = {}
        for of_run in grouped(self._readings, lambda reading: id(reading.run)):
            drift = self._drifts[id(of_run[0].run)] = self._drift(of_run, first)
            for reading in of_run:
                first.setdefault(reading.subject, self._speed(reading) / drift)
        return self._limit_among(list(first.values()))

    def _drift(self, of_run: Sequence[Reading], first: Mapping[Subject, float]) -> float:
        """Return how fast a run's partners were, as a multiple of their first values."""
        partners = set(of_run[0].run.partners)
        limit = self._limit_among(list(first.values())) if partners else None
        # A partner that was slow at first has recovered, which says nothing about the others.
        floor = limit.floor if limit else 0
        ratios = [
            self._speed(reading) / first[reading.subject]
            for reading in of_run
            if reading.subject.name in partners and first.get(reading.subject, 0) > floor
        ]
        most = max_drift(self._criterion, self._rules)
        return min(max(statistics.median(ratios or [1]), 1 / most), most)

    def _drift_at(self, reading: Reading) -> float:
        if reading.usual and self._peers:
            # The job's figure may be that of another kind of node, which is faster.
            return min(speed_of(reading.usual, self._criterion) / self._peers.typical, 1)
        return self._drifts[id(reading.run)]

    def _limit_among(self, speeds: Sequence[float]) -> Limit | None:
        least = self._criterion.min_tolerance(self._rules.on_cpu)
        if not least or len(speeds) < 2:
            return None
        # The storage stage's checks, which drift, are not shortened.
        if self._assessment.evidence.level == "smoke" and not self._criterion.drift:
            least = max(least, min(_SMOKE_WIDENING * least, 0.5))
        return limit_of(speeds, least, self._rules.tolerance.get(self._check))

    def _references(self, reading: Reading) -> list[ExpectedValue]:
        derived = [item for item in self._derive(reading) if item]
        if not derived:
            return self._common
        if self._check in self._rules.expect:
            note_lower_expectation(self._assessment, self._check, derived, self._device)
            return self._common
        return [
            *self._common,
            *(references.widened(item, self._check, self._rules) for item in derived),
        ]

    def _sample(self, reading: Reading, applied: Sequence[ExpectedValue]) -> Sample | None:
        peers = self._peers
        if not peers and not applied:
            return None
        run, job = reading.run, reading.job
        if id(job) not in self._scopes:
            together = (job.finished or job.nodes) if reading.subject == CLUSTER else ()
            self._scopes[id(job)] = scope_of(job, self._criterion.sizes, together)
        scope = self._scopes[id(job)]
        speed = self._speed(reading)
        drift = self._drift_at(reading)
        value = reading.measurement.value
        criterion = self._criterion
        broken = [item for item in applied if speed < floor_of(item, criterion)]
        if peers and speed < peers.floor * drift:
            expected = speed_of(peers.typical * drift, criterion)
            finding = slow_finding(
                self._check, reading.subject, value, expected, peers.floor * drift, PEERS
            )
            scale = 1 if reading.usual else drift
            most = max_drift(criterion, self._rules)
            needed = needed_later(peers.floor * drift / scale, speed / scale, most)
        elif broken:
            item = max(broken, key=lambda item: floor_of(item, criterion))
            needed = floor_of(item, criterion)
            finding = slow_finding(
                self._check, reading.subject, value, item.value, needed, item.source
            )
        else:
            # Of the two, whichever a limit may have been set on. A job's own figure corrects
            # nothing here, since it comes from nodes that may all be slow.
            best = speed if reading.usual else max(speed, speed / drift)
            return Sample("good", run.attempt, job, scope, speed=best, is_agreed=self._is_agreed)
        finding = replace(
            finding,
            message=finding.message + self._telemetry(reading),
            partners=job.finished if reading.subject == CLUSTER else run.partners,
        )
        is_from_peers = finding.limit_source == PEERS
        return Sample("bad", run.attempt, job, scope, finding, speed, needed, is_from_peers)

    def _note_no_limit(self, reading: Reading) -> None:
        assessment = self._assessment
        criterion = self._criterion
        if not criterion.needs_limit:
            assessment.waive(self._check, reading.subject)
        elif self._rules.peers_only and not criterion.needs_reference:
            assessment.waive(self._check, reading.subject)
            assessment.peers_only.append(self._check)
        else:
            fix = f"set {SITE}.{self._check}"
            if not criterion.needs_reference:
                fix += ", or give --peers-only"
            reason = f"{self._check} has no peers and no reference value; {fix}"
            assessment.excuse(self._check, reading.subject, reason)

    def _telemetry(self, reading: Reading) -> str:
        subject = reading.subject
        for note in reading.job.notes:
            if (note.topic, note.node, note.device or "") == (
                self._check,
                subject.name,
                subject.unit,
            ):
                return f" During the test: {conditions_text(note.facts)}."
        return ""


def _subject_of(labels: Labels) -> Subject:
    if "peer" in labels:
        return Subject.pair(str(labels["node"]), str(labels["peer"]))
    if "node" in labels:
        unit = labels.get("device") or labels.get("path", "")
        return Subject("node", str(labels["node"]), str(unit))
    return Subject("cluster", str(labels.get("path", "")))

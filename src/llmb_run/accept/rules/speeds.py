"""Compares the speed of each device and node with its peers and with reference values."""

import statistics
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from llmb_run.accept.evidence import Rules, StageRun
from llmb_run.accept.model import Conclusions, JudgedCheck
from llmb_run.accept.references import ExpectedValue, published
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import Measurement, Note
from llmb_run.topology.criteria import BURN_IN, CRITERIA, MATMUL
from llmb_run.topology.hostlist import some_nodes
from llmb_run.topology.peers import Limit, limit_of

# The labels that say where a value was measured. All others say how.
_PLACES = ("node", "device", "rail")
# The largest change in the partners' speed that a repeated measurement is corrected for.
_MAX_DRIFT = 1.25
# The check, the node and the device.
_Place = tuple[str, str, str | None]


@dataclass(frozen=True)
class Reading:
    """The measurement that counts for one part."""

    measurement: Measurement
    attempt: int = 0
    # The telemetry recorded during the measurement.
    conditions: Mapping[str, str] | None = None
    # Its partners' speed when the peers were measured, divided by their speed in this test.
    drift: float = 1
    times_measured: int = 1

    @property
    def node(self) -> str:
        return str(self.measurement.labels["node"])

    @property
    def place(self) -> str:
        labels = self.measurement.labels
        if "rail" in labels:
            return f"{self.node} rail {labels['rail']}"
        return f"{self.node} {labels.get('device', '')}".strip()

    @property
    def comparable(self) -> float:
        return self.measurement.value * self.drift


def readings_of(runs: Sequence[StageRun]) -> list[Reading]:
    """Return each part's best value in its last attempt, since noise only makes a part slower."""
    readings: dict[_Place, Reading] = {}
    for run in runs:
        measured = dict(_measured(run))
        subjects = set(run.subjects)
        drifts: dict[str, list[float]] = {}
        for place, reading in measured.items():
            if place[1] not in subjects and place in readings and reading.comparable:
                drifts.setdefault(place[0], []).append(
                    readings[place].comparable / reading.comparable
                )
        drift_of = {
            check: min(max(statistics.median(values), 1 / _MAX_DRIFT), _MAX_DRIFT)
            for check, values in drifts.items()
        }
        for place, reading in measured.items():
            earlier = readings.get(place)
            if earlier and place[1] not in subjects:
                continue
            if place[0] in drift_of:
                reading = replace(reading, drift=drift_of[place[0]])
            if earlier and earlier.attempt == run.attempt:
                best = max(earlier, reading, key=lambda item: item.comparable)
                reading = replace(best, times_measured=earlier.times_measured + 1)
            readings[place] = reading
    return list(readings.values())


def judge_speeds(
    readings: Sequence[Reading], device_names: Mapping[str, str], rules: Rules, found: Conclusions
) -> None:
    """Flag slow parts. Peers have the same check, the same method and the same device name."""

    def peer_group(reading: Reading) -> Hashable:
        method = [item for item in reading.measurement.labels.items() if item[0] not in _PLACES]
        return reading.measurement.name, device_names.get(reading.node), *method

    for group in grouped(readings, peer_group):
        first = group[0].measurement
        device_name = device_names.get(group[0].node, "unknown")
        least = CRITERIA[first.name].min_tolerance(rules.on_cpu)
        limit = None
        if least and len(group) > 1:
            rates = [reading.comparable for reading in group]
            limit = limit_of(rates, least, rules.tolerance.get(first.name))
        check = first.name
        if check == BURN_IN and check not in rules.expect:
            check = MATMUL  # the same work, for longer
        reference = rules.expect.get(check) or published(check, device_name, first.labels)
        slow = [reading for reading in group if limit and reading.comparable < limit.floor]
        for reading in slow:
            assert limit is not None
            _flag_slow(reading, limit.typical / reading.drift, "its peers", found)
        slow_places = {reading.place for reading in slow}
        others = [reading for reading in group if reading.place not in slow_places]
        if limit:
            _remark_on_drift(others, limit, found)
        record_check(group, device_name, limit, reference, rules, found)
        if reference:
            judge_by_reference(others, reference, found)


def record_check(
    readings: Sequence[Reading],
    device_name: str,
    limit: Limit | None,
    reference: ExpectedValue | None,
    rules: Rules,
    found: Conclusions,
) -> None:
    """Record a check and its figures. If it needs a reference and has none, block a pass."""
    check = readings[0].measurement.name
    criterion = CRITERIA[check]
    values = [reading.measurement.value for reading in readings]
    typical = limit.typical if limit else statistics.median(values)
    found.measurements += [reading.measurement for reading in readings]
    found.checks.append(
        JudgedCheck(
            check=check,
            device=device_name,
            unit=criterion.unit,
            count=len(values),
            typical=typical,
            lowest=min(values),
            spread=limit.spread if limit else None,
            tolerance=limit.tolerance if limit else None,
            reference=reference,
        )
    )
    if reference or not criterion.needs_reference:
        return
    figure = f"{criterion.title} ({typical:.4g} {criterion.unit})"
    setting = f"acceptance.expect.{check}"
    if limit is None:
        found.obstacles.append(f"{figure} has no peers and no reference value. Set {setting}.")
    elif not rules.peers_only:
        found.obstacles.append(
            f"{figure} has no reference value, so a uniformly slow cluster would pass. "
            f"Set {setting} in the config, or give --peers-only."
        )


def judge_by_reference(
    readings: Sequence[Reading], reference: ExpectedValue, found: Conclusions
) -> None:
    """Flag the parts below the reference. If most are, report one finding for a common cause."""
    slow = [reading for reading in readings if reading.measurement.value < reference.floor]
    if len(slow) < 2 or 2 * len(slow) <= len(readings):
        for reading in slow:
            _flag_slow(reading, reference.value, f"the reference ({reference.source})", found)
        return
    check = slow[0].measurement.name
    criterion = CRITERIA[check]
    median = statistics.median(reading.measurement.value for reading in slow)
    nodes = list(dict.fromkeys(reading.node for reading in slow))
    if criterion.part == "storage":
        found.failed_stages.add("nodes")
    message = (
        f"{criterion.title} is at {median / reference.value:.0%} of the reference "
        f"({reference.source}) across {some_nodes(nodes)}.{_telemetry(slow[0])}"
    )
    action = (
        "Look for a common cause, such as a power limit, a driver or a setting. If this is the "
        f"speed that was ordered, set acceptance.expect.{check}."
    )
    blamed = [] if criterion.part == "storage" else nodes
    found.flag_slow(check, blamed, message, median, reference.value, action)


def conditions_text(conditions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in conditions.items())


def _measured(run: StageRun) -> Iterator[tuple[_Place, Reading]]:
    for job in run.jobs:
        finished = set(job.finished)
        notes = {(note.topic, note.node, note.device): note for note in job.notes}
        for item in job.measurements:
            node = str(item.labels.get("node"))
            if item.name in CRITERIA and node in finished:
                device = item.labels.get("device")
                place = (item.name, node, None if device is None else str(device))
                note: Note | None = notes.get(place)
                yield place, Reading(item, run.attempt, note.facts if note else None)


def _flag_slow(reading: Reading, expected: float, against: str, found: Conclusions) -> None:
    item = reading.measurement
    criterion = CRITERIA[item.name]
    message = f"{reading.place}: {criterion.title} is at {item.value / expected:.0%} of {against}"
    if reading.times_measured > 1:
        message += f" (best of {reading.times_measured} runs)"
    message += f".{_telemetry(reading)}"
    found.flag_slow(item.name, [reading.node], message, item.value, expected)


def _remark_on_drift(healthy: Sequence[Reading], limit: Limit, found: Conclusions) -> None:
    """Explain why a figure that the report shows below the limit is not a fault."""
    excused = [reading for reading in healthy if reading.measurement.value < limit.floor]
    if excused:
        title = CRITERIA[excused[0].measurement.name].title
        nodes = list(dict.fromkeys(reading.node for reading in excused))
        partners_loss = 1 - 1 / max(reading.drift for reading in excused)
        found.remarks.append(
            f"{title} on {some_nodes(nodes)} is below the peers' limit, but passed because the "
            f"healthy nodes retested with it also ran up to {partners_loss:.0%} slower than before."
        )


def _telemetry(reading: Reading) -> str:
    if not reading.conditions:
        return ""
    return f" During the test on {reading.place}: {conditions_text(reading.conditions)}."

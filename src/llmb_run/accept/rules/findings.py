"""Turns faults into the findings that a person reads: one for each part, or for a common cause."""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from llmb_run.accept.rules.assessment import COMPLETION, Assessment, Known
from llmb_run.accept.rules.speeds import PEERS
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import UUID, FaultKind
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.report.faults import AcceptFinding, Fault
from llmb_run.topology.criteria import CRITERIA, NODE_ALL_REDUCE, TRAINING
from llmb_run.topology.hostlist import in_order, some_nodes

# A faulty device slows these checks too, so on its node they are symptoms, not separate faults.
_DEVICE_SYMPTOMS = (NODE_ALL_REDUCE, "storage_write", "storage_read", TRAINING)
# A part's finding is led by the first of these kinds that it has, since that explains the others.
_KINDS: tuple[FaultKind, ...] = (
    "wrong_answer",
    "setting",
    "unsteady",
    "mismatch",
    "unreachable",
    "error",
    "slow",
)
_MAX_SYMPTOMS = 4
_MAX_PARTNERS = 32


def distinct(faults: Sequence[Fault]) -> list[Fault]:
    """Of one requirement's faults that say the same and take the same to clear, keep the last."""
    if len(faults) == 1:
        return list(faults)
    same = grouped(
        faults,
        lambda fault: (
            fault.acceptance,
            fault.nodes,
            *fault.sizes.values(),
            fault.is_doubt,
            fault.finding.kind,
            fault.is_from_peers,
            fault.finding.message if fault.check == COMPLETION else None,
        ),
    )
    return [
        replace(
            group[-1],
            runs=max(fault.runs for fault in group),
            speed=max(filter(None, (fault.speed for fault in group)), default=None),
        )
        for group in same
    ]


def with_hardware(fault: Fault, known: Known) -> Fault:
    """Add the ids that the part had at the time."""
    finding = fault.finding
    if fault.acceptance or not fault.subject.nodes:
        return fault
    hardware = dict(finding.hardware)
    for node in fault.subject.nodes:
        hardware |= _ids_of(node, _device_in(finding), fault.time, known)
        if fault.check == PAIR_BANDWIDTH:
            hardware |= _ids_of(node, fault.subject.unit, fault.time, known)
    partners = in_order(finding.partners)[:_MAX_PARTNERS]
    return replace(fault, finding=replace(finding, hardware=hardware, partners=partners))


def _ids_of(node: str, part: str | None, time: float, known: Known) -> dict[str, str]:
    seen = known.ids.get((node, part), [(0, {})])
    ids = next((ids for read_at, ids in reversed(seen) if read_at <= time), seen[0][1])
    return {" ".join(filter(None, (node, part, name))): value for name, value in ids.items()}


def of_faults(faults: Sequence[Fault], counts: Mapping[str, int]) -> list[AcceptFinding]:
    """Return the findings for these faults. `counts` has each check's number of requirements."""
    findings: list[AcceptFinding] = []
    for of_requirement in grouped(faults, lambda fault: (fault.stage, fault.check, fault.subject)):
        own = [fault for fault in of_requirement if not fault.acceptance]
        shown = own or of_requirement
        # A job may report several faults of one node. Of each, show what the last job said.
        for same_fault in grouped(
            shown, lambda fault: (fault.finding.check, _device_in(fault.finding))
        ):
            last = same_fault[-1]
            of_last = [fault for fault in same_fault if fault.time == last.time]
            findings += map(_with_origin, of_last if last.check == COMPLETION else [last])
    merged = []
    for same in grouped(
        findings, lambda item: (item.check, item.kind, item.limit_source in (None, PEERS))
    ):
        first = same[0]
        is_by_reference = first.kind == "slow" and first.limit_source not in (None, PEERS)
        if is_by_reference and first.nodes and len(same) > max(counts.get(first.check, 0) / 2, 1):
            merged.append(_common_cause(same))
        else:
            merged += same
    return _each_part_once(merged)


def doubt_text(fault: Fault) -> str:
    """Say why a part has neither passed nor failed."""
    finding = fault.finding
    if not fault.is_doubt:
        return f"the path between {' and '.join(fault.subject.nodes)} failed {finding.check}"
    if (
        finding.measured is None
        or finding.check not in CRITERIA
        or not finding.message.endswith(".")
    ):
        return finding.message
    subject = "Its" if fault.subject.kind == "cluster" else "its"
    return f"{subject} {finding.check} was slow once, and no longer test has refuted that"


def past_wrong_answers(
    faults: Sequence[Fault], still_open: Sequence[Fault], known: Known
) -> Iterator[AcceptFinding]:
    """Yield a warning for each wrong answer that a retest has cleared. It may come back."""
    open_keys = {
        (item.subject, item.check) for item in still_open if item.finding.kind == "wrong_answer"
    }
    uuids = {seen[-1][1].get(UUID) for seen in known.ids.values()}
    past = {
        (fault.subject, fault.finding.check, *fault.finding.hardware.values()): fault.finding
        for fault in sorted(faults, key=lambda fault: fault.time)
        if fault.finding.kind == "wrong_answer"
        and not fault.is_doubt
        and (fault.subject, fault.check) not in open_keys
    }
    for finding in past.values():
        message = (
            f"{finding.message} That was in job {finding.job_id}, and it has since passed a retest."
        )
        for name, uuid in finding.hardware.items():
            if name.endswith(UUID):
                fate = "is still in use" if uuid in uuids else "has been replaced"
                message += f" The device, {uuid}, {fate}."
        action = "Silent corruption can be rare. Run a burn-in, unless the part has been replaced."
        yield replace(finding, severity="warn", message=message, action=action)


def refuted(assessments: Sequence[Assessment]) -> Iterator[str]:
    """Yield a line for each check that was slow once, and then passed a longer test."""
    for assessment in assessments:
        slow = [
            sample.finding
            for status in assessment.statuses.values()
            for sample in status.refuted
            if sample.grade == "bad" and sample.finding
        ]
        for same in grouped(slow, lambda finding: finding.check):
            nodes = some_nodes({node for finding in same for node in finding.nodes})
            title = CRITERIA[same[0].check].title
            yield f"{title}{nodes and ' on '}{nodes} was slow once, and then passed twice in a row."


def _device_in(finding: AcceptFinding) -> str | None:
    """Return the device that a message begins with, as in `n3 cuda:1: ...`."""
    named = re.match(r"\S+ ((?:cuda|cpu):\d+):", finding.message)
    return named[1] if named else None


def _with_origin(fault: Fault) -> AcceptFinding:
    if not fault.acceptance:
        return fault.finding
    message = (
        f"{fault.finding.message} {fault.acceptance} found this, and no test at least as strong "
        "has cleared it."
    )
    action = fault.finding.action or ""
    if fault.speed is not None and fault.check in CRITERIA:
        key = "tolerance" if fault.is_from_peers else "expect"
        action += (
            f" To allow this value, set acceptance.{key}.{fault.check} and judge again with "
            "--resume."
        )
    return replace(fault.finding, message=message, action=action.strip() or None)


def _common_cause(same: Sequence[AcceptFinding]) -> AcceptFinding:
    ranked = sorted(same, key=lambda finding: finding.measured or 0)
    middle = ranked[len(ranked) // 2]
    criterion = CRITERIA[middle.check]
    nodes = in_order({node for finding in same for node in finding.nodes})
    share = statistics.median((item.measured or 0) / (item.expected or 1) for item in same)
    message = (
        f"{criterion.title} is at {share:.0%} of the reference ({middle.limit_source}) across "
        f"{some_nodes(nodes)}. For example, {middle.message}"
    )
    action = (
        "Look for a common cause, such as a power limit, a driver or a setting. If this is the "
        f"speed that was ordered, set acceptance.expect.{middle.check}."
    )
    return replace(middle, nodes=nodes, message=message, action=action)


def _each_part_once(findings: Sequence[AcceptFinding]) -> list[AcceptFinding]:
    """Merge the findings into one for each part of a node."""
    single = [finding for finding in findings if len(finding.nodes) == 1]
    bad_devices = {item.nodes[0] for item in single if item.part == "device"}
    # A link that goes down can also end a job.
    bad_links = {item.nodes[0] for item in single if (item.part, item.kind) == ("link", "unsteady")}
    groups: dict[tuple[str, ...], list[AcceptFinding]] = {}
    for finding in findings:
        key: tuple[str, ...] = (finding.message,)
        if len(finding.nodes) == 1:
            [node] = finding.nodes
            key = (node, finding.part)
            if node in bad_devices and finding.check in _DEVICE_SYMPTOMS:
                key = (node, "device")
            elif node in bad_links and finding.check == COMPLETION:
                key = (node, "link")
        groups.setdefault(key, []).append(finding)
    merged = []
    for key, group in groups.items():
        own = [finding for finding in group if len(key) == 1 or finding.part == key[1]]
        # Noise on a slow device can make one of its lesser checks come and go.
        has_slow_matmul = any((item.check, item.kind) == ("matmul", "slow") for item in own)
        ranked = (item for item in own if not (has_slow_matmul and item.kind == "unsteady"))
        lead = min(ranked, key=lambda finding: _KINDS.index(finding.kind))
        symptoms = list(dict.fromkeys(finding.message for finding in (lead, *group)))
        # Symptoms often share their conditions, which need saying only once.
        sentences = re.split(r"(?<=\.) ", " ".join(symptoms[:_MAX_SYMPTOMS]))
        message = " ".join(dict.fromkeys(sentences))
        if len(symptoms) > _MAX_SYMPTOMS:
            message += f" There are {len(symptoms) - _MAX_SYMPTOMS} more symptoms on this node."
        hardware = {name: value for finding in group for name, value in finding.hardware.items()}
        merged.append(replace(lead, message=message, hardware=hardware))
    return merged

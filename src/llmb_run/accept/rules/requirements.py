"""What must be shown, the samples that bear on it, and the status that follows from them.

1. A requirement passes only if a good sample covers its scope.
2. Every sample counts. A bad one stands until a longer test refutes it.
3. A failure is cleared only by a retest that is at least as strong, against a limit no lower.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from itertools import groupby
from typing import Literal, NamedTuple

from llmb_run.accept.evidence import JobEvidence
from llmb_run.report.faults import AcceptFinding, Fault, Scope, Subject
from llmb_run.topology.hostlist import compress, expand

State = Literal["passed", "failed", "unproven"]
# - good: within every limit.
# - bad: outside a limit. Noise does that too, so more runs of the same test may refute it.
# - faulty: a fault that is certain, or that the job has already confirmed.
# - doubtful: something went wrong, and this part may be the cause.
Grade = Literal["good", "bad", "faulty", "doubtful"]
# A bad sample is refuted by good ones that take twice as long.
_REFUTING_RUNS = 2
_MAX_CLEARING_RUNS = 3


class Requirement(NamedTuple):
    stage: str
    check: str
    subject: Subject
    scope: Scope


class Sample(NamedTuple):
    """What one job showed about one requirement."""

    grade: Grade
    attempt: int
    job: JobEvidence
    scope: Scope
    # What is wrong, unless it is good.
    finding: AcceptFinding | None = None
    # On a scale where higher is better. If it broke a limit, `needed` would have met that limit.
    speed: float | None = None
    needed: float | None = None
    is_from_peers: bool = False
    # Whether it was held to a figure that the site has stated.
    is_agreed: bool = False


@dataclass(frozen=True)
class RequirementStatus:
    state: State
    # The faults and doubts that are open, oldest first, and those that have been cleared.
    faults: Sequence[Fault] = ()
    cleared: Sequence[Fault] = ()
    # The bad samples that longer tests have refuted.
    refuted: Sequence[Sample] = ()
    # Whether running the last test once more could change the state.
    wants_repeat: bool = False


PASSED = RequirementStatus("passed")
UNPROVEN = RequirementStatus("unproven")


def status(
    requirement: Requirement, samples: Sequence[Sample], known: Sequence[Fault] = ()
) -> RequirementStatus:
    """Judge a requirement by its samples, oldest first. `known` are earlier verdicts' faults."""
    is_shown = any(
        item.grade == "good" and item.scope.covers(requirement.scope) for item in samples
    )
    if not known and all(item.grade == "good" for item in samples):
        return PASSED if is_shown else UNPROVEN
    faults = list(known)
    cleared: list[Fault] = []
    refuted: list[Sample] = []
    wants_repeat = False
    for _, of_attempt in groupby(samples, key=lambda item: item.attempt):
        own = list(of_attempt)
        standing = _unrefuted(own, refuted)
        if standing:
            found, wants_repeat = _faults_of(requirement, own, standing)
            faults += found
            continue
        last_bad = max((i for i, item in enumerate(own) if item.grade != "good"), default=-1)
        good = own[last_bad + 1 :]
        counts = [(fault, _clearing_runs(fault, good)) for fault in faults]
        cleared += [fault for fault, count in counts if count >= fault.runs]
        faults = [fault for fault, count in counts if count < fault.runs]
        wants_repeat = any(0 < count < fault.runs for fault, count in counts)
    state: State = "passed" if is_shown and not faults else "unproven"
    if not all(fault.is_doubt for fault in faults):
        state = "failed"
    return RequirementStatus(state, faults, cleared, refuted, wants_repeat)


def _unrefuted(samples: Sequence[Sample], refuted: list[Sample]) -> list[Sample]:
    """Return one attempt's samples that stand against the part. Add the others to `refuted`."""
    standing: list[Sample] = []
    for index, item in enumerate(samples):
        if item.grade == "good":
            continue
        needed = {"doubtful": 1, "bad": _REFUTING_RUNS}.get(item.grade)
        later = [other for other in samples[index + 1 :] if other.scope.covers(item.scope)]
        is_repeat = item.grade == "bad" and any(other.grade == "bad" for other in standing)
        if (
            needed
            and not is_repeat
            and [other.grade for other in later[:needed]] == ["good"] * needed
        ):
            refuted.append(item)
        else:
            standing.append(item)
    return standing


def _faults_of(
    requirement: Requirement, samples: Sequence[Sample], standing: Sequence[Sample]
) -> tuple[list[Fault], bool]:
    """Return what one attempt has found, and whether another run could still refute it."""
    faults = [_fault(requirement, item) for item in standing if item.grade != "bad"]
    bad = [item for item in standing if item.grade == "bad"]
    if not bad:
        return faults, False
    # A good sample of a smaller test says nothing about whether the fault comes and goes.
    series = [item for item in samples if item.scope.covers(bad[0].scope)]
    good = [index for index, item in enumerate(series) if item.grade == "good"]
    first = next(index for index, item in enumerate(series) if item is bad[0])
    count = f"{len(bad)} of {max(len(series), len(bad))} runs"
    for item in bad:
        fault = _fault(requirement, item)
        finding = fault.finding
        if len(bad) == 1 and good:
            fault = replace(fault, is_doubt=True)
        elif good and good[-1] > first:
            message = f"{finding.message} It was slow in {count}."
            finding = replace(finding, kind="unsteady", message=message)
            fault = replace(fault, finding=finding, runs=min(len(series), _MAX_CLEARING_RUNS))
        elif len(bad) > 1:
            message = f"{finding.message} It was slow in {count}."
            fault = replace(fault, finding=replace(finding, message=message))
        faults.append(fault)
    return faults, len(bad) == len(standing) == 1


def _fault(requirement: Requirement, sample: Sample) -> Fault:
    assert sample.finding is not None
    job = sample.job
    time = datetime.fromtimestamp(job.ended_at, timezone.utc).isoformat(timespec="seconds")
    return Fault(
        stage=requirement.stage,
        check=requirement.check,
        subject=requirement.subject,
        finding=replace(sample.finding, stage=requirement.stage, job_id=job.job_id, time=time),
        time=job.ended_at,
        nodes=compress(sample.scope.nodes),
        sizes=dict(sample.scope.sizes),
        speed=sample.needed,
        is_from_peers=sample.is_from_peers,
        is_doubt=sample.grade == "doubtful",
    )


def _clearing_runs(fault: Fault, good: Sequence[Sample]) -> int:
    """Return how many of these samples are later than the fault, and at least as strong."""
    scope = Scope(frozenset(expand(fault.nodes)), fault.sizes)
    return sum(
        item.scope.covers(scope)
        # Within one acceptance, the order of the attempts is known without the nodes' clocks.
        and (not fault.acceptance or item.job.began_at >= fault.time)
        and (
            fault.speed is None
            or (item.is_agreed and not fault.is_from_peers)
            or (item.speed or 0) >= fault.speed
        )
        for item in good
    )

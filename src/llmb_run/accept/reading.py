"""Turns an attempt's runs into evidence."""

from collections.abc import Mapping, Sequence

from llmb_run.accept.evidence import SOLO_STAGES, JobEvidence, Stage, StageRun
from llmb_run.accept.record import AcceptanceAttempt, GivenUp, SentStep
from llmb_run.contract.errors import UserError
from llmb_run.contract.records.event_types import EndEvent
from llmb_run.contract.records.events import stream_events
from llmb_run.contract.records.measurement import Finding, Labels, Measurement, Note, Transfer
from llmb_run.jobs.tally import stored_runs
from llmb_run.runs.batch import Batch
from llmb_run.runs.logs.reading import hang_in
from llmb_run.runs.run import COMPLETED, NODE_FAIL, PREEMPTED, TIMEOUT, Run
from llmb_run.runs.store import Damage, Store
from llmb_run.schedulers.base import Unavailable
from llmb_run.topology.criteria import CRITERIA, TRAINING

_DELETED = Unavailable("other", "its run has been deleted")
_LOST_NODE_REASONS = {
    NODE_FAIL: "the node failed",
    "BOOT_FAIL": "the node did not boot",
    TIMEOUT: "it hung until the job's time limit",
}


def identity_of(job: int) -> str:
    """Return a job's key in its step's batch."""
    return f"job{job}"


def runs_of(step: SentStep, store: Store) -> dict[int, Run]:
    """Return the latest run of each of a step's jobs, by the job's index in the step."""
    batch = Batch.named(store, step.batch)
    runs = {}
    for job in range(len(step.groups)):
        for found in stored_runs(batch, identity_of(job)):
            if isinstance(found, Damage):
                raise UserError(found.message)
            if isinstance(found, Run):
                runs[job] = found
    return runs


def stage_run(
    attempt: AcceptanceAttempt, index: int, step: SentStep, runs: Mapping[int, Run]
) -> StageRun:
    """Return the evidence of a step whose jobs have all ended or been given up."""
    given_up = attempt.given_up(index)
    jobs = [JobEvidence(None, skipped=dict(step.skipped))]
    for job, nodes in enumerate(step.groups):
        why = given_up.get(job)
        if why and not why.hung_for_s:
            jobs.append(JobEvidence(None, skipped=dict(why.skipped)))
        elif job not in runs:
            jobs.append(JobEvidence(None, skipped=dict.fromkeys(nodes, _DELETED)))
        else:
            is_pinned = bool(attempt.request.nodes)
            jobs.append(_job_evidence(step.stage, runs[job], nodes if is_pinned else [], why))
    for evidence in jobs:
        for node, reason in list(evidence.skipped.items()):
            if reason.kind == "down" and node not in attempt.request.unavailable:
                evidence.lost[node] = f"it went {evidence.skipped.pop(node)}"
    return StageRun(step.stage, attempt.request.scope.attempt, step.subjects, step.partners, jobs)


def _job_evidence(stage: Stage, run: Run, nodes: Sequence[str], why: GivenUp | None) -> JobEvidence:
    """Return one job's evidence. `nodes` are the nodes that it was pinned to, if any."""
    evidence = JobEvidence(run.record.job_id)
    if run.status.state == PREEMPTED:
        evidence.skipped = dict.fromkeys(nodes, Unavailable("other", "its job was preempted"))
        return evidence
    if stage in ("training", "scaling"):
        _read_training(stage, run, evidence)
    else:
        ends = _read_events(run, evidence)
        if stage in SOLO_STAGES:
            _record_endings(ends, evidence)
        elif run.fault is None and run.result:
            evidence.finished = list(run.result.nodes)
    if nodes and (unexpected := {*evidence.finished, *evidence.lost, *evidence.errors} - {*nodes}):
        raise UserError(
            f"Job {evidence.job_id} ran on {min(unexpected)}, which it was not sent to. Unset "
            "LLMB_NODE_NAME, and start a new `llmb-run accept`."
        )
    if why or run.fault:
        _blame(stage, run, nodes, why, evidence)
    return evidence


def _read_events(run: Run, evidence: JobEvidence) -> dict[str, EndEvent]:
    """Add the job's reports to the evidence. Return each node's end event, empty if it has none."""
    hosts: dict[int, str] = {}
    ends: dict[int, EndEvent] = {}
    for event in stream_events(run.dir):
        if event["event"] == "measurement" and "measurement" in event:
            evidence.measurements.append(Measurement(**event["measurement"]))
        elif event["event"] == "node_note" and "node_note" in event:
            evidence.notes.append(Note(**event["node_note"]))
        elif event["event"] == "pair_transfer" and "pair_transfer" in event:
            evidence.transfers.append(Transfer(**event["pair_transfer"]))
        elif event["event"] == "finding" and "finding" in event:
            evidence.findings.append(Finding(**event["finding"]))
        elif event["event"] == "start":
            hosts[event.get("node_rank", 0)] = event["ranks"][0]["host"]
            evidence.transfers.clear()  # from before the job was resumed by hand
        elif event["event"] == "end":
            ends[event.get("node_rank", 0)] = event
        elif event["event"] == "damaged_line" and run.status.state == COMPLETED:
            raise UserError(
                f"{run.dir}: {event.get('reason')}. Restore it, or start a new `llmb-run accept`."
            )
    return {host: ends.get(writer, EndEvent()) for writer, host in hosts.items()}


def _record_endings(ends: Mapping[str, EndEvent], evidence: JobEvidence) -> None:
    for node, end in ends.items():
        if end.get("status") == "completed":
            evidence.finished.append(node)
        elif end.get("kind") == "timeout":
            evidence.lost[node] = f"it hung: {end['reason']}"
        elif end and end.get("kind") != "stopped":
            evidence.errors[node] = end["reason"]


def _read_training(stage: Stage, run: Run, evidence: JobEvidence) -> None:
    result = run.result
    if run.fault or result is None or not result.tokens_per_s:
        return
    evidence.finished = list(result.nodes)
    evidence.findings = [finding for finding in result.findings if finding.nodes]
    labels: Labels = {"model": run.record.model_size, "ranks": result.world_size}
    if stage == "training":
        labels["node"] = result.nodes[0]
    rate = result.tokens_per_s / result.world_size
    evidence.measurements = [Measurement(TRAINING, rate, CRITERIA[TRAINING].unit, "higher", labels)]


def _blame(
    stage: Stage, run: Run, nodes: Sequence[str], why: GivenUp | None, evidence: JobEvidence
) -> None:
    """Attribute a job's failure to a node, if only that node can have caused it."""
    lost_because = _LOST_NODE_REASONS.get(run.status.state)
    if why:
        lost_because = f"it timed out after {why.hung_for_s} s with no result"
    if stage in SOLO_STAGES and nodes:
        has_reported = evidence.finished or evidence.lost or evidence.errors
        if len(nodes) == 1 and not has_reported:
            blamed = evidence.lost if lost_because else evidence.errors
            blamed[nodes[0]] = lost_because or str(run.fault)
        return
    evidence.problem = lost_because if why else str(run.fault)
    # If a link hangs, both of its ends lag, and neither is blamed.
    if hang := hang_in(run.log):
        evidence.problem = hang.reason
        if len(hang.nodes) == 1:
            evidence.lost[hang.nodes[0]] = hang.reason

"""Turns an acceptance's evidence into its verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from llmb_run.accept.evidence import SOLO_STAGES, Evidence, Rules, Stage, StageRun
from llmb_run.accept.model import Conclusions, Coverage, Judgement, NodeVerdict
from llmb_run.accept.references import ExpectedValue, of_ports, published
from llmb_run.accept.rules import inventory
from llmb_run.accept.rules.links import Links
from llmb_run.accept.rules.speeds import Reading, judge_speeds, readings_of, record_check
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import Finding, Measurement
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.report.model import Outcome
from llmb_run.schedulers.base import Unavailable
from llmb_run.topology.criteria import CRITERIA, SCALING, TRAINING
from llmb_run.topology.hostlist import in_order, some_nodes

# The `check` of a node that hung, died or ended in an error, and of a job that failed.
COMPLETION = "completion"
# A slow device slows these checks too, so on its node they are symptoms, not separate faults.
_DEVICE_SYMPTOMS = ("node_all_reduce", "storage_write", "storage_read", TRAINING)
_MAX_SYMPTOMS = 4
_DEAD_NODE_ACTION = "Check its console, its logs and its scheduler's daemon."


def judge(evidence: Evidence, rules: Rules, stages: Sequence[Stage] | None = None) -> Judgement:
    """Return the verdict on all stages, or only on the given ones."""
    return _Judge(evidence, rules, evidence.stages if stages is None else stages).judgement()


class _Judge:
    def __init__(self, evidence: Evidence, rules: Rules, stages: Sequence[Stage]) -> None:
        self._evidence = evidence
        self._rules = rules
        self._stages = stages
        self._found = Conclusions()
        self._notes = [
            note
            for stage in stages
            for job, nodes in evidence.current_jobs(stage)
            for note in job.notes
            if note.node in nodes
        ]
        self._device_names = inventory.device_names(self._notes)
        self._links = Links(evidence if "fabric" in stages else replace(evidence, runs=[]), rules)

    def judgement(self) -> Judgement:
        evidence = self._evidence
        found = self._found
        for stage in self._stages:
            self._judge_completion(stage)
        inventory.judge_answers(self._notes, found)
        for stage in self._stages:
            if stage in SOLO_STAGES:
                readings = readings_of(evidence.runs_of(stage))
                judge_speeds(readings, self._device_names, self._rules, found)
            elif stage == "fabric":
                self._links.judge(found)
            else:
                self._judge_whole_cluster(stage)
        majority = inventory.judge_inventory(self._notes, found)
        inventory.list_unread(self._notes, found)
        coverage = [self._cover(stage) for stage in self._stages]

        faults = self._faults_by_node()
        self._flag_nodes_that_are_down(faults)
        findings = _each_fault_once(found.findings)
        nodes: dict[str, NodeVerdict] = dict.fromkeys(in_order(evidence.nodes), "pass")
        nodes |= dict.fromkeys(found.untested, "untested")
        nodes |= dict.fromkeys(faults, "fail")
        obstacles = [*_untested_lines(nodes, found.untested), *dict.fromkeys(found.obstacles)]
        if not nodes:
            obstacles.append("No node was tested.")
        verdict: Outcome = "inconclusive" if obstacles else "pass"
        if any(finding.severity == "fail" for finding in findings):
            verdict = "fail"
        return Judgement(
            verdict=verdict,
            nodes=nodes,
            findings=findings,
            not_judged=[*obstacles, *_unreferenced_lines(found), *dict.fromkeys(found.remarks)],
            obstacles=obstacles,
            reasons=found.untested | faults,
            checks=found.checks,
            coverage=coverage,
            failed_stages=[stage for stage in self._stages if stage in found.failed_stages],
            switches=self._links.switches(),
            fabric_rounds=self._links.rounds,
            inventory=majority,
            gpus=inventory.gpu_ids(self._notes),
            measurements=found.measurements,
        )

    def _judge_completion(self, stage: Stage) -> None:
        """Flag the nodes that did not finish, and add the findings that the jobs reported."""
        found = self._found
        runs = self._evidence.runs_of(stage)
        works_somewhere = any(run.finished for run in runs)
        for job, current in self._evidence.current_jobs(stage):
            found.findings += [item for item in job.findings if current.intersection(item.nodes)]
            for node, reason in (job.lost | job.errors).items():
                place = f"job {job.job_id} ({stage})" if job.job_id else f"the {stage} stage"
                text = f"in {place}, {_sentence(reason)}"
                if node not in current:
                    continue
                if node in job.lost or works_somewhere:
                    action = _DEAD_NODE_ACTION
                    if job.job_id:
                        action += f" `llmb-run jobs log {job.job_id}` has the job's output."
                    found.flag("fail", "host", [node], COMPLETION, f"{node}: {text}", action)
                else:  # a faulty set-up is more likely than a fault on every node
                    found.untested.setdefault(node, text.rstrip("."))
        for run in runs:
            if run.problem and run is runs[-1]:
                found.obstacles.append(_sentence(f"The {stage} stage failed in {run.problem}"))
                found.failed_stages.add(stage)
            elif run.problem and run.attempt == runs[-1].attempt and not runs[-1].problem:
                found.remarks.append(
                    _sentence(f"The {stage} stage was run again, after a failure in {run.problem}")
                )

    def _judge_whole_cluster(self, stage: Stage) -> None:
        """Judge the measurements of the last job that spanned the healthy nodes."""
        runs = [run for run in self._evidence.runs_of(stage) if run.finished]
        if not runs:
            return
        nodes = runs[-1].finished
        for finding in (finding for job in runs[-1].jobs for finding in job.findings):
            if not finding.nodes:
                self._found.findings.append(finding)
                self._found.failed_stages.add(stage)
        device_name = self._device_names.get(min(nodes), "unknown")
        if stage == "scaling":
            measurements = self._weak_scaling(runs[-1])
        else:
            measurements = [item for job in runs[-1].jobs for item in job.measurements]
        for item in measurements:
            if item.name not in CRITERIA:
                continue
            reference = self._reference_of(item, device_name)
            record_check([Reading(item)], device_name, None, reference, self._rules, self._found)
            has_known_cause = any(
                finding.part == "switch" and finding.severity == "fail"
                for finding in self._found.findings
            )
            if reference and item.value < reference.floor and not has_known_cause:
                self._found.failed_stages.add(stage)
                message = (
                    f"{CRITERIA[item.name].title} is at {item.value / reference.value:.0%} of the "
                    f"reference ({reference.source}) on {len(nodes)} nodes, although each node "
                    "passed alone."
                )
                self._found.flag_slow(item.name, [], message, item.value, reference.value)

    def _reference_of(self, item: Measurement, device_name: str) -> ExpectedValue | None:
        if expected := self._rules.expect.get(item.name):
            return expected
        line_rate = self._links.node_line_rate
        if item.name == SCALING or not line_rate:
            return published(item.name, device_name, item.labels)
        return of_ports(item.name, line_rate)

    def _weak_scaling(self, run: StageRun) -> list[Measurement]:
        """Return the throughput per device on all nodes, relative to the slowest node alone."""
        alone = [
            reading.comparable
            for reading in readings_of(self._evidence.runs_of("training"))
            if reading.node in run.finished
        ]
        return [
            replace(item, name=SCALING, value=100 * item.value / min(alone), unit="%")
            for job in run.jobs
            for item in job.measurements
            if item.name == TRAINING and alone
        ]

    def _cover(self, stage: Stage) -> Coverage:
        """Mark the nodes that have not been through a stage since they were last retested."""
        evidence = self._evidence
        runs = evidence.runs_of(stage)
        since = evidence.last_attempts("nodes")
        done = {node for run in runs for node in run.finished if run.attempt >= since.get(node, 0)}
        reasons: dict[str, Unavailable] = {}
        for run in runs:
            if run.problem:
                failure = Unavailable("other", f"the {stage} stage's job failed")
                reasons |= dict.fromkeys((*run.subjects, *run.partners), failure)
            reasons |= run.skipped
        for node in evidence.nodes:
            if node not in done and node not in self._found.untested:
                reason = reasons.get(node)
                not_reached = f"it has not run the {stage} stage"
                self._found.untested[node] = str(reason) if reason else not_reached
                if reason and reason.kind == "down":
                    self._found.down.add(node)
        job_ids = [job.job_id for run in runs for job in run.jobs if job.job_id]
        return Coverage(stage, len(done), list(job_ids))

    def _faults_by_node(self) -> dict[str, str]:
        """Return, for each failed node, a phrase that lists the checks it failed."""
        checks: dict[str, dict[str, None]] = {}
        for finding in self._found.findings:
            if finding.severity != "fail":
                continue
            for node in finding.nodes:
                if finding.check != PAIR_BANDWIDTH or node not in self._found.undecided:
                    checks.setdefault(node, {})[finding.check] = None
        return {node: f"it failed {', '.join(names)}" for node, names in checks.items()}

    def _flag_nodes_that_are_down(self, faults: dict[str, str]) -> None:
        for node, reason in self._found.untested.items():
            if node in self._found.down and node not in faults:
                message = f"{node}: it could not be tested because it is {_sentence(reason)}"
                self._found.flag("warn", "host", [node], COMPLETION, message, _DEAD_NODE_ACTION)


def _untested_lines(nodes: dict[str, NodeVerdict], reasons: dict[str, str]) -> list[str]:
    untested = [node for node, verdict in nodes.items() if verdict == "untested"]
    groups = grouped(untested, reasons.get)
    return [f"Untested: {some_nodes(group)} ({reasons[group[0]]})." for group in groups]


def _unreferenced_lines(found: Conclusions) -> Iterator[str]:
    without = [check for check in found.checks if check.reference is None]
    if names := [check.check for check in without if check.tolerance is not None]:
        yield f"Compared with peers only (no reference value): {_listed(names)}."
    if names := [check.check for check in without if check.tolerance is None]:
        yield f"Measured but not judged (no peers or reference value): {_listed(names)}."


def _sentence(text: str) -> str:
    """Return the text on one line, ending in exactly one full stop."""
    return " ".join(text.split()).rstrip(".") + "."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _each_fault_once(findings: Sequence[Finding]) -> list[Finding]:
    """Merge the findings into one for each part of a node, with failures first."""
    failing_first = sorted(findings, key=lambda finding: finding.severity != "fail")
    with_faulty_device = {
        node
        for finding in findings
        if finding.severity == "fail" and finding.part == "device" and len(finding.nodes) == 1
        for node in finding.nodes
    }
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in failing_first:
        key: tuple[str, ...] = (finding.message,)
        if len(finding.nodes) == 1:
            [node] = finding.nodes
            follows = node in with_faulty_device and finding.check in _DEVICE_SYMPTOMS
            key = (node, "device" if follows else finding.part)
        groups.setdefault(key, []).append(finding)
    merged = []
    for key, group in groups.items():
        lead = next(finding for finding in group if len(key) == 1 or finding.part == key[1])
        symptoms = list(dict.fromkeys(finding.message for finding in (lead, *group)))
        message = " ".join(symptoms[:_MAX_SYMPTOMS])
        if len(symptoms) > _MAX_SYMPTOMS:
            message += f" There are {len(symptoms) - _MAX_SYMPTOMS} more symptoms on this node."
        merged.append(replace(lead, message=message))
    return merged

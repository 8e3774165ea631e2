"""Turns an acceptance's evidence into its verdict. It passes only if every requirement has."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from llmb_run.accept.evidence import Evidence, Rules
from llmb_run.accept.model import Coverage, Judgement, Switch
from llmb_run.accept.rules import causes, claim, findings
from llmb_run.accept.rules.assessment import COMPLETION, Assessment, Key, Known, found
from llmb_run.accept.rules.completion import DEAD_NODE_ACTION, sentence
from llmb_run.accept.rules.domains import JoinedAssessment, among, is_whole, split, topology_remarks
from llmb_run.accept.stages.base import NOTHING_EARLIER, Earlier, Stage
from llmb_run.accept.stages.fabric import FabricStage
from llmb_run.accept.stages.levels import stages_of
from llmb_run.contract.grouping import grouped
from llmb_run.contract.records.measurement import UUID
from llmb_run.report.faults import AcceptFinding, Fault, Subject
from llmb_run.report.model import Outcome
from llmb_run.report.standing import PartVerdict, Proof
from llmb_run.topology.hostlist import compress, expand, in_order, some_nodes

# With no reference, it takes this many nodes for a pass to say much about one of them.
_MIN_NODES_FOR_PROOF = 3


class Judge:
    """Assesses the stages in order, each when it is first asked for.

    `previous` is the judge of the same attempt one step earlier. The first stage, which is by far
    the largest, is not assessed again if that step has not added to it.
    """

    def __init__(self, evidence: Evidence, rules: Rules, previous: "Judge | None" = None) -> None:
        self.evidence = evidence
        self.rules = rules
        self.stages = stages_of(evidence.level, evidence.has_fabric, evidence.checks)
        self.known = Known()
        self._assessed: list[Assessment] = []
        self._known_at_first = Known()
        if previous and previous._assessed and previous.evidence.nodes == evidence.nodes:
            first = previous._assessed[0]
            if len(first.runs) == len(evidence.runs_of(first.stage)):
                self._assessed = [first]
                self._known_at_first = previous._known_at_first
                self.known = self._known_at_first.copy()

    def up_to(self, stage: Stage) -> list[Assessment]:
        """Return the assessments of this stage and those before it."""
        count = self.stages.index(stage) + 1
        for next_stage in self.stages[len(self._assessed) : count]:
            assessment = self._assess(next_stage)
            if not self._assessed:
                self._known_at_first = self.known.copy()
            self._assessed.append(assessment)
        return self._assessed[:count]

    def _assess(self, stage: Stage) -> Assessment:
        domains = stage.domains(self.evidence, self.known)
        if is_whole(domains, self.evidence):
            assessment = Assessment(stage.name, self.evidence, self.rules, self.known)
            stage.require(assessment)
            stage.add_samples(assessment)
            return assessment
        *of_domains, others = split(self.evidence, stage.name, domains)
        parts = [self._assess_domain(stage, evidence) for evidence in of_domains]
        rest = Assessment(stage.name, others, self.rules, self.known, self.evidence)
        if rest.runs:
            stage.add_samples(rest)
        return JoinedAssessment(self.evidence, self.rules, self.known, parts, rest)

    def _assess_domain(self, stage: Stage, evidence: Evidence) -> Assessment:
        assessment = Assessment(stage.name, evidence, self.rules, self.known, self.evidence)
        if stage.needs_fabric and len(evidence.nodes) < 2:
            reason = f"there is no other node of its {stage.domain_name} to test it with"
            for node in evidence.nodes:
                assessment.excuse(COMPLETION, Subject("node", node), reason)
        else:
            stage.require(assessment)
        stage.add_samples(assessment)
        return assessment

    def earlier(self, stage: Stage, nodes: Sequence[str] = ()) -> Earlier:
        """Return what the evidence so far means for a stage's next job, on these nodes."""
        if not isinstance(stage, FabricStage):
            return NOTHING_EARLIER
        unmet = self.up_to(stage)[-1].unmet.values()
        lengths = (fault.sizes.get("pair_seconds", 0) for item in unmet for fault in item.faults)
        return Earlier(self.known.slowest_link(nodes).rail, max(lengths, default=0))

    @cached_property
    def assessments(self) -> list[Assessment]:
        """All stages, and then those that this level lacks but in which a fault is open."""
        own = self.up_to(self.stages[-1])
        others = {fault.stage for fault in self.evidence.known_faults} - {
            item.stage for item in own
        }
        return [
            *own,
            *(Assessment(name, self.evidence, self.rules, self.known) for name in sorted(others)),
        ]

    @cached_property
    def faults(self) -> list[Fault]:
        """The open faults and doubts."""
        return [
            findings.with_hardware(fault, self.known)
            for assessment in self.assessments
            for status in assessment.unmet.values()
            for fault in findings.distinct(status.faults)
        ]

    @cached_property
    def cleared(self) -> list[Fault]:
        return [
            findings.with_hardware(fault, self.known)
            for assessment in self.assessments
            for status in assessment.statuses.values()
            for fault in status.cleared
        ]

    @cached_property
    def parts(self) -> dict[str, dict[str, tuple[PartVerdict, str]]]:
        """For nodes, switches and the cluster: each one that has not passed, with the reason."""
        reasons: dict[str, dict[str, tuple[PartVerdict, str]]] = {
            "node": {},
            "switch": {},
            "cluster": {},
        }
        failed: dict[tuple[str, str], dict[str, None]] = {}
        for assessment in self.assessments:
            for (check, subject), status in assessment.unmet.items():
                checks = [fault.finding.check for fault in status.faults if not fault.is_doubt]
                if checks and subject.kind != "pair":
                    failed.setdefault((subject.kind, subject.name), {}).update(
                        dict.fromkeys(checks)
                    )
                    continue
                of_kind = reasons["node" if subject.nodes else subject.kind]
                for name in subject.nodes or [subject.name]:
                    if name not in of_kind:
                        of_kind[name] = "untested", _why_unproven(assessment, (check, subject))
        for (kind, name), names in failed.items():
            failures = [check for check in names if check != COMPLETION]
            clauses = [f"it failed {', '.join(failures)}"] if failures else []
            clauses += ["it did not finish a test"] if COMPLETION in names else []
            reasons[kind][name] = "fail", ", and ".join(clauses)
        return reasons

    def nodes_to_drain(self) -> list[str]:
        """Return the failed nodes, without those whose only fault is one that most nodes have."""
        return in_order(
            {
                subject.name
                for assessment in self.assessments
                for (_, subject), status in assessment.unmet.items()
                if subject.kind == "node"
                for fault in status.faults
                if not (fault.is_doubt or assessment.is_common(fault))
            }
        )

    def stages_to_repeat(self) -> list[str]:
        """Return the stages that a retest must run on all nodes at once."""
        shared = {stage.name for stage in self.stages if stage.has_total or not stage.is_solo}
        return [
            assessment.stage
            for assessment in self.assessments
            if assessment.stage in shared and needs_all_nodes(assessment)
        ]

    def proofs(self) -> Iterator[Proof]:
        """Yield what the passed nodes have shown, each in its last job of a stage."""
        has_peers = len(self.evidence.nodes) >= _MIN_NODES_FOR_PROOF
        for stage, assessment in zip(self.stages, self.assessments, strict=False):
            checks = [item for item in assessment.checks if item.check == stage.proves]
            if not (has_peers or all(item.has_reference for item in checks)):
                continue
            last_jobs = {
                subject.name: samples[-1].job
                for (check, subject), samples in assessment.samples.items()
                if check == stage.proves
                and subject.kind == "node"
                and subject.name not in self.parts["node"]
            }
            for nodes in grouped(last_jobs, lambda node: id(last_jobs[node])):  # noqa: B023
                job = last_jobs[nodes[0]]
                yield Proof(stage.name, compress(nodes), job.began_at, job.job_id)

    def judgement(self) -> Judgement:
        assessments = self.assessments
        unpassed = self.parts["node"]
        nodes: dict[str, PartVerdict] = dict.fromkeys(in_order(self.evidence.nodes), "pass")
        nodes |= {node: verdict for node, (verdict, _) in unpassed.items()}
        counts = Counter(check for item in assessments for check, _ in item.scopes)
        listed = findings.of_faults(list(self._failures()), counts)
        verdict: Outcome = "fail" if listed else "pass"
        listed += findings.past_wrong_answers(
            [*self.evidence.wrong_answers, *self.cleared], self.faults, self.known
        )
        listed += [warning for item in assessments for warning in item.warnings]
        listed += self._nodes_that_are_down()
        checks = [check for item in assessments for check in item.checks]
        listed = causes.with_settings(listed, checks, self.evidence, self.known)
        # The fault may be in any switch of a group, so its finding names none.
        groups = self.evidence.topology.members
        listed = [replace(item, switch=None) if item.switch in groups else item for item in listed]
        obstacles = list(dict.fromkeys(self._obstacles()))
        if verdict == "pass" and (obstacles or any(item.unmet for item in assessments)):
            verdict = "inconclusive"
        remarks = [*claim.unreferenced(checks), *findings.refuted(assessments)]
        remarks += [remark for item in assessments for remark in item.remarks]
        remarks += causes.unread_settings(self.known)
        remarks += topology_remarks(self.evidence.topology, self.evidence.nodes)
        return Judgement(
            verdict=verdict,
            narrowed=claim.narrowed(self.evidence, self.rules, assessments),
            nodes=nodes,
            findings=listed,
            not_judged=[*obstacles, *dict.fromkeys(remarks)],
            obstacles=obstacles,
            reasons={node: reason for node, (_, reason) in unpassed.items()},
            checks=checks,
            # A stage that no job was needed for has nothing to show.
            coverage=[
                _coverage(item)
                for item in assessments[: len(self.stages)]
                if item.runs or item.unmet
            ],
            failed_stages=list(
                dict.fromkeys(
                    fault.stage for fault in self.faults if fault.subject.kind == "cluster"
                )
            ),
            switches=self._switches(),
            rails=self.known.rail_summaries,
            storage=[text for _, text in self.known.storage.values()],
            fabric_rounds=self.known.fabric_rounds,
            pairs=list(self.known.pairs.values()),
            inventory=self.known.inventory,
            gpus=self._gpus(),
            measurements=[item for assessment in assessments for item in assessment.measurements],
        )

    def _failures(self) -> Iterator[Fault]:
        """Yield the open faults. Each domain's own have a subject apart from the others'."""
        for assessment in self.assessments:
            for (_, subject), status in assessment.unmet.items():
                for fault in findings.distinct(status.faults):
                    if not fault.is_doubt:
                        yield replace(findings.with_hardware(fault, self.known), subject=subject)

    def _obstacles(self) -> Iterator[str]:
        for kind, noun in (("node", ""), ("switch", "the uplink of ")):
            reasons = {
                name: why
                for name, (verdict, why) in self.parts[kind].items()
                if verdict == "untested"
            }
            for names in grouped(in_order(reasons), reasons.get):
                yield f"Untested: {noun}{some_nodes(names)} ({reasons[names[0]]})."
        is_explained = bool(self.parts["node"])
        for assessment in self.assessments:
            yield from assessment.obstacles
            for key, status in assessment.unmet.items():
                if key[1].kind == "cluster" and status.state == "unproven":
                    has_reason = status.faults or key in assessment.excuses
                    if has_reason or not is_explained:
                        yield sentence(_why_unproven(assessment, key))
        if not self.evidence.nodes:
            yield "No node was tested."

    def _nodes_that_are_down(self) -> Iterator[AcceptFinding]:
        skipped = {node: why for run in self.evidence.runs for node, why in run.skipped.items()}
        for node, why in skipped.items():
            if why.kind == "down" and self.parts["node"].get(node) == ("untested", str(why)):
                message = f"{node}: it could not be tested because it is {sentence(str(why))}"
                subject = Subject("node", node)
                yield found("error", "host", subject, COMPLETION, message, DEAD_NODE_ACTION, "warn")

    def _switches(self) -> list[Switch]:
        """Return the switch tree, with the verdict on each uplink."""
        topology = self.evidence.topology.of(self.evidence.nodes)
        leaves = topology.by_leaf(self.evidence.nodes)
        verdicts: dict[str, PartVerdict] = dict.fromkeys(self.evidence.behind, "untested")
        for assessment in self.assessments:
            verdicts |= {
                subject.name: "pass" for _, subject in assessment.scopes if subject.kind == "switch"
            }
        verdicts |= {name: verdict for name, (verdict, _) in self.parts["switch"].items()}
        return [
            Switch(
                name,
                topology.parent_of.get(name),
                leaves.get(name, []),
                verdicts.get(name),
                self.known.efficiencies.get(name),
            )
            for name in dict.fromkeys([*filter(None, leaves), *topology.parent_of.values()])
        ]

    def _gpus(self) -> dict[str, dict[str, str]]:
        ids: dict[str, dict[str, str]] = {}
        for (node, device), seen in self.known.ids.items():
            if device and UUID in seen[-1][1]:
                ids.setdefault(node, {})[device] = seen[-1][1][UUID]
        return ids


def needs_all_nodes(assessment: Assessment) -> bool:
    """Whether only a job on all the nodes of a shared stage can meet what is still required."""
    return any(
        subject.kind == "cluster" or (subject.nodes and any(item.nodes for item in status.faults))
        for (_, subject), status in assessment.unmet.items()
    )


def _why_unproven(assessment: Assessment, key: Key) -> str:
    check, subject = key
    stage = assessment.stage
    if faults := assessment.unmet[key].faults:
        return findings.doubt_text(faults[-1])
    if reason := assessment.excuses.get(key):
        return reason
    if subject.kind == "switch":
        return "too few healthy nodes were tested to saturate it"
    if subject.kind == "cluster":
        text = f"The {stage} stage has not run on most of the nodes at once"
        return among(expand(subject.unit), text) if subject.unit else text
    node = Subject("node", subject.name)
    if any(subject.name in run.finished for run in assessment.runs):
        name = subject.unit if check == "inventory" else check
        return f"the {stage} stage did not report its {name}"
    return assessment.excuses.get((COMPLETION, node), f"it has not run the {stage} stage")


def _coverage(assessment: Assessment) -> Coverage:
    states = Counter(status.state for status in assessment.unmet.values())
    return Coverage(
        stage=assessment.stage,
        nodes=len({node for run in assessment.runs for node in run.finished}),
        job_ids=[job.job_id for _, job in assessment.jobs() if job.job_id],
        passed=len(assessment.scopes) - len(assessment.unmet),
        failed=states["failed"],
        unproven=states["unproven"],
    )

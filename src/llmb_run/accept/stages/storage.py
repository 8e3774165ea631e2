"""The stage that tests each file system from every node, and from all of them at once."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from llmb_run.accept.evidence import Evidence, ExpectedValue, JobEvidence, StageRun
from llmb_run.accept.rules.assessment import ANY_SCOPE, COMPLETION, Assessment, found
from llmb_run.accept.rules.requirements import Sample
from llmb_run.accept.rules.speeds import Reading, add_speeds, judged, readings_of
from llmb_run.accept.stages.base import START_UP_S, JobSetting, Params, Stage
from llmb_run.checks.storage.turns import MORE_TURNS
from llmb_run.contract.grouping import grouped
from llmb_run.contract.paths import FOLDER_SEPARATOR
from llmb_run.contract.records import storage as names
from llmb_run.contract.records.measurement import FaultKind, Note
from llmb_run.report.faults import Scope, Subject
from llmb_run.topology.hostlist import in_order, some_nodes

_ALONE = (names.WRITE_ALONE, names.READ_ALONE)
_OF_NODES = (*_ALONE, names.CREATE_FILES, names.READ_FILES, names.COLD_IMPORT)
_TOTALS = {names.WRITE_TOTAL: "write", names.READ_TOTAL: "read"}
_FAULTS: dict[str, FaultKind] = {names.MOUNT: "error", names.ANSWER: "wrong_answer"}
_CONTRACT = "acceptance.contract.storage"
_CONTRACT_TOLERANCE = 0.1
# Beyond its turns, for each path: for small files, removing files and mounts that hang.
_MARGIN_S = 600


class StorageStage(Stage):
    name = "storage"
    workload = names.WORKLOAD
    is_solo = True
    has_total = True
    partners_for_each = 1
    sizes = ("storage_seconds",)

    def subjects(self, evidence: Evidence, wanted: Sequence[str], working: list[str]) -> list[str]:
        return working if evidence.paths else []

    def params(self, setting: JobSetting) -> Params:
        turns = (2 + 3 * MORE_TURNS) * setting.usual["storage_turns"]
        longest_s = turns * setting.usual["storage_seconds"]
        longest_s += 2 * setting.usual["storage_total_seconds"] + _MARGIN_S
        limit_s = round(max(len(setting.paths), 1) * longest_s)
        return {"hang_timeout_s": limit_s, "time_limit": f"{limit_s + _MARGIN_S}s"}

    def own_params(self, setting: JobSetting) -> Params:
        params: Params = {"meeting_size": len(setting.nodes)}
        if setting.config.traits.shared_filesystem:  # or else there is only one job
            params["meeting_dir"] = setting.meeting_dir
        return params | {"path": FOLDER_SEPARATOR.join(setting.paths)}

    def expected_s(self, params: Mapping[str, float], devices: int) -> float:
        turns = min(params["meeting_size"], params["storage_turns"])
        of_path = (2 * turns + 2) * params["storage_seconds"] + 2 * params["storage_total_seconds"]
        return START_UP_S + params["paths"] * of_path

    def require(self, assessment: Assessment) -> None:
        for path in assessment.evidence.paths:
            for node in assessment.evidence.nodes:
                assessment.require(COMPLETION, Subject("node", node))
                for check in (names.MOUNT, *_ALONE):
                    assessment.require(check, Subject("node", node, path))
            for check in _TOTALS:
                if _promised(assessment, check, path):
                    assessment.require(check, Subject("cluster", path))

    def add_samples(self, assessment: Assessment) -> None:
        super().add_samples(assessment)
        for run in assessment.runs:
            _add_mounts(assessment, run)
        add_speeds(assessment, _node_readings(assessment), lambda _: ())
        _add_totals(assessment)
        _explain_gaps(assessment)


def _node_readings(assessment: Assessment) -> list[Reading]:
    usual = {
        (id(job), note.topic, note.node, note.device): float(note.facts[names.USUAL])
        for _, job in assessment.jobs()
        for note in job.notes
        if note.topic in _ALONE
    }
    return [
        item._replace(usual=usual.get((id(item.job), item.measurement.name, *item.subject[1:])))
        for item in readings_of(assessment, _OF_NODES)
    ]


def _notes_of(run: StageRun) -> Iterator[tuple[JobEvidence, Note]]:
    return ((job, note) for job in run.jobs for note in job.notes if note.topic == names.STORAGE)


def _add_mounts(assessment: Assessment, run: StageRun) -> None:
    """Add what one run says about each mount. If all nodes have a fault, it is the server's."""
    for of_path in grouped(_notes_of(run), lambda item: item[1].device):
        path = str(of_path[0][1].device)
        tested: list[str] = []
        for job, note in of_path:
            if names.SUMMARY in note.facts:
                tested += _add_working(assessment, run, job, note)
        problems = [item for item in of_path if names.SUMMARY not in item[1].facts]
        for same in grouped(problems, lambda item: next(iter(item[1].facts))):
            job, first = same[0]
            [check] = first.facts
            texts = {note.node: note.facts[check] for _, note in same}
            if check in _FAULTS:
                is_common = not tested and len(texts) > 1
                _add_faults(assessment, run, job, check, path, texts, is_common)
            else:
                for node, text in texts.items():
                    _excuse_node(assessment, node, path, f"{path} {text}")
                if check == names.ABSENT and _is_everywhere(texts, assessment.evidence):
                    _forget(assessment, run, job, path)


def _add_working(assessment: Assessment, run: StageRun, job: JobEvidence, note: Note) -> list[str]:
    """Add the nodes that went through the whole test together, and return them."""
    path = str(note.device)
    nodes = note.facts[names.TESTED].split(",")
    if len(nodes) >= assessment.known.storage.get(path, (0, ""))[0]:
        assessment.known.storage[path] = len(nodes), note.facts[names.SUMMARY]
    if len(nodes) == 1 < len(assessment.evidence.nodes):
        # It may have written to its own disk, under a lost mount.
        _excuse_node(assessment, nodes[0], path, f"no other node tested {path} with it")
        return nodes
    scope = Scope(sizes=job.sizes)
    of_nodes = [Subject("node", node, path) for node in nodes]
    for check, subject in product(_FAULTS, [*of_nodes, Subject("cluster", path)]):
        assessment.clear(check, subject, run.attempt, job, scope)
    return nodes


def _add_faults(
    assessment: Assessment,
    run: StageRun,
    job: JobEvidence,
    check: str,
    path: str,
    texts: Mapping[str, str],
    is_common: bool,
) -> None:
    messages = {
        Subject("node", node, path): f"{node}: {path} {text}." for node, text in texts.items()
    }
    for node, text in texts.items():
        _excuse_node(assessment, node, path, f"{path} {text}")
    if is_common:
        nodes = in_order(texts)
        messages = {Subject("cluster", path): f"On {some_nodes(nodes)}: {path} {texts[nodes[0]]}."}
    # A wrong answer takes as long a test to clear.
    scope = ANY_SCOPE
    if check == names.ANSWER:
        scope = Scope(sizes={name: job.sizes[name] for name in StorageStage.sizes})
    for subject, message in messages.items():
        finding = found(_FAULTS[check], "storage", subject, check, message, names.ACTIONS[check])
        assessment.add(check, subject, Sample("faulty", run.attempt, job, scope, finding))


def _excuse_node(assessment: Assessment, node: str, path: str, reason: str) -> None:
    for check in (names.MOUNT, *_ALONE):
        assessment.excuse(check, Subject("node", node, path), reason)


def _is_everywhere(nodes: Collection[str], evidence: Evidence) -> bool:
    return len(nodes) == len(evidence.nodes) and not evidence.is_partial


def _forget(assessment: Assessment, run: StageRun, job: JobEvidence, path: str) -> None:
    """A file system that no node has any more cannot be retested, and has no faults either."""
    for fault in assessment.evidence.known_faults:
        if fault.stage == assessment.stage and fault.subject.path == path:
            scope = Scope(frozenset(assessment.evidence.nodes), fault.sizes)
            for _ in range(fault.runs):
                sample = Sample("good", run.attempt, job, scope, speed=math.inf)
                assessment.add(fault.check, fault.subject, sample)


def _promised(assessment: Assessment, check: str, path: str) -> ExpectedValue | None:
    terms = assessment.rules.contract.storage.get(path, {})
    if rate := terms.get(_TOTALS[check]):
        return ExpectedValue(rate, _CONTRACT_TOLERANCE, _CONTRACT, "all nodes at once")
    return None


def _add_totals(assessment: Assessment) -> None:
    """Judge the totals. Nodes that were slow or absent explain their own share of a shortfall."""
    evidence = assessment.evidence

    def derive(reading: Reading) -> list[ExpectedValue | None]:
        return [_promised(assessment, reading.measurement.name, reading.subject.name)]

    readings = readings_of(assessment, _TOTALS)
    taking_part = {id(item): _nodes_in(item) for item in readings}
    # A retest of a few nodes says nothing about the whole, so the report leaves it out.
    widest = {item.subject: 0 for item in readings}
    for item in readings:
        widest[item.subject] = max(widest[item.subject], len(taking_part[id(item)]))
    readings = [
        item for item in readings if len(taking_part[id(item)]) >= 0.75 * widest[item.subject]
    ]
    for reading, sample in judged(assessment, readings, derive):
        check, subject = reading.measurement.name, reading.subject
        if sample is None:
            continue
        nodes = taking_part[id(reading)]
        healthy = [node for node in nodes if not _is_slow(assessment, node, subject.name)]
        share = len(healthy) / len(evidence.nodes)
        sample = sample._replace(scope=replace(sample.scope, nodes=frozenset(nodes)))
        if sample.finding and evidence.is_partial:
            assessment.waive(check, subject)
            assessment.remarks.append(f"The total of {subject.name} needs the whole partition.")
        elif sample.finding and share < 1 and (sample.speed or 0) >= share * (sample.needed or 0):
            reason = f"The total of {subject.name} is low, but too few healthy nodes took part"
            assessment.excuse(check, subject, reason)
        else:
            assessment.add(check, subject, sample)


def _nodes_in(total: Reading) -> list[str]:
    of_node = names.WRITE if total.measurement.name == names.WRITE_TOTAL else names.READ
    return [
        str(item.labels["node"])
        for item in total.job.measurements
        if item.name == of_node and item.labels["path"] == total.subject.name
    ]


def _is_slow(assessment: Assessment, node: str, path: str) -> bool:
    samples = (assessment.samples.get((check, Subject("node", node, path))) for check in _ALONE)
    return any(own and own[-1].grade != "good" for own in samples)


def _explain_gaps(assessment: Assessment) -> None:
    """Say why a total that the contract promises has no sample."""
    for key in assessment.scopes.keys() - assessment.samples.keys() - assessment.excuses.keys():
        check, subject = key
        if check in _TOTALS and subject.name in assessment.known.storage:
            reason = f"{subject.name} has a total in the contract, but is local to each node"
            assessment.excuses[key] = reason

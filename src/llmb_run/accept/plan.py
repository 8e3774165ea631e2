"""What a dry run shows: the stages, how long they take, and what would prevent a pass."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from llmb_run.accept.evidence import SITE
from llmb_run.accept.jobs import StageJobs, numbers_in, sizes_of
from llmb_run.accept.judge import Judge
from llmb_run.accept.record import AcceptanceRequest
from llmb_run.accept.rules.domains import JoinedAssessment, topology_remarks
from llmb_run.accept.rules.references import has_published
from llmb_run.accept.schedule import can_run, groups_of
from llmb_run.accept.stages.base import Stage
from llmb_run.contract.grouping import grouped
from llmb_run.contract.hardware import hardware_of
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.planning.job import NativeJob
from llmb_run.report.faults import Fault
from llmb_run.schedulers.base import Unavailable
from llmb_run.topology.criteria import MATMUL
from llmb_run.topology.hostlist import some_nodes


@dataclass(frozen=True)
class PlannedStage:
    """The jobs that a stage would run if every node passes the earlier stages."""

    stage: str
    workload: str
    jobs: int
    nodes: int
    # How many things it must show.
    requirements: int
    expected_s: int
    time_limit_s: int
    params: dict[str, object]


@dataclass(frozen=True)
class AcceptancePlan:
    level: str
    partition: str | None
    nodes: list[str]
    devices: int
    # The nodes that would not be tested, with the reason.
    untested: dict[str, str]
    switches: list[str]
    paths: list[str]
    # What the topology keeps from being tested.
    remarks: list[str]
    stages: list[PlannedStage]
    # On a healthy cluster, without the time in the queue.
    expected_s: int
    baseline: str | None
    # Why no pass is possible, however well the tests go.
    obstacles: list[str]


def sample_jobs(jobs: StageJobs, judge: Judge, nodes: Sequence[str]) -> dict[Stage, NativeJob]:
    """Return one job of each stage that is known to have any."""
    samples = {}
    for stage in judge.stages:
        if can_run(stage, judge.evidence.can_pin) and (domains := _domains(judge, stage, nodes)):
            group = groups_of(stage, domains[0], judge.evidence)[0]
            samples[stage] = jobs.job(stage, group, domains[0], earlier=judge.earlier(stage, group))
    return samples


def _domains(judge: Judge, stage: Stage, nodes: Sequence[str]) -> list[list[str]]:
    """Return these nodes by domain, without the domains that would get no job."""
    assessment = judge.up_to(stage)[-1]
    nodes = stage.subjects(judge.evidence, nodes, list(nodes))
    if not isinstance(assessment, JoinedAssessment):
        return [list(nodes)] if nodes else []
    wanted = set(nodes)
    return [
        own
        for domain in assessment.domains
        if len(domain.evidence.nodes) > stage.needs_fabric
        and (own := [node for node in domain.evidence.nodes if node in wanted])
    ]


def plan_of(
    jobs: StageJobs,
    request: AcceptanceRequest,
    judge: Judge,
    unavailable: Mapping[str, Unavailable],
) -> AcceptancePlan:
    nodes = [node for node in request.scope.nodes if node not in unavailable]
    evidence = judge.evidence
    topology = evidence.topology.of(nodes)
    requirements = {item.stage: len(item.scopes) for item in judge.assessments}
    paths = {"paths": len(request.paths)}
    stages = [
        PlannedStage(
            stage=stage.name,
            workload=f"{job.recipe.key}_{job.model_size}",
            jobs=sum(len(groups_of(stage, own, evidence)) for own in _domains(judge, stage, nodes)),
            nodes=sum(map(len, _domains(judge, stage, nodes))),
            requirements=requirements[stage.name],
            expected_s=round(stage.expected_s(numbers_in(job.params) | paths, request.devices)),
            time_limit_s=job.allocation.time_limit_s,
            params=job.params,
        )
        for stage, job in sample_jobs(jobs, judge, nodes).items()
    ]
    untested = {node: str(unavailable[node]) for node in request.scope.nodes if node in unavailable}
    baseline = judge.rules.baseline
    return AcceptancePlan(
        level=request.level,
        partition=request.partition,
        nodes=nodes,
        devices=request.devices,
        untested=untested,
        switches=[
            name
            for leaf in dict.fromkeys(topology.leaf_of.values())
            for name in topology.switches_in(leaf)
        ],
        paths=request.paths,
        remarks=list(topology_remarks(evidence.topology, evidence.nodes)),
        stages=stages,
        expected_s=sum(stage.expected_s for stage in stages),
        baseline=baseline.id if baseline else None,
        obstacles=list(_obstacles(request, judge, stages, untested)),
    )


def _obstacles(
    request: AcceptanceRequest,
    judge: Judge,
    stages: Sequence[PlannedStage],
    untested: Mapping[str, str],
) -> Iterator[str]:
    rules = judge.rules
    for nodes in grouped(untested, untested.get):
        yield f"{some_nodes(nodes)} would be untested ({untested[nodes[0]]})."
    if request.has_fabric and len(judge.evidence.nodes or request.scope.nodes) == 1:
        yield "One node alone cannot show that its link works. Add others to --nodelist."
    fabrics = judge.evidence.topology.fabrics(judge.evidence.nodes)
    if len(fabrics) > 1 and (alone := [own[0] for own in fabrics if len(own) == 1]):
        yield f"The link of {some_nodes(alone)} cannot be tested, as its fabric has no other node."
    earlier = (
        {item.check for item in rules.baseline.figures if item.is_reference}
        if rules.baseline
        else set()
    )
    has_reference = {
        MATMUL: has_published(MATMUL, request.gpu_type) and "matmul_size" not in request.overrides,
        # A GPU's ports give their own rate.
        PAIR_BANDWIDTH: not request.has_fabric
        or not rules.on_cpu
        or bool(rules.contract.port_gbit),
    }
    for check in (check for check, has in has_reference.items() if not has):
        if (
            check not in {*rules.for_device(hardware_of(request.gpu_type).name).expect, *earlier}
            and not rules.peers_only
        ):
            yield f"{check} has no reference value. Set {SITE}.{check}, or give --peers-only."
    yield from _out_of_reach(judge.evidence.known_faults if stages else (), stages, request.devices)


def _out_of_reach(
    faults: Sequence[Fault], stages: Sequence[PlannedStage], devices: int
) -> Iterator[str]:
    """Yield a line for the open faults that these stages are too weak to clear."""
    sizes = {stage.stage: sizes_of(stage.params, devices) for stage in stages}
    too_strong = [
        fault
        for fault in faults
        if fault.stage not in sizes
        or any(sizes[fault.stage].get(name, size) < size for name, size in fault.sizes.items())
    ]
    for same in grouped(too_strong, lambda fault: (fault.acceptance, fault.stage)):
        names = {name for fault in same for name in fault.subject.nodes or [fault.subject.name]}
        yield (
            f"{same[0].acceptance} found a fault in {some_nodes(names - {''}) or 'the cluster'}, "
            f"with a stronger {same[0].stage} stage than this would run."
        )

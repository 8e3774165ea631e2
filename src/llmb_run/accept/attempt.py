"""Runs an acceptance attempt, from its request to its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from llmb_run import __version__
from llmb_run.accept import request as requests
from llmb_run.accept.document import AcceptanceDocument
from llmb_run.accept.evidence import Evidence, Rules, Stage, StageRun
from llmb_run.accept.jobs import StageJobs, cluster_for_stages
from llmb_run.accept.model import Acceptance, EarlierAttempt, Judgement
from llmb_run.accept.reading import runs_of, stage_run
from llmb_run.accept.record import (
    REPORT_FILE,
    VERDICT_FILE,
    AcceptanceAttempt,
    AcceptanceRequest,
    SentStep,
)
from llmb_run.accept.references import ExpectedValue
from llmb_run.accept.request import AcceptFlags
from llmb_run.accept.rules.judge import judge
from llmb_run.accept.rules.links import Links
from llmb_run.accept.running import StepRunner
from llmb_run.accept.schedule import Scope, groups_of, next_step
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import SystemFailure, UserError, Warn
from llmb_run.contract.files import write_atomically
from llmb_run.contract.grouping import grouped
from llmb_run.contract.hardware import CPU
from llmb_run.jobs import tracking
from llmb_run.jobs.run_batch import BatchRunner, Listener
from llmb_run.jobs.submission import Submitter
from llmb_run.planning.job import NativeJob
from llmb_run.render.formats import render
from llmb_run.runs.batch import Batch
from llmb_run.runs.store import Store
from llmb_run.runs.tags import new_acceptance_tag
from llmb_run.schedulers.base import Unavailable, configured_scheduler, exclusion_flag
from llmb_run.topology.hostlist import compress, in_order
from llmb_run.topology.tree import Topology


@dataclass(frozen=True)
class PlannedStage:
    """The jobs that a stage would run if every node passes the earlier stages."""

    stage: Stage
    workload: str
    jobs: int
    nodes: int
    time_limit_s: int
    params: dict[str, object]


@dataclass(frozen=True)
class AcceptancePlan:
    """What a dry run shows."""

    level: str
    partition: str | None
    nodes: list[str]
    # The nodes that would not be tested, with the reason.
    untested: dict[str, str]
    switches: list[str]
    stages: list[PlannedStage]


class Acceptor:
    """Starts, resumes or retests an acceptance, as the options say."""

    def __init__(self, cluster: Cluster, options: AcceptFlags, warn: Warn) -> None:
        cluster = cluster_for_stages(cluster, warn)
        self._cluster = cluster
        self._options = options
        self._warn = warn
        self._store = Store(cluster.config.llmb_install)
        self._scheduler = configured_scheduler(cluster, warn)
        # The attempts that have ended, and the evidence of all steps so far.
        self._earlier: list[AcceptanceAttempt] = []
        self._runs: list[StageRun] = []
        self._attempt: AcceptanceAttempt | None = None
        self._request = self._choose_request()
        self._jobs = StageJobs(self._scheduler, self._request, warn)

    def plan(self) -> AcceptancePlan:
        """Plan each stage's job, and submit nothing."""
        request = self._request
        unavailable = self._unavailable() or {}
        nodes = [node for node in request.scope.nodes if node not in unavailable]
        stages = [
            PlannedStage(
                stage=stage,
                workload=f"{job.recipe.key}_{job.model_size}",
                jobs=len(groups_of(stage, nodes, bool(request.nodes))),
                nodes=len(nodes),
                time_limit_s=job.allocation.time_limit_s,
                params=job.params,
            )
            for stage, job in self._sample_jobs(nodes).items()
        ]
        untested = {
            node: str(unavailable[node]) for node in request.scope.nodes if node in unavailable
        }
        switches = list(dict.fromkeys(Topology.parse(request.topology).of(nodes).leaf_of.values()))
        return AcceptancePlan(request.level, request.partition, nodes, untested, switches, stages)

    def run(self, listener: Listener[AcceptanceAttempt]) -> Acceptance:
        """Run the remaining stages, then store and return the verdict."""
        attempt = self._attempt
        if attempt is None or attempt.finished_at is None:
            # Check every stage's job now, so that a late stage does not fail after a long wait.
            samples = self._sample_jobs(self._request.scope.nodes)
            Submitter(self._cluster, self._warn).check(list(samples.values()))
        if attempt is None:
            attempt = AcceptanceAttempt.create(
                self._store.install, new_acceptance_tag(), self._request
            )
        listener.began(attempt)
        if attempt.finished_at:
            self._read(attempt)
        else:
            try:
                self._run_steps(attempt, BatchRunner(self._cluster, self._warn, listener))
            except SystemFailure as error:
                raise SystemFailure(
                    *error.problems, "Continue with `llmb-run accept --resume`."
                ) from None
            attempt.finish(requests.now())
        acceptance = self._acceptance(attempt)
        document = AcceptanceDocument(acceptance)
        try:
            write_atomically(attempt.dir / VERDICT_FILE, render(document, "json"))
            write_atomically(attempt.dir / REPORT_FILE, render(document, "html"))
        except OSError as error:
            self._warn(f"The verdict could not be stored: {SystemFailure.of(error)}")
        return acceptance

    def _choose_request(self) -> AcceptanceRequest:
        options = self._options
        if not (options.resume or options.retest):
            return requests.first_request(self._scheduler, options)
        latest = requests.latest_attempt(self._scheduler, options)
        *self._earlier, _ = latest.chain()
        for attempt in self._earlier:
            self._read(attempt)
        if options.resume:
            latest.request = requests.with_queue_time(latest.request, options)
            self._attempt = latest
            return latest.request
        if latest.finished_at is None:
            raise UserError(f"{latest.id} has not ended. Finish it with --resume, and then retest.")
        settled = len(self._runs)
        self._read(latest)
        judgement = judge(self._evidence(latest.request), self._rules(latest.request))
        request = requests.retest_request(self._scheduler, options, latest, judgement)
        if request.scope.nodes or request.scope.switches or request.scope.stages:
            self._earlier.append(latest)
            return request
        self._warn(f"Nothing is left to retest, so this is the verdict of {latest.id}.")
        del self._runs[settled:]
        self._attempt = latest
        return latest.request

    def _read(self, attempt: AcceptanceAttempt) -> None:
        """Add the evidence of an attempt that has ended."""
        for index, step in enumerate(attempt.steps()):
            runs = runs_of(step, self._store)
            tracking.refresh(list(runs.values()), self._cluster, self._warn)
            self._runs.append(stage_run(attempt, index, step, runs))

    def _run_steps(self, attempt: AcceptanceAttempt, runner: BatchRunner) -> None:
        steps = attempt.steps()
        index = 0
        while step := steps[index] if index < len(steps) else self._add_step(attempt, index):
            known_rate = 0.0
            if step.stage == "fabric":
                request = self._request
                known_rate = Links(self._evidence(request), self._rules(request)).typical_rate
            plan_job = partial(self._jobs.job, step.stage, known_rate=known_rate)
            runs = StepRunner(runner, self._scheduler, attempt, index, step, plan_job).run()
            self._runs.append(stage_run(attempt, index, step, runs))
            index += 1

    def _add_step(self, attempt: AcceptanceAttempt, index: int) -> SentStep | None:
        request = self._request
        evidence = self._evidence(request)
        scope = request.scope
        if not request.nodes and scope.attempt == 0 and evidence.nodes:
            scope = Scope(0, list(evidence.nodes))  # we now know where the first jobs ran
        step = next_step(evidence, scope, self._rules(request), self._unavailable())
        if step is None:
            return None
        return attempt.add_step(index, SentStep(**vars(step), batch=Batch.create(self._store).id))

    def _unavailable(self) -> dict[str, Unavailable] | None:
        """Return the nodes that are unavailable now. With --queue-time, busy ones are available."""
        request = self._request
        pool = self._scheduler.node_pool(request.partition, request.reservation)
        if pool is None:
            return None
        return {
            node: reason
            for node, reason in requests.unavailable_of(pool, request.nodes).items()
            if not (request.queue_time_s and reason.kind == "busy")
        }

    def _sample_jobs(self, nodes: Sequence[str]) -> dict[Stage, NativeJob]:
        """Return one job of each stage."""
        if not nodes:
            return {}
        return {
            stage: self._jobs.job(stage, groups_of(stage, nodes, bool(self._request.nodes))[0])
            for stage in self._evidence(self._request).stages
        }

    def _evidence(self, request: AcceptanceRequest) -> Evidence:
        runs = [run for run in self._runs if run.attempt <= request.scope.attempt]
        seen = {node for run in runs for node in (*run.finished, *run.failed)}
        nodes = request.nodes or in_order(seen)
        topology = Topology.parse(request.topology)
        return Evidence(request.level, nodes, topology, runs, request.has_fabric)

    def _rules(self, request: AcceptanceRequest) -> Rules:
        config = self._cluster.config
        settings = config.acceptance
        expect = {
            check: ExpectedValue(item.value, item.tolerance, "acceptance.expect", "set by the site")
            for check, item in settings.expect.items()
        }
        return Rules(
            peers_only=request.peers_only or self._options.peers_only,
            expect=expect,
            tolerance=settings.tolerance,
            oversubscription=settings.oversubscription,
            on_cpu=config.gpu_type == CPU,
        )

    def _acceptance(self, attempt: AcceptanceAttempt) -> Acceptance:
        request = self._request
        rules = self._rules(request)
        judgement = judge(self._evidence(request), rules)
        failed = judgement.nodes_with("fail")
        first = (*self._earlier, attempt)[0].request
        return Acceptance(
            **vars(judgement),
            llmb_run=__version__,
            id=attempt.id,
            cluster=self._scheduler.cluster_name(),
            partition=request.partition,
            nodelist=request.nodelist,
            level=request.level,
            peers_only=rules.peers_only,
            overrides=request.overrides,
            user=request.user,
            started_at=first.started_at,
            finished_at=str(attempt.finished_at),
            exclude=exclusion_flag(self._cluster.config.scheduler, failed) if failed else None,
            drain=self._drain_commands(judgement),
            history=[self._earlier_attempt(earlier) for earlier in self._earlier],
        )

    def _drain_commands(self, judgement: Judgement) -> list[str]:
        reasons = judgement.reasons
        commands = (
            self._scheduler.drain_command(nodes, f"llmb-run accept: {reasons[nodes[0]]}")
            for nodes in grouped(judgement.nodes_with("fail"), reasons.get)
        )
        return [command for command in commands if command]

    def _earlier_attempt(self, attempt: AcceptanceAttempt) -> EarlierAttempt:
        request = attempt.request
        judgement = judge(self._evidence(request), self._rules(request))
        return EarlierAttempt(
            id=attempt.id,
            started_at=request.started_at,
            verdict=judgement.verdict,
            tested=compress([*request.scope.nodes, *request.scope.switches]),
            untested=compress(judgement.nodes_with("untested")),
            findings=[finding for finding in judgement.findings if finding.severity == "fail"],
        )

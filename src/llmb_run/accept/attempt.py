"""Runs an acceptance attempt, from its request to its verdict."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from llmb_run.accept import request as requests
from llmb_run.accept import revisions, settings
from llmb_run.accept.dossier import Circumstances, Collected, Dossier, evidence_of
from llmb_run.accept.evidence import EarlierPass, Rules, StageRun
from llmb_run.accept.jobs import StageJobs, cluster_for_stages
from llmb_run.accept.judge import Judge
from llmb_run.accept.memory import allowed_by, cleared_by, faults_within, standings_of
from llmb_run.accept.model import Acceptance, Revision
from llmb_run.accept.plan import AcceptancePlan, plan_of, sample_jobs
from llmb_run.accept.reading import runs_of, stage_run
from llmb_run.accept.record import AcceptanceAttempt, AcceptanceRequest, SentStep, now
from llmb_run.accept.request import AcceptFlags
from llmb_run.accept.running import StepRunner
from llmb_run.accept.schedule import Targets, next_step
from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import SystemFailure, UserError, Warn, ignore
from llmb_run.jobs import tracking
from llmb_run.jobs.run_batch import BatchRunner, Listener
from llmb_run.jobs.submission import Submitter
from llmb_run.planning.job import NativeJob
from llmb_run.report.faults import Fault
from llmb_run.report.standing import Standings, acceptance_folders
from llmb_run.runs.batch import Batch
from llmb_run.runs.store import Store
from llmb_run.runs.tags import new_acceptance_tag
from llmb_run.schedulers.base import Unavailable, configured_scheduler
from llmb_run.topology.hostlist import in_order


class Acceptor:
    """Starts, resumes or retests an acceptance, as the options say."""

    def __init__(self, cluster: Cluster, options: AcceptFlags, warn: Warn) -> None:
        self._warn = warn
        self._store = Store(cluster.config.llmb_install)
        if requests.packs_the_last(options) and acceptance_folders(self._store.install):
            warn("No test is run: this packs the last acceptance. For a new one, give --level.")
            options = replace(options, resume=True)
        self._options = options
        self._cluster = cluster
        if not options.is_triage:  # which may run in a job of its own, as under scrontab
            self._cluster = configured_scheduler(cluster, warn).in_allocation() or cluster
        self._scheduler = configured_scheduler(self._cluster, warn)
        # The attempts that have ended, and the evidence of all steps so far.
        self._earlier: list[AcceptanceAttempt] = []
        self._runs: list[StageRun] = []
        self._attempt: AcceptanceAttempt | None = None
        self._last_judge: Judge | None = None
        # What the last verdict was judged from.
        self.dossier: Dossier | None = None
        self._request = self._choose_request()
        self._cluster = cluster_for_stages(
            self._cluster, self._request.devices, warn, self._request.other_gpu_types
        )
        self._scheduler = configured_scheduler(self._cluster, warn)

    def plan(self) -> AcceptancePlan:
        """Plan each stage's job, and submit nothing."""
        return plan_of(self._jobs, self._request, self._judge(self._request), self._unavailable())

    def run(self, listener: Listener[AcceptanceAttempt]) -> Acceptance:
        """Run the remaining stages, then store and return the verdict."""
        attempt = self._attempt
        if attempt is None or attempt.finished_at is None:
            # Check every stage's job now, so that a late stage does not fail after a long wait.
            samples = sample_jobs(self._jobs, self._judge(self._request), self._request.scope.nodes)
            Submitter(self._cluster, self._warn).check(list(samples.values()))
        if attempt is None:
            self._request = replace(self._request, harmless=self._jobs.harmless_overrides())
            attempt = AcceptanceAttempt.create(
                self._store.install, new_acceptance_tag(), self._request
            )
            self._attempt = attempt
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
            attempt.finish(now())
        return self._give_verdict([*self._earlier, attempt])

    @cached_property
    def _jobs(self) -> StageJobs:
        return StageJobs(self._scheduler, self._request, self._warn)

    @cached_property
    def _standings(self) -> Standings:
        """The other verdicts, as they were when this launcher started."""
        return standings_of(self._store.install, ignore, self._own_ids)

    @property
    def _own_ids(self) -> list[str]:
        return [attempt.id for attempt in (*self._earlier, self._attempt) if attempt]

    def _choose_request(self) -> AcceptanceRequest:
        options = self._options
        if not (options.resume or options.retest):
            request = requests.first_request(self._scheduler, options, self._warn)
            baseline = (
                None
                if options.baseline
                else settings.last_pass(self._store.install, self._standings, request.partition)
            )
            return replace(
                request, rules=self._rules(replace(request, rules=Rules(baseline=baseline)))
            )
        latest = requests.latest_attempt(
            self._scheduler, options, Standings.of(self._store.install, ignore)
        )
        *self._earlier, self._attempt = latest.chain()
        for attempt in self._earlier:
            self._read(attempt)
        if options.resume:
            self._attempt.request = requests.with_queue_time(latest.request, options)
            return self._attempt.request
        if latest.finished_at is None:
            raise UserError(f"{latest.id} has not ended. Finish it with --resume, and then retest.")
        settled = len(self._runs)
        self._read(latest)
        if not revisions.has_verdict(latest):  # its launcher was killed at the last moment
            self._give_verdict([*self._earlier, latest])
        request = requests.retest_request(
            self._scheduler, options, latest, self._judge(latest.request)
        )
        if request.scope.nodes or request.scope.switches or request.scope.stages:
            self._earlier.append(latest)
            self._attempt = None
            return replace(request, rules=self._rules(request))
        self._warn(f"Nothing is left to retest, so this is the verdict of {latest.id}.")
        del self._runs[settled:]
        return latest.request

    def _read(self, attempt: AcceptanceAttempt) -> None:
        """Add the evidence of an attempt that has ended."""
        for index, step in enumerate(attempt.steps()):
            runs = runs_of(step, self._store)
            tracking.refresh(
                [run for own in runs.values() for run in own], self._cluster, self._warn
            )
            self._runs.append(stage_run(attempt, index, step, runs))

    def _run_steps(self, attempt: AcceptanceAttempt, runner: BatchRunner) -> None:
        steps = attempt.steps()
        index = 0
        while step := steps[index] if index < len(steps) else self._add_step(attempt, index):
            plan_job = partial(self._job_of, step, self._step_judge())
            last = StepRunner(runner, self._scheduler, attempt, index, step, plan_job).run()
            shutil.rmtree(self._jobs.meeting_dir(step.batch), ignore_errors=True)
            runs = runs_of(step, self._store)
            for job, run in last.items():  # these have the states that the wait ended on
                runs[job] = [*(item for item in runs.get(job, ()) if item.dir != run.dir), run]
            self._runs.append(stage_run(attempt, index, step, runs))
            index += 1

    def _job_of(self, step: SentStep, judge: Judge, nodes: Sequence[str]) -> NativeJob:
        stage = self._request.stage(step.stage)
        together = in_order({node for group in step.groups for node in group})
        return self._jobs.job(stage, nodes, together, step.batch, judge.earlier(stage, nodes))

    def _step_judge(self) -> Judge:
        self._last_judge = self._judge(self._request, self._last_judge)
        return self._last_judge

    def _add_step(self, attempt: AcceptanceAttempt, index: int) -> SentStep | None:
        request = self._request
        judge = self._step_judge()
        targets = request.scope
        if not request.nodes and targets.attempt == 0 and judge.evidence.nodes:
            targets = Targets(0, list(judge.evidence.nodes))  # we now know where the first jobs ran
        step = next_step(judge, targets, self._unavailable())
        if step is None:
            # A second launcher may have seen other nodes available, and gone on.
            return next(iter(attempt.steps()[index:]), None)
        return attempt.add_step(
            index, SentStep(**vars(step), batch=Batch.create(self._store).id, sent_at=time.time())
        )

    def _unavailable(self) -> dict[str, Unavailable]:
        """Return the nodes that are unavailable now. With --queue-time, busy ones are available."""
        request = self._request
        pool = self._scheduler.node_pool(request.partition, request.reservation)
        unavailable = requests.unavailable_of(pool, request.nodes) if pool else {}
        unavailable |= requests.unlike_nodes(self._scheduler, pool, request.devices)
        for node, count in request.listed_gpus.items():
            if count < request.devices:
                unavailable[node] = Unavailable("other", f"Slurm lists only {count} GPU(s) on it")
        return {
            node: reason
            for node, reason in unavailable.items()
            if not (request.queue_time_s and reason.kind == "busy")
        }

    def _rules(self, request: AcceptanceRequest) -> Rules:
        """Return today's settings. The baseline stays the one that the acceptance began with."""
        options = self._options
        baseline = request.rules.baseline if request.rules else None
        if options.baseline:
            baseline = self._named_baseline
        return settings.rules_of(
            self._cluster,
            request.peers_only or options.peers_only,
            baseline,
            request.other_gpu_types,
        )

    @cached_property
    def _named_baseline(self) -> EarlierPass | None:
        return settings.named_pass(self._store.install, str(self._options.baseline))

    def _judge(self, request: AcceptanceRequest, previous: Judge | None = None) -> Judge:
        known = self._known_faults(request, self._standings)
        return Judge(evidence_of(request, self._runs, known), self._rules(request), previous)

    def _known_faults(self, request: AcceptanceRequest, standings: Standings) -> list[Fault]:
        if request.is_triage:  # it could not clear them
            return []
        evidence = evidence_of(request, self._runs)
        return list(faults_within(standings, evidence, request.partition, self._own_ids))

    def _give_verdict(self, attempts: list[AcceptanceAttempt]) -> Acceptance:
        *earlier, attempt = attempts
        request = attempt.request
        collected = Collected({item.id: item.request for item in attempts}, list(self._runs))
        history = list(map(revisions.as_history, earlier))
        rules = self._rules(request)
        while True:
            # Another acceptance may have found a fault while this one ran.
            standings = standings_of(self._store.install, self._warn, self._own_ids)
            before = revisions.revisions_of(attempt)
            known = self._known_faults(request, standings)
            if before and self._options.resume:
                known = self._without_waived(known, rules, before[-1])
            nodes = set(request.nodes)
            wrong_answers = [
                item
                for item in standings.past_wrong_answers()
                if nodes.intersection(item.subject.nodes)
            ]
            circumstances = Circumstances(
                rules, str(attempt.finished_at), known, wrong_answers, history, before
            )
            self.dossier = Dossier(collected, circumstances)
            acceptance = self.dossier.acceptance(
                len(before) + 1, drain=self._scheduler.drain_command
            )
            try:
                if revisions.store(
                    attempt, acceptance, self.dossier.status(cleared_by(standings, self._own_ids))
                ):
                    return acceptance
            except OSError as error:
                self._warn(f"The verdict could not be stored: {SystemFailure.of(error)}")
                return acceptance

    def _without_waived(self, faults: list[Fault], rules: Rules, last: Revision) -> list[Fault]:
        """Judging again is the one way to lower a limit that a part has failed.

        This acceptance's own faults then follow from its evidence, as far as that still exists.
        """
        has_changed = (
            last.settings is None or replace(last.settings, peers_only=rules.peers_only) != rules
        )
        jobs = {job.job_id for run in self._runs for job in run.jobs}
        return [
            replace(fault, speed=None) if allowed_by(rules, fault) else fault
            for fault in faults
            if not (
                has_changed and fault.acceptance in self._own_ids and fault.finding.job_id in jobs
            )
        ]

"""Finding the later run that shows that a failed job or a faulty node is healthy again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from llmb_run.contract.records.measurement import Finding
from llmb_run.contract.records.result import DEVICE_SPEED, Result
from llmb_run.contract.records.slow_parts import PAIR_BANDWIDTH
from llmb_run.report.key import by_setup
from llmb_run.report.model import JobFinding
from llmb_run.report.selection import RunSelection, Submissions
from llmb_run.report.standing import Standings
from llmb_run.runs.run import Run

# Speeds are compared with the job's other parts, which may all be slow in a smaller job.
_MIN_NODES = {DEVICE_SPEED: 2, PAIR_BANDWIDTH: 3}


@dataclass(frozen=True)
class _Tested:
    """What a valid run has tested."""

    run: Run
    nodes: set[str]
    ranks_per_node: float
    pairs: set[frozenset[str]]

    @classmethod
    def of(cls, run: Run, result: Result) -> "_Tested":
        pairs = {
            frozenset((str(item.labels["node"]), str(item.labels["peer"])))
            for item in result.measurements
            if item.name == PAIR_BANDWIDTH and item.labels.keys() == {"node", "peer"}
        }
        return cls(run, set(result.nodes), result.world_size / max(len(result.nodes), 1), pairs)

    def could_find(self, finding: Finding, found_in: "_Tested") -> bool:
        """Whether this run would have shown the fault, had it still been there."""
        if not self.nodes.issuperset(finding.nodes or found_in.nodes):
            return False
        if self.ranks_per_node < found_in.ranks_per_node:
            return False  # it may have left the faulty device out
        if len(self.nodes) < min(len(found_in.nodes), _MIN_NODES.get(finding.check, 1)):
            return False
        if finding.check == PAIR_BANDWIDTH and found_in.pairs:
            return any(pair.issuperset(finding.nodes) for pair in self.pairs)
        return True


class Retests:
    """Says which failures among some runs have been retested, and by which job.

    Only a later submission counts as a retest. If one repeat passes and another fails, the fault
    is intermittent.
    """

    def __init__(
        self, runs: Sequence[Run], submissions: Submissions, selection: RunSelection
    ) -> None:
        self._runs = runs
        self._submissions = submissions
        self._selection = selection

    @property
    def standings(self) -> Standings:
        return self._selection.standings

    def findings(self, run: Run) -> list[JobFinding]:
        """Return a run's findings. A failing one names the job that cleared it, if any."""
        if run.result is None or not run.result.findings:
            return []
        found_in = _Tested.of(run, run.result)
        return [
            JobFinding(
                **vars(finding),
                job_id=run.record.job_id,
                retested_by=self._job_that_cleared(finding, found_in),
            )
            for finding in run.result.findings
        ]

    def job_that_replaced(self, failed: Run) -> str | None:
        """Return the later job that did a failed run's work and gave a valid result."""
        replacement = self._replacements.get(failed)
        return replacement.record.job_id if replacement else None

    @cached_property
    def _replacements(self) -> dict[Run, Run]:
        failed = {run for run in self._runs if run.failed}
        if not failed:
            return {}
        # `submit --resume` has replaced a batch's failed runs once all its planned runs are valid.
        replacements: dict[Run, Run] = {}
        with_plan = set()
        for batch_id in {run.record.batch for run in failed}:
            for work in self._selection.plans.of(batch_id):
                with_plan.add(batch_id)
                valid = [run for run in work.runs if run.fault is None]
                if valid and len(valid) >= work.job["count"]:
                    replacements |= {run: valid[-1] for run in work.runs if run in failed}
        for runs in by_setup(self._runs):
            newest = next((run for run in reversed(runs) if run.fault is None), None)
            for run in failed.intersection(runs):
                if newest is None or not self._submissions.is_later(newest, than=run):
                    continue
                if run.record.batch not in with_plan or run.record.batch != newest.record.batch:
                    replacements.setdefault(run, newest)
        return replacements

    def _job_that_cleared(self, finding: Finding, found_in: _Tested) -> str | None:
        if finding.severity != "fail":
            return None
        workload = found_in.run.record.workload
        node = next(iter(finding.nodes), None)
        last_found = self._last_found[workload, finding.check, frozenset(finding.nodes)]
        for tested in reversed(self._tested.get((workload, node), [])):
            if tested.run.record.order <= last_found.record.order:
                break
            is_later = self._submissions.is_later(tested.run, than=last_found)
            if is_later and tested.could_find(finding, found_in):
                return tested.run.record.job_id
        stage = _stage_that_tests(finding, found_in.run)
        ended_at = last_found.record.submitted_at + (last_found.status.elapsed_s or 0)
        proofs = [self.standings.proof_after(node, stage, ended_at) for node in finding.nodes]
        return proofs[0].job_id if proofs and proofs[0] and all(proofs) else None

    @cached_property
    def _last_found(self) -> dict[tuple[str, str, frozenset[str]], Run]:
        """The last run that found each fault, by workload, check and nodes."""
        faults = [
            (run, finding.check, frozenset(finding.nodes))
            for run in self._runs
            if run.result
            for finding in run.result.findings
            if finding.severity == "fail"
        ]
        by_node = {
            (run.record.workload, check, node): run
            for run, check, nodes in faults
            for node in nodes
        }
        last_found = {}
        for run, check, nodes in faults:
            workload = run.record.workload
            runs = [run, *(by_node[workload, check, node] for node in nodes)]
            last_found[workload, check, nodes] = max(runs, key=lambda run: run.record.order)
        return last_found

    @cached_property
    def _tested(self) -> dict[tuple[str, str | None], list[_Tested]]:
        """The valid runs by workload and node. The node None has all of the workload's runs."""
        by_node: dict[tuple[str, str | None], list[_Tested]] = {}
        for run in self._runs:
            if run.result and run.fault is None:
                tested = _Tested.of(run, run.result)
                for node in (None, *tested.nodes):
                    by_node.setdefault((run.record.workload, node), []).append(tested)
        return by_node


def _stage_that_tests(finding: Finding, run: Run) -> str:
    """Return the stage of `accept` that would find this again. A site's check is its own stage."""
    if finding.check == PAIR_BANDWIDTH:
        return "fabric"
    if finding.check == DEVICE_SPEED:
        ranks = run.result.ranks if run.result else ()
        # A matmul does not show everything that slows a training step.
        in_steps = any(rank.slow_when and rank.host in finding.nodes for rank in ranks)
        return "training" if in_steps else "nodes"
    return run.record.workload

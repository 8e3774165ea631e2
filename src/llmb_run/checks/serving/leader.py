"""Directs the nodes through the sweep, so that all servers do the same work at the same time."""

from collections.abc import Sequence
from typing import Any

from llmb_run.checks.check import NodeSession
from llmb_run.checks.serving.figures import LoadFigures
from llmb_run.checks.serving.judging import Round, ServingJudge
from llmb_run.checks.storage.meeting import Roster
from llmb_run.contract.errors import SystemFailure
from llmb_run.contract.params.serving import ServingParams

# A step can take many minutes. Nodes answer after this long anyway, so that a dead one shows.
ANSWER_S = 5
# The task that asks only how the last step is going, and the states that a node can answer with.
WAIT = "wait"
RUNNING, DONE, FAILED = "running", "done", "failed"


class _NodeFailed(Exception):
    """A node's step has failed. The node reports why, which makes the result invalid."""


class ServingLeader:
    def __init__(self, session: NodeSession, roster: Roster) -> None:
        self._session = session
        self._roster = roster
        self._nodes = list(roster.nodes)
        self._params = ServingParams.of(session.spec.params)
        self._judge = ServingJudge(session, session.spec)

    def lead(self) -> None:
        if len(self._nodes) < self._session.node_count:
            raise SystemFailure(
                f"Only {len(self._nodes)} of {self._session.node_count} nodes came within "
                "start_timeout_s. All must start, and see the run directory."
            )
        try:
            self._sweep()
        except _NodeFailed as failure:
            print(f"Stopping the servers because of {failure}.")

    def _sweep(self) -> None:
        # One node downloads and converts the model, and the others then find it in the cache.
        self._do(self._nodes[:1], "fetch")
        self._do(self._nodes[1:], "fetch")
        self._do(self._nodes, "start")
        levels = {users: [self._round(users)] for users in self._params.concurrencies}
        highest = levels[self._params.concurrency]
        if self._judge.slow_among(highest[0]):
            print("A server was slower than its peers, so this level is repeated.")
            highest.append(self._round(self._params.concurrency, "-again"))
        self._judge.report_servers(highest)
        self._judge.report_limits(levels)

    def _round(self, users: int, suffix: str = "") -> Round:
        self._do(self._nodes, "line_up", users, f"concurrency-{users}{suffix}")
        figures = {
            (node, device): LoadFigures(**fields)
            for node, by_device in self._do(self._nodes, "measure").items()
            for device, fields in by_device.items()
        }
        self._judge.report_level(users, figures)
        print(f"concurrency {users}: {self._judge.per_device(figures):,.1f} tokens/s/device")
        return figures

    def _do(self, nodes: Sequence[str], step: str, *arguments: object) -> dict[str, Any]:
        """Have these nodes do a step, and return what each of them returned."""
        answers = self._roster.ask(nodes, step, *arguments, within_s=ANSWER_S)
        while True:
            if failed := [node for node, (state, _) in answers.items() if state == FAILED]:
                raise _NodeFailed(", ".join(failed))
            if silent := [node for node in nodes if node not in answers]:
                raise SystemFailure(f"{', '.join(silent)} stopped answering, so the job ends.")
            if all(state == DONE for state, _ in answers.values()):
                return {node: value for node, (_, value) in answers.items()}
            answers = self._roster.ask(nodes, WAIT, within_s=ANSWER_S)

"""The serving benchmark as a check: every node runs servers, and one also leads."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from llmb_run.checks.check import Check
from llmb_run.checks.serving.engines import engine_version
from llmb_run.checks.serving.leader import ANSWER_S, DONE, FAILED, RUNNING, WAIT, ServingLeader
from llmb_run.checks.serving.node import ServingNode
from llmb_run.checks.serving.process import ProgramFailed
from llmb_run.checks.storage.meeting import Meeting
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.serving_tools import AIPERF_RELEASE


class ServingCheck(Check):
    """Serves a model from each group of devices, and measures it with AIPerf."""

    @classmethod
    def versions(cls, spec: JobSpec) -> dict[str, str]:
        engine = spec.params["engine"]
        # A run of any other AIPerf is invalid.
        return {engine: engine_version(engine) or "unknown", "aiperf": AIPERF_RELEASE}

    def run(self) -> None:
        session = self.session
        self._node = ServingNode(session)
        self._thread = ThreadPoolExecutor(1)
        self._step = Future[Any]()
        session.before_end.append(self._node.close)
        patience_s = self.spec.params["start_timeout_s"]
        meeting = Meeting(session.run_dir / "meeting", session.node, session.node_count, patience_s)
        meeting.attend(
            self._serve, lambda roster: ServingLeader(session, roster).lead(), may_rejoin=False
        )
        if self._step.done() and (error := self._step.exception()):
            if isinstance(error, ProgramFailed) and error.lines:
                print("\n  | ".join([f"{session.node}: The end of its log:", *error.lines]))
            raise error

    def _serve(self, task: str, arguments: list[Any]) -> tuple[str, Any]:
        """Begin a step of the node, or go on waiting for the last. Return its state and value."""
        if task != WAIT:
            self._step = self._thread.submit(getattr(self._node, task), *arguments)
        if not wait([self._step], ANSWER_S).done:
            return RUNNING, None
        return (FAILED, None) if self._step.exception() else (DONE, self._step.result())

"""Leads the storage test, and reports for all nodes."""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from llmb_run.checks.storage.group import PathGroup
from llmb_run.checks.storage.meeting import Roster
from llmb_run.checks.storage.rates import PathRates
from llmb_run.contract.errors import UserError
from llmb_run.contract.paths import FOLDER_SEPARATOR
from llmb_run.contract.records import storage as names
from llmb_run.contract.records.measurement import UNREAD, Reporter
from llmb_run.topology.criteria import CRITERIA
from llmb_run.topology.hostlist import in_order, some_nodes

_IMPORT_LIMIT_S = 180
_IMPORT_ACTION = "Put the environment in a container image, or on the nodes' own disks."


class StorageLeader:
    """`accept` judges the figures and the notes itself. In any other job, this flags the faults."""

    def __init__(
        self, session: Reporter, params: Mapping[str, Any], nodes: int, ranks: int
    ) -> None:
        self._session = session
        self._params = params
        self._node_count = nodes
        self._streams = params["storage_streams"] or ranks // nodes
        self._is_for_accept = bool(params["meeting_size"])
        self._untested: list[str] = []

    def lead(self, roster: Roster) -> None:
        """Test each path. Raises UserError at the end if some node could not test one."""
        params = self._params
        if not self._is_for_accept and (late := self._node_count - len(roster.nodes)):
            self._untested.append(f"{late} node(s) did not join in time. Raise gather_s.")
        for path in params["path"].split(FOLDER_SEPARATOR):
            on_problem = partial(self._report_problem, path)
            group = PathGroup(roster, path, self._streams, params["storage_timeout_s"], on_problem)
            rates = PathRates(group, params, self._session)
            if summary := rates.measure():
                print(summary, flush=True)
                facts = {names.SUMMARY: summary, names.TESTED: ",".join(group.nodes)}
                self._session.note(names.STORAGE, facts, path)
            if not self._is_for_accept:
                self._flag_slow_nodes(path, rates)
            group.close()
        if params["cold_import"]:
            self._time_import(roster)
        if self._untested:
            raise UserError(*self._untested)

    def _report_problem(self, path: str, kind: str, nodes: Sequence[str], text: str) -> None:
        message = f"{some_nodes(nodes)}: {path} {text}."
        print(message, flush=True)
        if self._is_for_accept:
            for node in nodes:
                self._session.note(names.STORAGE, {kind: text}, path, node=node)
        elif kind in names.ACTIONS:
            self._session.flag(
                kind,
                message,
                part="storage",
                kind="wrong_answer" if kind == names.ANSWER else "error",
                nodes=nodes,
                action=names.ACTIONS[kind],
            )
        else:
            self._untested.append(message)

    def _flag_slow_nodes(self, path: str, rates: PathRates) -> None:
        for check, results in rates.alone.items():
            criterion = CRITERIA[check]
            slow = {node: result for node, result in results.items() if result.is_slow}
            for node, (rate, typical) in slow.items():
                self._session.flag(
                    check,
                    f"{node} {path}: {criterion.title} is at {rate / typical:.0%} of its peers.",
                    part="storage",
                    kind="slow",
                    nodes=node,
                    measured=rate,
                    expected=typical,
                    unit=criterion.unit,
                    action=criterion.action,
                )

    def _time_import(self, roster: Roster) -> None:
        session = self._session
        nodes = roster.nodes
        for task in ("forget", "import"):
            answers = roster.ask(nodes, task, _IMPORT_LIMIT_S, within_s=_IMPORT_LIMIT_S)
            nodes = [node for node, answer in answers.items() if "seconds" in answer]
            for problem in {answer.get("problem") for answer in answers.values()} - {None}:
                print(f"The import of torch was not timed: {problem}", flush=True)
                session.note(UNREAD, {"the time to import torch": problem})
        times = {node: answers[node]["seconds"] for node in nodes}
        for node, seconds in times.items():
            session.measure(names.COLD_IMPORT, seconds, "s", "lower", node=node)
        limit_s = self._params["cold_import_s"]
        if slow := in_order(node for node in times if times[node] > limit_s):
            seconds = statistics.median(times[node] for node in slow)
            session.flag(
                names.COLD_IMPORT,
                f"{some_nodes(slow)}: a cold import of torch takes {seconds:.0f} s, which every "
                "job and every restart may have to wait for.",
                severity="warn",
                part="storage",
                kind="slow",
                nodes=slow,
                measured=seconds,
                expected=limit_s,
                unit="s",
                action=_IMPORT_ACTION,
            )

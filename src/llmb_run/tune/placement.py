"""Chooses the nodes for the next trials, so that candidates are compared on the same nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmb_run.config.placement import Placement
from llmb_run.contract.errors import UserError
from llmb_run.runs.run import Run
from llmb_run.topology.hostlist import compress, expand
from llmb_run.tune.trials import TuningState

# How long trials wait for the chosen nodes while none of them is running. The longer wait is used
# once the shorter one has timed out, which can happen if an epilog tests each node.
_PATIENCE_S = 30
_LONG_PATIENCE_S = 120
# After this many groups in a row fail to get their nodes, the scheduler chooses the nodes.
_MAX_MISSES = 2


@dataclass(frozen=True)
class TrialGroup:
    """The trials to send now, and the nodes that they ask for or avoid."""

    numbers: Sequence[int]
    nodes: frozenset[str] = frozenset()
    avoided: frozenset[str] = frozenset()


class Placer:
    """Lets the scheduler place one trial, and sends the following trials to the same nodes.

    The verdict uses the nodes that the trials actually ran on. A bad choice therefore only costs
    extra trials, and a resumed tuning does not need to know about it.
    """

    def __init__(self, can_choose: bool, given: Placement) -> None:
        self._given = given
        try:
            self._listed = set(expand(given.nodelist or ""))
            self._excluded = set(expand(given.exclude or ""))
        except UserError:  # sbatch also accepts a file name
            can_choose = False
        self._can_choose = can_choose and "nodefile" not in given.options
        self._misses = 0
        self._min_patience_s = _PATIENCE_S
        self._unconstrained_wait_s = 0.0
        self._has_just_missed = False
        self._unavailable: frozenset[str] = frozenset()
        # The nodes that each trial asked for, by run id.
        self._asked: dict[str, frozenset[str]] = {}

    @property
    def patience_s(self) -> float:
        """How long to wait for chosen nodes: at least twice the last unconstrained trial's wait."""
        return max(self._min_patience_s, 2 * self._unconstrained_wait_s)

    def place(self, turn: Sequence[int], state: TuningState) -> TrialGroup:
        """Return the trials of this turn to send now, and their nodes."""
        if not self._can_choose:
            return TrialGroup(turn)
        last_good = state.last_good
        nodes = self._nodes_of(last_good) if last_good else frozenset()
        failure = _latest_if_failed(turn[0], state)
        if failure:
            # The nodes may have caused the failure, so try the candidate on other nodes.
            suspects = self._nodes_of(failure)
            works_since = last_good and last_good.record.order > failure.record.order
            if suspects & nodes or not works_since:
                may_avoid = not (self._listed or self._has_just_missed)
                return TrialGroup(turn[:1], avoided=suspects if may_avoid else frozenset())
        if self._misses >= _MAX_MISSES:
            return TrialGroup(turn)
        if not nodes or nodes == self._unavailable or not self._is_allowed(nodes):
            return TrialGroup(turn[:1])
        return TrialGroup(turn, nodes)

    def placement_of(self, group: TrialGroup) -> Placement:
        """Return the node lists that override the user's for this group."""
        if group.nodes:
            return Placement(nodelist=compress(group.nodes))
        if group.avoided:
            return Placement(exclude=compress(group.avoided | self._excluded))
        return Placement()

    def has_chosen(self, sent: Placement) -> bool:
        """Whether a job was sent with different node lists from the user's."""
        return self._can_choose and (
            sent.nodelist != self._given.nodelist or sent.exclude != self._given.exclude
        )

    def learn(
        self, group: TrialGroup, runs: Sequence[Run], was_missed: bool, waited_s: float
    ) -> None:
        """Record where a group ran. `was_missed` means that it was refused or never started."""
        self._asked |= {run.record.id: group.nodes for run in runs}
        self._has_just_missed = was_missed
        landed = [self._nodes_of(run) for run in runs if run.status.ended and not run.failed]
        if not (group.nodes or group.avoided):
            self._unconstrained_wait_s = waited_s
        if not group.nodes:
            if landed:
                self._unavailable = frozenset()
            return
        if group.nodes in landed:
            self._misses = 0
        elif was_missed or landed:
            self._misses += 1
        if was_missed:
            self._unavailable = group.nodes
            self._min_patience_s = _LONG_PATIENCE_S

    def _nodes_of(self, run: Run) -> frozenset[str]:
        """Return a trial's nodes, or the ones it asked for if it failed before reporting them."""
        reported = frozenset(run.result.nodes if run.result else ())
        return reported or self._asked.get(run.record.id, frozenset())

    def _is_allowed(self, nodes: frozenset[str]) -> bool:
        """Whether the nodes fit --nodelist and --exclude, which a resume may have changed."""
        is_listed = self._listed <= nodes or nodes <= self._listed
        return is_listed and nodes.isdisjoint(self._excluded)


def _latest_if_failed(number: int, state: TuningState) -> Run | None:
    """Return the candidate's latest trial if it failed. Cancelled trials are ignored."""
    trials = state.trials[number]
    latest = max([*trials.good, *trials.failed], key=lambda run: run.record.order, default=None)
    return latest if latest in trials.failed else None

"""Choosing the nodes of the next trials, so that candidates meet on the same ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llmb_run.config.placement import Placement
from llmb_run.contract.errors import UserError
from llmb_run.runs.run import Run
from llmb_run.topology.hostlist import compress, expand
from llmb_run.tune.trials import TuningState

# How long trials wait for chosen nodes while none of them runs: at first, and once that has
# proved too short, as it may where an epilog tests each node.
_PATIENCE_S = 30
_LONG_PATIENCE_S = 120
# After so many tries in a row that did not get their nodes, the scheduler chooses.
_MISSES_TO_GIVE_UP = 2


@dataclass(frozen=True)
class TrialGroup:
    """The trials to send now, and the nodes that they ask for or avoid."""

    numbers: Sequence[int]
    nodes: frozenset[str] = field(default_factory=frozenset)
    avoided: frozenset[str] = field(default_factory=frozenset)

    @property
    def is_free(self) -> bool:
        return not (self.nodes or self.avoided)


class Placer:
    """Sends one trial wherever there is room, and the others to its nodes.

    The verdict goes by where the trials did run. So a choice that fails only costs trials, and a
    resumed tuning need not know of it.
    """

    def __init__(self, can_choose: bool, given: Placement) -> None:
        self._given = given
        try:
            self._listed = set(expand(given.nodelist or ""))
            self._excluded = set(expand(given.exclude or ""))
        except UserError:  # sbatch also takes a file's name
            can_choose = False
        self._can_choose = can_choose and "nodefile" not in given.options
        self._misses = 0
        self._shortest_patience_s = _PATIENCE_S
        self._free_wait_s = 0.0
        self._has_just_missed = False
        self._unavailable: frozenset[str] = frozenset()
        # By run id.
        self._asked: dict[str, frozenset[str]] = {}

    @property
    def patience_s(self) -> float:
        """Chosen nodes are worth twice the wait of the last trial that could go anywhere."""
        return max(self._shortest_patience_s, 2 * self._free_wait_s)

    def place(self, turn: Sequence[int], standing: TuningState) -> TrialGroup:
        """Where the first trials of this turn go."""
        if not self._can_choose:
            return TrialGroup(turn)
        last_good = standing.last_good
        nodes = self._nodes_of(last_good) if last_good else frozenset()
        failure = _unanswered_failure(turn[0], standing)
        if failure:
            # The nodes may be to blame, so it is tried on others.
            suspects = self._nodes_of(failure)
            works_since = last_good and last_good.record.order > failure.record.order
            if suspects & nodes or not works_since:
                may_avoid = not (self._listed or self._has_just_missed)
                return TrialGroup(turn[:1], avoided=suspects if may_avoid else frozenset())
        if self._misses >= _MISSES_TO_GIVE_UP:
            return TrialGroup(turn)
        if not nodes or nodes == self._unavailable or not self._is_allowed(nodes):
            return TrialGroup(turn[:1])
        return TrialGroup(turn, nodes)

    def placement_of(self, placement: TrialGroup) -> Placement:
        """The node lists that take the place of the user's."""
        if placement.nodes:
            return Placement(nodelist=compress(placement.nodes))
        if placement.avoided:
            return Placement(exclude=compress(placement.avoided | self._excluded))
        return Placement()

    def has_chosen(self, sent: Placement) -> bool:
        """Whether these ask for other nodes than the user does."""
        return self._can_choose and (
            sent.nodelist != self._given.nodelist or sent.exclude != self._given.exclude
        )

    def learn(
        self, placement: TrialGroup, runs: Sequence[Run], was_missed: bool, waited_s: float
    ) -> None:
        """Take note of how these trials went. Missed ones were refused, or waited in vain."""
        self._asked |= {run.record.id: placement.nodes for run in runs}
        self._has_just_missed = was_missed
        landed = [self._nodes_of(run) for run in runs if run.status.ended and not run.failed]
        if placement.is_free:
            self._free_wait_s = waited_s
        if not placement.nodes:
            if landed:
                self._unavailable = frozenset()
            return
        if placement.nodes in landed:
            self._misses = 0
        elif was_missed or landed:
            self._misses += 1
        if was_missed:
            self._unavailable = placement.nodes
            self._shortest_patience_s = _LONG_PATIENCE_S

    def _nodes_of(self, run: Run) -> frozenset[str]:
        """A trial that has failed early does not say where it ran."""
        reported = frozenset(run.result.nodes if run.result else ())
        return reported or self._asked.get(run.record.id, frozenset())

    def _is_allowed(self, nodes: frozenset[str]) -> bool:
        """A resume may have brought another --nodelist or --exclude."""
        is_listed = self._listed <= nodes or nodes <= self._listed
        return is_listed and nodes.isdisjoint(self._excluded)


def _unanswered_failure(number: int, standing: TuningState) -> Run | None:
    """The candidate's latest trial that ran, if it failed."""
    trials = standing.trials[number]
    latest = max([*trials.good, *trials.failed], key=lambda run: run.record.order, default=None)
    return latest if latest in trials.failed else None

"""What is on record since a baseline and could not be judged, and so must not let others pass."""

from collections.abc import Hashable, Iterator, Sequence

from llmb_run.contract.grouping import grouped
from llmb_run.gate.baseline import Reference
from llmb_run.gate.evidence import SinceBaseline, identity_of
from llmb_run.gate.latest import CurrentSetup
from llmb_run.gate.matching import folded
from llmb_run.gate.verdicts import Judged, blank
from llmb_run.report.model import Configuration, Identity, Setup
from llmb_run.runs.store import Damage

# Where no run matches a reference, this many of the newest are searched for the closest.
_MAX_CANDIDATES = 8


class Obstacles:
    """The damaged records, and the configurations that no reference has judged."""

    def __init__(
        self,
        since: SinceBaseline,
        unjudged: Sequence[tuple[CurrentSetup, Configuration]],
    ) -> None:
        self._damaged: dict[Identity | None, list[Damage]] = {}
        for damage in since.damaged():
            identity = identity_of(damage)
            self._damaged.setdefault(folded(identity) if identity else None, []).append(damage)
        self._damaged_plans = list(since.damaged_plans())
        oldest_first = sorted(unjudged, key=lambda pair: pair[1].logical_time)
        self._unjudged = {
            folded(group[0][1].identity): group[-_MAX_CANDIDATES:]
            for group in grouped(oldest_first, lambda pair: pair[1].identity)
        }
        self._newest_by_request = {_request(pair[1]): pair for pair in oldest_first}

    def damage(self, identity: Identity, newest: float) -> list[str]:
        """What cannot be read, and may concern this work, whose newest run has this time."""
        damaged = [*self._damaged.get(folded(identity), []), *self._damaged.get(None, [])]
        damaged += [damage for planned_at, damage in self._damaged_plans if planned_at > newest]
        return [_cannot_read(damaged)] if damaged else []

    def of_other_work(self, covered: set[Identity]) -> Iterator[Judged]:
        """A verdict for damage to work that the baseline lacks, since it may hide a failure."""
        for identity, damaged in self._damaged.items():
            if identity is not None and identity not in covered:
                workload, model_size, dtype, scale = identity
                setup = Setup(
                    workload=workload,
                    model_size=model_size,
                    dtype=dtype,
                    scale=scale,
                    overrides={},
                    env={},
                    resources=None,
                    gpu_type="unknown",
                    proxy=False,
                    params={},
                )
                yield Judged(setup, blank(setup, "inconclusive", _cannot_read(damaged)))

    def closest_differences(self, reference: Reference) -> str:
        """How the unjudged work that is most like the reference differs. Empty if there is none."""
        differences = [
            current.differences(configuration, reference)
            for current, configuration in self._unjudged.get(folded(reference.identity), [])
        ]
        unlike = sorted((found for found in differences if found), key=len)
        return "; ".join(unlike[0]) if unlike else ""

    def unlike_successor(self, judged: Judged, reference: Reference) -> list[str]:
        """A doubt if the same request has since run as other work, as after a change of config."""
        successor = self._newest_by_request.get(_request(judged.subject))
        if successor is None or judged.newest is None:
            return []
        current, configuration = successor
        if configuration.logical_time <= judged.order:
            return []
        differences = "; ".join(current.differences(configuration, reference))
        job_id = configuration.job_ids[-1]
        return [f"the newer job {job_id} was not compared, as the work differs ({differences})"]


def _request(setup: Setup) -> Hashable:
    overrides = repr(sorted(setup.overrides.items()))
    return setup.identity, setup.proxy, overrides, frozenset(setup.env.items())


def _cannot_read(damaged: Sequence[Damage]) -> str:
    more = f" ({len(damaged) - 1} more cannot be read)" if len(damaged) > 1 else ""
    return f"a record cannot be read: {damaged[-1].message.rstrip('.')}{more}"

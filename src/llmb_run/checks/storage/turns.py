"""Gives each node a turn on a file system whose speed may change from one turn to the next.

A node that falls behind takes more turns, alternating with a typical node. It is held to what that
control reaches meanwhile, so a busy moment or a lucky one blames nobody.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from llmb_run.topology.criteria import STORAGE_TOLERANCE
from llmb_run.topology.peers import typical_of

# Runs one turn on these nodes at once, and returns the rates of those that still work.
Turn = Callable[[Sequence[str]], Mapping[str, float]]
MORE_TURNS = 4
_SUSPECT_SHARE = 0.9


class TurnResult(NamedTuple):
    """A node's best rate, and the rate that its peers could be relied on for at the time."""

    rate: float
    usual: float

    @property
    def is_slow(self) -> bool:
        return self.rate < (1 - STORAGE_TOLERANCE) * self.usual


def take_turns(nodes: Sequence[str], at_once: int, turn: Turn) -> dict[str, TurnResult]:
    def rates_of(some: Sequence[str]) -> dict[str, float]:
        waves = (some[start : start + at_once] for start in range(0, len(some), at_once))
        return {node: rate for wave in waves for node, rate in turn(wave).items()}

    first = rates_of(nodes)
    if not first:
        return {}
    typical = typical_of(list(first.values()), STORAGE_TOLERANCE)
    turns = {node: [rate] for node, rate in first.items()}

    def is_suspect(node: str) -> bool:
        return max(turns[node]) < _SUSPECT_SHARE * typical

    suspects = list(filter(is_suspect, first))
    others = (node for node in first if not is_suspect(node))
    controls = sorted(others, key=lambda node: abs(first[node] - typical))[:at_once]
    of_controls = [typical]
    for number in range(MORE_TURNS):
        if not suspects:
            break
        # The order changes, since a turn may use up what a rate limit allows the next one.
        order = (suspects, controls) if number % 2 else (controls, suspects)
        rates = rates_of(order[0]) | rates_of(order[1])
        for node in rates.keys() - controls:
            turns[node].append(rates[node])
        if of_wave := [rates[node] for node in controls if node in rates]:
            of_controls.append(statistics.median(of_wave))
        suspects = [node for node in suspects if node in rates and is_suspect(node)]
    results = {node: TurnResult(max(own), typical) for node, own in turns.items()}
    usual = min(statistics.median(of_controls), typical)
    for node in suspects:
        results[node] = TurnResult(max(turns[node]), usual * (1 - _noise(turns[node], of_controls)))
    return results


def _noise(*series: Sequence[float]) -> float:
    """Return the usual change from one turn of a node to its next, as a share."""
    return statistics.median(1 - min(pair) / max(pair) for own in series for pair in pairwise(own))

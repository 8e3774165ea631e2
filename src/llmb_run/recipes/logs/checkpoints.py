"""Reading the times of saves and loads from the frameworks' logs, none of which gives a size."""

import re
import statistics
from collections.abc import Sequence

from llmb_run.contract.records.result import CheckpointFigures

# Another rank's output can split a line anywhere, so a number counts only with its ending.
_TIME = r"(\d{1,12}\.\d+)"
# The least and most ms of any rank, or with --timing-log-option=max only the most.
_MEGATRON_TIMER = re.compile(
    rf"\b(save|load)-checkpoint \.+:\s*(?:\(\d+\.\d+, {_TIME}\)|(\d{{1,12}}\.\d\d)\s*$)"
)
_NEMO_SAVE = re.compile(rf"Checkpoint Save : .*?Iteration: (\d+) :.*?Save duration: {_TIME}s")
_NEMO_LOAD = re.compile(rf"Checkpoint Load : Rank : (\d+) :.*?load_checkpoint: {_TIME}s")
_MEGATRON_BACKGROUND = re.compile(r"(?i)scheduled (an )?async checkpoint|\basync_save[ .:]+true\b")

# From May 2024 to June 2026, one line served for both kinds of save.
_TITAN_TIME = re.compile(
    r"Finished (saving|staging|loading) the checkpoint "
    rf"(?:\(or staging if async is enabled\) ?)?in {_TIME} seconds"
)
_TITAN_LAST_SAVE = re.compile(rf"Last step checkpoint completed in {_TIME}s")
_TITAN_BACKGROUND = re.compile(r"\basync_mode\W+async|Finished staging the checkpoint")


class MegatronCheckpoints:
    """The saves and loads in a log of Megatron-LM, Megatron-Bridge or NeMo 2."""

    def __init__(self) -> None:
        self._timers: dict[str, list[float]] = {"save": [], "load": []}
        self._loaded = 0
        self._nemo_saves: dict[str, float] = {}
        self._nemo_loads: dict[str, list[float]] = {}
        self._in_background = False

    def read(self, line: str) -> None:
        if "heckpoint" not in line and "async_save" not in line:
            return
        for action, most, only in _MEGATRON_TIMER.findall(line):
            self._timers[action].append(float(most or only) / 1000)
        for iteration, seconds in _NEMO_SAVE.findall(line):
            self._nemo_saves[iteration] = max(float(seconds), self._nemo_saves.get(iteration, 0))
        for rank, seconds in _NEMO_LOAD.findall(line):
            self._nemo_loads.setdefault(rank, []).append(float(seconds))
        self._loaded += "successfully loaded checkpoint" in line
        self._in_background |= bool(_MEGATRON_BACKGROUND.search(line))

    def figures(self) -> CheckpointFigures | None:
        # The timer is also printed when there was nothing to load, which takes next to no time.
        loads = sorted(self._timers["load"], reverse=True)[: self._loaded]
        nemo_loads = [max(ranks) for ranks in zip(*self._nemo_loads.values(), strict=False)]
        saves = self._timers["save"] or list(self._nemo_saves.values())
        return _figures(saves, loads or nemo_loads, self._in_background)


class TitanCheckpoints:
    """The saves and loads in a log of torchtitan, where each rank that logs gives its own time."""

    def __init__(self) -> None:
        self._saves: list[float] = []
        self._last_saves: list[float] = []
        self._loads: list[float] = []
        self._is_last_whole = False
        self._in_background = False

    def read(self, line: str) -> None:
        if "checkpoint" not in line and "async_mode" not in line:
            return
        for action, seconds in _TITAN_TIME.findall(line):
            (self._loads if action == "loading" else self._saves).append(float(seconds))
        self._last_saves += map(float, _TITAN_LAST_SAVE.findall(line))
        # By default the last step saves only the weights, and a job cannot resume from those.
        self._is_last_whole |= "Saving a full checkpoint at last step" in line
        self._in_background |= bool(_TITAN_BACKGROUND.search(line))

    def figures(self, logging_ranks: int) -> CheckpointFigures | None:
        def slowest(times: list[float]) -> list[float]:
            starts = range(0, len(times), logging_ranks)
            return [max(times[start : start + logging_ranks]) for start in starts]

        saves = slowest(self._saves)
        # The last save is never in the background.
        in_background = self._in_background and bool(saves)
        if self._is_last_whole and not in_background:
            saves += slowest(self._last_saves)
        return _figures(saves, slowest(self._loads), in_background)


def _figures(
    saves: Sequence[float], loads: Sequence[float], in_background: bool
) -> CheckpointFigures | None:
    """Of a save in the background, the frameworks time only the part that holds up the steps."""
    if not saves and not loads:
        return None
    stall_s = statistics.fmean(saves) if saves else None
    return CheckpointFigures(
        save_s=None if in_background else stall_s,
        load_s=statistics.fmean(loads) if loads else None,
        stall_s=stall_s,
        saves=len(saves),
        background=in_background and bool(saves),
    )

"""Following a configuration through changes of its settings.

A line is one row of the history. Setups that replace each other form one line. Setups that run
side by side, such as a sweep's variants, each get their own.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llmb_run.contract.grouping import grouped
from llmb_run.report.key import ConfigurationKey, Settings, as_settings, group_by_setup
from llmb_run.watch.history.model import LASTING_NIGHTS
from llmb_run.watch.history.samples import RunSample

# With sweeps of hundreds of variants, there is no way to know which replaced which.
_MAX_PAIRS = 50_000


@dataclass(eq=False)
class _Period:
    """The runs of one setup, over nights with no long gap."""

    key: ConfigurationKey
    # By night number. Only nights on which this workload ran at this scale are numbered.
    runs: dict[int, list[RunSample]]
    # Whether the same setup has other periods.
    recurs: bool = False

    @property
    def first(self) -> int:
        return next(iter(self.runs))

    @property
    def last(self) -> int:
        return next(reversed(self.runs))


@dataclass(eq=False)
class _Line:
    """Periods that follow one another."""

    key: ConfigurationKey
    last: int = -1
    nights: int = 0
    samples: list[RunSample] = field(default_factory=list)

    def extend(self, period: _Period) -> None:
        self.key = period.key
        self.last = period.last
        self.nights += len(period.runs)
        self.samples += [sample for runs in period.runs.values() for sample in runs]


def lines_of(samples: Sequence[RunSample], nights: dict[RunSample, str]) -> list[list[RunSample]]:
    """Return the runs of each line. Both the input and each line are in order of time."""
    return [
        line.samples
        for family in grouped(samples, lambda sample: sample.conditions.key.family)
        for line in _joined(_periods(family, nights))
    ]


def _periods(family: Sequence[RunSample], nights: dict[RunSample, str]) -> list[_Period]:
    numbers = {night: n for n, night in enumerate(dict.fromkeys(map(nights.get, family)))}
    periods = []
    for key, samples in _by_setup(family):
        own = [_Period(key, {})]
        for sample in samples:
            number = numbers[nights[sample]]
            if own[-1].runs and number - own[-1].last > LASTING_NIGHTS:
                own.append(_Period(key, {}))
            own[-1].runs.setdefault(number, []).append(sample)
        for period in own:
            period.recurs = len(own) > 1
        periods += own
    return sorted(periods, key=lambda period: period.first)


def _by_setup(family: Sequence[RunSample]) -> Iterator[tuple[ConfigurationKey, list[RunSample]]]:
    """Group runs by setup and result kind. One with no result has the previous run's kind."""
    for setup, samples in group_by_setup(family, lambda sample: sample.conditions.key).items():
        kinds = (sample.conditions.kind for sample in samples)
        kind = next(filter(None, kinds), {})
        by_kind: dict[Settings, list[RunSample]] = {}
        for sample in samples:
            kind = sample.conditions.kind or kind
            by_kind.setdefault(as_settings(kind), []).append(sample)
        for items, of_kind in by_kind.items():
            yield setup._replace(result_kind=items), of_kind


def _joined(periods: Sequence[_Period]) -> list[_Line]:
    lines: list[_Line] = []
    line_of: dict[ConfigurationKey, _Line] = {}
    recent: list[_Line] = []

    def place(period: _Period, line: _Line | None) -> _Line:
        if line is None or line.last >= period.first:
            line = _Line(period.key)
            lines.append(line)
        line.extend(period)
        line_of[period.key] = line
        return line

    for starting in grouped(periods, lambda period: period.first):
        night = starting[0].first
        recent = [line for line in dict.fromkeys(recent) if night - line.last <= LASTING_NIGHTS]
        successions = _successions(starting, recent)
        for period, line in successions.items():
            # If the new setup was first tried alongside the old one, keep that trial separate.
            trial = {n: period.runs.pop(n) for n in list(period.runs) if n <= line.last}
            if trial:
                place(_Period(period.key, trial), line_of.get(period.key))
            place(period, line)
        for period in starting:
            if period not in successions:
                recent.append(place(period, line_of.get(period.key)))
    return lines


def _successions(starting: Sequence[_Period], lines: Sequence[_Line]) -> dict[_Period, _Line]:
    """Return the line that each period continues: the most similar one, unless there is a tie."""
    if len(starting) * len(lines) > _MAX_PAIRS:
        return {}
    claims = [
        (_distance(period, line), period, line)
        for period in starting
        for line in lines
        if _may_follow(period, line)
    ]
    claims.sort(key=lambda claim: claim[0])
    successions: dict[_Period, _Line] = {}
    settled: set[_Period | _Line] = set()
    for equal in grouped(claims, lambda claim: claim[0]):
        pairs = [(period, line) for _, period, line in equal if settled.isdisjoint((period, line))]
        counts = Counter[_Period | _Line](side for pair in pairs for side in pair)
        successions |= {
            period: line for period, line in pairs if counts[period] == counts[line] == 1
        }
        settled.update(counts)
    return successions


def _may_follow(period: _Period, line: _Line) -> bool:
    if line.last < period.first:
        return len(period.runs) >= LASTING_NIGHTS or not _is_side_run(period, line)
    overlap = line.last - period.first + 1
    return overlap <= LASTING_NIGHTS <= min(period.last - line.last, line.nights - overlap)


def _is_side_run(period: _Period, line: _Line) -> bool:
    """Whether a short period is separate work, such as a weekly variant or another tag's."""
    tag = period.runs[period.first][0].run.tag
    own_tag = line.samples[-1].run.tag
    keeps_its_tag = line.nights > 1 and line.samples[0].run.tag == own_tag
    return period.recurs or (keeps_its_tag and tag != own_tag)


def _distance(period: _Period, line: _Line) -> tuple[bool, bool, int]:
    """Return a sort key: lasting setups before trials, then the fewest differing settings."""
    differing = period.key.distance(line.key)
    return line.nights < LASTING_NIGHTS, len(period.runs) < LASTING_NIGHTS, differing

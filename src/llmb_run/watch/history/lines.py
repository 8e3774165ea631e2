"""Following a configuration through changes of its settings.

Setups that take over from each other are one line. Those that run side by side, as a sweep's
variants do, are a line each.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from llmb_run.contract.grouping import grouped
from llmb_run.report.key import ConfigurationKey, Settings, as_settings, group_by_setup
from llmb_run.watch.history.model import LASTING_NIGHTS
from llmb_run.watch.history.samples import Sample

# Between sweeps of hundreds of variants, nothing says which took over from which.
_MAX_PAIRS = 50_000


@dataclass(eq=False)
class _Stint:
    """The runs of one setup, over nights with no long gap."""

    key: ConfigurationKey
    # By the night's number among those on which this workload ran at this scale.
    runs: dict[int, list[Sample]]
    # Whether the same setup has other stints.
    recurs: bool = False

    @property
    def first(self) -> int:
        return next(iter(self.runs))

    @property
    def last(self) -> int:
        return next(reversed(self.runs))


@dataclass(eq=False)
class _Line:
    """Stints that follow one another."""

    key: ConfigurationKey
    last: int = -1
    nights: int = 0
    samples: list[Sample] = field(default_factory=list)

    def extend(self, stint: _Stint) -> None:
        self.key = stint.key
        self.last = stint.last
        self.nights += len(stint.runs)
        self.samples += [sample for runs in stint.runs.values() for sample in runs]


def lines_of(samples: Sequence[Sample], nights: dict[Sample, str]) -> list[list[Sample]]:
    """The runs of each line. They are given, and must come, in order of time."""
    return [
        line.samples
        for family in grouped(samples, lambda sample: sample.conditions.key.family)
        for line in _joined(_stints(family, nights))
    ]


def _stints(family: Sequence[Sample], nights: dict[Sample, str]) -> list[_Stint]:
    numbers = {night: n for n, night in enumerate(dict.fromkeys(map(nights.get, family)))}
    stints = []
    for key, samples in _by_setup(family):
        own = [_Stint(key, {})]
        for sample in samples:
            number = numbers[nights[sample]]
            if own[-1].runs and number - own[-1].last > LASTING_NIGHTS:
                own.append(_Stint(key, {}))
            own[-1].runs.setdefault(number, []).append(sample)
        for stint in own:
            stint.recurs = len(own) > 1
        stints += own
    return sorted(stints, key=lambda stint: stint.first)


def _by_setup(family: Sequence[Sample]) -> Iterator[tuple[ConfigurationKey, list[Sample]]]:
    """Group runs by setup and result kind. One with no result has the previous run's kind."""
    for setup, samples in group_by_setup(family, lambda sample: sample.conditions.key).items():
        kinds = (sample.conditions.kind for sample in samples)
        kind = next(filter(None, kinds), {})
        by_kind: dict[Settings, list[Sample]] = {}
        for sample in samples:
            kind = sample.conditions.kind or kind
            by_kind.setdefault(as_settings(kind), []).append(sample)
        for items, of_kind in by_kind.items():
            yield setup._replace(result_kind=items), of_kind


def _joined(stints: Sequence[_Stint]) -> list[_Line]:
    lines: list[_Line] = []
    line_of: dict[ConfigurationKey, _Line] = {}
    recent: list[_Line] = []

    def place(stint: _Stint, line: _Line | None) -> _Line:
        if line is None or line.last >= stint.first:
            line = _Line(stint.key)
            lines.append(line)
        line.extend(stint)
        line_of[stint.key] = line
        return line

    for starting in grouped(stints, lambda stint: stint.first):
        night = starting[0].first
        recent = [line for line in dict.fromkeys(recent) if night - line.last <= LASTING_NIGHTS]
        successions = _successions(starting, recent)
        for stint, line in successions.items():
            # A setup that was tried beside the old one, before it took over, is not mixed with it.
            trial = {n: stint.runs.pop(n) for n in list(stint.runs) if n <= line.last}
            if trial:
                place(_Stint(stint.key, trial), line_of.get(stint.key))
            place(stint, line)
        for stint in starting:
            if stint not in successions:
                recent.append(place(stint, line_of.get(stint.key)))
    return lines


def _successions(starting: Sequence[_Stint], lines: Sequence[_Line]) -> dict[_Stint, _Line]:
    """The line that each stint takes over: the most alike, unless another has as good a claim."""
    if len(starting) * len(lines) > _MAX_PAIRS:
        return {}
    claims = [
        (_distance(stint, line), stint, line)
        for stint in starting
        for line in lines
        if _may_follow(stint, line)
    ]
    claims.sort(key=lambda claim: claim[0])
    successions: dict[_Stint, _Line] = {}
    settled: set[_Stint | _Line] = set()
    for equal in grouped(claims, lambda claim: claim[0]):
        pairs = [(stint, line) for _, stint, line in equal if settled.isdisjoint((stint, line))]
        counts = Counter[_Stint | _Line](side for pair in pairs for side in pair)
        successions |= {stint: line for stint, line in pairs if counts[stint] == counts[line] == 1}
        settled.update(counts)
    return successions


def _may_follow(stint: _Stint, line: _Line) -> bool:
    if line.last < stint.first:
        return len(stint.runs) >= LASTING_NIGHTS or not _is_aside(stint, line)
    overlap = line.last - stint.first + 1
    return overlap <= LASTING_NIGHTS <= min(stint.last - line.last, line.nights - overlap)


def _is_aside(stint: _Stint, line: _Line) -> bool:
    """Whether a short stint is seen to be other work: a weekly variant, or another tag's."""
    tag = stint.runs[stint.first][0].run.tag
    own_tag = line.samples[-1].run.tag
    keeps_its_tag = line.nights > 1 and line.samples[0].run.tag == own_tag
    return stint.recurs or (keeps_its_tag and tag != own_tag)


def _distance(stint: _Stint, line: _Line) -> tuple[bool, bool, int]:
    """What has lasted goes before what was only tried, and then the fewest differing settings."""
    differing = stint.key.distance(line.key)
    return line.nights < LASTING_NIGHTS, len(stint.runs) < LASTING_NIGHTS, differing

"""Which night a run belongs to. A night's repeats share its noise, so they count as one value."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta

from llmb_run.watch.history.samples import Sample

# Runs by night, in order of time.
Nightly = dict[str, list[Sample]]


def nights_of(samples: Sequence[Sample]) -> dict[Sample, str]:
    """Return each run's local date. If runs cluster around midnight, nights run noon to noon."""
    times = [datetime.fromtimestamp(sample.run.submitted_at) for sample in samples]
    hours = Counter(time.hour for time in times)
    before_midnight = hours[22] + hours[23]
    after_midnight = hours[0] + hours[1]
    around_noon = sum(hours[hour] for hour in range(10, 14))
    # A few late manual runs must not move the dates of a job that starts after midnight.
    if min(before_midnight, after_midnight) > max(around_noon, len(times) / 10):
        times = [time - timedelta(hours=12) for time in times]
    return {sample: time.date().isoformat() for sample, time in zip(samples, times, strict=True)}


def by_night(samples: Sequence[Sample], nights: dict[Sample, str]) -> Nightly:
    """Group runs by night. They must be in order of time."""
    nightly: Nightly = {}
    for sample in samples:
        nightly.setdefault(nights[sample], []).append(sample)
    return nightly

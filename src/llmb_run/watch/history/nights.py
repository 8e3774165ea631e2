"""Which night a run belongs to. Its repeats share that night's noise, so they count as one."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta

from llmb_run.watch.history.samples import Sample

# Runs by night, in order of time.
Nightly = dict[str, list[Sample]]


def nights_of(samples: Sequence[Sample]) -> dict[Sample, str]:
    """Each run's local date. Where runs gather around midnight, a night lasts from noon to noon."""
    times = [datetime.fromtimestamp(sample.run.submitted_at) for sample in samples]
    hours = Counter(time.hour for time in times)
    before_midnight = hours[22] + hours[23]
    after_midnight = hours[0] + hours[1]
    around_noon = sum(hours[hour] for hour in range(10, 14))
    # A few late runs by hand must not move the dates of a job that starts after midnight.
    if min(before_midnight, after_midnight) > max(around_noon, len(times) / 10):
        times = [time - timedelta(hours=12) for time in times]
    return {sample: time.date().isoformat() for sample, time in zip(samples, times, strict=True)}


def by_night(samples: Sequence[Sample], nights: dict[Sample, str]) -> Nightly:
    """These runs, which must be in order of time, by night."""
    nightly: Nightly = {}
    for sample in samples:
        nightly.setdefault(nights[sample], []).append(sample)
    return nightly

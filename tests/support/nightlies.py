"""Made-up nightly runs: as samples, for the analysis alone, and as an install's run directories."""

import itertools
import json
import math
from datetime import date, datetime, timedelta
from functools import cache

from llmb_run.report.filters import Filter
from llmb_run.report.model import Setup
from llmb_run.watch.history.build import build_history
from llmb_run.watch.history.samples import Conditions, RunSample, RunSummary
from support.recipes import recorded_run

FIRST_NIGHT = date(2025, 3, 1)
_job_ids = itertools.count(1)


def night(number):
    return (FIRST_NIGHT + timedelta(days=number)).isoformat()


def moment(number, hour=2.0):
    """The local time on the date of that night, in seconds since the epoch."""
    return (datetime.fromisoformat(night(number)) + timedelta(hours=hour)).timestamp()


def sample(number, rate, hour=2.0, env=None, driver="580.1", nodes=("n1", "n2"), **fields):
    """A run of that night at `rate` tokens/s. With a rate of None, it failed."""
    job_id = str(next(_job_ids))
    usual = {
        "run_id": job_id,
        "job_id": job_id,
        "batch": None,
        "tag": None,
        "submitted_at": moment(number, hour),
        "state": "COMPLETED" if rate else "FAILED",
        "outcome": "valid" if rate else "failed",
        "reason": None if rate else "the job is FAILED",
        "nodes": list(nodes),
        "metrics": {"tokens_per_s": rate} if rate else {},
        "step_breakdown_s": None,
        "measured": [],
        "rank_speeds": {},
        "flagged": {},
    }
    conditions = _conditions(json.dumps(env or {}), driver if rate else None)
    return RunSample(conditions, RunSummary(**usual | fields))


@cache
def _conditions(env, driver):
    identity = {"workload": "pretrain_x", "model_size": "8b", "dtype": "bf16", "scale": 8}
    device = {"gpu_type": "h100", "proxy": False, "resources": {}}
    setup = Setup(**identity, **device, overrides={}, env=json.loads(env), params={})
    if driver is None:
        return Conditions(setup, None, {}, {})
    return Conditions(setup, {"stand_ins": "none"}, {"driver": driver}, setup.env)


def history_of(samples):
    return build_history(samples, Filter())


def trend_of(rates):
    """The trend of one run a night. A rate of None is a night that was missed."""
    samples = [sample(number, rate) for number, rate in enumerate(rates) if rate]
    [configuration] = history_of(samples).configurations
    return configuration.trends[0]


def normal(rng):
    return rng.gauss(0, 0.01)


def heavy_tailed(rng):
    """Student's t with 3 degrees of freedom, and a standard deviation of 1%."""
    return rng.gauss(0, 0.01) / math.sqrt(rng.gammavariate(1.5, 2))


def correlated(rng, correlation, nights):
    """Noise with a standard deviation of 1%, correlated from one night to the next."""
    offsets = [normal(rng)]
    while len(offsets) < nights:
        offsets.append(correlation * offsets[-1] + math.sqrt(1 - correlation**2) * normal(rng))
    return offsets


def slide(loss, nights, power=1):
    """Levels that fall from 1 on the first night to 1 - `loss` on the last."""
    return [1 - loss * (number / (nights - 1)) ** power for number in range(nights)]


def nightly_run(site, number, rate, hour=2.0, **options):
    """A run directory of that night."""
    job_id = str(next(_job_ids))
    return recorded_run(site, rate, submitted_at=moment(number, hour), job_id=job_id, **options)

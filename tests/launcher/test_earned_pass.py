"""No verdict or export passes a part whose fault has been measured and not repaired."""

import pytest

from support.earned_pass import EarnedPass
from support.exactly_once import run_sequences


@pytest.mark.slow
@pytest.mark.long
def test_random_sequences_pass_no_measured_fault():
    """benchmarks/earned_pass.py runs a thousand."""
    totals = run_sequences(count=10, steps=4, random_seed=0, machine=EarnedPass)
    assert totals["sequences"] >= 10 and totals["checks of a measured fault"] >= 10

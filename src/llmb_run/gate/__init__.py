"""The gate (`llmb-run compare`): judging runs against a baseline.

Start with these two files:

- `judged_runs.py` decides which runs are judged.
- `rules.py` decides how they are judged. Every reason to fail a run is there.

`compare.py` is the entry point, and calls one and then the other. They rely on `matching.py` to
pair runs with the baseline's configurations, on `references.py` to pair their measurements, on
`metrics.py` to compare one value with its reference, and on `verdicts.py` to build a verdict.

`baseline.py` and `baseline_reader.py` define and load a baseline. `rerun.py` plans its jobs again
for `submit --baseline`.
"""

"""The layout model's error in tokens/s, against published runs on GPUs. It needs no GPU.

python benchmarks/layout_model.py
"""

import statistics

import measure  # noqa: F401  (makes the tests' support importable)

from support import published_runs

SOURCES = {
    "NVIDIA's recipes": published_runs.recipes,
    "torchtitan": published_runs.torchtitan,
    "Megatron-Bridge": published_runs.bridge,
    "Megatron-LM, 2021": published_runs.megatron_2021,
    "Megatron-LM, 2024": published_runs.megatron_2024,
}


def summary(errors):
    typical = statistics.median(map(abs, errors))
    return (
        f"{len(errors)} runs, median {typical:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}"
    )


def main():
    modelled, scaled = [], []
    for source, compare in SOURCES.items():
        series = compare()
        runs = [run for runs in series for run in runs]
        print(f"{source}: {summary([run.error for run in runs])}")
        for run in runs:
            print(
                f"  {run.name:30} {run.scale:5} GPUs  published {run.published:7,.0f}  "
                f"modelled {run.modelled:7,.0f}  {run.error:+.0%}"
            )
        if left_out := series.count([]):
            print(f"  {left_out} more have no layout that fits within the search's limits")
        modelled += [run.error for run in runs]
        scaled += [(1 + runs[1].error) / (1 + runs[0].error) - 1 for runs in series if runs[1:]]
    print(f"By the model alone: {summary(modelled)}")
    print(f"Scaled from a run's smallest scale to its largest: {summary(scaled)}")


if __name__ == "__main__":
    main()

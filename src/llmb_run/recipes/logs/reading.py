"""Choosing the readers for an outside recipe's run, and combining their results."""

from dataclasses import replace

from llmb_run.contract.records.result import Result
from llmb_run.recipes.logs.figures import Invalid
from llmb_run.recipes.logs.megatron import read_megatron
from llmb_run.recipes.logs.nccl import read_nccl, sweep_folders
from llmb_run.recipes.logs.nemo_rl import metrics_file, read_nemo_rl
from llmb_run.recipes.logs.torchtitan import read_torchtitan
from llmb_run.runs.run import Run

_NEMO_RL = "nemo_rl"
# The reason to give, by framework, when a run has left no training figures.
_NO_TRAINING = {
    **dict.fromkeys(("nemo2", "megatron_bridge", "megatron_lm"), "the log has no iterations"),
    "torchtitan": "the log has no steps",
    _NEMO_RL: "the job wrote no metrics.json",
}


def outside_result(run: Run) -> Result | None:
    """Return the result in a recipe's output. None if it has no figures and none are expected."""
    try:
        result = _read(run)
    except Invalid as error:
        return replace(Result.invalid(str(error)), checkpoint=error.checkpoint)
    if result is None:
        return None
    images = run.record.settings.get("container_info", {}).get("images") or []
    return replace(result, versions={"images": ", ".join(images), **result.versions})


def has_output(run: Run) -> bool:
    """Whether the files that the run's result is read from exist."""
    if _framework(run) == _NEMO_RL:
        return metrics_file(run).exists()
    return run.log.exists() or bool(sweep_folders(run))


def _read(run: Run) -> Result | None:
    framework = _framework(run)
    collectives = read_nccl(run)
    # NVIDIA's nccl recipe declares the framework of its image, so go by its name too.
    if run.record.workload.endswith("_nccl") or framework in ("nccl", "nccl_tests"):
        if collectives is None:
            raise Invalid("the job left no output of nccl-tests")
        return collectives
    if framework == _NEMO_RL:
        training = read_nemo_rl(run)
    else:
        training = read_megatron(run) or read_torchtitan(run)
    if training is None:
        is_microbenchmark = run.record.workload.startswith("microbenchmark_")
        if framework in _NO_TRAINING and not (collectives and is_microbenchmark):
            raise Invalid(_NO_TRAINING[framework])
        return collectives
    if collectives is None:
        return training
    # The recipe tested the fabric before training.
    return replace(
        training,
        measurements=[*training.measurements, *collectives.measurements],
        evaluation=collectives.evaluation,
    )


def _framework(run: Run) -> str:
    return (run.record.framework or "").lower().replace("-", "_")

"""Finding the published row that a recipe's run matches, or else the nearest one.

A match is judged by TFLOPS, which the recipes log and the table rounds least. Megatron-Bridge has
changed how it counts FLOPs between releases, so that figure compares only within one release.
"""

import math
from dataclasses import dataclass

from llmb_run.recipes.logs import bridge
from llmb_run.recipes.published.table import PublishedRow, rows_of_recipe
from llmb_run.runs.run import Run

# The table's own FLOPs for each token vary by up to 2%, because its token rates are rounded.
_FLOPS_TOLERANCE = 0.03
_UNKNOWN = "unknown"


@dataclass(frozen=True)
class NearestRow:
    """The row nearest to a run, if its model has any, and what keeps the two from matching."""

    row: PublishedRow | None
    differences: tuple[str, ...]

    @property
    def is_match(self) -> bool:
        return self.row is not None and not self.differences


@dataclass(frozen=True)
class PublishedFigure:
    """The runs of one configuration that have the same nearest row. Its fields are the JSON's."""

    configuration: str
    job_ids: list[str | None]
    # Their mean.
    tflops_per_device: float | None
    row: PublishedRow | None
    differences: list[str]
    # Of the runs' TFLOPS to the row's. None unless they match.
    ratio: float | None


def is_training_recipe(run: Run) -> bool:
    """Whether NVIDIA could have a figure for the run. The bundled trainer is other code."""
    return not run.native and run.record.workload.startswith(("pretrain_", "finetune_"))


def nearest_row(run: Run) -> NearestRow:
    """Return the row for a training recipe's run. Whatever is not known counts as a difference."""
    record = run.record
    rows = rows_of_recipe(record.workload, record.model_size)
    if not rows:
        return NearestRow(None, ())
    ours = {
        "device": record.gpu_type,
        "scale": str(record.scale),
        **bridge.bridge_settings(run),
    }
    newest_first = sorted(rows, key=lambda row: row.release, reverse=True)
    row = min(newest_first, key=lambda row: _distance(ours, record.dtype, row))
    differences = _differences(ours, row)
    if not bridge.is_bridge_run(run):
        differences.insert(0, f"framework {record.framework}, not {bridge.FRAMEWORK}")
    if record.proxy:
        differences.insert(0, "a proxy of the model")
    return NearestRow(row, tuple(differences or _other_work(run, row)))


def _distance(ours: dict[str, str], dtype: str, row: PublishedRow) -> tuple[float, ...]:
    precision = ours.get(bridge.PRECISION)
    return (
        ours["device"] != row.device,
        dtype.upper() not in row.precision,
        precision not in (None, row.precision),
        abs(math.log(int(ours["scale"]) / row.scale)),
        ours.get(bridge.RELEASE) != row.release,
        len(_differences(ours, row)),
    )


def _differences(ours: dict[str, str], row: PublishedRow) -> list[str]:
    has_layout = all(name in ours for name in bridge.LAYOUT)
    names = [bridge.RELEASE, "device", bridge.PRECISION, "scale"]
    if has_layout:
        # A job's name gives neither of the last two. `_other_work` notices another length.
        names += [*bridge.LAYOUT, *(name for name in (bridge.SEQ_LEN, bridge.FSDP) if name in ours)]
    differences = [
        f"{name} {ours.get(name, _UNKNOWN)}, not {getattr(row, name)}"
        for name in names
        if ours.get(name) != str(getattr(row, name))
    ]
    return differences if has_layout else [*differences, f"layout {_UNKNOWN}"]


def _other_work(run: Run, row: PublishedRow) -> list[str]:
    """Check the logged figures against the row. A model with fewer layers has the same name."""
    result = run.result
    if run.fault or result is None:
        return []
    if not (result.tflops_per_device and result.samples_per_s and result.step_time_s.mean):
        return ["the log gives no TFLOPS or no batch size"]
    batch = round(result.samples_per_s * result.step_time_s.mean)
    if batch != row.global_batch_size:
        return [f"{bridge.GLOBAL_BATCH} {batch}, not {row.global_batch_size}"]
    ours = result.tflops_per_device * row.scale / result.samples_per_s
    theirs = row.tflops_per_device * row.seq_len / row.tokens_per_s_per_device
    if abs(ours / theirs - 1) > _FLOPS_TOLERANCE:
        return [
            f"a sequence takes {ours / theirs:.0%} of the FLOPs, so the model or length differs"
        ]
    return []

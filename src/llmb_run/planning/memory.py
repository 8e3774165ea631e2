"""Suggesting a change that would make a job fit its device's memory."""

from collections.abc import Iterator
from dataclasses import replace

from llmb_run.contract.estimate.fitting import with_params
from llmb_run.contract.estimate.memory import estimate_gb
from llmb_run.contract.params.pretrain import MANUAL
from llmb_run.contract.records.spec import JobSpec


def suggestion(spec: JobSpec, limit_gb: float) -> str:
    """Return a sentence that names the first change with which the job would fit."""
    for advice, changed in _changes(spec):
        if (estimate_gb(changed) or 0) <= limit_gb:
            return f"Try {advice}."
    search = "--set layout=auto, or " if spec.params.get("layout") == MANUAL else ""
    return (
        f"Try {search}several of: more devices, a lower batch_size or seq_len, "
        "gradient_checkpointing."
    )


def _changes(spec: JobSpec) -> Iterator[tuple[str, JobSpec]]:
    """Yield each change as flags and as a spec: settings alone and combined, then more devices."""
    settings: list[dict[str, object]] = [
        {"gradient_checkpointing": True},
        {"batch_size": 1},
        {"strategy": "fsdp2"},
    ]
    if "adapter" in spec.params:
        settings.append({"adapter": "qlora"})
    combined: dict[str, object] = {}
    for setting in settings:
        combined |= setting
        for tried in (setting, combined):
            if new := {name: value for name, value in tried.items() if spec.params[name] != value}:
                flags = " ".join(f"--set {name}={value}".lower() for name, value in new.items())
                yield flags, with_params(spec, **new)
    for doublings in range(1, 12):
        scale = spec.scale * 2**doublings
        yield f"--scale {scale}", replace(spec, scale=scale)

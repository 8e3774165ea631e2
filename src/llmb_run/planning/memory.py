"""What would make a job fit its device."""

from collections.abc import Iterator
from dataclasses import replace

from llmb_run.contract.fitting import with_params
from llmb_run.contract.memory import estimate_gb
from llmb_run.contract.spec import JobSpec


def suggestion(spec: JobSpec, limit_gb: float) -> str:
    """The first change that would make the job fit."""
    for advice, changed in _changes(spec):
        if (estimate_gb(changed) or 0) <= limit_gb:
            return f"Try {advice}."
    return "Try several of: more devices, a lower batch_size or seq_len, gradient_checkpointing."


def _changes(spec: JobSpec) -> Iterator[tuple[str, JobSpec]]:
    settings: list[dict[str, object]] = [
        {"gradient_checkpointing": True},
        {"batch_size": 1},
        {"strategy": "fsdp2"},
    ]
    if "adapter" in spec.params:
        settings.append({"adapter": "qlora"})
    together: dict[str, object] = {}
    for setting in settings:
        together |= setting
        for tried in (setting, together):
            if new := {name: value for name, value in tried.items() if spec.params[name] != value}:
                words = " ".join(f"--set {name}={value}".lower() for name, value in new.items())
                yield words, with_params(spec, **new)
    for doublings in range(1, 12):
        yield f"--scale {spec.scale << doublings}", replace(spec, scale=spec.scale << doublings)

"""spec.json: everything that the ranks need to know about their job."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmb_run.contract.errors import LaterRelease
from llmb_run.contract.files import Json, damaged, read_json, write_json
from llmb_run.contract.hardware import Hardware, hardware_of

SPEC_FILE = "spec.json"
SCHEMA_VERSION = 1
# The launcher type of workloads on our own core.
NATIVE = "torchrun"
# The job script puts a reason in this file of the run directory to make the ranks stop.
STOP_FILE = "stop"
# Rank 0 makes this file before the restart drill's kill. The script then requeues the job.
DRILL_FILE = "drill"


@dataclass(frozen=True)
class JobSpec:
    """One job with every parameter resolved, as the launcher hands it to the ranks."""

    workload: str
    model_size: str
    dtype: str
    scale: int
    gpu_type: str
    params: dict[str, Any]
    # The transformers configuration of this size, for random weights and for estimates.
    architecture: Json | None = None
    stand_ins: list[str] = field(default_factory=list)
    profile: bool = False
    profiler: str = "torch"
    # The cluster's own figures by dtype, for a device that the hardware table lacks.
    peak_tflops: dict[str, float] = field(default_factory=dict)
    # Names only. The ranks record the values that they see, except those of the secrets.
    environment: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    # What the job was planned for. None is the hardware table's.
    gpu_vendor: str | None = None
    device_memory_gb: float | None = None

    @property
    def hardware(self) -> Hardware:
        return hardware_of(self.gpu_type, self.gpu_vendor, self.device_memory_gb, self.peak_tflops)

    @property
    def uses_nsys(self) -> bool:
        return self.profile and self.profiler == "nsys"

    def to_json(self) -> Json:
        return {"schema_version": SCHEMA_VERSION, **vars(self)}

    def digest(self) -> str:
        """A hash, by which ranks check that they all have the same spec."""
        return hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()

    def save(self, path: Path) -> None:
        write_json(path, self.to_json())

    @classmethod
    def load(cls, path: Path) -> "JobSpec":
        # Here, to keep it out of every command's start-up.
        from llmb_run.contract.json_types import required_fields, wrong_fields
        from llmb_run.contract.records import upgrade

        stored = read_json(path, SCHEMA_VERSION)
        upgrade.record(str(path), stored)
        del stored["schema_version"]
        if not stored.keys() <= cls.__dataclass_fields__.keys():
            raise LaterRelease.of(path)
        if wrong := [*(required_fields(cls) - stored.keys()), *wrong_fields(stored, cls)]:
            raise damaged(path, f"{min(wrong)} is missing or of the wrong type")
        return cls(**stored)

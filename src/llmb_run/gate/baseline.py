"""The contents of a baseline: a report's JSON, possibly edited, or hand-written values."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import fields
from datetime import datetime
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from llmb_run.config.models import Lower, Model, Name
from llmb_run.contract.kinds.registry import core_params
from llmb_run.contract.records import upgrade
from llmb_run.contract.secrets.masking import masked_overrides, masked_texts
from llmb_run.contract.sections import Section
from llmb_run.contract.text import parse_boolean
from llmb_run.report.key import NODE_SHARE, ConfigurationKey, node_share
from llmb_run.report.metrics import BUS_BANDWIDTH, METRICS, THROUGHPUT, throughput_among
from llmb_run.report.model import (
    SCHEMA_VERSION,
    Configuration,
    Identity,
    Params,
    Setup,
    checksum,
)
from llmb_run.runs.run import COMPLETED

_MAX_KEYS = 200
# A configuration with one of these keys comes from a report.
_RUN_KEYS = frozenset({"run_ids", "job_ids"})
_REPORT_ONLY_KEYS = {
    *("nodes", "step_spread", "step_breakdown_s", "timed_steps", "checkpoint_params"),
    *("submitted_at", "logical_time", "checksums"),
}


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_boolean)]
_Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_not_a_boolean)]


class _BaselineModel(Model):
    """An object in a baseline. Its keys may be in any case, and an unknown one is an error."""

    model_config = ConfigDict(coerce_numbers_to_str=True)
    # Keys that a report writes for its readers, and that the gate ignores.
    descriptive: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _lower_case_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_KEYS:
            raise ValueError(f"has more than {_MAX_KEYS} keys. Remove the unused ones")
        lowered = {key.strip().lower(): key for key in data}
        if len(lowered) < len(data):
            raise ValueError("has the same key twice, in different case. Keep one")
        ignored = cls._ignored_keys(lowered)
        kept = [name for name in lowered if name not in ignored and name != "comment"]
        if not isinstance(data, Section):
            return {name: data[lowered[name]] for name in kept}
        section = Section(data.line)
        for name in kept:
            section.put(name, data.lines[lowered[name]], data[lowered[name]])
        return section

    @classmethod
    def _ignored_keys(cls, keys: Iterable[str]) -> frozenset[str]:
        return cls.descriptive


class ReferenceValue(_BaselineModel):
    """A reference value, and the spread of the runs behind it if that is known."""

    misplaced = {"value": "Call it 'mean'.", "tolerance": "Use `compare --threshold`."}
    mean: _Number
    stdev: Annotated[_Number, Field(ge=0)] | None = None
    ci95: tuple[float, float] | None = None
    n: _Count = 1

    @property
    def is_hand_written(self) -> bool:
        """Whether a person wrote it. A report always includes `n`."""
        return "n" not in self.model_fields_set

    @property
    def is_exact(self) -> bool:
        """Whether it is a plain number, with no runs behind it."""
        return self.is_hand_written and self.stdev is None

    @model_validator(mode="after")
    def _interval_has_a_spread(self) -> "ReferenceValue":
        if self.ci95 and self.stdev is None:
            raise ValueError("has a `ci95`, which is not judged. Give `stdev` and `n` instead")
        return self


class _Rate(ReferenceValue):
    mean: Annotated[_Number, Field(gt=0)]


class _Share(_Rate):
    @model_validator(mode="after")
    def _is_not_a_percentage(self) -> "_Share":
        if self.mean > 1:
            raise ValueError("must be a fraction of the peak, such as 0.4 for 40%")
        return self


class _Amount(ReferenceValue):
    mean: Annotated[_Number, Field(ge=0)]


class MeasurementReference(ReferenceValue):
    """The reference for every measurement that has this name and at least these labels."""

    misplaced = ReferenceValue.misplaced | dict.fromkeys(
        ("node", "device", "bytes"), "Put it in `labels`."
    )
    name: str
    labels: dict[str, str | int] = {}
    unit: str | None = None
    better: Annotated[Literal["higher", "lower"], Lower] | None = None
    judged: bool = True
    in_latest_run: bool = True


def _number_as_mean(value: object) -> object:
    return value if isinstance(value, dict | None) else {"mean": value}


# A baseline may have been written or edited by hand, so it may contain unmasked secrets.
_Masked = AfterValidator(masked_texts)
_AsValue = BeforeValidator(_number_as_mean)
_OptionalRate = Annotated[_Rate | None, _AsValue]


class Reference(_BaselineModel):
    """One configuration of a baseline. Anything that a hand-written one omits is not checked."""

    misplaced = {
        **dict.fromkeys(core_params(), "Put it in `params`."),
        **dict.fromkeys(NODE_SHARE, "Put it in `resources`."),
        "threshold": "Use `compare --threshold`.",
    }
    workload: str
    model_size: Name
    dtype: Name
    scale: _Count
    gpu_type: Name | None = None
    proxy: bool = False
    params: dict[str, object] = {}
    overrides: Annotated[dict[str, object], _Masked] = {}
    env: Annotated[dict[str, str], _Masked] = {}
    resources: dict[str, object] | None = None
    stand_ins: list[str] | None = None
    flops_convention: str | None = None
    tokens_per_s: _OptionalRate = None
    tflops_per_device: _OptionalRate = None
    samples_per_s: _OptionalRate = None
    step_time_s: _OptionalRate = None
    mfu: Annotated[_Share | None, _AsValue] = None
    peak_memory_gb: Annotated[_Amount | None, _AsValue] = None
    busbw_gb_per_s: _OptionalRate = None
    loss: Annotated[ReferenceValue | None, _AsValue] = None
    scaling_efficiency: float | None = None
    measurements: Annotated[list[MeasurementReference], Field(fail_fast=True)] = []
    checkpoint_params: dict[str, object] = {}
    step_spread: _Number | None = None
    step_breakdown_s: dict[str, _Number] | None = None
    timed_steps: int = 0
    device: str | None = None
    versions: dict[str, str] = {}
    environment: Annotated[dict[str, str], _Masked] = {}
    run_ids: Annotated[list[str], Field(fail_fast=True)] = []
    submitted_at: _Number | None = None
    logical_time: _Number | None = None
    checksums: Annotated[frozenset[int], Field(fail_fast=True)] | None = None
    nodes: Annotated[list[str], Field(fail_fast=True)] = []

    @classmethod
    def _ignored_keys(cls, keys: Iterable[str]) -> frozenset[str]:
        # In a hand-written baseline, `"findings": []` would look like a check but do nothing.
        if _RUN_KEYS.isdisjoint(keys):
            return frozenset()
        written = {field.name for field in fields(Configuration)} | upgrade.REMOVED_REPORT_FIELDS
        return frozenset(written - cls.model_fields.keys())

    @model_validator(mode="before")
    @classmethod
    def _refuse_report_only_keys(cls, data: object) -> object:
        keys = {key.lower() for key in data} if isinstance(data, dict) else set()
        if keys.isdisjoint(_RUN_KEYS) and (unused := sorted(keys & _REPORT_ONLY_KEYS)):
            raise ValueError(
                f"has `{unused[0]}`, which is only valid in a generated report. Remove it"
            )
        return data

    @model_validator(mode="after")
    def _mask_overridden_params(self) -> "Reference":
        self.params.update(masked_overrides(self.params, self.overrides))
        return self

    @model_validator(mode="after")
    def _every_value_can_be_judged(self) -> "Reference":
        if self.is_hand_written and not (self.metrics or self.measurements):
            raise ValueError(
                f"has no value. Give it `measurements`, or one of {', '.join(METRICS)}"
            )
        efficiency = self.scaling_efficiency
        if efficiency is None:
            return self
        is_written = self.is_hand_written and self.checksums is None
        if is_written or self._fails_checksum("scaling_efficiency", efficiency):
            raise ValueError(
                "sets `scaling_efficiency`, which is not judged. Remove it, and give each scale "
                "its throughput"
            )
        return self

    @property
    def identity(self) -> Identity:
        return self.workload, self.model_size, self.dtype, self.scale

    @property
    def is_hand_written(self) -> bool:
        return not self.run_ids

    @cached_property
    def setup(self) -> Setup:
        """The setup that it describes."""
        params: Params = self.params
        resources = self.resources
        if self.is_hand_written:
            # Every setting that it names must match, in whichever section it is written.
            params = {name.lower(): value for name, value in (self.overrides | params).items()}
            resources = node_share(params) | (resources or {})
            params = {name: value for name, value in params.items() if name not in NODE_SHARE}
        return Setup(
            workload=self.workload,
            model_size=self.model_size,
            dtype=self.dtype,
            scale=self.scale,
            gpu_type=self.gpu_type or "any",
            proxy=self.proxy,
            params=params,
            overrides=self.overrides,
            env=self.env,
            resources=resources,
        )

    @cached_property
    def key(self) -> ConfigurationKey:
        return ConfigurationKey.of(self.setup)

    @property
    def metrics(self) -> dict[str, MeasurementReference]:
        """The named metrics that it has, in the same form as its measurements."""
        return {
            name: MeasurementReference(
                **value.model_dump(exclude_unset=True),
                name=name,
                unit=metric.unit,
                better=metric.better,
            )
            for name, metric in METRICS.items()
            if (value := getattr(self, name))
        }

    def judged_metrics(self, device: str | None) -> list[MeasurementReference]:
        """Return the named metrics to judge runs on this device by.

        A report's throughput metrics are equivalent, so only the first is judged. Any value that a
        person has written or edited is judged too.
        """
        given = self.metrics
        if self.is_hand_written:
            return list(given.values())
        wanted = {throughput_among(given), BUS_BANDWIDTH}
        if self.checksums is None and len(self.run_ids) == 1:
            # Without checksums or an interval, an edit cannot be detected. Judging all of these
            # is safe, since they give the same ratio unless one has been edited.
            wanted.update(THROUGHPUT)
            if device == self.device:
                wanted.add("mfu")
        return [item for item in given.values() if item.name in wanted or self.is_edited(item)]

    def is_edited(self, value: MeasurementReference) -> bool:
        """Whether a value has detectably been changed since the report was written."""
        if value.is_hand_written or self._fails_checksum(value.name, value.mean):
            return True
        if value.ci95 is None:
            return False
        low, high = value.ci95
        return not math.isclose(value.mean, (low + high) / 2, abs_tol=abs(high - low) * 1e-9)

    def _fails_checksum(self, name: str, value: float) -> bool:
        return self.checksums is not None and checksum(name, value) not in self.checksums


class _LeftOutEntry(Model):
    open_ended = True
    run_id: str = ""
    job_id: str | None = None
    state: str = ""


class Baseline(_BaselineModel):
    """The reference values that `compare` judges runs against."""

    descriptive = frozenset(
        {"llmb_run", "verdicts", "before", "earlier_job_ids", "earlier_findings", "node_speeds"}
        | {"published"}
    )
    misplaced = {
        **dict.fromkeys((*METRICS, "measurements"), "Put it in one of the `configurations`."),
        "threshold": "Use `compare --threshold`.",
    }
    schema_version: int = SCHEMA_VERSION
    generated_at: datetime | None = None
    configurations: Annotated[list[Reference], Field(min_length=1, fail_fast=True)]
    invalid: Annotated[list[_LeftOutEntry], Field(fail_fast=True)] = []
    unfinished: Annotated[list[_LeftOutEntry], Field(fail_fast=True)] = []

    @cached_property
    def _job_ids(self) -> dict[str, str | None]:
        """The job id of each run. None for a valid run, whose id cannot change by a resume."""
        valid = (run_id for reference in self.configurations for run_id in reference.run_ids)
        without_result = [run for run in self.unfinished if run.state == COMPLETED]
        ended = {run.run_id: run.job_id for run in (*self.invalid, *without_result)}
        return dict.fromkeys(valid) | ended

    def includes(self, run_id: str, job_id: str | None) -> bool:
        """Whether it was made from this run. One that has been resumed since is newer than it."""
        return run_id in self._job_ids and self._job_ids[run_id] in (None, job_id)


def comparable(value: object) -> str:
    """Return a value as text that ignores case, quotes, and the difference between 1 and 1.0."""
    text = str(value).strip().lower()
    if (boolean := parse_boolean(text)) is not None:
        return str(int(boolean))
    if not text.isdecimal():
        with contextlib.suppress(ValueError):
            return repr(float(text)).removesuffix(".0")
    return text

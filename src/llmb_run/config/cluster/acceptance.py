"""The config's `acceptance` section, and finding misspelt `acceptance` and `secrets` keys.

Those are errors, not warnings: ignoring one could pass a faulty cluster or leak a secret.
"""

import re
from collections.abc import Callable, Iterator
from copy import copy
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from llmb_run.config.cluster import figures
from llmb_run.config.cluster.schedulers import WITH_SETTINGS, settings_class
from llmb_run.config.models import Listed, Model, matching
from llmb_run.contract.errors import suggest
from llmb_run.contract.paths import FOLDER_SEPARATOR, node_folder
from llmb_run.contract.sections import Section

if TYPE_CHECKING:
    from llmb_run.topology.criteria import Criterion

# In a key of `expect`, such as `matmul on L40S`.
ON_GPU = " on "
_MAX_TOLERANCE = 0.5
_MAX_OVERSUBSCRIPTION = 32
_TOP_LEVEL = ("secrets", "acceptance")
_SHORT_FORMS = {"accept": "acceptance", "expectation": "expect", "expectations": "expect"}
_MIN_SIMILARITY = 0.8


def _check_name(name: str) -> str:
    from llmb_run.topology.criteria import CRITERIA  # imported late, for a faster start-up

    if name not in CRITERIA:
        raise ValueError(
            f"is not a known check.{suggest(name, CRITERIA)} Use one of: {', '.join(CRITERIA)}"
        )
    return name


def _expectation_name(name: str) -> str:
    """A check's name, which may be followed by `on` and a kind of GPU."""
    from llmb_run.topology.criteria import CRITERIA  # imported late, for a faster start-up

    check, has_gpu, gpu = name.partition(ON_GPU)
    if has_gpu and CRITERIA[_check_name(check)].part not in ("device", "host"):
        raise ValueError("is not measured within one node, so it cannot name a GPU")
    if has_gpu and not re.search(r"\w", gpu):
        raise ValueError(f"must name a GPU, as in `{check}{ON_GPU}L40S`")
    return _check_name(check) + has_gpu + gpu


def _joined(names: Any) -> Any:
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return ", ".join(names) if is_list else names


class Expectation(Model):
    """The value that a healthy part reaches, and the fraction by which a part may fall short."""

    strict_keys = True
    value: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    tolerance: float = 0.1


_StorageRate = Annotated[
    float,
    Field(gt=0, le=1e5),
    BeforeValidator(partial(figures.quantity, unit="GB/s"), json_schema_input_type=float | str),
]


class StorageTerms(Model):
    """What a file system must deliver to all nodes at once."""

    strict_keys = True
    read: _StorageRate | None = None
    write: _StorageRate | None = None


def _storage_path(path: str) -> str:
    if not path.startswith("/") or FOLDER_SEPARATOR in path or not path.isprintable():
        raise ValueError("must be a folder's absolute path with no colon, such as /lustre/bench")
    return node_folder(path)


class ContractSettings(Model):
    """The `acceptance.contract` section: what was bought."""

    strict_keys = True
    gpu: (
        Annotated[
            str,
            matching(r"[^,\w]*\w[^,]*(,[^,\w]*\w[^,]*)*", "must name a GPU, such as H100"),
            BeforeValidator(_joined, json_schema_input_type=str | list[str]),
        ]
        | None
    ) = Field(
        default=None, description="The GPU that was bought, such as `H100`, or a list of them."
    )
    gpus_per_node: Annotated[int, Field(ge=1, le=256)] | None = Field(
        default=None, description="The GPUs in each node."
    )
    ports: Annotated[int, Field(ge=1, le=256)] | None = Field(
        default=None, description="The compute ports in each node."
    )
    port_gbit: (
        Annotated[
            float,
            Field(ge=1, le=3200),
            BeforeValidator(
                partial(figures.quantity, unit="Gb/s"), json_schema_input_type=float | str
            ),
        ]
        | None
    ) = Field(default=None, description="The rate of one port, such as `400G`.")
    driver: (
        Annotated[
            str,
            matching(r"(>= *)?\d+(\.\d+)*", "must be a version, such as 570.86 or >=570"),
        ]
        | None
    ) = Field(
        default=None,
        description='The driver\'s version, the start of one, or a minimum such as `">=570"`.',
    )
    mtu: Annotated[int, Field(ge=1280, le=65536)] | None = Field(
        default=None, description="The network's MTU."
    )
    storage: dict[Annotated[str, AfterValidator(_storage_path)], StorageTerms] = Field(
        default={},
        description="By path, the `read` and `write` rates that all nodes must reach together.",
    )
    vendor: str | None = Field(default=None, description="The vendor's name, for the report.")
    order: str | None = Field(default=None, description="The order number, for the report.")


def _by_check(read: Callable[[Any, "Criterion"], Any], written_as: Any) -> WrapValidator:
    """Return a validator that reads each entry with its check's criterion."""

    def validate(entries: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        from llmb_run.topology.criteria import CRITERIA  # imported late, for a faster start-up

        if not isinstance(entries, dict):
            return handler(entries)
        # A problem is passed on as the entry's value, to be reported with the entry's line.
        values = {}
        for name, written in entries.items():
            try:
                criterion = CRITERIA.get(str(name).partition(ON_GPU)[0])
                values[name] = read(written, criterion) if criterion else written
            except ValueError as problem:
                values[name] = problem
        return handler(values)

    return WrapValidator(validate, json_schema_input_type=dict[str, written_as])


def _raise_problem(value: Any) -> Any:
    if isinstance(value, ValueError):
        raise value
    return value


def _read_expectation(written: Any, criterion: "Criterion") -> Any:
    fields = copy(written) if isinstance(written, dict) else {"value": written}
    if "value" in fields:
        fields["value"] = value = figures.quantity(fields["value"], criterion.unit)
        if criterion.unit == "%" and isinstance(value, float | int) and not 1 < value <= 100:
            raise ValueError("must be a percentage, such as 95%")
    if fields.get("tolerance") is not None:
        fields["tolerance"] = _read_tolerance(fields["tolerance"], criterion, allow_zero=True)
    return fields


def _read_tolerance(written: Any, criterion: "Criterion", allow_zero: bool = False) -> float:
    share = figures.tolerance(written, max(_MAX_TOLERANCE, criterion.tolerance or 0))
    if not share and not allow_zero:
        raise ValueError("must be above 0, since no two parts are equally fast")
    return share


CheckName = Annotated[str, AfterValidator(_check_name)]
_Read = BeforeValidator(_raise_problem)


class AcceptanceSettings(Model):
    """The `acceptance` section."""

    strict_keys = True
    expect: Annotated[
        dict[Annotated[str, AfterValidator(_expectation_name)], Annotated[Expectation, _Read]],
        _by_check(
            _read_expectation, float | str | dict[Literal["value", "tolerance"], float | str]
        ),
    ] = Field(
        default={},
        description="By check, the value that a healthy part reaches. It replaces every other "
        "reference. A part may fall short by 10%, or by the entry's `tolerance`. A "
        "key such as `matmul on L40S` applies to that GPU alone.",
    )
    tolerance: Annotated[
        dict[CheckName, Annotated[float, _Read]], _by_check(_read_tolerance, float | str)
    ] = Field(
        default={},
        description="By check, how far a part may fall short of its peers, as `5%` or `0.05`. "
        "`any` allows any speed, and narrows the verdict's claim.",
    )
    oversubscription: (
        Annotated[
            float,
            Field(ge=1, le=_MAX_OVERSUBSCRIPTION),
            BeforeValidator(figures.ratio, json_schema_input_type=float | str),
        ]
        | None
    ) = Field(
        default=None,
        description="What a switch's nodes can send over what its uplink can carry: 1 for a "
        "non-blocking fabric.",
    )
    contract: ContractSettings = Field(
        default_factory=ContractSettings, description="What was bought."
    )
    checks: Annotated[list[str], Listed] = Field(
        default=[], description="Your own checks, which then run as stages."
    )


def near_misses(section: Section, path: Path, parents: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield a message for each guarded key that is misspelt or in the wrong section."""
    skipped = _skipped_keys(parents)
    for key, value in section.items():
        place = (*parents, key)
        if key in skipped:
            continue
        if parents[-1:] == ("environment",) or parents == ("workloads", "config"):
            # Here a key is a variable's or a workload's name, unless it is indented too far.
            meant = key if key in _TOP_LEVEL else None
        else:
            meant = _guarded_key_like(key)
        if meant:
            where = "at the top level" if meant in _TOP_LEVEL else "under `acceptance:`"
            fix = f"Write `{meant}:` {where}"
            if meant == "secrets" and "secret" in skipped:
                fix += ", or `secret:` here for a Kubernetes Secret"
            yield f"{path}:{section.lines[key]}: unknown key '{'.'.join(place)}'. {fix}."
        elif isinstance(value, Section):
            yield from near_misses(value, path, place)


def _skipped_keys(parents: tuple[str, ...]) -> tuple[str, ...]:
    """Return the section's keys that are checked elsewhere, or that hold the user's own names."""
    if len(parents) == 1 and parents[0] in WITH_SETTINGS:
        return settings_class(parents[0]).free_form_keys
    return () if parents else _TOP_LEVEL


def _guarded_key_like(key: str) -> str | None:
    """Return the guarded key that this key, or one of its words, resembles."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)]
    if key.lower() in _SHORT_FORMS:
        return _SHORT_FORMS[key.lower()]
    for guarded in (*_TOP_LEVEL, *AcceptanceSettings.model_fields):
        # `secret_names` probably means `secrets`, but `expected_users` does not mean `expect`.
        for word in ["".join(words), *(words if guarded in _TOP_LEVEL else [])]:
            for spelling in {guarded, guarded.removesuffix("s")}:
                if SequenceMatcher(None, word, spelling).ratio() >= _MIN_SIMILARITY:
                    return guarded
    return None

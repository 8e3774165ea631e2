"""The config's `acceptance` section, and finding misspelt `acceptance` and `secrets` keys.

Those are errors, not warnings: ignoring one could pass a faulty cluster or leak a secret.
"""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from llmb_run.config.cluster.schedulers import WITH_SETTINGS, settings_class
from llmb_run.config.models import Model
from llmb_run.contract.errors import suggest
from llmb_run.contract.sections import Section

Tolerance = Annotated[float, Field(ge=0, lt=1)]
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


def _as_mapping(value: Any) -> Any:
    return value if isinstance(value, dict) else {"value": value}


class Expectation(Model):
    """The value that a healthy part reaches, and the fraction by which a part may fall short."""

    strict_keys = True
    value: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    tolerance: Tolerance = 0.1


CheckName = Annotated[str, AfterValidator(_check_name)]
Expected = Annotated[
    Expectation, BeforeValidator(_as_mapping, json_schema_input_type=float | Expectation)
]


class AcceptanceSettings(Model):
    """The `acceptance` section."""

    strict_keys = True
    expect: dict[CheckName, Expected] = {}
    tolerance: dict[CheckName, Annotated[float, Field(gt=0, lt=1)]] = {}
    oversubscription: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None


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

"""The config's `acceptance` section: the site's own reference values for `llmb-run accept`."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from llmb_run.config.models import Model
from llmb_run.contract.errors import suggest

Tolerance = Annotated[float, Field(ge=0, lt=1)]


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

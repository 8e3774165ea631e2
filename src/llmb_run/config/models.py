"""What the models of all hand-written files share: field types, and errors that name a line."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from llmb_run.contract.errors import UserError, Warn, suggest
from llmb_run.contract.paths import user_path
from llmb_run.contract.sections import Section
from llmb_run.contract.text import as_list, variable_problem

_PLUGIN_SWITCH = "PYDANTIC_DISABLE_PLUGINS"
M = TypeVar("M", bound="Model")


@dataclass
class _Validation:
    """The file that is being validated, and the unknown keys found in it so far."""

    path: Path | None
    unknown_keys: list[str] = field(default_factory=list)
    # Whether any of them is in a model with `strict_keys`, which makes them errors.
    must_refuse: bool = False

    def prefix(self, line: int | None) -> str:
        """Return the prefix of a message about this line, such as "jobs.yaml:12: "."""
        return f"{self.path}:{line}: " if self.path and line else ""


class Model(BaseModel):
    """The base of every model of a hand-written file. Build one with `validate`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    # True where the file belongs to another program, which knows more keys than we do.
    open_ended: ClassVar[bool] = False
    # True where ignoring a key could turn a failure into a pass.
    strict_keys: ClassVar[bool] = False
    # Keys that belong in another section, each with a hint that says where.
    misplaced: ClassVar[dict[str, str]] = {}

    @classmethod
    def model_rebuild(cls, **options: Any) -> bool | None:
        """Build the validator, on first use, without pydantic's slow search for plugins.

        Its only switch is a variable, which is removed again so that jobs do not inherit it.
        """
        was_unset = _PLUGIN_SWITCH not in os.environ
        os.environ.setdefault(_PLUGIN_SWITCH, "1")
        try:
            return super().model_rebuild(**options)
        finally:
            if was_unset:
                del os.environ[_PLUGIN_SWITCH]

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> Any:
        described = handler(schema)
        # Docstrings are for developers, not for an editor's completion.
        handler.resolve_ref_schema(described).pop("description", None)
        handler.resolve_ref_schema(described)["additionalProperties"] = cls.open_ended
        return described

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls.model_fields
        for key in data:
            if key not in known and info.context and not cls.open_ended:
                line = data.lines[key] if isinstance(data, Section) else None
                hint = cls.misplaced.get(key) or suggest(key, known).strip()
                hint = hint or f"Known here: {', '.join(known)}."
                info.context.must_refuse |= cls.strict_keys
                info.context.unknown_keys.append(
                    f"{info.context.prefix(line)}unknown key '{key}'. {hint}"
                )
        # A key without a value gets its default.
        return {key: value for key, value in data.items() if key in known and value is not None}


def validate(model: type[M], data: Any, path: Path | None, warn: Warn | None = None) -> M:
    """Check data against a model, and raise every problem with its line.

    Unknown keys go to `warn`; without it, or with `strict_keys`, they are errors.
    """
    context = _Validation(path)
    try:
        value = model.model_validate(data, context=context)
    except ValidationError as error:
        problems = [
            _problem(context, data, found["loc"], found["type"], found["msg"])
            for found in error.errors()
        ]
        raise UserError(*problems, *context.unknown_keys) from None
    if warn is not None and not context.must_refuse:
        for message in context.unknown_keys:
            warn(message)
    elif context.unknown_keys:
        raise UserError(*context.unknown_keys)
    return value


# Our replacements for pydantic's messages, by error type.
_REASONS = {
    "missing": "is missing. Add it.",
    "int_parsing": "must be a whole number.",
    "int_type": "must be a whole number.",
    "float_parsing": "must be a number.",
    "bool_parsing": "must be true or false.",
    "bool_type": "must be true or false.",
    "string_type": "must be one value. Put quotes around text with brackets or braces.",
    "dict_type": "must contain indented `name: value` lines.",
    "model_type": "must contain indented `name: value` lines.",
    "list_type": "must be a list. Start each entry with `- `.",
    "too_short": "is empty. Give it at least one entry.",
}


def _problem(
    context: _Validation, data: Any, loc: Sequence[str | int], kind: str, message: str
) -> str:
    # The value is never quoted: it may be a secret.
    line = getattr(data, "line", None)
    for part in loc:
        if part not in getattr(data, "lines", ()):
            break
        line = data.lines[part]
        data = data[part]
    name = ".".join(part for part in loc if isinstance(part, str) and part != "[key]")
    reworded = message.removeprefix("Value error, ").replace("Input should", "must")
    reason = _REASONS.get(kind, reworded)
    return f"{context.prefix(line)}{name or 'this entry'} {reason.rstrip('.')}."


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def located(value: Any, info: ValidationInfo) -> Any:
    """Expand `~` and variables in a path, and resolve a relative one from its file's folder."""
    if not isinstance(value, str):
        return value
    base = info.context.path.parent if info.context and info.context.path else Path.cwd()
    try:
        expanded = user_path(os.path.expandvars(value))
    except UserError as error:
        raise ValueError(f"is not a valid path: {error}") from None
    return Path(os.path.normpath(base.absolute() / expanded))


def matching(pattern: str, reason: str) -> AfterValidator:
    """Return a validator that rejects text, with this reason, unless all of it matches."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(reason)
        return text

    return AfterValidator(check)


def variable_name(name: str) -> str:
    """Return the name if a shell can export it, and raise ValueError otherwise."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("is not a variable name. Use letters, digits and underscores")
    return name


def _variable_value(value: str) -> str:
    if problem := variable_problem("", value):
        raise ValueError(problem)
    return value


def _nulls_as_text(section: Any) -> Any:
    """Keep `null` and `~` as text where they are a variable's value."""
    if not isinstance(section, Section):
        return section
    return {
        name: section.null_spellings[name] if value is None else value
        for name, value in section.items()
    }


Lower = BeforeValidator(_lower)
Listed = BeforeValidator(as_list)
Name = Annotated[str, Lower]
Count = Annotated[int, Field(ge=1)]
Location = Annotated[Path, BeforeValidator(located)]
Environment = Annotated[
    dict[
        Annotated[str, AfterValidator(variable_name)],
        Annotated[str, AfterValidator(_variable_value)],
    ],
    BeforeValidator(_nulls_as_text),
]

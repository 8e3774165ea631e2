"""Groups of options that several commands take, each parsed into one value.

Typer has no such groups. A command declares one as a parameter of type `Annotated[T, parser]`,
where the parameters of the function `parser` are the group's options.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return a command that takes each group's options, and passes on the parsed value."""
    parsers = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        parser = getattr(parameter.annotation, "__metadata__", [None])[0]
        if inspect.isfunction(parser):
            options = inspect.signature(parser).parameters
            parsers[parameter.name] = parser, options
            parameters += options.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def expanded(**values: Any) -> None:
        for group, (parser, options) in parsers.items():
            values[group] = parser(**{name: values.pop(name) for name in options if name in values})
        command(**values)

    keyword_only = [item.replace(kind=item.KEYWORD_ONLY) for item in parameters]
    expanded.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    return expanded

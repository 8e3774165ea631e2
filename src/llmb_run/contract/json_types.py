"""Checking parsed JSON against type hints, with the standard library alone."""

from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

# No count, time or rate comes near this, and sums and squares of such numbers stay finite.
MAX_NUMBER = 1e100

_EXACT_TYPES: tuple[type, ...] = (str, int, bool, NoneType)
_Test = Callable[[Any], bool]


def is_number(value: object) -> bool:
    """Whether this is an int or a float that is safe to calculate with. A boolean is not."""
    is_numeric = type(value) is float or type(value) is int
    return is_numeric and -MAX_NUMBER < value < MAX_NUMBER  # type: ignore[operator]


def wrong_fields(stored: dict[str, Any], declared: type) -> list[str]:
    """The fields of a dataclass or a TypedDict that have a value of another type in `stored`.

    Missing and unknown keys are left to the caller.
    """
    tests = _field_tests(declared)
    sufficient = _sufficient_types(declared)
    return [
        name
        for name, value in stored.items()
        if name in tests and type(value) not in sufficient[name] and not tests[name](value)
    ]


def required_fields(declared: type) -> set[str]:
    """The fields of a dataclass that have no default."""
    return {
        field.name
        for field in fields(declared)
        if field.default is MISSING and field.default_factory is MISSING
    }


def fits(value: object, hint: Any) -> bool:
    """Whether a JSON value has this type. A dataclass stands for a dict of its fields."""
    return _test_for(hint)(value)


@cache
def _field_tests(declared: type) -> dict[str, _Test]:
    return {name: _test_for(hint) for name, hint in get_type_hints(declared).items()}


@cache
def _sufficient_types(declared: type) -> dict[str, set[type]]:
    """For each field, the types whose every value fits. Looking them up is quicker than a test."""
    sufficient = {}
    for name, hint in get_type_hints(declared).items():
        options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        sufficient[name] = {kind for kind in _EXACT_TYPES if kind in options}
        if dict[str, Any] in options:
            sufficient[name].add(dict)
    return sufficient


@cache
def _test_for(hint: Any) -> _Test:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if hint is Any:
        return lambda value: True
    if hint is float:
        return is_number
    if hint in _EXACT_TYPES:
        return lambda value: type(value) is hint
    if origin is Literal:
        return lambda value: value in arguments
    if origin in (Union, UnionType):
        return _union_test(arguments)
    if origin is list:
        test_item = _test_for(arguments[0])
        return lambda value: type(value) is list and all(map(test_item, value))
    if origin is dict and arguments[1] is Any:
        return lambda value: type(value) is dict
    if origin is dict:
        test_item = _test_for(arguments[1])
        return lambda value: type(value) is dict and all(map(test_item, value.values()))
    return _object_test(hint)


def _union_test(hints: tuple[Any, ...]) -> _Test:
    first = _test_for(hints[0])
    if len(hints) == 1:
        return first
    rest = _union_test(hints[1:])
    return lambda value: first(value) or rest(value)


def _object_test(declared: Any) -> _Test:
    """A TypedDict may have further keys. A dataclass may not, since it is built from them."""
    is_open = is_typeddict(declared)
    if not is_open and not is_dataclass(declared):
        raise TypeError(f"{declared} is not a type of JSON.")
    required = declared.__required_keys__ if is_open else required_fields(declared)
    known = _field_tests(declared).keys()

    def test(value: Any) -> bool:
        if type(value) is not dict or not value.keys() >= required:
            return False
        return (is_open or value.keys() <= known) and not wrong_fields(value, declared)

    return test

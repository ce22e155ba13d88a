"""Checks on the options that users type."""

from collections.abc import Collection
from numbers import Integral


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """The choice that ``value`` names, in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum:
        return int(value)
    raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")

"""Checks of arguments that are single numbers, flags or names."""

import math
import numbers
import operator
import reprlib
import sys
from typing import Any

import numpy as np

_LARGEST = sys.float_info.max


def _scalar(value: Any) -> Any:
    is_wrapped = getattr(value, "ndim", None) == 0 and not isinstance(value, np.ma.MaskedArray)
    return value.item() if is_wrapped else value


def _refusal(name: str, expected: str, value: object) -> str:
    huge = isinstance(value, int) and value.bit_length() > 256
    return f"{name}: expected {expected}, got {'a huge number' if huge else reprlib.repr(value)}"


def whole(name: str, value: Any, lowest: int, highest: float = math.inf) -> int:
    """`value` as an int. A float such as 1e6 will do."""
    value = _scalar(value)
    bounds = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(_refusal(name, f"a whole number {bounds}", value))
    if not lowest <= value <= highest or value % 1 != 0:
        raise ValueError(_refusal(name, f"a whole number {bounds}", value))
    return int(value)


def index(name: str, value: Any) -> int:
    """`value` as an int, if a list would take it as an index."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(_refusal(name, "a whole number", value))
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(_refusal(name, "a whole number", value)) from None


def real(name: str, value: Any, highest: float = _LARGEST) -> float:
    """`value` as a float from 0 to `highest`."""
    if type(value) is float and 0.0 <= value <= highest:
        return value
    value = _scalar(value)
    expected = f"a number from 0 to {highest:g}" if highest < 1e308 else "a number of at least 0"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(_refusal(name, expected, value))
    if not (value >= 0 and value <= highest):  # type: ignore[operator]
        raise ValueError(_refusal(name, expected, value))
    return math.inf if value > _LARGEST else float(value)  # type: ignore[operator]


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(_refusal(name, "True or False", value))
    return bool(value)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if isinstance(value, str | numbers.Integral | None) and value in choices:
        return choices[choices.index(value)]
    raise ValueError(_refusal(name, f"one of {', '.join(map(repr, choices))}", value))


def settle(description: object, **checked: object) -> None:
    """Replaces the options of a frozen dataclass with their checked forms."""
    for name, value in checked.items():
        object.__setattr__(description, name, value)

"""The description of one array in a step."""

import dataclasses
import math
import re
import reprlib
from typing import Any

import numpy as np

from nbreplay._schema import options

MAX_AXES = 16


def ml_dtype(name: str) -> np.dtype:
    if not re.fullmatch(r"(b?float|u?int|b?complex)[0-9]\w{0,30}", name):
        raise TypeError(f"dtype: expected the name of a dtype, got {reprlib.repr(name)}")
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError(f"{name} needs the extra nbreplay[bfloat16]") from error
    if not hasattr(ml_dtypes, name):
        raise TypeError(f"dtype: ml_dtypes {ml_dtypes.__version__} has no {name}")
    return np.dtype(getattr(ml_dtypes, name))


def bfloat16() -> np.dtype:
    return ml_dtype("bfloat16")


def _can_be_saved(dtype: np.dtype) -> bool:
    """Whether a type string, or its members' names, offsets, shapes and dtypes, say all of it."""
    if dtype.fields is None:
        is_known = dtype.isbuiltin != 2 or dtype.type.__module__ == "ml_dtypes"  # 2 is a user's.
        return is_known and dtype.itemsize > 0 and dtype.subdtype is None
    end = 0
    for member, offset, *title in dtype.fields.values():
        if title or offset < end or member.ndim > MAX_AXES or not _can_be_saved(member.base):
            return False
        end = offset + member.itemsize
    return dtype.kind == "V"


def _checked_dtype(dtype: Any) -> np.dtype:
    if dtype is None:
        raise TypeError("dtype: expected a numpy dtype, got None")
    checked = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    if checked.hasobject or checked.itemsize == 0 or checked.subdtype is not None:
        raise TypeError(f"dtype: expected a dtype of one fixed-size value, got {checked}")
    if not _can_be_saved(checked):
        raise TypeError(
            f"dtype: a checkpoint cannot describe {checked}. Use numpy's or ml_dtypes' own types, "
            "with members in order, and no titles, unions, empty members or nested subarrays"
        )
    return checked if checked.isnative else checked.newbyteorder("=")


@dataclasses.dataclass(frozen=True, init=False)
class Field:
    """The shape and dtype of one value, without the time or stream axis."""

    __module__ = "nbreplay"

    shape: tuple[int, ...]
    dtype: np.dtype

    def __init__(self, shape: Any = (), dtype: Any = np.float32) -> None:
        axes = tuple(shape) if np.iterable(shape) else (shape,)
        if len(axes) > MAX_AXES:
            raise ValueError(f"shape: expected at most {MAX_AXES} axes, got {len(axes)}")
        lengths = tuple(options.whole("shape", axis, 0, 2**62) for axis in axes)
        options.settle(self, shape=lengths, dtype=_checked_dtype(dtype))

    def __repr__(self) -> str:
        return f"Field({self.shape}, {str(self.dtype)!r})"


def field_bytes(field: Field) -> int:
    return math.prod(field.shape) * field.dtype.itemsize

"""The description of one array in a step."""

import dataclasses
import math
from typing import Any

import numpy as np

from nbreplay._schema import options

MAX_AXES = 16


def bfloat16() -> np.dtype:
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError("bfloat16 needs the extra nbreplay[bfloat16]") from error
    return np.dtype(ml_dtypes.bfloat16)


def _checked_dtype(dtype: Any) -> np.dtype:
    if dtype is None:
        raise TypeError("dtype: expected a numpy dtype, got None")
    checked = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    if checked.hasobject or checked.itemsize == 0 or checked.subdtype is not None:
        raise TypeError(f"dtype: expected a dtype of one fixed-size value, got {checked}")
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

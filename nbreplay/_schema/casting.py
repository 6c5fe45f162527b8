"""Turns what a caller gives into arrays of a field's dtype, or refuses."""

import sys
from typing import Any

import numpy as np

from nbreplay._schema.field import Field, bfloat16

_PYTHON_DTYPES = {"f": np.float32, "c": np.complex64, "i": np.int64, "u": np.uint64, "b": np.bool_}
_EXACT_IN_FLOAT64 = 2**53


def _from_torch(tensor: Any, label: str) -> np.ndarray:
    if tensor.device.type != "cpu":
        raise TypeError(f"{label}: expected a tensor on the CPU, got one on {tensor.device}")
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        try:
            return tensor.detach().view(torch.int16).numpy().view(bfloat16())
        except ImportError:
            tensor = tensor.float()
    return tensor.numpy(force=True)


def as_array(value: Any, label: str) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            return _from_torch(value, label)
        return np.asarray(value)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{label}: expected an array or a number ({error})") from error


def _holds_only_python_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_holds_only_python_numbers, value))
    return isinstance(value, float | int | complex) and not isinstance(value, np.generic)


def infer_field(value: Any, leading: int, label: str) -> Field:
    """The field that `value` would fill, behind `leading` axes of time or streams."""
    array = as_array(value, label)
    if array.dtype.hasobject or (isinstance(value, str | bytes) and not hasattr(value, "dtype")):
        raise TypeError(
            f"{label}: expected an array or a number of a fixed-size dtype, "
            f"got {array.dtype if hasattr(value, 'dtype') else type(value).__name__}"
        )
    dtype = _PYTHON_DTYPES[array.dtype.kind] if _holds_only_python_numbers(value) else array.dtype
    try:
        return Field(array.shape[leading:], dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{label}: {error}") from None


def number_kind(dtype: np.dtype) -> str | None:
    """numpy's kind letter for numbers, with bfloat16 and its kin as floats."""
    if dtype.type.__module__ == "ml_dtypes":
        return {"int": "i", "uin": "u", "com": "c"}.get(dtype.name[:3], "f")
    return dtype.kind if dtype.kind in "biufc" else None


def _changed(given: np.ndarray, cast: np.ndarray, source: str, target: str) -> np.ndarray:
    """Where a cast between numbers did more than round a float."""
    if source in "fc" and target in "fc":
        return np.isfinite(given) & ~np.isfinite(cast)
    if target == "c":
        cast = cast.real
    changed = (cast.astype(given.dtype) != given) | ((cast < 0) != (given < 0))
    # A float just past an integer type's range can saturate, and so survive the round trip.
    floats, wholes = (given, cast) if source == "f" else (cast, given)
    if (source == "f" or target in "fc") and wholes.dtype.kind in "iu":
        limits, wide = np.iinfo(wholes.dtype), floats.astype(np.float64)
        changed |= ~((wide >= float(limits.min)) & (wide < float(limits.max + 1)))
    return changed


def _whole_numbers_exactly(value: Any, dtype: np.dtype, label: str) -> np.ndarray:
    """For Python ints that numpy would round to float64, or hold as objects."""
    numbers, limits = np.array(value, dtype=object), np.iinfo(dtype)
    for number in numbers.flat:
        if not limits.min <= number <= limits.max or number % 1 != 0:
            raise ValueError(f"{label}: expected whole numbers that {dtype} holds, got {number}")
    return numbers.astype(dtype)


def _cast(given: np.ndarray, dtype: np.dtype, label: str) -> np.ndarray:
    source, target = number_kind(given.dtype), number_kind(dtype)
    if source and target and (source != "c" or target == "c"):
        if given.dtype.kind == dtype.kind != "V" and given.itemsize <= dtype.itemsize:
            return given.astype(dtype, order="C")
        with np.errstate(all="ignore"):
            cast = given.astype(dtype, order="C")
            changed = _changed(given, cast, source, target)
    elif given.dtype.kind == dtype.kind and dtype.kind in "SUmM":
        cast = given.astype(dtype, order="C")
        changed = (cast.astype(given.dtype) != given) & (given == given)
    elif np.can_cast(given.dtype, dtype, "equiv"):
        return given.astype(dtype, order="C")
    else:
        raise TypeError(f"{label}: expected {dtype} values, got {given.dtype}")
    if changed.any():
        raise ValueError(
            f"{label}: expected values that {dtype} holds unchanged, got {given[changed].flat[0]}"
        )
    return cast


def conform(value: Any, shape: tuple[int, ...], dtype: np.dtype, label: str) -> np.ndarray:
    """`value` as a C-contiguous array of this shape and dtype."""
    given = as_array(value, label)
    if given.shape != shape:
        if given.size == 0 == shape[:1].count(0) - 1 and isinstance(value, list):
            return np.empty(shape, dtype)  # An empty list cannot show its other axes.
        got = type(value).__name__ if given.dtype.hasobject else f"shape {given.shape}"
        raise ValueError(f"{label}: expected shape {shape}, got {got}")
    if given.dtype == dtype:
        return given if given.flags.c_contiguous else np.ascontiguousarray(given)
    if dtype.kind in "iu" and given.dtype.kind in "fO" and isinstance(value, int | list | tuple):
        rounded = given.dtype.hasobject or (np.abs(given) >= _EXACT_IN_FLOAT64).any()
        if rounded and _holds_only_python_numbers(value):
            return _whole_numbers_exactly(value, dtype, label)
    if given.dtype.hasobject:
        raise TypeError(f"{label}: expected {dtype} values, got {type(value).__name__}")
    return _cast(given, dtype, label)

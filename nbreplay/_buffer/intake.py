"""Checks a caller's steps, and lays them out for the `add` kernel."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbreplay._buffer.arguments import Shape, flat_priorities
from nbreplay._schema.casting import conform
from nbreplay._schema.nesting import Leaf, Schema
from nbreplay.kernels._engine import Incoming
from nbreplay.kernels._pinned import Pinned, address_of
from nbreplay.kernels._ring import SPAN

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def spans_of(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    return np.array([(0, 0) if a is None else (address_of(a), a.nbytes) for a in arrays], SPAN)


def conformed(leaf: Leaf, value: Any, leading: Shape) -> np.ndarray:
    return conform(value, leading + leaf.field.shape, leaf.field.dtype, leaf.label)


class Arrivals:
    """Steps that a kernel reads where they lie."""

    __slots__ = ("_arrays", "has_priorities", "pinned")

    def __init__(
        self, arrays: list[np.ndarray], leading: Shape, streams: np.ndarray, priority: Any
    ) -> None:
        self._arrays = arrays  # The spans only point at these.
        self.has_priorities = priority is not None
        priorities = np.empty(0)
        if self.has_priorities:
            priorities = flat_priorities(priority, leading, "priority")
        plan = np.empty(math.prod(leading), np.uint8)
        self.pinned = Pinned(Incoming(spans_of(arrays), streams, priorities, plan))


def _scalar_ranges(dtype: np.dtype) -> dict[type, tuple[float, float] | None]:
    """The types of scalar that a memoryview stores as `conform` would, within a range or always."""
    if dtype.kind == "b":
        return {bool: None, np.bool_: None}
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        whole = (limits.min, limits.max)
        return {int: whole, np.int64: whole, np.int32: whole, bool: None, dtype.type: None}
    if dtype == _FLOAT64:
        return {float: None, np.float64: None, np.float32: None, int: (-(2**53), 2**53), bool: None}
    if dtype == _FLOAT32:
        finite = (float(np.finfo(dtype).min), float(np.finfo(dtype).max))
        exact = (-(2**24), 2**24)
        return {float: finite, np.float64: finite, np.float32: None, int: exact, bool: None}
    return {}


def _float32_packer(cell: np.ndarray) -> Any:
    """Packing refuses what would overflow, at a fraction of the cost of numpy's checks."""
    few = cell.dtype == _FLOAT32 and cell.ndim == 1 and len(cell) <= 64
    return struct.Struct(f"={len(cell)}f").pack_into if few else None


class Stage:
    """A fixed place for one step. Copying a small step here costs less than finding its address.

    Common values take shortcuts, and all others go through `conform`, which alone refuses.
    """

    def __init__(self, schema: Schema, leading: Shape, streams: np.ndarray) -> None:
        self._schema, self._leading = schema, leading
        cells = [np.zeros(leading + leaf.field.shape, leaf.field.dtype) for leaf in schema.leaves]
        self._routes = []
        for number, (leaf, cell) in enumerate(zip(schema.leaves, cells, strict=True)):
            ranges = {} if cell.ndim else _scalar_ranges(cell.dtype)
            scalar = memoryview(cell.reshape(1)) if ranges else None  # type: ignore[arg-type]
            key = leaf.path[0] if schema.is_flat else number
            self._routes.append((key, cell, cell.dtype, cell.shape, ranges, scalar, leaf))
        self._names = schema.fields.keys() if schema.is_flat else None
        self._packers = {id(cell): _float32_packer(cell) for cell in cells}
        self._arrivals = Arrivals(cells, leading, streams, np.zeros(leading))
        self._priorities = self._arrivals.pinned.arrays.priorities
        self.streams = streams
        self.pinned = self._arrivals.pinned

    def fill(self, values: Any, priority: Any) -> None:
        if values.keys() != self._names:
            values = self._schema.flatten(values)
        for key, cell, dtype, shape, ranges, scalar, leaf in self._routes:
            value = values[key]
            kind = type(value)
            if kind is np.ndarray:
                if value.dtype is dtype and value.shape == shape:
                    cell[...] = value
                    continue
                if value.dtype is _FLOAT64 and value.shape == shape and self._narrow(cell, value):
                    continue
            elif kind in ranges:
                bounds = ranges[kind]
                if bounds is None or bounds[0] <= value <= bounds[1]:
                    scalar[0] = value  # type: ignore[index]
                    continue
            cell[...] = conformed(leaf, value, self._leading)
        if priority is not None:
            if type(priority) is float and not self._leading:
                self._priorities[0] = priority
            else:
                self._priorities[:] = flat_priorities(priority, self._leading, "priority")

    def _narrow(self, cell: np.ndarray, value: np.ndarray) -> bool:
        pack = self._packers[id(cell)]
        if pack is None:
            return False
        try:
            pack(cell, 0, *value.tolist())
        except OverflowError:
            return False
        return True

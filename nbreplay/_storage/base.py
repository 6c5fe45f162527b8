"""Plans of arrays, and the storage that turns a plan into memory."""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class ArrayPlan:
    """A 1-D array to be allocated: zeros, after the entries of `head` or the work of `fill`."""

    length: int
    dtype: Any
    head: Any = ()
    fill: Callable[[np.ndarray], None] | None = None

    @property
    def nbytes(self) -> int:
        return self.length * np.dtype(self.dtype).itemsize


def records(dtype: np.dtype, *rows: dict[str, Any], repeat: int = 1) -> Any:
    """The plan of a table whose rows are given by column name. Other columns are zero."""
    head = [tuple(row.get(name, 0) for name in dtype.names or ()) for row in rows] * repeat
    return ArrayPlan(len(head), dtype, head)


def zeros(length: int, dtype: Any, head: Any = ()) -> Any:
    """Typed loosely, as plans stand in for the arrays of a state's named tuple."""
    return ArrayPlan(length, dtype, head)


def filled(length: int, dtype: Any, fill: Callable[[np.ndarray], None]) -> Any:
    """For contents that are too large to compute before they are known to fit."""
    return ArrayPlan(length, dtype, fill=fill)


def plans_in(plan: Any) -> Iterator[ArrayPlan]:
    if isinstance(plan, ArrayPlan):
        yield plan
    else:
        for member in plan:
            yield from plans_in(member)


def _realise(plan: Any, name: str, allocate: Callable[[str, int], np.ndarray]) -> Any:
    if not isinstance(plan, ArrayPlan):
        members = zip(plan._fields, plan, strict=True)
        return plan._make(_realise(member, f"{name}.{key}", allocate) for key, member in members)
    array = allocate(name, plan.nbytes).view(plan.dtype)
    if len(plan.head):
        array[: len(plan.head)] = plan.head
    if plan.fill is not None:
        plan.fill(array)
    return array


class Storage(abc.ABC):
    @abc.abstractmethod
    def _check_room(self, nbytes: int, what: str) -> None:
        """Raises `MemoryError` if `nbytes` cannot fit."""

    @abc.abstractmethod
    def _zeroed_bytes(self, name: str, nbytes: int) -> np.ndarray:
        """Writable uint8 zeros that start on a cache line."""

    def _allocate(self, plan: Any) -> Any:
        """Nested named tuples of plans, as the same tuples of arrays."""
        return _realise(plan, "state", self._zeroed_bytes)

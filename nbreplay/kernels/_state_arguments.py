"""Checks of a buffer's state, of a batch to be filled, and of ids, on both sides of the JIT."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.errors import TypingError

from nbreplay.kernels._arguments import element_type, is_writable, whole_numbers
from nbreplay.kernels._forms import State
from nbreplay.kernels._items import needs_wide_ids, outgrew_int32
from nbreplay.kernels._jit import twin
from nbreplay.kernels._refusals import refuse_type

_FROZEN = "{}: Numba froze this global into a read-only copy; pass it as an argument instead"
_NOT_A_BATCH = "out: expected a tuple of writable, C-contiguous arrays, as make_batch gives"
_NARROW_IDS = "ids: expected int64, as this buffer's ids have passed 2**31"


@extending.intrinsic  # type: ignore[untyped-decorator]
def _is_frozen(typing: Any, nest: Any) -> Any:
    """Numba types the arrays in a global named tuple as writable, but they have no owner.

    Nor has a bare array in a `prange` loop, so this is asked only of states and batches.
    """

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def frozen(value_type: Any, value: Any) -> Any:
            found = ir.IntType(1)(0)
            if isinstance(value_type, types.Array):
                owner = context.make_array(value_type)(context, builder, value).meminfo
                return cgutils.is_null(builder, owner)
            if isinstance(value_type, types.BaseTuple):
                for i, member in enumerate(value_type):
                    found = builder.or_(found, frozen(member, builder.extract_value(value, i)))
            return found

        return frozen(nest, args[0])

    return types.boolean(nest), lower


def _frozen_check(value: Any, name: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    message = _FROZEN.format(name.literal_value)

    def check(value: Any, name: str) -> None:
        if _is_frozen(value):
            raise ValueError(message)

    return check


@twin(_frozen_check)
def _check_not_frozen(value: Any, name: str) -> None:
    """Only nopython code freezes."""


def _check_state(state: Any) -> Any:
    if getattr(state, "instance_class", None) is not State:
        raise TypingError(f"state: expected a ReplayBuffer's state, got {state}")
    return lambda state: _check_not_frozen(state.core.rng, "state")


@twin(_check_state)
def check_state(state: Any) -> None:
    if type(state) is not State:
        raise TypeError(f"state: expected a ReplayBuffer's state, got {type(state).__name__}")


def _checked_batch(out: Any) -> Any:
    def accept(out: Any) -> Any:
        _check_not_frozen(out, "out")
        return out

    def refuse(out: Any) -> Any:
        refuse_type(_NOT_A_BATCH)
        return (np.zeros(0),)

    is_batch = isinstance(out, types.BaseTuple) and len(out) and all(map(is_writable, out))
    return accept if is_batch else refuse


@twin(_checked_batch)
def checked_batch(out: Any) -> tuple[np.ndarray, ...]:
    is_tuple = isinstance(out, tuple) and len(out) > 0
    if not (is_tuple and all(isinstance(leaf, np.ndarray) and leaf.flags.carray for leaf in out)):
        raise TypeError(_NOT_A_BATCH)
    return out


def _item_ids(state: Any, ids: Any) -> Any:
    element = element_type(ids)
    is_narrow = isinstance(element, types.Integer) and element.bitwidth < 64

    def convert(state: Any, ids: Any) -> Any:
        if is_narrow and outgrew_int32(state.core.ring.written):
            raise ValueError(_NARROW_IDS)
        return whole_numbers(ids, "ids")

    return convert


@twin(_item_ids)
def item_ids(state: State, ids: Any) -> np.ndarray:
    flat = whole_numbers(ids, "ids")
    if np.asarray(ids).itemsize < 8 and needs_wide_ids(state.core.ring.written):
        raise ValueError(_NARROW_IDS)
    return flat

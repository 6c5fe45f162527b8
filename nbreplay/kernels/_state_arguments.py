"""Checks of a buffer's state, of a batch to be filled, and of ids, on both sides of the JIT."""

from typing import Any

import numpy as np
from numba import extending, types
from numba.core.errors import TypingError

from nbreplay.kernels._arguments import element_type, is_writable, whole_numbers
from nbreplay.kernels._engine import Core
from nbreplay.kernels._forms import State
from nbreplay.kernels._frozen import check_not_frozen, refuse_if_frozen, without_owners
from nbreplay.kernels._items import needs_wide_ids, outgrew_int32
from nbreplay.kernels._jit import twin
from nbreplay.kernels._refusals import refuse_type

_NOT_A_BATCH = "out: expected a tuple of writable, C-contiguous arrays, as make_batch gives"
_NARROW_IDS = "ids: expected int64, as this buffer's ids have passed 2**31"


def checked_state(state: Any) -> State:
    """In nopython code it is borrowed from the caller, and so must not be returned."""
    if type(state) is not State:
        raise TypeError(f"state: expected a ReplayBuffer's state, got {type(state).__name__}")
    return state


@extending.type_callable(checked_state)  # type: ignore[untyped-decorator]
def _type_checked_state(context: Any) -> Any:
    def result_type(state: Any) -> Any:
        if getattr(state, "instance_class", None) is not State:
            raise TypingError(f"state: expected a ReplayBuffer's state, got {state}")
        return state

    return result_type


@extending.lower_builtin(checked_state, types.BaseTuple)  # type: ignore[untyped-decorator]
def _lower_checked_state(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Counting references to each of its arrays would cost more than an `add` does."""
    state_type, core, rng = (
        signature.args[0],
        State._fields.index("core"),
        Core._fields.index("rng"),
    )
    generator = builder.extract_value(args[0], [core, rng])
    refuse_if_frozen(context, builder, state_type[core][rng], generator, "state")
    return without_owners(context, builder, state_type, args[0])


def _checked_batch(out: Any) -> Any:
    def accept(out: Any) -> Any:
        check_not_frozen(out, "out")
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

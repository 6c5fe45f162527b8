"""Refuses arrays that Numba froze into constants, where a write would crash the process.

Numba types a plain global as read-only, but not an array in a global named tuple or in a module's
attribute. At run time those have no owner.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from nbreplay.kernels._jit import twin

_FROZEN = "{}: Numba froze this global into a read-only copy; pass it as an argument instead"


def _lacks_owner(context: Any, builder: Any, nest: Any, value: Any) -> Any:
    if isinstance(nest, types.Array):
        return cgutils.is_null(builder, context.make_array(nest)(context, builder, value).meminfo)
    found = ir.IntType(1)(0)
    for i, member in enumerate(nest):
        lacks = _lacks_owner(context, builder, member, builder.extract_value(value, i))
        found = builder.or_(found, lacks)
    return found


def refuse_if_frozen(context: Any, builder: Any, nest: Any, value: Any, name: str) -> None:
    """IR for `check_not_frozen` of an array that came in a tuple."""
    with cgutils.if_unlikely(builder, _lacks_owner(context, builder, nest, value)):
        context.call_conv.return_user_exc(builder, ValueError, (_FROZEN.format(name),))


def without_owners(context: Any, builder: Any, nest: Any, value: Any) -> Any:
    """IR for the same arrays, to which Numba counts no references."""
    if isinstance(nest, types.Array):
        array = context.make_array(nest)(context, builder, value)
        array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
        return array._getvalue()
    members = [
        without_owners(context, builder, member, builder.extract_value(value, i))
        for i, member in enumerate(nest)
    ]
    return context.make_tuple(builder, nest, members)


@extending.intrinsic  # type: ignore[untyped-decorator]
def _is_ownerless(typing: Any, nest: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _lacks_owner(context, builder, nest, args[0])

    return types.boolean(nest), lower


_holds_gil = types.ExternalFunction("PyGILState_Check", types.intc())


def _check(value: Any, name: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    message, is_tuple = _FROZEN.format(name.literal_value), isinstance(value, types.BaseTuple)

    def check(value: Any, name: str) -> None:
        # A bare array has no owner in a `prange` loop either, but such a loop lets the GIL go.
        if _is_ownerless(value) and (is_tuple or _holds_gil()):
            raise ValueError(message)

    return check


@twin(_check)
def check_not_frozen(value: Any, name: str) -> None:
    """`value` is an array, or a tuple of them. Only nopython code freezes."""

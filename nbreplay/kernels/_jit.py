"""The compile policy: the only place that says how a function becomes machine code.

| decorator   | called from         | for                                                   |
|-------------|---------------------|-------------------------------------------------------|
| `kernel`    | Python and nopython | an operation; cached on disk                          |
| `helper`    | nopython            | a part of one                                         |
| `interface` | nopython            | a helper chosen by the class of its first argument    |
| `native`    | nopython            | LLVM IR, with a Python body for when the JIT is off   |
| `refusal`   | nopython            | Python that raises an error, given run-time values    |
| `public`    | Python and nopython | a thin front of a kernel, compiled into the caller    |
| `twin`      | Python and nopython | a conversion with one body for each side              |

`nogil_kernel` is a kind of kernel, and `inline`, `viewer`, `allocating` and `guarded` of helper.

Kernels and helpers borrow their arrays, so they are compiled without Numba's reference counting,
which otherwise stays in any loop that can raise. Only `allocating` helpers allocate.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import extending, types
from numba.core import cgutils
from numba.core.typing import templates

from nbreplay.kernels._cache import enable_cache
from nbreplay.kernels._fronts import BORROWING, TIDY
from nbreplay.kernels._parts import Part
from nbreplay.kernels._raising import raise_postponed

Function = TypeVar("Function", bound=Callable[..., Any])

JIT_ENABLED = not numba.config.DISABLE_JIT
BOUNDS_CHECKED = bool(numba.config.BOUNDSCHECK)

# Numba lets a callee inherit unset options, and a user's fastmath would remove our NaN checks.
_OPTIONS = {
    "error_model": "numpy",
    "fastmath": False,
    "forceinline": False,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def _part(function: Callable[..., Any], **options: bool) -> Any:
    return Part(function, **{**_OPTIONS, **options}) if JIT_ENABLED else function


def _define(front: Callable[..., Any], signature_for: Callable[[Any], Any], lower: Any) -> None:
    """Gives `front` a meaning in nopython code that does not depend on literal arguments."""

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(front)

        def generic(self, argument_types: Any, keywords: Any) -> Any:
            return None if keywords else signature_for(tuple(map(types.unliteral, argument_types)))

    templates.infer_global(front, types.Function(Template))
    extending.lower_builtin(front, types.VarArg(types.Any))(lower)


def _route(front: Callable[..., Any], choose: Callable[[Any], Part]) -> None:
    """Makes nopython calls of `front` run the part `choose(argument types)`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        callee = choose(signature.args).compiled_for(signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, callee.signature, arguments)

    _define(front, lambda given: choose(given).compiled_for(given).signature, lower)


def _kernel(function: Function, **options: bool) -> Function:
    if not JIT_ENABLED:
        # Machine arithmetic wraps and overflows in silence.
        return np.errstate(all="ignore")(function)
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    enable_cache(dispatcher)
    return cast(Function, dispatcher)


def kernel(function: Function) -> Function:
    return _kernel(function)


def nogil_kernel(function: Function) -> Function:
    """For large copies only: getting the GIL back can take a whole switch interval."""
    return _kernel(function, nogil=True)


def _helper(function: Function, compiled: Any) -> Function:
    if JIT_ENABLED:
        _route(function, lambda _: compiled)
    return function


def helper(function: Function) -> Function:
    return _helper(function, _part(function))


def inline(function: Function) -> Function:
    """A helper for inner loops."""
    return _helper(function, _part(function, forceinline=True))


def viewer(function: Function) -> Function:
    """A helper that returns a borrowed part of an array. Numba allows that only with counting."""
    return _helper(function, _part(function, forceinline=True, _nrt=True))


def allocating(function: Function) -> Function:
    """A helper with scratch of its own. A `part` of that does not keep it alive; a call does."""
    return _helper(function, _part(function, _nrt=True))


def refusal(function: Function) -> Function:
    """It must raise. It is never compiled: Python runs it on copies, once the kernel has left."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        raise_postponed(context, builder, function, signature.args, arguments)
        return context.get_dummy_value()

    if JIT_ENABLED:
        _define(function, lambda given: types.none(*given), lower)
    return function


def guarded(enter: Any, leave: Any) -> Callable[[Function], Function]:
    """A helper that runs between two others, as in `with`. They get its first argument."""

    def decorate(function: Function) -> Function:
        body = _part(function, forceinline=True)

        @functools.wraps(function)
        def front(first: Any, *rest: Any) -> Any:
            enter(first)
            try:
                return function(first, *rest)
            finally:
                leave(first)

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            callee, of_first = body.compiled_for(signature.args), types.none(signature.args[0])
            context.add_linking_libs([callee.library])
            context.get_function(enter, of_first)(builder, arguments[:1])
            status, result = context.call_internal_no_propagate(
                builder, callee.fndesc, callee.signature, arguments
            )
            context.get_function(leave, of_first)(builder, arguments[:1])
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return result

        if JIT_ENABLED:
            _define(front, lambda given: body.compiled_for(given).signature, lower)
        return cast(Function, front)

    return decorate


# What the functions below were made from, so that another target can compile them too.
IMPLEMENTATIONS: dict[Callable[..., Any], dict[type, Callable[..., Any]]] = {}
NATIVES: dict[Callable[..., Any], tuple[Callable[..., Any], Callable[..., Any]]] = {}

_PARTS: dict[Callable[..., Any], dict[type, Any]] = {}


def interface(default: Function) -> Function:
    """Like `functools.singledispatch` on named tuples, resolved at compile time."""
    by_class: dict[type, Any] = {}

    @functools.wraps(default)
    def front(first: Any, *rest: Any) -> Any:
        return by_class.get(type(first), by_class[object])(first, *rest)

    _PARTS[front], IMPLEMENTATIONS[front] = by_class, {}
    implements(front, object)(default)
    if JIT_ENABLED:
        _route(front, lambda given: by_class.get(given[0].instance_class, by_class[object]))
    return cast(Function, front)


def implements(front: Callable[..., Any], state_class: type) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _PARTS[front][state_class] = _part(function, forceinline=True)
        IMPLEMENTATIONS[front][state_class] = function
        return function

    return register


def native(definition: Callable[..., Any]) -> Callable[[Function], Function]:
    """`definition` is what `numba.extending.intrinsic` takes."""

    def choose(python_body: Function) -> Function:
        chosen = python_body
        if JIT_ENABLED:
            chosen = extending.intrinsic(prefer_literal=True)(definition)
        NATIVES[chosen] = definition, python_body
        return chosen

    return choose


def twin(definition: Callable[..., Any], **options: Any) -> Callable[[Function], Function]:
    """`definition` is what `numba.extending.overload` takes."""
    options = {**_OPTIONS, "_nrt": True, "forceinline": True, "pipeline_class": TIDY, **options}

    def register(python_body: Function) -> Function:
        extending.overload(python_body, jit_options=options, strict=False)(definition)
        return python_body

    return register


def public(function: Function) -> Function:
    """It borrows the arrays that it is given, so it must not return them to a user."""

    @functools.wraps(function)
    def definition(*argument_types: Any, **keyword_types: Any) -> Function:
        return function

    return twin(definition, forceinline=False, pipeline_class=BORROWING)(function)

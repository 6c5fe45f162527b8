"""The dtypes and shapes of arrays as plain numbers, so that one kernel checks any tuple of them.

The *form* of an array is its type code, its item size, its number of axes and their lengths.
A tuple's forms stand one after another.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nbreplay.kernels._cache import release_stamp
from nbreplay.kernels._engine import Core
from nbreplay.kernels._jit import inline, viewer
from nbreplay.kernels._memory import part, record
from nbreplay.kernels._numbers import type_code
from nbreplay.kernels._refusals import encode_texts

CODE, ITEMSIZE, AXES, LENGTHS = range(4)
# The last name makes each release's state a new Numba type. Else a user's `cache=True` function
# would go on running the kernels of an older release on it.
SIZES = record(leaves=np.int64, total_bytes=np.int64, **{f"release_{release_stamp()}": np.int64})


class Forms(NamedTuple):
    """What a buffer expects of a tuple of leaves."""

    numbers: np.ndarray
    sizes: np.ndarray  # One SIZES.
    texts: np.ndarray  # For errors: each leaf's label, then the name of its dtype.


class State(NamedTuple):
    """What `ReplayBuffer.state` is."""

    core: Core
    step: Forms
    item: Forms


def form_of(shape: tuple[int, ...], dtype: np.dtype) -> list[int]:
    return [type_code(dtype), dtype.itemsize, len(shape), *shape]


def forms_of(leaves: list[tuple[str, tuple[int, ...], Any]]) -> Forms:
    numbers = [number for _, shape, dtype in leaves for number in form_of(shape, dtype)]
    texts = [text for label, _, dtype in leaves for text in (label, str(dtype))]
    sizes = len(leaves), sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in leaves)
    return Forms(np.array(numbers, np.int64), np.array([(*sizes, 0)], SIZES), encode_texts(texts))


@viewer
def form_at(numbers: np.ndarray, at: int) -> np.ndarray:
    return part(numbers, at, LENGTHS + numbers[at + AXES])


@viewer
def shape_in(form: np.ndarray) -> np.ndarray:
    return part(form, LENGTHS, form[AXES])


@inline
def starts_with(shape: np.ndarray, at: int, lengths: np.ndarray) -> bool:
    """Whether `shape[at:]` begins with `lengths`. It must be long enough."""
    same = True
    for axis in range(len(lengths)):
        same &= shape[at + axis] == lengths[axis]
    return same

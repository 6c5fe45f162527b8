"""The engine's sum tree and random numbers, one operation at a time."""

import math
import random
from typing import Any

import numpy as np

from nbreplay import kernels
from nbreplay._schema.casting import as_array, number_kind
from nbreplay.kernels._leaves import rebuild
from nbreplay.kernels._prioritized import INFINITE_MASS
from nbreplay.kernels._tree import CAPACITY, LEAVES, MAX_MASS


def seeded(seed: Any, purpose: str) -> np.ndarray:
    """A generator that shares no numbers with one of the same seed for another purpose."""
    try:
        given = np.random.default_rng(random.getrandbits(64) if seed is None else seed)
    except (TypeError, ValueError) as error:
        raise type(error)(f"seed: expected what numpy.random.default_rng takes ({error})") from None
    entropy = int(given.bit_generator.random_raw())
    sequence = np.random.SeedSequence(entropy, spawn_key=tuple(purpose.encode()))
    return sequence.generate_state(1, np.uint64)


def leaves_of(tree: np.ndarray) -> np.ndarray:
    return tree[LEAVES : LEAVES + int(tree[CAPACITY])]


def tree_of(masses: np.ndarray, capacity: int) -> np.ndarray:
    """Unlike `tree_build`, it takes `INFINITE_MASS`."""
    tree = kernels.make_tree(capacity)
    leaves_of(tree)[: len(masses)] = masses
    rebuild(tree)
    return tree


def real_numbers(name: str, value: Any) -> np.ndarray:
    given = as_array(value, name)
    if number_kind(given.dtype) in (None, "c"):
        raise TypeError(f"{name}: expected real numbers, got {given.dtype}")
    return given.astype(np.float64)


def one_number(name: str, value: Any) -> float:
    """Losses often come as arrays or tensors of one element."""
    if isinstance(value, float | np.floating) or (type(value) is int and value.bit_length() < 1024):
        return float(value)
    given = real_numbers(name, value)
    if given.size != 1:
        raise ValueError(f"{name}: expected one number, got shape {given.shape}")
    return given.item()


def masses_of(name: str, priorities: np.ndarray, exponent: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        masses = priorities**exponent
    valid = (priorities >= 0) & ((masses <= MAX_MASS) | (priorities == math.inf))
    if not valid.all():
        raise ValueError(
            f"{name}: expected inf, or a number of at least 0 whose mass is at most {MAX_MASS}; "
            f"got {priorities[~valid][0]}"
        )
    return np.minimum(masses, INFINITE_MASS)

"""How the values of SB3's spaces are stored, and the looser shapes that its buffers accept."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from nbreplay._schema.field import Field

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def _field(space: Any, label: str) -> Field:
    if not isinstance(space, _ARRAY_SPACES):
        raise TypeError(
            f"{label}: expected Box, Discrete, MultiDiscrete or MultiBinary, "
            f"got {type(space).__name__}"
        )
    # By name, as an unpickled dtype is a copy, which would miss the fast route of `add`.
    return Field(space.shape or (), np.dtype(space.dtype).name)


def obs_fields(space: Any) -> Field | dict[str, Field]:
    if isinstance(space, spaces.Dict):
        return {key: _field(part, f"observation_space[{key!r}]") for key, part in space.items()}
    return _field(space, "observation_space")


def action_field(space: Any) -> Field:
    field = _field(space, "action_space")
    return Field(field.shape, np.float32) if field.dtype == np.float64 else field


def with_env_axis(value: Any, field: Any, n_envs: int) -> Any:
    """Mends the shapes that are unambiguous, and leaves the rest for the buffer to refuse."""
    if isinstance(field, dict):
        if not isinstance(value, Mapping):
            return value
        return {key: with_env_axis(part, field.get(key), n_envs) for key, part in value.items()}
    if field is None:
        return value
    shape = np.shape(value)
    is_flattened = shape == (n_envs, math.prod(field.shape))
    lacks_env_axis = n_envs == 1 and shape == field.shape
    return np.reshape(value, (n_envs, *field.shape)) if is_flattened or lacks_env_axis else value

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


def likely_stack_axes(obs: Field | dict[str, Field], frame_stack: int) -> list[int]:
    """Where the frames may be. First is where `VecFrameStack` and `VecTransposeImage` put them."""
    fields = obs if isinstance(obs, dict) else {"obs": obs}
    axes = {
        key: 0 if len(field.shape) == 3 and field.shape[0] == min(field.shape) else -1
        for key, field in fields.items()
        if frame_stack > 1 and len(field.shape) > 1  # A vector's first axis is its last too.
    }
    if not axes:
        return [0]
    if len(set(axes.values())) > 1:
        if all(field.shape[:1] == (frame_stack,) for field in fields.values()):
            return [0, -1]  # As from Gymnasium's FrameStackObservation.
        raise ValueError(
            f"frame_stack: expected the frames of every key on one axis, but they seem to be on "
            f"{axes}. Give VecFrameStack one channels_order, and the buffer its stack_axis"
        )
    return [0, -1] if 0 in axes.values() else [-1, 0]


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

"""SB3's replay buffers, over an nbreplay buffer with one stream for each environment."""

import copy
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

import nbreplay as nr
from nbreplay import _pickles
from nbreplay._schema import options
from nbreplay._schema.casting import conform
from nbreplay.integrations.sb3 import _spaces
from nbreplay.integrations.sb3._plan import Plan, global_seed
from nbreplay.integrations.sb3._returns import REWARD, RewardLog

_DEFAULT_GAMMA = 0.99
_MOST_STRAYS = 4  # In a row. One evaluation can cause two, and more than one callback may evaluate.
_UNIFORM, _MEMORY = nr.Uniform(), nr.Memory()
_CPU, _BOOL, _FLOAT32 = torch.device("cpu"), np.dtype(np.bool_), np.dtype(np.float32)
_SCALAR = nr.Field()
_SB3S_GETTERS = buffers.ReplayBuffer._get_samples, buffers.DictReplayBuffer._get_samples
_NOT_PICKLED_AS_IS = (
    *("device", "_buffer", "_plan", "_n_steps", "_frame_stack", "_log", "_weighing"),
    *("_is_prioritized", "_lacks_updates", "_strays_left", "_env_shape"),
)


class _EpisodeEnder:
    """With `optimize_memory_usage`, SB3 sets `dones[last]` before it resets the environments."""

    def __init__(self, buffer: nr.ReplayBuffer) -> None:
        self._buffer = buffer

    def __setitem__(self, position: int, done: bool) -> None:
        self._buffer.end_episode()


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """SB3's `ReplayBuffer` and `NStepReplayBuffer`, storing each observation or frame once.

    Args:
        optimize_memory_usage: Changes nothing, as observations are always stored once.
        n_steps: The rewards in a return. Above 1, samples have `discounts`.
        gamma: The algorithm's, if `n_steps` is above 1. SB3 does not pass it on.
        frame_stack: The frames in an observation, as given to `VecFrameStack`.
        stack_axis: 0 or -1. By default, the shape and the first step decide.
        selector, storage, compress: As in `nbreplay.ReplayBuffer`.
    """

    __module__ = "nbreplay.integrations.sb3"
    _Samples = ReplayBufferSamples
    _plan: Plan | None = None
    _weighing: tuple[float, list[dict[str, Any]]] | None = None  # Beta, and the batches drawn.
    pos: int

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int = 1,
        stack_axis: int | None = None,
        selector: Any = _UNIFORM,
        storage: Any = _MEMORY,
        compress: Iterable[str] = (),
    ) -> None:
        is_dict = isinstance(observation_space, spaces.Dict)
        if is_dict != isinstance(self, DictReplayBuffer):
            raise TypeError(
                f"observation_space: a {type(observation_space).__name__} needs "
                f"{'DictReplayBuffer' if is_dict else 'ReplayBuffer'}, not {type(self).__name__}"
            )
        if type(self)._get_samples not in _SB3S_GETTERS:
            raise TypeError(
                f"{type(self).__name__}._get_samples: this buffer would never call it. "
                "Override sample instead"
            )
        if not isinstance(storage, nr.Memory | nr.Disk | nr.Shared):
            raise TypeError(f"storage: expected one such as nbreplay.Disk(path), got {storage!r}")
        n_envs = options.whole("n_envs", n_envs, 1)
        steps = max(options.whole("buffer_size", buffer_size, 1) // n_envs, 1)
        n_steps = options.whole("n_steps", n_steps, 1)
        frame_stack = options.whole("frame_stack", frame_stack, 1)
        obs = _spaces.obs_fields(observation_space)
        fields = {"obs": obs, "action": _spaces.action_field(action_space)}
        view = nr.Transitions(
            n_steps,
            _DEFAULT_GAMMA if gamma is None else gamma,
            frame_stack=frame_stack,
            stacked=frame_stack > 1,
            autoreset="same_step",
        )
        plan = Plan(
            steps,
            view,
            _spaces.likely_stack_axes(obs, frame_stack) if stack_axis is None else [stack_axis],
            storage,
            fields=fields | RewardLog.fields() if n_steps > 1 else fields,
            selector=selector,
            streams=n_envs,
            compress=compress if isinstance(compress, str) else tuple(compress),
        )
        if gamma is None and n_steps > 1:
            warnings.warn(
                f"n_steps={n_steps} came without gamma, so returns use {_DEFAULT_GAMMA}, whatever "
                "the algorithm's is. Give gamma in replay_buffer_kwargs too",
                stacklevel=2,
            )

        # Past SB3's ReplayBuffer, whose constructor only adds the arrays that this one replaces.
        buffers.BaseBuffer.__init__(self, steps, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.gamma = view.gamma
        self._plan = plan
        self._n_steps, self._frame_stack, self._env_shape = n_steps, frame_stack, (n_envs,)
        self._log = None
        if n_steps > 1:
            self._log = RewardLog(np.zeros((plan.rows, n_envs), np.float32), 0)
        self._is_prioritized = self._lacks_updates = _has_priorities(selector)
        self._strays_left = 0

    @functools.cached_property
    def _buffer(self) -> nr.ReplayBuffer:
        """Made at first use, so that a model loaded only to predict takes no memory or folder."""
        assert self._plan is not None  # Only a buffer that is made already has none.
        return self._plan.allocate()

    @property
    def n_steps(self) -> int:
        return self._n_steps

    @property
    def dones(self) -> _EpisodeEnder:
        if not self.optimize_memory_usage:
            raise AttributeError("dones: this buffer keeps no such array; use sample()")
        return _EpisodeEnder(self._buffer)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: Sequence[dict[str, Any]],
    ) -> None:
        """Stores one step of every environment, or refuses it and changes nothing."""
        if type(done) is not np.ndarray or done.dtype is not _BOOL or done.shape != self._env_shape:
            done = self._one_for_each_env(done, _BOOL, "done")
        terminated = done
        if 1 in done.tobytes() and self.handle_timeout_termination:  # Far cheaper than any().
            terminated = done & ~self._timeouts(infos)
        step = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": done,
        }
        if (log := self._log) is not None:
            if not (
                type(reward) is np.ndarray
                and reward.dtype is _FLOAT32
                and reward.shape == self._env_shape
            ):
                reward = self._one_for_each_env(reward, _FLOAT32, "reward")
            log.propose(reward)
            step["reward"], step["place"] = log.pairs, log.places
        try:
            self._buffer.add(step)
            self._strays_left, is_stored = _MOST_STRAYS, True
        except ValueError:
            is_stored = False
        is_stray = not is_stored and self._add_reshaped_or_stray(step)
        if log is not None:
            log.accept()
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True
        if is_stray:
            warnings.warn(
                "next_obs is not obs shifted by one frame, so this step was stored as the end of "
                "an episode. The environment has been stepped elsewhere, as when it also "
                "serves for evaluation",
                stacklevel=2,
            )

    def _one_for_each_env(self, value: Any, dtype: np.dtype, label: str) -> np.ndarray:
        value = _spaces.with_env_axis(value, _SCALAR, self.n_envs)
        return conform(value, self._env_shape, dtype, label)

    def _timeouts(self, infos: Sequence[dict[str, Any]]) -> np.ndarray:
        if isinstance(infos, dict) or len(infos) != self.n_envs:
            raise ValueError(
                f"infos: expected a list of {self.n_envs} dicts, one for each environment, "
                f"got a {type(infos).__name__} of {len(infos)}"
            )
        return np.array([info.get("TimeLimit.truncated", False) for info in infos], np.bool_)

    def _add_reshaped_or_stray(self, step: dict[str, Any]) -> bool:
        """Stores a step that SB3 would take though the buffer did not. True if it was a stray.

        SB3 pairs a stale stack with a new one when others have stepped the environment. That soon
        passes, while a wrong `frame_stack` fails at every step.
        """
        step = _spaces.with_env_axis(step, self._buffer.fields, self.n_envs)
        try:
            self._buffer.add(step)
            self._strays_left = _MOST_STRAYS
        except ValueError:
            if self._change_axis_for(step):
                return self._add_reshaped_or_stray(step)
            if self._frame_stack == 1 or not self._strays_left:
                raise
            self._buffer.add(step | {"truncated": np.ones(self.n_envs, np.bool_)})
            self._strays_left -= 1
        return self._strays_left < _MOST_STRAYS

    def _change_axis_for(self, step: dict[str, Any]) -> bool:
        """A shape can fit both axes, as (8, 8, 12) does with 4 frames, so the first step tells."""
        if self._plan is None or self.size() or not self._plan.change_axis_for(step):
            return False
        self._buffer.close()
        del self._buffer
        return True

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """SB3's named tuple of tensors, normalized by `env`. It belongs to the caller."""
        if self._lacks_updates and self._weighing is None:
            self._lacks_updates = False
            warnings.warn(
                "the selector has priorities, but nothing updates them, and sample() returns "
                "no weights. Only PrioritizedDQN uses them",
                stacklevel=2,
            )
        beta, drawn = self._weighing or (None, None)
        if type(batch_size) is not int:
            batch_size = options.whole("batch_size", batch_size, 1)
        if self._log is None:
            batch = self._buffer.sample(batch_size, beta=beta)
            rewards, discounts = self._normalize_reward(batch["reward"], env), None
        else:
            batch, rewards, discounts = self._draw_returns(self._log, batch_size, env, beta)
        tensor = torch.from_numpy if self.device == _CPU else self._on_device
        if drawn is not None:
            drawn.append(batch)
        return self._Samples(
            self._observations(batch["obs"], env, tensor),
            tensor(batch["action"].reshape(batch_size, -1)),
            self._observations(batch["next_obs"], env, tensor),
            tensor(batch["terminated"].astype(_FLOAT32)[:, None]),
            tensor(rewards[:, None]),
            None if discounts is None else tensor(discounts[:, None]),
        )

    def _sample_weighted(
        self, batch_size: int, env: VecNormalize | None, beta: float
    ) -> tuple[Any, dict[str, Any]]:
        """What `sample` gives, which a subclass may have changed, and the batch behind it."""
        drawn: list[dict[str, Any]] = []
        try:
            self._weighing = beta, drawn
            samples = self.sample(batch_size, env=env)
        finally:
            self._weighing = None
        if (sizes := [len(batch["id"]) for batch in drawn]) != [len(samples.rewards)]:
            raise ValueError(
                f"{type(self).__name__}.sample: expected the rows of one call of super().sample, "
                f"as each needs a priority; got {len(samples.rewards)} from batches of {sizes}"
            )
        return samples, drawn[0]

    def _draw_returns(
        self, log: RewardLog, batch_size: int, env: VecNormalize | None, beta: float | None
    ) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
        if not len(self._buffer):  # Learning has started before any window is whole.
            self._buffer.end_episode()
        if env is None or not env.norm_reward:
            batch = self._buffer.sample(batch_size, beta=beta, gamma=self.gamma)
            return batch, batch["reward"][:, REWARD].copy(), batch["discount"]
        gamma = options.real("gamma", self.gamma, 1.0)
        batch = self._buffer.sample(batch_size, beta=beta, gamma=1.0)
        return batch, *log.normalized_returns(batch, self._n_steps, gamma, env.normalize_reward)

    def _observations(self, obs: Any, env: VecNormalize | None, tensor: Any) -> Any:
        if obs.ndim == 1 and self.obs_shape:  # SB3 gives Discrete an axis.
            obs = obs[:, None]
        return tensor(self._normalize_obs(obs, env))

    def _on_device(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array).to(self.device)

    def _update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._buffer.update_priorities(ids, priorities)
        self._lacks_updates = False

    def reset(self) -> None:
        """Removes every transition."""
        self._buffer.clear()
        super().reset()

    def reseed(self) -> None:
        """Takes a new seed from numpy's global state, as a loaded buffer goes on by its old one."""
        self._buffer._known().core.rng[0] = global_seed()

    def close(self) -> None:
        """Lets the memory or the folder go now, as a dropped model waits for the collector."""
        if "_buffer" in vars(self):
            self._buffer.close()
            self._plan = None

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # Two cursors over one set of rows would corrupt both.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._lacks_updates = self._lacks_updates
        return twin

    def __getstate__(self) -> dict[str, Any]:
        log = self._log
        return _pickles.packed(
            self,
            _NOT_PICKLED_AS_IS,
            device=str(self.device),
            buffer=self._buffer,
            n_steps=self._n_steps,
            frame_stack=self._frame_stack,
            reward_log=None if log is None else (log.rewards, log.place),
            is_prioritized=self._is_prioritized,
            strays_left=self._strays_left,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        _pickles.unpack_attributes(self, state)
        self.device = torch.device(state["device"])
        self._buffer, self._env_shape = state["buffer"], (self.n_envs,)
        self._n_steps, self._frame_stack = state["n_steps"], state["frame_stack"]
        self._log = None if state["reward_log"] is None else RewardLog(*state["reward_log"])
        # Whatever updated the priorities before, this algorithm may not.
        self._is_prioritized = self._lacks_updates = state["is_prioritized"]
        self._strays_left = state["strays_left"]


class DictReplayBuffer(ReplayBuffer, buffers.DictReplayBuffer):  # type: ignore[misc]
    """`ReplayBuffer` for `Dict` observations. With `frame_stack`, every key holds a stack."""

    __module__ = "nbreplay.integrations.sb3"
    _Samples = DictReplayBufferSamples

    def _observations(self, obs: Any, env: VecNormalize | None, tensor: Any) -> Any:
        for key, shape in self.obs_shape.items():
            if shape and obs[key].ndim == 1:
                obs[key] = obs[key][:, None]
        return {key: tensor(part) for key, part in self._normalize_obs(obs, env).items()}


def _has_priorities(selector: Any) -> bool:
    parts = selector.parts if isinstance(selector, nr.Mixture) else [(selector, 1.0)]
    return any(isinstance(part, nr.Prioritized) for part, _ in parts)

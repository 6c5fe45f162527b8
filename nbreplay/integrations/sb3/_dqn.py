"""SB3's DQN, learning from prioritized draws."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3 import DQN

import nbreplay as nr
from nbreplay._schema import options
from nbreplay.integrations.sb3._algorithm import agree_on_returns
from nbreplay.integrations.sb3._buffers import DictReplayBuffer, ReplayBuffer


class PrioritizedDQN(DQN):  # type: ignore[misc]
    """`DQN` that draws by the size of the TD error, and weighs its loss to correct for that.

    It takes `DQN`'s arguments. The buffer's `selector` is `nbreplay.Prioritized()` unless
    `replay_buffer_kwargs` has another.

    Args:
        final_beta: Beta goes linearly from the selector's to this, over the steps of `learn`.
    """

    __module__ = "nbreplay.integrations.sb3"
    _updates_priorities = True
    n_steps: int
    replay_buffer: Any
    replay_buffer_class: Any
    replay_buffer_kwargs: dict[str, Any]

    def __init__(
        self, policy: Any, env: Any, *args: Any, final_beta: float = 1.0, **kwargs: Any
    ) -> None:
        self.final_beta = options.real("final_beta", final_beta)
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        asked = self.replay_buffer_kwargs
        n_steps = options.whole("n_steps", asked.get("n_steps", 1), 1)
        n_steps = agree_on_returns(self, n_steps, asked.get("gamma"))
        kwargs = self.replay_buffer_kwargs | {"n_steps": n_steps, "selector": self._selector()}
        given = self.replay_buffer_class, self.replay_buffer_kwargs, self.n_steps
        # SB3 would warn that it ignores n_steps. What was given is put back, since it is saved
        # with the model, and `load` may change n_steps or gamma.
        chosen = self._buffer_class(), kwargs, 1
        self.replay_buffer_class, self.replay_buffer_kwargs, self.n_steps = chosen
        try:
            super()._setup_model()
        finally:
            self.replay_buffer_class, self.replay_buffer_kwargs, self.n_steps = given
        if self.replay_buffer_kwargs:  # `DQN.load` would hand these to SB3's own buffer.
            self.replay_buffer_class = chosen[0]

    def _buffer_class(self) -> type:
        given = self.replay_buffer_class
        if given is None:
            is_dict = isinstance(self.observation_space, spaces.Dict)
            return DictReplayBuffer if is_dict else ReplayBuffer
        if not (isinstance(given, type) and issubclass(given, ReplayBuffer)):
            raise TypeError(
                "replay_buffer_class: expected None or a buffer of nbreplay.integrations.sb3, "
                f"got {given!r}. To load a DQN's file, give load replay_buffer_class=None"
            )
        return given

    def _selector(self) -> nr.Prioritized:
        selector = self.replay_buffer_kwargs.get("selector", nr.Prioritized())
        if not isinstance(selector, nr.Prioritized):
            raise TypeError(f"selector: expected nbreplay.Prioritized(...), got {selector!r}")
        return selector

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """As in SB3, but it refuses a buffer without priorities, and keeps the one that it has."""
        before = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            self._prioritized_buffer()
        except BaseException:
            self.replay_buffer = before
            raise

    def _prioritized_buffer(self) -> ReplayBuffer:
        buffer = self.replay_buffer
        if not (isinstance(buffer, ReplayBuffer) and buffer._is_prioritized):
            raise TypeError(
                "replay_buffer: expected one of nbreplay's with a Prioritized selector, got a "
                f"{type(buffer).__module__}.{type(buffer).__name__} without priorities"
            )
        return buffer

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Takes gradient steps, and after each makes its TD errors the batch's priorities."""
        buffer = self._prioritized_buffer()
        remaining = max(self._current_progress_remaining, 0.0)  # The last rollout can overshoot.
        beta = self.final_beta + remaining * (self._selector().beta - self.final_beta)
        optimizer = self.policy.optimizer
        self.policy.set_training_mode(True)
        self._update_learning_rate(optimizer)

        total_loss = 0.0
        for _ in range(gradient_steps):
            samples, batch = buffer._sample_weighted(batch_size, self._vec_normalize_env, beta)
            values = self.q_net(samples.observations).gather(1, samples.actions.long())
            targets = self._targets(samples)
            buffer._update_priorities(batch["id"], (targets - values.detach()).abs().cpu().numpy())
            losses = torch.nn.functional.smooth_l1_loss(values, targets, reduction="none")
            loss = (torch.as_tensor(batch["weight"], device=self.device) * losses[:, 0]).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            total_loss += loss.item()

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total_loss / max(gradient_steps, 1))
        self.logger.record("train/beta", beta)

    def _targets(self, samples: Any) -> Any:
        with torch.no_grad():
            best = self.q_net_target(samples.next_observations).amax(dim=1, keepdim=True)
        discounts = self.gamma if samples.discounts is None else samples.discounts
        return samples.rewards + (1 - samples.dones) * discounts * best

"""Replay buffers for Stable-Baselines3's off-policy algorithms, and a DQN that uses priorities."""

try:
    import stable_baselines3 as _stable_baselines3  # noqa: F401
except ImportError as error:
    raise ImportError(
        "nbreplay.integrations.sb3 needs Stable-Baselines3, from the extra nbreplay[sb3]"
    ) from error

from nbreplay.integrations.sb3._buffers import DictReplayBuffer, ReplayBuffer
from nbreplay.integrations.sb3._dqn import PrioritizedDQN

__all__ = ["DictReplayBuffer", "PrioritizedDQN", "ReplayBuffer"]

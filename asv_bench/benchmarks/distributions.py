"""A policy's step over a composite action space. It needs Gymnasium."""

from collections.abc import Callable
from typing import Any

import numpy as np

ARM, BUTTONS, SWITCHES = 6, 18, (3, 3, 2)


def parameters(batch: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def normal(width: int) -> np.ndarray:
        return rng.standard_normal((batch, width), np.float32)

    return {
        "arm": {"mu": normal(ARM), "logvar": normal(ARM)},
        "button": {"logits": normal(BUTTONS)},
        "switches": [{"logits": normal(classes)} for classes in SWITCHES],
    }


def distribution() -> Any:
    from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

    from nbreplay.distributions import ProbaDist

    arm, switches = Box(-1, 1, (ARM,)), MultiDiscrete(SWITCHES)
    return ProbaDist(Dict(arm=arm, button=Discrete(BUTTONS), switches=switches))


def policy_step(batch: int) -> Callable[[], object]:
    dist, params, rng = distribution(), parameters(batch), np.random.default_rng(0)

    def step() -> object:
        variates = dist.sample(params, rng)
        return variates, dist.log_proba(params, variates), dist.entropy(params)

    return step


class Policy:
    params = ([1, 256],)
    param_names = ("batch",)

    def setup(self, batch: int) -> None:
        self.step, self.dist, self.given = policy_step(batch), distribution(), parameters(batch)
        self.variates = self.dist.sample(self.given, 0)
        self.time_sample_log_proba_and_entropy(batch)
        self.time_ratio_and_gradients(batch)

    def time_sample_log_proba_and_entropy(self, batch: int) -> None:
        self.step()

    def time_ratio_and_gradients(self, batch: int) -> None:
        self.dist.importance_ratio(self.given, self.given, self.variates)
        self.dist.grad_log_proba(self.given, self.variates)
        self.dist.grad_entropy(self.given)

"""The same work in nbreplay and in eager torch, which is spared episode ends and all checks."""

from collections.abc import Callable

import torch

import nbreplay as nr

Jobs = dict[str, Callable[[], object]]

ALPHA, BETA, EPS = 0.6, 0.4, 1e-6
STACK, N_STEP, GAMMA = 4, 3, 0.99
_FILLED_AT_ONCE = 2**14


def _drawn(masses: torch.Tensor, batch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    ends = masses.cumsum(0)
    points = torch.rand(batch_size, device=masses.device) * ends[-1]
    rows = torch.searchsorted(ends, points).clamp_(max=len(masses) - 1)
    weights = masses[rows] ** -BETA
    return rows, weights / weights.max()


class Atari:
    """Prioritized samples of stacked frames, with 3-step returns."""

    def __init__(self, rows: int, device: str, frame: tuple[int, int] = (84, 84)) -> None:
        self._frames = torch.randint(256, (rows + 1, *frame), dtype=torch.uint8, device=device)
        self._actions = torch.randint(18, (rows,), device=device)
        self._rewards, priorities = torch.rand(2, rows, device=device)
        self._ended = torch.rand(rows, device=device) < 1e-3
        self._masses, self._behind = (priorities + EPS) ** ALPHA, torch.arange(STACK, device=device)
        self._discounts = GAMMA**N_STEP * ~self._ended
        view = nr.Transitions(N_STEP, GAMMA, frame_stack=STACK, autoreset="disabled")
        selector = nr.Prioritized(ALPHA, BETA, eps=EPS)
        self.buffer = nr.ReplayBuffer(rows, view=view, selector=selector, storage=nr.Cuda(), seed=0)
        at_once = min(_FILLED_AT_ONCE, rows // 4)
        for first in range(0, rows, at_once):
            some = slice(first, min(first + at_once, rows))
            self.buffer.extend(
                obs=self._frames[some],
                action=self._actions[some],
                reward=self._rewards[some],
                next_obs=self._frames[1:][some],
                terminated=torch.zeros_like(self._ended[some]),
                truncated=self._ended[some],
                priority=priorities[some],
            )

    def in_torch(self, batch_size: int) -> dict[str, torch.Tensor]:
        """Its returns count as summed beforehand."""
        rows, weights = _drawn(self._masses[: -STACK - N_STEP], batch_size)
        stacks = rows[:, None] + self._behind
        return {
            "obs": self._frames[stacks],
            "action": self._actions[rows],
            "reward": self._rewards[rows],
            "next_obs": self._frames[stacks + N_STEP],
            "discount": self._discounts[rows],
            "id": rows,
            "weight": weights,
        }

    def jobs(self, batch_size: int) -> Jobs:
        return {
            "torch": lambda: self.in_torch(batch_size),
            "nbreplay": lambda: self.buffer.sample(batch_size),
            "nbreplay, as tensors": lambda: nr.to_torch(self.buffer.sample(batch_size)),
        }


class Control:
    """Adds a step of every stream, samples by priority and updates."""

    def __init__(self, rows: int, device: str, streams: int, batch_size: int) -> None:
        shapes = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,)}
        length = rows // streams
        self._data = {
            name: torch.rand(length, streams, *shape, device=device)
            for name, shape in shapes.items()
        }
        self._data["done"] = torch.rand(length, streams, device=device) < 0.01
        self._step = {name: values[0].clone() for name, values in self._data.items()}
        priorities = torch.rand(length, streams, device=device)
        self._masses, self._largest = (priorities + EPS) ** ALPHA, torch.ones((), device=device)
        self._errors, self._next = torch.rand(batch_size, device=device), 0
        selector = nr.Prioritized(ALPHA, BETA, eps=EPS)
        self.buffer = nr.ReplayBuffer(
            length * streams, selector=selector, storage=nr.Cuda(), streams=streams, seed=0
        )
        self.buffer.extend(self._data, priority=priorities)

    def in_torch(self) -> dict[str, torch.Tensor]:
        for name, values in self._data.items():
            values[self._next] = self._step[name]
        self._masses[self._next] = self._largest
        self._next = (self._next + 1) % len(self._masses)
        rows, weights = _drawn(masses := self._masses.view(-1), len(self._errors))
        batch = {name: values.flatten(0, 1)[rows] for name, values in self._data.items()}
        masses[rows] = given = (self._errors + EPS) ** ALPHA
        self._largest = torch.maximum(self._largest, given.max())
        return {**batch, "id": rows, "weight": weights}

    def in_nbreplay(self) -> dict[str, object]:
        self.buffer.add(self._step)
        batch = self.buffer.sample(len(self._errors))
        self.buffer.update_priorities(batch["id"], self._errors)
        return batch

    def jobs(self) -> Jobs:
        return {
            "torch": self.in_torch,
            "nbreplay": self.in_nbreplay,
            "nbreplay, as tensors": lambda: nr.to_torch(self.in_nbreplay()),
        }

"""Uniform draws."""

import dataclasses

from nbreplay._selectors.base import ItemSpace, Selector
from nbreplay.kernels._uniform import UniformState


@dataclasses.dataclass(frozen=True)
class Uniform(Selector):
    """Draws every item alike, with replacement."""

    __module__ = "nbreplay"

    def _plan(self, space: ItemSpace) -> UniformState:
        return UniformState()

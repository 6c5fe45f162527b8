"""Action distributions over any nesting of Gymnasium spaces, in numpy and Numba."""

from nbreplay.distributions import kernels
from nbreplay.distributions._kinds import (
    CategoricalDist,
    NormalDist,
    ProbaDist,
    SquashedNormalDist,
)

__all__ = ["CategoricalDist", "NormalDist", "ProbaDist", "SquashedNormalDist", "kernels"]

"""The public sum tree."""

import numpy as np

from nbreplay import kernels

from . import workloads


class Tree:
    params = ([10_000, 1_000_000, 10_000_000],)
    param_names = ("leaves",)

    def setup(self, leaves: int) -> None:
        self.tree, self.rng = kernels.make_tree(leaves), kernels.make_rng(0)
        self.masses = workloads.priorities(leaves).astype(np.float64)
        self.drawn = np.zeros(256, np.int64)
        self.time_build(leaves)
        self.time_sample_and_update(leaves)

    def time_build(self, leaves: int) -> None:
        kernels.tree_build(self.tree, self.masses)

    def time_sample_and_update(self, leaves: int) -> None:
        kernels.tree_sample(self.tree, self.rng, self.drawn)
        kernels.tree_update(self.tree, self.drawn, self.masses[:256])

    def peakmem_build(self, leaves: int) -> None:
        self.time_build(leaves)

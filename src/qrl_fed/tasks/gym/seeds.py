"""The seeds that `env.reset` receives. Those of training and those of evaluation come from disjoint ranges."""

from typing import NamedTuple

import numpy as np


class SeedRanges(NamedTuple):
    """Training seeds are below `training_limit`, and evaluation seeds are from there to below `evaluation_limit`."""

    training_limit: int
    evaluation_limit: int

    def draw_training_seeds(self, rng: np.random.Generator, count: int) -> list[int]:
        """Draw the seeds of `count` training episodes."""
        return rng.integers(self.training_limit, size=count).tolist()

    def draw_evaluation_seeds(self, rng: np.random.Generator, count: int) -> list[int]:
        """Draw the seeds of `count` evaluation episodes."""
        return rng.integers(self.training_limit, self.evaluation_limit, count).tolist()


# By the setting `seed_bits`. Every seed fits in a signed integer of that width, which a native simulator may require.
SEED_RANGES = {32: SeedRanges(2**30, 2**31), 64: SeedRanges(2**32, 2**63)}

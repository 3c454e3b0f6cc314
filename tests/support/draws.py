"""The random numbers that a disturbance draws in one episode, for plain loops to use too."""

import numpy as np
from xxhash import xxh3_64_intdigest

from policyfuzz_services.domain.randomness import EpisodeNoise, splitmix64

_ROW = np.arange(1)


class Draws:
    def __init__(self, name, seed=0):
        seeds = splitmix64(np.array([seed], np.uint64))
        self._seeds = splitmix64(seeds ^ xxh3_64_intdigest(name.encode()))
        self._noise = EpisodeNoise(self._seeds)

    def up_to(self, most):
        """Returns the next whole number from 0 to `most`."""
        return int(self._noise.uniform(_ROW, 1)[0, 0] * (most + 1))

    def normal(self, size):
        return self._noise.normal(_ROW, size)[0]

    def spread(self, parameter, joints):
        """Returns a number between -1 and 1 for each of the model's first joints."""
        noise = EpisodeNoise(self._seeds ^ xxh3_64_intdigest(parameter.encode()))
        return 2 * noise.uniform(_ROW, joints)[0] - 1

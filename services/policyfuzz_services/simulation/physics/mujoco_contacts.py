"""Finds which geoms of a MuJoCo model can touch, and which of them are the ground and the feet."""

from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array


def can_collide(model: Any) -> Array:
    paired = np.isin(np.arange(model.ngeom), [model.pair_geom1, model.pair_geom2])
    return np.asarray(paired | ((model.geom_contype | model.geom_conaffinity) > 0))

"""What a driving policy sees and does."""

import math

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spaces import Spaces, TensorSpec

FRAME, SPEED, ROUTE, VEHICLES = "frame", "speed", "route", "vehicles"
ROUTE_POINTS, NEAREST_VEHICLES = 20, 8


def _unbounded(name: str, *shape: int, dtype: str = "float32") -> TensorSpec:
    return TensorSpec(
        name=name, kind="box", dtype=dtype, shape=shape, low=[-math.inf], high=[math.inf]
    )


SPACES = Spaces(
    observations=[
        _unbounded(FRAME, 1, dtype="int64").replace(low=[0.0], high=[2.0**62]),
        _unbounded(ROUTE, ROUTE_POINTS, 2),
        _unbounded(SPEED, 1),
        _unbounded(VEHICLES, NEAREST_VEHICLES, 5),
    ],
    action=TensorSpec(
        name="action", kind="box", dtype="float32", shape=(3,), low=[-1, 0, 0], high=[1, 1, 1]
    ),
)


def require_driving(spaces: Spaces) -> None:
    if spaces != SPACES:
        raise SetupError(f"The policy drives in 'carla' only, and this environment has {spaces}.")

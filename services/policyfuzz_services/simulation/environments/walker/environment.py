"""The walker as an `Environment`: its input, its spaces and its crash rule."""

import math
from collections.abc import Callable

import numpy as np
from gymnasium.error import DependencyNotInstalled

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Environment, EnvironmentInfo, Episodes
from policyfuzz_services.domain.errors import CannotDrawError, missing_extra_error
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases, Trajectories
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.rollout.disturbances.declared import is_built_in_disturbance
from policyfuzz_services.simulation.environments.benchmark import (
    PUBLISHED_SETTINGS,
    refuse_gymnasium_settings,
    start_drawn_episode,
    with_ranges,
)
from policyfuzz_services.simulation.environments.walker.course import PIT, STUMP
from policyfuzz_services.simulation.environments.walker.episodes import Walkers
from policyfuzz_services.simulation.environments.walker.lidar import RAYS
from policyfuzz_services.simulation.environments.walker.mechanics.state import FPS
from policyfuzz_services.simulation.environments.walker.worlds import OwnWorlds
from policyfuzz_services.simulation.physics.planar import WALKER_JOINTS

HORIZON = 300
_OBSTACLES = 15
_HIP_ANGLES = [4, 9]

_LEG_HIGH = [math.pi, 5.0, math.pi, 5.0]
_LEG_LOW = [-bound for bound in _LEG_HIGH]
_HIGH = [math.pi, 5.0, 5.0, 5.0, *[*_LEG_HIGH, 5.0] * 2, *[1.0] * RAYS]
_LOW = [-math.pi, -5.0, -5.0, -5.0, *[*_LEG_LOW, 0.0] * 2, *[-1.0] * RAYS]
_SPACES = Spaces(
    observations=[
        TensorSpec(name=OBSERVATION, kind="box", dtype="float32", shape=(24,), low=_LOW, high=_HIGH)
    ],
    action=TensorSpec(name="action", kind="box", dtype="float32", shape=(4,), low=[-1], high=[1]),
)
_INPUTS = InputSpace(
    coordinates=[
        Coordinate(
            name=f"obstacle_{number}",
            kind="categorical",
            low=STUMP,
            high=PIT,
            labels=["stump", "stairs", "pit"],
        )
        for number in range(1, _OBSTACLES + 1)
    ],
    cyclic=True,
)


class BipedalWalker(Environment):
    """The input is the kind of each obstacle; a crash is the hull touching the ground."""

    step_seconds = 1 / FPS
    action_groups = WALKER_JOINTS

    def __init__(self, spec: EnvironmentSpec) -> None:
        refuse_gymnasium_settings(spec, "BipedalWalkerHardcore-v3")
        widest = {coordinate.name: (STUMP, PIT) for coordinate in _INPUTS.coordinates}
        self.info = EnvironmentInfo(
            input_space=with_ranges(_INPUTS, spec, widest),
            spaces=_SPACES,
            horizon=spec.horizon or HORIZON,
            state_size=len(_LOW),
            state_low=_LOW,
            state_high=_HIGH,
            descriptor_size=2,
            extras=["distance", "furthest"],
            progress_extra="furthest",
            # About half the hull's length.
            progress_margin=1.0,
            low_return=10,
            parallel_episodes=256,
            initial_size=1_000,
            nominal_rate=300,
            default_agent="bipedal-walker-tqc",
            default_validator="bipedal-walker-fast",
            strategy_settings={
                **PUBLISHED_SETTINGS,
                "gmodel": {"state_bounds": [-5, 5]},
            },
        )
        kinds = {own.kind for own in spec.disturbances.values()}
        self._needs_box2d = "attribute" in kinds or not all(map(is_built_in_disturbance, kinds))
        # Numba compiles on first use, which within a rollout could be taken for a hang.
        # The arrays of one episode have another layout than those of several.
        for count in (1, 2):
            self.start(Cases.of(np.ones((count, _OBSTACLES))))

    def start(self, cases: Cases) -> Episodes:
        return Walkers(cases, self.info.horizon, OwnWorlds)

    def start_with_physics(
        self, cases: Cases, prepare: Callable[[Physics], None], drawn: bool = False
    ) -> Episodes:
        if not (drawn or self._needs_box2d):
            return Walkers(cases, self.info.horizon, lambda courses: OwnWorlds(courses, prepare))
        try:
            from policyfuzz_services.simulation.environments.walker.stock import (
                StockWorlds,
                make_gymnasium_walker,
            )
        except DependencyNotInstalled as error:
            missing = missing_extra_error(
                "Drawing the walker" if drawn else "This disturbance", "box2d"
            )
            raise (CannotDrawError(str(missing)) if drawn else missing) from error
        if not drawn:
            return Walkers(cases, self.info.horizon, lambda _: StockWorlds(cases, prepare))
        stock = make_gymnasium_walker(
            cases.inputs[0].tolist(), int(cases.env_seeds[0]), "rgb_array"
        )
        return start_drawn_episode(stock, stock.reset, _SPACES, prepare)

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        """The mean size of each hip's angle, after the reset."""
        angles = np.abs(trajectories.states[:, _HIP_ANGLES], dtype=np.float64)
        angles[trajectories.starts] = 0
        sums = np.add.reduceat(angles, trajectories.starts)
        return np.asarray(sums / np.maximum(trajectories.lengths - 1, 1)[:, None])

    @property
    def frames_per_second(self) -> float:
        return FPS

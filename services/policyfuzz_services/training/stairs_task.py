"""The built-in quadruped on stairs, with rewards for a trot that follows its height scan."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.physics.disturbances import RobotPhysics
from policyfuzz_services.robot.quadruped import SETTINGS, STAIRS_SCAN
from policyfuzz_services.robot.spec import QUADRUPED
from policyfuzz_services.robot.terms.height_scan import height_scan
from policyfuzz_services.training.quadruped_task import QuadrupedTask

_STAIRS_SHARE, _DOWNWARD_SHARE, _MAX_ROUGHNESS = 0.8, 0.2, 0.04
_STEP_HEIGHTS = (0.02, 0.08)
_SLOWEST, _FASTEST = (0.3, -0.1, -0.2), (0.8, 0.1, 0.2)
_STRAIGHT_LEG, _THIGH_AT_REST, _CLEARANCE = 0.32, 0.75, 0.055
_LEG_LENGTHS = (0.1, 0.3)
_FOLD = np.array([0, 1, -2])
# For each leg: a point just behind its hip, one just ahead, and one where its swing ends.
_PROBES = [(hip + x, y) for hip in (0.15, -0.15) for y in (0.1, -0.1) for x in (-0.05, 0.05, 0.15)]


class StairsTask(QuadrupedTask):
    """Quadrupeds of which most walk onto stairs. The others roam on flat or rough ground."""

    env = EnvironmentSpec.model_validate(
        {
            "name": QUADRUPED,
            "robot": {"observation": [*SETTINGS["observation"], STAIRS_SCAN]},
            # This only gives the scene its tiles; `_prepare` lays each robot's terrain.
            "disturbances": {"stairs": {"kind": "steps", "height": 0}},
        }
    )

    @property
    def _climbers(self) -> int:
        """How many of the first robots have stairs."""
        return round(_STAIRS_SHARE * self.num_envs)

    def _draw_commands(self) -> Array:
        """Returns random commands, which send the first robots ahead to their stairs."""
        commands = super()._draw_commands()
        commands[: self._climbers] = self._rng.uniform(_SLOWEST, _FASTEST, (self._climbers, 3))
        return commands

    def _prepare(self, physics: Physics) -> None:
        """Lays each robot's stairs or bumps."""
        assert isinstance(physics, RobotPhysics)
        rng = self._rng
        for row in range(self._climbers):
            rise = rng.uniform(*_STEP_HEIGHTS) * (-1 if rng.random() < _DOWNWARD_SHARE else 1)
            count, distance = int(rng.integers(3, 11)), rng.uniform(0.4, 0.8)
            physics.select(row).add_steps(rise, count, distance, rng.uniform(0.25, 0.4))
        for row in range(self._climbers, self.num_envs):
            if rng.random() < 0.5:
                height, seed = rng.uniform(0, _MAX_ROUGHNESS), int(rng.integers(2**31))
                physics.select(row).roughen(height, seed)
        super()._prepare(physics)

    def _gait_angles(self, swing: Array) -> Array:
        """Returns the angles that keep the trunk level, and lift each foot over what lies ahead."""
        ground = -height_scan.function(self._robots.batch.state, points=_PROBES).reshape(-1, 4, 3)
        beneath = ground[..., :2].mean(axis=-1)
        lifts = swing * (_CLEARANCE + ground.max(axis=-1) - beneath)
        lifts += beneath - beneath.mean(axis=1, keepdims=True)
        lengths = np.clip(_STRAIGHT_LEG * np.cos(_THIGH_AT_REST) - lifts, *_LEG_LENGTHS)
        return np.asarray((np.arccos(lengths / _STRAIGHT_LEG) - _THIGH_AT_REST)[..., None] * _FOLD)

"""Keeps a robot from starting inside rough ground or steps."""

from typing import TYPE_CHECKING

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array

if TYPE_CHECKING:
    from policyfuzz_services.robot.batch import RobotBatch


def start_lifts(batch: "RobotBatch") -> Array:
    """Returns how far each robot must rise to start on top of the tiles that it reaches into.

    The terrain is flat only near the trunk, and a robot that lies down reaches farther.
    """
    model, ground, terrain = batch.robot.model, batch.robot.ground, batch.terrain
    data, lifts = mujoco.MjData(model), np.zeros(len(batch.steps))
    fields = {name: batch.physics.state(name) for name in ("qpos", "mocap_pos", "mocap_quat")}
    for row, level in enumerate(terrain.start_heights().tolist()):
        for name, values in fields.items():
            getattr(data, name)[:] = values[row]
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        pairs = data.contact.geom[data.contact.dist < 0]
        tiles = np.intersect1d(pairs[np.isin(pairs, ground.robot_geoms).any(axis=1)], ground.tiles)
        # Rounded, so that standing on the top of a flight of steps needs no lift.
        rises = [round(terrain.top(data.geom_xpos[tile]) - level, 9) for tile in tiles]
        lifts[row] = max([0, *rises])
    return lifts

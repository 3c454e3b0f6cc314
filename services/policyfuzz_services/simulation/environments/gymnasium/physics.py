"""Finds the `Physics` of a Gymnasium environment, by the simulator that it is built on."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium

from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.physics import planar
from policyfuzz_services.physics.attributes import AttributePhysics
from policyfuzz_services.simulation.environments.gymnasium.factory import Env
from policyfuzz_services.simulation.environments.gymnasium.shared_objects import SharedObjects

_BOX2D = {"LunarLander": planar.LanderPhysics, "BipedalWalker": planar.WalkerPhysics}


def make_physics(core: Any, shared: SharedObjects | None = None) -> Physics:
    """Returns the `Physics` for the simulator of an unwrapped environment, before its reset.

    `shared` keeps its changes out of objects that all episodes share.
    """
    unshare = functools.partial(shared.unshare, core) if shared else lambda item: item
    if uses_mujoco(core):
        from policyfuzz_services.simulation.environments.gymnasium.mujoco_task import TaskPhysics

        return TaskPhysics(core, unshare)
    if physics_class := box2d_physics_class(core):
        physics = physics_class(core, unshare)
        core.step = functools.partial(_step_with_disturbances, core.step, physics)
        return physics
    return AttributePhysics(core, unshare)


def action_groups(env: Env) -> Mapping[str, Sequence[int]]:
    """Returns the indices of the action's elements by actuator or joint name; empty if unknown."""
    core: Any = env.unwrapped
    if env.action_space.shape != core.action_space.shape:
        return {}
    if uses_mujoco(core) and core.action_space.shape == (core.model.nu,):
        from policyfuzz_services.physics.mujoco_model import actuator_ids_by_name

        return actuator_ids_by_name(core.model)
    return planar.WALKER_JOINTS if box2d_physics_class(core) is planar.WalkerPhysics else {}


def follow_with_camera(core: Any) -> None:
    """Selects the tracking camera of a MuJoCo model, if the environment has chosen none.

    Some releases of Gymnasium leave that camera unused, and the robot walks out of the picture.
    """
    if uses_mujoco(core) and getattr(getattr(core, "mujoco_renderer", None), "camera_id", 0) == -1:
        with suppress(KeyError):
            core.mujoco_renderer.camera_id = core.model.camera("track").id


def uses_mujoco(core: Any) -> bool:
    """Whether the environment holds a MuJoCo `model` and `data`. It never imports MuJoCo."""
    mujoco, attributes = sys.modules.get("mujoco"), vars(core)
    if mujoco is None or not isinstance(attributes.get("model"), mujoco.MjModel):
        return False
    return isinstance(attributes.get("data"), mujoco.MjData)


def box2d_physics_class(core: Any) -> type[planar.Box2DPhysics] | None:
    """Returns the `Physics` class for Gymnasium's lander or walker, and None for anything else."""
    stock = (c for c in type(core).__mro__ if c.__module__.startswith(f"{gymnasium.__name__}."))
    return next((_BOX2D[c.__name__] for c in stock if c.__name__ in _BOX2D), None)


def _step_with_disturbances(
    step: Callable[[Any], Any], physics: planar.Box2DPhysics, action: Any
) -> Any:
    """Steps a Box2D environment, with the disturbances applied around the step of its world.

    A step sets the motors, steps the world and observes, so the changes go in between.
    """
    world = physics.root.world
    original_step = world.Step

    def step_disturbed(*arguments: Any) -> None:
        """Steps the Box2D world, with pushes before it and kicks after it."""
        physics.before_step()
        original_step(*arguments)
        physics.after_step()

    vars(world)["Step"] = step_disturbed
    try:
        return step(action)
    finally:
        del vars(world)["Step"]

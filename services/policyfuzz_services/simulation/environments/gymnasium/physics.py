"""Finds the `Physics` of a Gymnasium environment, by the simulator that it is built on."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium

from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.simulation.environments.gymnasium.factory import Env
from policyfuzz_services.simulation.environments.gymnasium.shared_objects import SharedObjects
from policyfuzz_services.simulation.physics.attributes import AttributePhysics
from policyfuzz_services.simulation.physics.planar import (
    WALKER_JOINTS,
    Box2DPhysics,
    LanderPhysics,
    WalkerPhysics,
)

_BOX2D = {"LunarLander": LanderPhysics, "BipedalWalker": WalkerPhysics}


def make_physics(core: Any, shared: SharedObjects | None = None) -> Physics:
    """`core` has no wrappers, and has not been reset yet."""
    unshare = functools.partial(shared.unshare, core) if shared else lambda own: own
    if uses_mujoco(core):
        from policyfuzz_services.simulation.environments.gymnasium.mujoco_task import TaskPhysics

        return TaskPhysics(core, unshare)
    if kind := box2d_physics_class(core):
        physics = kind(core, unshare)
        core.step = functools.partial(_step_with_disturbances, core.step, physics)
        return physics
    return AttributePhysics(core, unshare)


def action_groups(env: Env) -> Mapping[str, Sequence[int]]:
    core: Any = env.unwrapped
    if env.action_space.shape != core.action_space.shape:
        return {}
    if uses_mujoco(core) and core.action_space.shape == (core.model.nu,):
        from policyfuzz_services.simulation.physics.mujoco_model import actuator_ids_by_name

        return actuator_ids_by_name(core.model)
    return WALKER_JOINTS if box2d_physics_class(core) is WalkerPhysics else {}


def follow_with_camera(core: Any) -> None:
    """Some releases of Gymnasium leave a model's tracking camera unused, and lose the robot."""
    if uses_mujoco(core) and getattr(getattr(core, "mujoco_renderer", None), "camera_id", 0) == -1:
        with suppress(KeyError):
            core.mujoco_renderer.camera_id = core.model.camera("track").id


def uses_mujoco(core: Any) -> bool:
    mujoco, own = sys.modules.get("mujoco"), vars(core)
    return (
        mujoco is not None
        and isinstance(own.get("model"), mujoco.MjModel)
        and isinstance(own.get("data"), mujoco.MjData)
    )


def box2d_physics_class(core: Any) -> type[Box2DPhysics] | None:
    stock = (c for c in type(core).__mro__ if c.__module__.startswith(f"{gymnasium.__name__}."))
    return next((_BOX2D[c.__name__] for c in stock if c.__name__ in _BOX2D), None)


def _step_with_disturbances(step: Callable[[Any], Any], physics: Box2DPhysics, action: Any) -> Any:
    """A step sets the motors, steps the world and observes, so the changes go in between."""
    world = physics.root.world
    own = world.Step

    def step_disturbed(*arguments: Any) -> None:
        physics.before_step()
        own(*arguments)
        physics.after_step()

    vars(world)["Step"] = step_disturbed
    try:
        return step(action)
    finally:
        del vars(world)["Step"]

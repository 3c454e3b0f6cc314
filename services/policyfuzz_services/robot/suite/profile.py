"""Measures what the suite's entries depend on: a robot's mass, size, motors, task and sensors.

The mass and the size come from the scene alone, and not from the adapter's pose, scales or gains.
So all policies of one robot get the same ranges.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Environment
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.spec import SPEED_COMMANDS
from policyfuzz_services.robot.tasks.tracking.spec import START_FRAME

GYMNASIUM = "gymnasium"


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The facts about a robot that a version of the suite turns into its entries."""

    task: str
    """A robot's task, or `GYMNASIUM`."""
    mass: float
    size: float
    """The longest way along the links from the base to a body or a geom, in metres."""
    step_seconds: float
    substep_seconds: float
    """The time to which delays are rounded."""
    shortest_seconds: float
    """The time that an episode which does not fail can be expected to last at least."""
    axes: str
    """The level axes along which the base, or else the held object, can be kicked."""
    has_ground: bool
    has_armature: bool
    has_damping: bool
    least_torque_limit: float
    """Infinite if no joint has a limit."""
    leg_joints: Sequence[str] = ()
    """The joints that are no wheels, if the robot has any wheels."""
    commands: Mapping[str, Any] = field(default_factory=dict)
    """The speed commands that vary, as the campaign file has them."""
    sensors: Collection[str] = ()
    """What the observation is known to measure, such as `measured_angular_velocity`."""
    is_script: bool = False
    has_hidden_inputs: bool = False
    """Whether a script's networks get readings that no disturbance can reach."""


def measure_profile(environment: Environment, spec: EnvironmentSpec) -> Profile:
    """Returns the profile of an undisturbed robot or MuJoCo task, and refuses anything else."""
    if not spec.is_robot:
        return _task_profile(environment, spec)
    from policyfuzz_services.robot.environment import RobotEnvironment
    from policyfuzz_services.robot.scripts.environment.setup import ScriptSetup

    assert isinstance(environment, RobotEnvironment)
    setup, robot = environment.setup, environment.setup.robot
    steps = setup.horizon
    if setup.task.motion_steps:
        start = setup.task.amounts[START_FRAME]
        starts: Any = (start.choices or start.bounds) if isinstance(start, Varying) else [start]
        after_last, after_first = (setup.task.motion_steps - int(f(starts)) for f in (max, min))
        # A few starts near the motion's end must not take the kicks from all the others.
        steps = min(steps, max(after_last, after_first // 2))
    profile = _model_profile(robot.model, robot.base.body, robot.velocities, robot.step_seconds)
    commands = {name: setup.spec.command.get(name) for name in SPEED_COMMANDS}
    legs = [name for name, is_wheel in zip(robot.names, robot.wheels, strict=True) if not is_wheel]
    return replace(
        profile,
        task=setup.spec.task_name,
        substep_seconds=robot.step_seconds / robot.decimation,
        shortest_seconds=steps * robot.step_seconds,
        axes=profile.axes if robot.object is None else _level_axes(robot.model, robot.object),
        has_ground=robot.base.can_fall and setup.task.needs_ground,
        least_torque_limit=float(robot.torque_limits.min()),
        leg_joints=sorted(legs) if robot.wheels.any() else (),
        commands={
            name: amount.model_dump(exclude_defaults=True)
            for name, amount in commands.items()
            if isinstance(amount, Varying)
        },
        sensors=set(environment.sensors.groups),
        is_script=isinstance(setup, ScriptSetup),
        has_hidden_inputs=isinstance(setup, ScriptSetup) and bool(setup.survey.columns.unreached),
    )


def _task_profile(environment: Environment, spec: EnvironmentSpec) -> Profile:
    """Returns the profile of a Gymnasium environment that is built on MuJoCo."""
    found: list[Physics] = []
    if not environment.info.external:
        cases = Cases.of(environment.sample(1, np.random.default_rng(0)), 0)
        with closing(environment.start_with_physics(cases, found.append)):
            pass
    model = getattr(found[0], "layout", None) if found else None
    if model is None:
        raise SetupError(
            f"The suite hardware is for robots and for Gymnasium's MuJoCo tasks, and {spec.name!r} "
            "is neither; remove it, and declare your own under env.disturbances."
        )
    if not (seconds := spec.step_seconds or environment.step_seconds):
        raise SetupError("The suite hardware has times in it; give env.step_seconds.")
    from policyfuzz_services.physics import mujoco_model

    driven = model.jnt_dofadr[mujoco_model.driven_joints(model, np.arange(model.nu))]
    profile = _model_profile(model, mujoco_model.base_body(model), driven, seconds)
    sensors = set(environment.sensors.groups)
    return replace(profile, shortest_seconds=environment.info.horizon * seconds, sensors=sensors)


def _model_profile(model: Any, base: int, driven: Array, step_seconds: float) -> Profile:
    """Returns what a MuJoCo model shows of the robot with this base and these driven freedoms."""
    from policyfuzz_services.physics import mujoco_model

    ways = {base: 0.0}
    for body in range(base + 1, model.nbody):
        if (parent := int(model.body_parentid[body])) in ways:
            ways[body] = ways[parent] + float(np.linalg.norm(model.body_pos[body]))
    collides = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
    tips = [
        ways[body] + float(np.linalg.norm(model.geom_pos[geom]))
        for geom in collides
        if (body := int(model.geom_bodyid[geom])) in ways
    ]
    slides = mujoco_model.base_slide_axes(model, base).values()
    return Profile(
        task=GYMNASIUM,
        mass=float(f"{model.body_subtreemass[base]:.3g}"),
        size=float(f"{max([*ways.values(), *tips]) or model.stat.extent:.2g}"),
        step_seconds=float(step_seconds),
        substep_seconds=float(step_seconds),
        shortest_seconds=0,
        axes=_level_axes(model, base),
        has_ground=any(abs(axis[2]) > 0.99 for axis in slides),
        has_armature=bool(model.dof_armature[driven].any()),
        has_damping=bool(model.dof_damping[driven].any()),
        least_torque_limit=np.inf,
    )


def _level_axes(model: Any, body: int) -> str:
    """Returns those of the world's axes x and y along which a body slides."""
    from policyfuzz_services.physics import mujoco_model

    slides = mujoco_model.base_slide_axes(model, body).values()
    return "".join(name for n, name in enumerate("xy") if any(abs(a[n]) > 1 - 1e-9 for a in slides))

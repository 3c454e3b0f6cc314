"""What a column of a script's observation may show, as the robot's own terms compute it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.scripts.replay import Replay
from policyfuzz_services.robot.scripts.trace import Trace
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import SPEED_COMMANDS
from policyfuzz_services.robot.terms.registry import OBSERVATIONS

BASE_HEIGHT = "qpos[2:3]"
_DOWN = "[0, 0, -1]"
_AHEAD = (1, -1, 2, 3, 4, 5, 10)
_MAX_FRAMES = 8
_SENSORS = mujoco.mjtSensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """A term or an expression, with its values in the steps of all runs."""

    keys: dict[str, Any]
    """The keys of the term that gives all its elements."""
    values: Array
    text: str | None
    """An expression that holds its elements, if there is one."""
    indices: Sequence[int]
    """Where each element lies in that expression."""
    names: Sequence[str] = ()
    """The joints or commands by which the term selects elements, if it can."""
    usual_size: int
    """How many of the elements the term gives by default."""

    @property
    def label(self) -> str:
        """The source's name in messages."""
        return str(self.keys.get("name") or self.keys.get("expression") or self.keys["term"])


class Samples:
    """The steps of several runs that an episode would reach, as the rows of one table."""

    def __init__(self, replays: Sequence[Replay]) -> None:
        self.replays, self.setup = replays, replays[0].setup
        self.steps = self.join([replay.state.steps for replay in replays])
        """The number of each row's step within its run."""

    def join(self, by_run: Sequence[Array]) -> Array:
        """Returns values that each run has for each of its steps as one table, with flat rows."""
        parts = [v[: r.live_steps] for v, r in zip(by_run, self.replays, strict=True)]
        joined = np.concatenate(parts)
        return joined.reshape(len(joined), -1) if joined.ndim > 1 else joined

    def evaluate(self, keys: dict[str, Any]) -> Array:
        """Returns the values of the term with these keys."""
        parameters = {key: keys[key] for key in keys.keys() - {"term", "stale"}}
        read = OBSERVATIONS.find(keys.get("term", "expression")).bind(parameters, "A term")
        states = [r.state.stale if keys.get("stale") else r.state for r in self.replays]
        return self.join(list(map(read, states)))


def starts_blind(trace: Trace) -> bool:
    """Whether a script first calls its policy while MuJoCo's sensors and poses are still 0."""
    return "xquat" in trace.at_calls and not trace.at_calls["xquat"][0, 1:].any()


def list_sources(samples: Samples) -> list[Source]:
    """Returns all that a script may observe, with the plainest first."""
    robot, sources = samples.setup.robot, []
    model = robot.model
    hinges = np.flatnonzero(model.jnt_type >= mujoco.mjtJoint.mjJNT_SLIDE.value)
    joints = [*robot.joints, *(j for j in hinges if j not in robot.joints and model.joint(j).name)]
    places = {
        "joint_angles": ("qpos", model.jnt_qposadr),
        "joint_velocities": ("qvel", model.jnt_dofadr),
    }
    for keys in _term_keys(samples.setup):
        term, names, usual = keys.get("term", ""), list[str](), None
        text = keys.get("expression") or (term if keys.keys() <= {"term", "stale"} else None)
        evaluated = keys
        if term in places or term.startswith("motion_joint"):
            names, usual = [robot.joint_names[joint] for joint in joints], len(robot.joints)
            evaluated = keys | {"joints": names}
        elif term == "command":
            names = list(SPEED_COMMANDS)
        elif term == "sensor":
            text = _path("sensor", keys["name"])
        values = samples.evaluate(evaluated)
        indices = list(range(values.shape[1]))
        if term in places:
            text, indices = places[term][0], places[term][1][joints].tolist()
        sources.append(
            Source(
                keys=keys,
                values=values,
                text=text,
                indices=indices,
                names=names,
                usual_size=usual or len(indices),
            )
        )
    return sources


def _term_keys(setup: RobotSetup) -> Iterator[dict[str, Any]]:
    """Yields the keys of each term and expression that suits a robot."""
    robot, model, motion = setup.robot, setup.robot.model, setup.spec.motion
    terms = ["joint_angles", "joint_velocities"]
    if robot.base.can_fall:
        terms += ["angular_velocity", "gravity", "linear_velocity", "quaternion", "euler_angles"]
    measured: list[dict[str, Any]] = [{"term": term} for term in terms]
    followed = ["motion_phase"] if motion else []
    if motion and not motion.duration:
        followed += ["motion_joint_angles", "motion_joint_velocities"]
        measured += [{"term": f"motion_anchor_{part}"} for part in ("position", "orientation")]
    own = ["command", "last_action", *followed, *(["motion_frame"] if motion else [])]
    yield from ({"term": term} for term in own)
    yield from measured
    yield from (keys | {"stale": True} for keys in measured)
    sensors = [name for i in range(model.nsensor) if (name := model.sensor(i).name)]
    others: list[dict[str, Any]] = [{"term": "sensor", "name": name} for name in sensors]
    others += [{"expression": text} for text in _expressions(robot)]
    yield from ({"term": term} for term in ("joint_targets", "joint_torques"))
    yield {"expression": "joint_angles - joint_targets"}
    if len(followed) > 1:
        yield {"expression": "motion_joint_angles - joint_angles"}
    for keys in others:
        yield from (keys, keys | {"stale": True})
    anchors = [keys for keys in measured if keys["term"].startswith("motion")]
    anchors += [keys | {"stale": True} for keys in anchors]
    for steps in _AHEAD:
        yield from (
            keys | {"ahead": steps} for keys in [*({"term": t} for t in followed), *anchors]
        )
    yield {"term": "step_count"}


def _expressions(robot: RobotModel) -> Iterator[str]:
    """Yields expressions for the poses and velocities of the robot's frames and of objects."""
    model = robot.model
    if robot.base.free_position == 0:
        yield from (BASE_HEIGHT, "qpos[:2]", "qvel[:3]")
        # Many scripts take MuJoCo's angular velocity for one in the world, and turn it again.
        yield "rotate(inverse(quaternion), angular_velocity)"
        yield from ("rotate(quaternion, angular_velocity)", "matrix(quaternion)")
        yield f"rotate(quaternion, {_DOWN})"
    free = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value]
    loose = [*free[free != robot.base.root], *np.flatnonzero(model.body_mocapid >= 0)]
    objects = [_path("body", name) for body in loose if (name := robot.body_names[body])]
    own = [_path("body", name) for name in robot.trunk_bodies()]
    sites = [name for site in range(model.nsite) if (name := model.site(site).name)]
    own += [_path("site", name) for name in sites if "imu" in name.lower()]
    quaternions = _sensors(model, _SENSORS.mjSENS_FRAMEQUAT)
    for frame in own[:_MAX_FRAMES]:
        for vector in (_DOWN, f"{frame}.angular_velocity", f"{frame}.linear_velocity"):
            yield f"rotate(inverse({frame}.quaternion), {vector})"
        yield f"{frame}.quaternion"
    yield from (f"rotate(inverse({quaternion}), {_DOWN})" for quaternion in quaternions)
    if not objects:
        return
    frames = [*objects, *own][:_MAX_FRAMES]
    # Relative poses come first, since a goal that the script never moves looks like a constant.
    for positions in (_sensors(model, _SENSORS.mjSENS_FRAMEPOS), [f"{f}.position" for f in frames]):
        yield from (f"{first} - {second}" for first, second in permutations(positions, 2))
    for turns in (quaternions, [f"{frame}.quaternion" for frame in frames]):
        for first, second in permutations(turns, 2):
            for turn in (f"{first}, inverse({second})", f"inverse({first}), {second}"):
                yield from (f"compose({turn})", f"matrix(compose({turn}))")
    for frame in objects[:_MAX_FRAMES]:
        parts = ("position", "quaternion", "rotation", "linear_velocity", "angular_velocity")
        yield from (f"{frame}.{part}" for part in parts)


def _sensors(model: Any, kind: Any) -> list[str]:
    """Returns expressions for the first few named sensors of one kind."""
    names = [model.sensor(index).name for index in np.flatnonzero(model.sensor_type == kind.value)]
    return [_path("sensor", name) for name in names if name][:_MAX_FRAMES]


def _path(kind: str, name: str) -> str:
    """Returns the expression for a named part of the scene."""
    return f"{kind}.{name}" if name.isidentifier() else f"{kind}[{name!r}]"

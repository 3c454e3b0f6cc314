"""The usual layouts of a robot's observation, and those of them that have a policy's size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

from policyfuzz_services.init.scene_survey import SceneSurvey
from policyfuzz_services.robot.spec import TaskName
from policyfuzz_services.robot.terms.spec import MAX_HISTORY

SizedTerm = tuple[dict[str, Any], int]
"""A term's keys, and the number of its values."""
_PLAYGROUND_SENSORS = ("local_linvel", "gyro")


@dataclass(frozen=True)
class Layout:
    """The terms of an observation, as one framework or task arranges them."""

    origin: str
    terms: list[SizedTerm]
    stacks_terms: bool = False
    """Whether a history is kept for each term, as in Isaac Lab, and not of whole frames."""
    history: int = 1

    @property
    def size(self) -> int:
        """The number of values in one frame."""
        return sum(size for _, size in self.terms)


def placeholder(size: int) -> dict[str, Any]:
    """Returns a term of so many zeros, which stands for values that are unknown."""
    return {"term": "constant", "value": [0] * size}


def is_playground(scene: SceneSurvey) -> bool:
    """Whether a scene has the sensors that the robots of MuJoCo Playground observe."""
    return scene.sensors.keys() >= set(_PLAYGROUND_SENSORS)


def fitting_layouts(task: TaskName, joints: int, size: int, scene: SceneSurvey) -> list[Layout]:
    """Returns the usual layouts of a task that have `size` values, with the likeliest first."""
    fitting = [
        replace(layout, history=size // layout.size)
        for layout in usual_layouts(task, joints, scene)
        if size % layout.size == 0 and 0 < size // layout.size <= MAX_HISTORY
    ]
    return sorted(fitting, key=lambda layout: layout.history > 1)


def usual_layouts(task: TaskName, joints: int, scene: SceneSurvey) -> list[Layout]:
    """Returns the usual layouts of a task for a policy of so many joints, the plainest first."""
    if task == "manipulation":
        return list(_manipulation_layouts(joints, scene))
    return list(
        _tracking_layouts(joints) if task == "tracking" else _walking_layouts(joints, scene)
    )


def _term(name: str, size: int, /, **keys: Any) -> SizedTerm:
    """Returns a term of this name with its size."""
    return {"term": name, **keys}, size


def _walking_layouts(joints: int, scene: SceneSurvey) -> Iterator[Layout]:
    """Yields each framework's layout, with and without its optional terms."""
    zeroed = {"zeroed": scene.wheels} if scene.wheels else {}
    angles, action = _term("joint_positions", joints, **zeroed), _term("last_action", joints)
    gravity, command = _term("gravity", 3), _term("command", 3)

    def motion(spin: float, speed: float) -> tuple[SizedTerm, SizedTerm]:
        """Returns the base's angular velocity and the joints' velocities, with these scales."""
        return _term("angular_velocity", 3, scale=spin), _term(
            "joint_velocities", joints, scale=speed
        )

    for has_scan, has_phase, has_velocity in product((False, True), repeat=3):
        velocity = [_term("linear_velocity", 3)] * has_velocity
        phase = [_term("phase", 2, period="0.8s")] * has_phase
        scan = [_term("height_scan", 187, offset=0.5, clip=1)] * has_scan
        spin, speeds = motion(1, 1)
        if is_playground(scene) and not has_scan:
            imu = [_term("sensor", 3, name=name) for name in _PLAYGROUND_SENSORS]
            imu = imu if has_velocity else imu[1:]
            if has_phase:
                clocks = _term("phase", 4, period="0.667s", order=["cos", "sin"], offsets=[0, 0.5])
                terms = [*imu, gravity, command, angles, speeds, action, clocks]
            else:
                terms = [*imu, gravity, angles, speeds, action, command]
            yield Layout("MuJoCo Playground", terms)
        layouts = []
        if not has_phase:
            mjlab_scan = [_term("height_scan", 187, above=0, max_distance=5, miss=5, scale=0.2)]
            terms = [*velocity, spin, gravity, angles, speeds, action, command]
            layouts.append(Layout("mjlab", terms + mjlab_scan * has_scan, True))
        terms = [*velocity, spin, gravity, command, angles, speeds, action, *phase, *scan]
        layouts.insert(0, Layout("Isaac Lab", terms, True))
        spin, speeds = motion(0.25, 0.05)
        fast = [_term("linear_velocity", 3, scale=2)] * has_velocity
        scaled = _term("command", 3, scale=[2, 2, 0.25])
        grid = _term(
            "height_scan", 187, order="y_fastest", yaw="twist", offset=0.5, clip=1, scale=5
        )
        terms = [*fast, spin, gravity, scaled, angles, speeds, action, *phase, *[grid] * has_scan]
        layouts.insert(0, Layout("legged_gym", terms))
        terms = [*fast, spin, gravity, command, angles, speeds, action, *phase, *scan]
        # Most wheeled robots are trained with this one.
        layouts.insert(0 if scene.wheels else len(layouts), Layout("robot_lab", terms, True))
        yield from layouts
        if has_phase and not (has_velocity or has_scan):
            spin, speeds = motion(1, 0.1)
            clock = _term("phase", 2, period="0.667s", order=["cos", "sin"], zero_below=0)
            yield Layout("booster_gym", [gravity, spin, command, clock, angles, speeds, action])


def _tracking_layouts(joints: int) -> Iterator[Layout]:
    """Yields BeyondMimic's layouts, without and with an estimate of the base's position."""
    reference = [_term(f"motion_joint_{name}", joints) for name in ("angles", "velocities")]
    own = [_term(name, joints) for name in ("joint_positions", "joint_velocities", "last_action")]
    turn, spin = _term("motion_anchor_orientation", 6), _term("angular_velocity", 3)
    yield Layout("BeyondMimic and mjlab", [*reference, turn, spin, *own])
    place, velocity = _term("motion_anchor_position", 3), _term("linear_velocity", 3)
    yield Layout("BeyondMimic and mjlab", [*reference, place, turn, velocity, spin, *own])


def _manipulation_layouts(joints: int, scene: SceneSurvey) -> Iterator[Layout]:
    """Yields the joints' angles and the last action, with any of the usual terms between them."""

    def expression(name: str, size: int, text: str) -> SizedTerm:
        """Returns a named expression."""
        return {"name": name, "expression": text}, size

    optional = [
        _term("joint_velocities", joints),
        expression("target_error", joints, "joint_angles - joint_targets"),
    ]
    held, goal = (names and _body(names[0]) for names in (scene.objects, scene.mocap_bodies))
    if held:
        optional.append(expression("object_position", 3, f"{held}.position"))
        optional.append(expression("object_quaternion", 4, f"{held}.quaternion"))
    if held and goal:
        optional.append(
            expression("goal_rotation", 6, f"({held}.rotation @ {goal}.rotation.T)[1:]")
        )
    if goal:
        optional.append(expression("goal_position", 3, f"{goal}.position"))
        optional.append(expression("goal_quaternion", 4, f"{goal}.quaternion"))
    for count in range(len(optional) + 1):
        for chosen in combinations(optional, count):
            terms = [_term("joint_angles", joints), *chosen, _term("last_action", joints)]
            yield Layout("usual terms of a hand or an arm", terms)


def _body(name: str) -> str:
    """Returns how an expression names a body."""
    return f"body.{name}" if name.isidentifier() else f"body[{name!r}]"

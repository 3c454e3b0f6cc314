"""Names for the elements of an observation: the user's, or those of Gymnasium's standard tasks."""

import itertools

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.spec import EnvironmentSpec


def _quantities_of(parts: str, *quantities: str) -> list[str]:
    """Returns "part quantity" for each of the comma-separated parts and each quantity."""
    return [f"{part} {quantity}" for part in parts.split(", ") for quantity in quantities]


def _planar_robot_names(joints: str) -> list[str]:
    """Returns the observation names of a MuJoCo robot that moves in a plane, given its joints."""
    positions = ["torso height", "torso pitch", *_quantities_of(joints, "angle")]
    torso_velocities = ["forward velocity", "vertical velocity", "torso pitch rate"]
    return [*positions, *torso_velocities, *_quantities_of(joints, "velocity")]


def _spatial_robot_names(joints: str) -> list[str]:
    """Returns the observation names of a MuJoCo robot with a free base, given its joints."""
    return [
        "torso height",
        *_quantities_of("torso quaternion", *"wxyz"),
        *_quantities_of(joints, "angle"),
        *_quantities_of("torso velocity, torso angular velocity", *"xyz"),
        *_quantities_of(joints, "velocity"),
    ]


_CAR = ["position", "velocity"]
_LANDER = [
    *("x", "y", "x velocity", "y velocity", "angle", "angular velocity"),
    *_quantities_of("leg 1, leg 2", "contact"),
]
_WALKER = [
    *("hull angle", "hull angular velocity", "forward velocity", "vertical velocity"),
    *(*_quantities_of("hip 1, knee 1", "angle", "velocity"), "foot 1 contact"),
    *(*_quantities_of("hip 2, knee 2", "angle", "velocity"), "foot 2 contact"),
    *(f"lidar {number}" for number in range(1, 11)),
]
_ANT = _spatial_robot_names(", ".join(f"hip {leg}, ankle {leg}" for leg in range(1, 5)))
_HUMANOID = _spatial_robot_names(
    "abdomen z, abdomen y, abdomen x, right hip x, right hip z, right hip y, right knee, "
    "left hip x, left hip z, left hip y, left knee, right shoulder 1, right shoulder 2, "
    "right elbow, left shoulder 1, left shoulder 2, left elbow"
)
_ARM = "shoulder pan, shoulder lift, upper arm roll, elbow, forearm roll, wrist flex, wrist roll"
_REACHER = [
    *("shoulder cosine", "elbow cosine", "shoulder sine", "elbow sine", "target x", "target y"),
    *_quantities_of("shoulder, elbow", "velocity"),
    *_quantities_of("fingertip to target", *"xy"),
]
_NAMES = {
    **dict.fromkeys(("mountain-car", "MountainCar", "MountainCarContinuous"), _CAR),
    "CartPole": ["cart position", "cart velocity", "pole angle", "pole angular velocity"],
    "Pendulum": ["angle cosine", "angle sine", "angular velocity"],
    "Acrobot": [
        *_quantities_of("shoulder, elbow", "cosine", "sine"),
        *_quantities_of("shoulder, elbow", "velocity"),
    ],
    "LunarLander": _LANDER,
    "LunarLanderContinuous": _LANDER,
    **dict.fromkeys(("bipedal-walker", "BipedalWalker", "BipedalWalkerHardcore"), _WALKER),
    "InvertedPendulum": ["cart position", "pole angle", "cart velocity", "pole angular velocity"],
    "InvertedDoublePendulum": [
        *("cart position", *_quantities_of("lower pole, upper pole", "sine")),
        *_quantities_of("lower pole, upper pole", "cosine"),
        *_quantities_of("cart, lower pole, upper pole", "velocity"),
        "cart constraint force",
    ],
    "Hopper": _planar_robot_names("thigh, leg, foot"),
    "Walker2d": _planar_robot_names(
        "right thigh, right leg, right foot, left thigh, left leg, left foot"
    ),
    "HalfCheetah": _planar_robot_names(
        "back thigh, back shin, back foot, front thigh, front shin, front foot"
    ),
    "Swimmer": [
        *(*_quantities_of("front, rotor 1, rotor 2", "angle"), "x velocity", "y velocity"),
        *_quantities_of("front, rotor 1, rotor 2", "angular velocity"),
    ],
    "Reacher": _REACHER,
    "Pusher": [
        *(*_quantities_of(_ARM, "angle"), *_quantities_of(_ARM, "velocity")),
        *_quantities_of("fingertip, object, goal", *"xyz"),
    ],
    "Ant": _ANT,
    "Humanoid": _HUMANOID,
    "HumanoidStandup": _HUMANOID,
}
# These go on with forces and inertias, which have no names here.
_LONGER = {
    "Ant": (105,),
    "Humanoid": (348, 376),
    "HumanoidStandup": (348, 376),
    "InvertedDoublePendulum": (11,),
    "Reacher": (11,),
}
_OTHER_LAYOUT = ("xml_file", "exclude_current_positions_from_observation")


def observation_names(spec: EnvironmentSpec, info: EnvironmentInfo) -> list[str]:
    """Returns a name for each element of the state; an empty string where it has none."""
    size = info.state_size
    defaults = info.state_names or _standard_names(spec, size)
    names = itertools.zip_longest(spec.observation_names, defaults, [""] * size, fillvalue="")
    return [declared or default for declared, default, _ in names][:size]


def state_labels(spec: EnvironmentSpec, info: EnvironmentInfo) -> list[str]:
    """Returns a label for each element of the state: its name, or else "state value N"."""
    return [name or f"state value {i}" for i, name in enumerate(observation_names(spec, info))]


def raw_observation_names(spec: EnvironmentSpec, size: int) -> list[str]:
    """Returns a standard task's observation names; none if a wrapper may change the values."""
    is_changed = any("Observation" in wrapper.name for wrapper in spec.wrappers)
    return [] if is_changed else _standard_names(spec, size)


def _standard_names(spec: EnvironmentSpec, size: int) -> list[str]:
    """Returns the observation names of a standard Gymnasium task; none if its layout may differ."""
    family = spec.name.rsplit("-v", 1)[0]
    names = _NAMES.get(family, [])
    is_plain = all(wrapper.name.startswith("gymnasium.") for wrapper in spec.wrappers)
    fits = size in (len(names), *_LONGER.get(family, ()))
    has_other_layout = any(key in spec.arguments for key in _OTHER_LAYOUT)
    return names if fits and is_plain and not has_other_layout else []

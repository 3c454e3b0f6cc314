"""Names for the elements of an observation: the user's, or those of Gymnasium's standard tasks."""

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.spec import EnvironmentSpec


def _each(parts: str, *quantities: str) -> list[str]:
    return [f"{part} {quantity}" for part in parts.split(", ") for quantity in quantities]


def _planar(joints: str) -> list[str]:
    return [
        *("torso height", "torso pitch", *_each(joints, "angle")),
        *("forward velocity", "vertical velocity", "torso pitch rate", *_each(joints, "velocity")),
    ]


def _spatial(joints: str) -> list[str]:
    return [
        *("torso height", *_each("torso quaternion", *"wxyz"), *_each(joints, "angle")),
        *_each("torso velocity, torso angular velocity", *"xyz"),
        *_each(joints, "velocity"),
    ]


_CAR = ["position", "velocity"]
_LANDER = [
    *("x", "y", "x velocity", "y velocity", "angle", "angular velocity"),
    *_each("leg 1, leg 2", "contact"),
]
_WALKER = [
    *("hull angle", "hull angular velocity", "forward velocity", "vertical velocity"),
    *(*_each("hip 1, knee 1", "angle", "velocity"), "foot 1 contact"),
    *(*_each("hip 2, knee 2", "angle", "velocity"), "foot 2 contact"),
    *(f"lidar {number}" for number in range(1, 11)),
]
_ANT = _spatial(", ".join(f"hip {leg}, ankle {leg}" for leg in range(1, 5)))
_HUMANOID = _spatial(
    "abdomen z, abdomen y, abdomen x, right hip x, right hip z, right hip y, right knee, "
    "left hip x, left hip z, left hip y, left knee, right shoulder 1, right shoulder 2, "
    "right elbow, left shoulder 1, left shoulder 2, left elbow"
)
_ARM = "shoulder pan, shoulder lift, upper arm roll, elbow, forearm roll, wrist flex, wrist roll"
_REACHER = [
    *("shoulder cosine", "elbow cosine", "shoulder sine", "elbow sine", "target x", "target y"),
    *(*_each("shoulder, elbow", "velocity"), *_each("fingertip to target", *"xy")),
]
_NAMES = {
    "mountain-car": _CAR,
    "MountainCar": _CAR,
    "MountainCarContinuous": _CAR,
    "CartPole": ["cart position", "cart velocity", "pole angle", "pole angular velocity"],
    "Pendulum": ["angle cosine", "angle sine", "angular velocity"],
    "Acrobot": [
        *_each("shoulder, elbow", "cosine", "sine"),
        *_each("shoulder, elbow", "velocity"),
    ],
    "LunarLander": _LANDER,
    "LunarLanderContinuous": _LANDER,
    "bipedal-walker": _WALKER,
    "BipedalWalker": _WALKER,
    "BipedalWalkerHardcore": _WALKER,
    "InvertedPendulum": ["cart position", "pole angle", "cart velocity", "pole angular velocity"],
    "InvertedDoublePendulum": [
        *("cart position", *_each("lower pole, upper pole", "sine")),
        *_each("lower pole, upper pole", "cosine"),
        *_each("cart, lower pole, upper pole", "velocity"),
        "cart constraint force",
    ],
    "Hopper": _planar("thigh, leg, foot"),
    "Walker2d": _planar("right thigh, right leg, right foot, left thigh, left leg, left foot"),
    "HalfCheetah": _planar("back thigh, back shin, back foot, front thigh, front shin, front foot"),
    "Swimmer": [
        *(*_each("front, rotor 1, rotor 2", "angle"), "x velocity", "y velocity"),
        *_each("front, rotor 1, rotor 2", "angular velocity"),
    ],
    "Reacher": _REACHER,
    "Pusher": [
        *(*_each(_ARM, "angle"), *_each(_ARM, "velocity")),
        *_each("fingertip, object, goal", *"xyz"),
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
    """Returns one for each element of the state; it is empty where there is no name."""
    size = info.state_size
    given, own = spec.observation_names, info.state_names or _standard(spec, size)
    padded = ([*names, *[""] * size][:size] for names in (given, own))
    return [first or second for first, second in zip(*padded, strict=True)]


def state_labels(spec: EnvironmentSpec, info: EnvironmentInfo) -> list[str]:
    return [name or f"state value {i}" for i, name in enumerate(observation_names(spec, info))]


def _standard(spec: EnvironmentSpec, size: int) -> list[str]:
    family = spec.name.rsplit("-v", 1)[0]
    names = _NAMES.get(family, [])
    is_plain = all(wrapper.name.startswith("gymnasium.") for wrapper in spec.wrappers)
    fits = size in (len(names), *_LONGER.get(family, ()))
    return (
        names if fits and is_plain and not any(k in spec.arguments for k in _OTHER_LAYOUT) else []
    )

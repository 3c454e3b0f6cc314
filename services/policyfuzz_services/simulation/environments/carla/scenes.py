"""The input of the driving benchmark: its layout, random ones, and the scene that one sets."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace

SPAWN_POINTS, NPCS = 255, 30
WEATHERS = ["ClearNoon", "WetNoon", "HardRainNoon", "ClearSunset"]

# The study's routes between Town01's spawn points, each as often as its list has it.
_ROUTES = """
    1>100 1>100 3>109 8>13 8>13 8>13 8>13 11>104 13>115 19>161 29>36 29>36 39>35 42>82 42>125 44>31
    46>28 47>176 50>138 51>83 54>67 57>119 57>119 57>119 65>182 65>182 73>143 73>193 76>91 77>164
    80>136 90>40 90>40 93>141 94>144 94>240 95>93 110>115 111>117 112>114 125>64 125>64 125>176
    126>82 135>50 138>243 138>243 142>10 148>192 152>174 157>76 159>26 164>159 169>11 179>236
    183>177 186>107 189>0 189>0 189>0 191>124 194>146 195>199 196>144 196>194 196>194 199>110
    199>110 199>117 199>202 200>106 200>106 200>106 201>150 201>150 202>112 202>112 202>122 203>110
    203>110 204>206 207>112 207>116 208>70 214>121 214>121 225>137 226>88 226>88 228>230 232>114
    232>114 233>43 235>60 235>237 236>130 241>232 243>230 243>230 243>230 244>222 254>250
"""
ROUTES = np.array([route.split(">") for route in _ROUTES.split()], dtype=np.int64)

_FRESH_NPC_DISTANCE, _MIN_NPC_DISTANCE = 10.0, 1.9
# An ego further from its start would fail for want of a route, which says nothing of the agent.
_MOST_EGO_DRIFT = 10.0


def _spawn_point_coordinate(name: str) -> Coordinate:
    """Returns a coordinate that holds the index of a spawn point, and never mutates."""
    return Coordinate(name=name, kind="integer", low=0, high=SPAWN_POINTS - 1, frozen=True)


def _pose_coordinate(name: str, step: float) -> Coordinate:
    """Returns an unbounded coordinate of a car's pose, which mutates uniformly by up to `step`."""
    return Coordinate(name=name, kind="real", step=step, uniform_step=True)


INPUTS = InputSpace(
    coordinates=[
        _spawn_point_coordinate("start"),
        _spawn_point_coordinate("target"),
        Coordinate(name="weather", kind="categorical", low=0, high=3, frozen=True, labels=WEATHERS),
        _pose_coordinate("ego_x", 0.15),
        _pose_coordinate("ego_y", 0.15),
        _pose_coordinate("ego_yaw", 5.0),
        *(_pose_coordinate(f"npc_{index}_{axis}", 0.1) for index in range(NPCS) for axis in "xy"),
    ]
)


def sample(spawn_points: Array, count: int, rng: np.random.Generator) -> Array:
    """Draws `count` inputs: a route, a weather, and spawn points for the other cars."""
    inputs = np.empty((count, INPUTS.dim))
    for row in inputs:
        start, target = ROUTES[rng.integers(len(ROUTES))]
        x, y, _, yaw = spawn_points[start]
        free = np.linalg.norm(spawn_points[:, :2] - (x, y), axis=1) >= _FRESH_NPC_DISTANCE
        npcs = rng.choice(spawn_points[free, :2], NPCS, replace=False)
        row[:] = start, target, rng.integers(len(WEATHERS)), x, y, yaw, *npcs.ravel()
    return inputs


@dataclass(frozen=True, kw_only=True)
class Scene:
    """The route, the weather and the cars' poses that one input sets.

    A pose is x, y, z and yaw, in Python floats, since CARLA refuses NumPy's.
    """

    start: int
    target: int
    weather: str
    ego: list[float]
    npcs: list[list[float] | None]

    @classmethod
    def of(cls, inputs: Array, spawn_points: Array, npcs: int = NPCS) -> "Scene | None":
        """Decodes one input into its scene, or returns None if the ego is off its route."""
        start, target, weather = map(int, inputs[:3])
        ego = inputs[3:5]
        if start == target or np.hypot(*(ego - spawn_points[start, :2])) > _MOST_EGO_DRIFT:
            return None

        def pose(place: Array) -> list[float]:
            """Returns the pose at a place, with the nearest spawn point's height and yaw."""
            nearest = np.hypot(*(spawn_points[:, :2] - place).T).argmin()
            return [*place.tolist(), *spawn_points[nearest, 2:].tolist()]

        places = inputs[6:].reshape(NPCS, 2)[:npcs]
        others = [pose(at) if np.hypot(*(at - ego)) >= _MIN_NPC_DISTANCE else None for at in places]
        ego_pose = [*pose(ego)[:3], float(inputs[5])]
        return cls(start=start, target=target, weather=WEATHERS[weather], ego=ego_pose, npcs=others)

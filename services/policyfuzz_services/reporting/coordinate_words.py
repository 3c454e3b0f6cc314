"""What a disturbance's coordinate is in plain words, and the unit of its values."""

from policyfuzz_services.domain.spec import EnvironmentSpec

FACTOR, SHARE = "x", "%"
# By kind and parameter. A factor multiplies the model's own value, and a share is of 1.
_WORDS: dict[str, dict[str, tuple[str, str]]] = {
    "kick": {"velocity_x": ("kick along x", "m/s"), "velocity_y": ("kick along y", "m/s")},
    "push": {f"force_{axis}": (f"push along {axis}", "N") for axis in "xyz"},
    "friction": {"value": ("friction", ""), "scale": ("friction", FACTOR)},
    "mass": {
        "add": ("added mass", "kg"),
        "scale": ("mass", FACTOR),
        **{f"shift_{axis}": (f"centre of mass along {axis}", "m") for axis in "xyz"},
    },
    "motor_strength": {"scale": ("motor strength", FACTOR)},
    "damping": {"scale": ("joint damping", FACTOR)},
    "gains": {"kp": ("stiffness kp", FACTOR), "kd": ("damping kd", FACTOR)},
    "armature": {"scale": ("armature", FACTOR), "add": ("added armature", "kg m^2")},
    "joint_friction": {
        "add": ("added joint friction", "N m"),
        "scale": ("joint friction", FACTOR),
        "share": ("joint friction (share of the torque limit)", SHARE),
    },
    "motor_lag": {"by": ("motor lag", "")},
    "torque_speed": {
        "no_load_speed": ("motors' no-load speed", "rad/s"),
        "stall": ("motors' stall torque", FACTOR),
    },
    "slope": {"degrees": ("slope", "deg")},
    "rough_ground": {"height": ("rough ground", "m")},
    "soft_ground": {"sink": ("sinking into soft ground", "m")},
    "steps": {"height": ("height of steps", "m")},
    "action_delay": {"by": ("action delay", ""), "jitter": ("jitter of the action delay", "")},
    "observation_delay": {"by": ("sensor delay", ""), "jitter": ("jitter of the sensor delay", "")},
    "action_dropout": {"chance": ("lost actions", SHARE)},
    "observation_dropout": {"chance": ("lost observations", SHARE)},
    "action_noise": {"deviation": ("action noise", "")},
    "action_scale": {"by": ("scale of the actions", FACTOR)},
    "observation_noise": {"deviation": ("sensor noise", "")},
    "observation_bias": {"by": ("sensor bias", "")},
    "observation_drift": {
        "rate": ("sensor drift", "/s"),
        "deviation": ("sensor drift", "/sqrt(s)"),
    },
    "encoder_offset": {"by": ("encoder offset", "rad"), "spread": ("encoder offsets", "rad")},
    "imu_tilt": {axis: (f"IMU tilt in {axis}", "deg") for axis in ("roll", "pitch", "yaw")},
}
_SENSORS = {
    "measured_angular_velocity": ("gyro", "rad/s"),
    "measured_linear_velocity": ("base velocity", "m/s"),
    "measured_orientation": ("orientation", "rad"),
    "measured_position": ("position", "m"),
    "measured_joint_angles": ("joint angle", "rad"),
    "measured_joint_velocities": ("joint velocity", "rad/s"),
}


def describe_coordinate(env: EnvironmentSpec, name: str) -> tuple[str, str]:
    """Returns a coordinate's meaning and its unit; both are empty for one that is not known.

    The unit of a time is empty too, since the coordinate itself has it.
    """
    disturbance = env.disturbances.get(name.partition(".")[0])
    words = _WORDS.get(disturbance.kind, {}) if disturbance else {}
    parameter = name.rpartition(".")[2]
    meaning, unit = words.get(parameter, ("", ""))
    if not (disturbance and words):
        return meaning, unit
    keys = disturbance.parameters
    if parameter == "spread" and not meaning:
        meaning, unit = words[next((key for key in words if key in keys), next(iter(words)))]
        return f"{meaning} (spread over joints)", SHARE if unit == FACTOR else unit
    if keys.get("units") == "physical" and (sensor := _SENSORS.get(str(keys.get("only")))):
        return meaning.replace("sensor", sensor[0]), sensor[1] + unit
    return meaning, unit


def format_amount(value: float | str, unit: str) -> str:
    """Returns a coordinate's value with its unit, such as "0.4 m/s", "20 ms" or "x 1.2"."""
    if isinstance(value, str):
        return value
    if unit == FACTOR:
        return f"x {value:.3g}"
    if unit == SHARE:
        return f"{100 * value:.3g}%"
    if unit in ("s", "m") and 0 < abs(value) < 0.1:
        value, unit = 1_000 * value, f"m{unit}"
    return f"{value:.3g} {unit}".rstrip()

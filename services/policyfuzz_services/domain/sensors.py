"""What an environment's observation measures, and how errors of its sensors change that."""

from collections.abc import Collection, Mapping, Sequence

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Only, Physics

MEASURED = "measured"
"""The group of all the elements of an observation that come from a sensor."""
ANGULAR_VELOCITY, LINEAR_VELOCITY = "measured_angular_velocity", "measured_linear_velocity"
ORIENTATION, POSITION = "measured_orientation", "measured_position"
JOINT_ANGLES, JOINT_VELOCITIES = "measured_joint_angles", "measured_joint_velocities"
QUATERNION_PER_RADIAN = 0.5
"""How much the parts of a quaternion change under a small turn."""
IMU_AXES = ("roll", "pitch", "yaw")
_KNOWN = (
    "That is known for robots, and for Gymnasium's own MuJoCo tasks with their usual model and "
    "no wrapper that changes the observation"
)


class Sensors:
    """The sensors behind an observation. This base class knows none, and refuses every error.

    A subclass makes an error either in its simulator, with the methods that take a `Physics`, or in
    the finished observation, with those whose names begin with `show`.
    """

    groups: Mapping[str, Sequence[int]] = {}
    """The elements of the flattened observation that show each measured quantity."""
    joint_count = 0
    """The number of the model's joints, which is the width of an array of offsets."""

    def scales(self, elements: Array) -> Array:
        """Returns how much each of these elements changes for one physical unit of its quantity."""
        raise SetupError(f"The units of this observation are unknown. {_KNOWN}; leave out `units`.")

    def encoders(self, only: Only) -> list[int]:
        """Returns the ids of the joints that `only` selects; by default all measured hinges."""
        raise SetupError(
            f"It is unknown where this observation shows joints' angles. {_KNOWN}; use an "
            "`observation_bias`."
        )

    def check_encoders(self, joints: Sequence[int]) -> None:
        """Refuses offsets of these joints if they would change nothing, or could not be made."""

    def check_imu(self, axes: Collection[str]) -> None:
        """Refuses a tilt about these `IMU_AXES` if it would change nothing, or cannot be made."""
        raise SetupError(
            f"It is unknown where this observation shows an IMU's readings. {_KNOWN}; use an "
            "`observation_bias`."
        )

    def check_heading(self) -> None:
        """Refuses an error of the estimated heading if it would change nothing."""
        raise SetupError("Only the environment `robot` has an estimated `heading`.")

    def offset_encoders(self, physics: Physics, offsets: Array) -> None:
        """Adds an offset for each joint to the encoders of one episode, before its reset."""

    def tilt_imu(self, physics: Physics, angles: Array) -> None:
        """Turns the IMU of one episode by a roll, a pitch and a yaw in rad, before its reset."""

    def turn_heading(self, physics: Physics, angles: Array) -> None:
        """Adds an angle in rad to the estimated heading in each of the episodes of `physics`."""

    def show_offsets(self, observations: Arrays, offsets: Array) -> Arrays:
        """Returns the observations as encoders give them that have (episodes, joints) offsets."""
        return observations

    def show_tilt(self, observations: Arrays, angles: Array) -> Arrays:
        """Returns the observations as an IMU gives them that is turned by (episodes, 3) angles."""
        return observations

"""The sensors of a script's robot, as far as their readings are recognised in its network's input.

The script itself reads the true state. So an error is made in the recognised inputs, and is refused
if the script has any other input that the error might reach.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Only, Physics
from policyfuzz_services.domain.sensors import JOINT_ANGLES, JOINT_VELOCITIES, MEASURED, Sensors
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.physics.mujoco_model import select_single_axis_joints
from policyfuzz_services.robot import rotations
from policyfuzz_services.robot.physics.disturbances import RobotPhysics
from policyfuzz_services.robot.scripts.environment.columns import (
    ELEMENTS,
    LAST_ACTION,
    Shown,
    column_probe,
)
from policyfuzz_services.robot.scripts.environment.setup import ScriptSetup
from policyfuzz_services.robot.sensors import errors, quantities
from policyfuzz_services.robot.sensors.simulated import check_base_turns

_CALLS, _OTHER_NOISE = 12, 0.01
# A clip of the action that lets a target go this far, in rad, does not act on a robot that is well.
_WIDE_CLIP = np.pi
_BASE_TERMS = ("gravity", "linear_velocity", "angular_velocity", "quaternion", "euler_angles")
_SITE, _FRAME_QUATERNION = mujoco.mjtObj.mjOBJ_SITE.value, mujoco.mjtSensor.mjSENS_FRAMEQUAT.value
_DERIVE = "use the adapter that policyfuzz init derives from the script"


@dataclass(frozen=True)
class _ImuReading:
    """One vector or orientation of the IMU, in the frame of a site or else of the base."""

    term: str
    site: int | None
    places: list[int]
    scales: Array
    offsets: Array

    def turned(self, shown: Array, turns: Array) -> Array:
        """Returns the inputs that the script would build from an IMU with these turns."""
        values = (shown - self.offsets) / self.scales
        if self.term == "euler_angles":
            # Roll and pitch do not depend on the yaw, which a script may leave out.
            angles = np.pad(values, ((0, 0), (0, 3 - values.shape[1])))
            attitudes = rotations.quaternion_product(rotations.euler_quaternions(*angles.T), turns)
            values = rotations.euler_angles(attitudes)[:, : values.shape[1]]
        elif values.shape[1] == len(ELEMENTS["quaternion"]):
            values = rotations.quaternion_product(values, turns)
        else:
            values = rotations.in_frame(turns, values)
        return np.asarray(values * self.scales + self.offsets)


class ScriptSensors(Sensors):
    """The sensors of a script's robot. Their errors change its networks' inputs and its actions."""

    def __init__(self, setup: ScriptSetup) -> None:
        self._setup, self._robot = setup, setup.robot
        self._shown, self.joint_count = setup.survey.columns.recognised(), setup.robot.model.njnt

    @cached_property
    def groups(self) -> Mapping[str, Sequence[int]]:  # type: ignore[override]
        """The places in the observation that show each measured quantity."""
        groups = defaultdict(list)
        for place in sorted([*self._measured, *self._unrecognised]):
            groups[MEASURED].append(place)
            if place in self._shown and (quantity := self._quantity(self._shown[place])):
                groups[quantity[0]].append(place)
        return dict(groups)

    def scales(self, elements: Array) -> Array:
        columns, scales = self._setup.survey.columns, np.ones(len(elements))
        for index, place in enumerate(elements.tolist()):
            if shown := self._shown.get(place):
                scales[index] = shown.scale * (self._quantity(shown) or ("", 1))[1]
            elif place + columns.observed[0] in columns.disturbed:
                raise SetupError(
                    f"The script's input {place} was not recognised, so its unit is unknown; "
                    "leave it out with `only`, or leave out `units`."
                )
        return scales

    def encoders(self, only: Only) -> list[int]:
        """Returns the selected joints; by default the hinges that the policy drives."""
        robot = self._robot
        if only:
            return select_single_axis_joints(robot.model, only, robot.motors)
        is_hinge = robot.model.jnt_type[robot.joints] == mujoco.mjtJoint.mjJNT_HINGE.value
        return sorted(robot.joints[is_hinge].tolist())

    def check_encoders(self, joints: Sequence[int]) -> None:
        self._check_recognised()
        setup, robot, layout = self._setup, self._robot, self._robot.actions
        is_aimed = np.isin(robot.joints, joints) & robot.has_angle_target
        reach = np.abs(setup.spec.action_clip or [np.inf]).min() * np.abs(layout.scale[is_aimed])
        is_filtered = any(term.keys.smoothing or term.keys.max_change for term in layout.terms)
        is_linear = layout.is_plain[is_aimed].all() and (reach >= _WIDE_CLIP).all()
        if not setup.knows_targets or layout.bounds or is_filtered or not is_linear:
            raise SetupError(
                "An offset reaches the script's PD law through the action, which needs targets "
                f"that are the scaled action, with no filter and no narrow clip; {_DERIVE}."
            )
        for joint in np.setdiff1d(joints, robot.joints).tolist():
            raise SetupError(f"The policy does not drive {robot.joint_names[joint]!r}; {_DERIVE}.")
        for shown in self._measured.values():
            if self._is_kinematic(shown) and not self._quantity(shown):
                raise _computed_error(shown)
        if not (is_aimed.any() or np.isin(self._angles[1], joints).any()):
            raise SetupError(
                "It would do nothing: the policy sees none of these joints' angles, and no motor "
                "aims at one."
            )

    def check_imu(self, axes: Collection[str]) -> None:
        check_base_turns(self._robot)
        self._check_recognised()
        if not self._imu_readings:
            raise SetupError("It would do nothing: the policy sees nothing that an IMU gives.")

    def check_heading(self) -> None:
        raise SetupError(f"A script estimates its own heading; {_DERIVE}.")

    def offset_encoders(self, physics: Physics, offsets: Array) -> None:
        """Shifts the actions, so that the script's PD law aims at the measured angles."""
        robot, fields = self._robot, cast(RobotPhysics, physics)
        aims = offsets[robot.joints] * robot.has_angle_target
        shifts = np.divide(aims, robot.actions.scale, where=aims != 0, out=np.zeros_like(aims))
        fields.change("action_shifts", ..., lambda old: old - shifts)
        if (is_bounded := errors.bounded_servos(robot.model, robot.motors)).any():
            servos = robot.motors[is_bounded]
            fields.change("actuator_ctrlrange", servos, lambda old: old - aims[is_bounded, None])

    def show_offsets(self, observations: Arrays, offsets: Array) -> Arrays:
        (places, joints, scales), frames = self._angles, observations[OBSERVATION].copy()
        frames[:, places] += scales * offsets[:, joints]
        return {OBSERVATION: frames}

    def show_tilt(self, observations: Arrays, angles: Array) -> Arrays:
        frames, rows = observations[OBSERVATION].copy(), np.flatnonzero(angles.any(axis=1))
        in_base = errors.mounting_turns(angles[rows], self._robot.axes)
        for reading in self._imu_readings:
            turns, index = in_base, (rows[:, None], reading.places)
            if reading.site is not None:
                turns = errors.turns_at_site(in_base, self._robot, reading.site)
            frames[index] = reading.turned(frames[index], turns)
        return {OBSERVATION: frames}

    @cached_property
    def _measured(self) -> dict[int, Shown]:
        """The recognised inputs that come from a sensor, by their places."""
        known = (LAST_ACTION, "command")
        return {p: shown for p, shown in self._shown.items() if shown.quantity.term not in known}

    @cached_property
    def _unrecognised(self) -> list[int]:
        """The places of the other inputs that follow the robot, unlike a clock or a constant."""
        survey = self._setup.survey
        if len(self._shown) == len(survey.columns.disturbed):
            return []
        probe = column_probe(bool(survey.script.spec.command))
        calmer = replace(probe, calls=_CALLS, action_noise=_OTHER_NOISE, forced_actions={})
        try:
            places = survey.columns.responding(survey.script.trace([calmer])[0])
        except SetupError:
            places = survey.columns.disturbed - survey.columns.observed[0]
        return [place for place in places.tolist() if place not in self._shown]

    @cached_property
    def _angles(self) -> tuple[list[int], list[int], Array]:
        """The places of the inputs that show a joint's angle, with the joints and the scales."""
        found = {place: self._shown[place] for place in self.groups.get(JOINT_ANGLES, ())}
        robot, angles = self._robot, (shown.quantity for shown in found.values())
        joints = [
            robot.joint_names.index(q.joint) if q.joint else robot.model.sensor(q.term).objid[0]
            for q in angles
        ]
        return list(found), joints, np.array([shown.scale for shown in found.values()])

    @cached_property
    def _imu_readings(self) -> list[_ImuReading]:
        """The inputs that a tilt turns. Refuses any that show a part of a vector, or a position."""
        by_term: dict[str, dict[int, Shown]] = defaultdict(dict)
        for place, shown in self._measured.items():
            if (self._quantity(shown) or ("",))[0] not in (JOINT_ANGLES, JOINT_VELOCITIES):
                by_term[shown.quantity.term][place] = shown
        model, readings = self._robot.model, []
        for term, parts in by_term.items():
            site, elements = None, list(ELEMENTS.get(term, "xyz"))
            if term not in _BASE_TERMS:
                sensor, some = model.sensor(term), next(iter(parts.values()))
                is_attitude = sensor.type[0] == _FRAME_QUATERNION and sensor.objtype[0] == _SITE
                if not (
                    sensor.type[0] in errors.INERTIAL or (is_attitude and self._quantity(some))
                ):
                    if self._is_kinematic(some):
                        raise _computed_error(some)
                    continue
                site, elements = int(sensor.objid[0]), list(map(str, range(sensor.dim[0])))
            if term == "euler_angles" and len(parts) < len(elements):
                elements.pop()
            if sorted(shown.quantity.element for shown in parts.values()) != sorted(elements):
                raise SetupError(f"The script does not show each part of {term} once; {_DERIVE}.")
            places = sorted(parts, key=lambda place: elements.index(parts[place].quantity.element))
            scales, offsets = np.array([(parts[p].scale, parts[p].offset) for p in places]).T
            readings.append(_ImuReading(term, site, places, scales, offsets))
        return readings

    def _check_recognised(self) -> None:
        """Refuses a script with inputs that an error might reach, but cannot be made in."""
        if count := len(self._unrecognised) + self._setup.survey.columns.unreached:
            raise SetupError(
                f"{count} of the script's inputs follow the robot in a way that was not "
                f"recognised, so the error cannot be made in them; {_DERIVE}."
            )

    def _quantity(self, shown: Shown) -> quantities.Quantity | None:
        """Returns the physical quantity of a recognised input, if it has one."""
        term = shown.quantity.term
        if term in quantities.OF_TERMS or term in (LAST_ACTION, "command"):
            return quantities.OF_TERMS.get(term)
        return quantities.of_sensor(term, self._robot)

    def _is_kinematic(self, shown: Shown) -> bool:
        """Returns whether an input shows a sensor that a real robot computes from its pose."""
        term = shown.quantity.term
        is_sensor = term not in quantities.OF_TERMS
        return is_sensor and self._robot.model.sensor(term).type[0] in errors.KINEMATIC


def _computed_error(shown: Shown) -> SetupError:
    """Returns the refusal of a script that reads a sensor which follows from the robot's pose."""
    return SetupError(
        f"The script reads the sensor {shown.quantity.term!r}, which a real robot would compute "
        f"from its measured pose; {_DERIVE}."
    )

"""Gives MuJoCo's actuators a torque-speed curve and a lag, by turning them into DC motors.

In each physics step MuJoCo's `dcmotor` computes the torque of its PD law, bounds it by what its
supply voltage gives at that speed, follows the result with the lag of its winding, and applies the
torque limit. The motor constant is 1 here, so a current is a force and a voltage is a speed.
"""

from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import UNBOUNDED, Amount
from policyfuzz_services.physics.mujoco_contacts import FieldReader
from policyfuzz_services.physics.mujoco_joints import DrivenJoints, torque_limits

# The columns of a DC motor's `gainprm`. MuJoCo does not read the last, which marks those made here.
_RESISTANCE, _CONSTANT, _KP, _KD, _VOLTAGE, _MARK = 0, 1, 4, 6, 7, 9
_LEAST_FORCE = 1e-9
_AFFINE = mujoco.mjtBias.mjBIAS_AFFINE.value
_FIXED_GAIN, _NO_DYNAMICS = mujoco.mjtGain.mjGAIN_FIXED.value, mujoco.mjtDyn.mjDYN_NONE.value


class DcMotors(DrivenJoints):
    """The selected actuators as DC motors, which keep their law, their controls and their limits.

    No other change to the actuators may follow, since their parameters then mean other things.
    """

    def check(self) -> None:
        """Refuses actuators that a DC motor cannot stand for."""
        layout, read, motors = self.layout, self.physics.read, self.motors
        if not hasattr(mujoco, "mjtCtrlInput"):
            raise SetupError("It needs MuJoCo 3.12 or later; upgrade the package mujoco.")
        self.physics.check_motors_act()
        on_joint = layout.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
        counts = np.bincount(layout.actuator_trnid[on_joint, 0])[self.joints]
        self.refuse(
            (counts > 1) | layout.jnt_actgravcomp[self.joints].astype(bool),
            "has several actuators, or gravity compensation in them; exclude it with `only`.",
        )
        is_ordinary = (
            (read("actuator_gaintype")[motors] == _FIXED_GAIN)
            & (read("actuator_dyntype")[motors] == _NO_DYNAMICS)
            & (read("actuator_biastype")[motors] <= _AFFINE)
        )
        self.refuse(
            ~(is_ordinary | _is_converted(read, motors)),
            "has an actuator with a filter, or with dynamics or a force law of its own; exclude it "
            "with `only`.",
        )

    def set_curve(self, no_load_speed: Amount, stall: Amount) -> None:
        """Bounds each torque by a line from `stall` times its limit to 0 at `no_load_speed`."""
        self._convert()
        self._set_supply(self.amounts(no_load_speed), self.amounts(stall) * self.torque_limits())

    def add_lag(self, seconds: Amount, slots: Array) -> None:
        """Adds to the torques' time constants. `slots` has each actuator's place in `act`."""
        self._convert()
        physics, motors = self.physics, self.motors
        physics.change("actuator_dynprm", (motors, 0), lambda old: old + self.amounts(seconds))
        lags = physics.read("actuator_dynprm")[motors, 0] > 0
        physics.assign("actuator_actnum", motors, lags)
        physics.assign("actuator_actadr", motors, np.where(lags.T, slots[motors], -1).T)
        # Otherwise even the shortest lag would delay the torque by a whole physics step.
        physics.assign("actuator_actearly", motors, lags)

    def _convert(self) -> None:
        """Makes DC motors with no lag and a flat curve of those actuators that are none yet."""
        self.check()
        physics, read = self.physics, self.physics.read
        motors, is_new = self.motors, ~_is_converted(read, self.motors)
        if not is_new.any():
            return

        def assign(name: str, values: Any, *column: Any) -> None:
            """Sets a field, or a column of it, for the actuators that are being converted."""
            physics.change(name, (motors, *column), lambda old: np.where(is_new, values, old))

        def assign_rows(name: str, rows: Array) -> None:
            """Sets whole rows of a field, for the actuators that are being converted."""
            physics.change(name, motors, lambda old: np.where(is_new[:, None], rows, old))

        limits = torque_limits(read, self.layout, motors)
        is_servo = read("actuator_biastype")[motors] == _AFFINE
        offset, kp, kd = np.moveaxis(-read("actuator_biasprm")[motors, :3], 1, 0) * is_servo
        gain = np.where(is_new, read("actuator_gainprm")[motors, 0], 1)
        self.refuse(
            (offset != 0) | ((gain == 0) & (kp != 0)),
            "has an actuator with a constant force or a spring; exclude it with `only`.",
        )
        inputs, ratio = _choose_inputs(gain, kp, kd)
        if (ratio != 1).any():
            self._multiply_gears(ratio)
        # The limit may have been that of a plain motor's control, where it cannot be told later.
        most = limits / np.maximum(np.abs(read("actuator_gear")[motors, 0]), _LEAST_FORCE)
        ranges = np.where(
            read("actuator_forcelimited")[motors, None],
            read("actuator_forcerange")[motors],
            np.stack([-most, most], axis=1),
        )
        assign_rows("actuator_forcerange", ranges.clip(-most[:, None], most[:, None]))
        assign("actuator_forcelimited", np.isfinite(most))
        parameters = np.zeros_like(read("actuator_gainprm")[motors])
        for name in ("actuator_biasprm", "actuator_dynprm"):
            assign_rows(name, parameters)
        parameters[:, [_CONSTANT, _MARK]] = 1
        parameters[:, _KP], parameters[:, _KD] = kp / ratio**2, kd / ratio**2
        # A flat curve, so that it is the limited torque that lags, as in a real drive.
        is_limited = np.isfinite(most)
        parameters[:, _VOLTAGE] = UNBOUNDED * is_limited
        parameters[:, _RESISTANCE] = np.where(is_limited, UNBOUNDED / most.clip(_LEAST_FORCE), 1)
        assign_rows("actuator_gainprm", parameters)
        assign("actuator_ctrlspec", inputs)
        assign("actuator_gaintype", mujoco.mjtGain.mjGAIN_DCMOTOR.value)
        assign("actuator_biastype", mujoco.mjtBias.mjBIAS_DCMOTOR.value)
        assign("actuator_dyntype", mujoco.mjtDyn.mjDYN_DCMOTOR.value)

    def _multiply_gears(self, ratio: Array) -> None:
        """Scales the gears, and keeps the torque limits and the rotors as the joints feel them."""
        layout, physics, motors = self.layout, self.physics, self.motors
        sensed = layout.sensor_objid[layout.sensor_objtype == mujoco.mjtObj.mjOBJ_ACTUATOR.value]
        self.refuse(
            ((ratio != 1).T & np.isin(motors, sensed)).T,
            "has an actuator with a gear or a gain, and a sensor on it, whose readings would "
            "change; exclude it with `only`.",
        )
        physics.multiply("actuator_gear", (motors, 0), ratio)
        physics.change("actuator_forcerange", motors, lambda old: np.sort(old / ratio[:, None], 1))
        for name in ("actuator_armature", "actuator_damping", "actuator_dampingpoly"):
            physics.multiply_each(name, motors, ratio**-2)

    def _set_supply(self, no_load_speed: Array, stall_torque: Array) -> None:
        """Sets the voltage and the resistance that give a curve, which is stated at the joint."""
        gear = np.abs(self.physics.read("actuator_gear")[self.motors, 0]).clip(_LEAST_FORCE)
        voltage, force = no_load_speed * gear, (stall_torque / gear).clip(_LEAST_FORCE)
        self.physics.assign("actuator_gainprm", (self.motors, _VOLTAGE), voltage)
        self.physics.assign("actuator_gainprm", (self.motors, _RESISTANCE), voltage / force)


def curve_limits(read: FieldReader, motors: Array, speeds: Array, torques: Array) -> Array:
    """Returns the largest torque that each curve allows in the direction of `torques`.

    `speeds` are the joints'. At or beyond its no-load speed a motor has nothing left to give.
    """
    parameters, gear = read("actuator_gainprm")[motors], np.abs(read("actuator_gear")[motors, 0])
    has_curve = _is_converted(read, motors) & (parameters[:, _VOLTAGE] > 0)
    voltage, resistance = (
        parameters[:, _VOLTAGE],
        np.where(has_curve, parameters[:, _RESISTANCE], 1),
    )
    limits = gear * (voltage - np.sign(torques) * speeds * gear) / resistance
    return np.where(has_curve, limits * (np.abs(speeds) * gear < voltage), np.inf)


def _is_converted(read: FieldReader, motors: Array) -> Array:
    """Marks the actuators that `DcMotors` has converted."""
    return np.asarray(read("actuator_gainprm")[motors, _MARK] == 1)


def _choose_inputs(gain: Array, kp: Array, kd: Array) -> tuple[Array, Array]:
    """Returns what each DC motor's control is, and the factor on its gear that keeps its law.

    A DC motor has no gain of its own: its control is a position, a speed or a force. Each of them
    gives the force `gain * control - kp * position - kd * speed` at some gear, and the one that
    needs the least change is taken. For a plain servo or motor that is none.
    """
    inputs = mujoco.mjtCtrlInput
    kinds = np.array([inputs.mjINPUT_POS.value, inputs.mjINPUT_VEL.value, inputs.mjINPUT_FF.value])
    divisor = np.where(gain == 0, 1, gain)
    # With no gain there is no stiffness either, and so a position has no effect.
    ratios = np.array([np.where(gain == 0, 1, kp / divisor), kd / divisor, gain])
    best = np.where(ratios == 0, np.inf, np.abs(ratios - 1)).argmin(axis=0)
    return kinds[best], np.take_along_axis(ratios, best[None], axis=0)[0]

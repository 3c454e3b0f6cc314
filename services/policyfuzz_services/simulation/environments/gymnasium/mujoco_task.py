"""The physics of a Gymnasium environment that is built on MuJoCo."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Amount, Number, Only, Vector, joint_amounts
from policyfuzz_services.physics import mujoco_model
from policyfuzz_services.physics.attributes import AttributePhysics
from policyfuzz_services.physics.mujoco_contacts import ContactFriction
from policyfuzz_services.physics.mujoco_physics import MujocoPhysics
from policyfuzz_services.physics.mujoco_soft_ground import SoftGround
from policyfuzz_services.simulation.environments.gymnasium import first_observation

_PLANAR_FREEDOM = 3
_STEP_METHOD = "_step_mujoco_simulation"


class TaskPhysics(MujocoPhysics, AttributePhysics):
    """The disturbances of one Gymnasium environment, which has MuJoCo's `model` and `data`."""

    def __init__(self, root: Any, unshare: Callable[[Any], Any]) -> None:
        MujocoPhysics.__init__(self)
        AttributePhysics.__init__(self, root, unshare)
        self._lags: Array | None = None
        """The time constant of each motor, once one lags."""

    def read(self, name: str) -> Array:
        owner = self.root.data if hasattr(mujoco.MjData, name) else self.root.model
        return np.asarray(attrgetter(name)(owner))

    def change(self, name: str, index: Any, function: Callable[[Any], Any]) -> None:
        field = self.read(name)
        original = field[index].copy()
        if field.ndim:
            self.overwrite(field.__setitem__, index, old=original, new=function(field[index]))
        else:
            option, old = name.removeprefix("opt."), original.item()
            self.overwrite(setattr, self.layout.opt, option, old=old, new=function(old))

    def restore_fields(self, author: Hashable) -> None:
        AttributePhysics.restore(self, author)

    def set_constants(self) -> None:
        mujoco_model.update_constants(self.root.model)

    @property
    def layout(self) -> Any:
        return self.root.model

    @property
    def default_body(self) -> int:
        return mujoco_model.trunk_body(self.layout, mujoco_model.base_body(self.layout))

    @property
    def contact_friction(self) -> ContactFriction:
        model, data = self.layout, mujoco_model.spare_data(self.layout)
        data.qpos[:] = model.qpos0
        mujoco.mj_kinematics(model, data)
        return ContactFriction(model, data)

    @cached_property
    def soft_ground(self) -> SoftGround:
        """The object that measures the sink, in the model's own pose within the joints' ranges."""
        model, qpos = self.layout, self.layout.qpos0.copy()
        is_bounded = model.jnt_limited & (model.jnt_type >= mujoco.mjtJoint.mjJNT_SLIDE.value)
        joints = np.flatnonzero(is_bounded)
        places = model.jnt_qposadr[joints]
        qpos[places] = qpos[places].clip(*model.jnt_range[joints].T)
        return SoftGround(model, qpos, mujoco_model.base_body(model))

    def measure_softening(self, ground: SoftGround, sink: Number) -> Number:
        return ground.softening(copy.copy(self.layout), sink)

    def check_motor_lag(self, only: Only) -> None:
        if not hasattr(self.root, _STEP_METHOD):
            raise SetupError(f"{type(self.root).__name__} does not step as Gymnasium's MujocoEnv.")
        model, motors = self.layout, self.motors(only)
        if model.actuator_biastype[motors].any() or model.actuator_dyntype[motors].any():
            raise SetupError(
                "In a Gymnasium task only plain motors can lag, whose control is their torque; "
                "exclude the others with `only`, or describe it as a robot."
            )

    def lag_motors(self, seconds: Amount, only: Only) -> None:
        """Has the controls filtered between the physics steps.

        The environment's compiled model has no state in which MuJoCo could do that.
        """
        if self._lags is None:
            self._lags = np.zeros(self.layout.nu)
            step = partial(self._step_with_lag, getattr(self.root, _STEP_METHOD), self._lags)
            setattr(self.root, _STEP_METHOD, step)
        motors = self.motors(only)
        old = self._lags[motors]
        self.overwrite(
            self._lags.__setitem__, motors, old=old, new=old + joint_amounts(seconds, motors)
        )

    def _step_with_lag(self, step: Any, lags: Array, demand: Array, count: int) -> None:
        """Takes `count` physics steps, in which the controls approach the demanded ones."""
        if not lags.any():
            step(demand, count)
            return
        model = self.layout
        is_clamped = not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL.value
        is_limited = model.actuator_ctrllimited.astype(bool) & is_clamped
        bounds = np.where(is_limited, model.actuator_ctrlrange.T, [[-np.inf], [np.inf]])
        demand, controls = np.clip(demand, *bounds), self.root.data.ctrl.clip(*bounds)
        with np.errstate(divide="ignore"):
            kept = np.exp(-model.opt.timestep / lags)
        for _ in range(count):
            controls = demand + kept * (controls - demand)
            step(controls, 1)

    def signal(self, path: Sequence[int | str]) -> Callable[[], float]:
        """Returns a function that reads the element of MuJoCo's data that `path` names."""
        field, index = self.locate_signal(path)
        return partial(self.read(field).item, index)

    def set_attribute(self, path: str, value: Any) -> None:
        """Sets an attribute, and refreshes any constants that are derived from it."""
        super().set_attribute(path, value)
        if mujoco_model.affects_constants(path):
            self.refresh_constants()

    @property
    def hides_slopes(self) -> bool:
        """Whether the base moves freely, so that a real slope would show in its observations.

        An arm or a cart on a rail has only its joints to sense, and those read the same.
        """
        return bool(self.layout.body_dofnum[mujoco_model.base_body(self.layout)] >= _PLANAR_FREEDOM)

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        """Makes the next reset or step end with a kick, which its observation then shows."""
        if not any(velocity):
            return
        # On the innermost environment, so that wrappers see the observation after the kick.
        core = self.root

        def call_then_kick(original: Any, *arguments: Any, **keywords: Any) -> Any:
            """Resets or steps once, kicks, and returns the observation after the kick."""
            with first_observation.record_observers(core) as recorded:
                observation, *other_results = original(*arguments, **keywords)
            if not (observe := first_observation.find_observer(core, recorded, observation)):
                raise SetupError(
                    f"A kick needs a new observation, and {type(core).__name__} has no method "
                    "that gives one, such as _get_obs. Use a push instead."
                )
            base = mujoco_model.base_body(core.model)
            axes = mujoco_model.base_slide_axes(core.model, base)
            for dof, change in self.velocity_changes(base, axes, velocity).items():
                core.data.qvel[dof] += change
            return observe(), *other_results

        first_observation.intercept_next_call(
            core, "reset" if after_reset else "step", call_then_kick
        )

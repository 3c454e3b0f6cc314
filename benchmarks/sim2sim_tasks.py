"""Plain loops for three public robots that do not walk: a spin kick, a wheeled robot and a hand."""

from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import onnx
import onnxruntime

from policyfuzz_services.domain.batches import Array

_DOWN = np.array([0, 0, -1.0])


class PlainLoop:
    """One robot and its ONNX policy, simulated with MuJoCo alone, one policy call at a time."""

    timestep: float
    decimation: int

    def __init__(self, folder: Path) -> None:
        self.model = mujoco.MjModel.from_xml_path(str(folder / "scene.xml"))
        self.model.opt.timestep = self.timestep
        self.data = mujoco.MjData(self.model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(folder / "policy.onnx", options)
        self._action = np.zeros(self.model.nu)

    def observe(self) -> Array:
        """Returns the observation that the policy expects."""
        raise NotImplementedError

    def decide(self, observation: Array) -> Array:
        """Calls the policy, and returns the targets of the joints."""
        raise NotImplementedError

    def physics_step(self, targets: Array) -> None:
        """Advances MuJoCo by one step, with servos that follow the targets."""
        self.data.ctrl = targets
        mujoco.mj_step(self.model, self.data)

    def step(self) -> Array:
        """Runs one control step, and returns the observation that the policy was given."""
        targets = self.decide(observation := self.observe())
        for _ in range(self.decimation):
            self.physics_step(targets)
        return observation

    def _act(self, observation: Array, **more_inputs: Array) -> Array:
        """Returns the policy's action, and keeps it for the next observation."""
        outputs = self._session.run(None, {"obs": observation[None], **more_inputs})
        self._action = outputs[0][0].astype(float)
        return self._action


class PlainSpinKick(PlainLoop):
    """Unitree's G1 follows the motion in its policy's file, with the PD law inside MuJoCo."""

    timestep, decimation, frames = 0.005, 4, 232

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        facts = {
            e.key: e.value.split(",") for e in onnx.load(folder / "policy.onnx").metadata_props
        }
        keys = ("joint_stiffness", "joint_damping", "default_joint_pos", "action_scale")
        kp, kd, self.pose, self._scale = (np.array(facts[key], float) for key in keys)
        self._bodies, model = facts["body_names"], self.model
        model.actuator_forcerange[:], model.actuator_forcelimited[:] = (
            model.actuator_ctrlrange,
            True,
        )
        model.actuator_ctrllimited[:] = False
        model.actuator_biastype[:] = mujoco.mjtBias.mjBIAS_AFFINE.value
        model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1:3] = kp, -np.c_[kp, kd]
        nothing = np.zeros((1, 154), np.float32)
        names = [output.name for output in self._session.get_outputs()]
        self.motion = []
        """The outputs of the policy's graph at each frame, by name."""
        for frame in range(self.frames):
            inputs = {"obs": nothing, "time_step": np.array([[frame]], np.float32)}
            outputs = self._session.run(None, inputs)
            self.motion.append({n: o[0].astype(float) for n, o in zip(names, outputs, strict=True)})

    def reset(self, frame: int = 0) -> None:
        """Puts the robot in a frame of the motion, above the origin, and at rest in the first."""
        mujoco.mj_resetData(self.model, self.data)
        self.frame, self._action, start = frame, np.zeros(self.model.nu), self.motion[frame]
        self.data.qpos[2:] = np.r_[
            start["body_pos_w"][0, 2], start["body_quat_w"][0], start["joint_pos"]
        ]
        spin = _matrix(start["body_quat_w"][0]).T @ start["body_ang_vel_w"][0]
        self.data.qvel[:] = np.r_[start["body_lin_vel_w"][0], spin, start["joint_vel"]] * (
            frame > 0
        )

    def observe(self) -> Array:
        data, wanted = self.data, self.motion[self.frame]
        mujoco.mj_kinematics(self.model, data)
        torso = _matrix(wanted["body_quat_w"][self._bodies.index("torso_link")])
        turn = data.body("torso_link").xmat.reshape(3, 3).T @ torso
        terms = [wanted["joint_pos"], wanted["joint_vel"], turn[:, :2].ravel(), data.qvel[3:6]]
        terms += [data.qpos[7:] - self.pose, data.qvel[6:], self._action]
        return np.concatenate(terms).astype(np.float32)

    def decide(self, observation: Array) -> Array:
        action = self._act(observation, time_step=np.array([[self.frame]], np.float32))
        self.frame += 1
        return np.asarray(self.pose + self._scale * action)

    def errors(self) -> list[float]:
        """Returns the errors of the anchor's height, of gravity, and of the worst limb's height."""
        data, wanted = self.data, self.motion[self.frame]
        mujoco.mj_kinematics(self.model, data)
        heights = dict(zip(self._bodies, wanted["body_pos_w"][:, 2], strict=True))
        gaps = {name: abs(data.body(name).xpos[2] - height) for name, height in heights.items()}
        torso = _matrix(wanted["body_quat_w"][self._bodies.index("torso_link")])
        limbs = [gap for name, gap in gaps.items() if "ankle" in name or "wrist" in name]
        return [gaps["torso_link"], abs(data.body("torso_link").xmat[8] - torso[2, 2]), max(limbs)]


class PlainWheeledRobot(PlainLoop):
    """DEEP Robotics' M20, whose policy drives twelve leg joints and then four wheels."""

    timestep, decimation = 0.001, 20
    # The scene has each leg's wheel after its three other joints.
    _ORDER = (0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 3, 7, 11, 15)
    pose = np.array([0, -0.6, 1] * 2 + [0, 0.6, -1] * 2 + [0] * 4)

    def reset(self, command: Any) -> None:
        """Puts the robot in its standing pose, under a velocity command."""
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[2], self.data.qpos[np.add(self._ORDER, 7)] = 0.58, self.pose
        self.command, self._action = np.array(command, float), np.zeros(16)

    def observe(self) -> Array:
        data, (angles, speeds) = self.data, self._joints()
        positions = np.r_[(angles - self.pose)[:12], np.zeros(4)]
        terms = [0.25 * data.qvel[3:6], _DOWN @ _matrix(data.qpos[3:7]), self.command]
        return np.concatenate([*terms, positions, 0.05 * speeds, self._action]).astype(np.float32)

    def decide(self, observation: Array) -> Array:
        return np.asarray(self.pose + ([0.125, 0.25, 0.25] * 4 + [5] * 4) * self._act(observation))

    def physics_step(self, targets: Array) -> None:
        angles, speeds = self._joints()
        legs, wheels = 80 * (targets - angles) - 2 * speeds, 0.6 * (targets - speeds)
        self.data.ctrl[list(self._ORDER)] = np.r_[legs[:12], wheels[12:]]
        mujoco.mj_step(self.model, self.data)

    def _joints(self) -> tuple[Array, Array]:
        """Returns the angles and the speeds of the joints, in the policy's order."""
        return self.data.qpos[np.add(self._ORDER, 7)], self.data.qvel[np.add(self._ORDER, 6)]


class PlainHand(PlainLoop):
    """The LEAP hand, which turns a cube toward the orientation of a mocap body."""

    timestep, decimation = 0.002, 25

    def reset(self, roll_pitch_yaw: Any) -> None:
        """Puts the cube in the hand, and turns the goal about the world's x, y and z."""
        mujoco.mj_resetDataKeyframe(self.model, self.data, 0)
        mujoco.mju_euler2Quat(self.data.mocap_quat[0], np.array(roll_pitch_yaw, float), "XYZ")
        self._action = np.zeros(16)

    def observe(self) -> Array:
        data = self.data
        mujoco.mj_forward(self.model, data)
        offset = data.sensor("palm_position").data - data.sensor("cube_position").data
        turn = _matrix(data.body("cube").xquat) @ _matrix(data.mocap_quat[0]).T
        terms = [data.qpos[:16], data.qpos[:16] - data.ctrl, offset, turn[1:].ravel(), self._action]
        return np.concatenate(terms).astype(np.float32)

    def decide(self, observation: Array) -> Array:
        targets = self.data.ctrl + 0.5 * self._act(observation)
        return np.asarray(targets.clip(*self.model.actuator_ctrlrange.T))


def _matrix(quaternion: Array) -> Array:
    """Returns the rotation matrix of a quaternion."""
    matrix = np.empty(9)
    mujoco.mju_quat2Mat(matrix, np.ascontiguousarray(quaternion))
    return matrix.reshape(3, 3)

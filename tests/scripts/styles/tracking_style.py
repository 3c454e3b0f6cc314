"""Plays the G1's spin kick as BeyondMimic's deployments do, from the metadata of its ONNX file.

A second MjData holds the reference pose, which is drawn as markers. Press r to start again.

Usage: python tracking_style.py --xml ROBOT_FOLDER/scene.xml --policy ROBOT_FOLDER/policy.onnx
"""

import argparse
import time

import mujoco
import mujoco.viewer
import numpy as np
import onnxruntime as ort
from pynput import keyboard

NUM_FRAMES, DECIMATION = 232, 4
restart = False


def on_press(key):
    global restart
    if key == keyboard.Key.esc:
        return False
    restart = getattr(key, "char", None) == "r"
    return True


def to_matrix(quat):
    matrix = np.zeros(9)
    mujoco.mju_quat2Mat(matrix, quat.astype(np.float64))
    return matrix.reshape(3, 3)


def use_position_actuators(model, kp, kd):
    """Moves the PD law into MuJoCo, whose implicit integrator the policy was trained with."""
    model.actuator_forcerange[:] = model.actuator_ctrlrange
    model.actuator_forcelimited[:] = 1
    model.actuator_ctrllimited[:] = 0
    model.actuator_biastype[:] = int(mujoco.mjtBias.mjBIAS_AFFINE)
    model.actuator_gainprm[:, 0] = kp
    model.actuator_biasprm[:, 1] = -kp
    model.actuator_biasprm[:, 2] = -kd


def draw_reference(scene, ghost):
    for geom, position in zip(scene.geoms, ghost.xpos[1:], strict=False):
        sphere, green = mujoco.mjtGeom.mjGEOM_SPHERE, np.array([0, 1, 0, 0.5], np.float32)
        mujoco.mjv_initGeom(geom, sphere, np.full(3, 0.02), position, np.eye(3).ravel(), green)
    scene.ngeom = len(ghost.xpos) - 1


def main(args):
    global restart
    session = ort.InferenceSession(args.policy)
    meta = {k: v.split(",") for k, v in session.get_modelmeta().custom_metadata_map.items()}
    kp, kd, default_pos, action_scale = (
        np.array(meta[key], dtype=float)
        for key in ("joint_stiffness", "joint_damping", "default_joint_pos", "action_scale")
    )
    anchor_name = meta["anchor_body_name"][0]
    anchor = meta["body_names"].index(anchor_name)

    def reference(frame):
        feed = {"obs": np.zeros((1, 154), np.float32), "time_step": np.float32([[frame]])}
        outputs = session.run(["joint_pos", "joint_vel", "body_pos_w", "body_quat_w"], feed)
        return [output[0] for output in outputs]

    motion = [reference(frame) for frame in range(NUM_FRAMES)]

    model = mujoco.MjModel.from_xml_path(args.xml)
    use_position_actuators(model, kp, kd)
    data, ghost = mujoco.MjData(model), mujoco.MjData(model)

    def pose(target, frame):
        joint_pos, _, body_pos, body_quat = motion[frame]
        target.qpos[:] = np.concatenate([[0, 0, body_pos[0, 2]], body_quat[0], joint_pos])
        mujoco.mj_forward(model, target)

    keyboard.Listener(on_press=on_press).start()
    pose(data, 0)
    time_step, action = 0, np.zeros(model.nu, np.float32)

    with mujoco.viewer.launch_passive(model, data) as viewer:
        while viewer.is_running() and time_step < NUM_FRAMES:
            began = time.monotonic()
            if restart:
                mujoco.mj_resetData(model, data)
                pose(data, 0)
                time_step, restart = 0, False

            joint_pos, joint_vel, _, body_quat = motion[time_step]
            mujoco.mj_kinematics(model, data)
            relative = data.body(anchor_name).xmat.reshape(3, 3).T @ to_matrix(body_quat[anchor])
            parts = [joint_pos, joint_vel, relative[:, :2].ravel(), data.qvel[3:6]]
            parts += [data.qpos[7:] - default_pos, data.qvel[6:], action]
            obs = np.concatenate(parts).astype(np.float32)
            feed = {"obs": obs[None], "time_step": np.float32([[time_step]])}
            action = session.run(["actions"], feed)[0][0]

            data.ctrl[:] = default_pos + action_scale * action
            mujoco.mj_step(model, data, nstep=DECIMATION)

            pose(ghost, time_step)
            draw_reference(viewer.user_scn, ghost)
            viewer.sync()
            time_step += 1
            time.sleep(max(0, DECIMATION * model.opt.timestep - (time.monotonic() - began)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--xml", required=True)
    parser.add_argument("--policy", required=True)
    main(parser.parse_args())

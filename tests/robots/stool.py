"""A robot like a stool, whose scene a test can vary, and a plain MuJoCo loop to compare with."""

from contextlib import closing

import mujoco
import numpy as np

from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.scene.packing import pack_scene

LEGS = {"a": (0.18, 0.14), "b": (0.18, -0.14), "c": (-0.18, 0.14), "d": (-0.18, -0.14)}
HEIGHT = 0.3
KP, KD, SCALE, DECIMATION = 80, 2, 0.5, 5
PLANE = '<geom name="floor" type="plane" size="1 1 1"/>'
SEAT = '<geom name="seat" type="box" size=".2 .15 .03" mass="4"/><site name="imu" pos=".05 0 0"/>'


def legs(foot="", shape='pos="0 0 -.27" size=".03"'):
    return "".join(
        f'<body name="{name}" pos="{x} {y} 0"><joint name="{name}" axis="0 1 0" armature=".02"/>'
        f'<geom name="{name} foot" mass=".2" {shape} {foot}/></body>'
        for name, (x, y) in LEGS.items()
    )


def scene(ground=PLANE, parts=None, base='pos="0 0 .3"', actuator="motor", more="", option=""):
    actuators = "".join(f'<{actuator} joint="{name}"/>' for name in LEGS)
    return (
        f'<mujoco><option timestep=".004" {option}/><worldbody>{ground}'
        f'<body name="base" {base}><freejoint/>{parts or SEAT + legs()}</body></worldbody>'
        f"<actuator>{actuators}</actuator>{more}</mujoco>"
    )


def wiggle(step):
    """Returns a smooth action that differs between the legs, and is exact in 32 bits."""
    return (0.3 * np.sin(0.4 * step + np.arange(4))).astype(np.float32).astype(float)


def coordinates(state):
    return state.qpos


class Stool:
    def __init__(self, services, folder, **robot):
        self._robot = robot
        self.simulation, self._services, self._file = (
            services.simulation,
            services,
            folder / "a.xml",
        )

    def env(self, text, disturbances=(), steps=40, requirements=(), **robot):
        self._file.write_text(text)
        keys = {
            "stored_scene": self._services.metrics.put_policy(pack_scene(self._file)),
            "decimation": DECIMATION,
            "kp": KP,
            "kd": KD,
            "action_scale": SCALE,
            "default_pose": 0,
            "observation": [f"{__name__}:coordinates"],
        }
        return EnvironmentSpec(
            name="robot",
            robot={
                key: each for key, each in (keys | self._robot | robot).items() if each is not None
            },
            horizon=steps,
            disturbances={f"d{i}": each for i, each in enumerate(disturbances)},
            requirements=None if requirements is None else dict(requirements),
        )

    def run(self, text, disturbances=(), action=0.0, inputs=(0,), **keys):
        """Returns the observations, the first included. `action` may be a function of the step.

        `self.steps`, `self.extras`, `self.crashed` and `self.fell` then say how it went.
        """
        env, rows = self.env(text, disturbances, **keys), np.arange(1)
        with closing(self.simulation.reset(env, Cases.of(np.array([inputs], float)))) as episode:
            self.steps = steps = [episode.first]
            while not steps[-1].outcomes[0]:
                values = action(len(steps) - 1) if callable(action) else action
                steps.append(episode.step(rows, np.full((1, 4), values, np.float32)))
            self.extras = {name: column[0] for name, column in episode.extras().items()}
        self.crashed, self.fell = steps[-1].outcomes[0] == Outcome.CRASH, self.extras.get("fell")
        return np.array([next(iter(step.observations.values()))[0] for step in steps])

    def store(self, data):
        return self._services.metrics.put_policy(data)

    def notices(self, text, disturbances=(), **keys):
        findings = self.simulation.examine(self.env(text, disturbances, **keys))
        return {notice.code: notice for finding in findings for notice in finding.notices}


def torques(model, data, targets):
    return (KP * (targets - data.qpos[7:]) - KD * data.qvel[6:]) / model.actuator_gear[:, 0]


def plain_loop(model, action=0.0, control=torques, velocity=(0, 0), steps=40, read=coordinates):
    """Returns what `read` gives at the start and after each step. `model` may be its text."""
    model = mujoco.MjModel.from_xml_string(model) if isinstance(model, str) else model
    data, rows = mujoco.MjData(model), []
    data.qvel[:2] = velocity
    for step in range(steps + 1):
        mujoco.mj_forward(model, data)
        rows.append(np.array(read(data)))
        for _ in range(DECIMATION):
            data.ctrl[:] = control(
                model, data, SCALE * np.asarray(action(step) if callable(action) else action)
            )
            mujoco.mj_step(model, data)
    return np.array(rows)

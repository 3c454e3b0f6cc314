"""MuJoCo's profiler is switched off, which changes no simulated value."""

import mujoco
import numpy as np

from policyfuzz_services.physics.mujoco_timers import switch_off_timers

BALL = '<mujoco><worldbody><body><freejoint/><geom size="0.1"/></body></worldbody></mujoco>'


def test_a_step_is_not_timed():
    model = mujoco.MjModel.from_xml_string(BALL)
    timed, untimed = mujoco.MjData(model), mujoco.MjData(model)
    mujoco.set_mjcb_time(None)
    mujoco.mj_step(model, timed, 100)
    switch_off_timers()
    mujoco.mj_step(model, untimed, 100)
    assert timed.timer[0].duration > 0 == untimed.timer[0].duration
    assert np.array_equal(timed.qpos, untimed.qpos)

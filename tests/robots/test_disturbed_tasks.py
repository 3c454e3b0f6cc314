"""Each kind of physical disturbance on each task, against a plain loop."""

import math
from contextlib import closing

import mujoco
import numpy as np
import pytest

from policyfuzz.plugins import Parameter, PhysicalDisturbance
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.tasks.tracking.motion import Motion
from policyfuzz_services.rollout.disturbances import declared
from tests.robots.stool import DECIMATION, HEIGHT, KD, KP, LEGS, SCALE, SEAT, Stool, legs, scene

STEPS, AT, END = 14, 3, 9
WINDOW = {"at": AT, "lasts": END - AT}
ACTION = np.float32([0.5, -0.3, 0.4, 0.2])
DAMPED = '<default><joint damping=".1"/></default>'
STOOL = scene(more=DAMPED)
SLIDES = "".join(f'<joint type="slide" axis="{axis}"/>' for axis in ("1 0 0", "0 1 0", "0 0 1"))
# The cube rests on the paddle `a`, whose friction is larger than the cube's.
PADDLES = "".join(
    f'<body name="{name}" pos="{place} 0 0"><joint name="{name}" axis="0 1 0" armature=".02"/>'
    f'<geom name="{name}" type="box" size=".3 .3 .02" mass=".2" friction="{friction}"/></body>'
    for place, (name, friction) in enumerate(zip(LEGS, (0.5, 0.6, 0.7, 0.8), strict=True))
)
HAND = STOOL.replace(
    f"<freejoint/>{SEAT + legs()}</body>",
    f'<geom size=".01" pos="0 2 0"/>{PADDLES}</body><body name="goal" mocap="true" pos="0 3 1"/>'
    '<body name="cube" pos="0 0 .37"><freejoint/>'
    '<geom name="cube" type="box" size=".05 .05 .05" mass=".3" friction=".3"/></body>',
)
ON_ITS_BACK = '<keyframe><key name="down" qpos=".2 .2 .03 0 1 0 0 0 0 0 0"/></keyframe>'
TASKS = {
    "hand": (HAND, {"task": "manipulation"}),
    "slides": (
        STOOL.replace("<freejoint/>", f'{SLIDES}<joint type="ball"/>'),
        {"start": {"height": HEIGHT}},
    ),
    "tracking": (STOOL, {}),
    "get_up": (scene(more=DAMPED + ON_ITS_BACK), {"task": "get_up", "start": {"keyframe": "down"}}),
}


@pytest.fixture
def make_env(local, tmp_path):
    def make(task, *disturbances, text=None, **robot):
        own_text, keys = TASKS[task]
        if task == "tracking":
            motion = Motion(
                fps=None,
                joint_angles=np.zeros((30, 4)),
                base_positions=np.tile([0, 0, HEIGHT], (30, 1)),
                base_quaternions=np.tile([1.0, 0, 0, 0], (30, 1)),
            )
            keys = {"motion": {"stored": local.metrics.put_policy(motion.to_bytes())}}
        keys = {"observation": ["joint_angles"], "endings": {}} | keys | robot
        return Stool(local, tmp_path).env(text or own_text, disturbances, STEPS, **keys)

    return make


def run(local, env, inputs=((0,),), read=lambda state: state.qpos):
    """Returns what `read` gives at the start and after each step, as (episodes, steps, ...)."""
    cases = Cases.of(np.array(inputs, float))
    rows = np.arange(len(cases))
    with closing(local.simulation.environment(env).start(cases)) as episodes:
        batch = getattr(episodes, "simulator", episodes).batch
        values = [read(batch.state)]
        for _ in range(STEPS):
            episodes.step(rows, np.tile(ACTION, (len(rows), 1)))
            values.append(read(batch.state))
    return np.stack(values, axis=1)


def plain_loop(task, change=None, kick=(0, 0)):
    """Returns `qpos` over an episode in which `change(model, data, body)` holds for a while."""
    text, name = TASKS[task][0], "cube" if task == "hand" else "base"
    usual, changed = (mujoco.MjModel.from_xml_string(text) for _ in range(2))
    data, body = mujoco.MjData(usual), usual.body(name).id
    if task == "get_up":
        mujoco.mj_resetDataKeyframe(usual, data, 0)
    joints = usual.actuator_trnid[:, 0]
    places, dofs, states = usual.jnt_qposadr[joints], usual.jnt_dofadr[joints], []
    for step in range(STEPS + 1):
        if step == AT:
            data.qvel[usual.body_dofadr[body] :][:2] += kick
            if change:
                change(changed, data, body)
                mujoco.mj_setConst(changed, mujoco.MjData(changed))
        if step == END:
            data.xfrc_applied = 0
        states.append(data.qpos.copy())
        for _ in range(DECIMATION):
            data.ctrl = (
                KP * (SCALE * ACTION.astype(float) - data.qpos[places]) - KD * data.qvel[dofs]
            )
            mujoco.mj_step(changed if AT <= step < END else usual, data)
    return np.array(states)


def push(model, data, body):
    data.xfrc_applied[body, :3] = 4, -2, 0


def load(model, data, body):
    model.body_mass[body] = 1.5 * model.body_mass[body]
    model.body_inertia[body] *= 1.5


def ice(model, data, body):
    model.geom_friction[:, 0] *= 0.01


def weak(model, data, body):
    model.actuator_gear[0] *= 0.5


def damped(model, data, body):
    model.dof_damping[model.joint("a").dofadr] *= 30


def uphill(model, data, body):
    model.opt.gravity = -9.81 * math.sin(math.radians(10)), 0, -9.81 * math.cos(math.radians(10))


def armature(model, data, body):
    model.dof_armature *= 3


KINDS = {
    push: {"kind": "push", "force_x": 4, "force_y": -2},
    load: {"kind": "mass", "scale": 1.5},
    ice: {"kind": "friction", "scale": 0.01},
    weak: {"kind": "motor_strength", "scale": 0.5, "only": "a"},
    damped: {"kind": "damping", "scale": 30, "only": "a"},
    uphill: {"kind": "slope", "degrees": 10},
    armature: {"kind": "attribute", "path": "model.dof_armature", "scale": 3},
}


def assert_is_plain_loop(actual, task, *arguments, **keywords):
    expected = plain_loop(task, *arguments, **keywords)
    np.testing.assert_allclose(actual, expected, atol=1e-8)
    assert np.abs(expected - plain_loop(task)).max() > 1e-6


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("change", KINDS, ids=[keys["kind"] for keys in KINDS.values()])
def test_a_kind_gives_the_episode_of_a_plain_loop(local, make_env, task, change):
    assert_is_plain_loop(run(local, make_env(task, KINDS[change] | WINDOW))[0], task, change)


@pytest.mark.parametrize("task", TASKS)
def test_a_kick_goes_to_the_object_or_else_the_base(local, make_env, task):
    kick = {"kind": "kick", "velocity_x": 0.2, "velocity_y": -0.3, "at": AT}
    assert_is_plain_loop(run(local, make_env(task, kick))[0], task, kick=(0.2, -0.3))


def test_the_friction_of_an_object_is_that_of_its_contacts_with_the_hand(local, make_env):
    varied = make_env("hand", {"kind": "friction", "value": {"range": [0.1, 2]}})
    assert local.simulation.describe(varied).input_space.coordinates[0].nominal == 0.5
    # Changing the cube alone would do nothing, since the paddle's larger friction decides.
    only_cube = make_env("hand", KINDS[ice] | WINDOW | {"only": "cube"})
    assert_is_plain_loop(run(local, only_cube)[0], "hand", ice)


def test_an_episode_under_overlapping_changes_does_not_depend_on_its_batch(local, make_env):
    window = {"at": {"range": [0, 6]}, "lasts": {"range": [1, 8]}}
    env = make_env(
        "slides",
        {"kind": "mass", "add": {"range": [0, 2]}, "shift_x": {"choices": [0, 0.1]}} | window,
        {"kind": "friction", "value": {"range": [0.05, 1]}} | window,
        {"kind": "motor_strength", "scale": {"range": [0.2, 1]}} | window,
        {"kind": "push", "force_y": {"range": [-9, 9]}} | window,
        {"kind": "mass", "scale": {"range": [0.5, 2]}} | window,
    )
    inputs = local.simulation.sample(env, 12, 0)
    alone = [run(local, env, [each])[0] for each in inputs]
    np.testing.assert_array_equal(run(local, env, inputs), alone)


class Burden(PhysicalDisturbance):
    """A plug-in that takes plain floats, and returns a function which must never be called."""

    parameters = {"scale": Parameter(neutral=1)}  # noqa: RUF012

    def apply(self, physics, values):
        assert type(values["scale"]) is float
        results = [physics.push(None, (4, -2, 0))]
        results.append(physics.change_mass(None, 0, values["scale"], (0, 0, 0)))
        return lambda: [result() for result in results]


def test_what_a_plug_in_changes_is_restored(local, make_env, monkeypatch):
    monkeypatch.setitem(declared._BUILT_IN, "burden", f"{__name__}:Burden")
    env = make_env("hand", {"kind": "burden", "scale": {"range": [1, 2]}} | WINDOW)
    actual = run(local, env, [[1.2], [1.5]])[1]
    assert_is_plain_loop(actual, "hand", lambda *parts: (push(*parts), load(*parts)))


@pytest.mark.parametrize("task", ["slides", "hand"])
def test_any_declared_command_can_change(local, make_env, task):
    crouch = {"kind": "command", "height": {"range": [0.1, 0.2]}} | WINDOW
    bow = {"kind": "command", "pitch": 0.4, "height": 0.25, "at": 7, "lasts": 4}
    keys = {"command": {"height": 0.3, "pitch": 0}}
    env = make_env(
        task, crouch, bow, observation=[{"term": "command", "names": ["height", "pitch"]}], **keys
    )
    seen = run(local, env, [[0.1], [0.2]], lambda state: state.commands(["height", "pitch"]))
    for episode, low in zip(seen, (0.1, 0.2), strict=True):
        assert episode[:, 0].tolist() == [0.3] * 3 + [low] * 4 + [0.25] * 4 + [0.3] * 4
        assert episode[:, 1].tolist() == [0] * 7 + [0.4] * 4 + [0] * 4


def test_a_base_of_slides_meets_the_terrain_as_a_free_one_does(local, make_env):
    terrain = [{"kind": "steps", "height": -0.05}, {"kind": "rough_ground", "height": 0.02}]
    positions = [
        run(local, make_env("slides", *terrain, text=text), read=lambda s: s.base_pose.position)
        for text in (None, STOOL)
    ]
    np.testing.assert_allclose(*positions, atol=1e-3)
    assert positions[0][0, 0, 2] == pytest.approx(HEIGHT + 4 * 0.05)


LONG = TASKS["slides"][0].replace('pos="0.18 ', 'pos="0.9 ')


@pytest.mark.parametrize(
    ("task", "text", "terrain"),
    [
        ("slides", LONG, {"kind": "steps", "height": 0.1, "count": 1, "distance": 0.6}),
        ("slides", LONG, {"kind": "rough_ground", "height": 0.1}),
        ("get_up", None, {"kind": "rough_ground", "height": 0.1}),
        ("tracking", None, {"kind": "rough_ground", "height": 0.1}),
    ],
    ids=["long on steps", "long on bumps", "get_up", "tracking"],
)
def test_a_robot_starts_on_top_of_the_terrain_beneath_it(local, make_env, task, text, terrain):
    def height_and_depth(state):
        model = state.robot.model
        data = mujoco.MjData(model)
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            getattr(data, name)[:] = state.batch.physics.state(name)[0]
        mujoco.mj_fwdPosition(model, data)
        return [[data.qpos[2], -data.contact.dist.min(initial=0)]]

    flat, raised = (
        run(local, make_env(task, *each, text=text), read=height_and_depth)[0, 0]
        for each in ([], [terrain])
    )
    assert 0.01 < raised[0] - flat[0] < 0.1 + 1e-9
    assert raised[1] < 1e-6


NO_CUBE = HAND.replace('pos="0 0 .37"><freejoint/>', 'pos="0 0 9">')


@pytest.mark.parametrize(
    ("task", "text", "keys", "said"),
    [
        ("hand", None, {"kind": "rough_ground", "height": 0.1}, "manipulation takes no"),
        ("hand", None, {"kind": "steps", "height": 0.1}, "manipulation takes no"),
        ("get_up", None, {"kind": "steps", "height": 0.1}, "get_up takes no"),
        ("tracking", None, {"kind": "steps", "height": 0.1}, "tracking takes no"),
        ("hand", None, {"kind": "push", "force_x": 1, "body": "goal"}, "move the body 'goal'"),
        ("hand", NO_CUBE, {"kind": "push", "force_x": 1}, "move the body 'base'.*a, b, c, d"),
        ("hand", NO_CUBE, {"kind": "mass", "add": 1}, "move the body 'base'"),
        ("hand", NO_CUBE, {"kind": "kick", "velocity_x": 1}, "'base' cannot move along x"),
        ("hand", None, {"kind": "command", "forward": 1}, "no command 'forward'.*has none"),
        ("tracking", None, {"kind": "command", "turn": 1}, "no command 'turn'"),
        ("slides", None, {"kind": "command", "forwards": 1}, "mean 'forward'"),
        ("slides", None, {"kind": "attribute", "path": "model.opt.gravty", "add": 1}, "gravity"),
        ("slides", None, {"kind": "attribute", "path": "model.body_mass[9]", "add": 1}, r"\(6,\)"),
        ("slides", None, {"kind": "attribute", "path": "model.body_mass", "value": 1}, "a vector"),
        ("slides", None, {"kind": "attribute", "path": "data.xpos[1][0]", "add": 1}, "computes"),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else str(value)[:12],
)
def test_what_cannot_work_on_a_task_is_refused(local, make_env, task, text, keys, said):
    with pytest.raises(SetupError, match=said):
        local.simulation.describe(make_env(task, keys, text=text))


@pytest.mark.parametrize("kind", ["command", "steps", "rough_ground"])
def test_only_a_robot_takes_a_robot_s_kinds(local, kind):
    env = EnvironmentSpec(name="mountain-car", disturbances={"it": {"kind": kind, "height": 0.1}})
    with pytest.raises(SetupError, match="Only the environment `robot`"):
        local.simulation.describe(env)

"""Starts, heights, falls, steps, slopes and loads, on any ground and for any root link."""

import mujoco
import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot import drawing
from policyfuzz_services.robot.physics.disturbances import RobotPhysics
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.robot.spec import StartPose
from tests.robots.stool import HEIGHT, PLANE, SEAT, Stool, coordinates, legs, plain_loop, scene

QPOS = f"{coordinates.__module__}:coordinates"
CORNERS = " ".join(f"{x} {y} {z}" for x in (-2, 2) for y in (-2, 2) for z in (0, 0.7))
ASSETS = (
    f'<asset><mesh name="block" vertex="{CORNERS}"/><hfield name="hill" nrow="5" ncol="5" '
    f'size="4 4 .7 .1" elevation="0{" 1" * 24}"/></asset>'
)
GROUNDS = {
    "raised plane": ('<geom type="plane" size="1 1 1" pos="0 0 .7"/>', 0.7),
    "lowered plane": ('<geom type="plane" size="1 1 1" pos="0 0 -12"/>', -12),
    "box on a plane": (f'{PLANE}<geom type="box" size="2 2 .35" pos="0 0 .35"/>', 0.7),
    "slab in the air": ('<geom type="box" size="2 2 .01" pos="0 0 .69"/>', 0.7),
    "box in a pit": ('<geom type="box" size="2 2 .5" pos="0 0 -2"/>', -1.5),
    "mesh": ('<geom type="mesh" mesh="block"/>', 0.7),
    "height field": ('<geom type="hfield" hfield="hill"/>', 0.7),
    "under a roof": (f'{PLANE}<geom type="box" size="2 2 .1" pos="0 0 1"/>', 0),
    "beside a wall": (f'{PLANE}<geom type="plane" size="1 1 1" pos="-2 0 1" zaxis="1 0 0"/>', 0),
}
# The same robot in the world, with its root link turned and moved in several ways.
ROOTS = {
    "at the feet": ("", 'pos="0 0 .3"'),
    "on a mast": ('pos="0 0 1"', 'pos="0 0 -.7"'),
    "y up": ('pos="0 0 .3" euler="90 0 0"', 'euler="-90 0 0"'),
    "z down": ('pos="0 0 .3" euler="180 0 0"', 'euler="180 0 0"'),
    "oblique": ('pos="0 0 .3" euler="0 45 0"', 'euler="0 -45 0"'),
}
SHOVE = {"kind": "kick", "velocity_y": 4, "at": 2}


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path)


@pytest.mark.parametrize("name", GROUNDS)
def test_the_robot_starts_on_the_ground_and_is_measured_from_it(stool, name):
    ground, level = GROUNDS[name]
    seen = stool.run(scene(ground, more=ASSETS), observation=["height", QPOS])
    assert not stool.fell
    np.testing.assert_allclose(seen[0, [0, 3]], [HEIGHT, level + HEIGHT], atol=1e-4)
    np.testing.assert_allclose(seen[:, 0], HEIGHT, atol=0.01)


def test_a_stated_start_is_the_base_s_z_unless_that_is_inside_raised_ground(stool):
    raised = scene(GROUNDS["box on a plane"][0])
    for height, expected, codes in ((1.1, 1.1, []), (0.32, 1.02, ["start-raised"])):
        assert stool.run(raised, start={"height": height})[0, 2] == pytest.approx(expected)
        assert list(stool.notices(raised, start={"height": height})) == codes
    with pytest.raises(SetupError, match=r"0\.3 as robot.start.height"):
        stool.run(scene(), start={"height": 0})
    on_feet = scene(parts=f'<frame pos="0 0 .3">{SEAT}{legs()}</frame>', base='pos="0 0 5"')
    assert stool.run(on_feet, start={"height": 0})[0, 2] == 0


def test_a_robot_that_slides_down_a_tilted_plane_has_not_fallen(stool):
    ramp = scene('<geom type="plane" size="1 1 1" euler="0 20 0" friction=".01" priority="1"/>')
    seen = stool.run(ramp, observation=["height", QPOS], steps=75)
    assert not stool.fell and seen[-1, 3] < -0.5
    np.testing.assert_allclose(seen[:, 0], seen[:, 3] + np.tan(np.radians(20)) * seen[:, 1], 1e-4)


def test_the_height_follows_a_floor_that_an_attribute_lowers(stool):
    drop = {"kind": "attribute", "path": "model.geom_pos[0][2]", "value": -0.2}
    seen = stool.run(scene(), [drop], observation=["height", QPOS])
    assert not stool.fell
    np.testing.assert_allclose(seen[-1, [0, 3]], [HEIGHT, HEIGHT - 0.2], atol=0.005)


@pytest.mark.parametrize("name", ROOTS)
def test_a_fall_does_not_depend_on_the_root_link_s_frame(stool, name):
    base, frame = ROOTS[name]
    text = scene(parts=f"<frame {frame}>{SEAT}{legs()}</frame>", base=base)
    stool.run(text)
    assert not stool.fell
    for keys in ({"disturbances": [SHOVE]}, {"action": np.array([-3, -3, 3, 3])}):
        expected = len(stool.run(scene(), **keys))
        assert abs(len(stool.run(text, **keys)) - expected) <= 2 and stool.fell


def test_a_keyframe_that_turns_the_robot_over_blocks_a_pass(stool):
    lying = '<keyframe><key name="down" qpos="0 0 .2 1 1 0 0 0 0 0 0"/></keyframe>'
    notices = stool.notices(scene(more=lying), start={"keyframe": "down"})
    assert notices["upright-guessed"].is_blocking


@pytest.mark.parametrize(
    ("place", "turn"), [("3 -2 .7", "0 0 180"), ("0 0 0", "0 0 70"), ("1 1 -1", "0 6 30")]
)
def test_steps_lie_ahead_of_the_robot_along_its_ground(stool, place, turn):
    """The whole scene is moved and turned, gravity too, so nothing may change for the robot."""

    def slide(frame, direction, gravity):
        text = scene(option=f'gravity="{" ".join(map(str, gravity))}"')
        text = text.replace("<worldbody>", f"<worldbody><frame {frame}>")
        disturbances = [
            {"kind": "steps", "height": 0.1, "distance": 0.6},
            {"kind": "friction", "value": 0.05},
            {"kind": "kick", "velocity_x": direction[0], "velocity_y": direction[1], "at": 0},
        ]
        text = text.replace("</worldbody>", "</frame></worldbody>")
        return stool.run(text, disturbances, observation=["linear_velocity"], steps=30)[:, 0]

    expected = slide("", (1.0, 0.0), (0, 0, -9.81))
    assert expected[10] > 0.8 and expected[-1] < 0.3
    frame = f'pos="{place}" euler="{turn}"'
    model = mujoco.MjModel.from_xml_string(scene(base=frame))
    axes = np.empty((3, 3))
    mujoco.mju_quat2Mat(axes.ravel(), model.body_quat[1])
    actual = slide(frame, axes[:2, 0].tolist(), -9.81 * axes[:, 2])
    assert abs(np.argmax(actual < 0.7) - np.argmax(expected < 0.7)) <= 1


def test_terrain_that_the_scene_s_own_ground_would_hide_blocks_a_pass(stool):
    bumps = [{"kind": "rough_ground", "height": 0.02}]
    assert not stool.notices(scene(), bumps)
    hill = scene(f'{PLANE}<geom type="box" size="2 9 .1" pos="3 0 0"/>')
    assert stool.notices(hill, bumps)["terrain-buried"].is_blocking


@pytest.mark.parametrize("yaw", [0, 120])
def test_every_sensor_reads_on_a_slope_what_it_reads_on_a_tilted_floor(stool, yaw):
    imu = 'objtype="site" objname="imu"'
    sensors = [
        *(f"frame{kind} {imu}" for kind in ("pos", "quat", "xaxis", "zaxis", "linvel", "angvel")),
        f'framequat {imu} reftype="body" refname="world"',
        f'framepos {imu} reftype="site" refname="mark"',
        'framezaxis objtype="xbody" objname="world" reftype="site" refname="imu"',
        *(f'{kind} site="imu"' for kind in ("magnetometer", "gyro", "velocimeter")),
        *(f'{kind} body="base"' for kind in ("subtreecom", "subtreelinvel", "subtreeangmom")),
    ]
    more = "".join(f'<{each} name="s{i}"/>' for i, each in enumerate(sensors))
    mark = '<site name="mark" pos="1 2 3" euler="0 0 40"/>'

    def placed(pitch):
        frame = f'<frame euler="0 0 {yaw}"><frame euler="0 {pitch} 0">'
        text = scene(base='pos="0 0 .31"', more=f"<sensor>{more}</sensor>")
        text = text.replace("<worldbody>", f"<worldbody>{mark}{frame}")
        # A pyramid of friction would depend on the axes of the world.
        text = text.replace("<option", '<option cone="elliptic"')
        return text.replace("</worldbody>", "</frame></frame></worldbody>")

    def read(data):
        w, x, y, z = data.qpos[3:7]
        heading = np.arctan2(2 * (x * y + w * z), 1 - 2 * (y * y + z * z))
        return [*data.sensordata, *data.qpos[3:7], *-data.xmat[1, 6:], *data.qpos, heading]

    terms = [{"term": "sensor", "name": f"s{i}"} for i in range(len(sensors))]
    terms += ["quaternion", "gravity", QPOS, "euler_angles"]
    seen = stool.run(
        placed(0),
        [{"kind": "slope", "degrees": 12}],
        0.3,
        observation=terms,
        start={"height": 0.31},
    )
    expected = plain_loop(placed(-12), 0.3, read=read)
    np.testing.assert_allclose(np.delete(seen, [-3, -2], axis=1), expected, atol=2e-4)


def test_a_slope_leaves_the_sensors_when_it_ends(stool):
    slope = {"kind": "slope", "degrees": 10, "at": 5, "lasts": 10}
    pitches = 2 * np.degrees(stool.run(scene(), [slope], observation=["quaternion"])[:, 2])
    np.testing.assert_allclose(pitches[[5, 12, 40]], [0, -10, 0], atol=1)


def test_a_load_and_a_push_go_to_the_trunk_of_a_dummy_root(stool):
    root = '<inertial pos="0 0 0" mass=".002" diaginertia="1e-6 1e-6 1e-6"/>'
    text = scene(parts=f'{root}<body name="trunk" pos="0 0 .3">{SEAT}{legs()}</body>', base="")
    model = mujoco.MjModel.from_xml_string(text)
    model.body_mass[2] *= 3
    model.body_inertia[2] *= 3
    mujoco.mj_setConst(model, mujoco.MjData(model))
    seen = stool.run(text, [{"kind": "mass", "scale": 3}], 0.2, start={"height": 0})
    np.testing.assert_allclose(seen, plain_loop(model, 0.2), atol=1e-5)
    push = {"kind": "push", "force_x": 20}
    np.testing.assert_array_equal(*(stool.run(text, [push | k]) for k in ({}, {"body": "trunk"})))


@pytest.mark.parametrize(
    ("stated", "key", "expected"),
    [
        ({"start": {"noise": 0}}, "start", StartPose()),
        ({"command": {}}, "command", {}),
        ({"action_clip": []}, "action_clip", []),
        ({}, "action_clip", [-4, 4]),
    ],
)
def test_an_empty_value_replaces_the_quadruped_s_own_also_once_stored(stated, key, expected):
    stored = EnvironmentSpec(name="quadruped", robot=stated).model_dump_json()
    actual = getattr(robot_settings(EnvironmentSpec.model_validate_json(stored)), key)
    assert actual == expected


def test_the_tiles_that_are_drawn_are_those_that_the_robot_meets(stool):
    class Canvas(drawing.Canvas):
        def draw(self, robot):
            camera, shapes = mujoco.MjvCamera(), mujoco.MjvScene(self.model, 1_000)
            robot.aim(camera)
            robot.decorate(shapes)
            return [(each.pos.copy(), each.mat.copy()) for each in shapes.geoms[: shapes.ngeom]]

    ramp = '<geom type="plane" size="1 1 1" euler="0 10 0"/>'
    text = scene(ramp, base='pos="0 0 .3" euler="0 0 140"')
    steps = [{"kind": "steps", "height": 0.1, "distance": 0.5}]
    environment = stool.simulation.environment(stool.env(text, steps))._inner
    setup = environment.setup
    batch = environment.start(Cases.of(np.zeros((1, 1)))).batch
    RobotPhysics(batch, 0).add_steps(0.1, 4, 0.5, 0.3)
    robot = drawing.DrawnRobot(batch, environment.frame, Canvas(setup.robot.model))
    places, rotations = map(np.array, zip(*robot.picture(), strict=True))
    data = robot._canvas.data
    raised = [tile for tile in setup.robot.ground.tiles if data.geom_xpos[tile, 2] > -5]
    assert raised
    for tile in raised:
        assert np.abs(places - data.geom_xpos[tile]).max(axis=1).min() < 1e-5
        np.testing.assert_allclose(rotations[0].ravel(), data.geom_xmat[tile], atol=1e-6)

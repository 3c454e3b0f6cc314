"""The height scan against `mj_ray` in scenes of real boxes, and the tiles under large robots."""

from contextlib import closing

import mujoco
import numpy as np
import pytest

from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.robot.terms.spec import Term
from tests.robots.stool import PLANE, SEAT, Stool, coordinates, legs, scene

QPOS = f"{coordinates.__module__}:coordinates"
SCAN = {"term": "height_scan"}
ENDLESS = '<geom type="plane" size="0 0 1"/>'
GRID = [(x / 10, y / 10) for y in range(-5, 6) for x in range(-8, 9)]
ASSETS = (
    '<asset><mesh name="rock" vertex="0 0 0  .5 0 0  0 .5 0  .1 .1 .2"/>'
    '<hfield name="hill" nrow="3" ncol="3" size=".3 .3 .15 .1" elevation="0 1 0 2 5 3 0 1 4"/>'
    "</asset>"
)
CLUTTER = (
    '<geom type="box" size=".1 .3 .1" pos=".613 0 0" euler="10 0 30"/>'
    '<geom type="mesh" mesh="rock" pos="-.907 -.611 0"/>'
    '<geom type="hfield" hfield="hill" pos="-.607 .413 0"/>'
)
# The robot drops onto one foot and slides, so that it rolls, pitches and turns.
TUMBLING = 'pos="0 0 .4" euler="14 -11 35"'
SLIDE = [
    {"kind": "kick", "velocity_x": 0.5, "velocity_y": 0.2, "at": 0},
    {"kind": "friction", "value": 0.1},
]


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path)


def ray_scan(ground, poses, points=GRID, above=20, miss=np.nan, heading=None):
    """Returns the height of each pose above `ground` at the points, by `mj_ray` with no robot."""
    model = mujoco.MjModel.from_xml_string(
        f"<mujoco>{ASSETS}<worldbody>{ground}</worldbody></mujoco>"
    )
    data, down, scans = mujoco.MjData(model), np.array([0.0, 0, -1]), []
    mujoco.mj_forward(model, data)
    for pose in poses.astype(np.float64):
        nose = np.empty(3)
        mujoco.mju_rotVecQuat(nose, np.array([1.0, 0, 0]), pose[3:7])
        turn = heading(pose[3:7]) if heading else complex(*nose[:2])
        for point in points:
            place = complex(*pose[:2]) + complex(*point) * turn / abs(turn)
            start = np.array([place.real, place.imag, pose[2] + above])
            distance = mujoco.mj_ray(model, data, start, down, None, True, -1, None)
            scans.append(distance - above if distance >= 0 else miss)
    return np.reshape(scans, (len(poses), -1))


def stairs(height, count, distance, depth):
    """Returns a flight of stairs along x, as one wide box for each step."""
    boxes = []
    for step in range(count):
        edge = distance + step * depth
        middle, top = (edge + 9, step + 1) if height > 0 else (edge - 9, count - step)
        boxes.append(f'<geom type="box" size="9 9 2" pos="{middle} 0 {top * abs(height) - 2}"/>')
    return "".join(boxes)


def scans_and_poses(stool, text, disturbances=SLIDE, steps=15, start=None, **keys):
    seen = stool.run(text, disturbances, observation=[QPOS, SCAN | keys], steps=steps, start=start)
    return seen[:, 11:], seen[:, :7]


def test_the_scan_sees_planes_boxes_meshes_and_height_fields_but_no_robot_or_decoration(stool):
    ramp = '<geom type="plane" size="0 0 1" pos="0 -.45 0" euler="-20 0 0"/>'
    decoration = '<geom type="box" size=".1 .1 .1" pos="0 .4 0" contype="0" conaffinity="0"/>'
    # A ray would pass through the invisible box, and beside the small floor, but a foot would not.
    unseen = CLUTTER.replace('euler="10', 'rgba="0 0 0 0" group="3" euler="10')
    floor = PLANE.replace("1 1 1", ".1 .1 1")
    text = scene(floor + ramp + unseen + decoration, base=TUMBLING, more=ASSETS)
    scans, poses = scans_and_poses(stool, text)
    np.testing.assert_allclose(scans, ray_scan(ENDLESS + ramp + CLUTTER, poses), atol=1e-5)
    assert len(np.unique(scans[0].round(3))) > 30


@pytest.mark.parametrize("degrees", [0, 25])
@pytest.mark.parametrize(("height", "depth"), [(0.12, 0.25), (-0.3, 0.33), (0.35, 0.4)])
@pytest.mark.parametrize("delay", ["0ms", "28ms"])
def test_the_scan_sees_steps_as_real_boxes_on_a_really_tilted_floor(
    stool, degrees, height, depth, delay
):
    flight = {"height": height, "count": 7, "distance": 0.613, "depth": depth}
    disturbances = [*SLIDE, {"kind": "steps"} | flight, {"kind": "observation_delay", "by": delay}]
    if degrees:
        disturbances.append({"kind": "slope", "degrees": degrees, "heading": 0})
    wall = '<geom type="box" size=".1 .413 .4" pos="-1.013 0 0"/>'
    text = scene(PLANE + wall, base='pos="0 0 .4" euler="14 0 0"')
    # The scan is far larger than the grid of tiles that are laid.
    scans, poses = scans_and_poses(stool, text, disturbances, size=[6, 3], resolution=0.3)
    ground = f'<frame euler="0 {-degrees} 0">{ENDLESS}{wall}{stairs(**flight)}</frame>'
    points = [(0.3 * x, 0.3 * y) for y in range(-5, 6) for x in range(-10, 11)]
    np.testing.assert_allclose(scans, ray_scan(ground, poses, points), atol=2e-5)
    assert np.ptp(scans[-1] - scans[0]) > 0.01


def test_a_delayed_scan_of_a_body_is_the_earlier_scan(stool):
    text, term = scene(PLANE + CLUTTER, base=TUMBLING, more=ASSETS), SCAN | {"body": "a"}
    late = {"kind": "observation_delay", "by": "8ms"}
    seen = stool.run(text, [*SLIDE, late], observation=[term], steps=6)
    every_substep = stool.run(text, SLIDE, observation=[term], steps=30, decimation=1)
    np.testing.assert_allclose(seen[1:], every_substep[3::5], atol=1e-6)


def laid_tiles(batch, row=0):
    """Returns the tiles that are in one episode's simulation, as boxes for another scene."""
    tiles = slice(-batch.terrain.tile_count, None)
    poses = (batch.physics.state(name)[row, tiles] for name in ("mocap_pos", "mocap_quat"))
    return "".join(
        '<geom type="box" size=".2 .2 2" pos="{} {} {}" quat="{} {} {} {}"/>'.format(*place, *turn)
        for place, turn in zip(*poses, strict=True)
    )


def start_on_terrain(stool, text, lay, count=1, **keys):
    """Starts episodes on the terrain that `lay` makes of each one's `Terrain`."""
    env = stool.env(text, [{"kind": "rough_ground", "height": 0}], **keys)
    robot = stool.simulation.environment(env)._inner
    episodes = robot.start(Cases.of(np.zeros((count, 1))))
    lay(episodes.batch.terrain)
    return closing(episodes)


def rough_stairs(terrain):
    terrain.roughness[:], terrain.rise[:], terrain.count[:] = 0.2, 0.05, 3
    terrain.edge[:], terrain.depth[:], terrain.seeds[:] = 0.413, 0.27, 7


@pytest.mark.parametrize("floor", ["0 0 0", "8 -15 0"])
@pytest.mark.parametrize("above", [20, 0])
def test_the_scan_of_rough_stairs_is_that_of_the_tiles_which_the_robot_meets(stool, floor, above):
    plane = f'<geom type="plane" size="0 0 1" euler="{floor}"/>'
    text = scene(plane, base='pos="0 0 .4" euler="0 0 130"')
    points = np.random.default_rng(0).uniform(-0.43, 0.43, (150, 2)).tolist()
    terms = [QPOS, SCAN | {"points": points, "above": above}]

    def lay(terrain):
        rough_stairs(terrain)
        # Some tiles rise above the base, so that rays start inside them.
        terrain.roughness[:] = 0.5

    with start_on_terrain(stool, text, lay, observation=terms) as episodes:
        batch, rows = episodes.batch, np.arange(1)
        place = batch.terrain.normal * 0.35 + np.cross(batch.terrain.normal, [2, 1, 0])
        batch.physics.state("qpos")[:, :3] = place
        batch.state = batch._make_state(rows)
        batch._lay_tiles(batch.state)
        seen = episodes._frame.read(batch.state)
        expected = ray_scan(plane + laid_tiles(batch), seen[:, :7], points, above)
    np.testing.assert_allclose(seen[:, 11:], expected, atol=1e-5)
    assert len(np.unique(expected.round(3))) > 5


def test_an_episode_s_scan_does_not_depend_on_the_others_in_its_batch(stool):
    def lay(terrain):
        rough_stairs(terrain)
        terrain.rise[1:], terrain.count[1:], terrain.depth[1:] = 0.35, 10, 0.4

    text, scans = scene('<geom type="plane" size="1 1 1" euler="9 15 0"/>'), []
    for count in (1, 3):
        with start_on_terrain(stool, text, lay, count, observation=[SCAN]) as episodes:
            state = episodes.batch.step(np.arange(count), np.zeros((count, 4)))
            scans.append(episodes._frame.read(state)[0])
    np.testing.assert_array_equal(*scans)


def test_no_ray_falls_between_two_tiles(stool):
    """The default grid lies exactly on the tiles' edges at the start."""
    platform = {"kind": "steps", "height": -0.2, "count": 1, "distance": 1, "depth": 0.4}
    scans, _ = scans_and_poses(stool, scene(), [platform], steps=1)
    np.testing.assert_allclose(scans[0], 0.3, atol=1e-6)


def test_the_scan_follows_a_floor_that_an_attribute_lowers(stool):
    drop = {"kind": "attribute", "path": "model.geom_pos[0][2]", "value": -0.2}
    scans, poses = scans_and_poses(stool, scene(), [drop])
    np.testing.assert_allclose(scans[1:, 0], poses[1:, 2] + 0.2, atol=1e-6)


def test_the_manual_s_keys_give_each_framework_s_values(stool):
    """An island with a pillar, under a roof, shows a miss, a clip and where the rays start."""
    ground = (
        '<geom type="box" size=".713 .713 1" pos="0 0 -1"/>'
        '<geom type="box" size=".1 .1 .1" pos=".513 .107 0"/>'
        '<geom type="box" size=".2 .2 .1" pos="-.513 0 2"/>'
    )
    text = scene(ground, base=TUMBLING)
    scans, poses = scans_and_poses(stool, text, offset=0.5, clip=1)
    isaac_lab = np.clip(ray_scan(ground, poses, miss=-np.inf) - 0.5, -1, 1)
    np.testing.assert_allclose(scans, isaac_lab, atol=1e-5)

    scans, _ = scans_and_poses(stool, text, above=0, max_distance=5, miss=5, scale=0.2)
    np.testing.assert_allclose(scans, ray_scan(ground, poses, above=0, miss=5) / 5, atol=1e-5)

    def without_x_and_y(quaternion):
        return complex(quaternion[0], quaternion[3]) ** 2

    keys = {"order": "y_fastest", "yaw": "twist", "offset": 0.5, "clip": 1, "scale": 5}
    scans, _ = scans_and_poses(stool, text, **keys)
    heights = ray_scan(ground, poses, sorted(GRID), miss=-np.inf, heading=without_x_and_y)
    np.testing.assert_allclose(scans, 5 * np.clip(heights - 0.5, -1, 1), atol=1e-5)


def test_a_scan_has_its_own_lines_centre_body_and_range(stool):
    ramp = '<geom type="plane" size="0 0 1" zaxis="-.1 -.01 1"/>'
    keys = {"x": [0, 1, -9], "y": [2, 0], "centre": [0.5, 0], "body": "d", "above": 1}
    keys |= {"max_distance": 2, "miss": 7}
    scans, _ = scans_and_poses(stool, scene(ramp), steps=1, start={"height": 0.5}, **keys)
    level = 0.5 - 0.1 * (0.5 - 0.18) + 0.01 * 0.14
    expected = [level - 0.02, level - 0.12, 7, level, level - 0.1, 7]
    np.testing.assert_allclose(scans[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "error", "words"),
    [
        ({"size": [1, 1], "points": [[0, 0]]}, SetupError, "one pattern"),
        ({"x": [0, 1]}, SetupError, "one pattern"),
        ({"points": [[0, 0]], "order": "y_fastest"}, SetupError, "order"),
        ({"resolution": 0.15}, SetupError, "no multiple"),
        ({"resolution": 0.001}, LimitError, "4,096"),
        ({"body": "bse"}, SetupError, "base"),
    ],
)
def test_a_scan_that_is_ambiguous_or_too_large_is_refused(stool, keys, error, words):
    with pytest.raises(error, match=words):
        scans_and_poses(stool, scene(), **keys)


def test_a_scan_is_stored_without_its_defaults():
    stated = SCAN | {"size": [1.6, 1], "centre": [0, 0], "points": [[1, 2]]}
    assert Term.model_validate(stated).parameters == {"points": [[1, 2]]}


def test_the_feet_of_a_large_robot_stand_on_tiles(stool):
    feet = legs().replace("0.18", "1.9").replace("0.14", "1.4")
    platform = {"kind": "steps", "height": -0.1, "count": 2, "distance": 2.5, "depth": 0.25}
    seen = stool.run(scene(parts=SEAT + feet), [platform], steps=15)
    np.testing.assert_allclose(seen[:, 2], 0.5, atol=0.005)


@pytest.mark.parametrize("height", [0, 0.25])
def test_a_large_robot_starts_on_the_highest_tile_under_its_feet(stool, height):
    text = scene(parts=SEAT + legs().replace("0.18", "1.2").replace("0.14", "0.8"))
    feet = SCAN | {"x": [-1.2, 1.2], "y": [-0.8, 0.8]}
    seen = stool.run(text, [{"kind": "rough_ground", "height": height}], observation=[feet])
    assert seen[0].min() == pytest.approx(0.3, abs=1e-6)
    assert (np.ptp(seen[0]) > 0.01) == bool(height)


def test_a_tall_robot_that_lies_down_has_tiles_under_its_far_end(stool):
    mast = '<geom type="capsule" fromto="0 0 0 0 0 1.8" size=".03" mass=".01"/>'
    text = scene(parts=SEAT + legs() + mast)
    with start_on_terrain(stool, text, rough_stairs, observation=[SCAN]) as episodes:
        episodes.step(np.arange(1), np.zeros((1, 4)))
        ring = [(1.85 * np.cos(angle), 1.85 * np.sin(angle)) for angle in range(44)]
        heights = ray_scan(laid_tiles(episodes.batch), np.array([[0, 0, 0, 1, 0, 0, 0]]), ring)
    assert (heights < 0).all()

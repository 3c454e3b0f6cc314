"""Robots that come as URDF."""

import re

import mujoco
import numpy as np
import pytest
import safetensors.numpy

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.robot.scene.compiling import compile_scene
from policyfuzz_services.robot.scene.packing import MAIN_FILE, pack_scene, unpack_scene
from policyfuzz_services.robot.spec import RobotSpec
from tests.robots.test_scenes import WEDGE, written
from tests.robots.urdf_writer import as_urdf
from tests.support.services import rollout

BALL = '<collision><geometry><sphere radius="0.05"/></geometry></collision>'


def inertial(mass=1, diagonal=0.01, other=0):
    moments = " ".join(f'i{axis}{axis}="{diagonal}"' for axis in "xyz")
    products = " ".join(f'i{axes}="{other}"' for axes in ("xy", "xz", "yz"))
    return f'<inertial><mass value="{mass}"/><inertia {moments} {products}/></inertial>'


def mesh(use, file):
    return f'<{use}><geometry><mesh filename="{file}"/></geometry></{use}>'


def limb(name, parent="base", kind="revolute", link=None, joint="", at="0 0 -0.3"):
    return (
        f'<link name="{name}">{inertial() + BALL if link is None else link}</link>'
        f'<joint name="{name}_joint" type="{kind}"><parent link="{parent}"/><child link="{name}"/>'
        f'<origin xyz="{at}"/><axis xyz="0 1 0"/><limit lower="-1" upper="1" effort="7"/>{joint}'
        "</joint>"
    )


def urdf(*more, base=None):
    base = inertial(5) + BALL if base is None else base
    return f'<robot name="r"><link name="base">{base}</link>{limb("leg")}{"".join(more)}</robot>'


@pytest.fixture
def load(tmp_path):
    def compiled(text, files=(), **keys):
        written(tmp_path, {"maker/urdf/robot.urdf": text, **dict(files)})
        return compile_scene(pack_scene(tmp_path / "maker/urdf/robot.urdf"), RobotSpec(**keys))

    return compiled


def codes(scene):
    return {notice.code for notice in scene.notices} - {"scene-completed"}


def test_a_urdf_gets_a_free_base_a_floor_and_motors_with_its_efforts(load):
    scene = load(urdf(limb("imu", kind="fixed", link="")))
    model = scene.model
    assert (model.nq, model.nu, model.body("imu").parentid) == (8, 1, model.body("base").id)
    assert model.geom("floor").type == mujoco.mjtGeom.mjGEOM_PLANE
    assert model.jnt_actfrcrange[1].tolist() == [-7, 7]
    assert model.opt.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    assert codes(scene) == {"armature-missing"}
    assert not codes(load(urdf(), armature=0))
    assert codes(load(urdf().replace('"7"', '"0"'), armature=0)) == {"torque-limit-missing"}


@pytest.mark.parametrize(
    ("root", "kind", "keys", "is_free"),
    [
        ("world", "fixed", {}, True),
        ("world", "fixed", {"task": "manipulation"}, False),
        ("world", "fixed", {"task": "manipulation", "base": "free"}, True),
        ("world", "floating", {}, True),
        ("odom", "floating", {"task": "manipulation"}, True),
        ("world", "floating", {"base": "fixed"}, False),
        ("footprint", "fixed", {}, True),
    ],
)
def test_the_base_is_free_as_the_task_needs(load, root, kind, keys, is_free):
    joint = f'<joint name="j" type="{kind}"><parent link="{root}"/><child link="base"/></joint>'
    model = load(urdf(f'<link name="{root}"/>', joint), **keys).model
    assert (model.nv, model.body_mass.sum()) == (7 if is_free else 1, 6)
    assert (model.geom_bodyid == 0).any() == ("task" not in keys)


@pytest.mark.parametrize(
    ("stated", "place", "meshdir"),
    [
        ("package://maker/meshes/a.obj", "maker/meshes/a.obj", ""),
        ("package://renamed/meshes/a.obj", "maker/meshes/a.obj", ""),
        ("package://parts/a.obj", "parts/a.obj", ""),
        ("file://$(find maker)/meshes/a.obj", "maker/meshes/a.obj", ""),
        ("..\\meshes\\a.obj", "maker/meshes/a.obj", ""),
        ("meshes/a.obj", "maker/urdf/meshes/a.obj", "meshes"),
        ("/home/author/a.obj", "maker/shapes/a.obj", "../shapes"),
    ],
)
def test_a_mesh_is_found_as_people_name_it(load, stated, place, meshdir):
    block = f'<mujoco><compiler meshdir="{meshdir}"/></mujoco>'
    text = urdf(block, base=inertial() + mesh("collision", stated))
    assert load(text, {place: WEDGE.format(0.1)}).model.mesh_vertnum.tolist() == [4]


def test_a_text_stl_collides_and_an_unreadable_mesh_is_refused_only_if_it_collides(load):
    corners = np.eye(4, 3)[[0, 1, 2, 0, 3, 1, 1, 3, 2, 0, 2, 3]] / 10
    files = {
        "maker/urdf/a.stl": "solid a\n" + "".join(f"vertex {x} {y} {z}\n" for x, y, z in corners),
        "maker/urdf/a.dae": "<COLLADA/>",
    }
    shapes = mesh("visual", "a.dae") + mesh("collision", "a.stl")
    scene = load(urdf(base=inertial() + shapes), files, armature=0)
    assert codes(scene) == {"meshes-dropped"}
    assert scene.model.mesh_facenum[scene.model.geom_dataid[1]] == 4
    text = urdf(base=inertial() + mesh("collision", "a.dae"))
    with pytest.raises(SetupError, match=r"a\.dae .* cannot read, and 'base' collides"):
        load(text, files)
    assert load(text, files, contacts={"bodies": "base", "collides": False}).model.nu == 1


def test_links_have_only_the_mass_that_the_urdf_states(load):
    parts = (
        limb("cover", "leg", "fixed", BALL),
        limb("gimbal", link="", at="1 0 0"),
        limb("arm", "gimbal"),
        limb("dummy", kind="fixed", link=inertial(1e-6, 1e-6, 1e-6)),
    )
    scene = load(urdf(*parts), armature=0)
    assert scene.model.body_mass.sum() == pytest.approx(7, abs=1e-3)
    assert not codes(scene)
    assert codes(load(urdf(limb("arm", "leg", link=BALL)), armature=0)) == {"mass-guessed"}
    assert codes(load(urdf(base=inertial(5, 1, 2)), armature=0)) == {"inertia-repaired"}


@pytest.mark.parametrize("mass", [1, 0.01])
def test_a_large_impossible_inertia_blocks_the_gate_even_on_a_light_link(load, mass):
    scene = load(urdf(limb("arm", "leg", link=inertial(mass, 1, 2))), armature=0)
    severities = {notice.code: notice.severity for notice in scene.notices}
    assert severities["inertia-repaired"] == "blocks-gate"


def test_a_mimic_joint_follows_and_has_no_motor(load):
    follower = limb("toe", at="1 0 0", joint='<mimic joint="leg_joint" multiplier="2"/>')
    scene = load(urdf(follower), task="manipulation")
    data = mujoco.MjData(scene.model)
    data.ctrl[:] = 0.01
    mujoco.mj_step(scene.model, data, 200)
    assert scene.bare_joints == ["leg_joint"]
    assert data.qpos[1] == pytest.approx(2 * data.qpos[0], rel=0.02) != 0


@pytest.mark.parametrize("task", ["locomotion", "manipulation"])
def test_links_that_overlap_at_rest_do_not_jam(load, task):
    parts = limb("hip", at="0 0.01 0"), limb("thigh", "hip", at="0 0.01 0")
    scene = load(urdf(*parts), task=task, floor=False, armature=0)
    data = mujoco.MjData(scene.model)
    mujoco.mj_forward(scene.model, data)
    assert (data.ncon, codes(scene)) == (0, {"overlaps-excluded"})


@pytest.mark.parametrize(
    ("keys", "expected"), [({}, {"distant-links-overlap"}), ({"self_collision": False}, set())]
)
def test_a_hand_that_overlaps_a_foot_at_rest_blocks_the_gate(load, keys, expected):
    leg = limb("foot", "leg", at="0.3 0 0")
    arm = limb("arm", at="0.3 0 0"), limb("hand", "arm")
    scene = load(urdf(leg, *arm), floor=False, armature=0, **keys)
    assert {notice.code for notice in scene.notices if notice.severity == "blocks-gate"} == expected


def test_a_mujoco_block_sets_options_and_other_programs_parts_are_ignored(load):
    others = (
        '<gazebo><plugin filename="libcontrol.so"/><sensor:camera/></gazebo>'
        '<material name="m"><texture filename="package://maker/m.png"/></material>'
        '<mujoco><option timestep="0.001" integrator="Euler"/><compiler fusestatic="true"/>'
        "<equality><connect/></equality></mujoco>"
    )
    scene = load(urdf(others, limb("imu", kind="fixed", link="")), armature=0)
    assert (scene.model.opt.timestep, scene.model.opt.integrator, scene.model.nbody) == (
        0.001,
        0,
        4,
    )
    assert codes(scene) == {"urdf-constraints-unread"}


@pytest.mark.parametrize("part", ['<xacro:include filename="a"/>', limb("${side}_arm")])
def test_xacro_is_refused(load, part):
    with pytest.raises(SetupError, match="xacro FILE"):
        load(urdf(part))


def test_a_packed_urdf_names_nothing_outside_itself(tmp_path):
    text = urdf(base=mesh("collision", tmp_path / "a.obj"))
    with pytest.raises(SetupError, match="outside itself"):
        unpack_scene(safetensors.numpy.save({MAIN_FILE: np.frombuffer(text.encode(), np.uint8)}))


def test_a_real_robot_moves_alike_from_urdf_and_from_mjcf(robots, load):
    original = mujoco.MjModel.from_xml_path(str(robots / "booster_t1/scene.xml"))
    model = load(as_urdf(original), integrator="euler", armature=0).model
    states = []
    for each in (original, model):
        data = mujoco.MjData(each)
        data.qpos[2] = 0.7
        for _ in range(250):
            data.ctrl[:] = 500 * (0.2 - data.qpos[7:]) - data.qvel[6:]
            mujoco.mj_step(each, data)
        states.append(data.qpos)
    np.testing.assert_allclose(*states, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_real_policy_walks_on_a_urdf_unless_its_motors_are_weak(local, example, robots, tmp_path):
    text = as_urdf(mujoco.MjModel.from_xml_path(str(robots / "booster_t1/scene.xml")))
    spec, results = example("booster_t1"), []
    for urdf_text in (text, re.sub(r'effort="[^"]*"', 'effort="8"', text)):
        (tmp_path / "t1.urdf").write_text(urdf_text)
        stored = local.campaigns.upload(pack_scene(tmp_path / "t1.urdf"))
        env = spec.env.model_dump(exclude={"horizon", "horizon_seconds"})
        env["robot"] |= {"stored_scene": stored, "armature": 0, "command": {"forward": 0.5}}
        env |= {"horizon": "20s", "disturbances": {}}
        env["requirements"] = {"far": "eventually(qpos[0] > 0)"}
        results.append(rollout(local, env, spec.agent, Cases.of(np.zeros((1, 1)))))
    strong, weak = results
    assert (strong.passed[0], weak.passed[0]) == (True, False)
    assert strong.extras["margin_far"][0] == pytest.approx(7.6, rel=0.1)

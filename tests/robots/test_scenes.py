"""Packing a scene, and what a packed one may not do."""

import mujoco
import numpy as np
import pytest
import safetensors.numpy

from policyfuzz_services.agent.bundle import validate_upload
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scene.compiling import compile_scene
from policyfuzz_services.robot.scene.packing import MAIN_FILE, pack_scene
from policyfuzz_services.robot.spec import RobotSpec

WEDGE = "v 0 0 0\nv {0} 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
FILES = {
    "scene.xml": """\ufeff<?xml version="1.0"?><mujoco><!-- a -- comment -->
        <include file="parts/robot.xml"/>
        <asset><model name="arm" file="arm/arm.xml"/></asset>
        <worldbody><body><attach model="arm" body="tip" prefix="arm-"/></body></worldbody>
        </mujoco>""",
    "parts/robot.xml": """<mujoco><compiler meshdir="meshes"/>
        <asset><mesh file="left/Foot.OBJ"/><mesh name="other" file="right/Foot.OBJ"/></asset>
        <worldbody><include file="legs.xml"/></worldbody></mujoco>""",
    "parts/legs.xml": """<mujocoinclude><body><freejoint/>
        <geom type="mesh" mesh="Foot"/><geom type="mesh" mesh="other"/></body></mujocoinclude>""",
    "meshes/left/Foot.OBJ": WEDGE.format(1),
    "meshes/right/Foot.OBJ": WEDGE.format(2),
    "arm/arm.xml": """<mujoco><asset><mesh file="tip.obj"/></asset>
        <worldbody><body name="tip"><geom type="mesh" mesh="tip"/></body></worldbody></mujoco>""",
    "arm/tip.obj": WEDGE.format(3),
}


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder / "scene.xml"


def test_a_packed_scene_compiles_to_the_same_model_anywhere(tmp_path):
    expected = mujoco.MjModel.from_xml_path(str(file := written(tmp_path / "a", FILES)))
    packed = pack_scene(file)
    assert packed == pack_scene(written(tmp_path / "b", FILES))
    for folder in "ab":
        (tmp_path / folder).rename(tmp_path / f"moved-{folder}")
    actual = compile_scene(packed, RobotSpec()).model
    assert actual.names == expected.names
    np.testing.assert_array_equal(actual.mesh_vert, expected.mesh_vert)
    np.testing.assert_array_equal(actual.body_mass, expected.body_mass)


def test_a_path_may_lead_through_a_folder_that_does_not_exist(tmp_path):
    scene = '<mujoco><compiler meshdir="gone"/><asset><mesh file="../a.obj"/></asset></mujoco>'
    file = written(tmp_path, {"scene.xml": scene, "a.obj": WEDGE.format(2)})
    expected = mujoco.MjModel.from_xml_path(str(file))
    actual = compile_scene(pack_scene(file), RobotSpec()).model
    np.testing.assert_array_equal(actual.mesh_vert, expected.mesh_vert)


def test_only_a_missing_mesh_is_taken_from_the_folder_of_assets(tmp_path):
    expected = pack_scene(written(tmp_path / "whole", FILES))
    file = written(tmp_path / "part", FILES | {"spare/Foot.OBJ": WEDGE.format(9)})
    spare = file.with_name("spare")
    (file.parent / "arm/tip.obj").rename(spare / "tip.obj")
    assert pack_scene(file, spare) == expected
    with pytest.raises(SetupError, match=r"tip\.obj is missing, and 'arm-tip' collides"):
        compile_scene(pack_scene(file, file.with_name("meshes")), RobotSpec(floor=False))


DRESSED = """<mujoco><compiler {compiler}/>
    <default><default class="look"><geom type="mesh" contype="0" conaffinity="0" group="2"/>
    </default></default>
    <asset><mesh file="a.obj" scale=".001 .001 .001"/><texture type="2d" file="skin.png"/>
    <material name="skin" texture="skin"/></asset>
    <worldbody><geom class="look" mesh="a"/><body name="trunk"><freejoint/>
    <geom name="hidden" size=".1" group="3"/><geom class="look" mesh="a" material="skin" {geom}/>
    <body name="link"><joint name="j"/><inertial pos="0 0 0" mass="3" diaginertia=".05 .1 .13"/>
    <geom class="look" mesh="a"/></body></body></worldbody></mujoco>"""
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.mark.parametrize("files", [{}, {"a.obj": LFS_POINTER, "skin.png": LFS_POINTER}])
@pytest.mark.parametrize(
    ("compiler", "geom"), [("", 'density="0"'), ("", 'mass="0"'), ('inertiagrouprange="3 3"', "")]
)
def test_missing_visuals_change_no_mass_and_every_link_stays_visible(
    tmp_path, files, compiler, geom
):
    file = written(tmp_path, {"scene.xml": DRESSED.format(compiler=compiler, geom=geom), **files})
    scene = compile_scene(pack_scene(file), RobotSpec())
    model = scene.model
    np.testing.assert_allclose(model.body_mass, [0, 4 / 3 * np.pi, 3])
    np.testing.assert_allclose(model.body_inertia[2], [0.05, 0.1, 0.13])
    assert set(model.geom_bodyid[model.geom_group < 3]) == {0, 1, 2}
    np.testing.assert_allclose(model.geom_size[-1], [0.3, 0.2, 0.1])
    assert "meshes-dropped" in [notice.code for notice in scene.notices]


@pytest.mark.parametrize(
    ("compiler", "geom", "cause"),
    [
        ("", "", "'trunk' takes its mass"),
        ('inertiafromgeom="true"', 'mass="0"', "'link' takes its mass"),
        ("", 'mass="0" conaffinity="1"', "'trunk' collides"),
    ],
)
def test_a_missing_mesh_that_the_physics_needs_is_refused(tmp_path, compiler, geom, cause):
    text = DRESSED.format(compiler=compiler, geom=geom)
    file = written(tmp_path, {"scene.xml": text, "a.obj": LFS_POINTER})
    with pytest.raises(SetupError, match=f"a.obj .*LFS pointer, and {cause}.*git lfs pull"):
        compile_scene(pack_scene(file), RobotSpec())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<mujoco><include file="scene.xml"/></mujoco>', "includes itself"),
        (
            '<mujoco><asset><hfield file="gone.png"/></asset></mujoco>',
            "gone.png is missing; .*assets",
        ),
        ('<sdf version="1.7"/>', "neither MJCF nor URDF"),
        ("<mujoco>\n<body></mujoco>", "line 2"),
        ('<mujoco><extension><plugin plugin="mujoco.pid"/></extension></mujoco>', "plug-in"),
    ],
)
def test_a_wrong_scene_is_named(tmp_path, text, message):
    with pytest.raises(SetupError, match=message):
        pack_scene(written(tmp_path, {"scene.xml": text}))


@pytest.mark.parametrize(
    "inner",
    [
        '<include file="{}"/>',
        '<asset><mesh file="{}"/></asset>',
        '<asset><texture type="cube" fileup="{}"/></asset>',
        '<asset><model file="{}"/></asset>',
        '<asset><model file="asset-0.stl"/></asset>',
        '<asset><mesh file="asset-1.mjz"/></asset>',
        '<compiler meshdir="{}"/>',
        '<worldbody><flexcomp type="mesh" file="{}"/></worldbody>',
        '<actuator><general plugin="mujoco.pid"/></actuator>',
    ],
)
def test_an_uploaded_scene_names_nothing_outside_itself(tmp_path, inner):
    text = f"<mujoco>{inner.format(tmp_path / 'other.xml')}</mujoco>"
    files = {
        MAIN_FILE: np.frombuffer(text.encode(), np.uint8),
        "asset-0.stl": np.zeros(1, np.uint8),
        "asset-1.mjz": np.zeros(1, np.uint8),
    }
    for use in (validate_upload, lambda data: compile_scene(data, RobotSpec())):
        with pytest.raises(SetupError, match=r"outside itself|plug-in"):
            use(safetensors.numpy.save(files))


@pytest.mark.parametrize(("count", "copies", "last"), [(1, 1, 0), (3, 1, 1), (20, 2, None)])
def test_an_uploaded_scene_cannot_attach_models_without_end(count, copies, last):
    def attaching(number):
        model = "" if number is None else f'<model file="asset-{number}.xml"/>'
        return np.frombuffer(f"<mujoco><asset>{model * copies}</asset></mujoco>".encode(), np.uint8)

    files = {f"asset-{i}.xml": attaching(n) for i, n in enumerate([*range(1, count), last])}
    with pytest.raises(SetupError, match="attaches itself"):
        validate_upload(safetensors.numpy.save(files | {MAIN_FILE: attaching(0)}))

"""A robot's URDF, meshes and motion are taken from the uploads, and from nowhere else."""

import pytest

from policyfuzz_services.dashboard.uploads import uploaded_spec
from policyfuzz_services.domain.errors import SetupError
from tests.robots.test_scenes import WEDGE, written
from tests.robots.test_urdf import inertial, mesh, urdf

CAMPAIGN = """
env:
  name: robot
  robot:
    scene: ../maker/urdf/robot.urdf
    motion: {motion}
    decimation: 10
    default_pose: 0
    kp: 20
    kd: 1
    action_scale: 1
    observation: [gravity]
"""
MOTION = "0,0,0.35,0,0,0,1,0\n" * 30
STATED_MOTION = "{file: motions/dance.csv, fps: 30}"


@pytest.fixture
def submit(tmp_path, local):
    def uploaded(stated_mesh, files, motion=STATED_MOTION):
        texts = {
            "campaign.yaml": CAMPAIGN.format(motion=motion),
            "robot.urdf": urdf(base=inertial(5) + mesh("collision", stated_mesh)),
        }
        written(tmp_path / "upload", texts | files)
        spec = uploaded_spec(tmp_path / "upload/campaign.yaml", None, local.campaigns)
        return spec, local.campaigns.describe(spec.env)

    return uploaded


def test_a_urdf_its_mesh_and_a_motion_are_uploaded_without_their_folders(submit, tmp_path):
    files = {"a.obj": WEDGE.format(0.1), "dance.csv": MOTION}
    spec, info = submit("package://maker/meshes/a.obj", files)
    assert (spec.env.robot.scene, spec.env.robot.motion.file) == ("robot.urdf", "dance.csv")
    assert (info.robot.joints, info.robot.task) == (["leg_joint"], "tracking")
    assert str(tmp_path) not in spec.model_dump_json()


@pytest.mark.parametrize("stated", ["package://maker/a.obj", "../maker/a.obj", "{}/maker/a.obj"])
def test_a_mesh_beside_the_uploads_is_not_read(submit, tmp_path, stated):
    written(tmp_path, {"maker/a.obj": WEDGE.format(0.1)})
    with pytest.raises(SetupError, match=r"a\.obj is missing"):
        submit(stated.format(tmp_path), {"dance.csv": MOTION})


@pytest.mark.parametrize("motion", ["{0}", "{{file: {0}, fps: 30}}"])
def test_a_motion_beside_the_uploads_is_not_read(submit, tmp_path, motion):
    written(tmp_path, {"dance.csv": MOTION})
    with pytest.raises(SetupError, match="neither an uploaded file") as refusal:
        submit("a.obj", {"a.obj": WEDGE.format(0.1)}, motion.format(tmp_path / "dance.csv"))
    assert str(tmp_path) not in str(refusal.value)

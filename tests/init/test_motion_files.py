"""A motion is the same in every format, and one that would be misread is refused."""

import numpy as np
import pytest

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.robot.tasks.tracking.motion import Motion
from policyfuzz_services.robot.tasks.tracking.motion_files import read_motion
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec
from tests.init.policy_files import swaying, write_policy
from tests.robots.conftest import robots as robots

JOINTS = ["hip", "knee", "ankle"]
ARRAYS = swaying(np.array([-0.3, 0.7, -0.4]), 20)
ANGLES, PLACES, WXYZ = ARRAYS["joint_pos"], ARRAYS["body_pos_w"][:, 0], ARRAYS["body_quat_w"][:, 0]
XYZW = np.roll(WXYZ, -1, axis=1)
TABLE = np.hstack([PLACES, XYZW, ANGLES])
HEADER = ["x", "y", "z", "qx", "qy", "qz", "qw", *JOINTS]
FRAMES = np.arange(len(TABLE))[:, None]


def read(file, **keys):
    return Motion.from_bytes(read_motion(file, MotionSpec(**keys)).to_bytes())


def assert_is_the_motion(motion):
    np.testing.assert_allclose(motion.joint_angles, ANGLES, atol=1e-6)
    np.testing.assert_allclose(motion.base_positions, PLACES, atol=1e-6)
    np.testing.assert_allclose(motion.base_quaternions, WXYZ, atol=1e-6)


def text(table, header=(), mark=","):
    rows = [header] * bool(header) + [[f"{value:.9g}" for value in row] for row in table]
    return "".join(mark.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 3, 3], [0, 1, 1, 2, 1], [0, 0, 1, 2, 0], [0, 0, 0]])
def test_a_graph_s_motion_is_whole_though_it_repeats_frames(tmp_path, order, wraps):
    tables = {name: array[order] for name, array in ARRAYS.items()}
    motion = read(write_policy(tmp_path / "p.onnx", 4, 3, tables=tables, wraps=wraps))
    np.testing.assert_allclose(motion.joint_angles, ANGLES[order], atol=1e-6)


def test_the_spin_kick_has_its_closing_stand(robots):
    motion = read(robots / "g1_spinkick/policy.onnx")
    assert (len(motion.joint_angles), motion.anchor) == (232, "torso_link")


def test_holosoma_s_graph_has_the_anchor_with_w_last(tmp_path):
    tables = {"joint_pos": ANGLES, "ref_pos_xyz": PLACES, "ref_quat_xyzw": XYZW}
    motion = read(write_policy(tmp_path / "p.onnx", 4, 3, {"dof_names": '["a","b","c"]'}, tables))
    assert_is_the_motion(motion)
    assert (motion.poses_anchor, motion.joints) == (True, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("arrays", "is_in_scene_order"),
    [
        (ARRAYS, False),
        ({"root_pos": PLACES, "root_rot": XYZW, "dof_pos": ANGLES, "local_body_pos": None}, True),
        ({"qpos": np.hstack([PLACES, WXYZ, ANGLES])}, True),
        (
            {
                "joint_pos": np.hstack([PLACES, WXYZ, ANGLES]),
                "joint_vel": np.zeros((20, 9)),
                "body_pos_w": np.stack([0 * PLACES, PLACES], axis=1),
                "body_quat_w": np.stack([0 * WXYZ + [1, 0, 0, 0], WXYZ], axis=1),
                "joint_names": JOINTS,
                "body_names": ["world", "pelvis"],
            },
            False,
        ),
    ],
)
def test_each_shape_of_archive(tmp_path, arrays, is_in_scene_order):
    np.savez(file := tmp_path / "m.npz", fps=[30], **arrays)
    assert_is_the_motion(motion := read(file))
    assert (motion.fps, motion.is_in_scene_order) == (30, is_in_scene_order)


@pytest.mark.parametrize(
    ("content", "joints"),
    [
        (text(TABLE), []),
        ("\ufeff" + text(TABLE).replace("\n", "\r\n") + "\r\n", []),
        (text(TABLE, mark=" "), []),
        (text(TABLE, HEADER, "\t"), JOINTS),
        ("# " + text(TABLE, HEADER) + "# The end\n", JOINTS),
        (",".join(HEADER) + "\n" + text(TABLE, [*"mmm1111", "rad", "rad", "rad"]), JOINTS),
        ("Dance, take 2\n\n" + text(TABLE, HEADER).replace("\n", ",\n"), JOINTS),
        (text(TABLE, HEADER, ";").replace(".", ","), JOINTS),
        (text(TABLE, [*HEADER[:7], "dof_0", "dof_1", "dof_2"]), []),
        (text(np.hstack([FRAMES + 7, TABLE])), []),
        (text(np.hstack([FRAMES / 30, TABLE])), []),
        (text(np.hstack([FRAMES, TABLE]), ["", *map(str, range(10))]), []),
        (text(np.hstack([FRAMES, FRAMES / 30, TABLE]), ["Frame", "time (s)", *HEADER]), JOINTS),
        (
            text(np.hstack([PLACES, WXYZ, ANGLES]), [*"xyz", "qw", "qx", "qy", "qz", *JOINTS]),
            JOINTS,
        ),
    ],
)
def test_a_table_as_people_save_it(tmp_path, content, joints):
    (file := tmp_path / "m.csv").write_bytes(content.encode())
    assert_is_the_motion(motion := read(file, fps=30))
    assert motion.joints == joints


def test_only_a_time_column_gives_a_table_s_rate(tmp_path):
    (file := tmp_path / "m.csv").write_text(text(np.hstack([FRAMES / 60, TABLE]), ["t", *HEADER]))
    assert read(file).fps == 60
    file.write_text(text(TABLE))
    with pytest.raises(SetupError, match=r"motion\.fps"):
        read(file)


@pytest.mark.parametrize("step", [1, 1000 / 30, 1e9 / 30])
def test_a_time_column_in_another_unit_gives_no_rate(tmp_path, step):
    table = np.hstack([FRAMES * step, TABLE])
    (file := tmp_path / "m.csv").write_text(text(table, ["timestamp", *HEADER]))
    with pytest.raises(SetupError, match=r"motion\.fps"):
        read(file)
    assert_is_the_motion(read(file, fps=30))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (text(np.hstack([PLACES, WXYZ, ANGLES])), r"motion\.quaternion"),
        (text(np.hstack([PLACES, XYZW, np.degrees(ANGLES)])), "degrees"),
        (text(np.hstack([100 * PLACES, XYZW, ANGLES])), "metres"),
        (text(np.hstack([PLACES, 0 * PLACES, ANGLES, ANGLES])), "No quaternion"),
        (text(np.delete(np.hstack([FRAMES, TABLE]), 5, axis=0)), "evenly"),
        (text(TABLE) + "1,2,3\n", "Line 21 has 3 values"),
        (text(TABLE).replace("0.3,", ",", 1), "Line 1 has ''"),
        (text(TABLE).replace("0.3,", "nan,", 1), "Line 1 has 'nan'"),
        (text(TABLE).replace("\n", "\n#N/A", 1), "Line 2 has '#N/A"),
        (text(TABLE, HEADER[1:]), "9 names for 10 columns"),
        ("", "two rows"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(tmp_path, content, cause):
    (file := tmp_path / "m.csv").write_text(content)
    with pytest.raises(SetupError, match=cause):
        read(file, fps=30)


def test_a_stated_order_of_quaternions_counts_unless_the_robot_is_on_its_head(tmp_path):
    (file := tmp_path / "m.csv").write_text(text(np.hstack([PLACES, WXYZ, ANGLES])))
    assert_is_the_motion(read(file, fps=30, quaternion="wxyz"))
    with pytest.raises(SetupError, match=r"motion\.quaternion"):
        read(file, fps=30, quaternion="xyzw")


def test_a_part_of_a_motion_lies_between_the_nearest_frames(tmp_path):
    np.savez(file := tmp_path / "m.npz", fps=10, **ARRAYS)
    assert np.array_equal(read(file, between=["0s", 0.52]).joint_angles, ANGLES[:6])
    assert np.array_equal(read(file, between=["1.2s", 1000]).joint_angles, ANGLES[12:])
    with pytest.raises(SetupError, match="leaves nothing"):
        read(file, between=[5, 9])


def test_pickles_objects_and_damage_are_refused(tmp_path):
    file = tmp_path / "m.npz"
    np.savez(file, **ARRAYS, joint_names=np.array(JOINTS, object))
    with pytest.raises(SetupError, match=r"joint_names .* pickled"):
        read(file)
    with pytest.raises(SetupError, match="pickle is not opened"):
        read(file.rename(tmp_path / "m.pkl"))
    np.savez(file, **ARRAYS, object_pos_w=PLACES)
    with pytest.raises(SetupError, match="an object"):
        read(file)
    file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(SetupError, match="damaged"):
        read(file)


def test_too_many_frames_are_refused_in_each_format(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOTION_FRAMES", 19)
    np.savez(tmp_path / "m.npz", **ARRAYS)
    (tmp_path / "m.csv").write_text(text(TABLE) * 10)
    write_policy(tmp_path / "m.onnx", 4, 3, tables=ARRAYS)
    for suffix in ("npz", "csv", "onnx"):
        with pytest.raises(LimitError):
            read(tmp_path / f"m.{suffix}", fps=30)

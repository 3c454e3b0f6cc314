"""The commands name each task's failures, embedded and on a server, and videos draw each task."""

from contextlib import closing, suppress
from pathlib import Path

import mujoco
import numpy as np
import pytest
import yaml

import policyfuzz
from policyfuzz_services.domain.errors import UnavailableError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.jobs.replay import plots
from policyfuzz_services.jobs.triage.plots import ModePictures
from policyfuzz_services.metrics.queries.wire import RemoteQueries
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.reporting.subject_text import untested_section
from policyfuzz_services.robot import drawing
from policyfuzz_services.robot.tasks.tracking.motion import Motion
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.wiring.dashboard import folder_site
from policyfuzz_services.wiring.embedded import EmbeddedJobs
from tests.dashboard.support import Visitor
from tests.support.stack import Stack
from tests.support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

JUMP = slice(11, 21)
"""The frames in which the motion is 0.4 m up, where a quadruped that stands cannot follow."""
SHOVE = {"kind": "kick", "velocity_y": {"range": [-7, 7]}, "at": "0.4s"}
ENDINGS = {"too_far": "body.trunk.position[1] > 0.15"}


def jump():
    """Returns a motion of 0.8 s as rows of the base's position and quaternion, and the angles."""
    frames = np.tile([0, 0, 0.3, 1, 0, 0, 0, *[0, 0.75, -1.5] * 4], (41, 1))
    frames[JUMP, 2] += 0.4
    return frames


def write_setup(name, **robot):
    env = {"name": "quadruped", "horizon": "0.8s", "robot": robot, "disturbances": {"shove": SHOVE}}
    Path(name).write_text(yaml.safe_dump({"env": env, "force": True}))
    return name


def tracking_setup():
    np.savetxt("jump.csv", jump(), delimiter=",")
    motion = {"file": "jump.csv", "fps": 50, "quaternion": "wxyz"}
    return write_setup("jump.yaml", motion=motion, endings=ENDINGS, command={"forward": 0})


@pytest.mark.slow
def test_a_motion_with_two_endings_is_reported_by_its_names_and_times(cli, monkeypatch):
    monkeypatch.setattr(ModePictures, "add_clip", lambda *_: None)
    signoff = cli("signoff", tracking_setup(), "--tests=200", "--out=c", "--json").json
    estimate, finding = signoff["estimate"], " ".join(signoff["report"]["finding"])
    assert estimate["endings"] == ["fall", "too_far"] and all(estimate["ended"].values())
    lost = estimate["motion"]["failures"]["follows_motion"]
    assert lost["failed"] == [0, estimate["tests"], 0, 0]
    assert "weakest from 0.2 to 0.4 s" in finding and "weakest" in cli("show", "c").stdout
    modes = {mode.get("ending") or mode["requirement"] for mode in signoff["triage"]["modes"]}
    assert modes >= {"fall", "too_far", "follows_motion"}
    assert signoff["joints"]["episodes"] == signoff["spent"]["joints"]["episodes"]
    assert cli("signoff", "c", "--json").json["joints"] == signoff["joints"]

    tests = policyfuzz.Campaign("c").tests().to_pylist()
    far = [t["id"] for t in tests if t["extra_too_far_margin"] < 0 <= t["extra_fall_margin"]]
    drawn = []
    monkeypatch.setattr(plots, "_draw_panel", lambda axes, panel, _: drawn.extend(panel.lines))
    assert cli("replay", "c", far[0], "--plot=p.png", "--json").json["ended"] == {
        str(far[0]): ["too_far"]
    }
    assert "too_far_margin" in drawn and "fall_margin" not in drawn
    hottest = signoff["joints"]["hottest"]["joint"]
    cli("replay", "c", far[0], "--plot=p.png", f"--signal=joint.{hottest}.rms_torque")
    assert "rms_torque" in drawn
    count = sum(test["extra_too_far_margin"] < 0 for test in tests)
    assert f"too_far in {count} tests" in finding
    with folder_site(Path.cwd()) as site:
        visitor = Visitor(site)
        assert f"too_far in {count} tests" in visitor.read("/campaign/c")
        assert "Failures along the motion" in visitor.read("/rate/c")


def reaches_its_store(stack):
    """Whether the campaign service has connected to the store, which may have started after it."""
    with closing(Connection("campaign", stack.server)) as connection, suppress(UnavailableError):
        return RemoteQueries(connection).listing() == []


@pytest.mark.slow
def test_a_motion_and_the_lack_of_endings_travel_to_a_server(cli, tmp_path_factory):
    cli("run", tracking_setup(), "--tests=8", "--out=here")
    with Stack(tmp_path_factory.mktemp("stack"), workers=1) as stack:
        server = f"--server={stack.server}"
        until(lambda: reaches_its_store(stack))
        # First, so that the server can have the motion only from the copied campaign.
        assert cli("replay", "here", server, "--json").json["identical"] == 1
        cli("run", "jump.yaml", "--tests=8", "--out=there", server)
        study = ("--strategies=mdpfuzz", "--repeats=1", "--tests=4", "--out=study")
        cli("study", "jump.yaml", *study, server)
        cli("run", write_setup("up.yaml", task="get_up"), "--tests=8", "--out=up", server)
    Path("jump.csv").unlink()
    assert policyfuzz.Campaign("there").summary.digest == policyfuzz.Campaign("here").summary.digest
    for campaign in (
        Path("there"),
        *(file.parent for file in Path("study").rglob("manifest.json")),
    ):
        assert cli("replay", campaign, "--json").json["identical"] == 1
    assert CampaignDirectory(Path("up")).manifest.environment.robot.endings == []
    cli("estimate", "up", "--tests=8", "--at-most=0.01", "--junit=up.xml", status=1)
    assert "succeeds" in (junit := Path("up.xml").read_text()) and "crash rule" not in junit


@pytest.mark.slow
def test_a_hand_drops_its_object_and_is_not_tested_on_slopes(cli, robots):
    hand = robots / "leap_hand"
    setup = yaml.safe_load(
        (Path(__file__).parents[2] / "examples/robots/leap_hand.yaml").read_text()
    )
    knock = {"kind": "kick", "velocity_y": {"range": [4, 5]}, "at": "0s"}
    setup["env"] |= {"horizon": "0.4s", "disturbances": {"knock": knock}}
    Path("hand.yaml").write_text(yaml.safe_dump(setup))
    files = (f"--scene={hand / 'scene.xml'}", f"--agent={hand / 'policy.onnx'}")
    ran = cli("run", "hand.yaml", *files, "--tests=4", "--force", "--out=c")
    assert "drops the object: 4" in ran.stdout
    # A new agent is converted for the campaign's robot, whose scene is only in the campaign.
    with closing(EmbeddedJobs(CodeAccess(False), workers=1)) as host:
        assert host.describe(host.manifest("c").spec.env).robot.endings == ["drop"]
    untested = " ".join(untested_section(CampaignDirectory(Path("c")).manifest).blocks[0])
    assert "friction" in untested and "slopes" not in untested and "command" not in untested


def test_a_task_in_which_nothing_can_fail_passes_no_gate(local):
    for requirements, codes in (({}, ["nothing-can-fail"]), (None, ["succeeds-at-start"])):
        env = EnvironmentSpec(name="quadruped", robot={"task": "get_up"}, requirements=requirements)
        findings = local.simulation.environment(env).examine(afterwards=False)
        assert [f.notice.code for f in findings if f.notice and f.notice.is_blocking] == codes


class ShapesCanvas(drawing.Canvas):
    """Returns what is added to the scene in place of a picture, and so needs no OpenGL."""

    def draw(self, robot):
        shapes = mujoco.MjvScene(self.model, 400)
        robot.decorate(shapes)
        geoms = shapes.geoms[: shapes.ngeom]
        return {geom.objid: geom.pos.copy() for geom in geoms if 0 < geom.rgba[3] < 1}


def test_the_ghost_has_the_pose_of_the_robot_s_frame(local):
    frames = jump()
    motion = Motion(
        fps=None,
        base_positions=frames[:, :3] + [5, -2, 0],
        base_quaternions=frames[:, 3:7],
        joint_angles=frames[:, 7:],
    )
    stored = {"stored": local.metrics.put_policy(motion.to_bytes()), "start_frame": 8}
    env = EnvironmentSpec(name="quadruped", robot={"motion": stored, "start": {"noise": 1e-9}})
    robot = local.simulation.environment(env)._inner
    canvas = ShapesCanvas(robot.setup.scene.model)
    batch = robot._new_batch(Cases.of(np.zeros((1, 3))))
    with closing(drawing.DrawnRobot(batch, robot.frame, canvas)) as episode:
        first = episode.picture()
        assert len(first) > 8
        for geom, place in first.items():
            np.testing.assert_allclose(place, canvas.data.geom_xpos[geom], atol=1e-6)
        for rise in (0, 0, 0.4):
            episode.step(np.arange(1), np.zeros((1, 12)))
            for geom, place in episode.picture().items():
                np.testing.assert_allclose(place - first[geom], [0, 0, rise], atol=1e-6)

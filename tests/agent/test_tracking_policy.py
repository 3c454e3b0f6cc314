"""A graph that holds a motion: its time input, and the motion that the set-up follows."""

import numpy as np
import onnx
import pytest

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.services import PolicyStart
from tests.agent.pipelines import TERMS, assert_acts_as, stored_bundle, with_robot, write_graph
from tests.support.policies import act
from tests.support.services import rollout

FRAMES = 41
WEIGHTS = np.random.default_rng(0).normal(size=(5, 2)).astype("f4") / 100
TRACKING = {"task": "tracking", "decimation": 10, "observation": TERMS}
GROUPED = {"task": "tracking", "observation_groups": {"o": TERMS, "time_step": ["motion_frame"]}}


def angles(seconds, speed=1):
    return np.outer(np.sin(speed * 4 * seconds), [0.3, -0.2]).astype("f4")


def write_tracker(file, speed=1, uses_time=False):
    tables = {
        "joint_pos": angles(np.arange(FRAMES) / 50, speed),
        "body_pos_w": np.tile(np.float32([0, 0, 0.3]), (FRAMES, 1, 1)),
        "body_quat_w": np.tile(np.float32([1, 0, 0, 0]), (FRAMES, 1, 1)),
    }
    nodes = [
        ("Reshape", ["time_step", "flat"], "time", {}),
        ("Min", ["time", "last"], "bounded", {}),
        ("Cast", ["bounded"], "frame", {"to": onnx.TensorProto.INT64}),
        *(("Gather", [f"{name} table", "frame"], name, {}) for name in tables),
        ("MatMul", ["obs", "weights"], "seen", {}),
        ("Add", ["seen", "joint_pos" if uses_time else "seen"], "actions", {}),
    ]
    weights = {f"{name} table": table for name, table in tables.items()}
    weights |= {"weights": WEIGHTS, "flat": [-1], "last": np.float32(FRAMES - 1)}
    outputs = {"actions": [1, 2]} | {name: [1, *table.shape[1:]] for name, table in tables.items()}
    return write_graph(file, nodes, {"obs": [1, 5], "time_step": [1, 1]}, outputs, weights)


@pytest.fixture
def robot(prepare, tmp_path):
    def prepared(keys=TRACKING, uses_time=False, **agent):
        file = write_tracker(tmp_path / "dance.onnx", uses_time=uses_time)
        return with_robot(prepare, tmp_path, keys, source=file, **agent)

    return prepared


def test_a_time_input_that_the_action_ignores_is_pruned(robot):
    made = robot()
    assert not made.cautions
    graph = onnx.load_from_string(stored_bundle(made).graph).graph
    assert [value.name for value in [*graph.input, *graph.output]] == ["obs", "actions"]
    assert_acts_as(made, lambda: lambda observation: 2 * observation @ WEIGHTS)
    assert not robot(GROUPED).cautions


def test_a_time_input_that_the_action_needs_gets_the_motion_s_frame(robot, local):
    made = robot(TRACKING | {"motion": {"start_frame": 7}}, uses_time=True)
    assert not made.cautions
    cases = Cases.of(np.zeros((1, 1)))
    episode = rollout(local, made.spec.env, made.spec.agent, cases, trajectories="all")
    states, actions = episode.trajectories.states[:3, :5], episode.trajectories.actions[1:4]
    np.testing.assert_allclose(actions, states @ WEIGHTS + angles(np.arange(7, 10) / 50), atol=1e-6)


def test_noise_on_the_observation_does_not_shift_the_frame(robot, local):
    made = robot(uses_time=True)
    spaces = local.simulation.describe(made.spec.env).spaces
    start = PolicyStart(policy=made.spec.agent, spaces=spaces, seeds=np.zeros(2, np.uint64))
    seen = {"observation": np.zeros((2, 5), "f4"), "time_step": np.float32([[6.995], [7.005]])}
    np.testing.assert_allclose(act(local.agent.open(start), seen), angles(np.full(2, 7 / 50)))


def test_a_set_up_without_a_motion_is_refused(robot):
    with pytest.raises(SetupError, match="task: tracking"):
        robot({"observation": TERMS})


@pytest.mark.parametrize(
    ("speed", "seconds", "order", "differs"),
    [(1, 0.8, 1, False), (2, 0.8, 1, True), (1, 0.5, 1, True), (1, 0.8, -1, True)],
)
def test_a_motion_file_is_compared_with_the_policy_s_own(
    robot, tmp_path, speed, seconds, order, differs
):
    times = np.arange(round(seconds * 30) + 1) / 30
    poses = np.tile([0, 0, 0.3, 0, 0, 0, 1], (len(times), 1))
    # A CSV has the scene's order of joints, which here is the reverse of the policy's.
    table = np.hstack([poses, angles(times, speed)[:, ::-order]])
    np.savetxt(file := tmp_path / "dance.csv", table, delimiter=",")
    keys = TRACKING | {"motion": {"file": str(file), "fps": 30}}
    assert robot(keys).cautions == ({"motion-differs": "blocks-gate"} if differs else {})
    assert not robot(keys, ignore=["motion"]).cautions


@pytest.mark.parametrize(("speed", "codes"), [(1, []), (2, ["motion-differs"])])
def test_a_later_checkpoint_must_hold_the_stored_motion(robot, local, tmp_path, speed, codes):
    later = write_tracker(tmp_path / "later.onnx", speed)
    setup = Setup.of(None, {"env": "stored", "agent": later}, False)
    converted = setup.convert(setup.stated.agent, robot().spec.env, local.simulation.describe)
    assert [notice.code for notice in converted.notices] == codes

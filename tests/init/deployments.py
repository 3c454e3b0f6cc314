"""Writes deployment files into a test's folder, and runs the campaign files that init drafts."""

import json

import numpy as np

import policyfuzz
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.init.deployment import robot_draft
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.runtime.yaml_files import read_yaml
from tests.support.services import rollout


def write(file, document):
    """Saves YAML in which a text that begins with two exclamation marks is a tagged value."""
    text = json.dumps(document, default=lambda value: value.tolist())
    text = text.replace("-Infinity", "-.inf").replace("Infinity", ".inf")
    parts = enumerate(text.split('"'))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(p if p.startswith("!!") or i % 2 == 0 else f'"{p}"' for i, p in parts))
    return file


def drafted_keys(file, joints, joint_ids=None, scene="scene.xml"):
    """Returns the keys under `robot` as they are read back, and the keys that are guesses."""
    ids = joint_ids or list(range(len(joints)))
    info = RobotInfo.model_construct(joints=joints, joint_ids=ids, timestep=0.005)
    made = robot_draft(file, "brain:act", scene and file.parent / scene, lambda _: info)
    (out := file.with_name("campaign.yaml")).write_text(made.text(out))
    written = read_yaml(out)
    RobotSpec.parse(written["env"]["robot"], "robot")
    assert written.get("unconfirmed", {}) == made.guesses
    return written["env"]["robot"], set(made.guesses)


def play(local, file, steps, robot=(), disturbances=(), **options):
    """Runs init on a file, and returns the campaign file's keys and one episode's results."""
    policyfuzz.init(file, out := file.with_name("campaign.yaml"), **options)
    spec = Setup.of(out, {}, False).spec(local.metrics.put_policy, local.simulation.describe)
    keys = spec.env.robot.model_dump() | dict(robot)
    if "motion" in keys:
        keys["motion"]["start_frame"] = 0
    env = {"name": "robot", "horizon": steps, "robot": keys, "disturbances": dict(disturbances)}
    cases = Cases.of(np.zeros((1, 1)))
    return read_yaml(out), rollout(local, env, spec.agent, cases, trajectories="all")

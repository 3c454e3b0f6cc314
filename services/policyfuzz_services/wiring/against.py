"""Compares a campaign file's robot and agent with a script or a log, in this process."""

import hashlib
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import numpy as np

from policyfuzz_services.agent.conversion import convert as conversion
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.domain.spec import NO_POLICY, EnvironmentSpec, PolicySpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.robot import files as robot_files
from policyfuzz_services.robot.loading import load_robot
from policyfuzz_services.robot.scripts.comparison.compare import Agent, compare
from policyfuzz_services.robot.scripts.comparison.log import record_log
from policyfuzz_services.robot.scripts.comparison.recording import Recording, record_script
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import ROBOT, RobotSpec
from policyfuzz_services.runtime.user_code import CodeAccess


def check_against(
    setup: Setup, against: ScriptSpec | Path, progress: Callable[[str], None]
) -> list[Finding]:
    """Returns how a campaign file differs from a script or from a log. No episode of it is run."""
    progress("the file")
    declared = DeclaredRobot(setup)
    if isinstance(against, ScriptSpec):
        recording = record_script(against, declared.spec, progress, declared.robot.horizon)
    else:
        recording = record_log(against, declared.robot.robot)
    progress("the differences")
    return declared.compare(recording)


class DeclaredRobot:
    """The robot and the agent of a campaign file, loaded whether or not they fit each other."""

    def __init__(self, setup: Setup) -> None:
        """Reads the scene, any motion, and the keys that the agent's metadata supplies."""
        env, self._source = setup.stated.env, setup.stated.agent
        if env.name != ROBOT or not (env.robot and env.robot.scene):
            raise SetupError(
                "--against compares an adapter that a file declares, so it needs `name: robot` and "
                "robot.scene under `env`."
            )
        self._setup, self._files = setup, dict[str, bytes]()
        env = EnvironmentSpec(name=ROBOT, robot=robot_files.store_scene(env.robot, self._upload))
        located = conversion.LocatedPolicy()
        if self._source:
            located = conversion.locate_policy(self._source.source)
            env = conversion.apply_robot_metadata(env, self._source, located, self._describe)[0]
        assert env.robot
        self.spec = robot_files.store_motion(env.robot, located.path, self._upload)
        self.robot = self._build(self.spec)

    def compare(self, recording: Recording) -> list[Finding]:
        """Returns the findings of a comparison with a recording."""
        agent, source = None, self._source
        if source and source.source != NO_POLICY:
            env = EnvironmentSpec(name=ROBOT, robot=self.spec)
            policy = cache(partial(self._setup.policy, source, env, self._upload, self._describe))
            service = LocalAgent(self._files.__getitem__, self._setup.code)
            agent = Agent(source.source, partial(_act, service, policy))
        return compare(self.robot, recording, self._build, agent)

    def _upload(self, data: bytes) -> str:
        """Keeps a packed file, and returns its hash."""
        self._files[name := hashlib.sha256(data).hexdigest()] = data
        return name

    def _describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Returns the spaces and the other properties of a robot's environment."""
        return load_robot(env, self._code, self._files.__getitem__).info

    def _build(self, spec: RobotSpec) -> RobotSetup:
        """Sets a robot up on the file's scene and motion."""
        motion = self._files[spec.motion.stored] if spec.motion and spec.motion.stored else None
        stated = self._setup.stated.env
        env = EnvironmentSpec(
            name=ROBOT, robot=spec, horizon=stated.horizon, horizon_seconds=stated.horizon_seconds
        )
        return RobotSetup(env, spec, self._files[str(spec.stored_scene)], motion, self._code)

    @property
    def _code(self) -> CodeAccess:
        """The permission to run the functions that the file names."""
        return self._setup.code


def _act(
    service: LocalAgent, policy: Callable[[], PolicySpec], spaces: Spaces, inputs: Arrays
) -> Array:
    """Returns a policy's likeliest actions in one episode, whose inputs are given."""
    row, steps = np.zeros(1, np.int64), len(next(iter(inputs.values())))
    start = PolicyStart(policy=policy().replace(stochastic=False), spaces=spaces, seeds=row)
    with closing(service.open(start)) as session:
        return np.concatenate(
            [
                session.act(row, {name: v[step, None] for name, v in inputs.items()})
                for step in range(steps)
            ]
        )

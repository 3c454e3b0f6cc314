"""The environment `robot`: a policy on a MuJoCo scene, run as a sim2sim script would."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Environment, EnvironmentInfo, Episodes
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.input_space import SEED, InputSpace, Varying
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases, Trajectories
from policyfuzz_services.domain.robot import COMMANDS, RobotSpec
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.domain.times import horizon_in_steps
from policyfuzz_services.rollout.disturbances.physical import TERRAIN_KINDS
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.robot.episodes import RobotEpisodes, RobotSetup
from policyfuzz_services.simulation.environments.robot.model import RobotModel, per_joint
from policyfuzz_services.simulation.environments.robot.observations import ObservationTerms
from policyfuzz_services.simulation.environments.robot.physics import RobotPhysics
from policyfuzz_services.simulation.environments.robot.requirements import DefaultRequirements
from policyfuzz_services.simulation.environments.robot.scene import compile_scene
from policyfuzz_services.simulation.environments.robot.signals import ContactCounters
from policyfuzz_services.simulation.environments.robot.state import RobotState
from policyfuzz_services.simulation.environments.robot.terrain import buried_tile_notices

_DEFAULT_HORIZON_SECONDS = 6.0


class RobotEnvironment(Environment):
    """A legged robot in a MuJoCo scene. The input is the command, and a crash is a fall."""

    _window: Any = None

    def __init__(
        self, spec: EnvironmentSpec, robot: RobotSpec, packed: bytes, code: CodeAccess
    ) -> None:
        """Compiles the scene, and builds the robot's observation, actions and requirements."""
        for key in ("arguments", "inputs", "crash", "wrappers", "descriptor", "step_seconds"):
            if getattr(spec, key):
                raise SetupError(
                    f"A robot takes no env.{key}; vary it with robot.command and disturbances, "
                    "and judge it with requirements."
                )
        if not robot.action_scale:
            raise SetupError("Give robot.action_scale, by which an action moves a joint's target.")
        declared = [*spec.signals.values(), *(spec.requirements or {}).values()]
        formulas = " ".join(filter(None, declared))
        kinds = {disturbance.kind for disturbance in spec.disturbances.values()}
        has_terrain, has_slope = not kinds.isdisjoint(TERRAIN_KINDS), "slope" in kinds
        reads_slip = "foot_slip" in formulas
        scene = compile_scene(packed, has_terrain, reads_slip, 0, has_slope)
        model = RobotModel(scene.model, robot, scene.added_actuators)
        seconds = spec.horizon_seconds or _DEFAULT_HORIZON_SECONDS
        horizon = spec.horizon or horizon_in_steps(seconds, model.step_seconds)
        defaults = DefaultRequirements(model, robot, spec.replace(horizon=horizon))
        if counters := ContactCounters(model, defaults.formulas):
            # Only the robot in its start pose shows which geoms are feet, and so what to count.
            scene = compile_scene(packed, has_terrain, reads_slip, len(counters), has_slope)
            model = RobotModel(scene.model, robot, scene.added_actuators)
            counters.attach(model.model)
        model.notices += defaults.notices
        if has_terrain:
            model.notices += buried_tile_notices(model.ground, model.stance)
        terms, count = ObservationTerms(robot, code, _example_state(model)), len(model.joints)
        self._command = {name: robot.command.get(name, 0.0) for name in COMMANDS}
        self._varying = {k: v for k, v in self._command.items() if isinstance(v, Varying)}
        offsets = robot.action_offset or np.where(model.wheels, 0, model.default_pose).tolist()
        target_bounds = zip(*robot.target_clip, strict=True)
        self.step_seconds, self.substeps = model.step_seconds, model.decimation
        self.setup = setup = RobotSetup(
            robot=model,
            terms=terms,
            scene=scene,
            horizon=horizon,
            action_offset=per_joint(offsets, count, "action_offset"),
            action_scale=per_joint(robot.action_scale, count, "action_scale"),
            target_bounds=[per_joint(side, count, "target_clip") for side in target_bounds],
            start_noise=robot.start.noise,
            reads_sensors="sensor" in formulas
            or any(t.name or t.function for t in robot.observation),
            counters=counters,
        )
        self.code = list(terms.functions.values())
        self.observation_groups = terms.groups
        self.action_groups = {name: [index] for index, name in enumerate(model.names)}
        self.sensed = _make_spaces(len(terms.names), count, robot.action_clip)
        self.info = _make_info(setup, robot, self._varying).replace(
            requirements=defaults.requirements, signals=defaults.signals
        )

    def start(self, cases: Cases) -> Episodes:
        """Starts one robot for each case, with no change to its physics."""
        return self.start_with_physics(cases, lambda _: None)

    def start_with_physics(
        self, cases: Cases, prepare: Callable[[Physics], None], drawn: bool = False
    ) -> RobotEpisodes:
        """Sets each robot's command, hands its physics to `prepare`, and resets the batch."""
        coordinates = dict(zip(self._varying, cases.inputs.T.tolist(), strict=False))
        commands = np.zeros((len(cases), len(COMMANDS)))
        for column, (name, command) in enumerate(self._command.items()):
            if isinstance(command, Varying):
                commands[:, column] = list(map(command.value, coordinates[name]))
            else:
                commands[:, column] = command
        seeds = cases.env_seeds if self._varying else cases.inputs[:, 0]
        robots: RobotEpisodes
        if drawn:
            from policyfuzz_services.simulation.environments.robot.drawing import DrawnRobot

            robots = DrawnRobot(self.setup, commands, seeds, self._window)
        else:
            robots = RobotEpisodes(self.setup, commands, seeds)
        for row in range(len(cases)):
            prepare(RobotPhysics(robots, row))
        robots.reset()
        return robots

    @contextmanager
    def on_screen(self) -> Iterator[None]:
        """Keeps MuJoCo's viewer open for the episodes that are drawn within the block."""
        from policyfuzz_services.simulation.environments.robot.drawing import WindowCanvas

        with closing(WindowCanvas(self.setup.scene.model)) as self._window:
            yield
        self._window = None

    def margins(self, trajectories: Trajectories, returns: Array, extras: Arrays) -> Array:
        """Returns how far each episode stayed from a fall."""
        return extras["fall_margin"]

    def examine(self, afterwards: bool) -> list[Finding]:
        """Returns the notices about the robot's set-up as findings; none `afterwards`."""
        return [] if afterwards else [Finding.of("robot", n) for n in self.setup.robot.notices]

    @property
    def frames_per_second(self) -> float:
        return float(1 / self.setup.robot.step_seconds)


def _example_state(robot: RobotModel) -> RobotState:
    """Returns the state of one robot at its start, which serves to find the terms' sizes."""
    return RobotState(
        robot=robot,
        time=np.zeros(1),
        qpos=robot.start_qpos[None],
        qvel=robot.start.qvel[None],
        sensordata=np.zeros((1, robot.model.nsensordata)),
        down=np.array([[0.0, 0.0, -1.0]]),
        height=np.array([robot.standing_height]),
        level=None,
        command=np.zeros((1, len(COMMANDS))),
        last_action=np.zeros((1, len(robot.joints))),
    )


def _make_spaces(size: int, joints: int, clip: list[float]) -> Spaces:
    """Returns the spaces of `size` observed values and an action within `clip` for each joint."""
    box, (low, high) = partial(TensorSpec, kind="box", dtype="float32"), clip or (-np.inf, np.inf)
    observation = box(name=OBSERVATION, shape=(size,), low=[-np.inf], high=[np.inf])
    action = box(name="action", shape=(joints,), low=[low], high=[high])
    return Spaces(observations=[observation], action=action)


def _make_info(setup: RobotSetup, robot: RobotSpec, varying: dict[str, Varying]) -> EnvironmentInfo:
    """Returns the description of a robot's environment, whose inputs are the commands that vary."""
    model, names = setup.robot, setup.terms.names[: limits.STATE_SIZE]
    coordinates = [
        command.coordinate(f"command.{name}").replace(role="circumstance")
        for name, command in varying.items()
    ]
    return EnvironmentInfo(
        input_space=InputSpace(coordinates=coordinates or [SEED]),
        spaces=_make_spaces(len(setup.terms.layout.ages), len(model.joints), robot.action_clip),
        horizon=setup.horizon,
        state_size=len(names),
        state_low=[-np.inf] * len(names),
        state_high=[np.inf] * len(names),
        descriptor_size=2 * len(names),
        extras=["distance", "fell", "fall_margin"],
        parallel_episodes=256,
        nominal_rate=10_000 / setup.horizon,
        state_names=names,
        robot=model.describe(setup.terms.sizes),
    )

"""The environment `robot`: a policy on a MuJoCo scene, run as a sim2sim script would."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Environment, EnvironmentInfo, Episodes, RobotInfo
from policyfuzz_services.domain.errors import EpisodeError, SetupError, suggest
from policyfuzz_services.domain.input_space import SEED, InputSpace, Varying
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases, Trajectories
from policyfuzz_services.domain.sensors import Sensors
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.robot.batch import RobotBatch
from policyfuzz_services.robot.episodes import RobotEpisodes, extra_names
from policyfuzz_services.robot.notices import COMMAND_UNJUDGED, NO_COMMAND_JUDGED, SUCCEEDS_AT_START
from policyfuzz_services.robot.physics.disturbances import RobotPhysics
from policyfuzz_services.robot.sensors.simulated import RobotSensors
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms.commands import commands_read, has_speed_commands
from policyfuzz_services.robot.terms.endings import FALLEN_HEIGHT_SHARE, ending_margin_name
from policyfuzz_services.robot.terms.frames import ObservationFrame
from policyfuzz_services.robot.values import largest_magnitude
from policyfuzz_services.runtime.user_code import CodeAccess

# About what a physics step costs for each driven joint.
_SECONDS_PER_JOINT = 2e-6
_SAMPLED_STARTS, _MOST_SUCCESSFUL_STARTS = 32, 0.5


def refuse_gymnasium_keys(env: EnvironmentSpec) -> None:
    """Raises `SetupError` for a key of the environment that no robot takes."""
    for key in ("arguments", "inputs", "crash", "wrappers", "descriptor", "step_seconds"):
        if getattr(env, key):
            raise SetupError(
                f"A robot takes no env.{key}; vary it with robot.command, robot.start and "
                "disturbances, and judge it with robot.endings and requirements."
            )


class RobotEnvironment(Environment):
    """A robot in a MuJoCo scene. The input sets up its task, and a crash is one of its endings."""

    ends_are_final = False
    _batch_class: type[RobotBatch] = RobotBatch
    _window: Any = None

    def __init__(
        self,
        env: EnvironmentSpec,
        spec: RobotSpec,
        scene: bytes,
        code: CodeAccess,
        motion: bytes | None = None,
    ) -> None:
        """Sets the robot up from its packed scene and motion, and tries out its terms."""
        refuse_gymnasium_keys(env)
        self._prepare(RobotSetup(env, spec, scene, motion, code), env)

    def _prepare(self, setup: RobotSetup, env: EnvironmentSpec) -> None:
        """Tries the set-up on one robot, and describes the environment."""
        self.setup = setup
        self._varying = {k: v for k, v in setup.amounts.items() if isinstance(v, Varying)}
        coordinates = [
            v.coordinate(k).replace(role="circumstance") for k, v in self._varying.items()
        ]
        space = InputSpace(coordinates=coordinates or [SEED])
        example = Cases.of(space.sample(1, np.random.default_rng(0)))
        with closing(self._new_batch(example)) as trial:
            state = trial.reset()
            self.frame = frame = self._make_frame(state)
            self._notices = [*setup.notices, *self._try_terms(state)]
        robot = setup.robot
        self.step_seconds, self.substeps = robot.step_seconds, robot.decimation
        self.code = list(setup.functions.values())
        self.observation_groups = frame.groups
        self.action_groups = {name: [index] for index, name in enumerate(robot.names)}
        self.plotted_signals = setup.task.plotted_signals(list(setup.endings))
        self.sensed = self._make_spaces({OBSERVATION: (len(frame.names),)})
        self.sensors = self._make_sensors(partial(self._new_batch, example))
        self.info = self._describe(space)

    def start(self, cases: Cases) -> Episodes:
        """Starts one robot for each case, with no change to its physics."""
        return self._new_episodes(self._new_batch(cases), drawn=False)

    def start_with_physics(
        self, cases: Cases, prepare: Callable[[Physics], None], drawn: bool = False
    ) -> RobotEpisodes:
        """Hands the physics of all the robots to `prepare`, and then resets the batch."""
        batch = self._new_batch(cases)
        prepare(RobotPhysics(batch, np.arange(len(cases))))
        return self._new_episodes(batch, drawn)

    @contextmanager
    def on_screen(self) -> Iterator[None]:
        """Keeps MuJoCo's viewer open for the episodes that are drawn within the block."""
        from policyfuzz_services.robot.drawing import WindowCanvas

        with closing(WindowCanvas(self.setup.scene.model)) as self._window:
            yield
        self._window = None

    def margins(self, trajectories: Trajectories, returns: Array, extras: Arrays) -> Array | None:
        """Returns how far each episode stayed from all endings; None if there are none."""
        margins = [extras[ending_margin_name(name)] for name in self.setup.endings]
        return np.min(margins, axis=0) if margins else None

    def examine(self, afterwards: bool) -> list[Finding]:
        """Returns the notices about the robot's set-up as findings; none `afterwards`."""
        notices = [] if afterwards else [*self._notices, *self._success_notices()]
        return [Finding.of("robot", notice) for notice in notices]

    @property
    def frames_per_second(self) -> float:
        return float(1 / self.setup.robot.step_seconds)

    def _make_frame(self, example: RobotState) -> ObservationFrame:
        """Returns the object that reads observations, given the state of one robot."""
        return ObservationFrame(self.setup.spec, example)

    def _make_sensors(self, new_batch: Callable[[], RobotBatch]) -> Sensors:
        """Returns what the observation measures. `new_batch` makes one robot for trials."""
        return RobotSensors(self.setup, self.frame, new_batch)

    def _new_episodes(self, batch: RobotBatch, drawn: bool) -> RobotEpisodes:
        """Resets a batch, and returns its episodes."""
        if not drawn:
            return RobotEpisodes(batch, self.frame)
        from policyfuzz_services.robot.drawing import DrawnRobot

        return DrawnRobot(batch, self.frame, self._window)

    def _new_batch(self, cases: Cases) -> RobotBatch:
        """Returns a batch that has each case's commands and start, and is not yet reset."""
        stored, amounts = dict(zip(self._varying, cases.inputs.T.tolist(), strict=False)), {}
        for name, amount in self.setup.amounts.items():
            if isinstance(amount, Varying):
                amounts[name] = np.array(list(map(amount.value, stored[name])), np.float64)
            else:
                amounts[name] = np.full(len(cases), amount, np.float64)
        seeds = cases.env_seeds if self._varying else cases.inputs[:, 0]
        return self._batch_class(self.setup, amounts, seeds)

    def _try_terms(self, state: RobotState) -> list[Notice]:
        """Computes what the observation has not, and returns the notices about the commands.

        A command that the policy is never told is refused, since it is most likely misspelt.
        """
        setup, spec = self.setup, self.setup.spec
        others = [name for name in setup.command_names if name not in SPEED_COMMANDS]
        for name in others:
            if name not in state.batch.commands.names_read and not setup.functions:
                raise SetupError(
                    f"No term observes the command {name!r}; add {{term: command, names: "
                    f"[{name}]}} to the observation. If it is a speed, "
                    f"{suggest(name, SPEED_COMMANDS)}"
                )
        conditions = [*filter(None, spec.endings.values()), *filter(None, [setup.task.success])]
        for condition in conditions:
            setup.expressions.margin(condition, state)
        for text in spec.quantities.values():
            setup.expressions.evaluate(text, state)
        verdicts = [*setup.requirements.in_force.values(), *filter(None, spec.endings.values())]
        definitions = {
            **spec.quantities,
            **setup.named_signals,
            "success": setup.task.success or "",
        }
        judged = commands_read(verdicts, definitions)
        # Only locomotion has a default requirement on the speeds.
        is_walking = spec.task_name == "locomotion"
        given = [name for name, amount in spec.command.items() if largest_magnitude(amount)]
        unjudged = [name for name in (others if is_walking else given) if name not in judged]
        if not unjudged:
            return []
        has_other_aim = has_speed_commands(spec) or not is_walking
        is_blind = unjudged == others and not has_other_aim
        return [(NO_COMMAND_JUDGED if is_blind else COMMAND_UNJUDGED)(commands=unjudged)]

    def _success_notices(self) -> list[Notice]:
        """Returns a notice if most episodes start where the success already holds."""
        setup, success = self.setup, self.setup.task.success
        if not (success and setup.requirements.is_default("succeeds")):
            return []
        count = min(_SAMPLED_STARTS, self.info.parallel_episodes)
        inputs = self.info.input_space.sample(count, np.random.default_rng(0))
        cases = Cases.of(inputs, np.arange(count))
        # A start that cannot be judged is reported as the error of its own episode.
        with suppress(EpisodeError), closing(self._new_batch(cases)) as batch:
            share = float((setup.expressions.margin(success, batch.reset()) > 0).mean())
            if share > _MOST_SUCCESSFUL_STARTS:
                return [SUCCEEDS_AT_START(success=success, share=share)]
        return []

    def _make_spaces(self, shapes: Mapping[str, tuple[int, ...]]) -> Spaces:
        """Returns the spaces of observations of these shapes, and of the clipped action."""
        box = partial(TensorSpec, kind="box", dtype="float32")
        low, high = self.setup.spec.action_clip or (-np.inf, np.inf)
        observations = [
            box(name=n, shape=s, low=[-np.inf], high=[np.inf]) for n, s in shapes.items()
        ]
        action = box(name="action", shape=(len(self.setup.robot.joints),), low=[low], high=[high])
        return Spaces(observations=observations, action=action)

    def _describe(self, space: InputSpace) -> EnvironmentInfo:
        """Returns the description of this environment, which is stored with a campaign."""
        setup, robot, names = self.setup, self.setup.robot, self.frame.names[: limits.STATE_SIZE]
        stands = robot.base.can_fall
        return EnvironmentInfo(
            input_space=space,
            spaces=self._make_spaces(self.frame.input_shapes),
            horizon=setup.horizon,
            state_size=len(names),
            state_low=[-np.inf] * len(names),
            state_high=[np.inf] * len(names),
            descriptor_size=2 * len(names),
            extras=extra_names(setup),
            parallel_episodes=max(256, setup.task.efficient_batch_size),
            nominal_rate=10_000 / setup.horizon,
            efficient_batch_size=setup.task.efficient_batch_size,
            step_cost=_SECONDS_PER_JOINT * len(robot.joints) * robot.decimation,
            independent_episodes=True,
            state_names=names,
            requirements=setup.requirements.requirements,
            signals=setup.requirements.signals,
            robot=RobotInfo(
                joints=robot.names,
                joint_ids=robot.joints.tolist(),
                actuator_ids=robot.motors.tolist(),
                depths=robot.joint_depths(),
                term_sizes=self.frame.term_sizes,
                decimation=robot.decimation,
                timestep=robot.model.opt.timestep,
                fallen_height=FALLEN_HEIGHT_SHARE * robot.stance.height if stands else 0,
                is_flat=not stands or robot.ground.is_planes,
                task=setup.spec.task_name,
                endings=list(setup.endings),
                motion_steps=setup.task.motion_steps,
                trunk_bodies=robot.trunk_bodies(),
                torque_limits=np.nan_to_num(robot.torque_limits, posinf=0).tolist(),
                continuous_torques=np.nan_to_num(setup.continuous_torques, posinf=0).tolist(),
            ),
        )

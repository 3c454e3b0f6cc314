"""All that the episodes of one robot share: its model, its task and its terms."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.formulas.syntax import KEYWORDS
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.times import horizon_in_steps
from policyfuzz_services.physics.mujoco_contacts import ContactFriction
from policyfuzz_services.physics.mujoco_soft_ground import SoftGround
from policyfuzz_services.robot.notices import NOTHING_CAN_FAIL
from policyfuzz_services.robot.physics.kinds import needs_terrain
from policyfuzz_services.robot.scene.compiling import compile_scene
from policyfuzz_services.robot.scene.contacts import ContactCounters
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.scene.stability import settle_stepping
from policyfuzz_services.robot.scene.starts import StartOffsets
from policyfuzz_services.robot.scene.terrain import buried_tile_notices
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.tasks.registry import TASKS
from policyfuzz_services.robot.terms.commands import command_amounts, command_names
from policyfuzz_services.robot.terms.endings import Ending, ending_margin_name
from policyfuzz_services.robot.terms.expression_names import reserved_names
from policyfuzz_services.robot.terms.expressions import Expressions
from policyfuzz_services.robot.terms.joints import continuous_torques
from policyfuzz_services.robot.terms.links import Links
from policyfuzz_services.robot.terms.registry import SIGNALS
from policyfuzz_services.rollout.requirements import BUILT_IN_SIGNALS
from policyfuzz_services.runtime.user_code import CodeAccess

SignalReader = Callable[[RobotState], Array]
_SCENE_PARTS = ("body", "site", "joint")
_AIR_TIME = re.compile(r"(?<![\w.])air_time")


class RobotSetup:
    """One robot's compiled scene, its task, its endings and its default requirements."""

    robot: RobotModel

    def __init__(
        self,
        env: EnvironmentSpec,
        spec: RobotSpec,
        scene: bytes,
        motion: bytes | None,
        code: CodeAccess,
    ) -> None:
        """Compiles the packed scene with what the spec needs in it, and sets the task up on it."""
        self._read_keys(env, spec, code)
        kinds = {disturbance.kind for disturbance in env.disturbances.values()}
        has_terrain, has_slope = needs_terrain(kinds, spec), "slope" in kinds
        reads_slip = any("foot_slip" in text for text in self.texts)
        reads_impacts = any("impact_" in text for text in self.texts)

        def build(counters: int) -> None:
            """Compiles the scene with so many contact counters, and sets up the model and task."""
            self.scene = compile_scene(
                scene,
                spec,
                has_terrain,
                reads_slip,
                counters,
                has_slope,
                with_lag="motor_lag" in kinds,
                with_forces=reads_impacts,
            )
            self.robot = RobotModel(self.scene.model, spec, self.scene.added_actuators)
            self.robot.notices += [
                *self.scene.notices,
                *settle_stepping(self.scene, self.robot, spec),
            ]
            self.task = TASKS[spec.task_name](spec, self.robot, motion)

        build(counters=0)
        self._plan_requirements(env)
        counted = [_AIR_TIME.sub("ground_contacts", text) for text in (*self.texts, *self.formulas)]
        self.counters = ContactCounters(self.robot, counted)
        if self.counters:
            # Only the robot in its start pose shows which geoms are feet, and so what to count.
            build(len(self.counters))
            self.counters.attach(self.robot.model)
        self._plan_episodes()

    def _read_keys(self, env: EnvironmentSpec, spec: RobotSpec, code: CodeAccess) -> None:
        """Keeps what follows from the keys alone."""
        self.spec, self.expressions = spec, Expressions(spec.quantities)
        self.functions = {t.function: code.load(t.function) for t in spec.terms if t.function}
        self.signal_names = SIGNALS.names()
        self.command_names = command_names(spec)
        self.has_torque_curve = any(d.kind == "torque_speed" for d in env.disturbances.values())
        self.texts = _expression_texts(env, spec)
        """Every formula and expression that the user has declared."""
        self.sees_substeps = not env.script
        self.substep_fields: dict[str, None] = {}
        """The fields that signals read at every physics step."""

    def _plan_requirements(self, env: EnvironmentSpec) -> None:
        """Settles the horizon and the default requirements, once there is a task."""
        seconds = env.horizon_seconds or self.task.default_seconds
        self.horizon = env.horizon or horizon_in_steps(seconds, self.robot.step_seconds)
        self.requirements = self.task.requirements(env.replace(horizon=self.horizon))
        self.named_signals = env.signals
        self.formulas = [*env.signals.values(), *self.requirements.in_force.values()]
        """The formulas of all the signals and requirements that are in force."""

    def _plan_episodes(self) -> None:
        """Collects what starts an episode, what ends it and what can be read in it."""
        spec = self.spec
        self.links = Links(self.robot)
        self.continuous_torques = continuous_torques(spec, self.robot)
        """The continuous rating of each of the policy's joints; infinite where none is stated."""
        self.starts = StartOffsets(self.robot, spec.start)
        self.amounts = command_amounts(spec) | self.starts.amounts | self.task.amounts
        """The numbers that set an episode up, fixed or varying, by their coordinates' names."""
        self.endings = self._collect_endings()
        self._readers = self._collect_readers()
        self.notices = [*self.robot.notices, *self.task.notices, *self.requirements.notices]
        if not (self.endings or self.requirements.in_force):
            self.notices.append(NOTHING_CAN_FAIL())
        if self.scene.has_terrain:
            self.notices += buried_tile_notices(self.robot.ground, self.robot.stance)

    @cached_property
    def friction(self) -> ContactFriction:
        """The object that reads and changes the friction of the scene's contacts."""
        robot = self.robot
        floor = robot.stance.floor if robot.base.can_fall else None
        return ContactFriction(robot.model, robot.standing, floor, robot.object)

    @cached_property
    def soft_ground(self) -> SoftGround:
        """The object that measures how deep the standing robot sinks."""
        robot = self.robot
        if not robot.base.can_fall or self.spec.task_name == "manipulation":
            raise SetupError("The robot does not stand on the ground, so it would do nothing.")
        return SoftGround(robot.model, robot.standing.qpos, robot.base.body)

    @property
    def readable_names(self) -> list[str]:
        """The first words of the signals that `signal_reader` knows."""
        return [*self.signal_names, *self._readers, *self.spec.quantities, *_SCENE_PARTS]

    def signal_reader(self, path: Sequence[int | str]) -> SignalReader:
        """Returns the function that computes a signal, which a formula names by `path`."""
        name = str(path[0])
        if name in self.spec.quantities or name in _SCENE_PARTS:
            return partial(self._one_number, name + "".join(f"[{key!r}]" for key in path[1:]))
        if len(path) > 1:
            raise SetupError(f"{name} is one number, and takes no index.")
        return self._readers.get(name) or SIGNALS.find(name).function

    def _one_number(self, text: str, state: RobotState) -> Array:
        """Returns the value of an expression that should be one number in each episode."""
        values = self.expressions.evaluate(text, state).reshape(len(state.rows), -1)
        if values.shape[1] != 1:
            raise SetupError(
                f"A signal is one number, but this has {values.shape[1]}; add an index."
            )
        return values[:, 0]

    def _collect_endings(self) -> dict[str, Ending]:
        """Returns the task's endings, as changed by those that the spec declares."""
        endings = self.task.endings()
        for name, condition in self.spec.endings.items():
            if condition is not None:
                endings[name] = partial(self._ending_margin, condition)
            elif endings.pop(name, None) is None:
                known = self.task.endings()
                advice = suggest(name, known) if known else "it has none."
                raise SetupError(f"The task has no ending {name!r} to turn off; {advice}")
        return endings

    def _ending_margin(self, condition: str, state: RobotState) -> Array:
        """Returns how far each episode is from a condition; below zero if it holds."""
        return -self.expressions.margin(condition, state)

    def _collect_readers(self) -> dict[str, SignalReader]:
        """Returns the signals that come from this spec: its commands, endings and success."""
        readers = {ending_margin_name(name): ending for name, ending in self.endings.items()}
        for name in self.command_names:
            readers[f"{name}_command"] = partial(_read_command, name)
        if self.task.success:
            readers["success"] = partial(self.expressions.margin, self.task.success)
        taken = {*reserved_names(), *self.signal_names, *readers, *BUILT_IN_SIGNALS, *KEYWORDS}
        if clashes := taken & self.spec.quantities.keys():
            raise SetupError(f"The quantity {min(clashes)!r} has a name that is taken; rename it.")
        return readers


def _read_command(name: str, state: RobotState) -> Array:
    """Returns one command of each episode."""
    return state.commands([name])[:, 0]


def _expression_texts(env: EnvironmentSpec, spec: RobotSpec) -> list[str]:
    """Returns every formula and expression that a spec declares."""
    texts = [*env.signals.values(), *(env.requirements or {}).values(), spec.success]
    texts += [*spec.quantities.values(), *spec.endings.values()]
    texts += [term.parameters["expression"] for term in spec.terms if term.term == "expression"]
    return list(filter(None, texts))

"""An environment with the disturbances, signals and requirements that its spec declares."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import (
    Environment,
    EnvironmentInfo,
    Episodes,
    Step,
    Substeps,
    draw_replay,
)
from policyfuzz_services.domain.errors import CannotDrawError, LimitError, SetupError, suggest
from policyfuzz_services.domain.failures import requirement_extras
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.syntax import KEYWORDS, format_signal_path
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.notices.environments import (
    SLOPE_UNSEEN,
    STEP_TIME_ASSUMED,
    WINDOW_CUT,
)
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.randomness import splitmix64
from policyfuzz_services.domain.records import Cases, Outcome, Trajectories
from policyfuzz_services.domain.spaces import idle_action
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.physics.simulators import Simulators
from policyfuzz_services.rollout.captions import Captions
from policyfuzz_services.rollout.disturbances.base import BatchContext, Disturbance
from policyfuzz_services.rollout.disturbances.notices import late_start_notices, overlap_notices
from policyfuzz_services.rollout.disturbances.physical import Slope
from policyfuzz_services.rollout.disturbances.sequences import Schedule
from policyfuzz_services.rollout.observation_names import observation_names
from policyfuzz_services.rollout.pipeline import CrashRuleStage, Pipeline, Stage
from policyfuzz_services.rollout.requirements import (
    BUILT_IN_SIGNALS,
    RequirementsStage,
    SignalRecorder,
    recorded_paths,
)

_START_TRIES = 1_000


class Scenario(Environment):
    """Wraps an environment, and adds the disturbances and requirements that its spec declares.

    The input is the inner environment's, followed by the coordinates of the disturbances.
    """

    def __init__(self, inner: Environment, spec: EnvironmentSpec) -> None:
        """Tries out the spec's declarations, and adds them to the environment's description."""
        self._inner, self.code = inner, inner.code
        self._declared = declared = _Declarations(inner, spec)
        self._disabled: Sequence[str] = ()
        names, requirements = list(spec.disturbances), declared.requirements
        events = declared.schedule.events
        changes_physics = any(event.declared.kind.needs_physics for event in events)
        reads_physics = any(p[0] not in (*BUILT_IN_SIGNALS, *names) for p in requirements.paths)
        # A robot's physics costs nothing to hand over, and a drift of its heading needs it.
        self._uses_physics = changes_physics or reads_physics or inner.info.robot is not None
        declared.try_out()
        added = declared.schedule.coordinates
        inner_space = inner.info.input_space
        # The environment seed then takes its place, so that a mutant keeps its parent's reset.
        self._drops_seed = bool(added) and [c.kind for c in inner_space.coordinates] == ["seed"]
        kept = [] if self._drops_seed else inner_space.coordinates
        self._inner_dim = len(kept)
        extras = requirement_extras(requirements.conjuncts)
        self.info = inner.info.replace(
            input_space=_join_coordinates(kept, added) if added else inner_space,
            extras=[*inner.info.extras, *extras],
            low_return=None if extras else inner.info.low_return,
            step_seconds=declared.clock.known,
            requirements={name: formula.text for name, formula in requirements.formulas.items()},
            signals={name: formula.text for name, formula in requirements.signals.items()},
            recorded_signals=list(map(format_signal_path, recorded_paths(requirements, names))),
        )

    def start(self, cases: Cases) -> Episodes:
        """Starts the inner episodes behind the disturbances, crash rule and requirements."""
        context, disturbances = self._start_disturbances(cases)
        requirements = self._declared.requirements
        recorder = SignalRecorder(requirements, context, disturbances)
        stages: list[Stage] = [context, recorder, *disturbances.values()]
        interrupted = np.full(len(cases), not self._inner.ends_are_final)
        if rules := self._inner.rules:
            stages.append(crash_rule := CrashRuleStage(rules, len(cases)))
            interrupted = crash_rule.interrupted
        if requirements.formulas:
            stages.append(RequirementsStage(recorder, interrupted))
        if self._uses_physics:
            prepare = functools.partial(_prepare_physics, context, disturbances)
            simulator = self._inner.start_with_physics(self._inner_cases(cases), prepare)
        else:
            simulator = self._inner.start(self._inner_cases(cases))
        context.substeps = simulator.substeps
        simulator.rehearsal = functools.partial(self._rehearse, cases)
        return Pipeline(simulator, stages)

    def without(self, disturbances: Sequence[str]) -> Environment:
        """Returns a copy in which the named disturbances never act."""
        calmer = copy.copy(self)
        calmer._disabled = disturbances
        return calmer

    @property
    def samples_its_space(self) -> bool:
        """Whether the wrapped environment draws its inputs from the input space alone."""
        return self._inner.samples_its_space

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Draws `count` random inputs: the wrapped environment's, then the disturbances'."""
        if self.samples_its_space:
            return super().sample(count, rng)
        inner_inputs = self._inner.sample(count, rng)[:, : self._inner_dim]
        added = self.info.input_space.coordinates[self._inner_dim :]
        if not added:
            return inner_inputs
        return np.hstack([inner_inputs, InputSpace(coordinates=added).sample(count, rng)])

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        """Returns the wrapped environment's behaviour descriptor for each episode."""
        return self._inner.describe_behaviour(trajectories)

    def margins(self, trajectories: Trajectories, returns: Array, extras: Arrays) -> Array | None:
        """Returns each episode's distance from the wrapped environment's crash rule."""
        return self._inner.margins(trajectories, returns, extras)

    def examine(self, afterwards: bool) -> list[Finding]:
        """Returns the wrapped environment's findings and, before a run, the declarations'."""
        findings = self._inner.examine(afterwards)
        return findings if afterwards else [*findings, *self._declared.findings()]

    def on_screen(self) -> AbstractContextManager[None]:
        """Returns the wrapped environment's context for drawing episodes in a window."""
        return self._inner.on_screen()

    @property
    def frames_per_second(self) -> float:
        return self._inner.frames_per_second

    def close(self) -> None:
        self._inner.close()

    def _replay_and_draw(
        self, inputs: Array, env_seed: int, actions: Array, steps: Sequence[int]
    ) -> Iterator[Array]:
        """Replays the actions under the case's disturbances, and yields captioned pictures."""
        case = Cases.of(inputs[None], env_seed)
        context, disturbances = self._start_disturbances(case)
        captions = Captions(self.info.input_space, inputs, disturbances, self.frames_per_second)
        inner_case, stages = self._inner_cases(case), [context, *disturbances.values()]
        try:
            prepare = functools.partial(_prepare_physics, context, disturbances)
            drawn = self._inner.start_with_physics(inner_case, prepare, drawn=True)
        except CannotDrawError:
            if any(disturbance.needs_physics for disturbance in disturbances.values()):
                raise
            # The environment can film only from a list of actions, so those are disturbed first.
            disturbed = np.array([_disturb_actions(stages, context, a[None])[0] for a in actions])
            pictures = self._inner.pictures(inner_case.inputs[0], env_seed, disturbed, steps)
        else:
            context.substeps = drawn.substeps
            pictures = draw_replay(Pipeline(drawn, stages), actions, steps)
        yield from map(captions.draw, pictures, steps)

    def _rehearse(
        self, cases: Cases, physics: Physics, substeps: Substeps
    ) -> Callable[[Array], Array]:
        """Starts the cases' disturbances on other physics, and returns their step's function."""
        context, disturbances = self._start_disturbances(cases)
        context.substeps = substeps
        _prepare_physics(context, disturbances, physics)
        return functools.partial(_disturb_actions, [context, *disturbances.values()], context)

    def _start_disturbances(self, cases: Cases) -> tuple[BatchContext, dict[str, Disturbance]]:
        """Returns a new context for the cases, and each event set up for them, by name."""
        is_seed = self.info.input_space.coordinates[0].kind == "seed"
        seeds = cases.inputs[:, 0] if is_seed else cases.env_seeds
        context = self._declared.context(splitmix64(seeds.astype(np.uint64)))
        return context, self._declared.schedule.start(context, cases.inputs, self._disabled)

    def _inner_cases(self, cases: Cases) -> Cases:
        """Returns the cases for the inner environment, without the disturbances' coordinates."""
        inputs = (
            cases.env_seeds[:, None] if self._drops_seed else cases.inputs[:, : self._inner_dim]
        )
        inputs = np.ascontiguousarray(inputs, dtype=np.float64)
        return Cases(ids=cases.ids, inputs=inputs, env_seeds=cases.env_seeds)


class _Declarations:
    """The disturbances, signals and requirements of a spec, parsed for one environment."""

    def __init__(self, environment: Environment, spec: EnvironmentSpec) -> None:
        """Parses the spec's disturbances, signals and requirements, and checks their names."""
        self._environment, info = environment, environment.info
        known = spec.step_seconds or environment.step_seconds
        self._assumes_time = not known
        self.clock = Clock(known or environment.assumed_step_seconds, environment.substeps)
        for name in (*spec.signals, *spec.disturbances):
            if name in (*BUILT_IN_SIGNALS, *KEYWORDS):
                raise SetupError(f"{name!r} has a meaning in formulas; choose another name.")
        if clashes := spec.signals.keys() & spec.disturbances.keys():
            raise SetupError(f"{min(clashes)!r} names both a signal and a disturbance.")
        self.schedule = Schedule(spec.disturbances, self.clock)
        formulas = _effective_requirements(info.requirements, spec.requirements)
        self.requirements = Requirements(formulas, info.signals | spec.signals, self.clock)
        paths = self.requirements.paths
        paths += [(name,) for name in environment.plotted_signals if (name,) not in paths]
        self._groups = _observation_groups(environment, spec)
        self._unseen_slopes: list[str] = []

    def context(self, seeds: Array) -> BatchContext:
        """Returns a new context for a batch of episodes with these noise seeds."""
        return BatchContext(
            spaces=self._environment.sensed or self._environment.info.spaces,
            horizon=self._environment.info.horizon,
            observation_groups=self._groups,
            action_groups=self._environment.action_groups,
            seeds=seeds,
            substeps_per_step=self._environment.substeps,
            has_exact_substeps=self._environment.has_exact_substeps,
            clock=self.clock,
            sensors=self._environment.sensors,
        )

    def try_out(self) -> None:
        """Applies each disturbance at its extremes and reads each signal, to find errors early."""
        info, context = self._environment.info, self.context(np.zeros(1, np.uint64))
        if info.external:
            # A server of its own may not be there yet, and offers no physics.
            context.physics.add(Physics())
            self._try_disturbances(context).check(_blank_step(info), idle_action(info.spaces))
            return
        with closing(_start_valid_episode(self._environment, context)) as episode:
            actions = idle_action(info.spaces, episode.first.observations)
            self._try_disturbances(context).check(episode.step(np.arange(1), actions), actions)

    def findings(self) -> list[Finding]:
        """Returns the preflight's findings on the declarations' times and slopes."""
        notices = [
            *late_start_notices(self.schedule, self._environment.info.horizon),
            *overlap_notices(self.schedule, self.clock.known),
            *self._cut_window_notices(),
        ]
        if self._assumes_time and self.clock.is_used:
            notices.insert(0, STEP_TIME_ASSUMED(steps_per_second=1 / self.clock.step_seconds))
        slopes = [Finding.of("slope", SLOPE_UNSEEN(name=name)) for name in self._unseen_slopes]
        return [Finding.of("times", notice) for notice in notices] + slopes

    def _cut_window_notices(self) -> Iterator[Notice]:
        """Yields a notice for each window of a requirement that the horizon cuts short."""
        horizon, requirements = self._environment.info.horizon, self.requirements
        for name, formula in requirements.formulas.items():
            for _, node in requirements.nodes([formula]):
                first, last = requirements.window(node)
                # What a deadline beyond the horizon leaves open shows in the episodes.
                is_deadline = node.operator in ("eventually", "until")
                if first < horizon < last < math.inf and not is_deadline:
                    yield WINDOW_CUT(requirement=name, last=last, horizon=horizon)

    def _try_disturbances(self, context: BatchContext) -> SignalRecorder:
        """Tries each disturbance on the context's one episode, and returns a recorder for it."""
        physics = context.physics[0]
        by_name = self.schedule.by_disturbance
        slopes = [name for name in by_name if issubclass(by_name[name][0].declared.kind, Slope)]
        self._unseen_slopes = slopes if slopes and physics.hides_slopes else []
        trials = {
            event.name: event.declared.try_out(physics, self.context, event.start_range[0])
            for event in self.schedule.events
        }
        return SignalRecorder(self.requirements, context, trials)


def _prepare_physics(
    context: BatchContext, disturbances: Mapping[str, Disturbance], physics: Physics
) -> None:
    """Keeps the `Physics` of the next episodes, and lets disturbances act before their reset."""
    acting = [disturbance for disturbance in disturbances.values() if disturbance.needs_physics]
    for row in context.physics.add(physics):
        for disturbance in acting:
            disturbance.before_reset(row, context.physics[row])


def _disturb_actions(stages: Sequence[Stage], context: BatchContext, actions: Array) -> Array:
    """Returns what the stages make of one action of each episode, and counts the step."""
    for stage in stages:
        actions = stage.act(np.arange(len(actions)), actions)
    context.ticks += 1
    context.steps += 1
    return actions


def _join_coordinates(inner: list[Coordinate], added: list[Coordinate]) -> InputSpace:
    """Returns the space of the inner and the added coordinates, and refuses too many or a clash."""
    coordinates = [*inner, *added]
    if len(coordinates) > limits.COORDINATES:
        raise LimitError(
            f"There are {len(coordinates)} coordinates; the limit is {limits.COORDINATES}."
        )
    if clashes := {c.name for c in inner} & {c.name for c in added}:
        raise SetupError(f"The input {min(clashes)!r} has the name of a disturbance's parameter.")
    return InputSpace(coordinates=coordinates)


def _effective_requirements(
    defaults: dict[str, str], declared: dict[str, str | None] | None
) -> dict[str, str]:
    """Returns the environment's default requirements, as changed by those that the spec declares.

    An empty mapping removes all the defaults, and a formula that is None removes one.
    """
    if declared is None:
        return defaults
    if not declared:
        return {}
    for name, text in declared.items():
        if text is None and name not in defaults:
            advice = f" To remove one of the environment's own: {suggest(name, defaults)}"
            raise SetupError(
                f"The requirement {name!r} has no formula.{advice if defaults else ''}"
            )
    return {name: text for name, text in (defaults | declared).items() if text is not None}


def _observation_groups(
    environment: Environment, spec: EnvironmentSpec
) -> dict[str, Sequence[int]]:
    """Returns the indices into the flattened observation that each known name stands for."""
    info, groups, first = environment.info, dict(environment.observation_groups), 0
    for tensor in (environment.sensed or info.spaces).observations:
        if info.spaces.is_dict:
            groups[tensor.name] = range(first, first + tensor.size)
        first += tensor.size
    # A pooled state, or one that the environment defines, has other elements than the observation.
    if first == info.state_size:
        for index, name in enumerate(observation_names(spec, info)):
            if name:
                groups[name] = [*groups.get(name, ()), index]
    return groups | {k: v for k, v in environment.sensors.groups.items() if k not in groups}


def _blank_step(info: EnvironmentInfo) -> Step:
    """Returns a step of zeros for one episode, to stand in for an external simulator's."""
    return Step(
        outcomes=np.zeros(1, np.int8),
        observations={s.name: np.zeros((1, *s.shape), s.dtype) for s in info.spaces.observations},
        states=np.zeros((1, info.state_size), np.float32),
        rewards=np.zeros(1),
    )


def _start_valid_episode(environment: Environment, context: BatchContext) -> Episodes:
    """Starts one random case that the environment accepts, and gives the context its physics."""
    for seed, inputs in enumerate(environment.sample(_START_TRIES, np.random.default_rng(0))):
        context.physics = Simulators()
        prepare = functools.partial(_prepare_physics, context, {})
        episode = environment.start_with_physics(Cases.of(inputs[None], seed), prepare)
        if episode.first.outcomes[0] != Outcome.INVALID:
            return episode
        episode.close()
    raise SetupError(f"The environment refused all of {_START_TRIES:,} random inputs as invalid.")

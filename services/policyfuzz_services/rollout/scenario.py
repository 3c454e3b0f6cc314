"""An environment with the disturbances and requirements that its spec declares."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Environment, Episodes
from policyfuzz_services.domain.errors import CannotDrawError, LimitError, SetupError
from policyfuzz_services.domain.failures import requirement_extras
from policyfuzz_services.domain.formulas.syntax import format_signal_path
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.randomness import splitmix64
from policyfuzz_services.domain.records import Cases, Trajectories
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.rollout import requirements as signals
from policyfuzz_services.rollout.declarations import Declarations
from policyfuzz_services.rollout.disturbances.base import BatchContext, Disturbance
from policyfuzz_services.rollout.pipeline import CrashRuleStage, Pipeline, Stage
from policyfuzz_services.rollout.requirements import (
    RequirementsStage,
    SignalRecorder,
    recorded_paths,
)


class Scenario(Environment):
    """Its input is the environment's own, followed by the coordinates of the disturbances."""

    def __init__(self, inner: Environment, spec: EnvironmentSpec) -> None:
        self._inner, self.code = inner, inner.code
        self._declared = declared = Declarations(inner, spec)
        self._disabled: Sequence[str] = ()
        names, requirements = list(spec.disturbances), declared.requirements
        self._uses_physics = any(each.kind.needs_physics for each in declared.disturbances) or any(
            signals.needs_physics(path, names) for path in requirements.paths
        )
        added = declared.try_out()
        own = inner.info.input_space
        # The environment seed then takes its place, so that a mutant keeps its parent's reset.
        self._drops_seed = bool(added) and [c.kind for c in own.coordinates] == ["seed"]
        kept = [] if self._drops_seed else own.coordinates
        self._own_size = len(kept)
        extras = requirement_extras(requirements.conjuncts)
        self.info = inner.info.replace(
            input_space=_joined(kept, added) if added else own,
            extras=[*inner.info.extras, *extras],
            low_return=None if extras else inner.info.low_return,
            step_seconds=declared.clock.known,
            requirements={name: each.text for name, each in requirements.formulas.items()},
            signals={name: each.text for name, each in requirements.signals.items()},
            recorded_signals=list(map(format_signal_path, recorded_paths(requirements, names))),
        )

    def start(self, cases: Cases) -> Episodes:
        return self._start(cases, self._inner.start_with_physics if self._uses_physics else None)

    def without(self, disturbances: Sequence[str]) -> Environment:
        calmer = copy.copy(self)
        calmer._disabled = disturbances
        return calmer

    @property
    def samples_its_space(self) -> bool:
        return self._inner.samples_its_space

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        if self.samples_its_space:
            return super().sample(count, rng)
        own = self._inner.sample(count, rng)[:, : self._own_size]
        added = self.info.input_space.coordinates[self._own_size :]
        return np.hstack([own, InputSpace(coordinates=added).sample(count, rng)]) if added else own

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        return self._inner.describe_behaviour(trajectories)

    def margins(self, trajectories: Trajectories, returns: Array, extras: Arrays) -> Array | None:
        return self._inner.margins(trajectories, returns, extras)

    def examine(self, afterwards: bool) -> list[Finding]:
        return [
            *self._inner.examine(afterwards),
            *([] if afterwards else self._declared.findings(self.info.input_space)),
        ]

    def film(self, inputs: Array, env_seed: int, actions: Array) -> Iterator[Array]:
        return self.pictures(inputs, env_seed, actions, range(len(actions) + 1))

    def pictures(
        self, inputs: Array, env_seed: int, actions: Array, steps: Sequence[int]
    ) -> Iterator[Array]:
        from policyfuzz_services.rollout.captions import Captions

        case, row = Cases.of(inputs[None], env_seed), np.arange(1)
        context, disturbances = self._disturbances(case)
        captions = Captions(self.info.input_space, inputs, disturbances, self.frames_per_second)
        own, stages = self._own_cases(case), [context, *disturbances.values()]
        with ExitStack() as stack:
            try:
                prepare = self._preparer(context, disturbances)
                drawn = self._inner.start_with_physics(own, prepare, drawn=True)
            except CannotDrawError:
                if any(each.needs_physics for each in disturbances.values()):
                    raise
                # It can film only from a list of actions, so those are disturbed beforehand.
                acted = np.array([_acted(stages, context, action) for action in actions])
                pictures = self._inner.pictures(own.inputs[0], env_seed, acted, steps)
                yield from map(captions.draw, pictures, steps)
                return
            context.substeps = drawn.substeps
            episode, wanted = stack.enter_context(closing(Pipeline(drawn, stages))), set(steps)
            _ = episode.first
            for step in range(len(actions) + 1):
                if step:
                    episode.step(row, actions[step - 1 : step])
                if step in wanted:
                    yield captions.draw(drawn.picture(), step)

    def on_screen(self) -> AbstractContextManager[None]:
        return self._inner.on_screen()

    @property
    def frames_per_second(self) -> float:
        return self._inner.frames_per_second

    def close(self) -> None:
        self._inner.close()

    def _start(self, cases: Cases, with_physics: Callable[..., Episodes] | None) -> Episodes:
        context, disturbances = self._disturbances(cases)
        requirements = self._declared.requirements
        recorder = SignalRecorder(requirements, context, disturbances)
        stages: list[Stage] = [context, recorder, *disturbances.values()]
        interrupted = np.zeros(len(cases), dtype=bool)
        if rules := self._inner.rules:
            stages.append(crash_rule := CrashRuleStage(rules, len(cases)))
            interrupted = crash_rule.interrupted
        if requirements.formulas:
            stages.append(RequirementsStage(requirements, context, recorder, interrupted))
        own = self._own_cases(cases)
        prepare = self._preparer(context, disturbances)
        simulator = with_physics(own, prepare) if with_physics else self._inner.start(own)
        context.substeps = simulator.substeps
        return Pipeline(simulator, stages)

    def _disturbances(self, cases: Cases) -> tuple[BatchContext, dict[str, Disturbance]]:
        is_seed = self.info.input_space.coordinates[0].kind == "seed"
        seeds = cases.inputs[:, 0] if is_seed else cases.env_seeds
        context = self._declared.context(splitmix64(seeds.astype(np.uint64)))
        first, started = self._own_size, {}
        for each in self._declared.disturbances:
            inputs = cases.inputs[:, first : first + each.size]
            started[each.name] = each.start(context, inputs, each.name in self._disabled)
            first += each.size
        return context, started

    def _own_cases(self, cases: Cases) -> Cases:
        inputs = cases.env_seeds[:, None] if self._drops_seed else cases.inputs[:, : self._own_size]
        inputs = np.ascontiguousarray(inputs, dtype=np.float64)
        return Cases(ids=cases.ids, inputs=inputs, env_seeds=cases.env_seeds)

    @staticmethod
    def _preparer(
        context: BatchContext, disturbances: dict[str, Disturbance]
    ) -> Callable[[Physics], None]:
        def prepare(physics: Physics) -> None:
            for each in (each for each in disturbances.values() if each.needs_physics):
                each.before_reset(len(context.physics), physics)
            context.physics.append(physics)

        return prepare


def _acted(stages: Sequence[Stage], context: BatchContext, action: Array) -> Array:
    actions = action[None]
    for stage in stages:
        actions = stage.act(np.arange(1), actions)
    context.steps += 1
    return np.asarray(actions[0])


def _joined(own: list[Coordinate], added: list[Coordinate]) -> InputSpace:
    coordinates = [*own, *added]
    if len(coordinates) > limits.COORDINATES:
        raise LimitError(
            f"There are {len(coordinates)} coordinates; the limit is {limits.COORDINATES}."
        )
    for name in {c.name for c in own} & {c.name for c in added}:
        raise SetupError(f"The input {name!r} has the name of a disturbance's parameter.")
    return InputSpace(coordinates=coordinates)

"""An environment with the disturbances and requirements that its spec declares."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Environment, Episodes, draw_replay
from policyfuzz_services.domain.errors import CannotDrawError, LimitError, SetupError
from policyfuzz_services.domain.failures import requirement_extras
from policyfuzz_services.domain.formulas.syntax import format_signal_path
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.randomness import splitmix64
from policyfuzz_services.domain.records import Cases, Trajectories
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.rollout.declarations import Declarations
from policyfuzz_services.rollout.disturbances.base import BatchContext, Disturbance
from policyfuzz_services.rollout.pipeline import CrashRuleStage, Pipeline, Stage
from policyfuzz_services.rollout.requirements import (
    BUILT_IN_SIGNALS,
    RequirementsStage,
    SignalRecorder,
    recorded_paths,
)

_MIN_CAPTION_SECONDS = 0.4
_RED, _GREY, _WHITE = (200, 30, 30), (60, 60, 60), (255, 255, 255)


class Scenario(Environment):
    """Wraps an environment, and adds the disturbances and requirements that its spec declares.

    The input is the inner environment's, followed by the coordinates of the disturbances.
    """

    def __init__(self, inner: Environment, spec: EnvironmentSpec) -> None:
        self._inner, self.code = inner, inner.code
        self._declared = declared = Declarations(inner, spec)
        self._disabled: Sequence[str] = ()
        names, requirements = list(spec.disturbances), declared.requirements
        changes_physics = any(entry.kind.needs_physics for entry in declared.disturbances)
        reads_physics = any(p[0] not in (*BUILT_IN_SIGNALS, *names) for p in requirements.paths)
        self._uses_physics = changes_physics or reads_physics
        declared.try_out()
        added = [coordinate for entry in declared.disturbances for coordinate in entry.coordinates]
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
        interrupted = np.zeros(len(cases), dtype=bool)
        if rules := self._inner.rules:
            stages.append(crash_rule := CrashRuleStage(rules, len(cases)))
            interrupted = crash_rule.interrupted
        if requirements.formulas:
            stages.append(RequirementsStage(requirements, context, recorder, interrupted))
        if self._uses_physics:
            prepare = functools.partial(_prepare_physics, context, disturbances)
            simulator = self._inner.start_with_physics(self._inner_cases(cases), prepare)
        else:
            simulator = self._inner.start(self._inner_cases(cases))
        context.substeps = simulator.substeps
        return Pipeline(simulator, stages)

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
        inner_inputs = self._inner.sample(count, rng)[:, : self._inner_dim]
        added = self.info.input_space.coordinates[self._inner_dim :]
        if not added:
            return inner_inputs
        return np.hstack([inner_inputs, InputSpace(coordinates=added).sample(count, rng)])

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        return self._inner.describe_behaviour(trajectories)

    def margins(self, trajectories: Trajectories, returns: Array, extras: Arrays) -> Array | None:
        return self._inner.margins(trajectories, returns, extras)

    def examine(self, afterwards: bool) -> list[Finding]:
        findings = self._inner.examine(afterwards)
        return findings if afterwards else [*findings, *self._declared.findings()]

    def on_screen(self) -> AbstractContextManager[None]:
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
        captions = _Captions(self.info.input_space, inputs, disturbances, self.frames_per_second)
        inner_case, stages = self._inner_cases(case), [context, *disturbances.values()]
        try:
            prepare = functools.partial(_prepare_physics, context, disturbances)
            drawn = self._inner.start_with_physics(inner_case, prepare, drawn=True)
        except CannotDrawError:
            if any(disturbance.needs_physics for disturbance in disturbances.values()):
                raise
            # The environment can film only from a list of actions, so those are disturbed first.
            disturbed = np.array([_disturb_action(stages, context, action) for action in actions])
            pictures = self._inner.pictures(inner_case.inputs[0], env_seed, disturbed, steps)
        else:
            context.substeps = drawn.substeps
            pictures = draw_replay(Pipeline(drawn, stages), actions, steps)
        yield from map(captions.draw, pictures, steps)

    def _start_disturbances(self, cases: Cases) -> tuple[BatchContext, dict[str, Disturbance]]:
        """Returns a new context for the cases, and each disturbance set up for them, by name."""
        is_seed = self.info.input_space.coordinates[0].kind == "seed"
        seeds = cases.inputs[:, 0] if is_seed else cases.env_seeds
        context = self._declared.context(splitmix64(seeds.astype(np.uint64)))
        remaining, started = cases.inputs[:, self._inner_dim :], {}
        for entry in self._declared.disturbances:
            inputs, remaining = np.hsplit(remaining, [len(entry.coordinates)])
            started[entry.name] = entry.start(context, inputs, entry.name in self._disabled)
        return context, started

    def _inner_cases(self, cases: Cases) -> Cases:
        """Returns the cases for the inner environment, without the disturbances' coordinates."""
        inputs = (
            cases.env_seeds[:, None] if self._drops_seed else cases.inputs[:, : self._inner_dim]
        )
        inputs = np.ascontiguousarray(inputs, dtype=np.float64)
        return Cases(ids=cases.ids, inputs=inputs, env_seeds=cases.env_seeds)


class _Captions:
    """Writes the disturbances that act into the pictures of an episode.

    A disturbance that acts throughout is grey. Any other is red, with a frame around the picture.
    """

    def __init__(
        self,
        space: InputSpace,
        inputs: Array,
        disturbances: Mapping[str, Disturbance],
        steps_per_second: float,
    ) -> None:
        # A video leaves out steps, and one picture is too short to read.
        least_steps = round(_MIN_CAPTION_SECONDS * steps_per_second)
        self._lines = []
        for name, disturbance in disturbances.items():
            amounts = [
                f"{coordinate.name.partition('.')[2]} {coordinate.show(value, digits=3)}"
                for coordinate, value in zip(space.coordinates, inputs.tolist(), strict=True)
                if coordinate.role == "disturbance" and coordinate.name.startswith(f"{name}.")
            ]
            text = ": ".join(filter(None, (name, ", ".join(amounts))))
            start, end = int(disturbance.starts[0]), int(disturbance.ends[0])
            if end > start and disturbance.matters[0]:
                steps = range(start, max(end, start + least_steps) + 1)
                self._lines.append((text, steps, _GREY if disturbance.is_constant else _RED))

    def draw(self, picture: Array, step: int) -> Array:
        """Returns the picture of a step with the captions of the disturbances that act then."""
        captions = [(text, colour) for text, steps, colour in self._lines if step in steps]
        if not captions or picture.ndim != 3 or picture.shape[2] not in (3, 4):
            return picture
        # Late, since only a process that films needs it.
        from PIL import Image, ImageDraw, ImageFont

        image = Image.fromarray(picture[:, :, :3].astype(np.uint8))
        size = max(10, image.height // 26)
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(size)
        if any(colour == _RED for _, colour in captions):
            pen.rectangle((0, 0, image.width - 1, image.height - 1), None, _RED, size // 4)
        for line, (text, colour) in enumerate(captions, -len(captions)):
            corner = (size * 0.75, image.height + size * (1.4 * line - 0.4))
            left, top, right, bottom = pen.textbbox(corner, text, font)
            pen.rectangle((left - 3, top - 2, right + 3, bottom + 2), colour)
            pen.text(corner, text, _WHITE, font)
        return np.asarray(image)


def _prepare_physics(
    context: BatchContext, disturbances: Mapping[str, Disturbance], physics: Physics
) -> None:
    """Lets disturbances act before the next episode's reset, and keeps its `Physics`."""
    for disturbance in disturbances.values():
        if disturbance.needs_physics:
            disturbance.before_reset(len(context.physics), physics)
    context.physics.append(physics)


def _disturb_action(stages: Sequence[Stage], context: BatchContext, action: Array) -> Array:
    """Returns what the stages make of one action of a single episode, and counts the step."""
    actions = action[None]
    for stage in stages:
        actions = stage.act(np.arange(1), actions)
    context.steps += 1
    return np.asarray(actions[0])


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

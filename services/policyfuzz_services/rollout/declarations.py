"""Reads a spec's disturbances, signals and requirements, and tries them on the environment."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Environment, EnvironmentInfo, Episodes, Step
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.syntax import KEYWORDS
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.notices.environments import (
    DISTURBANCE_TOO_LATE,
    STEP_TIME_ASSUMED,
    WINDOW_CUT,
)
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.robots import SLOPE_UNSEEN
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spaces import idle_action
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.rollout.disturbances.base import BatchContext
from policyfuzz_services.rollout.disturbances.declared import DeclaredDisturbance
from policyfuzz_services.rollout.disturbances.physical import Slope
from policyfuzz_services.rollout.observation_names import observation_names
from policyfuzz_services.rollout.requirements import BUILT_IN_SIGNALS, SignalRecorder

_START_TRIES = 1_000

_SAMPLES, _NEGLIGIBLE_SHARE = 10_000, 0.02


class Declarations:
    """The disturbances, signals and requirements of a spec, parsed for one environment."""

    def __init__(self, environment: Environment, spec: EnvironmentSpec) -> None:
        self._environment, info = environment, environment.info
        known = spec.step_seconds or environment.step_seconds
        self._assumes_time = not known
        self.clock = Clock(known or environment.assumed_step_seconds, environment.substeps)
        for name in (*spec.signals, *spec.disturbances):
            if name in (*BUILT_IN_SIGNALS, *KEYWORDS):
                raise SetupError(f"{name!r} has a meaning in formulas; choose another name.")
        if clashes := spec.signals.keys() & spec.disturbances.keys():
            raise SetupError(f"{min(clashes)!r} names both a signal and a disturbance.")
        self.disturbances = [
            DeclaredDisturbance(name, disturbance, self.clock)
            for name, disturbance in spec.disturbances.items()
        ]
        formulas = _effective_requirements(info.requirements, spec.requirements)
        self.requirements = Requirements(formulas, info.signals | spec.signals, self.clock)
        if info.robot:
            # For the plot of a fall.
            paths = self.requirements.paths
            paths += [path for path in (("tilt",), ("height",)) if path not in paths]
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
        )

    def try_out(self) -> None:
        """Applies each disturbance at its extremes and reads each signal, to find errors early."""
        info, context = self._environment.info, self.context(np.zeros(1, np.uint64))
        if info.external:
            # A server of its own may not be there yet, and offers no physics.
            context.physics.append(Physics())
            self._try_disturbances(context).check(_blank_step(info), idle_action(info.spaces))
            return
        with closing(_start_valid_episode(self._environment, context.physics)) as episode:
            actions = idle_action(info.spaces, episode.first.observations)
            self._try_disturbances(context).check(episode.step(np.arange(1), actions), actions)

    def findings(self) -> list[Finding]:
        """Returns the preflight's findings on the declarations' times and slopes."""
        notices = [*self._late_start_notices(), *self._cut_window_notices()]
        if self._assumes_time and self.clock.is_used:
            notices.insert(0, STEP_TIME_ASSUMED(steps_per_second=1 / self.clock.step_seconds))
        slopes = [Finding.of("slope", SLOPE_UNSEEN(name=name)) for name in self._unseen_slopes]
        return [Finding.of("times", notice) for notice in notices] + slopes

    def _late_start_notices(self) -> Iterator[Notice]:
        """Yields a notice for each disturbance that often starts after the horizon."""
        horizon = self._environment.info.horizon
        for disturbance in self.disturbances:
            # A range that ends with the horizon is as meant, though its last value is too late.
            if (latest := disturbance.values(disturbance.extremes())["at"].max()) > horizon:
                space = InputSpace(coordinates=disturbance.coordinates)
                inputs = space.sample(_SAMPLES, np.random.default_rng(0))
                share = (disturbance.values(inputs)["at"] >= horizon).mean()
                if share > _NEGLIGIBLE_SHARE:
                    yield DISTURBANCE_TOO_LATE(
                        disturbance=disturbance.name, latest=latest, horizon=horizon, share=share
                    )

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
        slopes = [entry.name for entry in self.disturbances if issubclass(entry.kind, Slope)]
        self._unseen_slopes = slopes if slopes and physics.hides_slopes else []
        trials = {entry.name: entry.try_out(physics, self.context) for entry in self.disturbances}
        return SignalRecorder(self.requirements, context, trials)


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
    return groups


def _blank_step(info: EnvironmentInfo) -> Step:
    """Returns a step of zeros for one episode, to stand in for an external simulator's."""
    return Step(
        outcomes=np.zeros(1, np.int8),
        observations={s.name: np.zeros((1, *s.shape), s.dtype) for s in info.spaces.observations},
        states=np.zeros((1, info.state_size), np.float32),
        rewards=np.zeros(1),
    )


def _start_valid_episode(environment: Environment, physics: list[Physics]) -> Episodes:
    """Starts one random case that the environment accepts, and puts its `Physics` in the list."""
    for seed, inputs in enumerate(environment.sample(_START_TRIES, np.random.default_rng(0))):
        physics.clear()
        episode = environment.start_with_physics(Cases.of(inputs[None], seed), physics.append)
        if episode.first.outcomes[0] != Outcome.INVALID:
            return episode
        episode.close()
    raise SetupError(f"The environment refused all of {_START_TRIES:,} random inputs as invalid.")

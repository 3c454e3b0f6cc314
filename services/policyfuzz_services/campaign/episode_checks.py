"""The checks of the preflight that run cases twice and compare the episodes.

One shows that a case gives one episode, whatever runs before it or beside it. The other shows that
each input and each disturbance changes the episode.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.events import place_of
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.notices.campaigns import NOTHING_VARIES
from policyfuzz_services.domain.records import Cases, Flag, Needs, Outcome, Results
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.suite.record import UNCHANGED, entry_states
from policyfuzz_services.rollout.runner import Runner, same_episodes

_CASES_PER_ROUND = 8
_STEPS_PER_CASE, _SECONDS_PER_CASE = 40, 0.04
_EFFECT_CASES, _FIRST_STEPS = 20, 20
_COORDINATES_AT_ONCE = 40


@dataclass(frozen=True)
class Repeatability:
    """What running the same cases together and alone has shown."""

    shares_state: bool = False
    """Whether episodes repeat only if they run one at a time."""
    unrepeatable: Cases | None = None
    """The cases that gave two different episodes even when they ran alone."""


def check_repeatability(
    runner: Runner, env: EnvironmentSpec, policy: PolicySpec, cases: Cases
) -> Repeatability:
    """Runs cases together in a batch and then one at a time, and compares their episodes.

    The cases are taken round by round, and fewer of them if their episodes are long or slow.
    """
    steps_left = _STEPS_PER_CASE * len(cases)
    deadline = time.monotonic() + _SECONDS_PER_CASE * len(cases)
    shares_state, alone = False, env.replace(one_at_a_time=True)
    for start in range(0, len(cases), _CASES_PER_ROUND):
        part = cases[start : start + _CASES_PER_ROUND]
        # In one rollout, since spreading them over the workers would keep them apart.
        together = runner.rollout(env, policy, part)
        if len(rows := np.flatnonzero(together.outcomes != Outcome.ERROR)):
            first = runner.run(alone, policy, part[rows[::-1]])[::-1]
            if not same_episodes(together[rows], first).all():
                repeats = same_episodes(first, runner.run(alone, policy, part[rows]))
                if not repeats.all():
                    return Repeatability(unrepeatable=part[rows[~repeats]])
                shares_state = True
        shares_state |= bool(together.has(Flag.RAN_ALONE).any())
        steps_left -= int(together.steps.sum())
        if steps_left <= 0 or time.monotonic() > deadline:
            break
    return Repeatability(shares_state)


def seems_repeatable(
    runner: Runner, env: EnvironmentSpec, policy: PolicySpec, cases: Cases, results: Results
) -> bool:
    """Whether a quick look finds episodes the same together and alone, given their `results`.

    Rounding that depends on the batch, and state that a policy keeps, show within a few steps. The
    longest episode is run to its end, for randomness that comes later.
    """
    alone, early = env.replace(one_at_a_time=True), _stopping_after(_FIRST_STEPS)
    together = runner.rollout(env, policy, cases, **early)
    singly = runner.rollout(alone, policy, cases[::-1], **early)[::-1]
    longest = results.steps.argmax(axis=0, keepdims=True)
    return bool(
        same_episodes(together, singly).all()
        and not together.has(Flag.RAN_ALONE).any()
        and same_episodes(results[longest], runner.run(alone, policy, cases[longest])).all()
    )


def at_strongest(space: InputSpace, cases: Cases, prefix: str = "") -> Cases:
    """Returns the cases with each disturbance at its strongest whose coordinates have `prefix`."""
    inputs = cases.inputs.copy()
    for index, coordinate in enumerate(space.coordinates):
        if coordinate.role == "disturbance" and coordinate.name.startswith(prefix):
            inputs[:, index] = coordinate.strongest
    return replace(cases, inputs=inputs)


class EffectCheck:
    """Checks that each declared input and each disturbance changes the agent's episodes."""

    def __init__(self, manifest: Manifest, runner: Runner, cases: Cases) -> None:
        self._spec, self._space = manifest.spec, manifest.environment.input_space
        self._runner, self._cases = runner, cases[:_EFFECT_CASES]
        self._disturbances = list(self._spec.env.disturbances)

    def findings(self) -> Iterator[Finding]:
        """Yields one finding for each declared input, and then one for each disturbance."""
        yield from self._check_inputs()
        # A suite's own entry has no typing error to find, and may rightly leave a robot unmoved.
        states = entry_states(self._spec.env)
        names = [name for name in self._disturbances if states.get(name) != UNCHANGED]
        # Side by side, since each mostly runs one episode at a time.
        with ThreadPoolExecutor(self._runner.size) as threads:
            contexts = {name: copy_context() for name in names}
            yield from threads.map(
                lambda name: contexts[name].run(self._check_disturbance, name), names
            )

    def _check_inputs(self) -> Iterator[Finding]:
        """Yields whether the seed, and each declared input that varies, has an effect."""
        coordinates = self._space.coordinates
        declared = [
            index
            for index, c in enumerate(coordinates)
            if c.kind == "seed" or (c.name in self._spec.env.inputs and c.low != c.high)
        ]
        idle = self._find_idle_coordinates(declared, self._cases, ())
        for index in declared:
            name = coordinates[index].name
            title = f"effect of {name}"
            if index not in idle:
                detail = f"Changing {name!r} changes the episode."
                yield Finding(name=title, passed=True, detail=detail)
            elif self._spec.env.is_robot:
                yield Finding.of(title, NOTHING_VARIES())
            else:
                advice = "check its spelling and where it is declared to take effect"
                if coordinates[index].kind == "seed":
                    advice = "declare what varies under env.inputs"
                detail = f"Changing the input {name!r} changed no episode; {advice}."
                yield Finding(name=title, passed=False, detail=detail)

    def _check_disturbance(self, name: str) -> Finding:
        """Returns whether a disturbance, and each of its coordinates, changes the episodes.

        It acts alone and at its strongest, since another may end the episodes before it starts.
        """
        space, others = self._space, [other for other in self._disturbances if other != name]
        indices = [
            index
            for index, c in enumerate(space.coordinates)
            # Later events are copies of the first, which may end the episode before they come.
            if (place := place_of(c)).disturbance == name and place.number <= 1
            if c.low != c.high
        ]
        cases = at_strongest(space, self._cases, f"{name}.")
        has_effect = any(
            not _same_as_seen(
                self._run(some, others, steps), self._run(some, self._disturbances, steps)
            ).all()
            for some, steps in _growing_trials(cases)
        )
        if not has_effect:
            detail = (
                f"The disturbance {name!r} changed none of {len(cases)} episodes, even at its "
                "strongest; check what it acts on, and that episodes last until it starts."
            )
        elif idle := self._find_idle_coordinates(indices, cases, others):
            names = " or ".join(repr(space.coordinates[index].name) for index in idle)
            has_effect = False
            detail = f"Changing {names} changed no episode; fix it, or leave it out."
        else:
            detail = f"The disturbance {name!r} changes the episode."
        return Finding(name=f"effect of {name}", passed=has_effect, detail=detail)

    def _find_idle_coordinates(
        self, indices: list[int], cases: Cases, disabled: Sequence[str]
    ) -> list[int]:
        """Returns the coordinates that change no episode, trying one case first and then all."""
        for some, steps in _growing_trials(cases):
            if indices:
                indices = self._coordinates_without_effect(indices, some, disabled, steps)
        return indices

    def _coordinates_without_effect(
        self, indices: list[int], cases: Cases, disabled: Sequence[str], steps: int | None
    ) -> list[int]:
        """Returns the coordinates whose move to their farther bound changes none of the cases."""
        space, idle = self._space, []
        farthest = np.where(cases.inputs > (space.low + space.high) / 2, space.low, space.high)
        for start in range(0, len(indices), _COORDINATES_AT_ONCE):
            group = indices[start : start + _COORDINATES_AT_ONCE]
            moved = [np.where(np.arange(space.dim) == i, farthest, cases.inputs) for i in group]
            variants = [replace(cases, inputs=inputs) for inputs in moved]
            results = self._run(Cases.concatenate([cases, *variants]), disabled, steps)
            before = Results.concatenate([results[: len(cases)]] * len(group))
            same = _same_as_seen(before, results[len(cases) :]).reshape(len(group), -1)
            idle += [index for index, row in zip(group, same, strict=True) if row.all()]
        return idle

    def _run(self, cases: Cases, disabled: Sequence[str], steps: int | None) -> Results:
        """Runs the agent for `steps` or to the end, with the disturbances in `disabled` off."""
        spec = self._spec
        needs = Needs(trajectories="all", seen=True) if self._disturbances else Needs()
        options = _stopping_after(steps, needs)
        return self._runner.run(spec.env, spec.agent, cases, disabled=disabled, **options)


def _growing_trials(cases: Cases) -> list[tuple[Cases, int | None]]:
    """Returns the cases in which to look for an effect, and for how many steps, cheapest first.

    Most effects show at once. One that needs another coordinate's help needs more cases.
    """
    return [(cases[:1], _FIRST_STEPS), (cases[:1], None), (cases, None)]


def _stopping_after(steps: int | None, needs: Needs | None = None) -> dict[str, Any]:
    """Returns the options of a rollout whose episodes stop after so many steps, if any."""
    return {
        "needs": (needs or Needs()).replace(pause_step=steps),
        "judge": lambda prefixes: np.ones(len(prefixes), dtype=bool),
    }


def _same_as_seen(first: Results, second: Results) -> Array:
    """Marks the rows in which both the episode and the policy's observations are the same.

    Observations count too, since a robust policy may act just the same on disturbed ones.
    """
    same, before, after = same_episodes(first, second), first.trajectories, second.trajectories
    if before is not None and after is not None:
        spans = zip(before.spans(), after.spans(), strict=True)
        same &= [np.array_equal(before.states[a], after.states[b]) for a, b in spans]
    return same

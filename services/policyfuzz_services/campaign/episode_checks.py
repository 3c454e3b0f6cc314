"""The part of the preflight that shows each input and each disturbance to have an effect.

Tests whether a case gives one episode, whatever runs before it or beside it.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.notices.campaigns import NOTHING_VARIES
from policyfuzz_services.domain.records import Cases, Flag, Needs, Outcome, Results
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.rollout.runner import Runner

_ROUND = 8
_STEPS_PER_CASE, _SECONDS_PER_CASE = 40, 0.04


@dataclass(frozen=True)
class Independence:
    shares_state: bool = False
    """Episodes repeat, but only if they run one at a time."""
    unrepeatable: Cases | None = None


def examine_independence(
    runner: Runner, env: EnvironmentSpec, policy: PolicySpec, cases: Cases
) -> Independence:
    """Takes the cases round by round, and fewer of them if their episodes are long or slow."""
    steps_left = _STEPS_PER_CASE * len(cases)
    deadline = time.monotonic() + _SECONDS_PER_CASE * len(cases)
    shares_state, alone = False, env.replace(one_at_a_time=True)
    for start in range(0, len(cases), _ROUND):
        part = cases[start : start + _ROUND]
        # In one rollout, since spreading them over the workers would keep them apart.
        together = runner.rollout(env, policy, part)
        if len(rows := np.flatnonzero(together.outcomes != Outcome.ERROR)):
            first = runner.run(alone, policy, part[rows[::-1]])[::-1]
            if not same_episodes(together[rows], first).all():
                repeats = same_episodes(first, runner.run(alone, policy, part[rows]))
                if not repeats.all():
                    return Independence(unrepeatable=part[rows[~repeats]])
                shares_state = True
        shares_state |= bool(together.has(Flag.RAN_ALONE).any())
        steps_left -= int(together.steps.sum())
        if steps_left <= 0 or time.monotonic() > deadline:
            break
    return Independence(shares_state)


def same_episodes(first: Results, second: Results) -> Array:
    return np.asarray(
        (first.trajectory_hashes == second.trajectory_hashes)
        & (first.returns == second.returns)
        & (first.outcomes == second.outcomes)
    )


_AT_ONCE, _CASES = 40, 20


class Effects:
    def __init__(self, manifest: Manifest, runner: Runner, cases: Cases) -> None:
        self._spec, self._space = manifest.spec, manifest.environment.input_space
        self._runner, self._cases = runner, cases[:_CASES]
        self._disturbances = list(self._spec.env.disturbances)

    def findings(self) -> Iterator[Finding]:
        coordinates = self._space.coordinates
        declared = [
            index
            for index, c in enumerate(coordinates)
            if c.kind == "seed" or (c.name in self._spec.env.inputs and c.low != c.high)
        ]
        idle = self._idle(declared, self._cases, ())
        for index in declared:
            name = coordinates[index].name
            detail = f"Changing {name!r} changes the episode."
            if index in idle and self._spec.env.is_robot:
                yield Finding.of(f"effect of {name}", NOTHING_VARIES())
                continue
            if index in idle:
                advice = (
                    "declare what varies under env.inputs"
                    if coordinates[index].kind == "seed"
                    else "check its spelling and where it is declared to take effect"
                )
                detail = f"Changing the input {name!r} changed no episode; {advice}."
            yield Finding(name=f"effect of {name}", passed=index not in idle, detail=detail)
        # Side by side, since each mostly runs one episode at a time.
        with ThreadPoolExecutor(self._runner.size) as threads:
            contexts = [copy_context() for _ in self._disturbances]
            each = [self._of_disturbance] * len(contexts)
            yield from threads.map(Context.run, contexts, each, self._disturbances)

    def _of_disturbance(self, name: str) -> Finding:
        """It acts alone and at its strongest, since another may end the episodes before it."""
        space, others = self._space, [each for each in self._disturbances if each != name]
        own = [
            index
            for index, c in enumerate(space.coordinates)
            if c.role != "input" and c.name.startswith(f"{name}.") and c.low != c.high
        ]
        inputs = self._cases.inputs.copy()
        for index in (index for index in own if space.coordinates[index].role == "disturbance"):
            inputs[:, index] = space.coordinates[index].strongest
        cases = replace(self._cases, inputs=inputs)
        acts = any(
            not _same(self._run(some, others), self._run(some, self._disturbances)).all()
            for some in (cases[:1], cases)
        )
        if not acts:
            detail = (
                f"The disturbance {name!r} changed none of {len(cases)} episodes, even at its "
                "strongest; check what it acts on, and that episodes last until it starts."
            )
        elif idle := self._idle(own, cases, others):
            names = " or ".join(repr(space.coordinates[index].name) for index in idle)
            acts, detail = False, f"Changing {names} changed no episode; fix it, or leave it out."
        else:
            detail = f"The disturbance {name!r} changes the episode."
        return Finding(name=f"effect of {name}", passed=acts, detail=detail)

    def _idle(self, indices: list[int], cases: Cases, disabled: Sequence[str]) -> list[int]:
        """Returns the coordinates whose move to the farther bound changes no episode."""
        # Most show at once. One that matters only together with another needs more cases.
        for some in (cases[:1], cases):
            indices = indices and self._idle_in(indices, some, disabled)
        return indices

    def _idle_in(self, indices: list[int], cases: Cases, disabled: Sequence[str]) -> list[int]:
        space, idle, results = self._space, [], self._run(cases, disabled)
        farthest = np.where(cases.inputs > (space.low + space.high) / 2, space.low, space.high)
        for start in range(0, len(indices), _AT_ONCE):
            group = indices[start : start + _AT_ONCE]
            moved = [np.where(np.arange(space.dim) == i, farthest, cases.inputs) for i in group]
            variants = Cases.concatenate([replace(cases, inputs=inputs) for inputs in moved])
            after = self._run(variants, disabled)
            same = _same(Results.concatenate([results] * len(group)), after).reshape(len(group), -1)
            idle += [index for index, row in zip(group, same, strict=True) if row.all()]
        return idle

    def _run(self, cases: Cases, disabled: Sequence[str]) -> Results:
        spec = self._spec
        needs = Needs(trajectories="all", seen=True) if self._disturbances else None
        return self._runner.run(spec.env, spec.agent, cases, needs=needs, disabled=disabled)


def _same(first: Results, second: Results) -> Array:
    """What the policy sees counts too, since a robust one may act just the same on it."""
    same, before, after = same_episodes(first, second), first.trajectories, second.trajectories
    if before is not None and after is not None:
        spans = zip(before.spans(), after.spans(), strict=True)
        same &= [np.array_equal(before.states[a], after.states[b]) for a, b in spans]
    return same

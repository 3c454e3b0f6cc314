"""The stages between a simulator and whatever steps it. A stage that is not declared costs nothing.

Each tick of a batch is: `observe`, the policy, `act`, the simulator, `judge`.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import EndingRules, Environment, Episodes, RawStep, Step
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import CrashRule
from policyfuzz_services.domain.randomness import EpisodeNoise
from policyfuzz_services.domain.records import Cases, Flag, Outcome
from policyfuzz_services.domain.spaces import ACTION_MASK, ActionDecoder, Spaces, TensorSpec
from policyfuzz_services.runtime.user_code import as_episode_error

_ABSENT = object()
_INFO_KEY_SEEN = np.uint8(Flag.INFO_KEY_SEEN)


class Stage:
    """The base class of the pipeline's stages. By default each method passes on what it is given.

    A stage serves one batch of episodes, of which `rows` are the running ones. It writes into no
    array that it is given.
    """

    flags: Array | None = None
    """A uint8 column of `Flag`, over all the episodes."""
    extras: Arrays | None = None
    """The stage's float64 columns of the info's `extras`, over all the episodes."""

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        """Returns what the policy sees after a reset or a step."""
        return observations

    def act(self, rows: Array, actions: Array) -> Array:
        """Returns what the simulator gets in place of the policy's actions."""
        return actions

    def judge(self, rows: Array, step: Step) -> Step:
        """Returns the simulator's step, with the outcomes of the episodes that end here."""
        return step

    def signals(self, row: int) -> Array | None:
        """Returns the signals that this stage recorded in one episode; None if it records none."""
        return None


def default_action_noise(action: TensorSpec) -> float:
    """Returns the size of action noise that just perturbs an episode, for this action space.

    A choice cannot change a little, so it changes seldom, yet often enough to have an effect.
    """
    return 0.001 if action.kind == "box" else 0.01


class ActionNoiseStage(Stage):
    """Puts a little noise on a policy's actions."""

    def __init__(self, spaces: Spaces, seeds: Array, size: float) -> None:
        """Takes the noise's `size`: a deviation as a share of the range, or a choice's chance."""
        self._spec, self._size = spaces.action, size
        self._actions = ActionDecoder(self._spec)
        # Apart from the noise that a stochastic policy takes from the same seeds.
        self._noise = EpisodeNoise(~seeds)
        low, high = self._spec.bounds()
        self._span = np.where(np.isfinite(high - low), high - low, 1.0)
        is_masked = spaces.action_mask and self._actions.is_choice
        self._masks = np.ones((len(seeds), sum(self._spec.choices)), bool) if is_masked else None

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        """Keeps the action masks, so that a random choice is an allowed one."""
        if self._masks is not None:
            self._masks[rows] = observations[ACTION_MASK]
        return observations

    def act(self, rows: Array, actions: Array) -> Array:
        """Returns the actions with Gaussian noise added, or now and then a random choice."""
        spec = self._spec
        if spec.kind == "box":
            shift = self._noise.normal(rows, spec.size).reshape(actions.shape)
            return self._actions.from_values(actions + self._size * self._span * shift)
        if self._actions.is_choice:
            scores = self._noise.uniform(rows, sum(spec.choices))
            masks = None if self._masks is None else self._masks[rows]
            drawn = self._actions.from_scores(scores, masks)
        else:
            drawn = self._actions.from_values(self._noise.uniform(rows, spec.size).round())
        is_random = self._noise.uniform(rows, spec.size).reshape(actions.shape) < self._size
        return np.where(is_random, drawn, actions)


class CrashRuleStage(Stage):
    """Applies the horizon and the crash rule to the steps of a batch."""

    def __init__(self, rules: EndingRules, count: int) -> None:
        self._rules = rules
        self._steps_left = np.full(count, rules.horizon)
        self._returns = np.zeros(count)
        self.flags: Array = np.zeros(count, dtype=np.uint8)
        self.interrupted = np.zeros(count, dtype=bool)
        """Marks the episodes that were truncated early, and might otherwise have gone on."""

    def judge(self, rows: Array, step: Step) -> Step:
        """Returns the raw step with each episode's outcome decided by the horizon and the rule."""
        assert isinstance(step, RawStep)
        return Step(
            outcomes=self._decide_outcomes(rows, step),
            observations=step.observations,
            states=step.states,
            rewards=step.rewards,
        )

    def _decide_outcomes(self, rows: Array, step: RawStep) -> Array:
        """Returns each episode's outcome after this step, and flags passes that may be failures."""
        rule, function, env_steps = self._rules.crash, self._rules.function, step.returned
        self._steps_left[rows] -= 1
        self._returns[rows] += step.rewards
        ended = step.terminated | step.truncated | (self._steps_left[rows] == 0)
        has_ended = ended.any()
        crashed = self._ending_fails(rule, rows, step, ended) if has_ended else ended.copy()
        if key := rule.info:
            values = [(returned[4] or {}).get(key, _ABSENT) for returned in env_steps]
            if not (self.flags & _INFO_KEY_SEEN).all():
                self.flags[rows[[value is not _ABSENT for value in values]]] |= _INFO_KEY_SEEN
            subject = f"The info's {key!r} is"
            for index, value in enumerate(values):
                if not (value is False or value is np.False_ or value is _ABSENT):
                    crashed[index] |= _as_truth_value(value, subject, True)
        if function:
            with as_episode_error("The crash function"):
                answers = [function(*returned) for returned in env_steps]
            subject = "The crash function returned"
            crashed |= [_as_truth_value(answer, subject, False) for answer in answers]
        if has_ended and not crashed[ended].all():
            self._flag_terminations(rows, step, step.terminated & ~crashed)
            self._flag_truncations(rows, step, ended & ~step.terminated & ~crashed)
        return np.where(crashed, Outcome.CRASH, ended * Outcome.PASS).astype(np.int8)

    def _ending_fails(self, rule: CrashRule, rows: Array, step: RawStep, ended: Array) -> Array:
        """Returns a mask of the episodes whose way of ending, or whose rewards, meet the rule."""
        crashed = np.where(step.terminated, bool(rule.terminated), ended & bool(rule.truncated))
        if rule.truncated_early is not None:
            crashed[self._is_truncated_early(rows, step)] = rule.truncated_early
        if rule.return_below is not None:
            crashed |= ended & (self._returns[rows] < rule.return_below)
        if rule.last_reward_below is not None:
            crashed |= ended & (step.rewards < rule.last_reward_below)
        if step.penalised is not None and rule.terminated is not False and not rule.replaces_known:
            crashed |= step.penalised
        return crashed

    def _is_truncated_early(self, rows: Array, step: RawStep) -> Array:
        """Returns a mask of the episodes truncated before the horizon, but not by a time limit."""
        is_early = step.truncated & ~step.terminated & (self._steps_left[rows] > 0)
        return np.asarray(is_early if step.timed_out is None else is_early & ~step.timed_out)

    def _flag_terminations(self, rows: Array, step: RawStep, passing: Array) -> None:
        """Flags the passing terminations that are not known to be successes."""
        rule, usual = self._rules.crash, self._rules.usual
        if rule.terminated is False or not passing.any():
            return
        if usual and usual.return_below is None:
            unjudged = passing & self._ending_fails(usual, rows, step, passing)
        elif rule.truncated:
            # The user has said that running out of time is the failure.
            return
        else:
            unjudged = _exclude_successes(passing, step)
        self.flags[rows[unjudged]] |= np.uint8(Flag.UNJUDGED_END)

    def _flag_truncations(self, rows: Array, step: RawStep, passing: Array) -> None:
        """Flags the passing truncations that come early and are not known to be fine."""
        rule, usual = self._rules.crash, self._rules.usual
        if not passing.any():
            return
        if rule.replaces_known and usual:
            left_out = passing & self._ending_fails(usual, rows, step, passing)
            self.flags[rows[left_out]] |= np.uint8(Flag.UNJUDGED_END)
        if step.timed_out is not None:
            self.interrupted[rows[step.timed_out & passing]] = True
        if rule.truncated_early is None and rule.truncated is None:
            is_early = passing & self._is_truncated_early(rows, step)
            cut_short = rows[_exclude_successes(is_early, step)]
            self.flags[cut_short] |= np.uint8(Flag.CUT_SHORT)
            self.interrupted[cut_short] = True


def start_episodes(
    environment: Environment, cases: Cases, rerun: int = 0, action_noise: float = 0.0
) -> Episodes:
    """Starts an episode for each case, behind the stages for action noise and the crash rule."""
    stages: list[Stage] = []
    if action_noise:
        seeds = cases.noise_seeds(rerun)
        stages.append(ActionNoiseStage(environment.info.spaces, seeds, action_noise))
    if environment.rules:
        stages.append(CrashRuleStage(environment.rules, len(cases)))
    simulator = environment.start(cases)
    return Pipeline(simulator, stages) if stages else simulator


class Pipeline(Episodes):
    """A batch of episodes whose actions, outcomes and observations pass through stages."""

    def __init__(self, simulator: Episodes, stages: Sequence[Stage]) -> None:
        self.simulator = simulator
        self.worlds = simulator.worlds
        self._stages = stages

    @cached_property
    def first(self) -> Step:  # type: ignore[override]
        """The step after the reset, with its observations passed through the stages."""
        step = self.simulator.first
        return self._apply_observation_stages(np.arange(len(step)), step)

    def step(self, rows: Array, actions: Array) -> Step:
        """Passes the actions through the stages, steps the simulator, and lets the stages judge."""
        self.simulator.note_actions(rows, actions)
        for stage in self._stages:
            actions = stage.act(rows, actions)
        step = self.simulator.step(rows, actions)
        for stage in self._stages:
            step = stage.judge(rows, step)
        return self._apply_observation_stages(rows, step)

    def own_actions(self, rows: Array) -> Array:
        """Returns the actions of the simulator's own policy."""
        return self.simulator.own_actions(rows)

    def extras(self) -> Arrays:
        """Returns the simulator's extra columns, merged with those of the stages."""
        stage_extras = (stage.extras for stage in self._stages if stage.extras)
        return reduce(operator.or_, stage_extras, self.simulator.extras())

    def signals(self, row: int) -> Array | None:
        """Returns an episode's signals from the stage that records them, or the simulator's."""
        stage_signals = (stage.signals(row) for stage in self._stages)
        recorded = next((signals for signals in stage_signals if signals is not None), None)
        return self.simulator.signals(row) if recorded is None else recorded

    def flags(self) -> Array | None:
        """Returns the union of the simulator's and the stages' flags; None if none has any."""
        all_flags = [self.simulator.flags(), *(stage.flags for stage in self._stages)]
        present = [flags for flags in all_flags if flags is not None]
        return reduce(np.bitwise_or, present) if present else None

    def picture(self) -> Array:
        """Returns the simulator's RGB picture of the one episode."""
        return self.simulator.picture()

    def stop_watching(self) -> None:
        """Tells the simulator to stop reading its external worlds."""
        self.simulator.stop_watching()

    def close(self) -> None:
        self.simulator.close()

    def _apply_observation_stages(self, rows: Array, step: Step) -> Step:
        """Returns the step with the observations that the policy gets. The states stay true."""
        seen = self.simulator.sense(step.observations)
        for stage in self._stages:
            seen = stage.observe(rows, seen)
        seen = self.simulator.present(rows, seen)
        return step if seen is step.observations else replace(step, observations=seen)


def _exclude_successes(mask: Array, step: RawStep) -> Array:
    """Returns the mask without the episodes whose info reports a success."""
    remaining = mask.copy()
    for index in np.flatnonzero(mask).tolist():
        remaining[index] = not _is_success(step.returned[index][4])
    return remaining


def _is_success(info: Any) -> bool:
    """Returns whether a step's info reports a success. NaN, a word or a fraction is none."""
    reports = (info[key] for key in ("is_success", "success") if key in (info or {}))
    return any(np.any(np.asarray(report) == 1) for report in reports)


def _as_truth_value(value: Any, subject: str, may_be_cost: bool) -> bool:
    """Returns a crash signal of the user's as true or false, and refuses a margin or an array.

    A count reads as true or false. A margin does not, since both its signs would be true.
    """
    if value is False or value is True or value is None:
        return bool(value)
    if hasattr(value, "shape"):
        if np.prod(value.shape) != 1:
            raise SetupError(
                f"{subject} an array of shape {tuple(value.shape)}; it should be true or false."
            )
        value = value.item()
    if isinstance(value, int | float):
        is_count = isinstance(value, int) or value in (0, 1)
        if not (value >= 0 and (is_count or may_be_cost)):
            raise SetupError(
                f"{subject} {value:g}, and any number but 0 would count as a crash; it should be "
                "true or false, so compare it, as in `margin < 0`."
            )
    return bool(value)

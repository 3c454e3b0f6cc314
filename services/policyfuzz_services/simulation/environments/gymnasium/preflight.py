"""The preflight checks of a Gymnasium environment: its crash rule, generators and inputs."""

import random
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EndingRules, Environment, RawStep, Step
from policyfuzz_services.domain.errors import EpisodeError, RestartError, suggest
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.notices import environments as notices
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spaces import (
    ACTION_MASK,
    Spaces,
    TensorSpec,
    idle_action,
    random_action,
)
from policyfuzz_services.domain.spec import InputSpec
from policyfuzz_services.domain.summary import CRASH_RULE, INFO_KEY, Finding
from policyfuzz_services.physics.attributes import AttributePath
from policyfuzz_services.rollout.pipeline import CrashRuleStage, Pipeline, Stage
from policyfuzz_services.runtime.user_code import as_episode_error
from policyfuzz_services.simulation.environments.gymnasium.episodes import reset_env
from policyfuzz_services.simulation.environments.gymnasium.first_observation import flatten_numbers
from policyfuzz_services.simulation.environments.gymnasium.inputs import EpisodeStart, MakeEnv
from policyfuzz_services.simulation.shared_state import UserCode, state_digest

_RANDOM_EPISODES = 16
_RANDOM_PLAY_SECONDS = 10.0
_GENERATOR_STEPS, _GENERATOR_DEPTH = 5, 2


def examine_crash_rule(environment: Environment, has_requirements: bool) -> Iterator[Finding]:
    """Plays random actions, and yields findings on whether the crash rule can take effect."""
    rules = environment.rules
    assert rules
    rule, keys = rules.crash, _InfoKeyRecorder()
    if not rule.names_a_failure:
        return
    has_crashed = False
    # Random actions may break an environment that the agent never would.
    with suppress(RestartError, EpisodeError), as_episode_error():
        for outcome in _random_play_outcomes(environment, rules, keys):
            has_crashed |= outcome == Outcome.CRASH
            if has_crashed and (not rule.info or rule.info in keys.seen):
                break
    if rule.info:
        yield _examine_info_key(rule.info, keys, UserCode(environment.code))
    if has_crashed:
        yield Finding(name=CRASH_RULE, passed=True, detail="Random actions meet the crash rule.")
    elif has_requirements and rule.is_termination_alone:
        yield Finding.of(CRASH_RULE, notices.NEVER_TERMINATED())
    else:
        yield Finding.of(CRASH_RULE, notices.CRASH_RULE_UNMET())


def examine_generators(
    make: MakeEnv, starts: list[EpisodeStart], action: TensorSpec
) -> Iterator[Finding]:
    """Yields a finding for each of the environment's generators that the seed does not reach.

    Each episode has a new instance, so a generator that is seeded in a constructor repeats its
    draws in all of them. `starts` have different seeds.
    """
    seeded, drawn_from = [], set[str]()
    for start in starts:
        with make(start) as env:
            initial = _generator_states(env)
            reset_env(env, start.seed, start.options)
            seeded.append(_generator_states(env))
            rng = np.random.default_rng(0)
            # Whether it can take random actions is for others to report.
            with suppress(Exception):
                for _ in range(_GENERATOR_STEPS if initial else 0):
                    if any(env.step(random_action(action, None, rng)[0])[2:4]):
                        break
            final = _generator_states(env)
            drawn_from |= {name for name in final if final[name] != initial.get(name)}
        if not seeded[0]:
            return
    for name in sorted(drawn_from):
        if name in seeded[0] and all(states.get(name) == seeded[0][name] for states in seeded):
            yield Finding.of(f"generator {name}", notices.FIXED_GENERATOR(generator=name))


def examine_first_observation(
    make: MakeEnv, starts: list[EpisodeStart], inputs: Mapping[str, InputSpec], spaces: Spaces
) -> Iterator[Finding]:
    """Yields a finding for each attribute input that the first observation fails to show.

    It tests the attributes that are set to real numbers, which no element equals by chance.
    """
    paths = {
        name: spec.attribute
        for name, spec in inputs.items()
        if spec.attribute and not (spec.choices or spec.integer)
    }
    if not paths:
        return
    stale = []
    # Whether the environment can take these steps is for others to report.
    with suppress(Exception):
        observations = [_first_two_observations(make, start, spaces) for start in starts]
        with make(replace(starts[0], attributes={})) as env:
            reset_env(env, starts[0].seed, starts[0].options)
            for name, path in paths.items():
                old = np.float32(AttributePath(path).get(env.unwrapped))
                new_values = [np.float32(start.attributes[path]) for start in starts]
                pairs = zip(observations, new_values, strict=True)
                shows_late = [(first == old) & (second == new) for (first, second), new in pairs]
                if len(set(new_values)) > 1 and np.all(shows_late, axis=0).any():
                    stale.append(name)
    for name in stale:
        yield Finding.of(
            f"first observation of {name}", notices.STALE_FIRST_OBSERVATION(input=name)
        )


class _InfoKeyRecorder(Stage):
    """A pipeline stage that records which keys and words occur in the steps' infos."""

    def __init__(self) -> None:
        self.steps = 0
        self.seen: set[str] = set()
        self.inner: dict[str, str] = {}
        """The words that stand within an info's values, and under which key."""

    def judge(self, rows: Array, step: Step) -> Step:
        """Records the keys and the words in each episode's info, and passes the step on."""
        assert isinstance(step, RawStep)
        self.steps += 1
        for *_, info in step.returned:
            for key, value in (info or {}).items():
                self.seen.add(str(key))
                if isinstance(value, str):
                    self.inner[value] = str(key)
                elif isinstance(value, dict):
                    self.inner |= dict.fromkeys(map(str, value), str(key))
        return step


def _examine_info_key(key: str, keys: _InfoKeyRecorder, code: UserCode) -> Finding:
    """Returns the finding on whether the info key that the crash rule names can ever occur."""
    if key in (seen := keys.seen):
        return Finding(name=INFO_KEY, passed=True, detail=f"The info has the key {key!r}.")
    missing = f"No step's info had the key {key!r}, which the crash rule names"
    if key in keys.inner:
        advice = (
            f"it stands within the value of {keys.inner[key]!r}, so read it in a crash function."
        )
        return Finding(name=INFO_KEY, passed=False, detail=f"{missing}; {advice}")
    # Some environments set such a key only when it is true.
    if not keys.steps or any(_may_spell(text, key) for text in code.strings()):
        return Finding.of(INFO_KEY, notices.INFO_KEY_UNSEEN(key=key))
    advice = suggest(key, seen) if seen else "every info was empty."
    return Finding(name=INFO_KEY, passed=False, detail=f"{missing}; {advice}")


def _may_spell(text: str, key: str) -> bool:
    """Whether a string of the user's code is the key, or its fixed part as in f"hit_{thing}"."""
    is_start = key.startswith(text) and not text[-1:].isalnum()
    is_end = key.endswith(text) and not text[:1].isalnum()
    return text == key or (len(text) > 2 and (is_start or is_end))


def _corner_inputs(space: InputSpace, inputs: Array, rng: np.random.Generator) -> Array:
    """Returns the inputs moved to the ends of their ranges, where a rare failure is likeliest."""
    if not space.mutable.any():
        return inputs[:0]
    is_high = np.asarray(rng.random(inputs.shape) < 0.5)
    # Twice each, for both ways of acting.
    is_high[:2], is_high[2:4] = True, False
    return np.where(space.mutable, np.where(is_high, space.high, space.low), inputs)


def _random_play_outcomes(
    environment: Environment, rules: EndingRules, keys: _InfoKeyRecorder
) -> Iterator[int]:
    """Plays random actions for a limited time, and yields the outcome of each step."""
    info = environment.info
    rng, row = np.random.default_rng(0), np.arange(1)
    deadline = time.monotonic() + _RANDOM_PLAY_SECONDS
    inputs = info.input_space.sample(_RANDOM_EPISODES, rng)
    inputs = np.vstack([inputs, _corner_inputs(info.input_space, inputs, rng)])
    cases = Cases.of(inputs, np.arange(len(inputs)))
    for index in range(len(cases)):
        simulator = environment.start(cases[index : index + 1])
        with closing(Pipeline(simulator, [keys, CrashRuleStage(rules, 1)])) as episodes:
            step, action = episodes.first, None
            while step.outcomes[0] == Outcome.RUNNING:
                if time.monotonic() > deadline:
                    return
                mask = step.observations.get(ACTION_MASK)
                # Every other episode holds one action, since random ones often cancel out.
                if action is None or mask is not None or index % 2 == 0:
                    action = random_action(info.spaces.action, mask, rng)
                step = episodes.step(row, action)
                yield step.outcomes[0]


def _generator_states(value: Any, depth: int = _GENERATOR_DEPTH) -> dict[str, object]:
    """Returns the state of each random generator in an object, apart from Gymnasium's own."""
    states: dict[str, object] = {}
    for name, part in getattr(value, "__dict__", {}).items():
        if isinstance(part, np.random.Generator | np.random.RandomState | random.Random):
            if name != "_np_random":
                states[name] = state_digest(part)
        elif isinstance(part, gymnasium.Env) and isinstance(value, gymnasium.Wrapper):
            states |= _generator_states(part, depth)
        elif depth and not callable(part) and not isinstance(part, type(random)):
            inner = _generator_states(part, depth - 1)
            states |= {f"{name}.{key}": state for key, state in inner.items()}
    return states


def _first_two_observations(
    make: MakeEnv, start: EpisodeStart, spaces: Spaces
) -> tuple[Array, Array]:
    """Returns the flattened observations after the reset and after one step."""
    with make(start) as env:
        first = flatten_numbers(reset_env(env, start.seed, start.options)[0])
        second = flatten_numbers(env.step(idle_action(spaces)[0])[0])
    return first, second

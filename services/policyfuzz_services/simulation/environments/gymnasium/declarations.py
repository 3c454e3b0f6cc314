"""Tests with random actions whether a crash rule can take effect."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import (
    Environment,
    RawStep,
    Rules,
    Step,
)
from policyfuzz_services.domain.errors import EpisodeError, RestartError, suggest
from policyfuzz_services.domain.notices.environments import (
    CRASH_RULE_UNMET,
    INFO_KEY_UNSEEN,
    NEVER_TERMINATED,
)
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spaces import ACTION_MASK, InputSpace
from policyfuzz_services.domain.summary import CRASH_RULE, INFO_KEY, Finding
from policyfuzz_services.rollout.pipeline import Pipeline
from policyfuzz_services.rollout.stages.crash_rule import CrashRuleStage
from policyfuzz_services.rollout.stages.stage import Stage
from policyfuzz_services.rollout.trial import random_action
from policyfuzz_services.runtime.user_errors import as_episode_error
from policyfuzz_services.simulation.shared_state import UserCode

_EPISODES = 16
_SECONDS = 10.0


class _InfoKeys(Stage):
    def __init__(self) -> None:
        self.steps = 0
        self.seen: set[str] = set()
        self.inner: dict[str, str] = {}
        """The words that stand within an info's values, and under which key."""

    def judge(self, rows: Array, step: Step) -> Step:
        assert isinstance(step, RawStep)
        self.steps += 1
        for key, value in (item for *_, info in step.returned for item in (info or {}).items()):
            self.seen.add(str(key))
            words = [value] if isinstance(value, str) else value if isinstance(value, dict) else ()
            self.inner |= dict.fromkeys(map(str, words), str(key))
        return step


def examine_rule(environment: Environment, has_requirements: bool) -> Iterator[Finding]:
    rules = environment.rules
    assert rules
    rule, keys = rules.crash, _InfoKeys()
    if not rule.can_hold:
        return
    has_crashed = False
    # Random actions may break an environment that the agent never would.
    with suppress(RestartError, EpisodeError), as_episode_error():
        for outcome in _random_steps(environment, rules, keys):
            has_crashed |= outcome == Outcome.CRASH
            if has_crashed and (not rule.info or rule.info in keys.seen):
                break
    if rule.info:
        yield _info_key(rule.info, keys, UserCode(environment.code))
    if has_crashed:
        yield Finding(name=CRASH_RULE, passed=True, detail="Random actions meet the crash rule.")
    elif has_requirements and rule.is_termination_alone:
        yield Finding.of(CRASH_RULE, NEVER_TERMINATED())
    else:
        yield Finding.of(CRASH_RULE, CRASH_RULE_UNMET())


def _info_key(key: str, keys: _InfoKeys, code: UserCode) -> Finding:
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
        return Finding.of(INFO_KEY, INFO_KEY_UNSEEN(key=key))
    advice = suggest(key, seen) if seen else "every info was empty."
    return Finding(name=INFO_KEY, passed=False, detail=f"{missing}; {advice}")


def _may_spell(text: str, key: str) -> bool:
    """Also as the fixed part of a name such as f"hit_{thing}"."""
    is_start = key.startswith(text) and not text[-1:].isalnum()
    is_end = key.endswith(text) and not text[:1].isalnum()
    return text == key or (len(text) > 2 and (is_start or is_end))


def _corners(space: InputSpace, inputs: Array, rng: np.random.Generator) -> Array:
    """Returns the inputs moved to the ends of their ranges, where a rare failure is likeliest."""
    if not space.mutable.any():
        return inputs[:0]
    is_high = np.asarray(rng.random(inputs.shape) < 0.5)
    # Twice each, for both ways of acting.
    is_high[:2], is_high[2:4] = True, False
    return np.where(space.mutable, np.where(is_high, space.high, space.low), inputs)


def _random_steps(environment: Environment, rules: Rules, keys: _InfoKeys) -> Iterator[int]:
    info = environment.info
    rng, row = np.random.default_rng(0), np.arange(1)
    deadline = time.monotonic() + _SECONDS
    inputs = info.input_space.sample(_EPISODES, rng)
    inputs = np.vstack([inputs, _corners(info.input_space, inputs, rng)])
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

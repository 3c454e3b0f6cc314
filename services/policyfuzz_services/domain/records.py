"""Cases, results and tests, as batches of columns, and their digest.

episodes.proto specifies each field.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum, IntFlag
from functools import cached_property
from typing import Literal

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array, Arrays, Batch, Rows
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.randomness import hash_rows, splitmix64
from policyfuzz_services.domain.spaces import TensorSpec

NO_TEST = -1
NO_GENERATION = -1


class Outcome(IntEnum):
    """How an episode ended. Only `CRASH` says anything against the agent."""

    RUNNING = 0
    PASS = 1
    CRASH = 2
    STOPPED = 3
    INVALID = 4
    ERROR = 5


class Verdict(IntEnum):
    """What the validator says of a crash: `VALID` if it succeeds on the same case."""

    NONE = 0
    VALID = 1
    UNCONFIRMED = 2
    UNCHECKED = 3


class Flag(IntFlag):
    """Facts about an episode that become notices, such as an ending that no rule judges."""

    UNJUDGED_END = 1
    INFO_KEY_SEEN = 2
    RAN_ALONE = 4
    CUT_SHORT = 8


class Phase(IntEnum):
    """Whether a test belongs to the random initial phase or to the guided search."""

    INITIAL = 1
    SEARCH = 2


class Origin(IntEnum):
    """How a strategy came by a case."""

    RANDOM = 1
    PROBE = 2
    MUTANT = 3
    GENERATED = 4


class Needs(Model):
    """What a rollout must return beyond the cheap columns of `Results`."""

    trajectories: Literal["none", "crashes", "all"] = "none"
    descriptors: bool = False
    pause_step: int | None = None
    """The step after which the caller is asked which episodes to stop."""
    signals: bool = False
    """Whether trajectories include the recorded signals."""
    seen: bool = False
    """Whether trajectories hold what the policy saw, in place of the true states."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Cases(Batch):
    """Inputs with their environment seeds. Each case fixes one episode completely."""

    ids: Array
    inputs: Array
    env_seeds: Array

    @classmethod
    def of(cls, inputs: Array, env_seeds: Array | int = 0) -> Self:
        """Returns cases for the inputs, numbered from 0, for use outside a campaign."""
        count = len(inputs)
        return cls(
            ids=np.arange(count),
            inputs=np.asarray(inputs, dtype=np.float64),
            env_seeds=np.full(count, env_seeds, dtype=np.int64),
        )

    def hashes(self) -> Array:
        """Returns a 64-bit hash of each case's input and environment seed."""
        return hash_rows(self.inputs, self.env_seeds)

    def noise_seeds(self, rerun: int) -> Array:
        """Returns the seed of all the noise within each episode. Each `rerun` has other seeds."""
        return splitmix64(self.hashes() ^ np.uint64(rerun))


@dataclass(frozen=True, kw_only=True, eq=False)
class Trajectories(Batch):
    """The steps of episodes, end to end. Each begins with its reset, with no action or reward."""

    lengths: Array
    states: Array
    actions: Array
    rewards: Array
    signals: Array | None = None

    def __post_init__(self) -> None:
        """Checks that the lengths add up to the number of rows in each column."""
        if not self.lengths.sum() == len(self.states) == len(self.actions) == len(self.rewards):
            raise SetupError("The lengths of Trajectories do not add up to their rows.")

    @classmethod
    def empty(cls, count: int, state_size: int, action: TensorSpec) -> Self:
        """Returns placeholders of length 0 for `count` episodes that were not kept."""
        return cls(
            lengths=np.zeros(count, dtype=np.int64),
            states=np.zeros((0, state_size), dtype=np.float32),
            actions=np.zeros((0, *action.shape), dtype=action.dtype),
            rewards=np.zeros(0),
        )

    @cached_property
    def starts(self) -> Array:
        """The index of each episode's first row."""
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    def spans(self) -> Iterator[slice]:
        """Yields the slice of each episode's rows."""
        return map(slice, self.starts.tolist(), (self.starts + self.lengths).tolist())

    def __getitem__(self, rows: Rows) -> Self:
        """Returns the selected episodes with all their steps. `rows` counts episodes, not steps."""
        lengths = self.lengths[rows]
        shift = self.starts[rows] - (np.cumsum(lengths) - lengths)
        flat = np.arange(lengths.sum()) + np.repeat(shift, lengths)
        return type(self)(
            lengths=lengths,
            states=self.states[flat],
            actions=self.actions[flat],
            rewards=self.rewards[flat],
            signals=None if self.signals is None else self.signals[flat],
        )

    def only(self, kept: Array) -> Self:
        """Returns a copy in which the episodes outside the mask `kept` are empty."""
        return replace(self[kept], lengths=np.where(kept, self.lengths, 0))


@dataclass(frozen=True, kw_only=True, eq=False)
class Results(Batch):
    """What happened in each episode of a batch."""

    outcomes: Array
    verdicts: Array
    steps: Array
    returns: Array
    final_states: Array
    trajectory_hashes: Array
    extras: Arrays
    errors: list[str]
    descriptors: Array | None = None
    trajectories: Trajectories | None = None
    flags: Array | None = None
    margins: Array | None = None
    rule_margins: Array | None = None

    def has(self, flag: Flag) -> Array:
        """Returns a mask of the episodes that have the flag."""
        if self.flags is None:
            return np.zeros(len(self), dtype=bool)
        return np.asarray(self.flags & np.uint8(flag) != 0)

    def flagged(self, flag: Flag) -> Self:
        """Returns a copy in which every episode has the flag."""
        return self if self.flags is None else replace(self, flags=self.flags | np.uint8(flag))

    @property
    def crashed(self) -> Array:
        """A mask of the episodes that crashed."""
        return np.asarray(self.outcomes == Outcome.CRASH)

    @property
    def counted(self) -> Array:
        """A mask of the crashes that count against the agent: all but the unconfirmed."""
        return np.asarray(self.crashed & (self.verdicts != Verdict.UNCONFIRMED))

    @property
    def passed(self) -> Array:
        """A mask of the episodes that passed."""
        return np.asarray(self.outcomes == Outcome.PASS)

    @property
    def complete(self) -> Array:
        """A mask of the episodes that ran to their own end, the only ones whose returns compare."""
        return np.asarray(self.passed | self.crashed)


@dataclass(frozen=True, kw_only=True, eq=False)
class Prefixes(Batch):
    """The first states of paused episodes, from which a strategy decides which to stop.

    A *prefix* is one episode's states up to the step at which its rollout pauses.
    """

    ids: Array
    states: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Proposals(Batch):
    """The cases that a strategy wants tested, with the lineage of each.

    A *lineage* is a first case, its *root*, and all the cases that descend from it by mutation.
    """

    cases: Cases
    phases: Array
    origins: Array
    generations: Array
    roots: Array
    parents: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Tests(Batch):
    """Finished tests: what was proposed, what happened, and when."""

    proposals: Proposals
    results: Results
    seconds: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Verdicts(Batch):
    """The validator's answer for each crash."""

    verdicts: Array
    extras: Arrays
    errors: list[str]


def drop_states(trajectories: Trajectories, mask: Array) -> Trajectories:
    """Returns the trajectories, in which the episodes in the mask keep only their actions.

    Their states and rewards become NaN, which tells the store to leave them out.
    """
    if not (rows := np.repeat(mask, trajectories.lengths)).any():
        return trajectories
    states, rewards = trajectories.states.copy(), trajectories.rewards.copy()
    states[rows], rewards[rows] = np.nan, np.nan
    return replace(trajectories, states=states, rewards=rewards)


def keep_episodes_with_states(trajectories: Trajectories) -> Trajectories:
    """Returns the trajectories, in which the episodes that have only their actions are empty."""
    lacks_states = trajectories.lengths > 0
    lacks_states[lacks_states] = np.isnan(trajectories.rewards[trajectories.starts[lacks_states]])
    return trajectories.only(~lacks_states) if lacks_states.any() else trajectories


def trajectory_from_actions(actions: Array, state_size: int) -> Trajectories:
    """Returns one episode of which only the actions are known; its states and rewards are NaN."""
    rows = len(actions) + 1
    return Trajectories(
        lengths=np.array([rows]),
        states=np.full((rows, state_size), np.nan, dtype=np.float32),
        actions=np.concatenate([np.zeros_like(actions, shape=(1, *actions.shape[1:])), actions]),
        rewards=np.full(rows, np.nan),
    )


def extend_digest(
    digest: bytes, cases: Cases, *, returns: Array, outcomes: Array, verdicts: Array, steps: Array
) -> bytes:
    """Returns a campaign's digest after more tests. docs/format.md defines the digest.

    The chain has one link for each test, so that it does not depend on where batches end.
    """
    real = np.column_stack([cases.inputs, returns]).astype("<f8")
    whole = np.column_stack([cases.env_seeds, outcomes, verdicts, steps]).astype("<i8")
    rows = np.hstack([real.view("<i8"), whole])
    for row in rows.view(f"V{8 * rows.shape[1]}").ravel().tolist():
        digest = hashlib.sha256(digest + row).digest()
    return digest

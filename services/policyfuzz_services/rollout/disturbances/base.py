"""The base class of disturbances, and what one knows about its batch of episodes."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from xxhash import xxh3_64_intdigest

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Step, Substeps
from policyfuzz_services.domain.physics import Only, Physics
from policyfuzz_services.domain.randomness import EpisodeNoise, splitmix64
from policyfuzz_services.domain.sensors import Sensors
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.physics.simulators import Simulators
from policyfuzz_services.rollout.pipeline import Stage

FOREVER = 2**61


@dataclass(frozen=True)
class Parameter:
    """A number that a spec may fix or vary, as a kind of disturbance declares it."""

    neutral: float | None = 0.0
    """The value that does nothing, and the default. None: `Disturbance.neutral` looks it up."""
    least: float = -math.inf
    most: float = math.inf
    is_time: bool = False
    """Whether the value is a time, which may have a unit. The disturbance gets it in steps."""
    is_delay: bool = False
    """Whether the time is a delay, which the disturbance gets in the context's substeps."""
    is_continuous: bool = False
    """Whether the time is a time constant, which the disturbance gets in seconds, unrounded."""
    refuses_too_short: bool = False
    """Whether a delay is refused that is always rounded to 0, though it is not 0."""
    is_circumstance: bool = False
    """Whether the value says when or where the disturbance acts, and not how much."""
    takes_any: bool = False
    """Whether the value may be any JSON value."""


WINDOW = {
    "at": Parameter(0, least=0, is_time=True, is_circumstance=True),
    "lasts": Parameter(FOREVER, least=0, is_time=True, is_circumstance=True),
}
SPREAD = {"spread": Parameter(least=0)}
"""The parameter of a kind that gives each joint its own value; see `Disturbance.spread_out`."""


@dataclass(kw_only=True)
class BatchContext(Stage):
    """What the stages of one batch share. As the first of the stages, it counts the steps."""

    spaces: Spaces
    horizon: int
    observation_groups: Mapping[str, Sequence[int]]
    action_groups: Mapping[str, Sequence[int]]
    seeds: Array
    substeps_per_step: int = 1
    has_exact_substeps: bool = True
    substeps: Substeps | None = None
    clock: Clock = field(default_factory=lambda: Clock(None))
    sensors: Sensors = field(default_factory=Sensors)
    physics: Simulators = field(default_factory=Simulators)
    changes: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """The physical disturbances, by the quantity that they change."""

    def __post_init__(self) -> None:
        self.steps = np.zeros(len(self.seeds), dtype=np.int64)
        self.ticks, self.is_in_step = 0, True
        """Whether the running episodes have all taken `ticks` steps, as they do in a rollout."""

    def act(self, rows: Array, actions: Array) -> Array:
        """Notes whether the running episodes are all at the same step; actions pass unchanged."""
        self.is_in_step = self.is_in_step and set(self.steps[rows].tolist()) == {self.ticks}
        return actions

    def judge(self, rows: Array, step: Step) -> Step:
        """Counts the step of each running episode, and passes the step on."""
        self.ticks += 1
        self.steps[rows] += 1
        return step


class Disturbance(Stage):
    """The base class of disturbances. An instance serves one batch of episodes.

    A `SetupError` from any method refuses the declaration.
    """

    parameters: ClassVar[Mapping[str, Parameter]] = {}
    alternatives: ClassVar[Sequence[str]] = ()
    """Parameters of which a spec may give only one."""
    settings: ClassVar[Mapping[str, bool]] = {}
    """The keys that take text, such as `body`, and whether each is required."""
    takes_only: ClassVar[bool] = False
    window: ClassVar[Mapping[str, Parameter]] = WINDOW
    takes_window: ClassVar[bool] = True
    needs_physics: ClassVar[bool] = False
    replaces: ClassVar[bool] = False
    """Whether a later event takes the place of an earlier one, where others would add to it."""
    in_sequence = False
    """Whether this instance is an event of a sequence."""

    def __init__(
        self,
        name: str,
        context: BatchContext,
        values: Arrays,
        given: Sequence[str],
        text: Mapping[str, str],
        only: Only,
    ) -> None:
        """Works out when the disturbance acts in each episode, and then calls `prepare`."""
        self.context = context
        self.values = values
        """A column over all the episodes for each parameter that is given or has a default."""
        self.given, self.text, self.only = given, text, only
        # By name and not by place or value, so that other disturbances leave its noise as it is.
        self._seeds = splitmix64(context.seeds ^ xxh3_64_intdigest(name.encode()))
        self.noise = EpisodeNoise(self._seeds)
        self.starts = values["at"]
        self.ends = self.starts + values.get("lasts", 1)
        self.is_constant = bool(((self.starts == 0) & (self.ends > context.horizon)).all())
        amounts = [
            values[key] != parameter.neutral
            for key, parameter in self.parameters.items()
            if key in given and not parameter.is_circumstance
        ]
        self.matters = np.any(amounts, axis=0) if amounts else np.ones(len(self.starts), bool)
        """Marks the episodes in which not every amount is neutral."""
        self.prepare()

    @classmethod
    def parameters_for(cls, keys: Collection[str]) -> Mapping[str, Parameter]:
        """Returns the parameters of a declaration that has these keys; by default `parameters`."""
        return cls.parameters

    @classmethod
    def neutral(cls, parameter: str, physics: Physics, text: Mapping[str, Any]) -> Any:
        """Looks up the environment's own value, for a parameter with no fixed neutral one.

        `text` has the settings, and `only`.
        """
        raise NotImplementedError

    def prepare(self) -> None:
        """Sets up what the disturbance keeps for the batch. No simulator exists yet."""

    def before_reset(self, row: int, physics: Physics) -> None:
        """Changes one episode's simulator before its reset, if the kind `needs_physics`."""

    def try_out(self, row: int, physics: Physics) -> None:
        """Applies the disturbance on trial, at the ends of its ranges, to find errors early."""

    def spread_out(self, parameter: str, count: int) -> Array:
        """Returns a parameter's value for each of `count` joints, as (episodes, joints).

        Each is uniform within ± `spread` around the episode's value, and cut to the parameter's
        limits. A joint's draw follows from the seed and its index alone, whatever `count` is.
        """
        noise = EpisodeNoise(self._seeds ^ xxh3_64_intdigest(parameter.encode()))
        offsets = 2 * noise.uniform(np.arange(len(self._seeds)), count) - 1
        values = self.values[parameter][:, None] + self.values["spread"][:, None] * offsets
        declared = self.parameters[parameter]
        return np.asarray(values.clip(declared.least, declared.most))

    def active(self, rows: Array, ahead: int = 0) -> Array:
        """Returns a mask of the episodes in which it acts on the coming step, or `ahead` later."""
        steps = self.context.steps[rows] + ahead
        return np.asarray((self.starts[rows] <= steps) & (steps < self.ends[rows]))

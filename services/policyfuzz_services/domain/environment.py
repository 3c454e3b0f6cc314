"""The base classes of environments and their episodes, and the records that describe them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from pydantic import Field, JsonValue

from policyfuzz_services.domain.batches import Array, Arrays, Batch
from policyfuzz_services.domain.errors import CannotDrawError, EpisodeError, SetupError
from policyfuzz_services.domain.failures import CrashRule
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.model import Count, Model, Positive, omitted_unless_set
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases, Needs, Outcome, Results, Trajectories
from policyfuzz_services.domain.sensors import Sensors
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.domain.suite import SuiteSpec

if TYPE_CHECKING:
    from policyfuzz_services.domain.summary import Finding

VERDICT_EXTRAS = ("weak_verdict", "validator_")
"""The prefixes of the names of the extras that come with a verdict."""


class RobotInfo(Model):
    """How a robot's policy is connected to its scene. environment.proto specifies each field."""

    joints: list[str]
    joint_ids: list[int]
    actuator_ids: list[int]
    depths: list[int]
    term_sizes: list[int]
    decimation: int
    timestep: float
    fallen_height: float
    is_flat: bool
    task: str = omitted_unless_set("locomotion")
    endings: list[str] = Field(default_factory=lambda: ["fall"])
    motion_steps: int = omitted_unless_set(0)
    trunk_bodies: list[str] = omitted_unless_set([])
    torque_limits: list[float] = omitted_unless_set([])
    continuous_torques: list[float] = omitted_unless_set([])


class ScriptInfo(Model):
    """The files that a sim2sim script reads. environment.proto specifies each field."""

    files: list[str]
    actor_file: str | None = None


class EnvironmentInfo(Model):
    """What services need to know of an environment. environment.proto specifies each field."""

    input_space: InputSpace
    spaces: Spaces
    horizon: int
    state_size: int
    state_low: list[float]
    state_high: list[float]
    descriptor_size: int
    extras: list[str] = Field(default_factory=list)
    progress_extra: str | None = None
    progress_margin: float = 0.0
    low_return: float | None = None
    repeatable: bool = True
    external: bool = False
    parallel_episodes: int = 64
    initial_size: int = 1_000
    nominal_rate: float = 100.0
    default_agent: str | None = None
    default_validator: str | None = None
    strategy_settings: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    state_names: list[str] = Field(default_factory=list)
    step_seconds: float | None = None
    requirements: dict[str, str] = Field(default_factory=dict)
    signals: dict[str, str] = Field(default_factory=dict)
    recorded_signals: list[str] = Field(default_factory=list)
    robot: RobotInfo | None = None
    efficient_batch_size: int = omitted_unless_set(1)
    step_cost: float = omitted_unless_set(0.0)
    independent_episodes: bool = omitted_unless_set(False)
    script: ScriptInfo | None = omitted_unless_set(None)
    suite: SuiteSpec | None = omitted_unless_set(None)

    @property
    def trajectory_bytes(self) -> int:
        """The size of one episode's record if it runs to the horizon."""
        numbers = 8 * (1 + len(self.recorded_signals))
        return (self.horizon + 1) * (4 * self.state_size + self.spaces.action.nbytes + numbers)

    @property
    def verdict_extras(self) -> list[str]:
        """The names of the extras that come with a verdict."""
        return ["weak_verdict", *(f"validator_{n}" for n in ("outcome", "return", *self.extras))]

    def show_case(self, cases: Cases, row: int) -> str:
        """Returns one case as text: its input and, unless that is a seed, its environment seed."""
        text = self.input_space.show(cases.inputs[row])
        is_seed = self.input_space.coordinates[0].kind == "seed"
        return text if is_seed else f"{text}; environment seed {cases.env_seeds[row]}"

    def refuse_errors(self, cases: Cases, results: Results) -> None:
        """Raises `EpisodeError` for the first episode that ended in an error, if there is one.

        This serves work that leaving out the broken episodes would bias.
        """
        for row, error in enumerate(results.errors):
            if error:
                raise EpisodeError(f"On {self.show_case(cases, row)}: {error}")

    def error_results(self, messages: list[str], needs: Needs) -> Results:
        """Returns one `ERROR` row for each message, shaped like this environment's results."""
        count = len(messages)
        none_kept = Trajectories.empty(count, self.state_size, self.spaces.action)
        if needs.signals:
            none_kept = replace(none_kept, signals=np.zeros((0, len(self.recorded_signals))))
        return Results(
            outcomes=np.full(count, Outcome.ERROR, dtype=np.int8),
            verdicts=np.zeros(count, dtype=np.int8),
            steps=np.zeros(count, dtype=np.int64),
            returns=np.zeros(count),
            final_states=np.zeros((count, self.state_size), dtype=np.float32),
            trajectory_hashes=np.zeros(count, dtype=np.uint64),
            extras={name: np.full(count, np.nan) for name in self.extras},
            errors=messages,
            descriptors=np.zeros((count, self.descriptor_size)) if needs.descriptors else None,
            trajectories=None if needs.trajectories == "none" else none_kept,
            flags=np.zeros(count, dtype=np.uint8),
            margins=np.full(count, np.nan),
            rule_margins=np.full(count, np.nan),
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Step(Batch):
    """The state of some episodes after a reset or a step, with one row for each."""

    outcomes: Array
    observations: Arrays
    states: Array
    rewards: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class RawStep(Step):
    """A step as Gymnasium returns it, whose outcomes are left to the environment's `rules`."""

    terminated: Array
    truncated: Array
    returned: list[Any]
    """Each episode's (observation, reward, terminated, truncated, info)."""
    timed_out: Array | None = None
    """Marks the truncations that come from a time limit of the environment's own."""
    penalised: Array | None = None
    """Marks the episodes that a known task has terminated with its penalty."""


@dataclass(frozen=True, kw_only=True)
class EndingRules:
    """The rules that say when an episode ends, and when that is a crash."""

    horizon: int
    crash: CrashRule
    function: Callable[..., Any] | None = None
    """The loaded function that the crash rule names."""
    usual: CrashRule | None = None
    """The rule that the environment has by default, if it is a well-known one."""


@dataclass(frozen=True, kw_only=True, eq=False)
class World:
    """The address of an external simulator, and the actor in it that a policy controls."""

    __pydantic_config__ = Batch.__pydantic_config__

    address: str
    actor: int
    route: Array


class FrameSelection(Model):
    """The choice of an episode's steps that are filmed. The last step always is."""

    most_per_second: Positive
    least_gap: Count = 1
    last_seconds: Positive | None = None

    def gap(self, steps_per_second: float) -> int:
        """Returns the number of steps from one filmed step to the next."""
        return max(math.ceil(steps_per_second / self.most_per_second), self.least_gap)

    def steps(self, last: int, steps_per_second: float) -> list[int]:
        """Returns the steps to film, in order, in an episode that ends at the step `last`."""
        gap = self.gap(steps_per_second)
        if not self.last_seconds:
            return [*range(0, last, gap), last]
        count = max(2, round(self.last_seconds * steps_per_second / gap))
        return sorted(range(last, -1, -gap)[:count])


@dataclass(frozen=True)
class Footage:
    """Pictures of an episode, taken as they are asked for. Close `pictures` after use."""

    frames_per_second: float
    pictures: Generator[Array, None, None]


class Substeps(ABC):
    """The physics steps within one step, for delays that are no whole number of steps."""

    per_step: int

    def take_whole_delay(self, steps: int) -> bool:
        """Returns whether `delay_actions` should also get a delay's whole steps, up to `steps`.

        Each delay calls this once, before the first step.
        """
        return False

    @abstractmethod
    def delay_actions(self, rows: Array, columns: Array, substeps: Array) -> None:
        """Delays the given elements of the coming step's action by `substeps` physics steps."""

    def expect_jitter(self, steps: int) -> None:
        """Prepares to take the whole of a delay that varies, and stays under `steps` steps."""
        raise NotImplementedError

    def jitter_actions(self, rows: Array, columns: Array, substeps: Array) -> None:
        """Makes just the coming step's action arrive so many physics steps later still."""
        raise NotImplementedError

    @abstractmethod
    def earlier_observations(self, rows: Array, columns: Array, substeps: Array) -> Arrays:
        """Returns observations whose `columns` are from `substeps` physics steps ago."""


Rehearsal: TypeAlias = Callable[[Physics, Substeps], Callable[[Array], Array]]
"""Starts a batch's disturbances afresh on other physics, and returns a function that takes them
through one step: from the actions of all episodes to what the simulator would get.
"""


class Episodes(ABC):
    """A batch of episodes that run side by side and never affect each other. One thread uses it."""

    first: Step
    """The step after the reset.

    Read it only once the policy has been opened, since a simulator may tick for it then.
    """
    worlds: Sequence[World] = ()
    substeps: Substeps | None = None
    rehearsal: Rehearsal | None = None
    """Set by a scenario, for a simulator that gains from knowing its disturbances beforehand."""

    @abstractmethod
    def step(self, rows: Array, actions: Array) -> Step:
        """Advances the running episodes `rows` by one action each, and returns their new states.

        The step applies the horizon and the crash rule, unless the environment has `rules`. The
        arrays of the result belong to the caller.
        """

    def note_actions(self, rows: Array, actions: Array) -> None:  # noqa: B027 (optional)
        """Receives the policy's own actions before `step`, unchanged by any disturbance."""

    def sense(self, observations: Arrays) -> Arrays:
        """Returns the last step's true observations with any errors that the simulator models."""
        return observations

    def present(self, rows: Array, observations: Arrays) -> Arrays:
        """Returns the policy's input for the disturbed observations, as by adding a history."""
        return observations

    def own_actions(self, rows: Array) -> Array:
        """Returns what the environment's own policy does with the input that was presented last."""
        raise SetupError("The agent `script` acts only in the environment `script`.")

    def extras(self) -> Arrays:
        """Returns a float64 column, over all the episodes, for each name in the info's `extras`."""
        return {}

    def flags(self) -> Array | None:
        """Returns a uint8 column of `Flag`, over all the episodes; None if none has any."""
        return None

    def signals(self, row: int) -> Array | None:
        """Returns the info's `recorded_signals` after each step of an episode, as columns."""
        return None

    def picture(self) -> Array:
        """Returns an RGB picture of the one episode, if it was started to be drawn."""
        raise CannotDrawError("This environment cannot draw its episodes.")

    def stop_watching(self) -> None:  # noqa: B027 (optional)
        """Stops reading the worlds, before the policy is closed and may remove things from them."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Releases the simulators."""


class Environment(ABC):
    """Turns cases into episodes. It keeps no state between calls, and threads may share it."""

    info: EnvironmentInfo
    rules: EndingRules | None = None
    """The rules that the pipeline applies. If they are set, the episodes return a `RawStep`."""
    code: Sequence[object] = ()
    """The user's classes and functions that its episodes run, whose shared state is watched."""
    step_seconds: float | None = None
    """The simulated time of one step."""
    assumed_step_seconds: float | None = None
    """Fallback for `step_seconds`. Using it gives a notice that blocks a gate."""
    substeps: int = 1
    """The parts of a step to which delays are rounded. Above 1, the episodes have `substeps`."""
    has_exact_substeps: bool = True
    """Whether a delay of part of a step is simulated, and not approximated."""
    sensors: Sensors = Sensors()
    sensed: Spaces | None = None
    """The spaces before `Episodes.present`, if it has one."""
    observation_groups: Mapping[str, Sequence[int]] = {}
    """Names for several elements of the flattened observation at once."""
    action_groups: Mapping[str, Sequence[int]] = {}
    """Names for elements of the action, such as those of their joints."""
    plotted_signals: Sequence[str] = ()
    """The signals that show how near an episode came to the crash rule, and are always recorded."""
    ends_are_final: bool = True
    """Whether an episode that passes before the horizon is over, and not merely cut off."""

    @abstractmethod
    def start(self, cases: Cases) -> Episodes:
        """Resets one episode for each case; a case that is refused starts as `INVALID`."""

    def start_with_physics(
        self, cases: Cases, prepare: Callable[[Physics], None], drawn: bool = False
    ) -> Episodes:
        """Starts episodes, and hands their `Physics` to `prepare` before the reset.

        There is one call for each case, in order, or one for a simulator that runs the whole batch.
        With `drawn` there is one case, and the episodes have a `picture`.
        """
        if drawn:
            raise CannotDrawError("This environment cannot draw its episodes.")
        for _ in range(len(cases)):
            prepare(Physics())
        return self.start(cases)

    def without(self, disturbances: Sequence[str]) -> "Environment":
        """Returns the environment in which these disturbances never act, for the same cases."""
        return self

    @property
    def samples_its_space(self) -> bool:
        """Whether random inputs are drawn from the input space alone, with no custom `sample`."""
        return type(self).sample is Environment.sample

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Draws `count` random inputs."""
        return self.info.input_space.sample(count, rng)

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        """Returns a descriptor for each episode; by default its mean state and its final state."""
        sums = np.add.reduceat(trajectories.states, trajectories.starts, dtype=np.float64)
        final = trajectories.states[trajectories.starts + trajectories.lengths - 1]
        return np.hstack([sums / trajectories.lengths[:, None], final])

    def margins(self, trajectories: Trajectories, returns: Array, extras: Arrays) -> Array | None:
        """Returns how far each episode stayed from the crash rule; None if that is not known."""
        return None

    def examine(self, afterwards: bool) -> list["Finding"]:
        """Tests the declarations, or an external simulator before or after policies ran on it."""
        return []

    def film(self, inputs: Array, env_seed: int, actions: Array) -> Iterator[Array]:
        """Yields an RGB picture of one case after the reset and after each action."""
        return self._replay_and_draw(inputs, env_seed, actions, range(len(actions) + 1))

    def pictures(
        self, inputs: Array, env_seed: int, actions: Array, steps: Sequence[int]
    ) -> Iterator[Array]:
        """Yields pictures of one case after the given numbers of steps, which increase."""
        # An environment with a `film` of its own draws every step.
        if type(self).film is Environment.film:
            return self._replay_and_draw(inputs, env_seed, actions, steps)
        wanted, frames = set(steps), enumerate(self.film(inputs, env_seed, actions))
        return (picture for step, picture in frames if step in wanted)

    def on_screen(self) -> AbstractContextManager[None]:
        """Returns a context in which episodes are drawn in a window, and not into pictures."""
        raise CannotDrawError("This environment has no viewer.")

    def _replay_and_draw(
        self, inputs: Array, env_seed: int, actions: Array, steps: Sequence[int]
    ) -> Iterator[Array]:
        """Replays the actions on one case, and yields a picture after each of the given steps."""
        case = Cases.of(inputs[None], env_seed)
        episode = self.start_with_physics(case, lambda _: None, drawn=True)
        yield from draw_replay(episode, actions, steps)

    @property
    def frames_per_second(self) -> float:
        """The rate at which a picture of every step plays in real time."""
        return 30.0

    def close(self) -> None:  # noqa: B027 (optional)
        """Lets go of an external simulator, until it is next needed."""


def draw_replay(episode: Episodes, actions: Array, steps: Sequence[int]) -> Iterator[Array]:
    """Plays the actions in one episode, yields a picture after each of `steps`, and closes it."""
    wanted = set(steps)
    with closing(episode):
        # A pipeline's stages must see the reset before the first step.
        _ = episode.first
        for step in range(len(actions) + 1):
            if step:
                episode.step(np.arange(1), actions[step - 1 : step])
            if step in wanted:
                yield episode.picture()

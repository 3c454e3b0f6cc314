"""The simulation service, run in the caller's process."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import (
    Environment,
    EnvironmentInfo,
    Episodes,
    Footage,
    FrameSelection,
    Step,
)
from policyfuzz_services.domain.errors import (
    CannotDrawError,
    LimitError,
    OverloadedError,
    RestartError,
    SetupError,
    UnstableError,
)
from policyfuzz_services.domain.records import Cases, Flag, Outcome, Results
from policyfuzz_services.domain.services import Agent, Rollout, Simulation, Task
from policyfuzz_services.domain.spaces import TensorSpec, check_rows
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.rollout.episode_loop import run_episodes
from policyfuzz_services.rollout.pipeline import start_episodes
from policyfuzz_services.runtime.user_code import CodeAccess, as_episode_error
from policyfuzz_services.simulation import error_isolation
from policyfuzz_services.simulation.environments import registry
from policyfuzz_services.simulation.shared_state import UserCode
from policyfuzz_services.simulation.workers import registrations

T = TypeVar("T")
_POLL_SECONDS = 0.1


def run_one_at_a_time(run: Callable[[Rollout], Task[Results]], rollout: Rollout) -> Task[Results]:
    """Runs a rollout on an external simulator case by case, each once a simulator is free.

    Such a simulator is a server of its own, and so needs no worker process.
    """
    parts: list[Results] = []
    while len(parts) < len(rollout.cases):
        single = replace(rollout, cases=rollout.cases[len(parts) : len(parts) + 1])
        try:
            parts.append((yield from _run_with_heartbeats(run(single))))
        except OverloadedError:
            yield None
    return Results.concatenate(parts)


class LocalSimulation:
    """The simulation service that makes environments and runs episodes in this process."""

    def __init__(self, agent: Agent, code: CodeAccess, fetch: registry.Fetch | None = None) -> None:
        """Creates the service. `fetch` returns a stored scene by its hash."""
        self._agent = agent
        self._code = code
        self._known_to_share = weakref.WeakSet[Environment]()
        self._roots: list[object] = []
        self._watched = UserCode(())
        self._external: dict[str, Environment] = {}
        self._environment_by_json = functools.lru_cache(maxsize=16)(
            lambda text: registry.make_environment(
                EnvironmentSpec.model_validate_json(text), code, fetch
            )
        )

    def environment(self, env: EnvironmentSpec) -> Environment:
        """Returns the environment that a spec describes; recent ones are cached."""
        try:
            environment = self._environment_by_json(environment_key(env))
        except UnstableError as error:
            raise SetupError(f"The environment cannot take a single step. {error}") from error
        if environment.info.external:
            self._external[env.name] = environment
        return environment

    def load_environments(self) -> list[str]:
        """Loads the operator's --load-env environments, and returns their names."""
        from policyfuzz_services.simulation.environments.gymnasium import factory

        registrations.install()
        loaded = factory.load_operator_environments(self._code.environments)
        return [*loaded.ids, *loaded.factories]

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Returns the environment's spaces, horizon and defaults."""
        return self.environment(env).info

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]:
        """Returns the environment's findings, with checks of a plug-in's declarations first."""
        environment = self.environment(env)
        is_plugin = not (afterwards or registry.is_built_in(env.name)) and registry.is_registered(
            env.name
        )
        declared = registry.examine_plugin(env, environment) if is_plugin else ()
        return [*declared, *environment.examine(afterwards)]

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array:
        """Draws `count` random inputs from the seed, if such a batch is within the limits."""
        environment = self.environment(env)
        check_batch_size(count, environment.info)
        return environment.sample(count, np.random.default_rng(seed))

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes:
        """Starts an episode for each case, and refuses more than can run side by side."""
        environment = self.environment(env)
        _check_cases(cases, environment.info)
        limit = 1 if env.one_at_a_time else _max_parallel_episodes(environment.info)
        if len(cases) > limit:
            raise LimitError(f"At most {limit} episodes of {env.name!r} can run side by side.")
        with as_episode_error():
            episodes = start_episodes(environment, cases)
            try:
                return _CheckedEpisodes(episodes, environment.info)
            except BaseException:
                episodes.close()
                raise

    def rollout(self, rollout: Rollout, isolate: bool = True) -> Task[Results]:
        """Runs the episodes of a rollout, and returns their results.

        Without `isolate` an `EpisodeError` is raised, for a caller that retries elsewhere.
        """
        environment = self.environment(rollout.env)
        info = environment.info
        _check_cases(rollout.cases, info)
        if not 0 <= rollout.action_noise <= 1:
            raise SetupError(f"The action noise should be from 0 to 1, not {rollout.action_noise}.")

        def run(whole: Rollout) -> Task[Results]:
            """Runs a rollout in parts that fit in memory, and joins their results."""
            attempt = functools.partial(self._run_batch, environment)
            parts = []
            for part in whole.split_cases(_max_parallel_episodes(info)):
                task = (
                    error_isolation.run_isolating_errors(attempt, part, info)
                    if isolate
                    else attempt(part)
                )
                parts.append((yield from task))
            return Results.concatenate(parts)

        return (yield from run_one_at_a_time(run, rollout) if info.external else run(rollout))

    def film(
        self, env: EnvironmentSpec, case: Cases, actions: Array, shots: FrameSelection
    ) -> Footage:
        """Checks one case and its actions, and returns footage that is drawn as it is read."""
        environment = self.environment(env)
        info, speed = environment.info, environment.frames_per_second
        _check_cases(case, info)
        if len(case) > 1 or not actions.ndim or len(actions) > info.horizon:
            raise SetupError(f"A film shows one case, with at most {info.horizon} actions.")
        actions = _check_actions(actions, info.spaces.action, len(actions))
        steps = shots.steps(len(actions), speed)

        def pictures() -> Generator[Array, None, None]:
            """Yields the RGB pictures of the episode."""
            with as_episode_error():
                seed = int(case.env_seeds[0])
                if environment.code:
                    _rehearse(environment, case, actions)
                for picture in environment.pictures(case.inputs[0], seed, actions, steps):
                    if picture.ndim != 3 or picture.shape[2] not in (3, 4):
                        raise CannotDrawError("The environment's render() gives no RGB picture.")
                    yield picture[:, :, :3].astype(np.uint8)

        return Footage(speed, pictures())

    def close(self) -> None:
        """Closes the connections to external simulators."""
        while self._external:
            self._external.popitem()[1].close()

    def _run_batch(self, environment: Environment, rollout: Rollout) -> Task[Results]:
        """Runs the episodes side by side, unless they turn out to share state."""
        is_sharing = rollout.env.one_at_a_time or environment in self._known_to_share
        if len(rollout.cases) == 1:
            return (yield from self._run_episodes(environment, rollout))
        if not is_sharing:
            results = yield from self._run_unless_shared(environment, rollout)
            if results:
                return results
        parts = []
        for single in rollout.split_cases(1):
            # If nothing changes this time, the first episodes only filled a cache.
            if not is_sharing:
                results = yield from self._run_unless_shared(environment, single)
            if is_sharing or results is None:
                is_sharing = True
                results = yield from self._run_episodes(environment, single)
            parts.append(results)
        if not is_sharing:
            return Results.concatenate(parts)
        if not rollout.env.one_at_a_time:
            self._known_to_share.add(environment)
        return Results.concatenate(parts).flagged(Flag.RAN_ALONE)

    def _run_unless_shared(
        self, environment: Environment, rollout: Rollout
    ) -> Task[Results | None]:
        """Runs the episodes, and returns None if they changed state that others could see."""
        task = self._run_episodes(environment, rollout)
        if not (code := self._watcher_for([*environment.code, *self._code.loaded.values()])):
            return (yield from task)
        code.mark()
        with closing(task):
            # Also after the first step, since closing an environment may restore what it changed.
            answer, is_first = None, True
            while True:
                try:
                    event = task.send(answer)
                except StopIteration as end:
                    is_flagged = end.value.has(Flag.RAN_ALONE).any()
                    return None if is_flagged or code.has_changed() else end.value
                if is_first and code.has_changed():
                    return None
                answer, is_first = (yield event), False

    def _watcher_for(self, roots: list[object]) -> UserCode:
        """Returns the watcher of the user's code under `roots`.

        The last one is reused if the roots are the same, since finding all that they reach is slow.
        """
        if list(map(id, roots)) != list(map(id, self._roots)):
            self._roots, self._watched = roots, UserCode(roots)
        return self._watched

    def _run_episodes(self, environment: Environment, rollout: Rollout) -> Task[Results]:
        """Runs the episodes side by side, and once more if the environment asks for a restart."""

        def attempt(part: Rollout) -> Task[Results]:
            """Runs a part's episodes, and runs them once more after a `RestartError`."""
            with as_episode_error(), suppress(RestartError):
                return (yield from run_episodes(environment, self._agent, part))
            with as_episode_error():
                return (yield from run_episodes(environment, self._agent, part))

        return error_isolation.run_isolating_instability(attempt, rollout, environment.info)


class ForwardingSimulation(ABC):
    """A simulation service that passes each call on to another, chosen by the environment."""

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Asks the environment's service for its spaces, horizon and defaults."""
        return self._call(self._service_for(env).describe, env)

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]:
        """Has the environment's service test the environment, and returns the findings."""
        return self._call(self._service_for(env).examine, env, afterwards)

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array:
        """Has the environment's service draw `count` random inputs."""
        return self._call(self._service_for(env).sample, env, count, seed)

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes:
        """Has the environment's service start episodes, for the caller to step."""
        return self._call(self._service_for(env).reset, env, cases)

    def rollout(self, rollout: Rollout) -> Task[Results]:
        """Returns the task in which the environment's service runs a policy on the cases."""
        return self._service_for(rollout.env).rollout(rollout)

    def film(
        self, env: EnvironmentSpec, case: Cases, actions: Array, shots: FrameSelection
    ) -> Footage:
        """Has the environment's service replay the actions on a case and take pictures."""
        return self._call(self._service_for(env).film, env, case, actions, shots)

    @abstractmethod
    def _service_for(self, env: EnvironmentSpec) -> Simulation:
        """Returns the service that runs this environment, or raises if none may."""

    def _call(self, method: Callable[..., T], *arguments: object) -> T:
        """Calls a method of the chosen service. A subclass may retry it."""
        return method(*arguments)


def environment_key(env: EnvironmentSpec) -> str:
    """Returns the JSON that identifies an environment, however its episodes are scheduled."""
    return env.replace(one_at_a_time=False).model_dump_json()


def check_batch_size(count: int, info: EnvironmentInfo) -> None:
    """Raises `LimitError` unless `count` cases of this environment fit in one batch."""
    limit = min(limits.BATCH_SIZE, limits.BATCH_BYTES // (8 * info.input_space.dim))
    if not 0 < count <= limit:
        raise LimitError(f"A batch holds from 1 to {limit} cases, not {count}.")


def _run_with_heartbeats(task: Task[Results]) -> Task[Results]:
    """Runs a task in a thread, and yields heartbeats while it is blocked, as in loading a town."""
    context = copy_context()
    # The thread ends first, since a generator cannot be closed while it runs.
    with closing(task), ThreadPoolExecutor(1, thread_name_prefix="external") as thread:
        answer = None
        while True:
            event: Any = thread.submit(context.run, task.send, answer)
            while not wait([event], _POLL_SECONDS).done:
                yield None
            if isinstance(end := event.exception(), StopIteration):
                results: Results = end.value
                return results
            answer = yield event.result()


def _rehearse(environment: Environment, case: Cases, actions: Array) -> None:
    """Replays an episode without drawing it, to meet any `RestartError` before filming starts.

    Pictures that have been sent cannot be taken back.
    """
    if actions.dtype.kind == "i" and not environment.info.external:
        with suppress(RestartError), closing(start_episodes(environment, case)) as episode:
            step = episode.first
            for action in actions:
                if step.outcomes[0] == Outcome.RUNNING:
                    step = episode.step(np.arange(1), action[None])


def _max_parallel_episodes(info: EnvironmentInfo) -> int:
    """Returns how many episodes may run side by side within the limits on memory and messages."""
    by_step = limits.BATCH_BYTES // sum(spec.nbytes for spec in info.spaces.observations)
    by_trajectory = limits.ROLLOUT_BYTES // info.trajectory_bytes
    return max(1, min(info.parallel_episodes, by_step, by_trajectory))


def _check_cases(cases: Cases, info: EnvironmentInfo) -> None:
    """Raises if the cases have a wrong size, type or shape, or lie outside the input space."""
    check_batch_size(len(cases), info)
    count = len(cases)
    expected = {
        "ids": ("int64", (count,)),
        "inputs": ("float64", (count, info.input_space.dim)),
        "env_seeds": ("int64", (count,)),
    }
    for name, column in cases.columns().items():
        if (column.dtype.name, column.shape) != expected[name]:
            raise SetupError(
                f"The tensor {name!r} is {column.dtype.name} {column.shape}, "
                f"but {expected[name][0]} {expected[name][1]} was due."
            )
    inside = info.input_space.contains(cases.inputs) & (cases.env_seeds >= 0)
    if not inside.all():
        raise SetupError(
            f"Case {cases.ids[~inside][0]} lies outside the input space, or its seed is negative."
        )


def _check_actions(actions: Array, spec: TensorSpec, count: int) -> Array:
    """Returns the actions in the action space's type, and raises if they do not fit the space."""
    spec.check(actions, count)
    low, high = spec.bounds()
    whole = spec.kind == "box" or (actions % 1 == 0).all()
    if not (whole and ((low <= actions) & (actions <= high)).all()):
        raise SetupError(f"The tensor 'action' holds values outside {spec}.")
    return actions.astype(spec.dtype)


class _CheckedEpisodes(Episodes):
    """Episodes that check the rows and actions of each step, for callers from outside.

    The episode loop needs no such checks.
    """

    def __init__(self, episodes: Episodes, info: EnvironmentInfo) -> None:
        self._episodes = episodes
        self._action = info.spaces.action
        self._outcomes = episodes.first.outcomes.copy()
        self.first = episodes.first

    def step(self, rows: Array, actions: Array) -> Step:
        """Checks the rows and the actions, refuses episodes that have ended, and steps."""
        check_rows(rows, len(self._outcomes))
        actions = _check_actions(actions, self._action, len(rows))
        if (self._outcomes[rows] != Outcome.RUNNING).any():
            raise SetupError("An episode that has ended cannot be advanced.")
        with as_episode_error():
            step = self._episodes.step(rows, actions)
        self._outcomes[rows] = step.outcomes
        return step

    def extras(self) -> Arrays:
        """Returns the extra columns of the wrapped episodes."""
        return self._episodes.extras()

    def close(self) -> None:
        self._episodes.close()

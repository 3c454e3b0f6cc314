"""Runs a policy on a batch of cases: one batched action and one batched step per tick."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import xxhash

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Environment, Episodes, Step
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.failures import combine_margins, margin_name
from policyfuzz_services.domain.records import Outcome, Prefixes, Results, Trajectories, Verdict
from policyfuzz_services.domain.services import Agent, EnvironmentPolicy, PolicyStart, Rollout, Task
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.rollout.pipeline import start_episodes

_WIDE_ROW_BYTES = 100


def run_episodes(environment: Environment, agent: Agent, rollout: Rollout) -> Task[Results]:
    """Runs a rollout's policy on its cases side by side, and returns their results.

    The task yields a heartbeat after each tick, and the episodes' first states at the rollout's
    pause step.
    """
    environment = environment.without(rollout.disabled)
    spaces, cases = environment.info.spaces, rollout.cases
    seeds = cases.noise_seeds(rollout.rerun)
    with ExitStack() as cleanup:
        episodes = start_episodes(environment, cases, rollout.rerun, rollout.action_noise)
        cleanup.callback(episodes.close)
        start = PolicyStart(
            policy=rollout.policy, spaces=spaces, seeds=seeds, worlds=episodes.worlds
        )
        policy = cleanup.enter_context(closing(agent.open(start)))
        cleanup.callback(episodes.stop_watching)
        step = episodes.first
        recorder = _TrajectoryRecorder(step, spaces, rollout.needs.seen)
        rows = np.arange(len(cases))
        while True:
            ended, observations = step.outcomes, step.observations
            if recorder.ticks == rollout.needs.pause_step and not ended.all():
                paused = rows[ended == Outcome.RUNNING]
                stop = yield Prefixes(ids=cases.ids[paused], states=recorder.prefixes(paused))
                if stop is None or stop.shape != paused.shape:
                    raise SetupError(f"The tensor 'stop' should have the shape {paused.shape}.")
                ended = ended.copy()
                ended[ended == Outcome.RUNNING] = np.where(stop, Outcome.STOPPED, Outcome.RUNNING)
            if ended.any():
                recorder.outcomes[rows] = ended
                running = ended == Outcome.RUNNING
                rows = rows[running]
                if not len(rows):
                    break
                observations = {name: batch[running] for name, batch in observations.items()}
            if isinstance(policy, EnvironmentPolicy):
                actions = episodes.own_actions(rows)
            else:
                actions = policy.act(rows, observations)
            step = episodes.step(rows, actions)
            recorder.add(rows, actions, step)
            yield None
        return _build_results(environment, rollout, episodes, recorder)


class _TrajectoryRecorder:
    """Records the steps of a batch tick by tick, and sorts them by episode once, at the end."""

    def __init__(self, first: Step, spaces: Spaces, keeps_seen: bool) -> None:
        self._count, self._spaces, action = len(first), spaces, spaces.action
        # A pooled state, or one that the environment defines, is not what a policy sees.
        is_flat = first.states.shape[1] == sum(spec.size for spec in spaces.observations)
        self._seen = [self._flatten_observations(first)] if keeps_seen and is_flat else []
        self._rows = [np.arange(self._count)]
        self._states = [first.states]
        self._actions = [np.zeros((self._count, *action.shape), dtype=action.dtype)]
        self._rewards = [np.zeros(self._count)]
        self.outcomes = np.zeros(self._count, dtype=np.int8)

    @property
    def ticks(self) -> int:
        """The number of steps that the batch has taken."""
        return len(self._rows) - 1

    def add(self, rows: Array, actions: Array, step: Step) -> None:
        """Records one tick of the running episodes `rows`."""
        self._rows.append(rows)
        self._states.append(step.states)
        self._actions.append(actions)
        self._rewards.append(step.rewards)
        if self._seen:
            self._seen.append(self._flatten_observations(step))

    def prefixes(self, rows: Array) -> Array:
        """Returns the states so far of the running episodes `rows`, as (rows, steps, state)."""
        ticks = zip(self._rows[1:], self._states[1:], strict=True)
        return np.stack([states[np.searchsorted(live, rows)] for live, states in ticks], axis=1)

    def finish(self, as_seen: bool = False) -> Trajectories:
        """Returns the recorded trajectories; with `as_seen`, with the states as observed."""
        rows = np.concatenate(self._rows)
        lengths = np.bincount(rows, minlength=self._count)
        ticks = np.repeat(np.arange(len(self._rows)), [len(live) for live in self._rows])
        places = (np.cumsum(lengths) - lengths)[rows] + ticks
        order = np.empty_like(rows)
        order[places] = np.arange(len(rows))
        states = self._seen if as_seen and self._seen else self._states
        return Trajectories(
            lengths=lengths,
            states=_sort_rows(states, places, order),
            actions=_sort_rows(self._actions, places, order),
            rewards=_sort_rows(self._rewards, places, order),
        )

    def _flatten_observations(self, step: Step) -> Array:
        """Returns a step's observations as one float32 row for each episode."""
        parts = [step.observations[s.name].reshape(-1, s.size) for s in self._spaces.observations]
        return np.concatenate(parts, axis=1).astype(np.float32)


def _sort_rows(ticks: list[Array], places: Array, order: Array) -> Array:
    """Returns the rows of all ticks, each at its index in `places`, whose inverse is `order`."""
    if ticks[-1][:1].nbytes < _WIDE_ROW_BYTES:
        return np.concatenate(ticks).take(order, axis=0)
    # For wide rows a second copy of them all would cost more than a loop over the ticks.
    result, first = np.empty((len(places), *ticks[0].shape[1:]), np.result_type(*ticks[:2])), 0
    for rows in ticks:
        result[places[first : first + len(rows)]] = rows
        first += len(rows)
    return result


def _build_results(
    environment: Environment, rollout: Rollout, episodes: Episodes, recorder: _TrajectoryRecorder
) -> Results:
    """Returns the results of finished episodes, and refuses rewards or states that are NaN."""
    needs, outcomes, trajectories = rollout.needs, recorder.outcomes, recorder.finish()
    returns = np.add.reduceat(trajectories.rewards, trajectories.starts)
    if not np.isfinite(returns).all():
        raise EpisodeError("The environment gave a reward that is NaN or infinite.")
    states, actions = trajectories.states, trajectories.actions
    if np.isnan(states).any():
        raise EpisodeError("The environment gave an observation with NaN.")
    crashed = outcomes == Outcome.CRASH
    contents = (states[span].tobytes() + actions[span].tobytes() for span in trajectories.spans())
    flags, extras = episodes.flags(), episodes.extras()
    margins = [extras[margin_name(name)] for name in environment.info.requirements]
    if (rule_margins := environment.margins(trajectories, returns, extras)) is not None:
        margins.append(rule_margins)
    complete = crashed | (outcomes == Outcome.PASS)
    kept = None
    if needs.trajectories != "none":
        kept = recorder.finish(as_seen=True) if needs.seen else trajectories
        if needs.signals:
            kept = replace(kept, signals=_collect_signals(environment, episodes, trajectories))
        if needs.trajectories == "crashes":
            kept = kept.only(crashed)
    return Results(
        outcomes=outcomes,
        verdicts=np.where(crashed, Verdict.UNCHECKED, Verdict.NONE).astype(np.int8),
        steps=trajectories.lengths - 1,
        returns=returns,
        final_states=states[trajectories.starts + trajectories.lengths - 1],
        trajectory_hashes=np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64),
        extras=extras,
        flags=np.zeros(len(outcomes), dtype=np.uint8) if flags is None else flags,
        errors=[""] * len(outcomes),
        descriptors=environment.describe_behaviour(trajectories) if needs.descriptors else None,
        trajectories=kept,
        margins=np.where(complete, combine_margins(margins, returns, crashed), np.nan),
        rule_margins=np.where(complete, np.nan if rule_margins is None else rule_margins, np.nan),
    )


def _collect_signals(
    environment: Environment, episodes: Episodes, trajectories: Trajectories
) -> Array:
    """Returns the recorded signals for each row of the trajectories; NaN at each reset."""
    signals = np.full((len(trajectories.rewards), len(environment.info.recorded_signals)), np.nan)
    if signals.size:
        for row, span in enumerate(trajectories.spans()):
            signals[span][1:] = episodes.signals(row)
    return signals

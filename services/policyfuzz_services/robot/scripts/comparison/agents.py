"""Compares the actions of a campaign file's agent with the recorded ones, on the same inputs."""

from collections.abc import Callable

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.spaces import Spaces, TensorSpec
from policyfuzz_services.robot.scripts.comparison.differences import Difference, Gap
from policyfuzz_services.robot.scripts.comparison.observations import ObservationComparison
from policyfuzz_services.robot.scripts.derivation.fitting import root_mean_square
from policyfuzz_services.robot.scripts.trace import Trace

Act = Callable[[Spaces, Arrays], Array]
"""A function that runs the agent through one episode's inputs, and returns its actions."""
# Another library rounds otherwise, and a robot's computer may work in half precision.
_SCRIPT_SHARE, _LOG_SHARE = 2e-4, 5e-3
_MOST_LOG_STEPS = 400


def agent_difference(
    act: Act, name: str, observations: ObservationComparison
) -> Difference | Gap | None:
    """Returns how the agent's actions differ from the recorded ones, if they do.

    The agent gets the recorded inputs, so no mistake in the file's observation shows here again.
    """
    recording, replay = observations.table.recording, observations.table.samples.replays[0]
    trace, stretches = replay.trace, observations.stretches
    own = replay.inputs() if observations.layouts.keys() - stretches.keys() else {}
    count = min(len(trace.actions), _MOST_LOG_STEPS) if recording.is_log else len(trace.actions)

    def inputs(recorded: Trace, first: int = 0) -> Arrays:
        """Returns the policy's inputs from the step `first` on, in the shapes that it is given."""
        arrays = own | {group: stretch.values(recorded) for group, stretch in stretches.items()}
        for group, values in arrays.items():
            layout = observations.layouts[group]
            shape = layout.shape if values.shape[1] == len(layout.columns) else values.shape[1:]
            arrays[group] = values[first:count].astype(np.float32).reshape(-1, *shape)
        return arrays

    def box(label: str, shape: tuple[int, ...]) -> TensorSpec:
        """Returns a space without bounds."""
        return TensorSpec(
            name=label, kind="box", dtype="float32", shape=shape, low=[-np.inf], high=[np.inf]
        )

    spaces = Spaces(
        observations=[box(group, values.shape[1:]) for group, values in inputs(trace).items()],
        action=box("action", trace.actions.shape[1:]),
    )
    try:
        actions = act(spaces, inputs(trace))
    except (SetupError, EpisodeError) as error:
        if any(s.shape != observations.layouts[s.name].shape for s in spaces.observations):
            return Gap("the agent", "it does not load with an observation of the file's size")
        file = f"{name}, which cannot act on these inputs ({str(error).rstrip('.')})"
        return Difference(subject="the agent", key="agent", file=file, script=_actor(trace))
    # A policy with a memory may have had other first steps, so only the last quarter counts.
    last = slice(-(count // 4), None)
    bounds = observations.table.setup.spec.action_clip or (-np.inf, np.inf)
    mine, theirs = actions[last].clip(*bounds), trace.actions[:count][last].clip(*bounds)
    allowed = (_LOG_SHARE if recording.is_log else _SCRIPT_SHARE) * root_mean_square(theirs)
    if (error_size := root_mean_square(mine - theirs)) > allowed and recording.is_log:
        blurred = recording.blurred[0][0]
        allowed += root_mean_square(blurred.actions - trace.actions)
        for other in (inputs(blurred), inputs(trace, count // 4)):
            allowed += 2 * root_mean_square(act(spaces, other)[last] - actions[last])
    if error_size <= allowed:
        return None
    share = error_size / max(root_mean_square(theirs), 1e-12)
    return Difference(
        subject=f"the agent, whose actions on the same inputs are {100 * share:.3g}% apart",
        key="agent",
        file=name,
        script=_actor(trace),
    )


def _actor(trace: Trace) -> str:
    """Returns words for the network that gave the recorded actions."""
    return trace.networks[-1].file or "another network, or other weights"

"""Finds the disturbances that make a joint shake in a test, and the size from which they do."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.joints.episodes import JointEpisode, JointRecorder, scale_disturbances

_SIZES = np.linspace(0, 1, 9)


@dataclass(frozen=True)
class Onset:
    """The mildest case that was found to shake."""

    case: Cases
    episode: JointEpisode
    causes: list[str]
    """The disturbances that were made to grow."""
    columns: list[int]
    """The columns of an input that hold the coordinates of those disturbances."""
    quiet_input: Array
    """The next milder input that was tried."""
    keeps_others: bool = False
    """Whether the other disturbances are as in the test, and not nominal."""


def find_onset(recorder: JointRecorder, test: Cases) -> Onset | None:
    """Returns the onset of the shaking in one test; None if that does not recur.

    A disturbance that suffices alone is the cause. Otherwise those are that cannot be left out, or
    else all together. The causes then grow from nominal to their size in the test, without the
    other disturbances if that is enough.
    """
    masks = _disturbance_masks(recorder, test)
    candidates = [(list(masks), False)]
    if len(masks) > 1:
        alone = np.array(list(masks.values()), float)
        levels = [episode.levels.max() for episode in recorder.run(_scaled(recorder, test, alone))]
        if max(levels) >= 1:
            candidates.insert(0, ([list(masks)[int(np.argmax(levels))]], False))
        else:
            without = recorder.run(_scaled(recorder, test, 1 - alone))
            needed = [name for name, run in zip(masks, without, strict=True) if not run.shakes]
            if 0 < len(needed) < len(masks):
                candidates.insert(0, (needed, True))
            if 1 < len(needed) < len(masks):
                candidates.insert(0, (needed, False))
    for causes, keeps_others in candidates:
        mask = np.zeros(test.inputs.shape[1], bool)
        for name in causes:
            mask |= masks[name]
        cases = _scaled(recorder, test, np.where(mask, _SIZES[:, None], keeps_others))
        episodes = recorder.run(cases)
        size = next((size for size, episode in enumerate(episodes) if episode.shakes), None)
        if size:
            columns, quiet = np.flatnonzero(mask).tolist(), cases.inputs[size - 1]
            return Onset(
                cases[size : size + 1], episodes[size], causes, columns, quiet, keeps_others
            )
        if size == 0 and not keeps_others:
            return Onset(cases[:1], episodes[0], [], [], cases.inputs[0])
    return None


def _disturbance_masks(recorder: JointRecorder, test: Cases) -> dict[str, Array]:
    """Returns a mask of the coordinates of each disturbance that are not nominal in a test."""
    space = recorder.info.input_space
    differs = scale_disturbances(test, space, 0).inputs[0] != test.inputs[0]
    owners = np.array([coordinate.name.partition(".")[0] for coordinate in space.coordinates])
    return {name: differs & (owners == name) for name in dict.fromkeys(owners[differs].tolist())}


def _scaled(recorder: JointRecorder, test: Cases, factors: Array) -> Cases:
    """Returns a variant of one test for each row of factors on its disturbances."""
    copies = Cases.of(test.inputs.repeat(len(factors), axis=0), test.env_seeds[0])
    return scale_disturbances(copies, recorder.info.input_space, factors)

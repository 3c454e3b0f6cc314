"""Finds the normalisation statistics of a checkpoint among the files near it, by their content.

The first rule that holds decides:

1. A file that RL Zoo, CheckpointCallback or a repair wrote for this checkpoint is used.
2. None is used for a model that was trained on raw observations.
3. One is used that reproduces the model's last observation, or is named after it or its run.
4. The only one that fits is used, with a notice unless the model is alone in its folder.
5. Several that fit are refused. So is none, if the observations were certainly normalised.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from policyfuzz_services.agent.conversion import rl_zoo
from policyfuzz_services.agent.conversion.rl_zoo import ZooRecord, list_checkpoints
from policyfuzz_services.agent.conversion.vec_normalize import LastObservations, NormStats
from policyfuzz_services.agent.notices import (
    NAME_STATISTICS,
    STATISTICS_GUESSED,
    STATISTICS_MISSING,
    STATISTICS_UNRECORDED,
    STATISTICS_UNUSED,
)
from policyfuzz_services.agent.preprocessing import count_stacked_frames
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spaces import Spaces

_USUAL_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")

_Choice = tuple[Path | None, list[Notice]]
"""The statistics file to use, if any, and the notices about that choice."""


def find_statistics(path: Path, zoo_record: ZooRecord, spaces: Spaces | None) -> _Choice:
    """Returns the statistics file for a policy file, or None, and notices about any guess.

    `spaces` is given only for a Stable-Baselines3 checkpoint, whose surroundings are then searched.
    """
    if file := (_companion_file(path) if spaces else None) or zoo_record.statistics:
        return file, []
    last, notices, normalised = LastObservations.read(path), list[Notice](), None
    if spaces:
        normalised = last.were_normalised(spaces)
        file, notices = _search_nearby(path, last, spaces)
    if file:
        return file, notices
    has_signs = normalised in ("yes", "probably")
    is_offline = rl_zoo.HUB_STATISTICS in zoo_record.unreached
    if is_offline and (zoo_record.needs_statistics or has_signs):
        raise SetupError(
            f"{path.name} was trained under VecNormalize, but its statistics are not in the cache "
            f"and the Hub is offline; connect once, or {NAME_STATISTICS}."
        )
    if zoo_record.needs_statistics:
        raise SetupError(
            f"{path} was trained on normalised observations, but its vecnormalize.pkl is missing; "
            "put it back, or name it with --statistics."
        )
    # The Zoo's record that it normalised rewards only outweighs a mere sign.
    if spaces and not (zoo_record.rewards_only and normalised == "probably"):
        notices = check_missing_statistics(path.name, last, spaces) or notices
    if normalised == "unknown" and not notices and zoo_record.env_kwargs is None:
        return None, [STATISTICS_UNRECORDED(policy=path.name)]
    return None, notices


def check_missing_statistics(subject: str, last: LastObservations, spaces: Spaces) -> list[Notice]:
    """Checks a model that is about to run without statistics.

    The model is refused if it was certainly trained with them, and gets a notice if it probably
    was.
    """
    normalised = last.were_normalised(spaces)
    if normalised == "yes":
        raise SetupError(
            f"{subject} was trained under VecNormalize, and is missing its normalisation "
            f"statistics; {NAME_STATISTICS}."
        )
    return [STATISTICS_MISSING(policy=subject)] if normalised == "probably" else []


def check_unused_statistics(
    export: Path, sizes: Collection[int | None], is_built_in: Callable[[Array], bool]
) -> list[Notice]:
    """Returns a notice if statistics beside an exported network fit one of its input `sizes`.

    Statistics are passed over if `is_built_in` finds their mean inside the network.
    """
    unused = [
        file
        for file, statistics in _read_statistics_files(export.parent.glob("*.pkl")).items()
        for mean in list(statistics.means.values())[:1]
        if mean.ndim and mean.shape[-1] in sizes and not is_built_in(mean)
    ]
    return _unused_notice(export, unused, "an exported network is given only those that are named")


def _read_statistics_files(files: Iterable[Path]) -> dict[Path, NormStats]:
    """Reads those of `files` that are pickled VecNormalize objects, and skips all others."""
    statistics = {}
    for file in sorted(files):
        with suppress(OSError, SetupError):
            if file.is_file() and file.stat().st_size <= limits.MODEL_BYTES:
                with file.open("rb") as opened:
                    start = opened.read(512)
                # A pickled vector environment, whatever its class; replay buffers stay unread.
                if start.startswith(b"\x80") and re.search(b"VecNormalize|num_envs", start):
                    statistics[file] = NormStats.read(file)
    return statistics


def _companion_file(checkpoint: Path) -> Path | None:
    """Returns the statistics file that a repair or CheckpointCallback saved with a checkpoint."""
    numbered = re.sub(r"_(\d+_steps)\.zip$", r"_vecnormalize_\1.pkl", checkpoint.name)
    files = (rl_zoo.statistics_path(checkpoint), checkpoint.with_name(numbered))
    return next((file for file in files if file != checkpoint and file.is_file()), None)


def _search_nearby(checkpoint: Path, last: LastObservations, spaces: Spaces) -> _Choice:
    """Picks a checkpoint's statistics from the files in, below and above its folder."""
    folder, normalised = checkpoint.parent, last.were_normalised(spaces)
    is_alone = len(list_checkpoints(folder)) <= 1
    usual = [folder / name for name in _USUAL_NAMES if is_alone and (folder / name).is_file()]
    if normalised == "no":
        unused = [file for file, stats in _read_statistics_files(usual).items() if stats.means]
        reason = "it saw raw observations when it was last trained"
        return None, _unused_notice(checkpoint, unused, reason)
    beside = _read_fitting_statistics(folder.glob("*"), spaces)
    further = [*folder.glob("*/*.pkl"), *folder.absolute().parent.glob("*.pkl")]
    near = beside | _read_fitting_statistics(further, spaces)
    if exact := [file for file, statistics in near.items() if last.was_saved_with(statistics)]:
        return exact[0], []

    owners = _find_owners(near, checkpoint)
    same_run = [file for file in near if any(map(last.is_same_run, owners[file]))]
    unclaimed = [file for file in beside if file in same_run or not owners[file]]
    plausible = [file for file in unclaimed if not last.contradicts(near[file])]
    paired = [file for file in plausible if _is_named_for(file, checkpoint)]
    # Saved by a callback, the statistics are one step of each environment ahead of the model.
    slack = 2 * max(map(len, last.seen.values()), default=0)
    same_step = [file for file in plausible if abs(near[file].count - last.steps) <= slack]
    for files in (paired, same_step if last.steps else []):
        if len(files) == 1:
            return files[0], []
    if same_run:
        return min(same_run, key=lambda file: abs(near[file].count - last.steps)), []
    if usual and (usual[0] in plausible or usual[0] not in beside):
        # An unreadable file or one of another shape is returned too, and then reported as such.
        return usual[0], []
    if len(plausible) > 1:
        names = ", ".join(file.name for file in plausible[:10])
        raise SetupError(
            f"Any of {names} could hold the statistics of {checkpoint}; {NAME_STATISTICS}."
        )
    if plausible and is_alone and normalised != "unknown":
        return plausible[0], []
    if chosen := plausible or usual:
        return chosen[0], [STATISTICS_GUESSED(policy=checkpoint.name, file=chosen[0].name)]
    return None, _unused_notice(checkpoint, unclaimed, "they do not match its last observation")


def _unused_notice(policy: Path, files: list[Path], reason: str) -> list[Notice]:
    """Returns the notice that a policy runs without the statistics in `files`, if there are any."""
    names = [file.name for file in files[:10]]
    return [STATISTICS_UNUSED(policy=policy.name, files=names, reason=reason)] if files else []


def _read_fitting_statistics(files: Iterable[Path], spaces: Spaces) -> dict[Path, NormStats]:
    """Reads the statistics among `files` whose shapes fit the observations or one frame of them.

    Of identical files only the first is kept.
    """
    shapes = {spec.name: spec.shape for spec in spaces.observations}
    distinct: dict[bytes, tuple[Path, NormStats]] = {}
    for file, statistics in _read_statistics_files(files).items():
        means = statistics.means
        if all(count_stacked_frames(means[key].shape, shapes.get(key, ())) for key in means):
            distinct.setdefault(file.read_bytes(), (file, statistics))
    return dict(distinct.values())


def _find_owners(
    near: dict[Path, NormStats], checkpoint: Path
) -> dict[Path, list[LastObservations]]:
    """Returns, for each statistics file, the other checkpoints that it was saved with."""
    folders = {checkpoint.parent, *(file.parent for file in near)} if near else set()
    files = [file for folder in folders for file in list_checkpoints(folder)]
    others = {file: LastObservations.read(file) for file in files if file != checkpoint}
    owners: dict[Path, list[LastObservations]] = {file: [] for file in near}
    for file, other in itertools.product(near, others):
        if others[other].was_saved_with(near[file]) or _companion_file(other) == file:
            owners[file].append(others[other])
    return owners


def _is_named_for(file: Path, checkpoint: Path) -> bool:
    """Whether a file is named after a checkpoint, as vecnorm_best.pkl is after best_model.zip."""
    general = r"vec_?norm(ali[sz]e)?|norm(ali[sz]ation)?|stat(istic)?s|model|env"
    file_words, checkpoint_words = (
        set(re.findall(r"[a-z]+|\d+", re.sub(general, " ", path.stem.lower())))
        for path in (file, checkpoint)
    )
    return bool(file_words) and file_words == checkpoint_words

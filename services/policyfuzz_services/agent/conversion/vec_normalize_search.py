"""Finds the normalisation statistics of a checkpoint among the files near it, by their content.

The first rule that holds decides:

1. A file that RL Zoo, CheckpointCallback or a repair wrote for this checkpoint is used.
2. None is used for a model that was trained on raw observations.
3. One is used that reproduces the model's last observation, or is named after it or its run.
4. The only one that fits is used, with a notice unless the model is alone in its folder.
5. Several that fit are refused. So is none, if the observations were certainly normalised.
"""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from policyfuzz_services.agent.conversion.rl_zoo import (
    HUB_STATISTICS,
    ZooRecord,
    list_checkpoints,
    statistics_path,
)
from policyfuzz_services.agent.conversion.vec_normalize import LastStep, Statistics
from policyfuzz_services.agent.notices import (
    NAME_STATISTICS,
    STATISTICS_GUESSED,
    STATISTICS_MISSING,
    STATISTICS_UNRECORDED,
    STATISTICS_UNUSED,
)
from policyfuzz_services.agent.preprocessing import stacked_frames
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spaces import Spaces

_USUAL_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")


def find(
    path: Path, companions: ZooRecord, spaces: Spaces | None
) -> tuple[Path | None, list[Notice]]:
    """Returns the file, if there is one, and what is in doubt. Only a checkpoint has `spaces`."""
    if found := (_named_after(path) if spaces else None) or companions.statistics:
        return found, []
    step, notices = LastStep.read(path), list[Notice]()
    if spaces:
        found, notices = _search(path, step, spaces)
    if found:
        return found, notices
    has_signs = spaces and step.normalised(spaces) in ("yes", "probably")
    if HUB_STATISTICS in companions.unreached and (companions.needs_statistics or has_signs):
        raise SetupError(
            f"{path.name} was trained under VecNormalize, but its statistics are not in the cache "
            f"and the Hub is offline; connect once, or {NAME_STATISTICS}."
        )
    if companions.needs_statistics:
        raise SetupError(
            f"{path} was trained on normalised observations, but its vecnormalize.pkl is missing; "
            "put it back, or name it with --statistics."
        )
    # The Zoo's record that it normalised rewards only outweighs a mere sign.
    if spaces and not (companions.rewards_only and step.normalised(spaces) == "probably"):
        notices = missing(path.name, step, spaces) or notices
    has_record = companions.env_kwargs is not None
    if spaces and not (notices or has_record) and step.normalised(spaces) == "unknown":
        return None, [STATISTICS_UNRECORDED(policy=path.name)]
    return None, notices


def _named_after(checkpoint: Path) -> Path | None:
    """The file that a repair, or CheckpointCallback, saved with this very checkpoint."""
    numbered = re.sub(r"_(\d+_steps)\.zip$", r"_vecnormalize_\1.pkl", checkpoint.name)
    files = (statistics_path(checkpoint), checkpoint.with_name(numbered))
    return next((file for file in files if file != checkpoint and file.is_file()), None)


def _search(checkpoint: Path, step: LastStep, spaces: Spaces) -> tuple[Path | None, list[Notice]]:
    folder, normalised = checkpoint.parent, step.normalised(spaces)
    is_alone = len(list_checkpoints(folder)) <= 1
    usual = [folder / name for name in _USUAL_NAMES if is_alone and (folder / name).is_file()]
    if normalised == "no":
        unused = [file.name for file, found in statistics_among(usual).items() if found.means]
        reason = "it saw raw observations when it was last trained"
        notices = [STATISTICS_UNUSED(policy=checkpoint.name, files=unused, reason=reason)]
        return None, notices if unused else []
    beside = _fitting(folder.glob("*"), spaces)
    further = _fitting([*folder.glob("*/*.pkl"), *folder.absolute().parent.glob("*.pkl")], spaces)
    near = beside | further
    if exact := [file for file, statistics in near.items() if step.was_saved_with(statistics)]:
        return exact[0], []

    owners = _owners(near, checkpoint)
    same_run = [file for file in near if any(map(step.is_same_run, owners[file]))]
    free = [file for file in beside if file in same_run or not owners[file]]
    plausible = [file for file in free if not step.speaks_against(near[file])]
    paired = [file for file in plausible if _is_named_for(file, checkpoint)]
    # Saved by a callback, the statistics are one step of each environment ahead of the model.
    slack = 2 * max(map(len, step.seen.values()), default=0)
    same_step = [file for file in plausible if abs(near[file].count - step.steps) <= slack]
    for files in (paired, same_step if step.steps else []):
        if len(files) == 1:
            return files[0], []
    if same_run:
        return min(same_run, key=lambda file: abs(near[file].count - step.steps)), []
    if usual and (usual[0] in plausible or usual[0] not in beside):
        # Also one that is unreadable or of another shape, which is then reported as such.
        return usual[0], []
    return _guess(checkpoint, free, plausible, is_alone and normalised != "unknown", usual)


def _guess(
    checkpoint: Path, free: list[Path], plausible: list[Path], is_clear: bool, usual: list[Path]
) -> tuple[Path | None, list[Notice]]:
    if len(plausible) > 1:
        raise SetupError(
            f"Any of {_names(plausible)} could hold the statistics of {checkpoint}; "
            f"{NAME_STATISTICS}."
        )
    if plausible and is_clear:
        return plausible[0], []
    if chosen := plausible or usual:
        return chosen[0], [STATISTICS_GUESSED(policy=checkpoint.name, file=chosen[0].name)]
    if not free:
        return None, []
    files, reason = [file.name for file in free[:10]], "they do not match its last observation"
    return None, [STATISTICS_UNUSED(policy=checkpoint.name, files=files, reason=reason)]


def missing(subject: str, step: LastStep, spaces: Spaces) -> list[Notice]:
    """Refuses, or returns the notices for, a model that is about to run without statistics."""
    normalised = step.normalised(spaces)
    if normalised == "yes":
        raise SetupError(
            f"{subject} was trained under VecNormalize, and is missing its normalisation "
            f"statistics; {NAME_STATISTICS}."
        )
    return [STATISTICS_MISSING(policy=subject)] if normalised == "probably" else []


def unused_beside(
    export: Path, sizes: Collection[int | None], holds: Callable[[Array], bool]
) -> list[Notice]:
    """Returns a notice about statistics that fit an input of an export, which `holds` none."""
    unused = [
        file.name
        for file, statistics in statistics_among(export.parent.glob("*.pkl")).items()
        for mean in list(statistics.means.values())[:1]
        if mean.ndim and mean.shape[-1] in sizes and not holds(mean)
    ]
    reason = "an exported network is given only those that are named"
    return (
        [STATISTICS_UNUSED(policy=export.name, files=unused[:10], reason=reason)] if unused else []
    )


def statistics_among(files: Iterable[Path]) -> dict[Path, Statistics]:
    found = {}
    for file in sorted(files):
        with suppress(OSError, SetupError):
            if file.is_file() and file.stat().st_size <= limits.MODEL_BYTES:
                with file.open("rb") as opened:
                    start = opened.read(512)
                # A pickled vector environment, whatever its class; replay buffers stay unread.
                if start.startswith(b"\x80") and re.search(b"VecNormalize|num_envs", start):
                    found[file] = Statistics.read(file)
    return found


def _fitting(files: Iterable[Path], spaces: Spaces) -> dict[Path, Statistics]:
    """The statistics of the network's observations or of one frame of them, without copies."""
    shapes = {spec.name: spec.shape for spec in spaces.observations}
    distinct: dict[bytes, tuple[Path, Statistics]] = {}
    for file, statistics in statistics_among(files).items():
        means = statistics.means.items()
        if all(key in shapes and stacked_frames(mean.shape, shapes[key]) for key, mean in means):
            distinct.setdefault(file.read_bytes(), (file, statistics))
    return dict(distinct.values())


def _owners(near: dict[Path, Statistics], checkpoint: Path) -> dict[Path, list[LastStep]]:
    """For each file, the other checkpoints that it was saved with."""
    folders = {file.parent for file in near} | ({checkpoint.parent} if near else set())
    others = {
        file: LastStep.read(file)
        for folder in folders
        for file in list_checkpoints(folder)
        if file != checkpoint
    }
    return {
        file: [
            step
            for other, step in others.items()
            if step.was_saved_with(statistics) or _named_after(other) == file
        ]
        for file, statistics in near.items()
    }


def _is_named_for(file: Path, checkpoint: Path) -> bool:
    """Such as best_model_vecnorm.pkl, or vecnormalize_best.pkl, for best_model.zip."""
    general = r"vec_?norm(ali[sz]e)?|norm(ali[sz]ation)?|stat(istic)?s|model|env"
    own, other = (
        set(re.findall(r"[a-z]+|\d+", re.sub(general, " ", path.stem.lower())))
        for path in (file, checkpoint)
    )
    return bool(own) and own == other


def _names(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:10])

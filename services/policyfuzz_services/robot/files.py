"""Finds, packs and stores the files that a robot's keys name, on the user's side."""

from collections.abc import Callable
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import as_list
from policyfuzz_services.robot.scene.packing import pack_scene
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks.tracking.motion_files import read_motion
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec
from policyfuzz_services.robot.terms.spec import Term
from policyfuzz_services.runtime.files import resolve_in_folder
from policyfuzz_services.runtime.user_code import anchor_code_name

Upload = Callable[[bytes], str]
"""A function that stores a file, and returns its hash."""


def resolve_paths(robot: RobotSpec, folder: Path) -> RobotSpec:
    """Returns a robot's keys with all their paths made absolute, starting at `folder`."""

    def anchored(term: Term) -> Term:
        """Returns a term with the absolute path of its function's file."""
        if term.function:
            return term.replace(function=anchor_code_name(term.function, folder))
        return term

    if (motion := robot.motion) and motion.file:
        robot = robot.replace(motion=motion.replace(file=resolve_in_folder(folder, motion.file)))
    scene = robot.scene and resolve_in_folder(folder, robot.scene)
    folders = [resolve_in_folder(folder, assets) for assets in as_list(robot.assets or [])]
    assets = folders if folders[1:] else next(iter(folders), None)
    return robot.map_terms(anchored).replace(scene=scene, assets=assets)


def store_scene(robot: RobotSpec, upload: Upload) -> RobotSpec:
    """Stores a robot's scene, if it names a file, and returns its keys with the hash."""
    if not robot.scene:
        return robot
    assets = map(Path, as_list(robot.assets or []))
    return robot.replace(stored_scene=upload(pack_scene(Path(robot.scene), *assets)))


def store_motion(robot: RobotSpec, agent: Path | None, upload: Upload) -> RobotSpec:
    """Stores a robot's motion, if it follows one, and returns its keys with the hash.

    A motion with no file of its own is taken from the file `agent`.
    """
    motion = robot.motion or MotionSpec()
    if robot.task_name != "tracking" or motion.duration or (motion.stored and not motion.file):
        return robot
    file = Path(motion.file) if motion.file else agent
    if file is None or not (motion.file or file.suffix.lower() == ".onnx"):
        raise SetupError(
            "The agent is no ONNX file, so it holds no motion; name one as robot.motion.file, or "
            "with init's --motion."
        )
    return robot.replace(motion=motion.replace(stored=upload(read_motion(file, motion).to_bytes())))

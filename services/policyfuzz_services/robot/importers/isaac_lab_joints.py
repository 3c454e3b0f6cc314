"""A robot's joints in the order of training, and the keys with which Isaac Lab selects some."""

import re
from dataclasses import dataclass

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.deployment_file import DeploymentSection


@dataclass(frozen=True)
class Articulation:
    """The robot's joints in the order of training, which `joint_ids` count."""

    names: list[str]
    """The joints' names in the scene."""
    default_pose: list[float]
    kp: list[float]
    kd: list[float]


class JointSelection(DeploymentSection):
    """The keys with which an action or observation term selects joints, by index or by name."""

    joint_ids: deployment_file.Indices = slice(None)
    joint_names: deployment_file.Names | None = None
    """Regular expressions, from which Isaac Lab worked out the ids."""
    preserve_order: bool = False

    def resolve(self, robot: Articulation, place: str) -> list[int]:
        """Returns the indices of the selected joints, in the order of the selection."""
        everything, by_name = list(range(len(robot.names))), self._match_names(robot, place)
        if self.joint_ids == slice(None):
            if by_name is None and self.joint_names and self.preserve_order:
                raise SetupError(
                    f"{place}.joint_names orders joints that the scene does not have by these "
                    "names; give their joint_ids."
                )
            return by_name or everything
        ids = everything[self.joint_ids] if isinstance(self.joint_ids, slice) else self.joint_ids
        if not ids or max(ids) >= len(everything):
            raise SetupError(
                f"{place}.joint_ids should pick from the {len(everything)} joints of the robot."
            )
        is_ordered = self.preserve_order and by_name != ids
        if by_name and (set(by_name) != set(ids) or is_ordered):
            raise SetupError(
                f"{place}.joint_names and joint_ids pick different joints of the scene, so its "
                "actuators are not in the order of the motors; reorder them in the scene."
            )
        return list(ids)

    def _match_names(self, robot: Articulation, place: str) -> list[int] | None:
        """Returns the indices of the joints that `joint_names` match.

        The result is None if there are no names, or if the scene calls its joints otherwise.
        """
        try:
            matches = [
                [index for index, name in enumerate(robot.names) if re.fullmatch(pattern, name)]
                for pattern in self.joint_names or ()
            ]
        except re.error as error:
            problem = f"{place}.joint_names holds no regular expression"
            raise SetupError(f"{problem}: {error}.") from error
        if not matches or not all(matches):
            return None
        ids = list(dict.fromkeys(index for indices in matches for index in indices))
        return ids if self.preserve_order else sorted(ids)

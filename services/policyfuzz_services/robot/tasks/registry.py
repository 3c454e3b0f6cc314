"""The kinds of task, by the names that a campaign file gives them."""

from policyfuzz_services.robot.spec import TaskName
from policyfuzz_services.robot.tasks.get_up import GetUp
from policyfuzz_services.robot.tasks.locomotion.task import Locomotion
from policyfuzz_services.robot.tasks.manipulation import Manipulation
from policyfuzz_services.robot.tasks.task import Task
from policyfuzz_services.robot.tasks.tracking.task import Tracking

TASKS: dict[TaskName, type[Task]] = {
    "locomotion": Locomotion,
    "tracking": Tracking,
    "manipulation": Manipulation,
    "get_up": GetUp,
}

"""What the preflight of a campaign asks about a robot."""

from collections.abc import Callable

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.preflight.trial import Trial
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.robot.spec import TaskName
from policyfuzz_services.robot.tasks.locomotion.preflight import WalkingTrial
from policyfuzz_services.robot.tasks.success_preflight import (
    ClockTrial,
    GetUpTrial,
    ManipulationTrial,
)
from policyfuzz_services.robot.tasks.tracking.preflight import TrackingTrial
from policyfuzz_services.rollout.runner import Runner

_TRIALS: dict[TaskName, Callable[[Manifest, Runner], Trial]] = {
    "locomotion": WalkingTrial,
    "tracking": TrackingTrial,
    "manipulation": ManipulationTrial,
    "get_up": GetUpTrial,
}


def check_adapter(
    manifest: Manifest, runner: Runner, progress: Callable[[str], None]
) -> list[Finding]:
    """Returns the finding of the trial of a robot's task; none if there is no adapter to blame."""
    if not manifest.environment.robot or manifest.environment.script:
        return []
    robot = robot_settings(manifest.spec.env)
    is_clock = robot.motion and robot.motion.duration
    trial = (ClockTrial if is_clock else _TRIALS[robot.task_name])(manifest, runner)
    progress(trial.name)
    return [trial.finding(progress)]


def named_endings(info: EnvironmentInfo) -> list[str] | None:
    """Returns the endings that make up a robot's crash rule; None for another environment."""
    return info.robot.endings if info.robot else None


def describe_term_sizes(manifest: Manifest) -> str:
    """Returns a sentence with the sizes of a robot's observation terms; empty for no robot."""
    info = manifest.environment
    if not info.robot or info.script:
        return ""
    sizes, inputs = iter(info.robot.term_sizes), []
    groups = robot_settings(manifest.spec.env).groups
    for (name, group), tensor in zip(groups.items(), info.spaces.observations, strict=True):
        terms = [
            f"{term.label} {size} x {term.history}" if term.history > 1 else f"{term.label} {size}"
            for term, size in zip(group.terms, sizes, strict=False)
        ]
        history = f", all x {group.history}" if group.history > 1 else ""
        target = f" for {name!r}" if name else ""
        inputs.append(f"{tensor.size} values{target} ({', '.join(terms)}{history})")
    return f" The terms give {' and '.join(inputs)}, and there are {len(info.robot.joints)} joints."

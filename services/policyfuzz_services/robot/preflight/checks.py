"""What the preflight of a campaign asks about a robot."""

from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.robot.tasks.locomotion.preflight import WalkingTest
from policyfuzz_services.rollout.runner import Runner


def check_adapter(manifest: Manifest, runner: Runner) -> list[Finding]:
    """Returns the finding of the trial of a robot's task; none for another environment."""
    info = manifest.environment.robot
    return [WalkingTest(manifest, runner).finding()] if info and info.task == "locomotion" else []


def describe_term_sizes(manifest: Manifest) -> str:
    """Returns a sentence with the sizes of a robot's observation terms; empty for no robot."""
    info = manifest.environment
    if not info.robot:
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

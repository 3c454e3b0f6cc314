"""Names the agent and the environment of a report, and says what its tests leave out."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.spec import LIVE_PREFIX, EnvironmentSpec, PolicySpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.reporting.page import Section
from policyfuzz_services.reporting.phrases import format_count, format_number, join_words
from policyfuzz_services.reporting.tables import Table
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.robot.scripts.spec import SCRIPT
from policyfuzz_services.robot.suite.record import (
    UNCHANGED,
    entry_rows,
    scales_sentence,
    suite_notice,
)

_USUAL_NAME = re.compile(
    r"(best_|final_|rl_)?(policy|model|agent|motion|checkpoint|scene)\b|model_"
)
_ANYWHERE = {
    "noisy or biased sensors": (
        *("observation_noise", "observation_bias", "observation_drift"),
        *("encoder_offset", "imu_tilt"),
    ),
    "noisy or scaled actions": ("action_noise", "action_scale"),
    "latency": ("observation_delay", "action_delay"),
    "lost observations or actions": ("observation_dropout", "action_dropout"),
}
_ON_ROBOTS = {
    "pushes": ("push", "kick"),
    "friction": ("friction",),
    "loads": ("mass",),
    "weak motors": ("motor_strength",),
    "motors that differ from their model": ("gains", "armature", "joint_friction", "motor_lag"),
    "miscalibrated sensors": ("encoder_offset", "imu_tilt"),
}
_ON_THE_GROUND = {"slopes": ("slope",), "uneven ground": ("rough_ground", "steps")}
_WITH_COMMANDS = {"changes of command": ("command",)}
_MOST_UNFOLDED = 16


def title(manifest: Manifest) -> str:
    """Returns a report's title, which names the agent and the environment."""
    return f"{agent_name(manifest.spec.agent)} on {environment_name(manifest.spec.env)}"


def agent_name(agent: PolicySpec) -> str:
    """Returns a short name for an agent, from its source or else its hash."""
    if agent.source == SCRIPT:
        return "The script's policy"
    name = "A Python agent" if agent.source.startswith(LIVE_PREFIX) else short_name(agent.source)
    return name or f"The agent {agent.policy[:12]}"


def environment_name(env: EnvironmentSpec) -> str:
    """Returns a short name for an environment, or for a robot that of its scene or script."""
    if env.script:
        return short_name(env.script.file)
    if env.robot and env.robot.scene:
        return f"the robot of {short_name(env.robot.scene)}"
    return "a Python environment" if env.name.startswith(LIVE_PREFIX) else short_name(env.name)


def short_name(source: str) -> str:
    """Shortens an absolute path to the file's name, with its folder if the name says little."""
    path = PurePosixPath(source.replace("\\", "/"))
    if not re.match(r"/|[A-Za-z]:/", str(path)):
        return source
    return "/".join(path.parts[-2:]) if _USUAL_NAME.match(path.name) else path.name


def suite_section(manifest: Manifest) -> Section:
    """Returns the section that lists the entries of a suite; an empty one without a suite."""
    env = manifest.spec.env
    if not (notice := suite_notice(manifest)):
        return Section("The suite", [])
    columns = ["Entry", "State", "Its kind and ranges, or why it is left out"]
    rows = entry_rows(env)
    table = Table("suite", "The suite's entries", columns, rows, folded=len(rows) > _MOST_UNFOLDED)
    changed = [row for row in rows if row[1] != UNCHANGED] if table.folded else []
    changes = Table("suite-changes", "Entries that are changed or left out", columns, changed)
    summary = f"{notice.text} {scales_sentence(env)}"
    return Section("The suite", [summary, changes if changed else None, table])


def untested_section(manifest: Manifest, more: Sequence[str] = ()) -> Section:
    """Returns the section "What was not tested", with the sentences in `more` first."""
    coordinates = [c for c in manifest.environment.input_space.coordinates if c.kind != "seed"]
    rows = [[c.name, _describe_range(c), _describe_distribution(c)] for c in coordinates]
    columns, is_long = ["Coordinate", "Values", "Drawn"], len(rows) > _MOST_UNFOLDED
    ranges = Table("ranges", "The declared ranges", columns, rows, folded=is_long)
    sentences = [*more, *_untested_sentences(manifest)]
    return Section("What was not tested", [sentences, ranges if rows else None])


def _untested_sentences(manifest: Manifest) -> Iterator[str]:
    """Yields a sentence for each thing that a campaign's set-up leaves untested."""
    env, info = manifest.spec.env, manifest.environment
    declared = {disturbance.kind for disturbance in env.disturbances.values()}
    kinds = _possible_disturbances(manifest)
    if missing := [name for name, members in kinds.items() if declared.isdisjoint(members)]:
        yield f"Disturbances that are not declared, such as {join_words(missing)}."
    if info.input_space.mutable.any():
        yield "Values outside the declared ranges. Rates hold for the declared distributions alone."
    else:
        yield "Starts other than those that the environment draws itself."
    seconds = f" ({format_number(info.horizon * info.step_seconds)} s)" if info.step_seconds else ""
    yield f"Episodes longer than {format_count(info.horizon, 'step')}{seconds}."
    if info.robot and info.robot.motion_steps:
        yield "The change from another controller into the motion, and back after its end."
    if not info.requirements:
        yield "Anything but the crash rule, since no requirement is declared."
    yield "The real system: every episode ran in simulation."


def _possible_disturbances(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    """Returns the kinds of disturbance that suit an environment, under their names in words."""
    kinds: dict[str, tuple[str, ...]] = dict(_ANYWHERE)
    if robot := manifest.environment.robot:
        kinds |= _ON_ROBOTS
        # A base that is fixed stands on no ground, and has no height at which it has fallen.
        if robot.fallen_height:
            kinds |= _ON_THE_GROUND
        if robot_settings(manifest.spec.env).command:
            kinds |= _WITH_COMMANDS
    return kinds


def _describe_range(coordinate: Coordinate) -> str:
    """Returns a coordinate's choices or its range as text."""
    if coordinate.labels:
        return ", ".join(coordinate.labels)
    if coordinate.low is None or coordinate.high is None:
        return "any"
    return (
        coordinate.show(coordinate.low)
        if coordinate.low == coordinate.high
        else f"{coordinate.show(coordinate.low)} to {coordinate.show(coordinate.high)}"
    )


def _describe_distribution(coordinate: Coordinate) -> str:
    """Returns how a coordinate is drawn, such as "uniformly"."""
    if coordinate.weights:
        return f"with the weights {', '.join(map(format_number, coordinate.weights))}"
    if coordinate.normal:
        mean, deviation = map(format_number, coordinate.normal)
        return f"normally, with mean {mean} and deviation {deviation}"
    if coordinate.log:
        return "log-uniformly"
    return "fixed" if coordinate.low == coordinate.high else "uniformly"

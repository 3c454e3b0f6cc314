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

_USUAL_NAME = re.compile(
    r"(best_|final_|rl_)?(policy|model|agent|motion|checkpoint|scene)\b|model_"
)
_ANYWHERE = {
    "noisy or biased sensors": ("observation_noise", "observation_bias"),
    "noisy or scaled actions": ("action_noise", "action_scale"),
    "latency": ("observation_delay", "action_delay"),
    "lost observations or actions": ("observation_dropout", "action_dropout"),
}
_ON_ROBOTS = {
    "pushes": ("push", "kick"),
    "friction": ("friction",),
    "loads": ("mass",),
    "weak motors": ("motor_strength",),
    "slopes": ("slope",),
    "uneven ground": ("rough_ground", "steps"),
    "changes of command": ("command",),
}
_MOST_UNFOLDED = 16


def title(manifest: Manifest) -> str:
    return f"{agent_name(manifest.spec.agent)} on {environment_name(manifest.spec.env)}"


def agent_name(agent: PolicySpec) -> str:
    name = "A Python agent" if agent.source.startswith(LIVE_PREFIX) else short_name(agent.source)
    return name or f"The agent {agent.policy[:12]}"


def environment_name(env: EnvironmentSpec) -> str:
    if env.robot and env.robot.scene:
        return f"the robot of {short_name(env.robot.scene)}"
    return "a Python environment" if env.name.startswith(LIVE_PREFIX) else short_name(env.name)


def short_name(source: str) -> str:
    """A file's name, with its folder if the name alone says little."""
    path = PurePosixPath(source.replace("\\", "/"))
    if not re.match(r"/|[A-Za-z]:/", str(path)):
        return source
    return "/".join(path.parts[-2:]) if _USUAL_NAME.match(path.name) else path.name


def untested_section(manifest: Manifest, more: Sequence[str] = ()) -> Section:
    coordinates = [c for c in manifest.environment.input_space.coordinates if c.kind != "seed"]
    rows = [[c.name, _values(c), _distribution(c)] for c in coordinates]
    columns, is_long = ["Coordinate", "Values", "Drawn"], len(rows) > _MOST_UNFOLDED
    ranges = Table("ranges", "The declared ranges", columns, rows, folded=is_long)
    return Section("What was not tested", [[*more, *_gaps(manifest)], ranges if rows else None])


def _gaps(manifest: Manifest) -> Iterator[str]:
    env, info = manifest.spec.env, manifest.environment
    declared = {own.kind for own in env.disturbances.values()}
    kinds = _ANYWHERE | (_ON_ROBOTS if env.is_robot else {})
    if missing := [name for name, own in kinds.items() if declared.isdisjoint(own)]:
        yield f"Disturbances that are not declared, such as {join_words(missing)}."
    if info.input_space.mutable.any():
        yield "Values outside the declared ranges. Rates hold for the declared distributions alone."
    else:
        yield "Starts other than those that the environment draws itself."
    seconds = f" ({format_number(info.horizon * info.step_seconds)} s)" if info.step_seconds else ""
    yield f"Episodes longer than {format_count(info.horizon, 'step')}{seconds}."
    if not info.requirements:
        yield "Anything but the crash rule, since no requirement is declared."
    yield "The real system: every episode ran in simulation."


def _values(c: Coordinate) -> str:
    if c.labels:
        return ", ".join(c.labels)
    if c.low is None or c.high is None:
        return "any"
    return c.show(c.low) if c.low == c.high else f"{c.show(c.low)} to {c.show(c.high)}"


def _distribution(c: Coordinate) -> str:
    if c.weights:
        return f"with the weights {', '.join(map(format_number, c.weights))}"
    if c.normal:
        return f"normally, with mean {format_number(c.normal[0])} and deviation {format_number(c.normal[1])}"
    return "log-uniformly" if c.log else "fixed" if c.low == c.high else "uniformly"

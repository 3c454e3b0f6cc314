"""What a campaign's record of its suite shows: the ranges, the changes and the conditions.

The changes are found by comparing what ran with the recorded entries, so none can go unreported.
"""

import hashlib
import json
from typing import Any

from policyfuzz_services.domain.notices.campaigns import SUITE_CHANGED, SUITE_UNCHANGED
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import DisturbanceSpec, EnvironmentSpec
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.quadruped import robot_settings

UNCHANGED, CHANGED, OFF, ADDED = "unchanged", "changed", "switched off", "added"
_SENSOR_KINDS = ("observation_noise", "observation_drift", "imu_tilt")
# The keys of a robot that say what is asked of it, and not how its policy is connected.
_TASK_KEYS = {"endings", "success", "quantities", "continuous_torque"}
_CODE_LENGTH = 6


def entry_states(env: EnvironmentSpec) -> dict[str, str]:
    """Returns whether each disturbance is the suite's own, changed, switched off or added."""
    if not (env.suite and env.suite.entries is not None):
        return {}
    states = {}
    for name, entry in env.suite.entries.items():
        is_same = env.disturbances.get(name) == DisturbanceSpec.model_validate(entry)
        states[name] = UNCHANGED if is_same else CHANGED if name in env.disturbances else OFF
    return states | {name: ADDED for name in env.disturbances if name not in states}


def describe_changes(env: EnvironmentSpec) -> list[str]:
    """Returns a phrase for each way in which a spec departs from its suite."""
    states = entry_states(env)
    phrases = [
        f"{', '.join(names)} {state}"
        for state in (CHANGED, OFF, ADDED)
        if (names := [name for name in states if states[name] == state])
    ]
    if env.requirements == {}:
        phrases.append("all requirements switched off")
    for state, has_formula in (("stated", True), (OFF, False)):
        stated = (env.requirements or {}).items()
        if names := [name for name, formula in stated if bool(formula) == has_formula]:
            phrases.append(f"the requirement{'s' if names[1:] else ''} {', '.join(names)} {state}")
    if env.robot and env.robot.endings:
        phrases.append(f"the endings {', '.join(env.robot.endings)} stated")
    return phrases


def conditions(manifest: Manifest) -> dict[str, Any]:
    """Returns what must be equal for two failure rates to be comparable, by its name in words.

    That leaves out the adapter, and which of the robot's sensors the policy reads.
    """
    env, info = manifest.spec.env, manifest.environment
    states, robot = entry_states(env), robot_settings(env)
    off = [name for name, state in states.items() if state == OFF]
    others = [
        coordinate.model_dump()
        for coordinate in info.input_space.coordinates
        if coordinate.name.partition(".")[0] not in env.disturbances
    ]
    return {
        "suite": env.suite and [env.suite.label, env.suite.scales, off],
        "disturbances": [
            [name, entry.model_dump(mode="json")]
            for name, entry in env.disturbances.items()
            if states.get(name) != UNCHANGED or entry.kind not in _SENSOR_KINDS
        ],
        "commands or starts": [others, robot.model_dump(mode="json", include={"command"})],
        "horizon": round(info.horizon * (info.step_seconds or 1), 6),
        "requirements": [info.requirements, env.signals, env.crash and env.crash.model_dump()],
        "task": robot.model_dump(mode="json", include=_TASK_KEYS),
        "motion": robot.motion and robot.motion.stored,
    }


def conditions_code(manifest: Manifest) -> str:
    """Returns a short hash of the `conditions`, by which people tell like results from unlike."""
    text = json.dumps(conditions(manifest), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_CODE_LENGTH]


def suite_notice(manifest: Manifest) -> Notice | None:
    """Returns the notice that names a result's suite and any changes; None if it has no suite."""
    if not (suite := manifest.spec.env.suite):
        return None
    facts = {"suite": suite.label, "conditions": conditions_code(manifest)}
    if changes := describe_changes(manifest.spec.env):
        return SUITE_CHANGED(**facts, changes="; ".join(changes))
    return SUITE_UNCHANGED(**facts, left_out=len(suite.left_out))


def entry_rows(env: EnvironmentSpec) -> list[tuple[str, str, str]]:
    """Returns the name, the state and the keys of each entry, or the reason to leave it out."""
    assert env.suite
    rows = [
        (name, state, _describe_entry(env.disturbances[name]) if state != OFF else "")
        for name, state in entry_states(env).items()
    ]
    left_out = [(name, "left out", reason) for name, reason in env.suite.left_out.items()]
    return rows + [row for row in left_out if row[0] not in env.disturbances]


def suite_findings(manifest: Manifest) -> list[Finding]:
    """Returns what `check` shows of a suite: its version and its scales, and then each entry."""
    env = manifest.spec.env
    if not (notice := suite_notice(manifest)):
        return []
    first = Finding.of("suite", notice).replace(detail=f"{notice.text} {scales_sentence(env)}")
    details = {}
    for name, state, text in entry_rows(env):
        parts = [text] if state == UNCHANGED else [state.capitalize() + ".", text]
        details[f"suite entry {name}"] = " ".join(parts).strip()
    return [first, *(Finding(name=n, passed=True, detail=text) for n, text in details.items())]


def scales_sentence(env: EnvironmentSpec) -> str:
    """Returns the sentence that says what the suite's ranges were scaled to."""
    assert env.suite
    mass, size = (env.suite.scales.get(key, 0) for key in ("mass", "size"))
    return f"The ranges are for a mass of {mass:g} kg and a size of {size:g} m."


def _describe_entry(entry: DisturbanceSpec) -> str:
    """Returns an entry's kind and keys, such as "friction: value 0.4 to 1.2"."""
    keys = (f"{key} {_describe_value(value)}" for key, value in entry.parameters.items())
    return f"{entry.kind}: {', '.join(keys)}"


def _describe_value(value: Any) -> str:
    """Returns a parameter's fixed value, its range or its choices as text."""
    if isinstance(value, dict) and value.keys() == {"range"}:
        return " to ".join(map(_describe_value, value["range"]))
    if isinstance(value, dict | list):
        return json.dumps(value).replace('"', "")
    return f"{value:g}" if isinstance(value, float) else str(value)

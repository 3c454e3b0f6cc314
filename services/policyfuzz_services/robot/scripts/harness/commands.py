"""Finds the variable that holds a script's speed command, and confirms it by its effect."""

import difflib
import re
from collections.abc import Sequence

import mujoco
import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.rotations import rotate_vectors
from policyfuzz_services.robot.scripts.harness.live import as_speeds
from policyfuzz_services.robot.scripts.harness.messages import Speeds
from policyfuzz_services.robot.scripts.harness.script import Script
from policyfuzz_services.robot.scripts.harness.variables import ABSENT, STDIN, speed_named_by
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.scripts.trace import Excitation, Trace

_BASE: Speeds = (0.3, 0.1, 0.2)
_CHANGE = 0.15
_TRIAL_CALLS = (8, 250)
"""The longer trial is for a script that holds the command back at first."""
_WALK = Excitation(calls=150, commands={0: (0.4, 0.0, 0.0)})
_SPEED_TOLERANCE = 0.08
_SURE_WORDS = re.compile(r"cmd|command|vel|speed|stdin", re.IGNORECASE)


def check_command(script: Script) -> tuple[bool, ...]:
    """Returns whether the forward, the sideways and the turning speed reach the networks.

    Raises `SetupError` for a variable that has no effect when it changes during a run.
    """
    names = list(script.spec.command)
    if not names:
        return False, False, False
    for calls in _TRIAL_CALLS:
        effects = _effects(script, names, calls)
        has_effect = effects if len(names) > 1 else (any(effects),)
        idle = [name for name, has in zip(names, has_effect, strict=True) if not has]
        if not (idle := [name for name in idle if name != ABSENT]):
            _refuse_bypassed_input(script, names)
            return effects
    found = suggest_command(script.spec)
    advice = (
        f"did you mean {','.join(found)}?" if found else "name one that it reads in every step."
    )
    raise SetupError(
        f"Changing `{idle[0]}` has no effect on what the policy of {script.name} observes, so it "
        f"is not the command; {advice}"
    )


def suggest_command(spec: ScriptSpec) -> list[str]:
    """Returns the variable of a script's speed command, or one for each speed; none if not found.

    Of several that reach the networks, it is the one whose speed the robot follows best.
    """
    with Script(spec.model_copy(update={"command": []}), finds_variables=True) as script:
        sizes = script.survey.constant_variables
        for calls in _TRIAL_CALLS:
            vectors = [[name] for name, size in sizes.items() if size >= 3]
            found = [names for names in vectors if sum(_effects(script, names, calls)) >= 2]
            if found := found + _scalar_commands(script, calls):
                break
        found = [
            names
            for names in found
            if len(names) > 1 or _SURE_WORDS.search(names[0]) or _follows(script, names)
        ]
        if len(found) > 1:
            errors = [_speed_error(script, names) for names in found]
            limit = min(errors) + _SPEED_TOLERANCE
            found = [names for names, error in zip(found, errors, strict=True) if error <= limit]
        return min(found, key=_rank, default=[])


def _refuse_bypassed_input(script: Script, names: list[str]) -> None:
    """Refuses variables that a script sets from a typed line, if that line does more than that."""
    if names == [STDIN] or STDIN not in script.survey.constant_variables:
        return
    if sum(_effects(script, [STDIN], _TRIAL_CALLS[0])) < 2:
        return
    typed, written = (script.trace([_WALK], command)[0] for command in ([STDIN], names))
    if not np.array_equal(typed.actions, written.actions):
        raise SetupError(
            f"{script.name} reads its command from the standard input, and then does more than to "
            f"set {', '.join(names)}. Give {STDIN} as the command, so that it is typed there."
        )


def _scalar_commands(script: Script, calls: int) -> list[list[str]]:
    """Returns the triples of scalars that are named alike and reach the networks."""
    by_speed: list[list[str]] = [[], [], []]
    for name, size in script.survey.constant_variables.items():
        if size == 1 and (speed := speed_named_by(name)) is not None:
            alone = [name if other == speed else ABSENT for other in range(3)]
            if _effects(script, alone, calls)[speed]:
                by_speed[speed].append(name)
    triples = [
        [forward, *(_most_alike(forward, names) for names in by_speed[1:])]
        for forward in by_speed[0]
    ]
    return [names for names in triples if names.count(ABSENT) < 2]


def _most_alike(name: str, others: list[str]) -> str:
    """Returns the one of `others` that is spelt most like `name`."""
    return next(iter(difflib.get_close_matches(name, others, 1, 0)), ABSENT)


def _rank(names: list[str]) -> tuple[bool, bool, int, int]:
    """Returns a key by which the most usual name for a command comes first."""
    is_usual = re.search(r"cmd|command", names[0].lower())
    return names != [STDIN], not is_usual, len(names), len(names[0])


def _effects(script: Script, names: Sequence[str], calls: int) -> tuple[bool, ...]:
    """Returns for each speed whether a change in the middle of a run reaches the networks."""

    def inputs(later: Speeds) -> list[bytes]:
        excitation = Excitation(calls=calls, commands={0: _BASE, calls // 2: later})
        (trace,) = script.trace([excitation], names)
        return [part.tobytes() for network in trace.networks for part in network.inputs.values()]

    try:
        unchanged = inputs(_BASE)
        return tuple(
            names[speed % len(names)] != ABSENT
            and inputs(as_speeds(_BASE + _CHANGE * np.eye(3)[speed])) != unchanged
            for speed in range(3)
        )
    except SetupError:
        # A variable that is no command may well break the script.
        if list(names) == list(script.spec.command) and calls == _TRIAL_CALLS[0]:
            raise
        return False, False, False


def _speed_error(script: Script, names: list[str]) -> float:
    """Returns how far the robot's speed is from a forward command in these variables, in m/s."""
    try:
        (trace,) = script.trace([_WALK], names)
    except SetupError:
        return np.inf
    return abs(_forward_speed(trace) - _WALK.commands[0][0])


def _follows(script: Script, names: list[str]) -> bool:
    """Whether the robot moves forward at roughly the speed that these variables are given."""
    return _speed_error(script, names) < _WALK.commands[0][0] / 2


def _forward_speed(trace: Trace) -> float:
    """Returns the mean forward speed of the first free body in the second half of a trace."""
    model, half = trace.model, len(trace.actions) // 2
    free = np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value)
    if not len(free):
        return 0.0
    poses = trace.at_calls["qpos"][half:, model.jnt_qposadr[free[0]] :]
    velocities = trace.at_calls["qvel"][half:, model.jnt_dofadr[free[0]] :][:, :3]
    ahead = rotate_vectors(poses[:, 3:7], np.array([1.0, 0.0, 0.0]))
    return float((ahead * velocities).sum(axis=1).mean())

"""A campaign file in the making, and its text."""

import json
import os
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyfuzz_services.reporting.phrases import printable

_PLAIN = re.compile(r"(\.\./|/)*[A-Za-z_][\w./-]*|\d[\d.]*m?s")
_OTHER_MEANING = ("true", "false", "null")
_MOST_STEPS_UP = 4
_COMMENTS = {
    "horizon": "the length of an episode",
    "decimation": "physics steps for each action",
    "joints": "in the policy's order",
    "action_scale": "target = default_pose + action_scale * action",
    "target_clip": "radians",
    "held_joints": "not driven by the policy",
    "command": "m/s and rad/s, fixed or as a range",
    "observation": "the terms that the policy sees, in order",
    "disturbances": "set the ranges to what the agent will meet, or widen them to find its limits",
    "tests": "or a budget in time, such as `time: 10m`",
}
_BLOCKS = ("env", "robot", "held_joints", "command", "observation", "disturbances")
_UNCONFIRMED_HEADING = (
    "",
    "# These settings are guesses, and a wrong one would make the verdict wrong. Check each one,",
    "# correct its key below if need be, and delete its entry. Until then no gate passes or fails.",
    "unconfirmed:",
)
_WIDTH = 96


@dataclass
class Draft:
    env: dict[str, Any]
    agent: Path | str | None = None
    guesses: dict[str, str] = field(default_factory=dict)
    """For each key whose value is a guess that could make a verdict wrong, what was guessed."""
    remarks: list[str] = field(default_factory=list)
    """Sentences about choices that cannot make a verdict wrong."""
    example_requirement: str = "steady: always(abs(observation[0]) < 1)"

    def text(self, file: Path) -> str:
        """Paths in it start at the folder of `file`, unless they lie far away."""
        folder = file.absolute().parent
        remarks = [line for each in self.remarks for line in _wrapped(each, "# ")]
        guesses = list(_UNCONFIRMED_HEADING) if self.guesses else []
        for key, guess in self.guesses.items():
            guesses += [f"  {key}: >-", *_wrapped(guess, "    ")]
        requirement = [
            "  # requirements:  # breaking one is a crash",
            f"  #   {self.example_requirement}",
        ]
        agent = _lines("agent", self.agent, "", folder) if self.agent else ["# agent: policy.zip"]
        env, tests = _lines("env", self.env, "", folder), _lines("tests", 1_000, "", folder)
        return "\n".join([*remarks, *guesses, "", *env, *requirement, *agent, *tests, ""]).lstrip()


def _wrapped(text: str, indent: str) -> list[str]:
    lines = textwrap.wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)
    return [f"{indent}{line}" for line in lines]


def _lines(key: str, value: Any, indent: str, folder: Path) -> list[str]:
    comment = f"  # {_COMMENTS[key]}" if key in _COMMENTS else ""
    if key not in _BLOCKS or not value:
        return [f"{indent}{_flow(key, folder)}: {_flow(value, folder)}{comment}"]
    inner = f"{indent}  "
    if isinstance(value, list):
        body = [f"{inner}- {_flow(each, folder)}" for each in value]
    else:
        body = [line for name, each in value.items() for line in _lines(name, each, inner, folder)]
    return [f"{indent}{key}:{comment}", *body]


def _flow(value: Any, folder: Path) -> str:
    if isinstance(value, Path):
        near = Path(os.path.relpath(value.resolve(), folder.resolve()))
        is_near = near.parts.count("..") < min(_MOST_STEPS_UP, len(folder.resolve().parents))
        value = (near if is_near else value.absolute()).as_posix()
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_flow(each, folder)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(_flow(each, folder) for each in value)}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    is_plain = (
        isinstance(value, str) and _PLAIN.fullmatch(value) and value.lower() not in _OTHER_MEANING
    )
    return value if is_plain else json.dumps(value)

"""A campaign file in the making, and its layout as YAML with comments."""

import json
import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyfuzz_services.domain.text import escape_control_characters
from policyfuzz_services.robot.importers.assumptions import Assumptions

_NEEDS_NO_QUOTES = re.compile(r"(\.\./|/)*[A-Za-z_][\w./-]*|\d[\d.]*m?s")
_YAML_KEYWORDS = ("true", "false", "null")
_MAX_PARENT_STEPS = 4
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
_BLOCK_STYLE_KEYS = ("env", "robot", "held_joints", "command", "observation", "disturbances")
_UNCONFIRMED_HEADING = (
    "",
    "# These settings are guesses, and a wrong one would make the verdict wrong. Check each one,",
    "# correct its key below if need be, and delete its entry. Until then no gate passes or fails.",
    "unconfirmed:",
)
_WIDTH = 96


@dataclass
class Draft(Assumptions):
    """The keys of a new campaign file, with the guesses and choices that went into them."""

    env: dict[str, Any]
    agent: Path | str | None = None
    example_requirement: str = "steady: always(abs(observation[0]) < 1)"

    def text(self, file: Path) -> str:
        """Returns the YAML text of the campaign file that will be saved as `file`.

        Paths in it start at the folder of `file`, unless they lie far away.
        """
        folder = file.absolute().parent
        lines = [line for remark in self.remarks for line in _wrap_lines(remark, "# ")]
        if self.guesses:
            lines += _UNCONFIRMED_HEADING
        for key, guess in self.guesses.items():
            lines += [f"  {key}: >-", *_wrap_lines(guess, "    ")]
        lines += ["", *_block_lines("env", self.env, "", folder)]
        lines.append("  # requirements:  # breaking one is a crash")
        lines.append(f"  #   {self.example_requirement}")
        agent = f"agent: {_flow_text(self.agent, folder)}" if self.agent else "# agent: policy.zip"
        return "\n".join([*lines, agent, *_block_lines("tests", 1_000, "", folder), ""]).lstrip()


def _wrap_lines(text: str, indent: str) -> list[str]:
    """Wraps a sentence into lines that each begin with `indent`."""
    text = escape_control_characters(text)
    lines = textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return [f"{indent}{line}" for line in lines]


def _block_lines(key: str, value: Any, indent: str, folder: Path) -> list[str]:
    """Returns the YAML lines of one key with its comment: a block for a section, or one line."""
    comment = f"  # {_COMMENTS[key]}" if key in _COMMENTS else ""
    if key not in _BLOCK_STYLE_KEYS or not value:
        return [f"{indent}{_flow_text(key, folder)}: {_flow_text(value, folder)}{comment}"]
    inner = f"{indent}  "
    if isinstance(value, list):
        body = [f"{inner}- {_flow_text(item, folder)}" for item in value]
    else:
        body = [line for name in value for line in _block_lines(name, value[name], inner, folder)]
    return [f"{indent}{key}:{comment}", *body]


def _flow_text(value: Any, folder: Path) -> str:
    """Returns a value as YAML on one line, with paths relative to `folder` if they are near it."""
    if isinstance(value, Path):
        near = Path(os.path.relpath(value.resolve(), folder.resolve()))
        is_near = near.parts.count("..") < min(_MAX_PARENT_STEPS, len(folder.resolve().parents))
        value = (near if is_near else value.absolute()).as_posix()
    if isinstance(value, dict):
        pairs = (f"{key}: {_flow_text(item, folder)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(_flow_text(item, folder) for item in value)}]"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    is_word = isinstance(value, str) and _NEEDS_NO_QUOTES.fullmatch(value)
    return value if is_word and value.lower() not in _YAML_KEYWORDS else json.dumps(value)

"""A campaign file in the making, and its layout as YAML with comments."""

import json
import os
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from policyfuzz_services.domain.text import escape_control_characters
from policyfuzz_services.robot.importers.assumptions import Assumptions

_NEEDS_NO_QUOTES = re.compile(r"(\.\./|/)*[A-Za-z_][\w./-]*|\d[\d.]*m?s")
_YAML_KEYWORDS = ("true", "false", "null", "on", "off", "yes", "no")
_MAX_PARENT_STEPS = 4
_COMMENTS = {
    "horizon": "the length of an episode",
    "decimation": "physics steps for each action",
    "joints": "in the policy's order",
    "action_scale": "target = default_pose + action_scale * action",
    "target_clip": "radians",
    "start_frame": "in policy steps",
    "armature": "as in training, since the scene has none",
    "torque_limit": "as in training, since the scene has none",
    "held_joints": "not driven by the policy",
    "command": "m/s and rad/s, fixed or as a range",
    "observation": "the terms that the policy sees, in order",
    "disturbances": "set the ranges to what the agent will meet, or widen them to find its limits",
    "tests": "or a budget in time, such as `time: 10m`",
}
_BLOCK_STYLE_KEYS = (
    *("env", "robot", "held_joints", "command", "observation", "disturbances", "actions", "motion"),
    *("observation_groups", "terms", "contacts", "script"),
)
_UNCONFIRMED_HEADING = (
    "",
    "# These settings are guesses, and a wrong one would make the verdict wrong. Check each one,",
    "# correct its key below if need be, and delete its entry. Until then no gate passes or fails.",
    "unconfirmed:",
)
_WIDTH, _DIGITS, _LARGEST_PLAIN_NUMBER = 96, 12, 1e15


@dataclass(frozen=True)
class Hint:
    """A comment for the user, with any keys that would be an alternative to those in the file."""

    text: str
    keys: dict[str, Any] = field(default_factory=dict)


@dataclass
class Draft(Assumptions):
    """The keys of a new campaign file, with the guesses and choices that went into them."""

    env: dict[str, Any]
    agent: Path | str | None = None
    agent_keys: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """The agent's keys other than its source."""
    example_requirement: str = "steady: always(abs(observation[0]) < 1)"
    hints: dict[str, list[Hint]] = field(default_factory=dict)
    """The comments that follow a key of `env`, by its name."""
    comments: dict[str, str] = field(default_factory=dict)
    """The comments on a key's own line, where they are not the usual ones."""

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
        lines += ["", *self._block_lines("env", self.env, "", folder)]
        lines.append("  # requirements:  # breaking one is a crash")
        lines.append(f"  #   {self.example_requirement}")
        keys = {"source": self.agent, **self.agent_keys} if self.agent_keys else self.agent
        agent = f"agent: {_flow_text(keys, folder)}" if self.agent else "# agent: policy.zip"
        return "\n".join(
            [*lines, agent, *self._block_lines("tests", 1_000, "", folder), ""]
        ).lstrip()

    def _block_lines(
        self, key: str, value: Any, indent: str, folder: Path, is_block: bool = False
    ) -> list[str]:
        """Returns the YAML lines of one key with its comments: a block for a section, or a line."""
        text = self.comments.get(key, _COMMENTS.get(key))
        comment = f"  # {text}" if text and not is_block else ""
        start, inner = f"{indent}{_flow_text(key, folder)}:", f"{indent}  "
        if not (is_block or key in _BLOCK_STYLE_KEYS) or not (
            value and isinstance(value, dict | list)
        ):
            lines = [f"{start} {_flow_text(value, folder)}{comment}"]
        elif isinstance(value, list):
            lines = [start + comment, *(f"{inner}- {_flow_text(item, folder)}" for item in value)]
        elif key == "script":
            lines = [start, *(f"{inner}{k}: {_flow_text(v, folder)}" for k, v in value.items())]
        else:
            lines = [start + comment]
            for name, item in value.items():
                lines += self._block_lines(name, item, inner, folder, key == "observation_groups")
        margin = f"{inner if key == 'robot' else indent}# "
        for hint in () if is_block else self.hints.get(key, ()):
            lines += _wrap_lines(hint.text, margin)
            lines += [f"{margin}{name}: {_flow_text(v, folder)}" for name, v in hint.keys.items()]
        return lines


def compact_term(keys: dict[str, Any]) -> Any:
    """Returns an observation term without settings that change nothing, or only its name."""
    if isinstance(scale := keys.get("scale"), list) and len(set(scale)) == 1:
        keys = keys | {"scale": scale[0]}
    keys = {
        key: value for key, value in keys.items() if key not in ("scale", "history") or value != 1
    }
    return keys["term"] if keys.keys() == {"term"} else keys


def _wrap_lines(text: str, indent: str) -> list[str]:
    """Wraps a sentence into lines that each begin with `indent`."""
    text = escape_control_characters(text)
    lines = textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return [f"{indent}{line}" for line in lines]


def _flow_text(value: Any, folder: Path) -> str:
    """Returns a value as YAML on one line, with paths relative to `folder` if they are near it."""
    if isinstance(value, Path):
        near = Path(os.path.relpath(value.resolve(), folder.resolve()))
        is_near = near.parts.count("..") < min(_MAX_PARENT_STEPS, len(folder.resolve().parents))
        value = (near if is_near else value.absolute()).as_posix()
    if isinstance(value, dict):
        pairs = (
            f"{_flow_text(key, folder)}: {_flow_text(item, folder)}" for key, item in value.items()
        )
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(_flow_text(item, folder) for item in value)}]"
    if isinstance(value, float) and abs(value) < _LARGEST_PLAIN_NUMBER:
        # Without an exponent, which YAML would read as text if it has no decimal point.
        return np.format_float_positional(value + 0.0, _DIGITS, fractional=False, trim="-")
    is_word = isinstance(value, str) and _NEEDS_NO_QUOTES.fullmatch(value)
    return value if is_word and value.lower() not in _YAML_KEYWORDS else json.dumps(value)

"""Turns the names of observation terms in a policy's ONNX metadata into a robot's terms."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from policyfuzz_services.robot.importers.onnx_metadata import RobotRecord
from policyfuzz_services.robot.importers.term_names import (
    ISAAC_LAB_TERMS,
    MOTION_COMMAND,
    scene_joints,
)

# Metadata has the labels that a task gives its terms, which may differ from their functions' names.
_KINDS = ISAAC_LAB_TERMS | {
    **dict.fromkeys(("joint_pos", "dof_pos"), ("joint_positions",)),
    "dof_vel": ("joint_velocities",),
    "motion_ref_pos_b": ("motion_anchor_position",),
    "motion_ref_ori_b": ("motion_anchor_orientation",),
}
# The size of each term that has no value for each joint.
_SIZES = {
    **dict.fromkeys(("angular_velocity", "linear_velocity", "gravity", "command"), 3),
    "motion_anchor_position": 3,
    "motion_anchor_orientation": 6,
    "phase": 2,
    "height_scan": 187,
}
_OF_OBSERVED_JOINTS = ("joint_positions", "joint_velocities", *MOTION_COMMAND)
# As in Unitree's tasks for mjlab, and in mjlab's own for rough ground.
_USUAL_PARAMETERS: dict[str, dict[str, Any]] = {
    "phase": {"period": "0.6s", "zero_below": 0.1},
    "height_scan": {"above": 0, "max_distance": 5, "miss": 5, "scale": 0.2},
}
_UNBOUNDED = float(np.finfo(np.float32).max)
# Joints move at 1 rad/s or more in training, and the usual scales are 0.05 and 0.1.
_LEAST_UNSCALED_DEVIATION = 0.5


@dataclass(frozen=True)
class RecordedTerm:
    """One of a robot's terms, as far as metadata records it."""

    name: str
    """The exporter's name, which may stand for several terms."""
    keys: dict[str, Any]
    """The term's kind and parameters; none if the name is unknown."""
    size: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    """The recorded `scale`, `clip` and `history`."""
    is_guessed: bool = False
    """Whether the parameters are only the usual ones."""

    @property
    def kind(self) -> str | None:
        """The name of the robot's term, or None if it has no counterpart."""
        return self.keys.get("term")

    @property
    def stacked_size(self) -> int:
        """The number of the term's values with its history."""
        return int(self.size * self.settings.get("history", 1))

    def as_keys(self) -> dict[str, Any]:
        """Returns the term as a campaign file has it, without settings that change nothing."""
        neutral = {"scale": [1], "clip": [], "history": 1}
        keys = self.keys | self.settings
        return {key: value for key, value in keys.items() if value != neutral.get(key)}


def recorded_terms(record: RobotRecord, driven: Sequence[str]) -> list[RecordedTerm]:
    """Returns the recorded terms of a policy that drives these joints.

    It observes those too, unless only all the recorded joints add up to the size of its input.
    """
    terms = _terms_over(record, driven, driven)
    if record.joints and len(record.joints.value) > len(driven):
        of_all = _terms_over(record, driven, scene_joints(record.joints.value, driven))
        if observation_size(record, of_all) == record.input_size:
            return of_all
    return terms


def observation_size(record: RobotRecord, terms: Sequence[RecordedTerm]) -> int:
    """Returns the number of values in the known terms, with all histories."""
    return whole_history_length(record) * sum(term.stacked_size for term in terms)


def whole_history_length(record: RobotRecord) -> int:
    """Returns how many whole observations the policy sees: 1 if each term has its own history.

    Terms whose histories are not flattened are joined step by step, as whole observations.
    """
    lengths, flattens = record.term_settings.get("history"), record.term_settings.get("flattens")
    if lengths and flattens and not np.any(flattens.value):
        return max(1, int(np.max(lengths.value)))
    return 1


def observation_settings(record: RobotRecord) -> dict[str, Any]:
    """Returns the robot's keys that apply to the whole observation."""
    settings: dict[str, Any] = {}
    if (length := whole_history_length(record)) > 1:
        settings["history"] = length
    lengths = record.term_settings.get("history")
    if record.is_holosoma and lengths and np.max(lengths.value) > 1:
        settings["history_start"] = "zeros"
    if record.observation_clip:
        settings["clip"] = record.observation_clip.value
    return settings


def unrecorded_details(record: RobotRecord, terms: Sequence[RecordedTerm]) -> dict[str, str]:
    """Returns words for what must be guessed about these terms, each under a name of its own."""
    details, kinds = {}, {term.kind for term in terms if term.is_guessed}
    if "scale" not in record.term_settings and not _is_unscaled(record, terms):
        details["scale"] = "the terms' scales, which are taken to be 1"
    if any(term.kind == "linear_velocity" for term in terms) and not record.is_holosoma:
        details["linear_velocity"] = (
            "where the linear velocity is measured, which is taken to be the base"
        )
    if "phase" in kinds:
        details["period"] = "the gait's period, which is taken to be that of the exporter's tasks"
    if "height_scan" in kinds:
        details["height_scan"] = "the height scan's grid and body, which are taken to be mjlab's"
    return details


def _is_unscaled(record: RobotRecord, terms: Sequence[RecordedTerm]) -> bool:
    """Whether the graph's normaliser has seen joint velocities in rad/s.

    No exporter's own tasks scale a term, and a task that scales any scales this one.
    """
    if len(record.input_deviations) != observation_size(record, terms):
        return False
    kinds = np.repeat([str(term.kind) for term in terms], [term.stacked_size for term in terms])
    deviations = np.array(record.input_deviations[: len(kinds)])[kinds == "joint_velocities"]
    return bool(deviations.size and np.median(deviations) > _LEAST_UNSCALED_DEVIATION)


def _terms_over(
    record: RobotRecord, driven: Sequence[str], observed: Sequence[str]
) -> list[RecordedTerm]:
    """Returns the recorded terms of a policy that drives and observes these joints."""
    terms: list[RecordedTerm] = []
    for index, name in enumerate(record.terms.value if record.terms else ()):
        parts = _parts(name, record, driven, observed) or [RecordedTerm(name, {})]
        terms += _with_settings(parts, _settings(record, index))
    return terms


def _parts(
    name: str, record: RobotRecord, driven: Sequence[str], observed: Sequence[str]
) -> list[RecordedTerm]:
    """Returns the terms that one name stands for; none if it is unknown."""
    if name in ("command_lin_vel", "command_ang_vel"):
        names = ["forward", "sideways"] if name == "command_lin_vel" else ["turn"]
        return [RecordedTerm(name, {"term": "command", "names": names}, len(names))]
    if name in ("sin_phase", "cos_phase") and record.is_holosoma:
        # Each foot has a clock, and both rest at half their period while the robot stands.
        period = record.gait_period.value if record.gait_period else 1
        keys = {"term": "phase", "period": period, "order": [name[:3]], "offsets": [0, 0.5]}
        keys |= {"zero_below": 0.01, "resting": 0.5}
        return [RecordedTerm(name, keys, 2, is_guessed=not record.gait_period)]
    if re.fullmatch("(robot_)?body_(pos|ori)", name) and record.anchor and record.bodies:
        return [_body_term(name, body, record.anchor.value) for body in record.bodies.value]
    kinds = _KINDS.get(name, ())
    if name in ("command", "commands", "generated_commands"):
        if record.is_tracking:
            kinds = MOTION_COMMAND
        elif record.commands and not re.search("twist|vel", " ".join(record.commands)):
            kinds = ()
    parts = []
    for kind in kinds:
        keys = {"term": kind, **_USUAL_PARAMETERS.get(kind, {})}
        joints = observed if kind in _OF_OBSERVED_JOINTS else driven
        if joints != driven:
            keys["joints"] = list(joints)
        size = _SIZES.get(kind, len(joints))
        parts.append(RecordedTerm(name, keys, size, is_guessed=kind in _USUAL_PARAMETERS))
    return parts


def _body_term(name: str, body: str, anchor: str) -> RecordedTerm:
    """Returns the position or the orientation of a body in the frame of the robot's anchor."""
    own, frame = f"body[{body!r}]", f"body[{anchor!r}]"
    if name.endswith("pos"):
        size, text = 3, f"({own}.position - {frame}.position) @ {frame}.rotation"
    else:
        size, text = 6, f"({frame}.rotation.T @ {own}.rotation)[:, :2]"
    return RecordedTerm(name, {"term": "expression", "name": name, "expression": text}, size)


def _settings(record: RobotRecord, index: int) -> dict[str, Any]:
    """Returns the scale, clip and history of the name at `index`, as far as they are recorded."""
    recorded = {key: entry.value[index] for key, entry in record.term_settings.items()}
    settings: dict[str, Any] = {"scale": recorded["scale"]} if "scale" in recorded else {}
    if "clip" in recorded:
        bounds = np.clip(recorded["clip"], -_UNBOUNDED, _UNBOUNDED).tolist()
        settings["clip"] = [] if np.isinf(recorded["clip"]).all() else bounds
    if "history" in recorded:
        has_own_history = whole_history_length(record) == 1
        settings["history"] = max(1, int(recorded["history"][0])) if has_own_history else 1
    return settings


def _with_settings(parts: list[RecordedTerm], settings: dict[str, Any]) -> list[RecordedTerm]:
    """Returns the terms of one name with its settings, in the order of the policy's input."""
    if len(parts) == 1:
        return [replace(parts[0], settings=settings)]
    ends = np.cumsum([part.size for part in parts]).tolist()
    terms = []
    # The exporter stacks the parts together, and not each one's history in turn.
    for age in reversed(range(settings.get("history", 1))):
        for part, end in zip(parts, ends, strict=True):
            own = settings | ({"history": 1} if "history" in settings else {})
            if len(settings.get("scale", ())) == ends[-1]:
                own["scale"] = settings["scale"][end - part.size : end]
            keys = part.keys | ({"age": age} if age else {})
            terms.append(replace(part, keys=keys, settings=own))
    return terms

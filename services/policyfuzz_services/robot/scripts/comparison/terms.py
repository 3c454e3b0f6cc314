"""Names what is wrong with one term, given the recorded columns that stand in its place."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.comparison.differences import (
    FAR_FACTOR,
    Difference,
    Gap,
    format_clip,
    format_list,
    format_names,
    format_numbers,
    is_only_rounded,
    joint_difference,
)
from policyfuzz_services.robot.scripts.comparison.lines import Line, find_lines
from policyfuzz_services.robot.scripts.comparison.phases import phase_differences
from policyfuzz_services.robot.scripts.comparison.table import Table, Values
from policyfuzz_services.robot.scripts.derivation.columns import explain_columns
from policyfuzz_services.robot.scripts.derivation.fitting import NotDerivedError
from policyfuzz_services.robot.scripts.derivation.layout import TermWriter
from policyfuzz_services.robot.scripts.derivation.sources import list_sources
from policyfuzz_services.robot.terms.registry import OBSERVATIONS
from policyfuzz_services.robot.terms.spec import Term

DEFAULT_POSE = "env.robot.default_pose"
_WHOLE_CLIP = "env.robot.clip"
_UNBOUNDED = (-np.inf, np.inf)
_ONLY_CLOSE = (
    "it is close to the log's but not equal, as after a filter, in another frame or at another "
    "moment; log the very values that the observation is built from"
)
_AGES = {False: "the present value", True: "one physics step old"}


class TermCheck:
    """One term of a campaign file, to be compared with recorded columns."""

    def __init__(self, term: Term, key: str, table: Table, largest: float) -> None:
        """Evaluates the term under `key`. No value of the recorded input is above `largest`."""
        self.term, self.key, self._table, self._largest = term, key, table, largest
        self.values = table.evaluate(term)
        self._scales = np.resize(term.scale, self.values.width)
        self.joint_order: list[str] = []
        """The joints in the order of the recorded columns, if that is another."""

    @cached_property
    def elements(self) -> list[str]:
        """A name for each of the term's values."""
        registered, robot = OBSERVATIONS.find(self.term.term), self._table.setup.robot
        names = self.term.parameters.get("names") or registered.elements
        if registered.per_joint:
            ids = robot.joints_named(self.term.parameters.get("joints", ()))
            names = [robot.joint_names[joint] for joint in ids]
        return list(
            map(str, names if len(names) == self.values.width else range(self.values.width))
        )

    def shown_in(self, frame: Values) -> Array:
        """Marks the columns of a frame that show one of the term's elements."""
        is_shown = np.zeros(frame.width, bool)
        for _, _, lines in self._readings(frame):
            is_shown |= [line is not None for line in lines]
            if is_shown.sum() >= self.values.varies.sum():
                break
        return is_shown

    def compare(self, recorded: Values, all_steps: Array) -> Iterator[Difference | Gap]:
        """Yields how the term differs from the columns, of which `all_steps` has every row."""
        term, values = self.term, self.values
        if recorded.width != values.width:
            yield self._other_term(recorded, all_steps)
            return
        is_equal = recorded.agrees(self._finished(values.numbers), self._scaled_rounding).all(
            axis=0
        )
        if term.term == "phase" and not is_equal.all():
            found = phase_differences(term, recorded, self._table, self._differ)
            yield from [self._other_term(recorded, all_steps)] if found is None else found
        elif not (is_equal | ~values.is_known).all():
            yield from self._diagnose(recorded, all_steps)
        yield from self._gaps(recorded)

    @property
    def _scaled_rounding(self) -> Array:
        """The most by which each of the term's scaled values is off."""
        return np.asarray(np.abs(self._scales) * self.values.rounding)

    def _clips(self) -> Iterator[tuple[str, list[float]]]:
        """Yields the key and the bounds of each clip that comes before the term's scale."""
        if self.term.term == "last_action" and (bounds := self._table.setup.spec.action_clip):
            yield "env.robot.action_clip", bounds
        if self.term.clip:
            yield f"{self.key}.clip", self.term.clip

    def _finished(self, numbers: Array, scales: Array | None = None) -> Array:
        """Returns a term's values with the file's clips, and with its scale or another."""
        for _, bounds in self._clips():
            numbers = numbers.clip(bounds[0], bounds[1])
        scaled = numbers * (self._scales if scales is None else scales)
        return np.asarray(scaled.clip(*(self._table.setup.spec.clip or _UNBOUNDED)))

    def _readings(
        self, recorded: Values
    ) -> Iterator[tuple[Difference | Gap | None, Values, list[Line | None]]]:
        """Yields the term as it is and at other ages: what differs, its values and their lines."""
        term, table = self.term, self._table
        readings: list[tuple[Difference | Gap | None, Term, bool]] = [(None, term, False)]
        if not table.recording.is_log:
            stale = self._differ("age", "stale", _AGES[term.stale], _AGES[not term.stale], True)
            readings.append((stale, term.replace(stale=not term.stale), False))
        for age in filter(lambda age: age >= 0, (term.age + 1, term.age - 1)):
            file, script = (
                f"{steps} policy steps".replace("1 policy steps", "1 policy step")
                for steps in (term.age, age)
            )
            readings.append(
                (self._differ("age", "age", file, script), term.replace(age=age), False)
            )
        if table.recording.is_log and term.term not in ("command", "last_action", "phase"):
            readings.append((Gap(f"the term {term.label}", _ONLY_CLOSE), term, True))
        for difference, changed, is_loose in readings:
            values = self.values if changed is term else table.evaluate(changed)
            lines = find_lines(values, self._scales, recorded, table.is_ordinary, is_loose)
            yield difference, values, lines

    def _diagnose(self, recorded: Values, all_steps: Array) -> Iterator[Difference | Gap]:
        """Yields the keys in which the term differs from columns that it does not equal."""
        readings = (
            (age, values, self._with_constants(found, values, recorded))
            for age, values, found in self._readings(recorded)
        )
        age, values, lines = next((r for r in readings if r[2]), (None, self.values, None))
        if not lines:
            yield self._other_term(recorded, all_steps)
            return
        order = [line.element for line in lines]
        scales, offsets = np.array([(line.scale, line.offset) for line in lines]).T
        if offsets.any() and not self._is_pose(order, offsets):
            yield self._other_term(recorded, all_steps)
            return
        if age:
            yield age
        if order != sorted(order):
            yield self._order_difference(order)
        if not any(np.array_equal(scales, own) for own in (self._scales, self._scales[order])):
            yield self._scale_difference(scales)
        if offsets.any():
            yield self._pose_difference(order, offsets)
        moved = values.numbers[:, order] + offsets
        is_equal = recorded.agrees(
            self._finished(moved, scales), np.abs(scales) * values.rounding[order]
        )
        is_equal |= ~values.is_known[order]
        if not is_equal.all() and not isinstance(age, Gap):
            yield self._clip_difference(recorded, moved, scales, is_equal) or self._other_term(
                recorded, all_steps
            )

    def _with_constants(
        self, found: list[Line | None], values: Values, recorded: Values
    ) -> list[Line] | None:
        """Returns lines for all columns, also those that do not vary; None if any has no line."""
        lines = []
        for column, line in enumerate(found):
            own, theirs = values.numbers[:, column], recorded.select(slice(column, column + 1))
            scale = float(self._scales[column])
            is_equal = theirs.agrees(scale * own[:, None], self._scaled_rounding[column]).all()
            if not line and (is_equal or not values.is_known[column]):
                line = Line(column, scale, 0.0)
            elif not line and not recorded.varies[column] and self.term.term != "constant":
                if not values.varies[column] and abs(own.mean()) > values.rounding[column]:
                    line = Line(column, float(theirs.numbers.mean() / own.mean()), 0.0)
                elif not theirs.numbers.any():
                    line = Line(column, 0.0, 0.0)
            if not line:
                return None
            lines.append(line)
        return lines if len({line.element for line in lines}) == len(lines) else None

    def _order_difference(self, order: list[int]) -> Difference:
        """Returns the difference of columns that show the term's elements in another order."""
        names = [self.elements[element] for element in order]
        if self.term.term.startswith("joint_") and not self.term.parameters.get("joints"):
            self.joint_order = names
        key = "joints" if OBSERVATIONS.find(self.term.term).per_joint else ""
        return self._differ("order", key, format_list(self.elements), format_list(names))

    def _scale_difference(self, scales: Array) -> Difference:
        """Returns the difference of columns that have other scales."""
        differs = scales != self._scales
        if self.term.term == "joint_positions" and not scales[differs].any():
            zeroed = [name for name, is_so in zip(self.elements, differs, strict=True) if is_so]
            return self._differ("zeroed joints", "zeroed", "none", format_list(zeroed))
        noun = "sign" if np.array_equal(np.abs(scales), np.abs(self._scales)) else "scale"
        file, script = map(format_numbers, (self._scales, scales))
        return self._differ(noun, "scale", file, script, is_only_rounded(self._scales, scales))

    def _poses(self, order: list[int], offsets: Array) -> tuple[list[str], Array, Array]:
        """Returns the joints of the columns, with their default angles in the file and as shown."""
        robot, names = self._table.setup.robot, [self.elements[element] for element in order]
        own = robot.rest_qpos[robot.model.jnt_qposadr[robot.joints_named(names)]]
        return names, own, own - offsets

    def _is_pose(self, order: list[int], offsets: Array) -> bool:
        """Whether offsets mean another default pose, and not that the angles are shown whole."""
        if self.term.term != "joint_positions":
            return False
        return bool((np.abs(self._poses(order, offsets)[2]) > 1e-3).any())

    def _pose_difference(self, order: list[int], offsets: Array) -> Difference:
        """Returns the difference of joint positions that are counted from another pose."""
        names, own, theirs = self._poses(order, offsets)
        return joint_difference("the default pose", DEFAULT_POSE, names, own, theirs, offsets != 0)

    def _clip_difference(
        self, recorded: Values, moved: Array, scales: Array, is_equal: Array
    ) -> Difference | None:
        """Returns the difference in a clip, if that is all that keeps the columns apart."""
        low, high = recorded.numbers.min(axis=0), recorded.numbers.max(axis=0)
        rounding, unclipped = np.abs(scales) * self.values.rounding, moved * scales
        columns = ~is_equal.all(axis=0)
        if not recorded.agrees(unclipped.clip(low, high), rounding)[:, columns].all():
            return None
        is_clipped = ~recorded.agrees(unclipped, rounding) & columns
        whole, (key, bounds) = self._table.setup.spec.clip, next(self._clips(), ("", []))
        shown = np.abs(recorded.numbers[is_clipped])
        # Only a clip of the whole observation leaves no larger value anywhere in it.
        if not bounds and (np.allclose(shown, self._largest) if shown.size else whole):
            key, bounds = _WHOLE_CLIP, whole
        else:
            key = key or f"{self.key}.clip"
            shown = np.abs(recorded.numbers / np.where(scales, scales, 1))[is_clipped]
        tighter = np.minimum(np.abs(recorded.numbers), np.abs(self._finished(moved, scales)))
        usual = np.abs(unclipped[self._table.is_ordinary]).max()
        whose = "the observation" if key == _WHOLE_CLIP else f"the term {self.term.label}"
        return Difference(
            subject=f"the clip of {whose}",
            key=key,
            file=format_clip(bounds),
            script=format_numbers(shown.min()) if shown.size else "none",
            names=[] if key == _WHOLE_CLIP else [self.term.label],
            is_harmless=bool(tighter[~is_equal].min() > FAR_FACTOR * usual),
        )

    def _other_term(self, recorded: Values, all_steps: Array) -> Difference:
        """Returns the difference of columns that show something else than this term."""
        return Difference(
            subject=f"the term {self.term.label}",
            key=self.key,
            file=_format_term(self.term.model_dump(mode="json")),
            script=describe_columns(recorded, all_steps, self._table),
            names=[self.term.label],
        )

    def _gaps(self, recorded: Values) -> Iterator[Gap]:
        """Yields which of the term's elements could not be computed, or showed only one value."""
        source, values = self._table.recording.source, self.values
        unknown = f"the {source} does not hold all that it is computed from"
        if source == "script":
            unknown = "the script's command is not known; name the speeds' variable with --command"
        is_meant_fixed = self.term.term == "constant" or "zeroed" in self.term.parameters
        is_still = values.is_known & ~values.varies & ~recorded.varies
        is_still &= ~(is_meant_fixed & (np.ptp(values.numbers, axis=0) == 0))
        for columns, reason in (
            (~values.is_known, unknown),
            (is_still, f"it never varied in the {source}, so only one value of it was seen"),
        ):
            if columns.any():
                names = [name for name, is_so in zip(self.elements, columns, strict=True) if is_so]
                part = "" if columns.all() else f" ({format_names(names)})"
                yield Gap(f"the term {self.term.label}{part}", reason)

    def _differ(
        self, noun: str, key: str, file: str, script: str, is_harmless: bool = False
    ) -> Difference:
        """Returns a difference in one key of this term."""
        return Difference(
            subject=f"the {noun} of the term {self.term.label}",
            key=f"{self.key}.{key}" if key else self.key,
            file=file,
            script=script,
            names=[self.term.label],
            is_harmless=bool(is_harmless),
        )


def describe_columns(recorded: Values, all_steps: Array, table: Table) -> str:
    """Returns the terms that give some recorded columns, or else what is known about them."""
    columns = explain_columns(all_steps.astype(np.float32), table.samples)
    problems = [column.reading.problem for column in columns if column.reading.problem]
    if not problems:
        with suppress(NotDerivedError):
            terms = TermWriter(table.setup.robot, columns).group(columns, all_steps[0])["terms"]
            return ", ".join(map(_format_term, terms))
    count = f"{recorded.width} values" if recorded.width > 1 else "1 value"
    if not table.recording.is_log:
        return f"{count} that no term gives" + (f" ({problems[0]})" if problems else "")
    # A log's digits may be too few for an exact explanation.
    for source in list_sources(table.samples):
        numbers = source.values[table.rows].astype(np.float64)
        values = Values(numbers, np.zeros(numbers.shape[1]), np.ones(numbers.shape[1], bool))
        lines = find_lines(values, values.rounding + 1, recorded, table.is_ordinary, is_loose=True)
        if 2 * sum(line is not None for line in lines) > recorded.varies.sum():
            return f"{count} like {source.label}"
    return f"{count} that nothing in it explains"


def _format_term(keys: dict[str, Any] | str) -> str:
    """Formats a term as a campaign file has it."""
    if isinstance(keys, str):
        return keys
    if keys.keys() == {"term"}:
        return str(keys["term"])
    if isinstance(scale := keys.get("scale"), list) and len(scale) == 1:
        keys = keys | {"scale": scale[0]}
    return json.dumps(keys).replace('"', "")

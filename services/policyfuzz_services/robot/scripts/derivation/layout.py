"""Joins explained columns into the fewest terms, with the histories that they form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.scripts.derivation.clocks import COMMAND_NORM, Clock
from policyfuzz_services.robot.scripts.derivation.columns import Column, Match
from policyfuzz_services.robot.scripts.derivation.fitting import (
    UNBOUNDED,
    NotDerivedError,
    agree,
    one_or_each,
    shortest,
)

Keys = dict[str, Any]
_WAVE_ORDERS = (("sin", "cos"), ("cos", "sin"), ("sin",), ("cos",))


@dataclass(frozen=True)
class _Piece:
    """A term without its history, which fills `width` columns with values of one age."""

    keys: Keys
    age: int
    width: int


class TermWriter:
    """Writes the terms of all of a policy's inputs, which share one default pose and one clip."""

    def __init__(self, robot: RobotModel, columns: Sequence[Column]) -> None:
        """Finds the clip on the whole observation, given the columns of all inputs."""
        self._robot = robot
        self.pose: dict[str, float] = {}
        """The angle that the observation subtracts from each joint, as far as it is known."""
        readings = {column.reading for column in columns}
        largest = max(abs(value) for reading in readings for value in reading.extremes)
        is_reached = any(
            is_clipped and abs(extreme) == largest
            for reading in readings
            for match in reading.matches[:1]
            for extreme, is_clipped in zip(reading.extremes, match.is_clipped, strict=True)
        )
        self.clip = shortest(largest) if is_reached else None
        """The bound on the whole observation, if the script has one."""

    def group(self, columns: Sequence[Column], first_values: Array) -> Keys:
        """Returns the keys of an observation group, whose values in the first step are given."""
        frame, keys = _split_frames(columns)
        pieces, place = [], 0
        while place < len(frame):
            pieces.append(self._piece(frame[place:]))
            place += pieces[-1].width
        orders = [keys["history_order"]] if keys else ["oldest_first", "newest_first"]
        stacked = {order: _stack(pieces, order) for order in orders}
        order = min(stacked, key=lambda order: len(stacked[order]))
        keys = {"terms": stacked[order], **keys, "history_order": order}
        if order == "oldest_first":
            del keys["history_order"]
        is_old = np.array([c.age > 0 and c.reading.constant != 0 for c in columns])
        if is_old.any() and not first_values[is_old].any():
            keys["history_start"] = "zeros"
        return keys

    def _piece(self, columns: Sequence[Column]) -> _Piece:
        """Returns the term that fills as many of the first columns as any can."""
        first = columns[0]
        same_age = list(next(groupby(columns, lambda c: c.age))[1])
        if first.reading.constant is not None:
            values = [column.reading.constant for column in same_age]
            values = values[: [*values, None].index(None)]
            return _Piece({"term": "constant", "value": values}, first.age, len(values))
        if first.reading.clock:
            return _clock_piece(same_age)
        runs = [self._extend(match, columns) for match in first.reading.matches]
        runs.sort(key=lambda run: (-len(run), _has_odd_offsets(run), run[0].scale < 0))
        for run in runs:
            for width in range(len(run), 0, -1):
                clip = self._term_clip(run[:width], columns)
                if clip is not None and (keys := self._term(run[:width])):
                    scales = one_or_each(
                        np.array([match.scale or run[0].scale for match in run[:width]])
                    )
                    keys |= clip | ({} if scales == 1 else {"scale": scales})
                    return _Piece(keys, first.age, width)
        raise NotDerivedError(f"No term gives {runs[0][0].source.label} with the script's offset.")

    def _extend(self, first: Match, columns: Sequence[Column]) -> list[Match]:
        """Returns one source's matches for as many columns as it can; a zeroed one has scale 0."""
        run, source = [first], first.source
        for column in columns[1:]:
            taken, following = {match.element for match in run}, run[-1].element + 1
            options = [
                match
                for match in column.reading.matches
                if match.source is source
                and match.gate == first.gate
                and column.age == columns[0].age
            ]
            if (constant := column.reading.constant) is not None and following < source.usual_size:
                blank = Match(
                    source=source,
                    element=following,
                    scale=run[-1].scale,
                    offset=0.0,
                    gate=first.gate,
                )
                if blank.scale and agree(blank.scale * source.values[:, following], constant).all():
                    options = [blank]
                elif constant == 0 and source.keys.get("term") == "joint_angles":
                    options = [replace(blank, scale=0.0)]
            if not (options := [match for match in options if match.element not in taken]):
                break
            run.append(min(options, key=lambda match: match.element != following))
        return run

    def _term_clip(self, run: Sequence[Match], columns: Sequence[Column]) -> Keys | None:
        """Returns the `clip` that some matches share, if any; None if they need different ones."""
        seen, bounds = [], (set[float](), set[float]())
        for match, column in zip(run, columns, strict=False):
            for side, extreme in enumerate(column.reading.extremes if match.scale else ()):
                seen.append(value := shortest(float(f"{extreme / match.scale:.7g}")))
                if match.is_clipped[side] and not (self.clip and agree(abs(extreme), self.clip)):
                    bounds[side if match.scale > 0 else 1 - side].add(value)
        if not any(bounds):
            return {}
        lows, highs = bounds
        if not (lows <= {min(seen)} and highs <= {max(seen)}):
            return None
        size = max(map(abs, seen))
        if lows <= {-size} and highs <= {size}:
            return {"clip": size}
        return {"clip": [min(lows, default=-UNBOUNDED), max(highs, default=UNBOUNDED)]}

    def _term(self, run: Sequence[Match]) -> Keys | None:
        """Returns the keys of the term that gives these elements before any clip and scale."""
        source, gate = run[0].source, run[0].gate
        elements, offsets = [m.element for m in run], np.array([m.offset for m in run])
        is_whole, keys = elements == list(range(source.usual_size)), dict(source.keys)
        names = [source.names[element] for element in elements] if source.names else []
        zeroed = [source.names[match.element] for match in run if not match.scale]
        if names and not is_whole:
            keys["names" if keys["term"] == "command" else "joints"] = names
        keys |= {"zeroed": zeroed} if zeroed else {}
        if not gate and keys.get("term") == "joint_angles" and offsets.any():
            pose = {n: 0.0 - m.offset for n, m in zip(names, run, strict=True) if m.scale}
            if self._adopt_pose(pose):
                return keys | {"term": "joint_positions"}
        if not (gate or offsets.any()) and (is_whole or names):
            return keys
        is_listed = source.text in ("qpos", "qvel") or max(elements) < source.usual_size
        if zeroed or not (source.text and is_listed):
            return None
        text = source.text
        if not is_whole or source.text in ("qpos", "qvel"):
            text = _select(text, [source.indices[element] for element in elements])
        if offsets.any():
            text = f"{_flat(text)} + {one_or_each(offsets)}"
        if gate:
            text = f"({text}) * {gate}" if " " in text else f"{text} * {gate}"
        return {"expression": text} | ({"stale": True} if keys.get("stale") else {})

    def _adopt_pose(self, pose: dict[str, float]) -> bool:
        """Makes these angles part of the default pose, unless they contradict what is settled."""
        robot = self._robot
        for name, angle in pose.items():
            rest = robot.rest_qpos[robot.model.joint(name).qposadr[0]]
            if not agree(self.pose.get(name, angle) if name in robot.names else rest, angle):
                return False
        self.pose = pose | self.pose
        return True


def _has_odd_offsets(run: Sequence[Match]) -> bool:
    """Whether some matches need offsets, other than a default pose."""
    return run[0].source.keys.get("term") != "joint_angles" and any(match.offset for match in run)


def _flat(text: str) -> str:
    """Returns an expression as a vector, if it may be a matrix."""
    return f"[{text}]" if text.startswith("matrix") or text.endswith("rotation") else text


def _select(text: str, indices: Sequence[int]) -> str:
    """Returns the expression for some elements of another."""
    whole = f"({text})" if " - " in text else _flat(text)
    parts = []
    for _, stretch in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        first, *rest = (index for _, index in stretch)
        parts.append(f"{whole}[{first}:{rest[-1] + 1}]" if rest else f"{whole}[{first}]")
    return parts[0] if len(parts) == 1 else f"[{', '.join(parts)}]"


def _clock_piece(columns: Sequence[Column]) -> _Piece:
    """Returns the term for the first columns that show one clock."""
    first, clocks = columns[0].reading.clock, list[Clock]()
    assert first
    for column in columns:
        clock = column.reading.clock
        if not clock or (clock.period, clock.gate) != (first.period, first.gate):
            break
        clocks.append(clock)
    gate, scales = first.gate, one_or_each(np.array([clock.scale for clock in clocks]))
    scale = {} if scales == 1 else {"scale": scales}
    shifts, rests = np.array([(clock.offset, clock.resting / clock.scale) for clock in clocks]).T
    options = []
    for order in _WAVE_ORDERS if not gate or gate.measure == COMMAND_NORM else ():
        if len(clocks) % len(order):
            continue
        is_cosine = np.repeat([wave == "cos" for wave in order], len(clocks) // len(order))
        offsets = ((shifts - is_cosine / 4).round(7) % 1).round(7).reshape(len(order), -1)
        is_same = agree(np.sin(np.pi * (offsets - offsets[0])), 0).all()
        if is_same and (not rests.any() or agree(rests, is_cosine * 1.0).all()):
            keys: Keys = {"term": "phase", "period": f"{first.period:.12g}s"}
            keys |= {} if order == _WAVE_ORDERS[0] else {"order": list(order)}
            keys |= {"offsets": offsets[0].tolist()} if offsets[0].tolist() != [0] else {}
            keys |= {"zero_below": gate.threshold} if gate else {}
            keys |= {"pauses": True} if first.pauses else {}
            keys |= {"resting": 0} if rests.any() else {}
            options.append((-len(order), offsets.sum() / len(order), keys))
    if options:
        keys = min(options, key=lambda option: option[:2])[2]
    else:
        text = f"sin(2 * pi * (time / {first.period} + {shifts.tolist()})) * {gate}"
        keys = {"expression": f"{text} + {rests.tolist()} * (1 - {gate})" if rests.any() else text}
    return _Piece(keys | scale, columns[0].age, len(clocks))


def _split_frames(columns: Sequence[Column]) -> tuple[Sequence[Column], Keys]:
    """Returns the newest frame of a stack of whole frames and the stack's keys, or all columns."""
    size = len(columns)
    for count in (count for count in range(size, 1, -1) if size % count == 0):
        frames = [columns[first : first + size // count] for first in range(0, size, size // count)]
        for order, by_age in (("oldest_first", frames[::-1]), ("newest_first", frames)):
            pairs = (
                (newest, older, age)
                for age, frame in enumerate(by_age)
                for newest, older in zip(by_age[0], frame, strict=True)
            )
            if all(_is_older(*pair) for pair in pairs):
                ages = [c.age for c in by_age[0] if c.reading.constant is None]
                if not ages:
                    return columns, {}
                newest = [Column(c.reading, max(0, c.age - min(ages))) for c in by_age[0]]
                keys = {"history": count, "history_order": order}
                return newest, keys | ({"age": min(ages)} if min(ages) else {})
    return columns, {}


def _is_older(newest: Column, older: Column, steps: int) -> bool:
    """Whether one column shows what another showed so many steps before."""
    if newest.reading.constant is not None:
        return newest.reading.constant == older.reading.constant
    return older.reading is newest.reading and older.age == newest.age + steps


def _stack(pieces: Sequence[_Piece], order: str) -> list[Any]:
    """Returns the terms of some pieces, where successive ages of one term become its history."""
    step, stacks = -1 if order == "oldest_first" else 1, list[list[_Piece]]()
    for piece in pieces:
        last = stacks[-1][-1] if stacks else None
        if last and last.keys == piece.keys and piece.age == last.age + step:
            stacks[-1].append(piece)
        else:
            stacks.append([piece])
    terms = []
    for stack in stacks:
        age = min(piece.age for piece in stack)
        keys = stack[0].keys | ({"history": len(stack)} if stack[1:] else {})
        keys |= {"age": age} if age else {}
        terms.append(keys["term"] if keys.keys() == {"term"} else keys)
    return terms

"""Reads the log of a deployment from a CSV or an `.npz`, by the names of its columns or arrays."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError, SetupError, size_limit_error
from policyfuzz_services.robot.tasks.tracking.motion_csv import read_rows
from policyfuzz_services.robot.tasks.tracking.motion_files import read_arrays

REQUIRED = ("q", "dq", "obs", "action")
# Each field, with the other names by which programs know it.
_NAMES = {
    "time": "t|time_?stamps?|times|time_s",
    "q": "qpos|qj|(joint|dof)_(pos|positions?|angles?)",
    "dq": "qvel|dqj|qd|(joint|dof)_(vel|velocity|velocities)",
    "quat": "(base_|imu_)?(quat|quaternion)",
    "gyro": "imu_gyro|gyroscope|omega|(base_|imu_)?(ang_vel|angular_velocity)",
    "lin_vel": "(base_)?(lin_vel|linear_velocity)",
    "cmd": "commands?",
    "obs": "observations?",
    "action": "act|actions",
    "target": "targets|q_(des|target)|target_q|joint_targets?",
    "tau": "torques?|joint_torques?",
}
# Longer names come first, so that `q_des_3` is no angle of a joint `des_3`.
_ORDER = ("target", *(field for field in _NAMES if field != "target"))
_UNIT = re.compile(r"\s*[(\[](m|rad|s|m/s|rad/s|n.?m)[)\]]$", re.I)
_NUMBERED = re.compile(r"(.*?)_?(\d+)")
_FORMAT = (
    "It should have a header that names the columns q_0, q_1, ..., dq_0, ..., quat_w, quat_x, "
    "quat_y, quat_z, gyro_x, ..., cmd_0, ..., obs_0, ... and action_0, ..."
)


@dataclass(frozen=True)
class Columns:
    """The values of one field of a log, with a row for each record."""

    values: Array
    labels: list[str]
    """What follows the field's name in each column's; none if they are only numbered."""


def read_log(path: Path) -> dict[str, Columns]:
    """Returns the fields of a log. Several inputs of a policy are `obs NAME` each."""
    if not path.is_file():
        raise SetupError(f"There is no log {path}.")
    if (size := path.stat().st_size) > limits.LOG_BYTES:
        raise size_limit_error(f"{path} is", size, limits.LOG_BYTES, "record a minute or so")
    try:
        fields = _read_npz(path) if path.suffix.lower() == ".npz" else _read_csv(path)
        found = {name.partition(" ")[0] for name in fields}
        if missing := [field for field in REQUIRED if field not in found]:
            raise SetupError(
                f"It has no `{missing[0]}`. A log needs q and dq (the joints' angles and "
                "velocities), obs (the policy's input) and action (its output)."
            )
    except SetupError as error:
        raise type(error)(f"{path}: {error}") from error
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}).") from error
    return fields


def _field_of(heading: str) -> tuple[str, str] | None:
    """Returns the field that a column or an array belongs to, and the rest of its name."""
    name = re.sub(r"[\s./:\[\]()-]+", "_", _UNIT.sub("", heading.strip("# \t"))).strip("_")
    for field in _ORDER:
        if match := re.fullmatch(
            rf"(?:{_NAMES[field]}|{field})(?:_(?P<a>.+)|(?P<b>\d*))", name, re.I
        ):
            label = match["a"] or match["b"] or ""
            return None if field == "time" and label else (field, label)
    return None


def _read_npz(path: Path) -> dict[str, Columns]:
    """Returns the fields of an archive that has one array for each, and perhaps `joint_names`."""
    arrays = read_arrays(path, lambda name: name == "joint_names" or _field_of(name))
    joints = np.ravel(arrays.pop("joint_names", [])).astype(str).tolist()
    fields: dict[str, Columns] = {}
    for name, values in arrays.items():
        field, label = _field_of(name) or ("", "")
        labels = joints if field in ("q", "dq", "target", "tau") else []
        if field == "quat" and label in ("wxyz", "xyzw"):
            labels = list(label)
        elif label and field != "obs":
            continue
        if values.dtype.kind not in "fiu" or not values.ndim or not values.size:
            raise SetupError(f"Its {name} should be numbers, with a row for each policy step.")
        if not np.isfinite(values).all():
            raise SetupError(f"Its {name} has a value that is not finite.")
        key = f"obs {label}" if field == "obs" and label else field
        if key in fields:
            raise SetupError(f"It has {name} beside another array for `{key}`; keep one.")
        fields[key] = Columns(values.reshape(len(values), -1), labels)
    lengths = {name: len(columns.values) for name, columns in fields.items()}
    if len(set(lengths.values())) > 1:
        raise SetupError(
            f"Its arrays should have one row for each policy step, but have {lengths}."
        )
    if max(lengths.values(), default=0) > limits.LOG_ROWS:
        raise LimitError(f"It has more than {limits.LOG_ROWS:,} rows, which is the limit.")
    return fields


def _read_csv(path: Path) -> dict[str, Columns]:
    """Returns the fields of a table. Columns with other names, and comments, are passed over."""
    rows = read_rows(path, limits.LOG_ROWS)
    for _, header in rows:
        if len({found[0] for found in map(_field_of, header) if found}) >= len(REQUIRED) - 1:
            break
    else:
        raise SetupError(_FORMAT)
    # numpy.savetxt writes "# " before the header, which is a cell of its own among spaces.
    header = header[1:] if header[0].strip() == "#" and "," not in "".join(header) else header
    places: dict[str, dict[str, int]] = defaultdict(dict)
    for place, heading in enumerate(header):
        if found := _field_of(heading):
            field, label = found
            if field == "obs" and (match := _NUMBERED.fullmatch(label)) and match[1]:
                field, label = f"obs {match[1]}", match[2]
            if places[field].setdefault(label, place) != place:
                raise SetupError(f"It has the column {heading.strip()!r:.60} twice.")
    places = {field: _in_order(field, labelled) for field, labelled in places.items()}
    used = [place for labelled in places.values() for place in labelled.values()]
    records = [row for row in rows if _is_record(row[1], header)]
    # A program that is stopped leaves its last line unfinished, perhaps within a number.
    records = records[:-1]
    if not records:
        raise SetupError("It has too few rows below its header.")
    table = np.array([_numbers(number, cells, header, used) for number, cells in records])
    parts = np.split(table, np.cumsum([len(labelled) for labelled in places.values()])[:-1], axis=1)
    return {
        field: Columns(values, [] if all(map(str.isdigit, labelled)) else list(labelled))
        for (field, labelled), values in zip(places.items(), parts, strict=True)
    }


def _is_record(cells: list[str], header: list[str]) -> bool:
    """Whether a row is a record, and no comment, row of units or repeated header."""
    is_comment = cells[0].startswith("#") and len(cells) != len(header)
    return not is_comment and any(re.match(r"\s*[-+]?[.,]?\d", cell) for cell in cells)


def _in_order(field: str, places: dict[str, int]) -> dict[str, int]:
    """Returns a field's columns, sorted if they are numbered, and refuses a gap in the numbers."""
    numbered = sorted(filter(str.isdigit, places), key=int)
    if not numbered:
        return places
    numbers = list(map(int, numbered))
    if gaps := set(range(min(numbers[0], 1), min(numbers[-1], len(numbers) + 1))) - set(numbers):
        raise SetupError(f"It lacks the column {field.replace(' ', '_')}_{min(gaps)}.")
    return {label: places[label] for label in numbered}


def _numbers(line: int, cells: list[str], header: list[str], used: list[int]) -> Array:
    """Returns the numbers in the used cells of a line."""
    if not max(used) < len(cells) <= len(header):
        raise SetupError(f"Line {line} has {len(cells)} values, but the header has {len(header)}.")
    numbers = np.empty(len(used))
    for column, place in enumerate(used):
        try:
            # Where commas do not part the cells, they may be decimal marks.
            numbers[column] = float(cells[place].replace(",", "."))
        except ValueError:
            numbers[column] = np.nan
    if not np.isfinite(numbers).all():
        place = used[int(np.isfinite(numbers).argmin())]
        raise SetupError(
            f"Line {line} has {cells[place]!r:.40} as {header[place].strip():.60}, which is no "
            "finite number."
        )
    return numbers

"""Reads the table of a motion from a CSV, as data sets ship it and as people save it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.robot.tasks.tracking.spec import QuaternionOrder

_POSE_SIZE = 7
_MAX_HEADING_LINES = 100
# A time column with longer steps counts frames or milliseconds, and not seconds.
_LONGEST_STEP = 0.5
_LAYOUT = "the base's x, y and z, its quaternion, and then the joints' angles"
_FRAME_HEADING = re.compile(r"|#|n|frames?([ _]?(id|idx|index|no|number))?|index|idx|step", re.I)
_TIME_HEADING = re.compile(r"t|time(stamp)?([ _](s|secs?|seconds))?|seconds", re.I)
_UNIT = re.compile(r"\s*[(\[](m|rad|s)[)\]]$")


@dataclass(frozen=True)
class MotionTable:
    """The rows of a motion without any frame or time column, and what its header says."""

    values: Array
    joints: list[str]
    """The names of the joints' columns; none if they are unnamed, or only numbered."""
    quaternion: QuaternionOrder | None
    fps: float | None


def read_table(path: Path) -> MotionTable:
    """Returns a CSV's table. It may have a title, a header, and columns for the frame or time."""
    header, values = _read_cells(path)
    fps = None
    while values.shape[1] > _POSE_SIZE and _starts_with_clock(header, values):
        steps = np.diff(values[:, 0])
        if steps.min() <= 0 or steps.max() > 1.5 * steps.min():
            raise SetupError("Its frames are not evenly spaced; a row is missing or repeated.")
        if header and _TIME_HEADING.fullmatch(header[0]) and steps.mean() < _LONGEST_STEP:
            fps = float(f"{1 / steps.mean():.4g}")
        header, values = header[1:], values[:, 1:]
    if values.shape[1] <= _POSE_SIZE:
        raise SetupError(f"It has {values.shape[1]} columns, and should have {_LAYOUT}.")
    if not _are_unit(values[:, 3:_POSE_SIZE]):
        raise SetupError(f"No quaternion follows its first three values; it should have {_LAYOUT}.")
    axes = "".join(name[-1:] for name in header[3:_POSE_SIZE]).lower()
    orders: dict[str, QuaternionOrder] = {"wxyz": "wxyz", "xyzw": "xyzw"}
    joints = header[_POSE_SIZE:]
    is_numbered = len({name.rstrip("0123456789") for name in joints}) == 1 < len(joints)
    return MotionTable(values, [] if is_numbered else joints, orders.get(axes), fps)


def read_rows(path: Path, most: int) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the cells of each line that is not empty, whatever parts the cells.

    A file may have `most` rows below its title and its header.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        filled = ((n, line) for n, line in enumerate(file, 1) if line.strip(' \t\n,;"'))
        lines = dict(islice(filled, most + _MAX_HEADING_LINES + 1))
    if len(lines) > most + _MAX_HEADING_LINES:
        raise LimitError(f"It has more than {most:,} frames, which is the limit.")
    if any("\0" in line for line in islice(lines.values(), 2)):
        raise SetupError("It is not text in UTF-8; save it so.")
    longest = max(islice(lines.values(), _MAX_HEADING_LINES), key=len, default="")
    delimiter = next((mark for mark in ";\t," if mark in longest), " ")
    for number, line in lines.items():
        try:
            cells = next(csv.reader([line.rstrip()], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise SetupError(f"Line {number} cannot be read ({error}).") from error
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _read_cells(path: Path) -> tuple[list[str], Array]:
    """Returns the header, which may be empty, and the numbers below it."""
    header, rows = list[str](), list[Array]()
    for number, cells in read_rows(path, limits.MOTION_FRAMES):
        # Where commas do not part the cells, they may be decimal marks.
        numbers = [cell.replace(",", ".") for cell in cells]
        if (not rows or cells[0].startswith("#")) and not _is_frame(numbers):
            names = [_UNIT.sub("", cell.strip("# \t")) for cell in cells]
            # A title or a row of units has fewer different words than the header.
            header = max(header, names, key=lambda row: len(set(row)))
            continue
        if wrong := [cell for cell in numbers if not _is_number(cell)]:
            raise SetupError(f"Line {number} has {wrong[0]!r:.40}, which is no number.")
        if rows and len(cells) != len(rows[0]):
            raise SetupError(f"Line {number} has {len(cells)} values, and not {len(rows[0])}.")
        rows.append(np.array(numbers, np.float64))
    if len(rows) < 2:
        raise SetupError(f"It should have at least two rows of numbers: {_LAYOUT}.")
    if _POSE_SIZE < len(header) != len(rows[0]):
        raise SetupError(f"Its header has {len(header)} names for {len(rows[0])} columns.")
    return (header if len(header) == len(rows[0]) else []), np.array(rows)


def _is_number(cell: str) -> bool:
    """Whether a cell holds a finite number."""
    try:
        return bool(abs(float(cell)) < np.inf)
    except ValueError:
        return False


def _is_frame(cells: list[str]) -> bool:
    """Whether a row is a frame, though perhaps a damaged one, and not a title or a header."""
    # pandas numbers the columns of a table that has no names.
    filled = list(filter(None, cells))
    is_numbering = filled == list(map(str, range(len(filled))))
    return 2 * sum(map(_is_number, cells)) > len(cells) and not is_numbering


def _are_unit(quaternions: Array) -> bool:
    """Whether all rows have a length of about 1."""
    return bool(np.allclose(np.linalg.norm(quaternions, axis=1), 1, atol=0.01))


def _starts_with_clock(header: list[str], values: Array) -> bool:
    """Whether the first column counts frames or seconds, and is not the base's x."""
    if header and not header[0].isdigit():
        return any(pattern.fullmatch(header[0]) for pattern in (_FRAME_HEADING, _TIME_HEADING))
    steps = np.diff(values[:, 0])
    is_shifted = _are_unit(values[:, 4:8]) and not _are_unit(values[:, 3:7])
    return bool(np.median(steps) == 1 or (is_shifted and (steps > 0).all()))

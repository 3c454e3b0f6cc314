"""A report's tables, and their text in HTML, CSV and LaTeX."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from policyfuzz_services.domain.text import escape_control_characters, escape_spreadsheet_formula
from policyfuzz_services.reporting.phrases import format_number

LONGEST_UNFOLDED = 400
"""The most characters of a case or a rule that a page shows without a fold."""
_LATEX = str.maketrans(
    {
        # Braces keep a row's first character from being read as an argument of the \\ before it.
        **{character: f"{{{character}}}" for character in "[]*-"},
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)


@dataclass(frozen=True)
class Score:
    """A table cell that holds a metric over the repeats of one strategy."""

    mean: float
    rsd: float
    """The relative standard deviation, in percent of the mean."""
    count: int
    """The number of repeats that have a value."""
    repeats: int
    letter: str = ""
    """The strategy's group; strategies of one group do not differ significantly."""

    @property
    def deviation(self) -> str:
        """The text after the mean, such as " ± 2.2% (2 of 3)"."""
        text = f" ± {self.rsd:.1f}%" if math.isfinite(self.rsd) else ""
        if 0 < self.count < self.repeats:
            text += f" ({self.count} of {self.repeats})"
        return text


@dataclass(frozen=True)
class Abridged:
    """A long text, of which a page shows `brief` until the reader unfolds the `whole`.

    Files and terminals get the whole.
    """

    brief: str
    whole: str


Cell: TypeAlias = str | float | Score | Abridged


@dataclass(frozen=True)
class Table:
    """A table of a report, which can be written as text, CSV or LaTeX."""

    name: str
    """The stem of the names of the table's files."""
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    folded: bool = False
    """Whether a page shows only the caption until the reader opens the table."""

    @property
    def numeric(self) -> list[bool]:
        """Whether each column holds any number, and so is aligned to the right."""
        return [
            any(not isinstance(row[index], str | Abridged) for row in self.rows)
            for index in range(len(self.columns))
        ]

    def to_csv(self) -> str:
        """Returns the table as CSV, with unrounded numbers and four columns for each score."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        first = self.rows[0] if self.rows else self.columns
        header = [
            f"{column}{part}"
            for column, cell in zip(self.columns, first, strict=True)
            for part in (("", " RSD (%)", " n", " group") if isinstance(cell, Score) else ("",))
        ]
        for row in (header, *self.rows):
            writer.writerow(value for cell in row for value in _csv_values(cell))
        return text.getvalue()

    def to_text(self) -> str:
        """Returns the table with its caption as aligned text for a terminal."""
        rows = [list(map(format_cell, row)) for row in (self.columns, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([escape_control_characters(self.caption), *lines])

    def to_latex(self) -> str:
        """Returns the table as a bare LaTeX tabular, for the booktabs package."""

        def line(cells: Sequence[Cell]) -> str:
            """Returns one row of the tabular."""
            return " & ".join(map(_latex_cell, cells)) + r" \\"

        alignment = "".join("r" if numeric else "l" for numeric in self.numeric)
        body = [line(self.columns), r"\midrule", *map(line, self.rows), r"\bottomrule"]
        start = [
            f"% {escape_control_characters(self.caption)}",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
        ]
        return "\n".join([*start, *body, r"\end{tabular}", ""])


def fold_if_long(brief: str, whole: str, most_characters: int = LONGEST_UNFOLDED) -> str | Abridged:
    """Returns a text as it is, or folded behind `brief` if it is long."""
    return whole if len(whole) <= most_characters else Abridged(brief, whole)


def format_cell(cell: Cell) -> str:
    """Returns a cell as the text that a person sees."""
    if isinstance(cell, Abridged):
        return format_cell(cell.whole)
    if isinstance(cell, Score):
        return format_number(cell.mean) + cell.deviation
    return escape_control_characters(cell) if isinstance(cell, str) else format_number(cell)


def _csv_values(cell: Cell) -> list[str | float]:
    """Returns a cell's CSV values, with an empty one for NaN or infinity.

    A `Score` gives its mean, relative standard deviation, number of repeats and group letter.
    """
    if isinstance(cell, Score):
        parts = (cell.mean, cell.rsd, cell.count, cell.letter)
        return [value for part in parts for value in _csv_values(part)]
    if isinstance(cell, str | Abridged):
        return [escape_spreadsheet_formula(format_cell(cell))]
    return [cell if math.isfinite(cell) else ""]


def _latex_cell(cell: Cell) -> str:
    """Returns a cell as LaTeX, with its special characters escaped."""
    if isinstance(cell, str | Abridged):
        return format_cell(cell).translate(_LATEX)
    text = format_cell(cell).replace("%", r"\%").replace("±", r"$\pm$").replace("-", "$-$")
    letter = cell.letter if isinstance(cell, Score) else ""
    return rf"{text}\textsuperscript{{{letter}}}" if letter else text

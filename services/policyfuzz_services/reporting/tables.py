"""A report's tables, and their text in HTML, CSV and LaTeX."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from policyfuzz_services.metrics.analysis.statistics import Spread
from policyfuzz_services.metrics.store.export import escape_csv_cell
from policyfuzz_services.reporting.phrases import format_number, printable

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
    """A metric over the repeats of one strategy."""

    spread: Spread
    repeats: int
    letter: str = ""

    @property
    def deviation(self) -> str:
        """What follows the mean."""
        spread = self.spread
        rsd = f" ± {spread.rsd:.1f}%" if math.isfinite(spread.rsd) else ""
        some = f" ({spread.count} of {self.repeats})" if 0 < spread.count < self.repeats else ""
        return rsd + some


Cell: TypeAlias = str | float | Score


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of its files."""
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    folded: bool = False

    @property
    def numeric(self) -> list[bool]:
        return [
            any(not isinstance(row[index], str) for row in self.rows)
            for index in range(len(self.columns))
        ]

    def to_csv(self) -> str:
        """Numbers keep all their digits, and a score becomes four columns."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        first = self.rows[0] if self.rows else self.columns
        header = [
            f"{column}{part}"
            for column, cell in zip(self.columns, first, strict=True)
            for part in (("", " RSD (%)", " n", " group") if isinstance(cell, Score) else ("",))
        ]
        for row in (header, *self.rows):
            writer.writerow(escape_csv_cell(value) for cell in row for value in _plain(cell))
        return text.getvalue()

    def to_text(self) -> str:
        """For a terminal."""
        rows = [list(map(format_cell, row)) for row in (self.columns, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([printable(self.caption), *lines])

    def to_latex(self) -> str:
        """A bare tabular, for the booktabs package."""

        def line(cells: Sequence[Cell]) -> str:
            return " & ".join(map(_latex, cells)) + r" \\"

        alignment = "".join("r" if numeric else "l" for numeric in self.numeric)
        body = [line(self.columns), r"\midrule", *map(line, self.rows), r"\bottomrule"]
        start = [f"% {printable(self.caption)}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
        return "\n".join([*start, *body, r"\end{tabular}", ""])


def format_cell(cell: Cell) -> str:
    if isinstance(cell, Score):
        return format_number(cell.spread.mean) + cell.deviation
    return printable(cell) if isinstance(cell, str) else format_number(cell)


def _plain(cell: Cell) -> list[str | float]:
    if isinstance(cell, Score):
        parts = (cell.spread.mean, cell.spread.rsd, cell.spread.count, cell.letter)
        return [value for part in parts for value in _plain(part)]
    if isinstance(cell, str):
        return [printable(cell)]
    return [cell if math.isfinite(cell) else ""]


def _latex(cell: Cell) -> str:
    if isinstance(cell, str):
        return format_cell(cell).translate(_LATEX)
    text = format_cell(cell).replace("%", r"\%").replace("±", r"$\pm$").replace("-", "$-$")
    letter = cell.letter if isinstance(cell, Score) else ""
    return rf"{text}\textsuperscript{{{letter}}}" if letter else text

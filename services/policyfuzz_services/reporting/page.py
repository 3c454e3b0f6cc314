"""A report as sections of text, tables and plots, and how it is written to disk."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import jinja2

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.text import escape_control_characters
from policyfuzz_services.metrics.store.job_results import (
    ResultSeries,
    keep_earlier_report,
    tables_folder,
)
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.tables import Abridged, Table, format_cell
from policyfuzz_services.runtime.files import ModelT, write_atomically


@dataclass(frozen=True)
class Plot:
    """A picture on a page, with its title and its caption."""

    title: str
    caption: str
    source: str
    """The picture as a data: address."""
    folded: bool = False
    """Whether a page shows only the title until the reader opens the picture."""


Block: TypeAlias = str | Abridged | list[str] | Table | Plot
"""A paragraph, a folded one, the items of a list, a table or a plot."""


@dataclass(frozen=True)
class Section:
    """A titled part of a page."""

    title: str
    blocks: Sequence[Block | None]
    """The section's content in order. A None is skipped."""

    def with_table_prefix(self, prefix: str) -> "Section":
        """Returns the section with its tables renamed, to keep the files of equal tables apart."""
        blocks = [
            replace(block, name=prefix + block.name) if isinstance(block, Table) else block
            for block in self.blocks
        ]
        return replace(self, blocks=blocks)


@dataclass(frozen=True)
class SectionSource:
    """What a report offers to a job's `section` function."""

    folder: Path
    """The folder of the campaign or the study."""
    deciding_results: Sequence[Model] = ()
    """The results that the report's verdict rests on."""
    space: InputSpace | None = None
    """The campaign's input space; None for a study."""

    def result(self, series: ResultSeries[ModelT]) -> ModelT | None:
        """Returns the result of a series that the verdict rests on, else the latest, else None."""
        for result in self.deciding_results:
            if isinstance(result, series.model):
                return result
        return series.latest(self.folder)


@dataclass(frozen=True, kw_only=True)
class Page:
    """A whole report: its findings, its notices and its sections."""

    title: str
    finding: list[str]
    """The findings as plain sentences, the main one first."""
    notices: list[Notice]
    sections: list[Section]
    gate: Gate | None = None
    verdicts: Table | None = None

    @property
    def tables(self) -> list[Table]:
        """All tables of the page, in order."""
        blocks = [self.verdicts, *(b for section in self.sections for b in section.blocks)]
        return [block for block in blocks if isinstance(block, Table)]

    def write(self, file: Path) -> Path:
        """Writes the page as HTML, and its tables into a folder beside it, which it returns.

        A different report that was in the file is kept under another name.
        """
        folder = tables_folder(file)
        html = (
            _template_environment()
            .get_template("page.html.jinja")
            .render(
                page=self,
                sections=[section for section in self.sections if any(section.blocks)],
                tables_folder=folder.name,
                version=importlib.metadata.version("policyfuzz"),
            )
        )
        keep_earlier_report(file, html.encode())
        for table in self.tables:
            write_atomically(folder / f"{table.name}.csv", table.to_csv().encode())
            write_atomically(folder / f"{table.name}.tex", table.to_latex().encode())
        write_atomically(file, html.encode())
        return folder


def _escape_unprintable(value: Any) -> Any:
    """Spells out the unprintable characters of a text that a template is about to output."""
    # Markup, such as a macro has made, is a subclass and has been through here already.
    return escape_control_characters(value) if type(value) is str else value


def template_options(*folders: Path) -> dict[str, Any]:
    """Returns the options of a Jinja environment with the report's templates and `folders`."""
    return {
        "loader": jinja2.FileSystemLoader([*folders, Path(__file__).parent]),
        "autoescape": True,
        "undefined": jinja2.StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
        "finalize": _escape_unprintable,
    }


def _template_environment() -> jinja2.Environment:
    """Returns the Jinja environment that renders reports."""
    templates = jinja2.Environment(**template_options())
    templates.filters["shown"] = format_cell
    templates.filters["label"] = notice_text.notice_label
    return templates

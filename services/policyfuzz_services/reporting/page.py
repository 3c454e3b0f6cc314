"""A report as sections of text, tables and plots, and how it is written to disk."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import jinja2

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.metrics.store.job_results import keep_earlier_report, tables_folder
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import printable
from policyfuzz_services.reporting.tables import Table, format_cell
from policyfuzz_services.runtime.files import write_atomically


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    source: str
    """A data: address of an SVG picture."""


Block: TypeAlias = str | list[str] | Table | Plot
"""A paragraph, the items of a list, a table or a plot."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block | None]
    """None stands for what this campaign or study has no data for."""

    def prefixed(self, prefix: str) -> "Section":
        """Returns the section with its tables renamed, to keep the files of equal tables apart."""
        blocks = [
            replace(block, name=prefix + block.name) if isinstance(block, Table) else block
            for block in self.blocks
        ]
        return replace(self, blocks=blocks)


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    finding: list[str]
    """Plain sentences, the main one first."""
    notices: list[Notice]
    sections: list[Section]
    gate: Gate | None = None
    verdicts: Table | None = None

    @property
    def tables(self) -> list[Table]:
        blocks = [self.verdicts, *(b for section in self.sections for b in section.blocks)]
        return [block for block in blocks if isinstance(block, Table)]

    def write(self, file: Path) -> Path:
        """Writes the report, keeps any that was in the file, and returns the tables' folder."""
        folder = tables_folder(file)
        html = (
            _templates()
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


def _printable(value: Any) -> Any:
    # Markup, such as a macro has made, is a subclass and has been through here already.
    return printable(value) if type(value) is str else value


def template_options(*folders: Path) -> dict[str, Any]:
    """For a Jinja environment with the report's templates, and those in `folders`."""
    return {
        "loader": jinja2.FileSystemLoader([*folders, Path(__file__).parent]),
        "autoescape": True,
        "undefined": jinja2.StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
        "finalize": _printable,
    }


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(**template_options())
    templates.filters["shown"] = format_cell
    templates.filters["label"] = notice_text.label
    return templates

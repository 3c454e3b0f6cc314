"""A report as sections of text, tables and plots, and how it is written to disk."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import jinja2

from policyfuzz_services.reporting.canvas import Plot
from policyfuzz_services.reporting.phrases import printable
from policyfuzz_services.reporting.tables import Table, shown
from policyfuzz_services.runtime.files import write_atomically

Block: TypeAlias = str | list[str] | Table | Plot
"""A paragraph, the items of a list, a table or a plot."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block | None]
    """None stands for what this campaign or study has no data for."""


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    finding: list[str]
    """Plain sentences, the main one first."""
    cautions: list[str]
    sections: list[Section]
    information: Sequence[str] = ()
    verdicts: Table | None = None

    @property
    def tables(self) -> list[Table]:
        blocks = [self.verdicts, *(b for section in self.sections for b in section.blocks)]
        return [block for block in blocks if isinstance(block, Table)]

    def write(self, file: Path) -> Path:
        """Returns the folder of the tables, which lies beside the file."""
        tables_folder = file.with_name(f"{file.stem}-tables")
        for table in self.tables:
            write_atomically(tables_folder / f"{table.name}.csv", table.to_csv().encode())
            write_atomically(tables_folder / f"{table.name}.tex", table.to_latex().encode())
        html = (
            _templates()
            .get_template("page.html.jinja")
            .render(
                page=self,
                sections=[section for section in self.sections if any(section.blocks)],
                tables_folder=tables_folder.name,
                version=importlib.metadata.version("policyfuzz"),
            )
        )
        write_atomically(file, html.encode())
        return tables_folder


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
    templates.filters["shown"] = shown
    return templates

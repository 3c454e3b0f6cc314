"""Where a new report goes, so that it destroys neither an earlier one nor a user's file."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from policyfuzz_services.domain.errors import ConflictError, InfrastructureError
from policyfuzz_services.metrics.store.job_results import PLAN_FILE

REPORT = "report.html"
_SIGNATURE = b"<footer>Made by policyfuzz "


def tables_folder(report: Path) -> Path:
    return report.with_name(f"{report.stem}-tables")


def usual_report(folder: Path, is_signoffs: bool = False) -> Path:
    """Returns the file for a report that the user has not named.

    That is report.html, unless it is a user's own file, or a sign-off's report that only another
    sign-off may succeed. The new report then gets the next free number.
    """
    file = folder / REPORT
    is_evidence = not is_signoffs and (folder / PLAN_FILE).exists()
    if not file.exists() or (_is_report(file) and not is_evidence):
        return file
    return next(_free_names(file, "{stem}-{number}.html", 2))


def refuse_users_file(file: Path) -> None:
    if file.is_file() and not _is_report(file):
        raise ConflictError(
            f"{file} is no report of policyfuzz, and is not replaced; choose another --out."
        )


def set_aside(file: Path, successor: bytes) -> None:
    """Renames the report in `file` and its tables, unless its successor is just the same."""
    if not file.is_file() or file.read_bytes() == successor:
        return
    kept = next(_free_names(file, "{stem}-earlier-{number}.html", 1))
    try:
        if tables_folder(file).is_dir():
            tables_folder(file).rename(tables_folder(kept))
        file.rename(kept)
    except OSError as error:
        raise InfrastructureError(f"Cannot keep the earlier {file}: {error.strerror}.") from error


def _is_report(file: Path) -> bool:
    return file.is_file() and _SIGNATURE in file.read_bytes()


def _free_names(file: Path, pattern: str, first: int) -> Iterator[Path]:
    for number in itertools.count(first):
        name = file.with_name(pattern.format(stem=file.stem, number=number))
        if not (name.exists() or tables_folder(name).exists()):
            yield name

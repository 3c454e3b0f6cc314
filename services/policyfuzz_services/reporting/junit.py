"""A gate as JUnit XML. It holds a failure exactly if the gate failed."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.domain.text import escape_control_characters
from policyfuzz_services.runtime.files import refuse_unwritable

_TOTALS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


@dataclass(frozen=True)
class JunitCase:
    """One test case of a JUnit report."""

    name: str
    status: Literal["passed", "failure", "error", "skipped"]
    message: str


def check_junit_path(name: str | None) -> Path | None:
    """Returns the path for `--junit`, or None; refuses a file that is unfit to write."""
    if name is None:
        return None
    # No file of a campaign ends so, and thus none can be overwritten.
    if (file := Path(name)).suffix.lower() != ".xml" or file.is_dir():
        raise ConflictError(f"{file} should be a file whose name ends in .xml, such as junit.xml.")
    refuse_unwritable(file)
    return file


def to_junit(suites: Mapping[str, Iterable[JunitCase]], command: str) -> bytes:
    """Returns a JUnit XML document with these test cases, by the name of their suite."""
    root = ElementTree.Element("testsuites", name=f"policyfuzz {command}")
    overall: Counter[str] = Counter()
    for title, entries in suites.items():
        name = f"policyfuzz.{title}"
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        statuses: Counter[str] = Counter()
        for entry in entries:
            statuses[entry.status] += 1
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=entry.name)
            # XML cannot hold control characters, even escaped.
            message = escape_control_characters(entry.message)
            if entry.status == "passed":
                ElementTree.SubElement(case, "system-out").text = message
            else:
                ElementTree.SubElement(case, entry.status, message=message).text = message
        _add_totals(suite, statuses)
        overall += statuses
    _add_totals(root, overall)
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return xml


def _add_totals(element: ElementTree.Element, statuses: Counter[str]) -> None:
    """Sets an element's counts of tests, failures, errors and skipped tests."""
    element.set("tests", str(statuses.total()))
    for status, attribute in _TOTALS.items():
        element.set(attribute, str(statuses[status]))

"""A regression run as JUnit XML. It holds a failure exactly if the run failed."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from policyfuzz_services.reporting.phrases import printable

_TOTALS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


@dataclass(frozen=True)
class Entry:
    name: str
    status: Literal["passed", "failure", "error", "skipped"]
    message: str


def to_junit(suites: Mapping[str, Iterable[Entry]]) -> bytes:
    root = ElementTree.Element("testsuites", name="policyfuzz regress")
    overall: Counter[str] = Counter()
    for title, entries in suites.items():
        name = f"policyfuzz.{title}"
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        statuses: Counter[str] = Counter()
        for entry in entries:
            statuses[entry.status] += 1
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=entry.name)
            # XML cannot hold control characters, even escaped.
            message = printable(entry.message)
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
    element.set("tests", str(statuses.total()))
    for status, attribute in _TOTALS.items():
        element.set(attribute, str(statuses[status]))

"""The tutorial's commands work, the reference is fresh, and the manual's links lead somewhere."""

import re
import shlex
import urllib.request
from pathlib import Path

import pytest

from scripts import reference, stub
from tests.dashboard.support import dashboard_process

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMALL = {"--tests": "200", "--at-most": "0.5"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_tutorial_leads_to_a_signed_off_report(cli, tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "hopper.yaml").write_text(*blocks(page, "yaml"))
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line)
        assert program == "policyfuzz"
        if words[0] == "dashboard":
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with dashboard_process(tmp_path, *words[1:]) as address:
                assert b"/campaign/search" in direct.open(address).read()
        else:
            cli(*(SMALL.get(flag, word) for flag, word in zip(["", *words], words, strict=False)))
    assert "The agent fails" in (tmp_path / "wide" / "report.html").read_text()
    final = (tmp_path / "final" / "report.html").read_text()
    assert "Passed: the failure rate" in final
    assert "The agent fails:" not in final


def test_the_reference_is_that_of_the_code():
    assert reference.FILE.read_text() == reference.reference(), "Run `make reference`."
    assert reference.NOTICES_FILE.read_text() == reference.notices(), "Run `make reference`."
    assert stub.FILE.read_text() == stub.stub(), "Run `make reference`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]
            assert anchor in anchors, f"{path}#{anchor}"

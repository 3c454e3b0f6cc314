from xml.etree import ElementTree

import pytest

from policyfuzz_services.domain.text import (
    clean_message,
    escape_control_characters,
    escape_spreadsheet_formula,
    format_percent,
)


@pytest.mark.parametrize(
    ("share", "text"),
    [
        (0, "0%"),
        (0.05, "5%"),
        (1 / 3, "33.3%"),
        (-0.123, "-12.3%"),
        (0.000123, "0.0123%"),
        (2e-5, "2.0e-05"),
        (0.9996, "99.96%"),
        (1, "100%"),
        (12.5, "1,250%"),
        (None, "n/a"),
        (float("nan"), "n/a"),
    ],
)
def test_a_share_as_a_percentage(share, text):
    assert format_percent(share) == text


def test_the_bounds_of_an_interval_have_one_form():
    assert format_percent(2e-5, beside=0.01) == "0.002%"
    assert format_percent(2e-4, beside=5e-5) == "2.0e-04"


def test_escaped_text_cannot_steer_a_terminal_or_break_xml():
    hostile = "a\x1b[2J\r\n\x00\x9b\ud800\uffffé"
    escaped = escape_control_characters(hostile)
    assert escaped == r"a\x1b[2J\r\n\x00\x9b\ud800\uffffé"
    assert ElementTree.fromstring(f"<a>{escaped}</a>".encode()).text == escaped
    assert escape_control_characters("a\r\nb", keep="\n") == "a\\r\nb"


def test_a_long_message_keeps_its_start_and_its_end():
    message = clean_message("start\n\x00" + "é" * 9_000 + "cause")
    assert message.startswith("start\n\\x00") and message.endswith("cause")
    assert len(message.encode()) <= 4_000


def test_a_spreadsheet_gets_no_formula():
    assert list(map(escape_spreadsheet_formula, ["=1+1", "@a", "a=b"])) == ["'=1+1", "'@a", "a=b"]

"""Text for people: percentages, and the escaping of text that comes from users or their code."""

import math
import re

NO_VALUE = "n/a"

_MAX_MESSAGE_BYTES = 4_000
_SMALLEST_PERCENTAGE = 1e-4
# Control characters, lone surrogates, and the two code points that XML forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def format_percent(share: float | None, beside: float | None = None) -> str:
    """Returns a share as a percentage with three significant digits, such as "33.3%" or "5%".

    A share below 1 never reads as 100%. A share below 0.01% is a plain number, such as "2.0e-05".
    `beside` is another share in the same sentence, whose form this one then takes.
    """
    if share is None or not math.isfinite(share):
        return NO_VALUE
    if share and abs(beside or share) < _SMALLEST_PERCENTAGE:
        return f"{share:.1e}"
    if abs(share) >= 1:
        return f"{100 * share:,.0f}%"
    digits = 3
    while abs(float(f"{share:.{digits}g}")) == 1:
        digits += 1
    return f"{100 * share + 0.0:.{digits}g}%"


def escape_control_characters(text: str, keep: str = "") -> str:
    """Returns the text with its control characters spelt out, except for those in `keep`.

    The result cannot steer a terminal, end a line, or break a file of XML, HTML, CSV or YAML.
    """
    return _UNPRINTABLE.sub(
        lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text
    )


def escape_surrogates(text: str) -> str:
    """Returns the text with its lone surrogates spelt out, since UTF-8 cannot hold them."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def escape_spreadsheet_formula(text: str) -> str:
    """Returns the text of a CSV cell, quoted if a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def clean_message(message: str) -> str:
    """Returns an error's message as short, printable UTF-8, fit to be stored and sent.

    A long message loses its middle, since the cause often comes last.
    """
    escaped = escape_control_characters(message, keep="\n\t")
    if len(data := escaped.encode()) <= _MAX_MESSAGE_BYTES:
        return escaped
    half = (_MAX_MESSAGE_BYTES - 5) // 2
    return (data[:half] + b" ... " + data[-half:]).decode(errors="ignore")

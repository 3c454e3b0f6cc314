"""Makes the text of an error, which may hold anything, fit to be stored and sent."""

import re

_MOST_BYTES = 4_000
# A C string ends at the first, and a row of CSV at the second.
_TERMINATORS = re.compile(r"[\x00\r]")


def escape_surrogates(text: str) -> str:
    """Escapes lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def clean_message(message: str) -> str:
    """Returns short, valid UTF-8. The middle is what goes, since the cause often comes last."""
    escaped = _TERMINATORS.sub(lambda found: ascii(found[0])[1:-1], escape_surrogates(message))
    if len(data := escaped.encode()) <= _MOST_BYTES:
        return escaped
    half = (_MOST_BYTES - 5) // 2
    return (data[:half] + b" ... " + data[-half:]).decode(errors="ignore")

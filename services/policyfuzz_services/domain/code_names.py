"""How a spec names Python code."""

import re

LIVE = "live:"
PCLA = "pcla:"


def looks_like_code(name: str) -> bool:
    return not name.startswith(PCLA) and bool(re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d][\w.]*", name))

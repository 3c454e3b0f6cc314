"""Reads a path such as `model.opt.gravity[2]` or `config["wind"]`. It is never evaluated."""

import re
from dataclasses import dataclass

from policyfuzz_services.domain.errors import SetupError

_STEP = re.compile(
    r"""\.(?P<name>[^.\[\]()"'\s,]+)
    | \[\s*(?: "(?P<double>[^"]*)" | '(?P<single>[^']*)' )\s*\]
    | \[(?P<bare>[^\[\]()"']+)\]""",
    re.VERBOSE,
)
_INDICES = re.compile(r"-?[0-9]{1,18}(\s*,\s*-?[0-9]{1,18})*")
_MOST_STEPS = 64


@dataclass(frozen=True)
class Step:
    text: str
    indices: tuple[int, ...] = ()
    """The numbers that it stands for, if it is not quoted."""
    dotted: bool = False
    """Only such a step can name an attribute."""


def parse_path(path: str) -> tuple[Step, ...]:
    rest = path.strip() if path.lstrip().startswith("[") else f".{path.strip()}"
    steps: list[Step] = []
    while rest:
        if len(steps) == _MOST_STEPS or not (found := _STEP.match(rest)):
            raise SetupError(
                f"{path!r:.80} is no path; write names, indices and keys, such as "
                "model.opt.gravity[2] or config[wind]."
            )
        kind = found.lastgroup or ""
        is_quoted = kind in ("double", "single")
        text = found[kind] if is_quoted else found[kind].strip()
        is_index = not is_quoted and _INDICES.fullmatch(text)
        steps.append(
            Step(text, tuple(map(int, text.split(","))) if is_index else (), kind == "name")
        )
        rest = rest[found.end() :]
    return tuple(steps)

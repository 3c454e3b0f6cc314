"""The names by which a script's command is given, and those that it tends to have."""

import ast
import re
from collections.abc import Sequence

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.harness.messages import ALL_SPEEDS

ABSENT = "_"
"""In place of a variable, marks a speed that the script does not have."""
STDIN = "stdin"
"""In place of a variable, says that the command is typed as a line of three numbers."""

_COMMAND_WORDS = re.compile(
    r"cmd|command|vel|speed|twist|joy|target|desired|yaw|turn|forward|lateral"
    r"|(\b|_)(v_?[xyz]|w_?z|[xyw])(\b|_)"
)
_OTHER_WORDS = re.compile(
    r"scale|(\b|_)(max|min|num|dim|idx|ids?|step|k[pd]s?|d?q|pos)(\b|_)|limit|range|index|clip"
    r"|gain|thresh|dead|noise|dof|joint|qvel|quat|point|pose"
)
_SPEED_WORDS = (
    re.compile(r"(^|_|v|vel|cmd)x($|_|vel)|forward|fwd"),
    re.compile(r"(^|_|v|vel|cmd)y($|_|vel)|lateral|side|strafe"),
    re.compile(r"yaw|turn|ang|omega|rot|(^|_)(w_?z?|v_?z|z)($|_)"),
)


def normalise(variable: str) -> str:
    """Returns a variable's expression as `ast.unparse` writes it."""
    try:
        return ast.unparse(ast.parse(variable.strip(), mode="eval"))
    except (SyntaxError, ValueError):
        raise SetupError(
            f"The command {variable!r:.60} is not a variable, such as `cmd` or `self.command`."
        ) from None


def speeds_by_variable(command: Sequence[str]) -> dict[str, int]:
    """Returns the index of the speed that each variable holds, or `ALL_SPEEDS`."""
    names = [normalise(name) for name in command]
    if len(names) == 1:
        return {names[0]: ALL_SPEEDS}
    named = [name for name in names if name != ABSENT]
    if len(names) not in (0, 3) or len(set(named)) < len(named):
        raise SetupError(
            "The command is one variable, or three different ones for forward, sideways and turn, "
            f"with {ABSENT} for a speed that the script lacks; got {', '.join(names):.200}."
        )
    return {name: speed for speed, name in enumerate(names) if name != ABSENT}


def is_named_like_command(variable: str) -> bool:
    """Whether an expression's words suggest a commanded speed."""
    words = variable.lower()
    return bool(_COMMAND_WORDS.search(words)) and not _OTHER_WORDS.search(words)


def speed_named_by(variable: str) -> int | None:
    """Returns the index of the speed that the last name in a scalar's expression suggests."""
    name = re.findall(r"\w+", variable.lower())[-1]
    return next((speed for speed in (2, 0, 1) if _SPEED_WORDS[speed].search(name)), None)

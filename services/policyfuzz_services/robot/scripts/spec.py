"""The keys that name a sim2sim script, and say how it is run."""

from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.robot.values import Names

SCRIPT = "script"
"""The name of the environment, and of the agent that is the script's own policy."""


class ScriptSpec(Model):
    """A Python script that runs a policy in MuJoCo."""

    file: str
    """The script."""
    args: list[str] = omitted_unless_set([])
    """The script's command-line arguments."""
    folder: str | None = omitted_unless_set(None)
    """The script's working folder, which is on its path; by default the campaign file's."""
    command: Names = omitted_unless_set([])
    """The variable that holds the speed command, such as `cmd` or `self.command`; or one variable
    each for forward, sideways and turn, with `_` for one that it lacks; or `stdin`, if it reads a
    line of three numbers.
    """
    unneeded_modules: Names = omitted_unless_set([])
    """Modules that the script imports but does not need, which are replaced by stand-ins."""

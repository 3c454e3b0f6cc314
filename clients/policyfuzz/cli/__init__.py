"""The command line. A command imports what it needs when it runs, so that it starts quickly."""

import click

from policyfuzz.cli import campaigns, remote, serve, training


class _MainGroup(click.Group):
    """The top command, which makes the commands of the jobs only when one may be needed."""

    _has_jobs = False

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._add_job_commands()
        return super().list_commands(ctx)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            self._add_job_commands()
        return super().get_command(ctx, cmd_name)

    def _add_job_commands(self) -> None:
        """Loads the registry and adds its jobs' commands, the first time only."""
        if not self._has_jobs:
            from policyfuzz.cli.job_commands import add_job_commands

            add_job_commands(self)
            self._has_jobs = True


@click.group(
    cls=_MainGroup,
    commands=[
        value
        for module in (campaigns, remote, serve, training)
        for value in vars(module).values()
        if isinstance(value, click.Command)
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="policyfuzz")
def main() -> None:
    """Finds, validates and replays the failures of trained reinforcement-learning agents.

    \b
    Start with:   policyfuzz run --env mountain-car --tests 50000
    Exit status:  0 done, 1 a gate failed, 2 wrong set-up or input, 3 infrastructure failed
    """

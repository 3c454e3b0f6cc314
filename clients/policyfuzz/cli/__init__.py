"""The command line.

A command imports the services when it runs, so that `--help` loads no simulator, gRPC or Arrow.
"""

import click

from policyfuzz.cli import campaigns, remote, serve, training
from policyfuzz.cli.job_commands import add_job_commands


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="policyfuzz")
def main() -> None:
    """Finds, validates and replays the failures of trained reinforcement-learning agents.

    \b
    Start with:   policyfuzz run --env mountain-car --tests 50000
    Exit status:  0 done, 1 a gate failed, 2 wrong set-up or input, 3 infrastructure failed
    """


add_job_commands(main)
for _module in (campaigns, remote, serve, training):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            main.add_command(_command)

"""The command line. A command imports what it needs when it runs, so that --help is quick."""

import click

from policyfuzz.cli import (
    campaigns,
    measurements,
    monitors,
    remote,
    repairs,
    serve,
    stored_campaigns,
    study_and_report,
    training,
    triage_and_regress,
)
from policyfuzz.cli import serve as dashboard


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="policyfuzz")
def main() -> None:
    """Finds, validates and replays the failures of trained reinforcement-learning agents.

    \b
    Start with:   policyfuzz run --env mountain-car --tests 50000
    Exit status:  0 done, 1 a gate failed, 2 wrong set-up or input, 3 infrastructure failed
    """


for _module in (
    campaigns,
    stored_campaigns,
    measurements,
    study_and_report,
    triage_and_regress,
    repairs,
    monitors,
    dashboard,
    remote,
    serve,
    training,
):
    for _name, _command in vars(_module).items():
        # The commands of a group have private names.
        if isinstance(_command, click.Command) and not _name.startswith("_"):
            main.add_command(_command)

"""Lets a new result of a campaign take over the options of the last one of its kind."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.metrics.store.job_results import ResultSeries

Options = TypeVar("Options", bound=Model)


def stated_options(options: Model) -> dict[str, Any]:
    """Returns the options to store with a result. A waiver holds only for the run that names it."""
    stated = options.model_dump(mode="json", exclude_none=True, exclude={"accept"})
    return {name: value for name, value in stated.items() if value != {}}


def with_stored_options(
    options: Options, series: ResultSeries[Any], campaign: str | None
) -> Options:
    """Returns the options, with those that are not stated taken from the campaign's last result."""
    stored: dict[str, Any] = {}
    # A new result must be possible although an old one is damaged; the report names the damage.
    with suppress(SetupError):
        if campaign and (last := series.latest(Path(campaign))):
            stored = last.options
    stated = options.model_dump(include={"accept"}) | stated_options(options)
    return options.parse(stored | stated, "Invalid option")

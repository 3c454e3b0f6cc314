"""The table of a campaign's tests, and the part of the address that filters and sorts it."""

from typing import Any

import flask

from policyfuzz_services.dashboard.site import site
from policyfuzz_services.dashboard.stored import StoredCampaign
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import UNBOUNDED, margin_name
from policyfuzz_services.domain.summary import Query, QueryPage
from policyfuzz_services.reporting import case_text
from policyfuzz_services.reporting.phrases import NO_VALUE, format_number
from policyfuzz_services.reporting.progress_plots import has_margins

_ROWS = 20
_ALL = "all"
_OUTCOMES = {
    _ALL: "All tests",
    "outcome:crash": "Crashes",
    "verdict:valid": "Crashes: valid",
    "verdict:unconfirmed": "Crashes: unconfirmed",
    "outcome:pass": "Passes",
    "outcome:stopped": "Stopped early",
    "outcome:invalid": "Invalid cases",
    "outcome:error": "Errors",
}
_KEYS = ("x", "y", "show", "sort", "order", "column", "low", "high", "after")


class TestsTable:
    def __init__(self, campaign: StoredCampaign) -> None:
        self._campaign, info = campaign, campaign.info
        self.stated = {key: value for key in _KEYS if (value := flask.request.args.get(key))}
        self.choices = _OUTCOMES | {
            f"broken:{name}": f"Breaks {name}" for name in info.requirements
        }
        self.show = self.stated.get(
            "show", "outcome:crash" if campaign.overview.summary.crashes else _ALL
        )
        self.sort, self.is_descending = self.stated.get("sort", "id"), "order" in self.stated
        self.numeric = {
            "id": "Test",
            "steps": "Steps",
            "return": "Return",
            **({"margin": "Margin"} if has_margins(campaign.overview) else {}),
            **({"severity": "Severity"} if info.input_space.is_disturbed else {}),
        }
        """The columns that can be filtered and sorted, with their titles."""
        self.columns = list(self.numeric)
        self.numeric |= {margin_name(name): f"Margin of {name}" for name in info.requirements}
        self.numeric |= {
            f"input_{c.name}": c.name for c in info.input_space.coordinates if c.varies
        }
        used = (self.sort, self.stated.get("column"))
        self.columns += [name for name in self.numeric if name in used and name not in self.columns]
        # The ids after which each page so far began, so that there is a way back.
        self._trail = self.stated["after"].split(",") if "after" in self.stated else []
        self.page, self.error = QueryPage(tests=[], total=0, skipped=0), ""
        try:
            self.page = site().queries.tests(self._query())
        except SetupError as error:
            self.error = str(error)

    def address(self, **changes: str | None) -> str:
        stated: dict[str, Any] = self.stated | {"after": None} | changes
        return flask.url_for("campaign.search", name=self._campaign.name, _anchor="tests", **stated)

    def sorted_by(self, column: str) -> str:
        is_flipped = column == self.sort and not self.is_descending
        return self.address(sort=column, order="down" if is_flipped else None)

    @property
    def previous(self) -> str | None:
        return self.address(after=",".join(self._trail[:-1]) or None) if self._trail else None

    @property
    def following(self) -> str | None:
        after = self.page.next_after
        return None if after is None else self.address(after=",".join([*self._trail, str(after)]))

    def cell(self, test: case_text.Test, column: str) -> str:
        if isinstance(value := test[column], str):
            return value
        return NO_VALUE if value is None or abs(value) == UNBOUNDED else format_number(value)

    def outcome(self, test: case_text.Test) -> str:
        return ", ".join(case_text.what_broke(test, self._campaign.manifest)) or str(
            test["outcome"]
        )

    def case(self, test: case_text.Test) -> str:
        return case_text.brief_case(test, self._campaign.info)

    def _query(self) -> Query:
        key, _, word = self.show.partition(":")
        if self.show not in self.choices:
            raise SetupError(f"There are no tests to show as {self.show!r:.80}.")
        bounds = {key: self.stated[key] for key in ("low", "high") if key in self.stated}
        stated: dict[str, Any] = {
            **({key: word} if word else {}),
            "campaign": self._campaign.name,
            "ranges": [{"column": self.stated.get("column", "id"), **bounds}] if bounds else [],
            "sort": self.sort,
            "descending": self.is_descending,
            "after": self._trail[-1] if self._trail else None,
            "limit": _ROWS,
        }
        return Query.parse(stated, "The filter")

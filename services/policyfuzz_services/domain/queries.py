"""Questions about stored campaigns, and their answers. queries.proto specifies each field."""

from typing import Any, Literal

from pydantic import Field

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.model import Count, Model, Real, Whole
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.domain.summary import Manifest, Summary


class Listing(Model):
    id: str
    summary: Summary | None = None
    spec: ResolvedSpec | None = None
    created: str = ""
    error: str = ""


class Trend(Model):
    tests: list[int]
    seconds: list[float]
    distinct_crashes: list[int]
    least_margins: list[float]


class Overview(Model):
    manifest: Manifest
    summary: Summary
    trend: Trend
    met_crash_rule: int
    first_crash: int | None = None


class ColumnRange(Model):
    column: str
    low: Real | None = None
    high: Real | None = None


class Query(Model):
    campaign: str
    outcome: Literal["pass", "crash", "stopped", "invalid", "error"] | None = None
    verdict: Literal["valid", "unconfirmed", "unchecked"] | None = None
    broken: str | None = None
    ranges: list[ColumnRange] = Field(default_factory=list, max_length=limits.COORDINATES)
    sort: str = "id"
    descending: bool = False
    after: Whole | None = None
    limit: Count = Field(default=50, le=limits.PAGE_TESTS)


class QueryPage(Model):
    tests: list[dict[str, Any]]
    total: int
    skipped: int
    next_after: int | None = None


class MapAxis(Model):
    coordinate: str
    edges: list[float]


class OutcomeMap(Model):
    x: MapAxis
    y: MapAxis | None = None
    tests: list[int]
    crashes: list[int]


class Artifact(Model):
    path: str
    size: int
    version: str

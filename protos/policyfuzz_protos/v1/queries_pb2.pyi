from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import spec_pb2 as _spec_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListStoredRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Listing(_message.Message):
    __slots__ = ("id", "summary", "spec", "created", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: str
    summary: _spec_pb2.Summary
    spec: _spec_pb2.CampaignSpec
    created: str
    error: str
    def __init__(self, id: _Optional[str] = ..., summary: _Optional[_Union[_spec_pb2.Summary, _Mapping]] = ..., spec: _Optional[_Union[_spec_pb2.CampaignSpec, _Mapping]] = ..., created: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class ListStoredResponse(_message.Message):
    __slots__ = ("campaigns",)
    CAMPAIGNS_FIELD_NUMBER: _ClassVar[int]
    campaigns: _containers.RepeatedCompositeFieldContainer[Listing]
    def __init__(self, campaigns: _Optional[_Iterable[_Union[Listing, _Mapping]]] = ...) -> None: ...

class ReadOverviewRequest(_message.Message):
    __slots__ = ("campaign",)
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    def __init__(self, campaign: _Optional[str] = ...) -> None: ...

class Trend(_message.Message):
    __slots__ = ("tests", "seconds", "distinct_crashes", "least_margins")
    TESTS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    DISTINCT_CRASHES_FIELD_NUMBER: _ClassVar[int]
    LEAST_MARGINS_FIELD_NUMBER: _ClassVar[int]
    tests: _containers.RepeatedScalarFieldContainer[int]
    seconds: _containers.RepeatedScalarFieldContainer[float]
    distinct_crashes: _containers.RepeatedScalarFieldContainer[int]
    least_margins: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tests: _Optional[_Iterable[int]] = ..., seconds: _Optional[_Iterable[float]] = ..., distinct_crashes: _Optional[_Iterable[int]] = ..., least_margins: _Optional[_Iterable[float]] = ...) -> None: ...

class Overview(_message.Message):
    __slots__ = ("manifest", "summary", "trend", "met_crash_rule", "first_crash")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    TREND_FIELD_NUMBER: _ClassVar[int]
    MET_CRASH_RULE_FIELD_NUMBER: _ClassVar[int]
    FIRST_CRASH_FIELD_NUMBER: _ClassVar[int]
    manifest: _spec_pb2.Manifest
    summary: _spec_pb2.Summary
    trend: Trend
    met_crash_rule: int
    first_crash: int
    def __init__(self, manifest: _Optional[_Union[_spec_pb2.Manifest, _Mapping]] = ..., summary: _Optional[_Union[_spec_pb2.Summary, _Mapping]] = ..., trend: _Optional[_Union[Trend, _Mapping]] = ..., met_crash_rule: _Optional[int] = ..., first_crash: _Optional[int] = ...) -> None: ...

class ReadOverviewResponse(_message.Message):
    __slots__ = ("overview",)
    OVERVIEW_FIELD_NUMBER: _ClassVar[int]
    overview: Overview
    def __init__(self, overview: _Optional[_Union[Overview, _Mapping]] = ...) -> None: ...

class ColumnRange(_message.Message):
    __slots__ = ("column", "low", "high")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    column: str
    low: float
    high: float
    def __init__(self, column: _Optional[str] = ..., low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("campaign", "outcome", "verdict", "broken", "ranges", "sort", "descending", "after", "limit")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    BROKEN_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    SORT_FIELD_NUMBER: _ClassVar[int]
    DESCENDING_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    outcome: str
    verdict: str
    broken: str
    ranges: _containers.RepeatedCompositeFieldContainer[ColumnRange]
    sort: str
    descending: bool
    after: int
    limit: int
    def __init__(self, campaign: _Optional[str] = ..., outcome: _Optional[str] = ..., verdict: _Optional[str] = ..., broken: _Optional[str] = ..., ranges: _Optional[_Iterable[_Union[ColumnRange, _Mapping]]] = ..., sort: _Optional[str] = ..., descending: bool = ..., after: _Optional[int] = ..., limit: _Optional[int] = ...) -> None: ...

class QueryTestsRequest(_message.Message):
    __slots__ = ("query",)
    QUERY_FIELD_NUMBER: _ClassVar[int]
    query: Query
    def __init__(self, query: _Optional[_Union[Query, _Mapping]] = ...) -> None: ...

class QueryPage(_message.Message):
    __slots__ = ("tests", "total", "skipped", "next_after")
    TESTS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    NEXT_AFTER_FIELD_NUMBER: _ClassVar[int]
    tests: _containers.RepeatedCompositeFieldContainer[_common_pb2.Json]
    total: int
    skipped: int
    next_after: int
    def __init__(self, tests: _Optional[_Iterable[_Union[_common_pb2.Json, _Mapping]]] = ..., total: _Optional[int] = ..., skipped: _Optional[int] = ..., next_after: _Optional[int] = ...) -> None: ...

class QueryTestsResponse(_message.Message):
    __slots__ = ("page",)
    PAGE_FIELD_NUMBER: _ClassVar[int]
    page: QueryPage
    def __init__(self, page: _Optional[_Union[QueryPage, _Mapping]] = ...) -> None: ...

class MapOutcomesRequest(_message.Message):
    __slots__ = ("campaign", "x", "y")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    x: str
    y: str
    def __init__(self, campaign: _Optional[str] = ..., x: _Optional[str] = ..., y: _Optional[str] = ...) -> None: ...

class MapAxis(_message.Message):
    __slots__ = ("coordinate", "edges")
    COORDINATE_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    coordinate: str
    edges: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, coordinate: _Optional[str] = ..., edges: _Optional[_Iterable[float]] = ...) -> None: ...

class OutcomeMap(_message.Message):
    __slots__ = ("x", "y", "tests", "crashes")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    TESTS_FIELD_NUMBER: _ClassVar[int]
    CRASHES_FIELD_NUMBER: _ClassVar[int]
    x: MapAxis
    y: MapAxis
    tests: _containers.RepeatedScalarFieldContainer[int]
    crashes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, x: _Optional[_Union[MapAxis, _Mapping]] = ..., y: _Optional[_Union[MapAxis, _Mapping]] = ..., tests: _Optional[_Iterable[int]] = ..., crashes: _Optional[_Iterable[int]] = ...) -> None: ...

class MapOutcomesResponse(_message.Message):
    __slots__ = ("outcomes",)
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    outcomes: OutcomeMap
    def __init__(self, outcomes: _Optional[_Union[OutcomeMap, _Mapping]] = ...) -> None: ...

class ListArtifactsRequest(_message.Message):
    __slots__ = ("campaign",)
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    def __init__(self, campaign: _Optional[str] = ...) -> None: ...

class Artifact(_message.Message):
    __slots__ = ("path", "size", "version")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    path: str
    size: int
    version: str
    def __init__(self, path: _Optional[str] = ..., size: _Optional[int] = ..., version: _Optional[str] = ...) -> None: ...

class ListArtifactsResponse(_message.Message):
    __slots__ = ("artifacts",)
    ARTIFACTS_FIELD_NUMBER: _ClassVar[int]
    artifacts: _containers.RepeatedCompositeFieldContainer[Artifact]
    def __init__(self, artifacts: _Optional[_Iterable[_Union[Artifact, _Mapping]]] = ...) -> None: ...

class FetchArtifactRequest(_message.Message):
    __slots__ = ("campaign", "path")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    path: str
    def __init__(self, campaign: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class FetchArtifactResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class ExportTestsRequest(_message.Message):
    __slots__ = ("campaign", "format", "crashes")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    CRASHES_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    format: str
    crashes: bool
    def __init__(self, campaign: _Optional[str] = ..., format: _Optional[str] = ..., crashes: bool = ...) -> None: ...

class ExportTestsResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

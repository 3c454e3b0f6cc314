from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import environment_pb2 as _environment_pb2
from policyfuzz_protos.v1 import episodes_pb2 as _episodes_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_UNSPECIFIED: _ClassVar[Status]
    STATUS_QUEUED: _ClassVar[Status]
    STATUS_RUNNING: _ClassVar[Status]
    STATUS_FINISHED: _ClassVar[Status]
    STATUS_INTERRUPTED: _ClassVar[Status]
    STATUS_FAILED: _ClassVar[Status]
STATUS_UNSPECIFIED: Status
STATUS_QUEUED: Status
STATUS_RUNNING: Status
STATUS_FINISHED: Status
STATUS_INTERRUPTED: Status
STATUS_FAILED: Status

class CampaignSpec(_message.Message):
    __slots__ = ("env", "agent", "validator", "strategy", "settings", "tests", "time", "seed", "env_seed", "vary_env_seed", "batch_size", "lag", "initial_size", "workers", "keep_megabytes", "memory_gigabytes", "max_errors", "force", "accept")
    ENV_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    VALIDATOR_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    TESTS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    ENV_SEED_FIELD_NUMBER: _ClassVar[int]
    VARY_ENV_SEED_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    INITIAL_SIZE_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    KEEP_MEGABYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_GIGABYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_ERRORS_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    env: _environment_pb2.EnvironmentSpec
    agent: _episodes_pb2.PolicySpec
    validator: _episodes_pb2.PolicySpec
    strategy: str
    settings: _common_pb2.Json
    tests: int
    time: float
    seed: int
    env_seed: int
    vary_env_seed: bool
    batch_size: int
    lag: int
    initial_size: int
    workers: int
    keep_megabytes: float
    memory_gigabytes: float
    max_errors: int
    force: bool
    accept: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, env: _Optional[_Union[_environment_pb2.EnvironmentSpec, _Mapping]] = ..., agent: _Optional[_Union[_episodes_pb2.PolicySpec, _Mapping]] = ..., validator: _Optional[_Union[_episodes_pb2.PolicySpec, _Mapping]] = ..., strategy: _Optional[str] = ..., settings: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., tests: _Optional[int] = ..., time: _Optional[float] = ..., seed: _Optional[int] = ..., env_seed: _Optional[int] = ..., vary_env_seed: bool = ..., batch_size: _Optional[int] = ..., lag: _Optional[int] = ..., initial_size: _Optional[int] = ..., workers: _Optional[int] = ..., keep_megabytes: _Optional[float] = ..., memory_gigabytes: _Optional[float] = ..., max_errors: _Optional[int] = ..., force: bool = ..., accept: _Optional[_Iterable[str]] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("id", "status", "reason", "env", "strategy", "tests", "crashes", "valid", "unconfirmed", "unique_crashes", "distinct_crashes", "stopped", "invalid", "errors", "seconds", "progress", "digest", "remarks", "cautions", "broken", "least_margins", "tests_since_new_kind", "notices")
    class BrokenEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LeastMarginsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    TESTS_FIELD_NUMBER: _ClassVar[int]
    CRASHES_FIELD_NUMBER: _ClassVar[int]
    VALID_FIELD_NUMBER: _ClassVar[int]
    UNCONFIRMED_FIELD_NUMBER: _ClassVar[int]
    UNIQUE_CRASHES_FIELD_NUMBER: _ClassVar[int]
    DISTINCT_CRASHES_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    INVALID_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    REMARKS_FIELD_NUMBER: _ClassVar[int]
    CAUTIONS_FIELD_NUMBER: _ClassVar[int]
    BROKEN_FIELD_NUMBER: _ClassVar[int]
    LEAST_MARGINS_FIELD_NUMBER: _ClassVar[int]
    TESTS_SINCE_NEW_KIND_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    id: str
    status: Status
    reason: str
    env: str
    strategy: str
    tests: int
    crashes: int
    valid: int
    unconfirmed: int
    unique_crashes: int
    distinct_crashes: int
    stopped: int
    invalid: int
    errors: int
    seconds: float
    progress: float
    digest: str
    remarks: _containers.RepeatedScalarFieldContainer[str]
    cautions: _containers.RepeatedScalarFieldContainer[str]
    broken: _containers.ScalarMap[str, int]
    least_margins: _containers.ScalarMap[str, float]
    tests_since_new_kind: int
    notices: _containers.RepeatedCompositeFieldContainer[_common_pb2.Notice]
    def __init__(self, id: _Optional[str] = ..., status: _Optional[_Union[Status, str]] = ..., reason: _Optional[str] = ..., env: _Optional[str] = ..., strategy: _Optional[str] = ..., tests: _Optional[int] = ..., crashes: _Optional[int] = ..., valid: _Optional[int] = ..., unconfirmed: _Optional[int] = ..., unique_crashes: _Optional[int] = ..., distinct_crashes: _Optional[int] = ..., stopped: _Optional[int] = ..., invalid: _Optional[int] = ..., errors: _Optional[int] = ..., seconds: _Optional[float] = ..., progress: _Optional[float] = ..., digest: _Optional[str] = ..., remarks: _Optional[_Iterable[str]] = ..., cautions: _Optional[_Iterable[str]] = ..., broken: _Optional[_Mapping[str, int]] = ..., least_margins: _Optional[_Mapping[str, float]] = ..., tests_since_new_kind: _Optional[int] = ..., notices: _Optional[_Iterable[_Union[_common_pb2.Notice, _Mapping]]] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("format", "spec", "environment", "versions", "created", "status", "code")
    class VersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class CodeEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    format: int
    spec: CampaignSpec
    environment: _environment_pb2.EnvironmentInfo
    versions: _containers.ScalarMap[str, str]
    created: str
    status: Status
    code: _containers.ScalarMap[str, str]
    def __init__(self, format: _Optional[int] = ..., spec: _Optional[_Union[CampaignSpec, _Mapping]] = ..., environment: _Optional[_Union[_environment_pb2.EnvironmentInfo, _Mapping]] = ..., versions: _Optional[_Mapping[str, str]] = ..., created: _Optional[str] = ..., status: _Optional[_Union[Status, str]] = ..., code: _Optional[_Mapping[str, str]] = ...) -> None: ...

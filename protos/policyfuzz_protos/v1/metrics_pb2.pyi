from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import episodes_pb2 as _episodes_pb2
from policyfuzz_protos.v1 import spec_pb2 as _spec_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PutPolicyRequest(_message.Message):
    __slots__ = ("data", "size")
    DATA_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    size: int
    def __init__(self, data: _Optional[bytes] = ..., size: _Optional[int] = ...) -> None: ...

class PutPolicyResponse(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: str
    def __init__(self, policy: _Optional[str] = ...) -> None: ...

class GetPolicyRequest(_message.Message):
    __slots__ = ("policy",)
    POLICY_FIELD_NUMBER: _ClassVar[int]
    policy: str
    def __init__(self, policy: _Optional[str] = ...) -> None: ...

class GetPolicyResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class CreateRequest(_message.Message):
    __slots__ = ("manifest", "summary")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    manifest: _spec_pb2.Manifest
    summary: _spec_pb2.Summary
    def __init__(self, manifest: _Optional[_Union[_spec_pb2.Manifest, _Mapping]] = ..., summary: _Optional[_Union[_spec_pb2.Summary, _Mapping]] = ...) -> None: ...

class CreateResponse(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: str
    def __init__(self, lease: _Optional[str] = ...) -> None: ...

class ReopenRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class ReopenResponse(_message.Message):
    __slots__ = ("manifest", "summary", "state", "lease")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    manifest: _spec_pb2.Manifest
    summary: _spec_pb2.Summary
    state: bytes
    lease: str
    def __init__(self, manifest: _Optional[_Union[_spec_pb2.Manifest, _Mapping]] = ..., summary: _Optional[_Union[_spec_pb2.Summary, _Mapping]] = ..., state: _Optional[bytes] = ..., lease: _Optional[str] = ...) -> None: ...

class RecordRequest(_message.Message):
    __slots__ = ("id", "tests", "count", "lease")
    ID_FIELD_NUMBER: _ClassVar[int]
    TESTS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    id: str
    tests: _episodes_pb2.Tests
    count: int
    lease: str
    def __init__(self, id: _Optional[str] = ..., tests: _Optional[_Union[_episodes_pb2.Tests, _Mapping]] = ..., count: _Optional[int] = ..., lease: _Optional[str] = ...) -> None: ...

class RecordResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CommitRequest(_message.Message):
    __slots__ = ("summary", "state", "size", "lease")
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    summary: _spec_pb2.Summary
    state: bytes
    size: int
    lease: str
    def __init__(self, summary: _Optional[_Union[_spec_pb2.Summary, _Mapping]] = ..., state: _Optional[bytes] = ..., size: _Optional[int] = ..., lease: _Optional[str] = ...) -> None: ...

class CommitResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SummariseRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class SummariseResponse(_message.Message):
    __slots__ = ("summary",)
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    summary: _spec_pb2.Summary
    def __init__(self, summary: _Optional[_Union[_spec_pb2.Summary, _Mapping]] = ...) -> None: ...

class SummariseAllRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SummariseAllResponse(_message.Message):
    __slots__ = ("summaries",)
    SUMMARIES_FIELD_NUMBER: _ClassVar[int]
    summaries: _containers.RepeatedCompositeFieldContainer[_spec_pb2.Summary]
    def __init__(self, summaries: _Optional[_Iterable[_Union[_spec_pb2.Summary, _Mapping]]] = ...) -> None: ...

class ReadFilesRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class ReadFilesResponse(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: _common_pb2.FileChunk
    def __init__(self, chunk: _Optional[_Union[_common_pb2.FileChunk, _Mapping]] = ...) -> None: ...

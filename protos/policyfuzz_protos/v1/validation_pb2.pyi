from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import environment_pb2 as _environment_pb2
from policyfuzz_protos.v1 import episodes_pb2 as _episodes_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Claim(_message.Message):
    __slots__ = ("env", "validator", "cases", "extras")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _common_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
    ENV_FIELD_NUMBER: _ClassVar[int]
    VALIDATOR_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    env: _environment_pb2.EnvironmentSpec
    validator: _episodes_pb2.PolicySpec
    cases: _episodes_pb2.Cases
    extras: _containers.MessageMap[str, _common_pb2.Tensor]
    def __init__(self, env: _Optional[_Union[_environment_pb2.EnvironmentSpec, _Mapping]] = ..., validator: _Optional[_Union[_episodes_pb2.PolicySpec, _Mapping]] = ..., cases: _Optional[_Union[_episodes_pb2.Cases, _Mapping]] = ..., extras: _Optional[_Mapping[str, _common_pb2.Tensor]] = ...) -> None: ...

class Verdicts(_message.Message):
    __slots__ = ("verdicts", "extras", "errors")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _common_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    verdicts: _common_pb2.Tensor
    extras: _containers.MessageMap[str, _common_pb2.Tensor]
    errors: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, verdicts: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., extras: _Optional[_Mapping[str, _common_pb2.Tensor]] = ..., errors: _Optional[_Iterable[str]] = ...) -> None: ...

class ValidateRequest(_message.Message):
    __slots__ = ("claim",)
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    claim: Claim
    def __init__(self, claim: _Optional[_Union[Claim, _Mapping]] = ...) -> None: ...

class ValidateResponse(_message.Message):
    __slots__ = ("heartbeat", "verdicts")
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    heartbeat: _episodes_pb2.Heartbeat
    verdicts: Verdicts
    def __init__(self, heartbeat: _Optional[_Union[_episodes_pb2.Heartbeat, _Mapping]] = ..., verdicts: _Optional[_Union[Verdicts, _Mapping]] = ...) -> None: ...

from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import environment_pb2 as _environment_pb2
from policyfuzz_protos.v1 import episodes_pb2 as _episodes_pb2
from policyfuzz_protos.v1 import spec_pb2 as _spec_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FuzzerSetup(_message.Message):
    __slots__ = ("spec", "environment")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.CampaignSpec
    environment: _environment_pb2.EnvironmentInfo
    def __init__(self, spec: _Optional[_Union[_spec_pb2.CampaignSpec, _Mapping]] = ..., environment: _Optional[_Union[_environment_pb2.EnvironmentInfo, _Mapping]] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("settings", "needs")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FIELD_NUMBER: _ClassVar[int]
    settings: _common_pb2.Json
    needs: _episodes_pb2.Needs
    def __init__(self, settings: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., needs: _Optional[_Union[_episodes_pb2.Needs, _Mapping]] = ...) -> None: ...

class PlanRequest(_message.Message):
    __slots__ = ("setup",)
    SETUP_FIELD_NUMBER: _ClassVar[int]
    setup: FuzzerSetup
    def __init__(self, setup: _Optional[_Union[FuzzerSetup, _Mapping]] = ...) -> None: ...

class PlanResponse(_message.Message):
    __slots__ = ("plan",)
    PLAN_FIELD_NUMBER: _ClassVar[int]
    plan: Plan
    def __init__(self, plan: _Optional[_Union[Plan, _Mapping]] = ...) -> None: ...

class FuzzRequest(_message.Message):
    __slots__ = ("open", "ask", "judge", "tell", "save", "heartbeat", "more")
    class Open(_message.Message):
        __slots__ = ("setup", "snapshot")
        SETUP_FIELD_NUMBER: _ClassVar[int]
        SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
        setup: FuzzerSetup
        snapshot: bytes
        def __init__(self, setup: _Optional[_Union[FuzzerSetup, _Mapping]] = ..., snapshot: _Optional[bytes] = ...) -> None: ...
    class Save(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    OPEN_FIELD_NUMBER: _ClassVar[int]
    ASK_FIELD_NUMBER: _ClassVar[int]
    JUDGE_FIELD_NUMBER: _ClassVar[int]
    TELL_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    open: FuzzRequest.Open
    ask: int
    judge: _episodes_pb2.Prefixes
    tell: _episodes_pb2.Results
    save: FuzzRequest.Save
    heartbeat: _episodes_pb2.Heartbeat
    more: bool
    def __init__(self, open: _Optional[_Union[FuzzRequest.Open, _Mapping]] = ..., ask: _Optional[int] = ..., judge: _Optional[_Union[_episodes_pb2.Prefixes, _Mapping]] = ..., tell: _Optional[_Union[_episodes_pb2.Results, _Mapping]] = ..., save: _Optional[_Union[FuzzRequest.Save, _Mapping]] = ..., heartbeat: _Optional[_Union[_episodes_pb2.Heartbeat, _Mapping]] = ..., more: bool = ...) -> None: ...

class FuzzResponse(_message.Message):
    __slots__ = ("proposals", "stop", "snapshot", "remarks", "more", "cautions")
    PROPOSALS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    REMARKS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    CAUTIONS_FIELD_NUMBER: _ClassVar[int]
    proposals: _episodes_pb2.Proposals
    stop: _common_pb2.Tensor
    snapshot: bytes
    remarks: _containers.RepeatedScalarFieldContainer[str]
    more: bool
    cautions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, proposals: _Optional[_Union[_episodes_pb2.Proposals, _Mapping]] = ..., stop: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., snapshot: _Optional[bytes] = ..., remarks: _Optional[_Iterable[str]] = ..., more: bool = ..., cautions: _Optional[_Iterable[str]] = ...) -> None: ...

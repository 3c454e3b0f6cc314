from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import environment_pb2 as _environment_pb2
from policyfuzz_protos.v1 import episodes_pb2 as _episodes_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MonitorInfo(_message.Message):
    __slots__ = ("model", "env", "agent", "spaces", "threshold", "false_alarms")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    SPACES_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    FALSE_ALARMS_FIELD_NUMBER: _ClassVar[int]
    model: str
    env: str
    agent: str
    spaces: _environment_pb2.Spaces
    threshold: float
    false_alarms: float
    def __init__(self, model: _Optional[str] = ..., env: _Optional[str] = ..., agent: _Optional[str] = ..., spaces: _Optional[_Union[_environment_pb2.Spaces, _Mapping]] = ..., threshold: _Optional[float] = ..., false_alarms: _Optional[float] = ...) -> None: ...

class DescribeMonitorRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeMonitorResponse(_message.Message):
    __slots__ = ("monitor",)
    MONITOR_FIELD_NUMBER: _ClassVar[int]
    monitor: MonitorInfo
    def __init__(self, monitor: _Optional[_Union[MonitorInfo, _Mapping]] = ...) -> None: ...

class AssessRequest(_message.Message):
    __slots__ = ("start", "observe", "heartbeat")
    class Start(_message.Message):
        __slots__ = ("episodes",)
        EPISODES_FIELD_NUMBER: _ClassVar[int]
        episodes: int
        def __init__(self, episodes: _Optional[int] = ...) -> None: ...
    class Observations(_message.Message):
        __slots__ = ("rows", "observations", "actions")
        class ObservationsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: _common_pb2.Tensor
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
        ROWS_FIELD_NUMBER: _ClassVar[int]
        OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
        ACTIONS_FIELD_NUMBER: _ClassVar[int]
        rows: _common_pb2.Tensor
        observations: _containers.MessageMap[str, _common_pb2.Tensor]
        actions: _common_pb2.Tensor
        def __init__(self, rows: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., observations: _Optional[_Mapping[str, _common_pb2.Tensor]] = ..., actions: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
    START_FIELD_NUMBER: _ClassVar[int]
    OBSERVE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    start: AssessRequest.Start
    observe: AssessRequest.Observations
    heartbeat: _episodes_pb2.Heartbeat
    def __init__(self, start: _Optional[_Union[AssessRequest.Start, _Mapping]] = ..., observe: _Optional[_Union[AssessRequest.Observations, _Mapping]] = ..., heartbeat: _Optional[_Union[_episodes_pb2.Heartbeat, _Mapping]] = ...) -> None: ...

class AssessResponse(_message.Message):
    __slots__ = ("risks", "alarms")
    RISKS_FIELD_NUMBER: _ClassVar[int]
    ALARMS_FIELD_NUMBER: _ClassVar[int]
    risks: _common_pb2.Tensor
    alarms: _common_pb2.Tensor
    def __init__(self, risks: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., alarms: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

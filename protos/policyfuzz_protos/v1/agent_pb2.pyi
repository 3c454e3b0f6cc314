from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import environment_pb2 as _environment_pb2
from policyfuzz_protos.v1 import episodes_pb2 as _episodes_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class World(_message.Message):
    __slots__ = ("address", "actor", "route")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ACTOR_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    address: str
    actor: int
    route: _common_pb2.Tensor
    def __init__(self, address: _Optional[str] = ..., actor: _Optional[int] = ..., route: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class PolicyStart(_message.Message):
    __slots__ = ("policy", "spaces", "seeds", "worlds")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SPACES_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    WORLDS_FIELD_NUMBER: _ClassVar[int]
    policy: _episodes_pb2.PolicySpec
    spaces: _environment_pb2.Spaces
    seeds: _common_pb2.Tensor
    worlds: _containers.RepeatedCompositeFieldContainer[World]
    def __init__(self, policy: _Optional[_Union[_episodes_pb2.PolicySpec, _Mapping]] = ..., spaces: _Optional[_Union[_environment_pb2.Spaces, _Mapping]] = ..., seeds: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., worlds: _Optional[_Iterable[_Union[World, _Mapping]]] = ...) -> None: ...

class ActRequest(_message.Message):
    __slots__ = ("start", "observe", "end")
    class Observations(_message.Message):
        __slots__ = ("rows", "observations")
        class ObservationsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: _common_pb2.Tensor
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
        ROWS_FIELD_NUMBER: _ClassVar[int]
        OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
        rows: _common_pb2.Tensor
        observations: _containers.MessageMap[str, _common_pb2.Tensor]
        def __init__(self, rows: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., observations: _Optional[_Mapping[str, _common_pb2.Tensor]] = ...) -> None: ...
    class End(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    START_FIELD_NUMBER: _ClassVar[int]
    OBSERVE_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: PolicyStart
    observe: ActRequest.Observations
    end: ActRequest.End
    def __init__(self, start: _Optional[_Union[PolicyStart, _Mapping]] = ..., observe: _Optional[_Union[ActRequest.Observations, _Mapping]] = ..., end: _Optional[_Union[ActRequest.End, _Mapping]] = ...) -> None: ...

class ActResponse(_message.Message):
    __slots__ = ("actions",)
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    actions: _common_pb2.Tensor
    def __init__(self, actions: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

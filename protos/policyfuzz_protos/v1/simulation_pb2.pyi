from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import environment_pb2 as _environment_pb2
from policyfuzz_protos.v1 import episodes_pb2 as _episodes_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ("env",)
    ENV_FIELD_NUMBER: _ClassVar[int]
    env: _environment_pb2.EnvironmentSpec
    def __init__(self, env: _Optional[_Union[_environment_pb2.EnvironmentSpec, _Mapping]] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: _environment_pb2.EnvironmentInfo
    def __init__(self, info: _Optional[_Union[_environment_pb2.EnvironmentInfo, _Mapping]] = ...) -> None: ...

class ExamineRequest(_message.Message):
    __slots__ = ("env", "afterwards")
    ENV_FIELD_NUMBER: _ClassVar[int]
    AFTERWARDS_FIELD_NUMBER: _ClassVar[int]
    env: _environment_pb2.EnvironmentSpec
    afterwards: bool
    def __init__(self, env: _Optional[_Union[_environment_pb2.EnvironmentSpec, _Mapping]] = ..., afterwards: bool = ...) -> None: ...

class ExamineResponse(_message.Message):
    __slots__ = ("findings",)
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    findings: _containers.RepeatedCompositeFieldContainer[_environment_pb2.Finding]
    def __init__(self, findings: _Optional[_Iterable[_Union[_environment_pb2.Finding, _Mapping]]] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("env", "count", "seed")
    ENV_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    env: _environment_pb2.EnvironmentSpec
    count: int
    seed: int
    def __init__(self, env: _Optional[_Union[_environment_pb2.EnvironmentSpec, _Mapping]] = ..., count: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class SampleResponse(_message.Message):
    __slots__ = ("inputs",)
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _common_pb2.Tensor
    def __init__(self, inputs: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class PlayRequest(_message.Message):
    __slots__ = ("reset", "advance")
    class Reset(_message.Message):
        __slots__ = ("env", "cases")
        ENV_FIELD_NUMBER: _ClassVar[int]
        CASES_FIELD_NUMBER: _ClassVar[int]
        env: _environment_pb2.EnvironmentSpec
        cases: _episodes_pb2.Cases
        def __init__(self, env: _Optional[_Union[_environment_pb2.EnvironmentSpec, _Mapping]] = ..., cases: _Optional[_Union[_episodes_pb2.Cases, _Mapping]] = ...) -> None: ...
    class Advance(_message.Message):
        __slots__ = ("rows", "actions")
        ROWS_FIELD_NUMBER: _ClassVar[int]
        ACTIONS_FIELD_NUMBER: _ClassVar[int]
        rows: _common_pb2.Tensor
        actions: _common_pb2.Tensor
        def __init__(self, rows: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., actions: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
    RESET_FIELD_NUMBER: _ClassVar[int]
    ADVANCE_FIELD_NUMBER: _ClassVar[int]
    reset: PlayRequest.Reset
    advance: PlayRequest.Advance
    def __init__(self, reset: _Optional[_Union[PlayRequest.Reset, _Mapping]] = ..., advance: _Optional[_Union[PlayRequest.Advance, _Mapping]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("observations", "states", "rewards", "outcomes")
    class ObservationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _common_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    observations: _containers.MessageMap[str, _common_pb2.Tensor]
    states: _common_pb2.Tensor
    rewards: _common_pb2.Tensor
    outcomes: _common_pb2.Tensor
    def __init__(self, observations: _Optional[_Mapping[str, _common_pb2.Tensor]] = ..., states: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., rewards: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., outcomes: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class PlayResponse(_message.Message):
    __slots__ = ("step", "extras")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _common_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    step: Step
    extras: _containers.MessageMap[str, _common_pb2.Tensor]
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., extras: _Optional[_Mapping[str, _common_pb2.Tensor]] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("env", "policy", "cases", "needs", "rerun", "action_noise", "disabled", "stop_on_error")
    ENV_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FIELD_NUMBER: _ClassVar[int]
    RERUN_FIELD_NUMBER: _ClassVar[int]
    ACTION_NOISE_FIELD_NUMBER: _ClassVar[int]
    DISABLED_FIELD_NUMBER: _ClassVar[int]
    STOP_ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    env: _environment_pb2.EnvironmentSpec
    policy: _episodes_pb2.PolicySpec
    cases: _episodes_pb2.Cases
    needs: _episodes_pb2.Needs
    rerun: int
    action_noise: float
    disabled: _containers.RepeatedScalarFieldContainer[str]
    stop_on_error: bool
    def __init__(self, env: _Optional[_Union[_environment_pb2.EnvironmentSpec, _Mapping]] = ..., policy: _Optional[_Union[_episodes_pb2.PolicySpec, _Mapping]] = ..., cases: _Optional[_Union[_episodes_pb2.Cases, _Mapping]] = ..., needs: _Optional[_Union[_episodes_pb2.Needs, _Mapping]] = ..., rerun: _Optional[int] = ..., action_noise: _Optional[float] = ..., disabled: _Optional[_Iterable[str]] = ..., stop_on_error: bool = ...) -> None: ...

class RolloutRequest(_message.Message):
    __slots__ = ("job", "stop")
    JOB_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    job: Job
    stop: _common_pb2.Tensor
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., stop: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class RolloutResponse(_message.Message):
    __slots__ = ("heartbeat", "prefixes", "results")
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    heartbeat: _episodes_pb2.Heartbeat
    prefixes: _episodes_pb2.Prefixes
    results: _episodes_pb2.Results
    def __init__(self, heartbeat: _Optional[_Union[_episodes_pb2.Heartbeat, _Mapping]] = ..., prefixes: _Optional[_Union[_episodes_pb2.Prefixes, _Mapping]] = ..., results: _Optional[_Union[_episodes_pb2.Results, _Mapping]] = ...) -> None: ...

class Shots(_message.Message):
    __slots__ = ("most_per_second", "least_gap", "last_seconds")
    MOST_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    LEAST_GAP_FIELD_NUMBER: _ClassVar[int]
    LAST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    most_per_second: float
    least_gap: int
    last_seconds: float
    def __init__(self, most_per_second: _Optional[float] = ..., least_gap: _Optional[int] = ..., last_seconds: _Optional[float] = ...) -> None: ...

class FilmRequest(_message.Message):
    __slots__ = ("env", "cases", "actions", "shots")
    ENV_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    SHOTS_FIELD_NUMBER: _ClassVar[int]
    env: _environment_pb2.EnvironmentSpec
    cases: _episodes_pb2.Cases
    actions: _common_pb2.Tensor
    shots: Shots
    def __init__(self, env: _Optional[_Union[_environment_pb2.EnvironmentSpec, _Mapping]] = ..., cases: _Optional[_Union[_episodes_pb2.Cases, _Mapping]] = ..., actions: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., shots: _Optional[_Union[Shots, _Mapping]] = ...) -> None: ...

class FilmResponse(_message.Message):
    __slots__ = ("steps_per_second", "picture")
    STEPS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    PICTURE_FIELD_NUMBER: _ClassVar[int]
    steps_per_second: float
    picture: _common_pb2.Tensor
    def __init__(self, steps_per_second: _Optional[float] = ..., picture: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

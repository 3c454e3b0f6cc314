from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import environment_pb2 as _environment_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_PASS: _ClassVar[Outcome]
    OUTCOME_CRASH: _ClassVar[Outcome]
    OUTCOME_STOPPED: _ClassVar[Outcome]
    OUTCOME_INVALID: _ClassVar[Outcome]
    OUTCOME_ERROR: _ClassVar[Outcome]

class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    VERDICT_UNSPECIFIED: _ClassVar[Verdict]
    VERDICT_VALID: _ClassVar[Verdict]
    VERDICT_UNCONFIRMED: _ClassVar[Verdict]
    VERDICT_UNCHECKED: _ClassVar[Verdict]

class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PHASE_UNSPECIFIED: _ClassVar[Phase]
    PHASE_INITIAL: _ClassVar[Phase]
    PHASE_SEARCH: _ClassVar[Phase]

class Origin(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ORIGIN_UNSPECIFIED: _ClassVar[Origin]
    ORIGIN_RANDOM: _ClassVar[Origin]
    ORIGIN_PROBE: _ClassVar[Origin]
    ORIGIN_MUTANT: _ClassVar[Origin]
    ORIGIN_GENERATED: _ClassVar[Origin]

class Flag(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FLAG_UNSPECIFIED: _ClassVar[Flag]
    FLAG_UNJUDGED_END: _ClassVar[Flag]
    FLAG_INFO_KEY_SEEN: _ClassVar[Flag]
    FLAG_RAN_ALONE: _ClassVar[Flag]
    FLAG_CUT_SHORT: _ClassVar[Flag]

class Keep(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KEEP_UNSPECIFIED: _ClassVar[Keep]
    KEEP_NONE: _ClassVar[Keep]
    KEEP_CRASHES: _ClassVar[Keep]
    KEEP_ALL: _ClassVar[Keep]
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_PASS: Outcome
OUTCOME_CRASH: Outcome
OUTCOME_STOPPED: Outcome
OUTCOME_INVALID: Outcome
OUTCOME_ERROR: Outcome
VERDICT_UNSPECIFIED: Verdict
VERDICT_VALID: Verdict
VERDICT_UNCONFIRMED: Verdict
VERDICT_UNCHECKED: Verdict
PHASE_UNSPECIFIED: Phase
PHASE_INITIAL: Phase
PHASE_SEARCH: Phase
ORIGIN_UNSPECIFIED: Origin
ORIGIN_RANDOM: Origin
ORIGIN_PROBE: Origin
ORIGIN_MUTANT: Origin
ORIGIN_GENERATED: Origin
FLAG_UNSPECIFIED: Flag
FLAG_UNJUDGED_END: Flag
FLAG_INFO_KEY_SEEN: Flag
FLAG_RAN_ALONE: Flag
FLAG_CUT_SHORT: Flag
KEEP_UNSPECIFIED: Keep
KEEP_NONE: Keep
KEEP_CRASHES: Keep
KEEP_ALL: Keep

class Cases(_message.Message):
    __slots__ = ("ids", "inputs", "env_seeds")
    IDS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ENV_SEEDS_FIELD_NUMBER: _ClassVar[int]
    ids: _common_pb2.Tensor
    inputs: _common_pb2.Tensor
    env_seeds: _common_pb2.Tensor
    def __init__(self, ids: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., inputs: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., env_seeds: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class PolicySpec(_message.Message):
    __slots__ = ("policy", "source", "stochastic", "wrappers", "cautions", "notices")
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    STOCHASTIC_FIELD_NUMBER: _ClassVar[int]
    WRAPPERS_FIELD_NUMBER: _ClassVar[int]
    CAUTIONS_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    policy: str
    source: str
    stochastic: bool
    wrappers: _containers.RepeatedCompositeFieldContainer[_environment_pb2.WrapperSpec]
    cautions: _containers.RepeatedScalarFieldContainer[str]
    notices: _containers.RepeatedCompositeFieldContainer[_common_pb2.Notice]
    def __init__(self, policy: _Optional[str] = ..., source: _Optional[str] = ..., stochastic: bool = ..., wrappers: _Optional[_Iterable[_Union[_environment_pb2.WrapperSpec, _Mapping]]] = ..., cautions: _Optional[_Iterable[str]] = ..., notices: _Optional[_Iterable[_Union[_common_pb2.Notice, _Mapping]]] = ...) -> None: ...

class Trajectories(_message.Message):
    __slots__ = ("lengths", "states", "actions", "rewards", "signals")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    lengths: _common_pb2.Tensor
    states: _common_pb2.Tensor
    actions: _common_pb2.Tensor
    rewards: _common_pb2.Tensor
    signals: _common_pb2.Tensor
    def __init__(self, lengths: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., states: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., actions: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., rewards: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., signals: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class Results(_message.Message):
    __slots__ = ("outcomes", "verdicts", "steps", "returns", "final_states", "trajectory_hashes", "extras", "errors", "descriptors", "trajectories", "flags", "margins", "rule_margins")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _common_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_FIELD_NUMBER: _ClassVar[int]
    FINAL_STATES_FIELD_NUMBER: _ClassVar[int]
    TRAJECTORY_HASHES_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTORS_FIELD_NUMBER: _ClassVar[int]
    TRAJECTORIES_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    MARGINS_FIELD_NUMBER: _ClassVar[int]
    RULE_MARGINS_FIELD_NUMBER: _ClassVar[int]
    outcomes: _common_pb2.Tensor
    verdicts: _common_pb2.Tensor
    steps: _common_pb2.Tensor
    returns: _common_pb2.Tensor
    final_states: _common_pb2.Tensor
    trajectory_hashes: _common_pb2.Tensor
    extras: _containers.MessageMap[str, _common_pb2.Tensor]
    errors: _containers.RepeatedScalarFieldContainer[str]
    descriptors: _common_pb2.Tensor
    trajectories: Trajectories
    flags: _common_pb2.Tensor
    margins: _common_pb2.Tensor
    rule_margins: _common_pb2.Tensor
    def __init__(self, outcomes: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., verdicts: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., steps: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., returns: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., final_states: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., trajectory_hashes: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., extras: _Optional[_Mapping[str, _common_pb2.Tensor]] = ..., errors: _Optional[_Iterable[str]] = ..., descriptors: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., trajectories: _Optional[_Union[Trajectories, _Mapping]] = ..., flags: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., margins: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., rule_margins: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class Needs(_message.Message):
    __slots__ = ("trajectories", "descriptors", "pause_step", "signals", "seen")
    TRAJECTORIES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTORS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_STEP_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    trajectories: Keep
    descriptors: bool
    pause_step: int
    signals: bool
    seen: bool
    def __init__(self, trajectories: _Optional[_Union[Keep, str]] = ..., descriptors: bool = ..., pause_step: _Optional[int] = ..., signals: bool = ..., seen: bool = ...) -> None: ...

class Prefixes(_message.Message):
    __slots__ = ("ids", "states")
    IDS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    ids: _common_pb2.Tensor
    states: _common_pb2.Tensor
    def __init__(self, ids: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., states: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class Proposals(_message.Message):
    __slots__ = ("cases", "phases", "origins", "generations", "roots", "parents")
    CASES_FIELD_NUMBER: _ClassVar[int]
    PHASES_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    ROOTS_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    cases: Cases
    phases: _common_pb2.Tensor
    origins: _common_pb2.Tensor
    generations: _common_pb2.Tensor
    roots: _common_pb2.Tensor
    parents: _common_pb2.Tensor
    def __init__(self, cases: _Optional[_Union[Cases, _Mapping]] = ..., phases: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., origins: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., generations: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., roots: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., parents: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class Tests(_message.Message):
    __slots__ = ("proposals", "results", "seconds")
    PROPOSALS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    proposals: Proposals
    results: Results
    seconds: _common_pb2.Tensor
    def __init__(self, proposals: _Optional[_Union[Proposals, _Mapping]] = ..., results: _Optional[_Union[Results, _Mapping]] = ..., seconds: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

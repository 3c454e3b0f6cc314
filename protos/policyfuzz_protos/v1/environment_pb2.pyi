from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CoordinateKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COORDINATE_KIND_UNSPECIFIED: _ClassVar[CoordinateKind]
    COORDINATE_KIND_REAL: _ClassVar[CoordinateKind]
    COORDINATE_KIND_INTEGER: _ClassVar[CoordinateKind]
    COORDINATE_KIND_CATEGORICAL: _ClassVar[CoordinateKind]
    COORDINATE_KIND_SEED: _ClassVar[CoordinateKind]

class CoordinateRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COORDINATE_ROLE_UNSPECIFIED: _ClassVar[CoordinateRole]
    COORDINATE_ROLE_INPUT: _ClassVar[CoordinateRole]
    COORDINATE_ROLE_DISTURBANCE: _ClassVar[CoordinateRole]
    COORDINATE_ROLE_CIRCUMSTANCE: _ClassVar[CoordinateRole]

class TensorKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TENSOR_KIND_UNSPECIFIED: _ClassVar[TensorKind]
    TENSOR_KIND_BOX: _ClassVar[TensorKind]
    TENSOR_KIND_DISCRETE: _ClassVar[TensorKind]
    TENSOR_KIND_MULTI_DISCRETE: _ClassVar[TensorKind]
    TENSOR_KIND_MULTI_BINARY: _ClassVar[TensorKind]
COORDINATE_KIND_UNSPECIFIED: CoordinateKind
COORDINATE_KIND_REAL: CoordinateKind
COORDINATE_KIND_INTEGER: CoordinateKind
COORDINATE_KIND_CATEGORICAL: CoordinateKind
COORDINATE_KIND_SEED: CoordinateKind
COORDINATE_ROLE_UNSPECIFIED: CoordinateRole
COORDINATE_ROLE_INPUT: CoordinateRole
COORDINATE_ROLE_DISTURBANCE: CoordinateRole
COORDINATE_ROLE_CIRCUMSTANCE: CoordinateRole
TENSOR_KIND_UNSPECIFIED: TensorKind
TENSOR_KIND_BOX: TensorKind
TENSOR_KIND_DISCRETE: TensorKind
TENSOR_KIND_MULTI_DISCRETE: TensorKind
TENSOR_KIND_MULTI_BINARY: TensorKind

class EnvironmentSpec(_message.Message):
    __slots__ = ("name", "arguments", "horizon", "inputs", "crash", "wrappers", "descriptor", "step_timeout", "one_at_a_time", "disturbances", "signals", "requirements", "observation_names", "step_seconds", "robot", "horizon_seconds", "script", "suite")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CRASH_FIELD_NUMBER: _ClassVar[int]
    WRAPPERS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    STEP_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    ONE_AT_A_TIME_FIELD_NUMBER: _ClassVar[int]
    DISTURBANCES_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    REQUIREMENTS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_NAMES_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROBOT_FIELD_NUMBER: _ClassVar[int]
    HORIZON_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    SUITE_FIELD_NUMBER: _ClassVar[int]
    name: str
    arguments: _common_pb2.Json
    horizon: int
    inputs: _containers.RepeatedCompositeFieldContainer[InputSpec]
    crash: CrashRule
    wrappers: _containers.RepeatedCompositeFieldContainer[WrapperSpec]
    descriptor: str
    step_timeout: float
    one_at_a_time: bool
    disturbances: _containers.RepeatedCompositeFieldContainer[DisturbanceSpec]
    signals: _common_pb2.Json
    requirements: _common_pb2.Json
    observation_names: _containers.RepeatedScalarFieldContainer[str]
    step_seconds: float
    robot: _common_pb2.Json
    horizon_seconds: float
    script: _common_pb2.Json
    suite: _common_pb2.Json
    def __init__(self, name: _Optional[str] = ..., arguments: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., horizon: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[InputSpec, _Mapping]]] = ..., crash: _Optional[_Union[CrashRule, _Mapping]] = ..., wrappers: _Optional[_Iterable[_Union[WrapperSpec, _Mapping]]] = ..., descriptor: _Optional[str] = ..., step_timeout: _Optional[float] = ..., one_at_a_time: bool = ..., disturbances: _Optional[_Iterable[_Union[DisturbanceSpec, _Mapping]]] = ..., signals: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., requirements: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., observation_names: _Optional[_Iterable[str]] = ..., step_seconds: _Optional[float] = ..., robot: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., horizon_seconds: _Optional[float] = ..., script: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., suite: _Optional[_Union[_common_pb2.Json, _Mapping]] = ...) -> None: ...

class DisturbanceSpec(_message.Message):
    __slots__ = ("name", "kind", "parameters")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    parameters: _common_pb2.Json
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., parameters: _Optional[_Union[_common_pb2.Json, _Mapping]] = ...) -> None: ...

class InputSpec(_message.Message):
    __slots__ = ("name", "range", "choices", "integer", "step", "option", "argument", "attribute", "state", "log", "normal", "weights", "nominal")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    OPTION_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    NORMAL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    NOMINAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    range: _containers.RepeatedScalarFieldContainer[float]
    choices: _common_pb2.Json
    integer: bool
    step: float
    option: str
    argument: str
    attribute: str
    state: str
    log: bool
    normal: _containers.RepeatedScalarFieldContainer[float]
    weights: _containers.RepeatedScalarFieldContainer[float]
    nominal: _common_pb2.Json
    def __init__(self, name: _Optional[str] = ..., range: _Optional[_Iterable[float]] = ..., choices: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., integer: bool = ..., step: _Optional[float] = ..., option: _Optional[str] = ..., argument: _Optional[str] = ..., attribute: _Optional[str] = ..., state: _Optional[str] = ..., log: bool = ..., normal: _Optional[_Iterable[float]] = ..., weights: _Optional[_Iterable[float]] = ..., nominal: _Optional[_Union[_common_pb2.Json, _Mapping]] = ...) -> None: ...

class CrashRule(_message.Message):
    __slots__ = ("terminated", "truncated", "return_below", "last_reward_below", "info", "function", "truncated_early", "replaces_known", "terminated_is_false", "truncated_is_false")
    TERMINATED_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    RETURN_BELOW_FIELD_NUMBER: _ClassVar[int]
    LAST_REWARD_BELOW_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_EARLY_FIELD_NUMBER: _ClassVar[int]
    REPLACES_KNOWN_FIELD_NUMBER: _ClassVar[int]
    TERMINATED_IS_FALSE_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_IS_FALSE_FIELD_NUMBER: _ClassVar[int]
    terminated: bool
    truncated: bool
    return_below: float
    last_reward_below: float
    info: str
    function: str
    truncated_early: bool
    replaces_known: bool
    terminated_is_false: bool
    truncated_is_false: bool
    def __init__(self, terminated: bool = ..., truncated: bool = ..., return_below: _Optional[float] = ..., last_reward_below: _Optional[float] = ..., info: _Optional[str] = ..., function: _Optional[str] = ..., truncated_early: bool = ..., replaces_known: bool = ..., terminated_is_false: bool = ..., truncated_is_false: bool = ...) -> None: ...

class WrapperSpec(_message.Message):
    __slots__ = ("name", "arguments")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    arguments: _common_pb2.Json
    def __init__(self, name: _Optional[str] = ..., arguments: _Optional[_Union[_common_pb2.Json, _Mapping]] = ...) -> None: ...

class EnvironmentInfo(_message.Message):
    __slots__ = ("input_space", "spaces", "horizon", "state_size", "state_low", "state_high", "descriptor_size", "extras", "progress_extra", "progress_margin", "low_return", "repeatable", "parallel_episodes", "initial_size", "nominal_rate", "default_agent", "default_validator", "strategy_settings", "external", "state_names", "step_seconds", "requirements", "signals", "recorded_signals", "robot", "efficient_batch_size", "step_cost", "independent_episodes", "script", "suite")
    INPUT_SPACE_FIELD_NUMBER: _ClassVar[int]
    SPACES_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    STATE_SIZE_FIELD_NUMBER: _ClassVar[int]
    STATE_LOW_FIELD_NUMBER: _ClassVar[int]
    STATE_HIGH_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_SIZE_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_EXTRA_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_MARGIN_FIELD_NUMBER: _ClassVar[int]
    LOW_RETURN_FIELD_NUMBER: _ClassVar[int]
    REPEATABLE_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_EPISODES_FIELD_NUMBER: _ClassVar[int]
    INITIAL_SIZE_FIELD_NUMBER: _ClassVar[int]
    NOMINAL_RATE_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_AGENT_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_VALIDATOR_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_FIELD_NUMBER: _ClassVar[int]
    STATE_NAMES_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUIREMENTS_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    RECORDED_SIGNALS_FIELD_NUMBER: _ClassVar[int]
    ROBOT_FIELD_NUMBER: _ClassVar[int]
    EFFICIENT_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    STEP_COST_FIELD_NUMBER: _ClassVar[int]
    INDEPENDENT_EPISODES_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    SUITE_FIELD_NUMBER: _ClassVar[int]
    input_space: InputSpace
    spaces: Spaces
    horizon: int
    state_size: int
    state_low: _containers.RepeatedScalarFieldContainer[float]
    state_high: _containers.RepeatedScalarFieldContainer[float]
    descriptor_size: int
    extras: _containers.RepeatedScalarFieldContainer[str]
    progress_extra: str
    progress_margin: float
    low_return: float
    repeatable: bool
    parallel_episodes: int
    initial_size: int
    nominal_rate: float
    default_agent: str
    default_validator: str
    strategy_settings: _common_pb2.Json
    external: bool
    state_names: _containers.RepeatedScalarFieldContainer[str]
    step_seconds: float
    requirements: _common_pb2.Json
    signals: _common_pb2.Json
    recorded_signals: _containers.RepeatedScalarFieldContainer[str]
    robot: RobotInfo
    efficient_batch_size: int
    step_cost: float
    independent_episodes: bool
    script: ScriptInfo
    suite: _common_pb2.Json
    def __init__(self, input_space: _Optional[_Union[InputSpace, _Mapping]] = ..., spaces: _Optional[_Union[Spaces, _Mapping]] = ..., horizon: _Optional[int] = ..., state_size: _Optional[int] = ..., state_low: _Optional[_Iterable[float]] = ..., state_high: _Optional[_Iterable[float]] = ..., descriptor_size: _Optional[int] = ..., extras: _Optional[_Iterable[str]] = ..., progress_extra: _Optional[str] = ..., progress_margin: _Optional[float] = ..., low_return: _Optional[float] = ..., repeatable: bool = ..., parallel_episodes: _Optional[int] = ..., initial_size: _Optional[int] = ..., nominal_rate: _Optional[float] = ..., default_agent: _Optional[str] = ..., default_validator: _Optional[str] = ..., strategy_settings: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., external: bool = ..., state_names: _Optional[_Iterable[str]] = ..., step_seconds: _Optional[float] = ..., requirements: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., signals: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., recorded_signals: _Optional[_Iterable[str]] = ..., robot: _Optional[_Union[RobotInfo, _Mapping]] = ..., efficient_batch_size: _Optional[int] = ..., step_cost: _Optional[float] = ..., independent_episodes: bool = ..., script: _Optional[_Union[ScriptInfo, _Mapping]] = ..., suite: _Optional[_Union[_common_pb2.Json, _Mapping]] = ...) -> None: ...

class ScriptInfo(_message.Message):
    __slots__ = ("files", "actor_file")
    FILES_FIELD_NUMBER: _ClassVar[int]
    ACTOR_FILE_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedScalarFieldContainer[str]
    actor_file: str
    def __init__(self, files: _Optional[_Iterable[str]] = ..., actor_file: _Optional[str] = ...) -> None: ...

class Finding(_message.Message):
    __slots__ = ("name", "passed", "detail", "infrastructure", "caution", "notice")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PASSED_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    INFRASTRUCTURE_FIELD_NUMBER: _ClassVar[int]
    CAUTION_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    name: str
    passed: bool
    detail: str
    infrastructure: bool
    caution: bool
    notice: _common_pb2.Notice
    def __init__(self, name: _Optional[str] = ..., passed: bool = ..., detail: _Optional[str] = ..., infrastructure: bool = ..., caution: bool = ..., notice: _Optional[_Union[_common_pb2.Notice, _Mapping]] = ...) -> None: ...

class InputSpace(_message.Message):
    __slots__ = ("coordinates", "cyclic")
    COORDINATES_FIELD_NUMBER: _ClassVar[int]
    CYCLIC_FIELD_NUMBER: _ClassVar[int]
    coordinates: _containers.RepeatedCompositeFieldContainer[Coordinate]
    cyclic: bool
    def __init__(self, coordinates: _Optional[_Iterable[_Union[Coordinate, _Mapping]]] = ..., cyclic: bool = ...) -> None: ...

class Coordinate(_message.Message):
    __slots__ = ("name", "kind", "low", "high", "step", "uniform_step", "frozen", "labels", "log", "normal", "weights", "nominal", "role", "unit")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    UNIFORM_STEP_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    NORMAL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    NOMINAL_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: CoordinateKind
    low: float
    high: float
    step: float
    uniform_step: bool
    frozen: bool
    labels: _containers.RepeatedScalarFieldContainer[str]
    log: bool
    normal: _containers.RepeatedScalarFieldContainer[float]
    weights: _containers.RepeatedScalarFieldContainer[float]
    nominal: float
    role: CoordinateRole
    unit: str
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[CoordinateKind, str]] = ..., low: _Optional[float] = ..., high: _Optional[float] = ..., step: _Optional[float] = ..., uniform_step: bool = ..., frozen: bool = ..., labels: _Optional[_Iterable[str]] = ..., log: bool = ..., normal: _Optional[_Iterable[float]] = ..., weights: _Optional[_Iterable[float]] = ..., nominal: _Optional[float] = ..., role: _Optional[_Union[CoordinateRole, str]] = ..., unit: _Optional[str] = ...) -> None: ...

class Spaces(_message.Message):
    __slots__ = ("observations", "action", "action_mask")
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    ACTION_MASK_FIELD_NUMBER: _ClassVar[int]
    observations: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    action: TensorSpec
    action_mask: bool
    def __init__(self, observations: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., action: _Optional[_Union[TensorSpec, _Mapping]] = ..., action_mask: bool = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "kind", "dtype", "shape", "low", "high")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: TensorKind
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    low: _containers.RepeatedScalarFieldContainer[float]
    high: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[TensorKind, str]] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., low: _Optional[_Iterable[float]] = ..., high: _Optional[_Iterable[float]] = ...) -> None: ...

class RobotInfo(_message.Message):
    __slots__ = ("joints", "joint_ids", "actuator_ids", "depths", "term_sizes", "decimation", "timestep", "fallen_height", "is_flat", "task", "endings", "motion_steps", "trunk_bodies", "torque_limits", "continuous_torques")
    JOINTS_FIELD_NUMBER: _ClassVar[int]
    JOINT_IDS_FIELD_NUMBER: _ClassVar[int]
    ACTUATOR_IDS_FIELD_NUMBER: _ClassVar[int]
    DEPTHS_FIELD_NUMBER: _ClassVar[int]
    TERM_SIZES_FIELD_NUMBER: _ClassVar[int]
    DECIMATION_FIELD_NUMBER: _ClassVar[int]
    TIMESTEP_FIELD_NUMBER: _ClassVar[int]
    FALLEN_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    IS_FLAT_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    MOTION_STEPS_FIELD_NUMBER: _ClassVar[int]
    TRUNK_BODIES_FIELD_NUMBER: _ClassVar[int]
    TORQUE_LIMITS_FIELD_NUMBER: _ClassVar[int]
    CONTINUOUS_TORQUES_FIELD_NUMBER: _ClassVar[int]
    joints: _containers.RepeatedScalarFieldContainer[str]
    joint_ids: _containers.RepeatedScalarFieldContainer[int]
    actuator_ids: _containers.RepeatedScalarFieldContainer[int]
    depths: _containers.RepeatedScalarFieldContainer[int]
    term_sizes: _containers.RepeatedScalarFieldContainer[int]
    decimation: int
    timestep: float
    fallen_height: float
    is_flat: bool
    task: str
    endings: _containers.RepeatedScalarFieldContainer[str]
    motion_steps: int
    trunk_bodies: _containers.RepeatedScalarFieldContainer[str]
    torque_limits: _containers.RepeatedScalarFieldContainer[float]
    continuous_torques: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, joints: _Optional[_Iterable[str]] = ..., joint_ids: _Optional[_Iterable[int]] = ..., actuator_ids: _Optional[_Iterable[int]] = ..., depths: _Optional[_Iterable[int]] = ..., term_sizes: _Optional[_Iterable[int]] = ..., decimation: _Optional[int] = ..., timestep: _Optional[float] = ..., fallen_height: _Optional[float] = ..., is_flat: bool = ..., task: _Optional[str] = ..., endings: _Optional[_Iterable[str]] = ..., motion_steps: _Optional[int] = ..., trunk_bodies: _Optional[_Iterable[str]] = ..., torque_limits: _Optional[_Iterable[float]] = ..., continuous_torques: _Optional[_Iterable[float]] = ...) -> None: ...

from policyfuzz_protos.v1 import common_pb2 as _common_pb2
from policyfuzz_protos.v1 import episodes_pb2 as _episodes_pb2
from policyfuzz_protos.v1 import environment_pb2 as _environment_pb2
from policyfuzz_protos.v1 import spec_pb2 as _spec_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JobSpec(_message.Message):
    __slots__ = ("estimate", "replay", "triage", "replay_mode", "regress", "study", "report", "repair", "train_monitor", "evaluate_monitor", "envelope", "compare", "signoff", "workers")
    ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    TRIAGE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_MODE_FIELD_NUMBER: _ClassVar[int]
    REGRESS_FIELD_NUMBER: _ClassVar[int]
    STUDY_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    REPAIR_FIELD_NUMBER: _ClassVar[int]
    TRAIN_MONITOR_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_MONITOR_FIELD_NUMBER: _ClassVar[int]
    ENVELOPE_FIELD_NUMBER: _ClassVar[int]
    COMPARE_FIELD_NUMBER: _ClassVar[int]
    SIGNOFF_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    estimate: EstimateSpec
    replay: ReplaySpec
    triage: TriageSpec
    replay_mode: ExampleSpec
    regress: RegressSpec
    study: StudySpec
    report: ReportSpec
    repair: RepairSpec
    train_monitor: MonitorTrainingSpec
    evaluate_monitor: MonitorEvaluationSpec
    envelope: EnvelopeSpec
    compare: CompareSpec
    signoff: SignoffSpec
    workers: int
    def __init__(self, estimate: _Optional[_Union[EstimateSpec, _Mapping]] = ..., replay: _Optional[_Union[ReplaySpec, _Mapping]] = ..., triage: _Optional[_Union[TriageSpec, _Mapping]] = ..., replay_mode: _Optional[_Union[ExampleSpec, _Mapping]] = ..., regress: _Optional[_Union[RegressSpec, _Mapping]] = ..., study: _Optional[_Union[StudySpec, _Mapping]] = ..., report: _Optional[_Union[ReportSpec, _Mapping]] = ..., repair: _Optional[_Union[RepairSpec, _Mapping]] = ..., train_monitor: _Optional[_Union[MonitorTrainingSpec, _Mapping]] = ..., evaluate_monitor: _Optional[_Union[MonitorEvaluationSpec, _Mapping]] = ..., envelope: _Optional[_Union[EnvelopeSpec, _Mapping]] = ..., compare: _Optional[_Union[CompareSpec, _Mapping]] = ..., signoff: _Optional[_Union[SignoffSpec, _Mapping]] = ..., workers: _Optional[int] = ...) -> None: ...

class EstimateSpec(_message.Message):
    __slots__ = ("spec", "fix_env_seed", "campaign", "out", "junit", "options")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FIX_ENV_SEED_FIELD_NUMBER: _ClassVar[int]
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    JUNIT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.CampaignSpec
    fix_env_seed: bool
    campaign: str
    out: str
    junit: str
    options: EstimateOptions
    def __init__(self, spec: _Optional[_Union[_spec_pb2.CampaignSpec, _Mapping]] = ..., fix_env_seed: bool = ..., campaign: _Optional[str] = ..., out: _Optional[str] = ..., junit: _Optional[str] = ..., options: _Optional[_Union[EstimateOptions, _Mapping]] = ...) -> None: ...

class EstimateOptions(_message.Message):
    __slots__ = ("method", "at_most", "tests", "seed", "accept")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    AT_MOST_FIELD_NUMBER: _ClassVar[int]
    TESTS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    method: str
    at_most: float
    tests: int
    seed: int
    accept: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, method: _Optional[str] = ..., at_most: _Optional[float] = ..., tests: _Optional[int] = ..., seed: _Optional[int] = ..., accept: _Optional[_Iterable[str]] = ...) -> None: ...

class EnvelopeSpec(_message.Message):
    __slots__ = ("spec", "fix_env_seed", "campaign", "out", "options")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FIX_ENV_SEED_FIELD_NUMBER: _ClassVar[int]
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.CampaignSpec
    fix_env_seed: bool
    campaign: str
    out: str
    options: EnvelopeOptions
    def __init__(self, spec: _Optional[_Union[_spec_pb2.CampaignSpec, _Mapping]] = ..., fix_env_seed: bool = ..., campaign: _Optional[str] = ..., out: _Optional[str] = ..., options: _Optional[_Union[EnvelopeOptions, _Mapping]] = ...) -> None: ...

class EnvelopeOptions(_message.Message):
    __slots__ = ("tolerate", "tests", "seed", "accept")
    TOLERATE_FIELD_NUMBER: _ClassVar[int]
    TESTS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    tolerate: float
    tests: int
    seed: int
    accept: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tolerate: _Optional[float] = ..., tests: _Optional[int] = ..., seed: _Optional[int] = ..., accept: _Optional[_Iterable[str]] = ...) -> None: ...

class CompareSpec(_message.Message):
    __slots__ = ("spec", "agents", "fix_env_seed", "out", "names", "envs")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    FIX_ENV_SEED_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    ENVS_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.CampaignSpec
    agents: _containers.RepeatedCompositeFieldContainer[_episodes_pb2.PolicySpec]
    fix_env_seed: bool
    out: str
    names: _containers.RepeatedScalarFieldContainer[str]
    envs: _containers.RepeatedCompositeFieldContainer[_environment_pb2.EnvironmentSpec]
    def __init__(self, spec: _Optional[_Union[_spec_pb2.CampaignSpec, _Mapping]] = ..., agents: _Optional[_Iterable[_Union[_episodes_pb2.PolicySpec, _Mapping]]] = ..., fix_env_seed: bool = ..., out: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., envs: _Optional[_Iterable[_Union[_environment_pb2.EnvironmentSpec, _Mapping]]] = ...) -> None: ...

class SignoffSpec(_message.Message):
    __slots__ = ("spec", "fix_env_seed", "campaign", "out", "junit", "options")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FIX_ENV_SEED_FIELD_NUMBER: _ClassVar[int]
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    JUNIT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.CampaignSpec
    fix_env_seed: bool
    campaign: str
    out: str
    junit: str
    options: SignoffOptions
    def __init__(self, spec: _Optional[_Union[_spec_pb2.CampaignSpec, _Mapping]] = ..., fix_env_seed: bool = ..., campaign: _Optional[str] = ..., out: _Optional[str] = ..., junit: _Optional[str] = ..., options: _Optional[_Union[SignoffOptions, _Mapping]] = ...) -> None: ...

class SignoffOptions(_message.Message):
    __slots__ = ("at_most", "tolerate", "tests", "time", "accept", "fail_on")
    AT_MOST_FIELD_NUMBER: _ClassVar[int]
    TOLERATE_FIELD_NUMBER: _ClassVar[int]
    TESTS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    FAIL_ON_FIELD_NUMBER: _ClassVar[int]
    at_most: float
    tolerate: float
    tests: int
    time: float
    accept: _containers.RepeatedScalarFieldContainer[str]
    fail_on: str
    def __init__(self, at_most: _Optional[float] = ..., tolerate: _Optional[float] = ..., tests: _Optional[int] = ..., time: _Optional[float] = ..., accept: _Optional[_Iterable[str]] = ..., fail_on: _Optional[str] = ...) -> None: ...

class ReplaySpec(_message.Message):
    __slots__ = ("campaign", "ids", "every_crash", "reruns", "video", "plot", "signals")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    EVERY_CRASH_FIELD_NUMBER: _ClassVar[int]
    RERUNS_FIELD_NUMBER: _ClassVar[int]
    VIDEO_FIELD_NUMBER: _ClassVar[int]
    PLOT_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    ids: _containers.RepeatedScalarFieldContainer[int]
    every_crash: bool
    reruns: int
    video: str
    plot: str
    signals: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, campaign: _Optional[str] = ..., ids: _Optional[_Iterable[int]] = ..., every_crash: bool = ..., reruns: _Optional[int] = ..., video: _Optional[str] = ..., plot: _Optional[str] = ..., signals: _Optional[_Iterable[str]] = ...) -> None: ...

class TriageSpec(_message.Message):
    __slots__ = ("campaign", "options")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    options: TriageOptions
    def __init__(self, campaign: _Optional[str] = ..., options: _Optional[_Union[TriageOptions, _Mapping]] = ...) -> None: ...

class TriageOptions(_message.Message):
    __slots__ = ("seed", "cases", "reruns", "noise", "nominal", "search_tests")
    SEED_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    RERUNS_FIELD_NUMBER: _ClassVar[int]
    NOISE_FIELD_NUMBER: _ClassVar[int]
    NOMINAL_FIELD_NUMBER: _ClassVar[int]
    SEARCH_TESTS_FIELD_NUMBER: _ClassVar[int]
    seed: int
    cases: int
    reruns: int
    noise: float
    nominal: _common_pb2.Json
    search_tests: int
    def __init__(self, seed: _Optional[int] = ..., cases: _Optional[int] = ..., reruns: _Optional[int] = ..., noise: _Optional[float] = ..., nominal: _Optional[_Union[_common_pb2.Json, _Mapping]] = ..., search_tests: _Optional[int] = ...) -> None: ...

class ExampleSpec(_message.Message):
    __slots__ = ("campaign", "mode", "video", "plot")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    VIDEO_FIELD_NUMBER: _ClassVar[int]
    PLOT_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    mode: int
    video: str
    plot: str
    def __init__(self, campaign: _Optional[str] = ..., mode: _Optional[int] = ..., video: _Optional[str] = ..., plot: _Optional[str] = ...) -> None: ...

class RegressSpec(_message.Message):
    __slots__ = ("campaign", "agent", "stated", "options", "junit", "env")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    STATED_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    JUNIT_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    agent: _episodes_pb2.PolicySpec
    stated: _containers.RepeatedScalarFieldContainer[str]
    options: RegressOptions
    junit: str
    env: _environment_pb2.EnvironmentSpec
    def __init__(self, campaign: _Optional[str] = ..., agent: _Optional[_Union[_episodes_pb2.PolicySpec, _Mapping]] = ..., stated: _Optional[_Iterable[str]] = ..., options: _Optional[_Union[RegressOptions, _Mapping]] = ..., junit: _Optional[str] = ..., env: _Optional[_Union[_environment_pb2.EnvironmentSpec, _Mapping]] = ...) -> None: ...

class RegressOptions(_message.Message):
    __slots__ = ("seed", "cases", "crashes", "passes", "alpha", "strict", "env_seed", "margin", "accept")
    SEED_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    CRASHES_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    STRICT_FIELD_NUMBER: _ClassVar[int]
    ENV_SEED_FIELD_NUMBER: _ClassVar[int]
    MARGIN_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    seed: int
    cases: int
    crashes: int
    passes: int
    alpha: float
    strict: bool
    env_seed: str
    margin: float
    accept: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, seed: _Optional[int] = ..., cases: _Optional[int] = ..., crashes: _Optional[int] = ..., passes: _Optional[int] = ..., alpha: _Optional[float] = ..., strict: bool = ..., env_seed: _Optional[str] = ..., margin: _Optional[float] = ..., accept: _Optional[_Iterable[str]] = ...) -> None: ...

class StudySpec(_message.Message):
    __slots__ = ("spec", "strategies", "repeats", "folder", "server")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    STRATEGIES_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    spec: _spec_pb2.CampaignSpec
    strategies: _containers.RepeatedScalarFieldContainer[str]
    repeats: int
    folder: str
    server: str
    def __init__(self, spec: _Optional[_Union[_spec_pb2.CampaignSpec, _Mapping]] = ..., strategies: _Optional[_Iterable[str]] = ..., repeats: _Optional[int] = ..., folder: _Optional[str] = ..., server: _Optional[str] = ...) -> None: ...

class ReportSpec(_message.Message):
    __slots__ = ("folders", "out", "exact")
    FOLDERS_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    folders: _containers.RepeatedScalarFieldContainer[str]
    out: str
    exact: bool
    def __init__(self, folders: _Optional[_Iterable[str]] = ..., out: _Optional[str] = ..., exact: bool = ...) -> None: ...

class RepairSpec(_message.Message):
    __slots__ = ("campaign", "out", "options")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    out: str
    options: RepairOptions
    def __init__(self, campaign: _Optional[str] = ..., out: _Optional[str] = ..., options: _Optional[_Union[RepairOptions, _Mapping]] = ...) -> None: ...

class RepairOptions(_message.Message):
    __slots__ = ("method", "episodes", "updates", "held_out", "fuzz_tests", "control", "seed")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    HELD_OUT_FIELD_NUMBER: _ClassVar[int]
    FUZZ_TESTS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    method: str
    episodes: int
    updates: int
    held_out: int
    fuzz_tests: int
    control: bool
    seed: int
    def __init__(self, method: _Optional[str] = ..., episodes: _Optional[int] = ..., updates: _Optional[int] = ..., held_out: _Optional[int] = ..., fuzz_tests: _Optional[int] = ..., control: bool = ..., seed: _Optional[int] = ...) -> None: ...

class MonitorTrainingSpec(_message.Message):
    __slots__ = ("campaign", "out", "options")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    out: str
    options: TrainingOptions
    def __init__(self, campaign: _Optional[str] = ..., out: _Optional[str] = ..., options: _Optional[_Union[TrainingOptions, _Mapping]] = ...) -> None: ...

class TrainingOptions(_message.Message):
    __slots__ = ("episodes", "model", "strategy", "matrix", "lead", "false_alarms", "epochs", "batch_size", "learning_rate", "seed")
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    LEAD_FIELD_NUMBER: _ClassVar[int]
    FALSE_ALARMS_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    episodes: int
    model: str
    strategy: str
    matrix: bool
    lead: int
    false_alarms: float
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    def __init__(self, episodes: _Optional[int] = ..., model: _Optional[str] = ..., strategy: _Optional[str] = ..., matrix: bool = ..., lead: _Optional[int] = ..., false_alarms: _Optional[float] = ..., epochs: _Optional[int] = ..., batch_size: _Optional[int] = ..., learning_rate: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class MonitorEvaluationSpec(_message.Message):
    __slots__ = ("campaign", "monitors", "options")
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    MONITORS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    monitors: _containers.RepeatedScalarFieldContainer[str]
    options: EvaluationOptions
    def __init__(self, campaign: _Optional[str] = ..., monitors: _Optional[_Iterable[str]] = ..., options: _Optional[_Union[EvaluationOptions, _Mapping]] = ...) -> None: ...

class EvaluationOptions(_message.Message):
    __slots__ = ("episodes",)
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    episodes: int
    def __init__(self, episodes: _Optional[int] = ...) -> None: ...

class JobSummary(_message.Message):
    __slots__ = ("id", "kind", "status", "reason", "error", "created", "progress", "campaign")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    id: str
    kind: str
    status: _spec_pb2.Status
    reason: str
    error: str
    created: str
    progress: JobProgress
    campaign: str
    def __init__(self, id: _Optional[str] = ..., kind: _Optional[str] = ..., status: _Optional[_Union[_spec_pb2.Status, str]] = ..., reason: _Optional[str] = ..., error: _Optional[str] = ..., created: _Optional[str] = ..., progress: _Optional[_Union[JobProgress, _Mapping]] = ..., campaign: _Optional[str] = ...) -> None: ...

class JobProgress(_message.Message):
    __slots__ = ("stage", "share", "seconds_left", "campaign")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    stage: str
    share: float
    seconds_left: float
    campaign: _spec_pb2.Summary
    def __init__(self, stage: _Optional[str] = ..., share: _Optional[float] = ..., seconds_left: _Optional[float] = ..., campaign: _Optional[_Union[_spec_pb2.Summary, _Mapping]] = ...) -> None: ...

class UploadFilesRequest(_message.Message):
    __slots__ = ("chunk", "last")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    chunk: _common_pb2.FileChunk
    last: bool
    def __init__(self, chunk: _Optional[_Union[_common_pb2.FileChunk, _Mapping]] = ..., last: bool = ...) -> None: ...

class UploadFilesResponse(_message.Message):
    __slots__ = ("input",)
    INPUT_FIELD_NUMBER: _ClassVar[int]
    input: str
    def __init__(self, input: _Optional[str] = ...) -> None: ...

class ReadManifestRequest(_message.Message):
    __slots__ = ("campaign",)
    CAMPAIGN_FIELD_NUMBER: _ClassVar[int]
    campaign: str
    def __init__(self, campaign: _Optional[str] = ...) -> None: ...

class ReadManifestResponse(_message.Message):
    __slots__ = ("manifest",)
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    manifest: _spec_pb2.Manifest
    def __init__(self, manifest: _Optional[_Union[_spec_pb2.Manifest, _Mapping]] = ...) -> None: ...

class SubmitJobRequest(_message.Message):
    __slots__ = ("spec", "id")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    spec: JobSpec
    id: str
    def __init__(self, spec: _Optional[_Union[JobSpec, _Mapping]] = ..., id: _Optional[str] = ...) -> None: ...

class SubmitJobResponse(_message.Message):
    __slots__ = ("summary",)
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    summary: JobSummary
    def __init__(self, summary: _Optional[_Union[JobSummary, _Mapping]] = ...) -> None: ...

class ResumeJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class ResumeJobResponse(_message.Message):
    __slots__ = ("summary",)
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    summary: JobSummary
    def __init__(self, summary: _Optional[_Union[JobSummary, _Mapping]] = ...) -> None: ...

class WatchJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class WatchJobResponse(_message.Message):
    __slots__ = ("summary",)
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    summary: JobSummary
    def __init__(self, summary: _Optional[_Union[JobSummary, _Mapping]] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class CancelJobResponse(_message.Message):
    __slots__ = ("summary",)
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    summary: JobSummary
    def __init__(self, summary: _Optional[_Union[JobSummary, _Mapping]] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("summaries",)
    SUMMARIES_FIELD_NUMBER: _ClassVar[int]
    summaries: _containers.RepeatedCompositeFieldContainer[JobSummary]
    def __init__(self, summaries: _Optional[_Iterable[_Union[JobSummary, _Mapping]]] = ...) -> None: ...

class FetchResultRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class FetchResultResponse(_message.Message):
    __slots__ = ("result",)
    RESULT_FIELD_NUMBER: _ClassVar[int]
    result: _common_pb2.Json
    def __init__(self, result: _Optional[_Union[_common_pb2.Json, _Mapping]] = ...) -> None: ...

class FetchFilesRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class FetchFilesResponse(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: _common_pb2.FileChunk
    def __init__(self, chunk: _Optional[_Union[_common_pb2.FileChunk, _Mapping]] = ...) -> None: ...

"""Notices about what the conversion of a policy found, or had to assume."""

from policyfuzz_services.domain.notices.notice import NoticeKind

NAME_STATISTICS = (
    "name the right file with --statistics, or write `--statistics none` if it needs none"
)
_NAME_STATISTICS = f"To settle it, {NAME_STATISTICS}."
_STATE_RESCALING = "Set the policy's `rescale_actions` to true or false in a campaign file."

STATISTICS_MISSING = NoticeKind(
    "statistics-missing",
    "blocks-gate",
    "A model shows signs of VecNormalize, but no statistics were found",
    "{policy} shows signs of training under VecNormalize, but runs on raw observations, since its "
    "statistics were not found.",
    _NAME_STATISTICS,
)
STATISTICS_GUESSED = NoticeKind(
    "statistics-guessed",
    "blocks-gate",
    "Nothing shows that the statistics in use are the policy's own",
    "{policy} runs with the statistics in {file}, though nothing shows that they are its own.",
    _NAME_STATISTICS,
)
STATISTICS_UNUSED = NoticeKind(
    "statistics-unused",
    "blocks-gate",
    "Statistics lie beside a policy that runs without them",
    "{policy} runs on raw observations, though normalisation statistics lie beside it ({files}), "
    "since {reason}.",
    _NAME_STATISTICS,
)
STATISTICS_UNRECORDED = NoticeKind(
    "statistics-unrecorded",
    "information",
    "A checkpoint does not record whether its observations were normalised",
    "{policy} does not record whether it was trained under VecNormalize. Nothing suggests that it "
    "was, so it runs on raw observations.",
)
HUB_OFFLINE = NoticeKind(
    "hub-offline",
    "blocks-gate",
    "The Hub could not be asked for a policy's statistics or settings",
    "The Hub is offline, so it is unknown whether {policy} has {files}; any statistics or settings "
    "in them are not used.",
    "Run it once with a connection, and without HF_HUB_OFFLINE.",
)
ACTIVATION_GUESSED = NoticeKind(
    "activation-guessed",
    "blocks-gate",
    "An rsl_rl checkpoint has no record of its activation",
    "{policy} does not record its activation, so it is taken to be ELU with no tanh at the end.",
    "State the policy's `activation` in a campaign file.",
)
TANH_NOT_RESCALED = NoticeKind(
    "tanh-not-rescaled",
    "blocks-gate",
    "A network ends in tanh, but the environment's actions have other bounds",
    "{policy} ends in tanh, so its actions lie in [-1, 1], and they are not rescaled to the "
    "environment's [{low:g}, {high:g}].",
    _STATE_RESCALING,
)
ACTION_BOUNDS_DIFFER = NoticeKind(
    "action-bounds-differ",
    "blocks-gate",
    "A policy was trained with other action bounds than the environment has",
    "{policy} was trained with the action bounds {trained}, but the environment has {given}.",
    "In a campaign file, declare the wrapper that it was trained with, such as "
    "gymnasium.wrappers:RescaleAction, or set the policy's `rescale_actions` to true or false.",
)
WRAPPERS_MISSING = NoticeKind(
    "wrappers-missing",
    "blocks-gate",
    "The set-up lacks wrappers that a live model was trained with",
    "{policy} was trained with the wrappers {wrappers}, which the set-up lacks.",
    "Pass them as `wrappers=[...]`, innermost first, or pass "
    "`agent={{'source': model, 'wrappers': []}}` if it needs none.",
)
WRAPPERS_LOST = NoticeKind(
    "wrappers-lost",
    "blocks-gate",
    "A live model was trained with wrappers that cannot be carried over",
    "{policy} was trained with {wrappers}, which cannot be carried over.",
    "Do what they did to observations and actions in `wrappers=[...]`, if anything, and pass "
    "`agent={{'source': model, 'wrappers': []}}`.",
)
ENV_KWARGS_MISSING = NoticeKind(
    "env-kwargs-missing",
    "blocks-gate",
    "The environment is not given arguments that RL Zoo recorded",
    "The {role} was trained with the env_kwargs {arguments}, which {env!r} is not given.",
    "{step}",
)
ENV_KWARGS_OVERRIDDEN = NoticeKind(
    "env-kwargs-overridden",
    "caution",
    "The campaign sets or varies an argument that RL Zoo recorded",
    "The {role} was trained with the env_kwargs {key}={trained}, but the campaign {change}.",
)
ENV_KWARGS_ADDED = NoticeKind(
    "env-kwargs-added",
    "caution",
    "The validator was trained without the agent's `env_kwargs`",
    "The validator was trained without the agent's env_kwargs {keys}, but runs with them.",
)
ENVIRONMENT_RETIRED = NoticeKind(
    "environment-retired",
    "caution",
    "The agent runs on the successor of the environment of its training",
    "The agent was trained on {trained}, which is retired, so the results are those of its "
    "successor {successor}, which may differ.",
    "Name an environment with --env to settle that.",
)
VALIDATOR_IN_DOUBT = NoticeKind(
    "validator-in-doubt",
    "caution",
    "A doubt about the validator, which cannot change how often the agent fails",
    "The validator may be set up wrongly, and then confirms too few failures. {doubt}",
    "{step}",
)
RECORD_CONTRADICTED = NoticeKind(
    "record-contradicted",
    "blocks-gate",
    "The set-up contradicts a policy's `agent.yaml` or ONNX metadata",
    "{record} has {key} {recorded}, but {setting} is {given}.",
    "Correct {setting}; if the difference is meant, list {key} under the policy's `ignore`.",
)
RECORD_UNUSED = NoticeKind(
    "record-unused",
    "blocks-gate",
    "A policy's files record something that policyfuzz cannot use",
    "{record} has {keys}, which policyfuzz cannot use, and which may change how the policy acts.",
    "If the set-up is right without, list {keys} under the policy's `ignore` in a campaign file.",
)
RECORD_APPLIED = NoticeKind(
    "record-applied",
    "information",
    "Settings were taken from a policy's `agent.yaml` or ONNX metadata",
    "{record} gives {settings}.",
)
RECORD_NOT_CHECKED = NoticeKind(
    "record-not-checked",
    "caution",
    "ONNX metadata describes a robot, but the environment is not `robot`",
    "{record} describes a robot's joints or observation, which is left to the environment {env}.",
)
OBSERVATION_GUESSED = NoticeKind(
    "observation-guessed",
    "blocks-gate",
    "ONNX metadata names the observation's terms, but leaves something open",
    "{record} gives the terms {terms}, but not {missing}.",
    "State robot.observation in the campaign file.",
)
HISTORY_INPUT_GUESSED = NoticeKind(
    "history-input-guessed",
    "blocks-gate",
    "Only their sizes show what the two inputs of an ONNX graph take",
    "{policy} is given the newest observation as {newest}, and {frames} as {history}.",
    "If it was trained so, state the policy's `onnx: {{inputs: {{{history}: observation}}}}`.",
)
GROUP_UNUSED = NoticeKind(
    "group-unused",
    "blocks-gate",
    "No input of a policy takes one of the robot's observation groups",
    "No input of {policy} takes {groups} of robot.observation_groups.",
    "List {groups} in the policy's `inputs`; or, if it needs none, under its `ignore`.",
)
MOTION_DIFFERS = NoticeKind(
    "motion-differs",
    "blocks-gate",
    "A tracking policy holds another motion than the set-up follows",
    "{policy} holds a motion that may not be the one it is made to follow: {difference}.",
    "Test it in a campaign of its own, without robot.motion.file; if the other motion is meant, "
    "list `motion` under the policy's `ignore`.",
)
RUNS_UNCONVERTED = NoticeKind(
    "runs-unconverted",
    "information",
    "A TorchScript policy runs in torch, one episode at a time",
    "{policy} runs unconverted, since {reason}. That is slower, needs --trust-code wherever it "
    "runs again, and rules out a server.",
)

"""Notices about an environment's declarations, its requirements, and how its episodes ended."""

from policyfuzz_services.domain.notices.notice import NoticeKind

UNJUDGED_ENDING = NoticeKind(
    "unjudged-ending",
    "blocks-pass",
    "Episodes terminated, and nothing says whether that is a failure",
    "{episodes:,} of the episodes terminated and count as passes, since the crash rule does not "
    "cover that ending.",
    "Under env.crash, add `terminated: true` if it is a failure, such as a fall, or "
    "`terminated: false` if it is fine.",
)
EARLIER_CRASH_RULE = NoticeKind(
    "earlier-crash-rule",
    "blocks-pass",
    "A crash rule that an earlier release stored lets possible failures pass",
    "{episodes:,} of the episodes ended in what may be a failure and count as passes, since the "
    "stored crash rule replaces the environment's own.",
    "Run it anew from its campaign file.",
)
CUT_SHORT = NoticeKind(
    "cut-short",
    "blocks-pass",
    "Episodes were truncated before the horizon, and count as passes",
    "{episodes:,} of the episodes were truncated before the horizon of {horizon:,} steps, after "
    "{mean_steps:,} on average, and count as passes.",
    "If that is the environment's own time limit, set env.horizon to it. Otherwise add "
    "`truncated_early: true` under env.crash if it is a failure, or `false` if it is fine.",
)
HORIZON_NOT_REACHED = NoticeKind(
    "horizon-not-reached",
    "blocks-pass",
    "The environment's own time limit is shorter than the horizon",
    "The horizon of {horizon:,} steps has no effect, since {env!r} ends each episode itself after "
    "{limit:,}.",
    "Lift its own time limit, or set env.horizon to {limit}.",
)
CRASH_RULE_UNMET = NoticeKind(
    "crash-rule-unmet",
    "blocks-pass",
    "Nothing shows that the crash rule can be met",
    "No episode met the crash rule, not even under random actions, so nothing shows that it can "
    "be met.",
    "Check env.crash, and widen an input until an episode meets it.",
)
NEVER_TERMINATED = NoticeKind(
    "never-terminated",
    "caution",
    "Only the requirements have made any episode fail",
    "No episode terminated, not even under random actions, so only the requirements judge them.",
)
INFO_KEY_UNSEEN = NoticeKind(
    "info-key-unseen",
    "blocks-pass",
    "No step's info had the key that the crash rule names",
    "No step's info had the key {key!r}, which the crash rule names. It may be set on a crash "
    "alone; if it is not, the rule cannot be met.",
    "Check its spelling, and have every step's info hold it, also when it is false.",
)
STEP_TIME_ASSUMED = NoticeKind(
    "step-time-assumed",
    "blocks-gate",
    "Times in seconds rest on the environment's frame rate",
    "The environment does not say how long a step takes, so times assume its frame rate of "
    "{steps_per_second:g} steps a second.",
    "Declare env.step_seconds.",
)
DISTURBANCE_TOO_LATE = NoticeKind(
    "disturbance-too-late",
    "blocks-pass",
    "A disturbance often starts after the horizon",
    "The disturbance {disturbance!r} starts as late as step {latest:,}, but episodes end after "
    "{horizon:,} steps, so {share:%} of random cases never meet it.",
    "End the range of its `at` before the horizon, less any gaps, or lengthen env.horizon.",
)
EVENTS_OVERLAP = NoticeKind(
    "events-overlap",
    "caution",
    "The events of a sequence can add up",
    "An event of {disturbance!r} can come so soon after the one before that they act as one larger "
    "event, while a case's severity is that of its largest single event.",
)
FIXED_GENERATOR = NoticeKind(
    "fixed-generator",
    "blocks-pass",
    "A random generator of the environment ignores the seed",
    "The environment's generator {generator!r} gives every episode the same random numbers, so "
    "their effect goes untested.",
    "Seed it in reset(), or use self.np_random.",
)
STALE_FIRST_OBSERVATION = NoticeKind(
    "stale-first-observation",
    "blocks-gate",
    "The first observation does not show an input that later ones do",
    "Observations show the input {input!r} from the first step on, but the one from reset() does "
    "not, so the agent's first action rests on an old value.",
    "Have reset() read the attribute, or take the value as an option of reset.",
)
ACTORS_UNCHECKED = NoticeKind(
    "actors-unchecked",
    "caution",
    "It is unknown whether episodes left actors in a CARLA server",
    "It is unknown whether any actors were left: a new client has loaded the town again.",
)
PLUGIN_SETTING_UNCONFIRMED = NoticeKind(
    "plugin-setting-unconfirmed",
    "blocks-gate",
    "Nothing shows that a plug-in applies a crash rule or wrappers",
    "Only the plug-in {env!r} can apply env.{key}; nothing shows that it does.",
    "Remove env.{key}, or accept this notice if the plug-in does apply it.",
)
SETUP_UNEXAMINED = NoticeKind(
    "setup-unexamined",
    "blocks-pass",
    "The environment broke while its declarations were tested",
    "The environment broke under random actions, so its declarations are untested. {error}",
    "Mend it, so that it takes any action of its action space.",
)
SETUP_REFUTED = NoticeKind(
    "setup-refuted",
    "blocks-gate",
    "The work went on although a declaration is known to be wrong",
    "{detail}",
    "Correct that in the campaign file.",
)


REQUIREMENT_UNTESTED = NoticeKind(
    "requirement-untested",
    "blocks-pass",
    "No episode could have broken a requirement, or a part of one",
    "No episode put {subject} to the test: its condition never held, or its window lies beyond "
    "their end.",
    "Make it arise within the horizon, or remove it.",
)
REQUIREMENT_OPEN = NoticeKind(
    "requirement-open",
    "blocks-pass",
    "Too many episodes ended before a requirement was decided",
    "{open:,} of the episodes count as passes, but ended before {subject} was met or broken; "
    "only {breakable:,} could have broken it.",
    "Lengthen env.horizon, or shorten the window, so that it ends within the episode.",
)
REQUIREMENT_SELDOM_TESTED = NoticeKind(
    "requirement-seldom-tested",
    "caution",
    "Most episodes did not put a requirement to the test",
    "Only {tested:,} of {episodes:,} episodes put {subject} to the test, so a low failure rate "
    "says little about how often it holds when it applies.",
)
WINDOW_CUT = NoticeKind(
    "window-cut",
    "caution",
    "A requirement's window is judged only up to the horizon",
    "A window of the requirement {requirement!r} reaches to step {last:,}, but is judged only up "
    "to the horizon of {horizon:,} steps.",
)
BROKEN_UNDISTURBED = NoticeKind(
    "broken-undisturbed",
    "caution",
    "The agent breaks a requirement with no disturbance",
    "Undisturbed, the agent breaks {requirement!r} in {broken} of {cases} random cases{margins}.",
)

SLOPE_UNSEEN = NoticeKind(
    "slope-unseen",
    "blocks-pass",
    "Outside a robot, the agent feels a slope but does not observe it",
    "The slope {name!r} tilts gravity. This environment measures its angles and speeds against the "
    "ground, so the agent feels the slope but does not see it, as an IMU would.",
    "If the real agent also senses its attitude against the ground, accept slope-unseen.",
)

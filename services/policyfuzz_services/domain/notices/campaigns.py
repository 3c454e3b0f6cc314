"""Notices about a campaign's set-up, its search, its random cases and its report."""

from policyfuzz_services.domain.notices.notice import NoticeKind

PREFLIGHT_SKIPPED = NoticeKind(
    "preflight-skipped",
    "blocks-pass",
    "`--force` skipped the preflight",
    "The preflight was skipped (force), so nothing shows that the set-up is right.",
    "Leave out force; policyfuzz check shows what the preflight objects to.",
)
UNCONFIRMED_SETTING = NoticeKind(
    "unconfirmed-setting",
    "blocks-gate",
    "The campaign file still lists a guess of `init`",
    "{key} is a guess: {guess}",
    "Check it, and then delete {key} under `unconfirmed` in the campaign file.",
)
SUITE_UNCHANGED = NoticeKind(
    "suite",
    "information",
    "The version of the suite that a result was measured under",
    "The suite is {suite}, unchanged; it leaves out {left_out} of its entries here. Results "
    "compare if they have these conditions: {conditions}.",
)
SUITE_CHANGED = NoticeKind(
    "suite-changed",
    "caution",
    "A result was measured under a changed suite",
    "The suite is {suite} with changes: {changes}. So the result is no standard one, and compares "
    "only with those that have these conditions: {conditions}.",
)
RANGES_TOO_HARSH = NoticeKind(
    "ranges-too-harsh",
    "caution",
    "Nearly all random cases fail, though undisturbed ones do not",
    "The {role} fails on {failures} of {cases} random cases, though not undisturbed.",
    "Milder ranges would show its limits.",
)
ALWAYS_FAILS = NoticeKind(
    "always-fails",
    "blocks-pass",
    "The agent fails nearly always, even undisturbed",
    "{finding}",
    "If the agent should do better, compare the set-up with that of its training.",
)
NOTHING_VARIES = NoticeKind(
    "nothing-varies",
    "blocks-pass",
    "All of a robot's episodes are the same",
    "Nothing varies, so all episodes are the same.",
    "Give a range to a command, a start or a disturbance.",
)
RAN_ALONE = NoticeKind(
    "ran-alone",
    "information",
    "Episodes ran one at a time",
    "Episodes ran one at a time, which is slower, since they share state in a process.",
)
TEST_ERROR = NoticeKind(
    "test-error",
    "blocks-pass",
    "A test ended in an error",
    "{error}",
    "Mend its cause, since errors may hide failures.",
)
SEARCH_NOT_GUIDED = NoticeKind(
    "search-not-guided",
    "caution",
    "The campaign ended in its random initial phase",
    "The campaign ended before {strategy} left its initial phase (initial_size {initial_size}), "
    "so no test was guided by it.",
)
SEARCH_WEAKENED = NoticeKind(
    "search-weakened", "caution", "The strategy could not work as designed", "{text}"
)
SEARCH_REMARK = NoticeKind("search-remark", "information", "A strategy's own figures", "{text}")
SEARCH_EXHAUSTED = NoticeKind(
    "search-exhausted",
    "caution",
    "The strategy had nothing left to try",
    "{strategy} has nothing left to try, so it ended within its budget.",
)
UNCONFIRMED_CRASHES = NoticeKind(
    "unconfirmed-crashes",
    "caution",
    "The validator fails on some of the agent's crashes too",
    "The validator does not succeed on {unconfirmed:,} of the agent's {crashes:,} crashes, so "
    "those are not counted as unique.",
)
STATES_NOT_KEPT = NoticeKind(
    "states-not-kept",
    "information",
    "Later crashes kept their actions, but not their states",
    "Later crashes were stored with their actions but without their states, since those had "
    "reached {megabytes:g} MiB (keep_megabytes).",
)
CAMPAIGN_STOPPED = NoticeKind(
    "campaign-stopped", "caution", "Why a campaign stopped short of its budget", "{cause}"
)
RESUMED_WITH_CHANGES = NoticeKind(
    "resumed-with-changes",
    "blocks-pass",
    "A campaign went on under other code or libraries than it began with",
    "The campaign began with another version of {changed}, so its earlier tests may no longer "
    "hold.",
    "Run it anew, in another folder.",
)
STALE_CAMPAIGN = NoticeKind(
    "stale-campaign",
    "blocks-pass",
    "A stored campaign ran with other code or libraries than those of today",
    "Since the campaign ran, this has changed: {changed}. Its tests may no longer hold.",
    "Run it anew from its campaign file.",
)
STALE_AGENT = NoticeKind(
    "stale-agent",
    "blocks-gate",
    "A stored campaign's agent is Python code that has changed since",
    "The campaign's agent is Python code, and since it ran, this has changed: {changed}. So it "
    "may no longer be the agent that was tested.",
    "Restore that code, and give the new agent a file of its own.",
)
CAMPAIGN_UNFINISHED = NoticeKind(
    "campaign-unfinished",
    "caution",
    "A report shows a campaign that has not finished",
    "The campaign has not finished ({status}), and has spent {progress:%} of its budget. This is "
    "what it had stored by its last checkpoint.",
)
ERRORS_IN_SEARCH = NoticeKind(
    "errors-in-search",
    "caution",
    "How many tests of a report ended in an error",
    "{errors:,} of the tests ended in an error, and may hide crashes.",
)
OTHER_CODE = NoticeKind(
    "other-code",
    "caution",
    "A report joins results that were measured with different code or libraries",
    "The {result} was measured with other code or libraries than the search.",
)
NO_VALIDATOR = NoticeKind(
    "no-validator",
    "caution",
    "Nothing shows that the crashes could be avoided",
    "With no validator, some crashes may be ones that no agent could avoid.",
)
COUNTS_ARE_NO_RATE = NoticeKind(
    "counts-are-no-rate",
    "caution",
    "A report has a search, and no estimate",
    "These counts rate the search, and do not say how often the agent fails.",
    "The estimate command measures that.",
)
WEAK_COMPARISON = NoticeKind(
    "weak-comparison", "caution", "What limits a comparison of strategies or campaigns", "{text}"
)
DAMAGED_RESULT = NoticeKind(
    "damaged-result", "caution", "A stored result cannot be read, and is left out", "{cause}"
)


INIT_CHOICE = NoticeKind(
    "init-choice", "information", "A choice of `init` that cannot make a verdict wrong", "{text}"
)


FEW_CASES = NoticeKind(
    "few-cases",
    "caution",
    "The space has fewer cases than were asked for",
    "The number of different cases is only {cases:,}, and none is counted twice.",
)
IDENTICAL_EPISODES = NoticeKind(
    "identical-episodes",
    "blocks-pass",
    "The evidence suffices only if identical episodes are counted more than once",
    "Among {cases:,} cases the number of different episodes is only {episodes:,}, which is too "
    "few, since identical episodes count once.",
    "Give a range to an input or a disturbance that changes the episodes.",
)
ONE_ENV_SEED = NoticeKind(
    "one-env-seed",
    "blocks-pass",
    "Every case had the same environment seed",
    "Every case has the environment seed {seed}, so this holds for that seed alone.",
    "Run the campaign file with --env-seed vary, which draws a new one for each.",
)
CASES_REFUSED = NoticeKind(
    "cases-refused",
    "caution",
    "The environment refused some cases",
    "The environment refused {refused:,} of the cases, and the result says nothing of those.",
)

HELD_OUT_ONE_SEED = NoticeKind(
    "held-out-one-seed",
    "caution",
    "A repair, a triage or a monitor was measured on one environment seed",
    "Every held-out case has the campaign's environment seed {seed}, so the figures hold for that "
    "seed alone.",
    "For other seeds, run the campaign with --env-seed vary.",
)

EARLIER_REQUIREMENTS = NoticeKind(
    "earlier-requirements",
    "blocks-pass",
    "A stored campaign of a robot has the laxer default requirements of an earlier release",
    "This campaign has an earlier release's {requirements}, which let a robot pass that cannot be "
    "steered or that shakes one joint.",
    "Run it anew from its campaign file.",
)

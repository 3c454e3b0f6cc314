"""Notices about an estimate of the failure rate."""

from policyfuzz_services.domain.notices.notice import NoticeKind

FEW_EPISODES = NoticeKind(
    "few-episodes",
    "caution",
    "Most cases gave an episode that another case gave too",
    "Among {tests:,} cases the number of different episodes is only {episodes:,}, and the upper "
    "bound counts each once.",
)
SUBSET_ASSUMPTION = NoticeKind(
    "subset-assumption",
    "blocks-pass",
    "Only subset simulation puts the rate below the limit",
    "Only subset simulation puts the rate below the limit, and it assumes that a falling margin "
    "leads to every failure. Without that assumption the rate may be as high as {bound:%}.",
    "Run at least {needed:,} random cases: give estimate that many --tests and --method "
    "monte-carlo, or signoff five times as many.",
)
IMPORTANCE_ASSUMPTION = NoticeKind(
    "importance-assumption",
    "blocks-pass",
    "The rate is below the limit only if the learned risk overlooks no region of failures",
    "The rate is estimated to be below the limit, but few tests went to the cases that seem safe. "
    "If failures hide among those, it may be as high as {bound:%}.",
    "Give estimate at least {needed:,} --tests, or signoff five times as many.",
)
IMPORTANCE_USED = NoticeKind(
    "importance-used",
    "information",
    "The rate comes from importance sampling",
    "Most tests went to the cases with a high learned risk, and the interval assumes that no "
    "region of failures has gone unseen.",
)
RISK_NOT_USED = NoticeKind(
    "risk-not-used",
    "information",
    "Sampling by a learned risk would not have paid, so the rate comes from plain random cases",
    "The rate comes from plain random cases. Another {tests:,} tests went where failures seemed "
    "likeliest, {finding}.",
)
SUBSET_UNRELIABLE = NoticeKind(
    "subset-unreliable",
    "caution",
    "Subset simulation gave no estimate, and the random cases met too few failures for one",
    "The estimate is not reliable: subset simulation gave none, since {reason}. The interval is "
    "that of the random cases alone.",
)
CRASH_RULE_LEFT_OUT = NoticeKind(
    "crash-rule-left-out",
    "caution",
    "Subset simulation estimated only the requirements",
    "The rate is that of the requirements. The crash rule has no margin, and no episode met it "
    "while they held; the random cases bound its own rate only by {bound:%}.",
)
SUBSET_NOT_NEEDED = NoticeKind(
    "subset-not-needed",
    "information",
    "Subset simulation gave no estimate, but random cases did",
    "Subset simulation gave no estimate, since {reason}; random cases sufficed.",
)
SUBSET_USED = NoticeKind(
    "subset-used",
    "information",
    "The rate comes from subset simulation",
    "Subset simulation counts the failures that a falling margin leads to. For any others, the "
    "random cases bound the rate by {bound:%}.",
)
CHECKS_TOO_RARE = NoticeKind(
    "checks-too-rare",
    "information",
    "Some requirements fail too rarely for a rate of their own",
    "Too rare to estimate beside the rest, and within the interval: {checks}.",
)
TESTS_POOLED = NoticeKind(
    "tests-pooled",
    "information",
    "A sign-off's estimate counts random cases that its earlier stages ran",
    "Of the random cases, {tests:,} are those that the search and the triage drew.",
)

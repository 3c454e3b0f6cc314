"""A triage in sentences, the same for the terminal and the report."""

from policyfuzz_services.domain.jobs.triage import Mode, Share, Triage, Trigger
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import counted, listed, number

_NAMED = 5
_NEARLY_ALWAYS = 0.9


def percent(rate: float) -> str:
    return f"{100 * rate:.0f}%" if rate >= 0.1 else f"{100 * rate:.2g}%"


def measured(share: Share) -> str:
    """A rate with its counts and its interval."""
    if not share.of:
        return "not measured"
    low, high = share.interval
    counts = f"{share.count:,} of {share.of:,}"
    return f"{percent(share.rate)} ({counts}; {percent(low)} to {percent(high)})"


def with_commands(triage: Triage, campaign: str, names_code: bool) -> Triage:
    """`campaign` is how a command names it, as typed."""
    trust = " --trust-code" * names_code
    modes = [
        mode.replace(replay=f"policyfuzz triage {campaign} --replay {mode.number}{trust}")
        for mode in triage.modes
    ]
    return triage.replace(modes=modes, campaign_arguments=campaign)


def summary(triage: Triage) -> list[str]:
    if not triage.modes:
        return [f"Among {counted(triage.tests, 'test')} there is no crash."]
    ranked = ", the one most worth fixing first" * (len(triage.modes) > 1)
    crashes = counted(triage.unique_crashes + triage.shared_crashes, "unique crash")
    sentences = [f"{counted(len(triage.modes), 'failure mode')} in {crashes}{ranked}."]
    if left := triage.unexplained:
        sentences.append(
            f"The rules leave {percent(left.rate)} of the crashes unexplained "
            f"({left.count:,} of {left.of:,})."
        )
    sentences.append(
        f"The base rate, of crashes on fresh random cases, is {measured(triage.base)}."
    )
    if triage.grouped < triage.unique_crashes:
        sentences.append(f"The modes' counts are estimated from {triage.grouped:,} of the crashes.")
    return sentences


def heading(mode: Mode) -> str:
    return f"Mode {mode.number}{' (shared)' * mode.shared}: {sentence(mode)}"


def sentence(mode: Mode) -> str:
    example = mode.example
    fails = f"It {_failure(mode)}"
    if trigger := mode.confirmed:
        cause = f"{fails}{_how_often(trigger)} when {trigger.rule.in_words()}"
    else:
        cause = f"{fails}, and no cause was found"
    too = "; the validator does not succeed either" * mode.shared
    return f"{cause}{too}; mildest example: {example.brief or example.text}."


def _failure(mode: Mode) -> str:
    return (
        f"breaks {mode.requirement}" if mode.requirement else "falls" if mode.falls else "crashes"
    )


def _how_often(trigger: Trigger) -> str:
    rate = trigger.same_mode.rate
    return f" in {percent(rate)} of cases" if rate < _NEARLY_ALWAYS else ""


def failure_text(mode: Mode) -> str:
    return _failure(mode) + " (shared with the validator)" * mode.shared


def rule_text(mode: Mode) -> str:
    return mode.confirmed.text if mode.confirmed else "no rule over the inputs found"


def facts(mode: Mode, triage: Triage) -> dict[str, str]:
    traits = [
        f"{t.label} at {number(t.mean)} (ordinarily {number(t.ordinary)})" for t in mode.traits
    ]
    frequency = f"about {percent(mode.rate)} of random cases end this way"
    if not mode.rate:
        frequency = f"none of {counted(mode.base.of, 'random case')} ends this way"
    found = {
        "Crashes": f"{mode.unique_crashes:,} unique, {mode.distinct_crashes:,} distinct; "
        + frequency,
        "Ending": f"typically at step {mode.steps:,}" + f", with {listed(traits)}" * bool(traits),
    }
    if broken := mode.example.broken:
        found["Broken"] = f"{listed(broken)}, in the example"
    if not (trigger := mode.confirmed):
        doubted = mode.trigger and f"{mode.trigger.text} (not confirmed on fresh cases)"
        found["Rule"] = doubted or rule_text(mode)
    else:
        against = percent(mode.base.rate)
        if trigger.elsewhere:
            against = f"{measured(trigger.elsewhere)} outside the rules"
        breadth = percent(trigger.breadth.rate)
        if not trigger.breadth.count:
            breadth = f"none of {trigger.breadth.of:,}"
        found |= {
            "Rule": f"holds for {percent(trigger.covers.rate)} of these crashes and {breadth}"
            f"{' of' * bool(trigger.breadth.count)} random inputs",
            "Any crash": f"{measured(trigger.crashes)} on fresh cases under the rule, against a "
            f"base rate of {percent(triage.base.rate)}",
            "This mode": f"{measured(trigger.same_mode)} under the rule, against {against}",
        }
    sturdy = mode.sturdiness
    return found | {
        "Sturdiness": f"{percent(sturdy.rate)} ({sturdy.count:,} of {counted(sturdy.of, 'rerun')} "
        f"with action noise of {triage.noise:g} still crash)",
        "Example": f"{mode.example.text} ({mode.example.verdict})",
        "Shrunk": _shrunk(mode) if triage.nominal else f"no; it is test {mode.example.test}",
        "Replay": mode.replay,
    }


def _shrunk(mode: Mode) -> str:
    example = mode.example
    left = example.off_nominal
    if not left:
        return f"from test {example.test} to the nominal input itself"
    names = listed(left) if len(left) <= _NAMED else counted(len(left), "coordinate")
    return (
        f"from test {example.test}, which was off the nominal input in "
        f"{counted(example.off_nominal_before, 'coordinate')}; this is off in {names}"
    )


def closing(triage: Triage) -> list[str]:
    return [f"The nominal input: {triage.nominal}."] * bool(triage.nominal) + notice_text.lines(
        triage.notices
    )

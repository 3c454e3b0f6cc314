"""A triage in sentences, the same for the terminal and the report."""

from scipy.stats import binomtest

from policyfuzz_services.domain.jobs.triage import Mode, Share, Triage
from policyfuzz_services.reporting.phrases import counted, listed, number

_NAMED = 5


def percent(rate: float) -> str:
    return f"{100 * rate:.0f}%" if rate >= 0.1 else f"{100 * rate:.2g}%"


def _interval(share: Share) -> tuple[float, float]:
    """Clopper and Pearson's, at 95%."""
    low, high = binomtest(share.count, share.of).proportion_ci()
    return low, high


def measured(share: Share) -> str:
    """A rate with its counts and its interval."""
    if not share.of:
        return "not measured"
    low, high = _interval(share)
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
        return [f"Among {counted(triage.tests, 'test')} there is no crash that counts."]
    ranked = ", the one most worth fixing first" * (len(triage.modes) > 1)
    sentences = [
        f"{counted(len(triage.modes), 'failure mode')} in "
        f"{counted(triage.unique_crashes, 'unique crash')}{ranked}.",
        f"The base rate, of crashes on fresh random cases, is {measured(triage.base)}.",
    ]
    if triage.grouped < triage.unique_crashes:
        sentences.append(f"The modes' counts are estimated from {triage.grouped:,} of the crashes.")
    return sentences


def heading(mode: Mode) -> str:
    return f"Mode {mode.number}: {rule_text(mode)}"


def rule_text(mode: Mode) -> str:
    if not mode.trigger:
        return "no rule over the inputs found"
    # Mutants resemble each other, so a rule may only describe where the search happened to be.
    fresh = mode.trigger.same_mode
    if fresh.of and _interval(fresh)[0] > mode.base.rate:
        return mode.trigger.text
    return f"{mode.trigger.text} (not confirmed on fresh cases)"


def facts(mode: Mode, triage: Triage) -> dict[str, str]:
    traits = [
        f"{t.label} at {number(t.mean)} (ordinarily {number(t.ordinary)})" for t in mode.traits
    ]
    found = {
        "Crashes": f"{mode.unique_crashes:,} unique, {mode.distinct_crashes:,} distinct; "
        f"about {percent(mode.rate)} of random cases end this way",
        "Ending": f"typically at step {mode.steps:,}, with {listed(traits)}",
    }
    if broken := mode.example.broken:
        found["Broken"] = f"{listed(broken)}, in the example"
    if trigger := mode.trigger:
        breadth = percent(trigger.breadth.rate)
        if not trigger.breadth.count:
            breadth = f"none of {trigger.breadth.of:,}"
        found |= {
            "Rule": f"holds for {percent(trigger.covers.rate)} of these crashes and {breadth}"
            f"{' of' * bool(trigger.breadth.count)} random inputs",
            "Any crash": f"{measured(trigger.crashes)} on fresh cases under the rule, against a "
            f"base rate of {percent(triage.base.rate)}",
            "This mode": f"{measured(trigger.same_mode)} under the rule, against "
            f"{percent(mode.base.rate)}",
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
    return [f"The nominal input: {triage.nominal}."] * bool(triage.nominal) + triage.remark_lines()

"""What episodes show about the requirements themselves."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from policyfuzz_services.domain.margins import BROKEN_AT, UNBOUNDED, margin_name
from policyfuzz_services.domain.records import Results
from policyfuzz_services.domain.summary import Finding

_BROKEN, _JUDGED, _AT_ZERO = "broken ", "judged ", "at zero "
_IS_STRICT = re.compile(r"[<>](?!=)|\bnot\b")
_COMPARES = re.compile(r"[<>]")


def requirement_evidence(results: Results) -> Counter[str]:
    evidence, prefix = Counter[str](), margin_name("")
    if BROKEN_AT in results.extras:
        for key, margins in results.extras.items():
            if key.startswith(prefix):
                name = key.removeprefix(prefix)
                evidence[_BROKEN + name] = int((margins < 0).sum())
                evidence[_JUDGED + name] = int((margins < UNBOUNDED).sum())
                evidence[_AT_ZERO + name] = int((margins == 0).sum())
    return evidence


def broken_counts(requirements: Mapping[str, str], evidence: Mapping[str, int]) -> dict[str, int]:
    return {name: evidence.get(_BROKEN + name, 0) for name in requirements}


def requirement_cautions(
    requirements: Mapping[str, str], evidence: Mapping[str, int]
) -> Iterator[Finding]:
    for name, formula in requirements.items():
        detail = ""
        if (count := evidence.get(_AT_ZERO + name)) and _IS_STRICT.search(formula):
            detail = (
                f"In {count:,} of the episodes the margin of {name!r} was exactly 0, which counts "
                "as met, also for < and >; if that is a failure, move the bound a little."
            )
        # A formula with no comparison of sizes has no finite margin to give.
        elif evidence.get("complete") and not evidence.get(_JUDGED + name):
            detail = (
                f"No episode put the requirement {name!r} to the test: its condition never held, "
                "or its window lies beyond their end."
            ) * bool(_COMPARES.search(formula))
        if detail:
            yield Finding(name=f"margin of {name}", passed=True, caution=True, detail=detail)


def undisturbed_finding(name: str, results: Results, implausible_rate: float) -> Finding:
    """`results` are those of random cases on which no disturbance acted."""
    margins = results.extras[margin_name(name)][results.complete]
    broken, least = int((margins < 0).sum()), float(np.min(margins, initial=UNBOUNDED))
    passed, cases = (
        not broken or broken < implausible_rate * len(margins),
        f"{len(margins)} random cases",
    )
    if not broken:
        margin = f"; its least margin is {least:.3g}" * (least < UNBOUNDED)
        detail = f"Undisturbed, the agent meets {name!r} in all of {cases}{margin}."
    else:
        margin = f", with margins down to {least:.3g}" * (least > -UNBOUNDED)
        advice = "" if passed else ", which leaves nothing to search for; check its formula"
        detail = f"Undisturbed, the agent breaks {name!r} in {broken} of {cases}{margin}{advice}."
    return Finding(
        name=f"requirement {name}", passed=passed, caution=passed and broken > 0, detail=detail
    )

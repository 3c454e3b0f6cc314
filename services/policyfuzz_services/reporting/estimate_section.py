"""The failure rate as a section of a campaign's report."""

from policyfuzz_services.domain.jobs.estimate import Estimate, FailureRate
from policyfuzz_services.reporting import estimate_text
from policyfuzz_services.reporting.page import Section
from policyfuzz_services.reporting.phrases import listed
from policyfuzz_services.reporting.tables import Table


def estimate_section(found: Estimate) -> Section:
    each: dict[str, Estimate | FailureRate] = {"anything": found, **found.rates}
    rates = Table(
        "rates",
        "Rates under the declared distributions",
        ["What fails", "Rate (%)", "At least (%)", "At most (%)"],
        [
            [name, 100 * own.rate if own.reliable else float("nan"), 100 * own.low, 100 * own.high]
            for name, own in each.items()
        ],
        "The bounds are those of a 95% interval.",
    )
    likeliest = Table(
        "likeliest",
        "The likeliest failing cases",
        ["Breaks", "Case"],
        [[listed(case.broken), case.text] for case in found.likeliest],
        "Of the failures seen, those nearest to the middle of the distributions.",
    )
    text = " ".join(estimate_text.summary(found))
    return Section(
        "Failure rate",
        [text, rates if len(found.rates) > 1 else None, likeliest if found.likeliest else None],
    )

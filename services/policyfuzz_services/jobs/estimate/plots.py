"""The strata of importance sampling, drawn with Matplotlib."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from policyfuzz_services.jobs.estimate.models import Stratum
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.canvas import BLUE, GREY, ORANGE
from policyfuzz_services.reporting.page import Plot

_BAR_WIDTH = 0.28


@canvas.plot_style()
def plot_strata(strata: list[Stratum]) -> Plot:
    """Returns a figure of each stratum's share of the cases, of the tests and of the failures."""
    figure = canvas.new_figure(3.2)
    axes, places = figure.add_subplot(), np.arange(len(strata))
    series: list[tuple[str, str, list[float]]] = [
        ("random cases", GREY, [stratum.share for stratum in strata]),
        ("tests", BLUE, [stratum.tests for stratum in strata]),
        ("the failure rate", ORANGE, [stratum.rate for stratum in strata]),
    ]
    for offset, (name, colour, amounts) in enumerate(series, -1):
        shares = np.divide(amounts, sum(amounts) or 1)
        bars = axes.bar(places + offset * _BAR_WIDTH, shares, _BAR_WIDTH, color=colour)
        bars.set_label(f"share of {name}")
    axes.bar_label(bars, [f"{stratum.failures or ''}" for stratum in strata], fontsize=8)
    axes.set_xticks(places, [f"{round(100 * stratum.share, 1):g}%" for stratum in strata])
    axes.set_xlabel("strata, from the safest to the riskiest, with their share of random cases")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside upper center", ncols=len(series))
    caption = (
        "The learned risk sorts random cases into strata. A number above a bar counts the failing "
        "tests there. If much of the failure rate lies on the left, the risk was hard to learn, "
        "and the rate rests on few failures."
    )
    return canvas.embed_figure(figure, "Where the failures lie", caption)

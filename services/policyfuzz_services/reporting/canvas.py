"""What all plots share: one style, the strategies' colours, and embedding in the page."""

import base64
import io
import itertools
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from policyfuzz_services.jobs.study.models import BASELINE
from policyfuzz_services.reporting.page import Plot
from policyfuzz_services.reporting.phrases import printable

WIDTH = 10.0
GREY, BLUE, GREEN, ORANGE = "#c9ced4", "#0072b2", "#009e73", "#d55e00"
_COLOURS = {
    BASELINE: "#333333",
    "mdpfuzz": BLUE,
    "mdpfuzz-gmm": "#e69f00",
    "curefuzz": GREEN,
    "gmodel": "#cc79a7",
    "seqdivfuzz": "#56b4e9",
    "qdfuzz": ORANGE,
    "portfolio": "#6a3d9a",
}
_SPARE_COLOURS = ("#999933", "#882255", "#44aa99")
_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "policyfuzz",
    # A dollar sign in a user's name is not the start of a formula.
    "text.parse_math": False,
}
# Matplotlib's settings are global.
_LOCK = threading.RLock()


@contextmanager
def plot_style() -> Iterator[None]:
    """Plots are made within this, so that no matplotlibrc of the user's changes them."""
    with _LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def new_figure(height: float, width: float = WIDTH) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def as_svg(figure: Figure) -> bytes:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    return svg.getvalue()


def embed_figure(figure: Figure, title: str, caption: str) -> Plot:
    encoded = base64.b64encode(as_svg(figure)).decode()
    return Plot(title, caption, f"data:image/svg+xml;base64,{encoded}")


def strategy_colours(strategies: Iterable[str]) -> dict[str, str]:
    """A built-in strategy has the same colour in every report."""
    spare = itertools.cycle(_SPARE_COLOURS)
    return {name: _COLOURS.get(name) or next(spare) for name in strategies}


def short_label(text: str) -> str:
    """A user's name, short enough to leave room for the plot."""
    text = printable(text)
    return text if len(text) <= 32 else f"{text[:29]}..."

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

from policyfuzz_services.domain.spec import BASELINE
from policyfuzz_services.domain.text import escape_control_characters
from policyfuzz_services.reporting.page import Plot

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
    """Applies the project's Matplotlib style in the block, whatever a matplotlibrc says."""
    with _LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def new_figure(height: float, width: float = 10.0) -> Figure:
    """Returns an empty Matplotlib figure of this size in inches."""
    return Figure(figsize=(width, height), layout="constrained")


def as_svg(figure: Figure) -> bytes:
    """Returns a figure as an SVG file that is the same each time."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    return svg.getvalue()


def embed_figure(figure: Figure, title: str, caption: str) -> Plot:
    """Returns a figure as a plot for a page, with its SVG in a data: address."""
    encoded = base64.b64encode(as_svg(figure)).decode()
    return Plot(title, caption, f"data:image/svg+xml;base64,{encoded}")


def strategy_colours(strategies: Iterable[str]) -> dict[str, str]:
    """Returns a colour for each name. A built-in strategy has the same in every report."""
    spare = itertools.cycle(_SPARE_COLOURS)
    return {name: _COLOURS.get(name) or next(spare) for name in strategies}


def short_label(text: str) -> str:
    """Returns a user's text as a printable label of at most 32 characters."""
    text = escape_control_characters(text)
    return text if len(text) <= 32 else f"{text[:29]}..."

"""The margins (robustness) of requirements, for a batch of episodes of one length at once."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.failures import JUST_BELOW
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.syntax import COMPARISONS, CONDITIONS, Node, SignalPath

_ARITHMETIC: dict[str, Any] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "min": np.minimum,
    "max": np.maximum,
}
_UNARY: dict[str, Any] = {"negative": np.negative, "abs": np.abs, "sqrt": np.sqrt}
_TRUTHS: dict[str, Any] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}
# The margin of a comparison between equal values, with the sign of its truth.
_TIE = float(np.finfo(np.float64).tiny)


def fold_window(
    combine: Callable[[Array, Array], Array],
    neutral: float | Array,
    values: Array,
    first: int,
    last: float,
) -> Array:
    """Combines, at each step t, the values from t + first to t + last, cut at the end.

    `combine` is associative and takes the earlier operand first. Time is the last axis. The work is
    logarithmic in the window's width.
    """
    count = values.shape[-1]
    if last >= count - 1 and isinstance(combine, np.ufunc):
        to_the_end = combine.accumulate(values[..., ::-1], axis=-1)[..., ::-1]
        return _shift_earlier(to_the_end, first, neutral)
    width = int(min(last - first + 1, count))
    result, size = None, 1
    while width:
        if width & 1:
            part = _shift_earlier(values, first, neutral)
            result = part if result is None else combine(result, part)
            first += size
        if width := width >> 1:
            values = combine(values, _shift_earlier(values, size, neutral))
            size *= 2
    assert result is not None
    return result


class FormulaEvaluator:
    """Computes the values and margins of formulas on recorded signals, as (episodes, steps).

    A value over a window that starts beyond the end does not exist, so that array is shorter.
    """

    def __init__(
        self,
        requirements: Requirements,
        signals: Mapping[SignalPath, Array],
        is_final: bool = False,
    ) -> None:
        """Takes each signal's trace. `is_final` says that the episodes ended early for good."""
        self._requirements, self._signals = requirements, signals
        self._shape = next(iter(signals.values())).shape
        self.steps, self.is_final = self._shape[1], is_final
        self._values: dict[Node, Array] = {}
        self._margins: dict[tuple[Node, int, bool, bool], Array] = {}

    def verdict(self, node: Node) -> Array:
        """Returns each episode's margin of a whole requirement, below 0 exactly if it is broken."""
        margins = self.margin(node, at_start=True)[:, 0]
        return np.where(np.abs(margins) == _TIE, np.where(margins < 0, JUST_BELOW, 0.0), margins)

    def value(self, node: Node) -> Array:
        """Returns the numeric value of a node at each step."""
        node = self._requirements.resolve(node)
        if node not in self._values:
            with np.errstate(all="ignore"):
                self._values[node] = _refuse_nan(self._compute_value(node), node)
        return self._values[node]

    def margin(
        self, node: Node, sign: int = 1, as_truth: bool = False, at_start: bool = False
    ) -> Array:
        """Returns the margin of a node at each step: above 0 where it holds, and below 0 where not.

        `sign` is -1 under a negation, so that what cannot be judged yet never breaks the
        requirement. With `as_truth`, each comparison is infinitely true or false, also at equality.
        `at_start` says that no temporal operator is around the node, so that only its first step
        counts.
        """
        node = self._requirements.resolve(node)
        if (key := (node, sign, as_truth, at_start)) not in self._margins:
            self._margins[key] = self._compute_margin(node, sign, as_truth, at_start)
        return self._margins[key]

    def has_time_left(self, node: Node, at_start: bool) -> Array:
        """Returns a mask of the steps from which the node's window outlasts the episode."""
        first, last = self._requirements.window(node)
        if at_start and self.is_final:
            return np.zeros(self.steps, dtype=bool)
        # A window with no end of its own has run out at the episode's end, if it ever began.
        # So has a deadline that counts from the start and ends with the episode.
        ends_with_episode = math.isinf(last) or (at_start and last == self.steps)
        reach = first if ends_with_episode else last
        return np.asarray(np.arange(self.steps) + reach >= self.steps)

    def steps_until_broken(self, node: Node) -> Array:
        """Returns the number of steps after which each episode had broken the node for good.

        Where that shows only at the end, the result is the episode's length.
        """
        node, count = self._requirements.resolve(node), self._shape[1]
        if node.operator == "and":
            return np.asarray(np.min([self.steps_until_broken(a) for a in node.arguments], axis=0))
        if node.operator != "always":
            return np.full(self._shape[0], count)
        first, last = self._requirements.window(node)
        steps, earliest = np.arange(count), np.full(self._shape[0], count, np.int64)
        # A part that looks far ahead must not delay the news that another part is broken.
        for part in self._parts_of_and(node.arguments[0]):
            broken = (self.margin(part) < 0) & (steps >= first) & (steps <= last)
            known = broken.argmax(axis=1) + 1 + min(self._requirements.lookahead(part), count)
            earliest = np.minimum(earliest, np.where(broken.any(axis=1), known, count))
        return earliest

    def _parts_of_and(self, node: Node) -> list[Node]:
        """Returns the operands of a chain of `and`, or else the node itself."""
        if (node := self._requirements.resolve(node)).operator != "and":
            return [node]
        return [part for operand in node.arguments for part in self._parts_of_and(operand)]

    def _compute_value(self, node: Node) -> Array:
        """Computes a node's value at each step, without the cache."""
        operator = node.operator
        if operator == "number":
            return np.broadcast_to(node.value, self._shape)
        if operator == "signal":
            return self._signals[node.path]
        if operator in CONDITIONS:
            return (self.margin(node, as_truth=True) > 0).astype(np.float64)
        values = self._operand_values(node)
        if operator in _ARITHMETIC:
            return np.asarray(functools.reduce(_ARITHMETIC[operator], values))
        if operator in _UNARY:
            return np.asarray(_UNARY[operator](values[0]))
        if operator == "rate":
            changes = np.diff(values[0]) / self._requirements.clock.step_seconds
            return np.hstack([changes[:, :1], changes])
        return self._aggregate_over_time(node, values[0]) if values[0].shape[1] else values[0]

    def _operand_values(self, node: Node) -> list[Array]:
        """Returns the values of a node's arguments, cut to the steps at which all exist."""
        values = [self.value(argument) for argument in node.arguments]
        count = min(trace.shape[1] for trace in values)
        return [trace[:, :count] for trace in values]

    def _aggregate_over_time(self, node: Node, values: Array) -> Array:
        """Returns the minimum, maximum, mean or root mean square over the node's window."""
        first, last = self._requirements.window(node)
        count = values.shape[1]
        if node.operator == "least":
            result = fold_window(np.minimum, np.inf, values, first, last)
        elif node.operator == "greatest":
            result = fold_window(np.maximum, -np.inf, values, first, last)
        else:
            terms = values if node.operator == "mean" else values * values
            sizes = np.minimum(count - first - np.arange(count), last - first + 1)
            means = fold_window(np.add, 0.0, terms, first, last) / np.maximum(sizes, 1)
            result = means if node.operator == "mean" else np.sqrt(means)
        if not node.window:
            return np.broadcast_to(result[:, :1], self._shape)
        return result[:, : max(count - first, 0)]

    def _compute_margin(self, node: Node, sign: int, as_truth: bool, at_start: bool) -> Array:
        """Computes a node's margin at each step, without the cache."""
        operator = node.operator
        if operator not in CONDITIONS:
            return self._pad_to_full_length(np.where(self.value(node) != 0, np.inf, -np.inf), sign)
        if operator in COMPARISONS:
            return self._pad_to_full_length(self._comparison_margin(node, as_truth), sign)
        if operator in ("not", "implies"):
            denied = -self.margin(node.arguments[0], -sign, as_truth, at_start)
            if operator == "not":
                return denied
            implied = self.margin(node.arguments[1], sign, as_truth, at_start)
            return np.asarray(np.maximum(denied, implied))
        if operator in ("and", "or"):
            margins = [self.margin(operand, sign, as_truth, at_start) for operand in node.arguments]
            return functools.reduce(np.minimum if operator == "and" else np.maximum, margins)
        margins = [self.margin(argument, sign, as_truth) for argument in node.arguments]
        return self._temporal_margin(node, margins, sign, at_start)

    def _comparison_margin(self, node: Node, as_truth: bool) -> Array:
        """Returns the signed distance between the two sides of a comparison at each step."""
        left, right = self._operand_values(node)
        if as_truth or node.operator in ("==", "!="):
            return np.where(_TRUTHS[node.operator](left, right), np.inf, -np.inf)
        with np.errstate(all="ignore"):
            margins = _refuse_nan(right - left if node.operator[0] == "<" else left - right, node)
        margins[margins == 0] = _TIE if node.operator.endswith("=") else -_TIE
        return margins

    def _temporal_margin(
        self, node: Node, margins: list[Array], sign: int, at_start: bool
    ) -> Array:
        """Returns the margin of `always`, `eventually` or `until`, from its operands' margins.

        An obligation that still has time left at the episode's end is not broken.
        """
        first, last = self._requirements.window(node)
        pending: Array | float | None
        if node.operator == "always":
            result = fold_window(np.minimum, np.inf, margins[0], first, last)
            pending = -np.inf if sign < 0 else None
        elif node.operator == "eventually":
            result = fold_window(np.maximum, -np.inf, margins[0], first, last)
            pending = np.inf if sign > 0 else None
        else:
            result = _until_margin(margins[0], margins[1], first, last)
            pending = fold_window(np.minimum, np.inf, margins[0], 0, math.inf) if sign > 0 else None
        if pending is None:
            return result
        is_open = self.has_time_left(node, at_start) & (sign * result < 0)
        return np.where(is_open, sign * np.maximum(sign * result, sign * pending), result)

    def _pad_to_full_length(self, margins: Array, sign: int) -> Array:
        """Extends margins to all the steps, with a value that cannot break the requirement."""
        if not (missing := self.steps - margins.shape[1]):
            return margins
        return np.pad(margins, ((0, 0), (0, missing)), constant_values=sign * np.inf)


def _shift_earlier(values: Array, steps: int, fill: float | Array) -> Array:
    """Returns at each step the value from `steps` later, or `fill` beyond the end."""
    if not steps:
        return values
    later = np.empty_like(values)
    kept = max(values.shape[-1] - steps, 0)
    later[..., :kept] = values[..., steps:]
    later[..., kept:] = fill
    return later


def _until_margin(holds: Array, goal: Array, first: int, last: float) -> Array:
    """Returns the margin by which `goal` is met within the window, with `holds` true until then."""
    neutral = np.array([-np.inf, np.inf]).reshape(2, 1, 1)
    reached = fold_window(_join_stretches, neutral, np.stack([goal, holds]), 0, last - first)[0]
    if not first:
        return np.asarray(reached)
    before = fold_window(np.minimum, np.inf, holds, 0, first - 1)
    return np.asarray(np.minimum(before, _shift_earlier(reached, first, -np.inf)))


def _join_stretches(earlier: Array, later: Array) -> Array:
    """Joins the margins of two consecutive stretches of time, for `until`.

    Each argument stacks the margin of reaching the goal within a stretch and that of holding
    throughout it.
    """
    both = np.minimum(earlier[1], later)
    np.maximum(earlier[0], both[0], out=both[0])
    return np.asarray(both)


def _refuse_nan(values: Array, node: Node) -> Array:
    """Returns the values of a node, or raises `EpisodeError` if any is NaN."""
    if np.isnan(values).any():
        raise EpisodeError(f"A requirement cannot be judged, since `{node.text:.80}` is NaN.")
    return values

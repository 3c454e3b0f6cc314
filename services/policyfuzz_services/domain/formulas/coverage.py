"""Whether episodes exercised a requirement, or met it only vacuously."""

import functools
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.robustness import FormulaEvaluator, fold_window
from policyfuzz_services.domain.formulas.syntax import COMPARISONS, TEMPORAL, Node


class Coverage(IntEnum):
    """How far one episode tested one conjunct of a requirement."""

    NOT_RAISED = 0
    """The requirement's condition never held, or the episode ended for good before its window."""
    OPEN = 1
    """The episode ended before it could be either met or broken."""
    MET_EARLY = 2
    """The requirement's deadline lies beyond the end, but it was met before that."""
    BREAKABLE = 3
    """The episode could have broken it."""


class CoverageAnalysis:
    """Finds the `Coverage` of conjuncts in the episodes of an evaluation.

    Conditions count as they happened, and whatever else the agent can affect might have been
    different. Masks are arrays of (episodes, steps), with one row where all episodes agree.
    """

    def __init__(self, requirements: Requirements, evaluation: FormulaEvaluator) -> None:
        self._requirements, self._evaluation = requirements, evaluation
        self._steps = np.arange(evaluation.steps)
        self._cache: dict[tuple[Node, int, bool, bool], Array] = {}

    def classify(self, conjunct: Node) -> Array:
        """Returns the `Coverage` of a conjunct in each episode, or one value for all."""
        is_breakable = self._demands(conjunct, 1, True, in_time=True)[:, 0]
        if is_breakable.all():
            return np.array([Coverage.BREAKABLE])
        is_breakable = is_breakable | (self._evaluation.verdict(conjunct) < 0)
        is_raised = self._demands(conjunct, 1, True, in_time=False)[:, 0]
        # The opposite sign takes all that cannot be judged yet for broken.
        is_met = self._evaluation.margin(conjunct, -1, at_start=True)[:, 0] > 0
        return np.select(
            [is_breakable, ~is_raised, is_met],
            [Coverage.BREAKABLE, Coverage.NOT_RAISED, Coverage.MET_EARLY],
            Coverage.OPEN,
        )

    def _demands(self, node: Node, sign: int, at_start: bool, in_time: bool) -> Array:
        """Returns a mask of the steps at which the node demands something of the agent.

        With `in_time`, the demand must fall due before the episode's end. `sign` is -1 if the node
        has to be false.
        """
        node, sign = self._strip_negations(node, sign)
        if (key := (node, sign, at_start, in_time)) not in self._cache:
            if node.operator in TEMPORAL:
                self._cache[key] = self._temporal_demands(node, sign, at_start, in_time)
            elif node.operator in ("and", "or", "implies"):
                self._cache[key] = self._connective_demands(node, sign, at_start, in_time)
            else:
                self._cache[key] = self._atom_demands(node, sign, in_time)
        return self._cache[key]

    def _atom_demands(self, node: Node, sign: int, in_time: bool) -> Array:
        """Returns a mask of the steps at which a comparison or a bare signal could be violated."""
        if in_time and self._requirements.is_given(node):
            return self._is_violated(node, sign, False)
        sides = node.arguments if node.operator in COMPARISONS else (node,)
        exists = self._steps < min(self._evaluation.value(side).shape[1] for side in sides)
        return np.asarray(exists | (not in_time and not self._evaluation.is_final))[None]

    def _connective_demands(self, node: Node, sign: int, at_start: bool, in_time: bool) -> Array:
        """Returns a mask of the steps at which `and`, `or` or `implies` demands something."""
        if (node.operator == "and") == (sign > 0):
            operands = _signed_operands(node, sign)
            masks = [self._demands(*operand, at_start, in_time) for operand in operands]
            return functools.reduce(np.logical_or, masks)
        masks = [
            self._is_violated(operand, operand_sign, at_start)
            if is_condition
            else self._demands(operand, operand_sign, at_start, in_time)
            for operand, operand_sign, is_condition in self._alternatives(node, sign)
        ]
        return functools.reduce(np.logical_and, masks)

    def _alternatives(self, node: Node, sign: int) -> Iterator[tuple[Node, int, bool]]:
        """Yields the operands of a disjunction, their signs, and whether each is a condition."""
        operands = [self._strip_negations(*operand) for operand in _signed_operands(node, sign)]
        is_given = [self._requirements.is_given(operand) for operand, _ in operands]
        # `not a or b` is another way to write `a implies b`.
        is_implication = node.operator == "implies" or (
            operands[0][1] < 0 < operands[-1][1] and not is_given[-1]
        )
        for place, (operand, operand_sign) in enumerate(operands):
            is_condition = is_given[place] and not all(is_given)
            yield operand, operand_sign, is_condition or (is_implication and place == 0)

    def _strip_negations(self, node: Node, sign: int) -> tuple[Node, int]:
        """Returns the node below any leading `not`, with the sign that it then has."""
        while (node := self._requirements.resolve(node)).operator == "not":
            node, sign = node.arguments[0], -sign
        return node, sign

    def _temporal_demands(self, node: Node, sign: int, at_start: bool, in_time: bool) -> Array:
        """Returns a mask of the steps from which an operator over time demands something."""
        first, last = self._requirements.window(node)
        inner = self._demands(node.arguments[-1], sign, False, in_time)
        is_invariant = (node.operator == "always") == (sign > 0)
        if in_time and not is_invariant:
            throughout = fold_window(np.logical_and, True, inner, first, last)
            return np.asarray(throughout & ~self._evaluation.has_time_left(node, at_start))
        somewhere = fold_window(np.logical_or, False, inner, first, last)
        if in_time or (is_invariant and self._evaluation.is_final):
            return somewhere
        return np.asarray(somewhere | (self._steps + first >= len(self._steps)))

    def _is_violated(self, node: Node, sign: int, at_start: bool) -> Array:
        """Returns a mask of the steps at which the node lacked the truth that `sign` asks for."""
        return np.asarray(sign * self._evaluation.margin(node, sign, at_start=at_start) < 0)


def _signed_operands(node: Node, sign: int) -> list[tuple[Node, int]]:
    """Returns the operands of `and`, `or` or `implies`, each with its sign."""
    first, *others = node.arguments
    return [(first, -sign if node.operator == "implies" else sign), *((o, sign) for o in others)]

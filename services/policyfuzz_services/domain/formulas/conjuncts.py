"""Splits a formula into the parts that must all hold, so that each can be shown to be tested."""

from collections.abc import Callable
from dataclasses import replace

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError
from policyfuzz_services.domain.formulas.syntax import TEMPORAL, Formula, Node


def conjuncts(formula: Formula, resolved: Callable[[Node], Node]) -> list[Node]:
    """Returns formulas whose conjunction is `formula`, each with the text of its innermost part.

    `always` and `implies` distribute over `and`. `resolved` replaces the name of a signal.
    """
    known_plain: dict[int, bool] = {}

    def is_plain(node: Node) -> bool:
        """Whether it has no window and no condition, so that any step tests all of it."""
        node = resolved(node)
        if id(node) not in known_plain:
            is_own = not node.window and node.operator not in (*TEMPORAL, "implies", "or", "not")
            is_own |= node.operator == "not" and resolved(node.arguments[0]).operator != "and"
            known_plain[id(node)] = is_own and all(map(is_plain, node.arguments))
        return known_plain[id(node)]

    def split(written: Node, is_asserted: bool) -> list[Node]:
        node = resolved(written)
        operator, arguments = node.operator, node.arguments
        if operator == "not":
            return split(arguments[0], not is_asserted)
        if operator == ("and" if is_asserted else "or") and not is_plain(node):
            parts = [part for each in arguments for part in split(each, is_asserted)]
        elif operator == ("always" if is_asserted else "eventually"):
            inner = split(arguments[0], is_asserted)
            parts = [replace(node, operator="always", arguments=(p,), text=p.text) for p in inner]
        elif operator == "implies" and is_asserted:
            inner = split(arguments[1], True)
            parts = [replace(node, arguments=(arguments[0], p), text=p.text) for p in inner]
        elif operator == "implies":
            parts = [*split(arguments[0], True), *split(arguments[1], False)]
        else:
            parts = [node if is_asserted else Node("not", (node,))]
        if len(parts) > limits.CONJUNCTS:
            raise LimitError(
                f"{formula.subject} joins too many parts; the limit is {limits.CONJUNCTS}."
            )
        if len(parts) == 1:
            return [replace(parts[0], text=written.text if is_asserted else f"not {written.text}")]
        return parts

    return split(formula.root, True)

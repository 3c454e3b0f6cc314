"""Requirements and the named signals that they use, parsed and checked as a whole."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.formulas.syntax import CONDITIONS, OVER_TIME, Formula, Node
from policyfuzz_services.domain.times import Clock

_SIGNALS_WITH_ANY_KEY = ("info", "observation", "sensor")


class Requirements:
    """The parsed requirements of an environment, with the named signals that they use."""

    def __init__(
        self, requirements: Mapping[str, str], signals: Mapping[str, str], clock: Clock
    ) -> None:
        """Parses and checks the formulas, and lists the signals that they need recorded."""
        self.clock = clock
        self.formulas = {n: Formula(f"The requirement {n!r}", t) for n, t in requirements.items()}
        self.signals = {n: Formula(f"The signal {n!r}", t) for n, t in signals.items()}
        self._depths: dict[str, int] = {}
        for formula in (*self.signals.values(), *self.formulas.values()):
            self._check_depth(formula, formula.root, (formula,))
            for node in formula.root.walk():
                self._check_times(formula, node)
        for formula in self.formulas.values():
            self._check_is_judged(formula)
        self.conjuncts = {n: _split_conjuncts(f, self.resolve) for n, f in self.formulas.items()}
        """The parts of each requirement that have to be exercised separately."""
        # Named signals can be used many times over, so a plain recursion could take for ever.
        self.is_given = functools.cache(self._is_given)
        self.lookahead = functools.cache(self._lookahead)
        read = self.readings(self.formulas.values())
        self.paths = list(dict.fromkeys(node.path for _, node in read))
        """The signals that have to be recorded."""
        if len(self.paths) > limits.SIGNALS:
            raise LimitError(
                f"The requirements read {len(self.paths)} signals; the limit is {limits.SIGNALS}."
            )

    def definition(self, node: Node) -> Formula | None:
        """Returns the formula of the named signal that the node refers to, or else None."""
        return self.signals.get(str(node.path[0])) if len(node.path) == 1 else None

    def resolve(self, node: Node) -> Node:
        """Returns the node itself, or the definition of the named signal that it refers to."""
        while named := self.definition(node):
            node = named.root
        return node

    def readings(self, formulas: Iterable[Formula]) -> Iterator[tuple[Formula, Node]]:
        """Yields each node that reads the environment, with its formula, through named signals."""
        return ((f, n) for f, n in self.nodes(formulas) if n.path and not self.definition(n))

    def nodes(self, formulas: Iterable[Formula]) -> Iterator[tuple[Formula, Node]]:
        """Yields each node of the formulas and of the signals that they name, with its formula."""
        waiting = list(formulas)
        for formula in waiting:
            for node in formula.root.walk():
                yield formula, node
                if (named := self.definition(node)) and named not in waiting:
                    waiting.append(named)

    def window(self, node: Node) -> tuple[int, float]:
        """Returns the first and last step of a node's window from now; the last may be infinite."""
        if not node.window:
            return 0, math.inf
        first, last = node.window
        is_open = math.isinf(last.amount)
        return self.clock.steps(first), math.inf if is_open else self.clock.steps(last)

    def _is_given(self, node: Node) -> bool:
        """Returns whether the node reads only time and disturbances, which no agent can affect."""
        node = self.resolve(node)
        # The number of an event may stand between, as in shove.2.active.
        keys = [key for key in node.path[1:] if isinstance(key, str)]
        is_activity = keys == ["active"] and node.path[0] not in _SIGNALS_WITH_ANY_KEY
        is_given_signal = is_activity or node.path in ((), ("time",), ("step",))
        return is_given_signal and all(map(self.is_given, node.arguments))

    def _lookahead(self, node: Node) -> float:
        """Returns how many later steps the node's value at one step depends on."""
        node = self.resolve(node)
        window_end = self.window(node)[1] if node.operator in OVER_TIME else 0
        return window_end + max(map(self.lookahead, node.arguments), default=0)

    def _check_depth(self, formula: Formula, node: Node, enclosing: tuple[Formula, ...]) -> int:
        """Returns a node's depth through named signals, and refuses cycles and too much nesting."""
        if named := self.definition(node):
            if named in enclosing:
                raise formula.error(node.position, f"{node.text!r} is defined by itself.")
            if sum(outer.root.depth for outer in enclosing) > limits.FORMULA_DEPTH:
                raise enclosing[0].too_deep_error()
            if node.text not in self._depths:
                self._depths[node.text] = self._check_depth(named, named.root, (*enclosing, named))
            depth = 1 + self._depths[node.text]
        else:
            depths = (self._check_depth(formula, inner, enclosing) for inner in node.arguments)
            depth = 1 + max(depths, default=0)
        if depth > limits.FORMULA_DEPTH:
            raise enclosing[0].too_deep_error()
        return depth

    def _check_times(self, formula: Formula, node: Node) -> None:
        """Refuses a window that ends before it starts, and seconds with no known step length."""
        try:
            first, last = self.window(node)
            if node.operator == "rate":
                _ = self.clock.step_seconds
        except SetupError as error:
            raise formula.error(node.position, f"{str(error)[0].lower()}{str(error)[1:]}") from None
        if first > last:
            raise formula.error(node.position, "the window ends before it starts.")

    def _check_is_judged(self, formula: Formula) -> None:
        """Refuses a requirement that is a number, reads no signal, or has no operator over time.

        The logic would judge a bare comparison at the first step alone, which nobody means.
        """
        root = self.resolve(formula.root)
        if root.operator not in (*CONDITIONS, "signal"):
            raise formula.error(0, "this is a number; compare it, as in `mean(x) > 1`.")
        if not any(self.readings([formula])):
            raise formula.error(0, "it reads no signal, so it says nothing about an episode.")
        waiting, seen = [(formula, formula.root)], set()
        while waiting:
            containing, node = waiting.pop()
            if named := self.definition(node):
                if named not in seen:
                    waiting.append((named, named.root))
                    seen.add(named)
            elif node.path:
                raise formula.error(
                    node.position if containing is formula else 0,
                    f"{node.text!r} would be judged at the first step alone; put it within "
                    "always(...), eventually(...) or mean(...).",
                )
            elif node.operator not in OVER_TIME:
                waiting += [(containing, argument) for argument in reversed(node.arguments)]


def _split_conjuncts(formula: Formula, resolve: Callable[[Node], Node]) -> list[Node]:
    """Splits a formula into the parts that must all hold, so that each can be shown to be tested.

    `always` and `implies` distribute over `and`. Each part has the text of its innermost formula.
    `resolve` replaces the name of a signal with its definition.
    """

    @functools.cache
    def is_plain(node: Node) -> bool:
        """Returns whether the node has no window or condition, so that any step tests all of it."""
        node = resolve(node)
        if node.window or node.operator in ("always", "eventually", "until", "implies", "or"):
            return False
        is_negated_and = node.operator == "not" and resolve(node.arguments[0]).operator == "and"
        return not is_negated_and and all(map(is_plain, node.arguments))

    def split(written: Node, is_asserted: bool) -> list[Node]:
        """Returns the conjuncts of a node that must be true, or with `is_asserted` off, false."""
        node = resolve(written)
        operator, arguments = node.operator, node.arguments
        if operator == "not":
            return split(arguments[0], not is_asserted)
        if operator == ("and" if is_asserted else "or") and not is_plain(node):
            parts = [part for argument in arguments for part in split(argument, is_asserted)]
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

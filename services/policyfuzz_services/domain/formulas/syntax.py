"""Parses a formula into a tree. Nothing in it is ever evaluated as Python."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import lark

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError, suggest
from policyfuzz_services.domain.times import Time, parse_duration

SignalPath: TypeAlias = tuple[str | int, ...]

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
TEMPORAL = ("always", "eventually", "until")
AGGREGATES = ("mean", "rms", "least", "greatest")
OVER_TIME = (*TEMPORAL, *AGGREGATES)
CONDITIONS = (*COMPARISONS, *TEMPORAL, "and", "or", "not", "implies")
_FUNCTIONS = ("abs", "sqrt", "rate")
KEYWORDS = (*TEMPORAL, "and", "or", "not", "implies", "mean", "rms", "min", "max", "true", "false")

# Only a window takes every unit of time: elsewhere, `x < 5m` would turn metres into minutes.
_GRAMMAR = r"""
?formula: disjunction | disjunction IMPLIES formula -> infix
?disjunction: conjunction | disjunction OR conjunction -> infix
?conjunction: sequence | conjunction AND sequence -> infix
?sequence: unary | unary UNTIL [window] sequence -> until
?unary: comparison | NOT unary -> prefix | TEMPORAL [window] unary -> temporal
?comparison: sum | sum (COMPARISON sum)+ -> chain
?sum: product | sum (PLUS | MINUS) product -> infix
?product: factor | product (TIMES | DIVIDED) factor -> infix
?factor: power | (PLUS | MINUS) factor -> prefix
?power: atom | atom POWER factor -> infix
?atom: NUMBER -> number
    | TRUTH -> truth
    | NAME key* -> signal
    | NAME "(" formula ("," formula)* ")" -> call
    | AGGREGATE [window] "(" formula ("," formula)* ")" -> aggregate
    | "(" formula ")"
key: "." (NAME | INDEX) | "[" (INDEX | QUOTED | NAME) ("," INDEX)* "]"
window: "[" TIME ("," | ":") (TIME | END) "]"

IMPLIES.2: /implies\b|->/
OR.2: /or\b/
AND.2: /and\b/
UNTIL.2: /until\b/
NOT.2: /not\b/
TEMPORAL.2: /(always|eventually)\b/
AGGREGATE.2: /(mean|rms|min|max)\b/
TRUTH.2: /([Tt]rue|[Ff]alse)\b/
END: /(end|inf)\b/
COMPARISON: /<=|>=|==|!=|<|>|≤|≥/
POWER.2: "**" | "^"
PLUS: "+"
MINUS: /[-\u2212]/
TIMES: "*"
DIVIDED: "/"
NUMBER: /([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?( ?(ms|s)\b)?/
TIME.-1: /[0-9.]([\w.+\- ]*[\w.])?/
INDEX: /-?[0-9]{1,9}/
QUOTED: /"[^"]*"|'[^']*'/
NAME: /[^\W\d]\w*/
%ignore /\s+/
"""
_SPELLINGS = {"->": "implies", "^": "**", "≤": "<=", "≥": ">=", "\u2212": "-"}
_ADVICE = {
    "&": "write `and`",
    "|": "write `or`",
    "!": "write `not`",
    "~": "write `not`",
    "=": "compare with <, <=, >, >= or ==",
}


@dataclass(frozen=True, eq=False)
class Node:
    """One operator of a parsed formula, with its arguments. Caches tell nodes apart by identity."""

    operator: str
    arguments: tuple["Node", ...] = ()
    text: str = ""
    position: int = 0
    """Where `text` starts in the formula."""
    value: float = 0.0
    path: SignalPath = ()
    window: tuple[Time, Time] | None = None
    depth: int = 1

    def walk(self) -> Iterator["Node"]:
        """Yields this node and all the nodes below it, depth first."""
        yield self
        for argument in self.arguments:
            yield from argument.walk()


@dataclass(frozen=True)
class Formula:
    """The text of a requirement or a signal, which is parsed when it is first needed."""

    subject: str
    """The start of a message about the formula, such as "The requirement 'upright'"."""
    text: str

    @functools.cached_property
    def root(self) -> Node:
        """The root of the parsed formula. Reading it raises `SetupError` if the text is wrong."""
        if len(self.text) > limits.FORMULA_CHARACTERS:
            raise LimitError(
                f"{self.subject} has {len(self.text):,} characters; the limit is "
                f"{limits.FORMULA_CHARACTERS:,}. Name its parts under env.signals."
            )
        try:
            return _NodeBuilder(self).transform(_parse_tree(self.text))
        except lark.UnexpectedInput as error:
            raise self._syntax_error(error) from None
        except lark.exceptions.VisitError as error:
            raise error.orig_exc from None

    def error(self, position: int, problem: str) -> SetupError:
        """Returns an error that shows the formula and points at a position in it."""
        start = max(0, position - 60)
        excerpt = "".join(c if c.isprintable() else " " for c in self.text[start : position + 30])
        return SetupError(
            f"{self.subject}, column {position + 1}: {problem}\n"
            f"  {excerpt}\n  {' ' * (position - start)}^"
        )

    def too_deep_error(self) -> LimitError:
        """Returns the error for a formula that is nested beyond the limit."""
        return LimitError(
            f"{self.subject} is nested too deeply; the limit is {limits.FORMULA_DEPTH} levels, "
            "with those of the signals that it names."
        )

    def _syntax_error(self, error: lark.UnexpectedInput) -> SetupError:
        """Returns the parser's error as one that points at the place and gives advice."""
        if isinstance(error, lark.UnexpectedToken) and error.token.type == "$END":
            is_open = self.text.count("(") > self.text.count(")")
            problem = "a closing bracket is missing." if is_open else "the formula is incomplete."
            return self.error(len(self.text.rstrip()), problem)
        position = error.pos_in_stream or 0
        unexpected = str(getattr(error, "token", self.text[position]))
        problem = f"{unexpected!r:.40} is not expected"
        if unexpected in _ADVICE:
            problem += f"; {_ADVICE[unexpected]}"
        elif unexpected.lower() in KEYWORDS and not unexpected.islower():
            problem += "; write `and`, `or` and `not` in lower case"
        return self.error(position, f"{problem}.")


def format_signal_path(path: SignalPath) -> str:
    """Returns a signal's path as a formula writes it, such as `info.speed[0]`."""
    keys = (f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in path[1:])
    return f"{path[0]}{''.join(keys)}"


@functools.lru_cache(maxsize=256)
def _parse_tree(text: str) -> lark.Tree[lark.Token]:
    """Parses a formula's text. The trees are cached, since many environments share formulas."""
    return _parser().parse(text)


@functools.cache
def _parser() -> lark.Lark:
    """Returns the parser of formulas, which is built once."""
    return lark.Lark(_GRAMMAR, start="formula", parser="lalr", propagate_positions=True)


@lark.v_args(meta=True, inline=True)
class _NodeBuilder(lark.visitors.Transformer_NonRecursive[lark.Token, Node]):
    """Turns the parser's tree into nodes, with one method for each rule of the grammar."""

    def __init__(self, formula: Formula) -> None:
        super().__init__()
        self._formula = formula

    def infix(self, meta: Any, left: Node, operator: str, right: Node) -> Node:
        """Returns the node of a binary operator, such as `a + b` or `a and b`."""
        return self._build_node(meta, operator, left, right)

    def prefix(self, meta: Any, operator: str, operand: Node) -> Node:
        """Returns the node of `not x`, `-x` or `+x`."""
        if operator == "+":
            return operand
        return self._build_node(meta, "not" if operator == "not" else "negative", operand)

    def until(self, meta: Any, left: Node, _: str, window: Any, right: Node) -> Node:
        """Returns the node of `left until[window] right`."""
        return self._build_node(meta, "until", left, right, window=window)

    def temporal(self, meta: Any, operator: str, window: Any, operand: Node) -> Node:
        """Returns the node of `always` or `eventually`, with its optional window."""
        return self._build_node(meta, operator, operand, window=window)

    def chain(self, meta: Any, *parts: Any) -> Node:
        """Returns the node of one or more comparisons; `a < x < b` is `a < x and x < b`."""
        links = zip(parts[1::2], itertools.pairwise(parts[::2]), strict=True)
        comparisons = [self._build_node(meta, operator, *sides) for operator, sides in links]
        return self._build_node(meta, "and", *comparisons) if comparisons[1:] else comparisons[0]

    def number(self, meta: Any, token: lark.Token) -> Node:
        """Returns the node of a constant. A time becomes its seconds."""
        return self._build_node(meta, "number", value=self._parse_time(token).amount)

    def truth(self, meta: Any, token: str) -> Node:
        """Returns the node of `true` or `false`, as the constant 1 or 0."""
        return self._build_node(meta, "number", value=float(token.lower() == "true"))

    def signal(self, meta: Any, name: str, *keys: SignalPath) -> Node:
        """Returns the node that reads a signal, by its name and the keys after it."""
        return self._build_node(meta, "signal", path=(str(name), *itertools.chain(*keys)))

    def key(self, _: Any, *tokens: lark.Token) -> SignalPath:
        """Returns the names and indices in one `.key` or `[index]` of a signal."""
        readers: dict[str, Any] = {"INDEX": int, "NAME": str, "QUOTED": lambda text: text[1:-1]}
        return tuple(readers[token.type](token) for token in tokens)

    def call(self, meta: Any, name: str, *arguments: Node) -> Node:
        """Returns the node of a function such as `abs(x)`, and refuses an unknown function."""
        if name not in _FUNCTIONS:
            known = [*_FUNCTIONS, "always", "eventually", "mean", "rms", "min", "max"]
            problem = f"there is no function {str(name)!r:.40}; {suggest(name, known)}"
            raise self._formula.error(meta.start_pos, problem)
        if len(arguments) > 1:
            raise self._formula.error(meta.start_pos, f"{name} takes one argument.")
        return self._build_node(meta, name, *arguments)

    def aggregate(self, meta: Any, name: str, window: Any, *arguments: Node) -> Node:
        """Returns the node of `mean`, `rms`, `min` or `max`; over time with one argument."""
        if len(arguments) == 1:
            operator = {"min": "least", "max": "greatest"}.get(name, name)
            return self._build_node(meta, operator, *arguments, window=window)
        if window or name in ("mean", "rms"):
            problem = f"{name} over time takes one argument; a window goes first: {name}[0, 1s](x)."
            raise self._formula.error(meta.start_pos, problem)
        return self._build_node(meta, name, *arguments)

    def window(self, _: Any, first: lark.Token, last: lark.Token) -> tuple[Time, Time]:
        """Returns the start and the end of a window, and refuses a fraction of a step."""
        times = self._parse_time(first), self._parse_time(last)
        for token, time in zip((first, last), times, strict=True):
            if not time.in_seconds and time.amount % 1 > 0:
                problem = f"{token} is no whole number of steps; for seconds, write {token}s."
                raise self._formula.error(token.start_pos or 0, problem)
        return times

    def _parse_time(self, token: lark.Token) -> Time:
        """Returns a token as a time: in seconds if it has a unit, and else as a bare number."""
        if token.type == "END":
            return Time(math.inf)
        if (seconds := parse_duration(str(token))) is not None:
            return Time(seconds, in_seconds=True)
        try:
            amount = float(token)
        except ValueError:
            problem = f"{str(token)!r:.40} should be a number, or a time such as 0.5s or 40ms."
            raise self._formula.error(token.start_pos or 0, problem) from None
        if not math.isfinite(amount):
            raise self._formula.error(token.start_pos or 0, "this number is too large.")
        return Time(amount)

    def _build_node(self, meta: Any, operator: str, *arguments: Node, **fields: Any) -> Node:
        """Returns a node with its source text, and refuses one that is nested too deeply."""
        depth = 1 + max((argument.depth for argument in arguments), default=0)
        if depth > limits.FORMULA_DEPTH:
            raise self._formula.too_deep_error()
        text = " ".join(self._formula.text[meta.start_pos : meta.end_pos].split())
        operator = _SPELLINGS.get(operator, str(operator))
        return Node(operator, arguments, text, meta.start_pos, depth=depth, **fields)

"""Expressions over a robot's sensors, bodies, sites and terms, computed for a batch at once.

An expression is written as in Python. It is parsed, and never run as code. Its value is an array
whose first axis is that of the episodes, or of length 1 for a constant.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, SetupError, suggest
from policyfuzz_services.robot import rotations
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms import expression_names

_MAX_VALUES = 4_096
_ARITHMETIC: dict[type, Callable[[Array, Array], Array]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.Mod: operator.mod,
}


def _aligned(*values: Array) -> list[Array]:
    """Gives values as many axes, so that they broadcast within each episode as in NumPy."""
    rank = max(value.ndim for value in values)
    return [v.reshape(len(v), *[1] * (rank - v.ndim), *v.shape[1:]) for v in values]


def _flat(value: Array) -> Array:
    """Returns each episode's numbers as one row."""
    return value.reshape(len(value), -1)


def _sized(value: Array, size: int) -> Array:
    """Returns a value that is a vector of this size in each episode, and refuses any other."""
    if value.shape[1:] != (size,):
        raise ValueError(f"a vector of {size} numbers is needed, not the shape {value.shape[1:]}")
    return value


def _matrix_product(first: Array, second: Array) -> Array:
    """Returns `first @ second` in each episode, for vectors and matrices."""
    if not {first.ndim, second.ndim} <= {2, 3} or first.shape[-1] != second.shape[1]:
        raise ValueError(f"the shapes {first.shape[1:]} and {second.shape[1:]} do not fit")
    rows = first if first.ndim == 3 else first[:, None]
    columns = second.swapaxes(1, 2) if second.ndim == 3 else second[:, None]
    product = rotations.last_axis_sums(rows[:, :, None] * columns[:, None])
    return product.reshape(len(product), *first.shape[1:-1], *second.shape[2:])


def _extreme(choose: np.ufunc) -> Callable[..., Array]:
    """Returns `min` or `max`: over the numbers of one argument, or element by element of more."""

    def extreme(*values: Array) -> Array:
        if len(values) == 1:
            return np.asarray(choose.reduce(_flat(values[0]), axis=1))
        return np.asarray(reduce(choose, _aligned(*values)))

    return extreme


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "abs": lambda x: np.abs(x),
    "sqrt": lambda x: np.sqrt(x),
    "exp": lambda x: np.exp(x),
    "sin": lambda x: np.sin(x),
    "cos": lambda x: np.cos(x),
    "tanh": lambda x: np.tanh(x),
    "atan2": lambda y, x: np.arctan2(*_aligned(y, x)),
    "clip": lambda x, low, high: np.clip(*_aligned(x, low, high)),
    "min": _extreme(np.minimum),
    "max": _extreme(np.maximum),
    "sum": lambda x: rotations.last_axis_sums(_flat(x)),
    "norm": lambda x: rotations.norms(_flat(x)),
    "cross": lambda a, b: np.cross(_sized(a, 3), _sized(b, 3)),
    "matrix": lambda q: rotations.rotation_matrices(_sized(q, 4)),
    "inverse": lambda q: rotations.conjugate(_sized(q, 4)),
    "compose": lambda p, q: rotations.quaternion_product(_sized(p, 4), _sized(q, 4)),
    "rotate": lambda q, v: rotations.rotate_vectors(_sized(q, 4), _sized(v, 3)),
    "angle": lambda p, q: rotations.rotation_angles(_sized(p, 4), _sized(q, 4)),
}


class Expressions:
    """Computes the expressions of one robot, which may refer to its named quantities."""

    def __init__(self, quantities: Mapping[str, str]) -> None:
        self.quantities = quantities
        self._trees: dict[str, ast.expr] = {}
        self._checked: set[str] = set()
        for name in quantities:
            self._check_nesting(name, ())

    def evaluate(self, text: str, state: RobotState) -> Array:
        """Returns an expression's value in each episode. A condition is 1 or 0."""
        return self._guarded(self._value, text, state)

    def margin(self, text: str, state: RobotState) -> Array:
        """Returns by how much a condition holds in each episode: above 0 exactly if it does."""
        return self._guarded(self._margin, text, state)

    def _guarded(self, compute: Callable[..., Array], text: str, state: RobotState) -> Array:
        """Computes an expression for all episodes, and explains whatever goes wrong."""
        try:
            with np.errstate(all="ignore"):
                values = compute(self._parse(text), state)
        except (SetupError, ValueError, TypeError, IndexError, OverflowError) as error:
            problem = str(error).rstrip(". ").replace("<lambda>()", "a function")
            raise SetupError(f"In the expression {text!r:.200}: {problem:.400}.") from error
        except RecursionError:
            raise SetupError(f"The expression {text!r:.60} is nested too deeply.") from None
        # A condition that is NaN would never hold, and its episode would pass.
        if np.isnan(values).any():
            raise EpisodeError(f"The expression {text!r:.200} is not a number.")
        return np.broadcast_to(values, (len(state.rows), *values.shape[1:]))

    def _parse(self, text: str) -> ast.expr:
        """Returns the syntax tree of an expression, which is parsed once."""
        if text not in self._trees:
            if len(text) > limits.FORMULA_CHARACTERS:
                raise SetupError(
                    f"An expression may have {limits.FORMULA_CHARACTERS:,} characters."
                )
            try:
                self._trees[text] = ast.parse(" ".join(text.split()), mode="eval").body
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                problem = getattr(error, "msg", "it is nested too deeply")
                raise SetupError(f"{text!r:.200} is no expression: {problem}.") from None
        return self._trees[text]

    def _check_nesting(self, name: str, users: tuple[str, ...]) -> None:
        """Refuses a quantity that refers to itself, directly or through the quantities `users`."""
        if name in users:
            raise SetupError(f"The quantity {name!r} is defined by itself.")
        if name in self._checked:
            return
        for node in ast.walk(self._parse(self.quantities[name])):
            if isinstance(node, ast.Name) and node.id in self.quantities:
                self._check_nesting(node.id, (*users, name))
        self._checked.add(name)

    def _margin(self, node: ast.expr, state: RobotState) -> Array:
        """Returns the margin of a condition: above 0 if it holds, and below 0 if it does not."""
        if isinstance(node, ast.BoolOp):
            choose = np.minimum if isinstance(node.op, ast.And) else np.maximum
            return np.asarray(reduce(choose, (self._margin(part, state) for part in node.values)))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return -self._margin(node.operand, state)
        if isinstance(node, ast.Name) and node.id in self.quantities:
            if (key := f"margin of {node.id}") not in state.values:
                state.values[key] = self._margin(self._parse(self.quantities[node.id]), state)
            return state.values[key]
        if not isinstance(node, ast.Compare):
            raise ValueError(f"{ast.unparse(node):.60} is no condition; compare it by < or >")
        sides = [_flat(self._value(side, state)) for side in (node.left, *node.comparators)]
        if any(side.shape[1] != 1 for side in sides):
            raise ValueError("only single numbers can be compared; use an index, norm, min or max")
        margins = []
        for left, comparison, right in zip(sides, node.ops, sides[1:], strict=False):
            if not isinstance(comparison, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                raise ValueError("numbers are compared by <, <=, > or >=")
            gap = (right - left if isinstance(comparison, ast.Lt | ast.LtE) else left - right)[:, 0]
            at_tie = -1e-12 if isinstance(comparison, ast.Lt | ast.Gt) else 1e-12
            margins.append(np.where(gap == 0, at_tie, gap))
        return np.asarray(reduce(np.minimum, margins))

    def _value(self, node: ast.expr, state: RobotState) -> Array:
        """Returns the value of a part of an expression, and refuses one that is too large."""
        value = self._compute(node, state)
        if value.size > _MAX_VALUES * len(value):
            raise ValueError(f"a value may have {_MAX_VALUES:,} numbers")
        return value

    def _compute(self, node: ast.expr, state: RobotState) -> Array:
        """Returns the value of one node of a syntax tree."""
        if (named := self._named_value(node, state)) is not None:
            return named
        match node:
            case ast.Constant(int(number) | float(number)):
                return np.array([float(number)])
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand, state)
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
                margins = self._margin(node, state)
                return np.where(np.isnan(margins), np.nan, margins > 0)
            case ast.BinOp(left, ast.MatMult(), right):
                return _matrix_product(self._value(left, state), self._value(right, state))
            case ast.BinOp(left, symbol, right) if type(symbol) in _ARITHMETIC:
                operands = _aligned(self._value(left, state), self._value(right, state))
                return _ARITHMETIC[type(symbol)](*operands)
            case ast.List(items) | ast.Tuple(items) if items:
                parts = [_flat(self._value(item, state)) for item in items]
                count = max(map(len, parts))
                return np.hstack([np.broadcast_to(part, (count, part.shape[1])) for part in parts])
            case ast.Attribute(value, "T"):
                matrices = self._value(value, state)
                return matrices.swapaxes(1, 2) if matrices.ndim == 3 else matrices
            case ast.Subscript(value, index):
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                return self._value(value, state)[(slice(None), *map(_constant_index, indices))]
            case ast.Call(ast.Name(name), arguments, []):
                if name not in FUNCTIONS:
                    raise ValueError(f"there is no function {name!r}; {suggest(name, FUNCTIONS)}")
                return FUNCTIONS[name](*(self._value(argument, state) for argument in arguments))
        raise ValueError(f"{ast.unparse(node):.60} has no meaning here")

    def _named_value(self, node: ast.expr, state: RobotState) -> Array | None:
        """Returns the value of a name such as `body.cube.position`; None for any other node."""
        path = _name_path(node)
        if path and path[0] in self.quantities and len(path) == 1:
            if (key := f"quantity {path[0]}") not in state.values:
                state.values[key] = self._value(self._parse(self.quantities[path[0]]), state)
            return state.values[key]
        if path and len(path) <= expression_names.path_length(path[0]):
            return expression_names.read(path, state)
        return None


def _name_path(node: ast.expr) -> list[str]:
    """Returns the words of `a.b["c d"]`, or none if the node is no such chain."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(owner, word) | ast.Subscript(owner, ast.Constant(str(word))):
            path = _name_path(owner)
            return [*path, word] if path else []
    return []


def _constant_index(node: ast.expr | None) -> Any:
    """Returns an index or a slice that is written with whole numbers, and refuses any other."""
    if isinstance(node, ast.Slice):
        return slice(
            *(part and _constant_index(part) for part in (node.lower, node.upper, node.step))
        )
    is_negative = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    number = node.operand if is_negative and isinstance(node, ast.UnaryOp) else node
    if not (isinstance(number, ast.Constant) and type(number.value) is int):
        raise ValueError("an index should be a whole number, or a slice such as 1:3")
    return -number.value if is_negative else number.value

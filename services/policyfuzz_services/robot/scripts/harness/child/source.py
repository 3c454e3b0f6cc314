"""Compiles the user's own files with hooks at the command, at devices and at the exits of loops.

The files stay as they are, and every statement keeps its line.
"""

import ast
import builtins
import re
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, SimpleNamespace
from typing import Any

from policyfuzz_services.robot.scripts.harness.child import places
from policyfuzz_services.robot.scripts.harness.child.command import Command
from policyfuzz_services.robot.scripts.harness.child.files import Files
from policyfuzz_services.robot.scripts.harness.child.imports import patch
from policyfuzz_services.robot.scripts.harness.child.loops import Loops
from policyfuzz_services.robot.scripts.harness.variables import is_named_like_command

_HOOKS = "__policyfuzz__"
_DURATION_WORDS = re.compile(
    r"time|duration|elapsed|second|step|count|cnt|frame|tick|iter|\b[iknt]\b", re.IGNORECASE
)
_DEVICE_KEYWORDS = ("device", "map_location")
_DEVICE_FUNCTIONS = ("to", "device", "set_default_device")


class Source:
    """The compiler of the user's files, and the hooks that their code calls."""

    def __init__(self, command: Command, loops: Loops, files: Files, *, watches_all: bool) -> None:
        self._files = files
        self._variables, self._watches_all = command.variables, watches_all
        self.hooks = SimpleNamespace(
            read=command.read,
            assigned=command.note_assignment,
            goes_on=loops.goes_on,
            count=loops.count,
            on_cpu=_on_cpu,
            forward=lambda function: function,
        )

    def install(self) -> None:
        """Has the user's modules compiled here when they are imported."""
        get_code = SourceFileLoader.get_code

        def get_hooked_code(loader: Any, name: str) -> CodeType | None:
            if not places.is_users(loader.path):
                return get_code(loader, name)
            return self.compile(loader.get_data(loader.path), loader.path)

        patch(SourceFileLoader, get_code=get_hooked_code)
        setattr(builtins, _HOOKS, self.hooks)

    def compile(self, text: bytes, file: str) -> CodeType:
        """Returns the code of a file, with the hooks."""
        self._files.read[file] = None
        tree = ast.parse(text, file)
        variables = self._variables | (_named_like_commands(tree) if self._watches_all else set())
        if variables:
            _CommandHooks(variables, tree).visit(tree)
        _DeviceHooks().visit(tree)
        _LoopHooks(file).visit(tree)
        return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


def _on_cpu(device: Any) -> Any:
    """Returns the CPU in place of an accelerator, and any other value as it is."""
    device_type = getattr(sys.modules.get("torch"), "device", str)
    is_device = isinstance(device, str | device_type)
    return "cpu" if is_device and str(device).startswith(("cuda", "mps")) else device


def _hook(name: str, *arguments: Any) -> ast.Call:
    """Returns a call of a hook. An argument that is not a node is a constant."""
    nodes = [item if isinstance(item, ast.expr) else ast.Constant(item) for item in arguments]
    return ast.Call(ast.Attribute(ast.Name(_HOOKS, ast.Load()), name, ast.Load()), nodes, [])


def _variable(node: ast.AST) -> str | None:
    """Returns the text of a name with any attributes, constant items and empty calls."""
    part = node
    while not isinstance(part, ast.Name):
        match part:
            case ast.Attribute(value=inner) | ast.Call(func=inner, args=[], keywords=[]):
                part = inner
            case ast.Subscript(value=inner, slice=ast.Constant()):
                part = inner
            case _:
                return None
    return ast.unparse(node)


def _named_like_commands(tree: ast.AST) -> set[str]:
    """Returns the variables in a file that may be the command, without single items of vectors."""
    found = set(filter(None, map(_variable, ast.walk(tree))))
    return {name for name in found if is_named_like_command(name) and not re.search(r"\d]$", name)}


class _Hooks(ast.NodeTransformer):
    """A transformer that leaves alone what another compiler reads, and what is no expression."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if any("jit" in ast.unparse(decorator) for decorator in node.decorator_list):
            return node
        return self.generic_visit(node)

    def visit_match_case(self, node: ast.match_case) -> Any:
        pattern, node.pattern = node.pattern, ast.MatchAs()
        self.generic_visit(node)
        node.pattern = pattern
        return node


class _CommandHooks(_Hooks):
    """Passes each read of a watched variable through the command's hook.

    After `cmd = cmd * scale`, and in a function that is called with `cmd * scale`, the name no
    longer means the command itself, so those reads keep their values.
    """

    def __init__(self, variables: set[str], tree: ast.AST) -> None:
        self._variables = variables
        self._scaled_arguments: dict[str, set[str]] = {}
        for call in ast.walk(tree):
            if isinstance(call, ast.Call):
                name = ast.unparse(call.func).rpartition(".")[2]
                for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
                    if isinstance(argument, ast.BinOp):
                        self._scaled_arguments.setdefault(name, set()).update(self._reads(argument))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            return node
        variable = _variable(node)
        visited = super().visit(node)
        if variable in self._variables:
            return ast.copy_location(_hook("read", visited, variable), node)
        return visited

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        parameters = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        variables = self._variables
        self._variables = variables - (parameters & self._scaled_arguments.get(node.name, set()))
        visited = super().visit_FunctionDef(node)
        self._variables = variables
        return visited

    def visit_Assign(self, node: ast.Assign) -> Any:
        # A sum is a filter or a key's increment, whose result is the command.
        is_sum = isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Add | ast.Sub)
        read = set() if is_sum else self._reads(node.value)
        notes = [
            _hook("assigned", variable, variable in read)
            for target in node.targets
            for variable in self._written(target)
        ]
        return [self.generic_visit(node), *self._statements(notes, node)]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        written = self._written(node.target)
        self.generic_visit(node)
        if isinstance(node.op, ast.Add | ast.Sub) or not written:
            return node
        variable = written[0]
        read: ast.expr = _hook("read", ast.parse(variable, mode="eval").body, variable)
        before: ast.stmt = ast.Expr(read)
        if _variable(node.target) == variable:
            before = ast.Assign([node.target], read)
        for part in ast.walk(before):
            ast.copy_location(part, node)
        return [before, node, *self._statements([_hook("assigned", variable, True)], node)]

    def _reads(self, node: ast.AST) -> set[str]:
        """Returns the watched variables within an expression."""
        return self._variables.intersection(map(_variable, ast.walk(node)))

    def _written(self, target: ast.expr) -> list[str]:
        """Returns the watched variables that an assignment to `target` changes."""
        if isinstance(target, ast.Tuple | ast.List):
            return [variable for part in target.elts for variable in self._written(part)]
        if (variable := _variable(target)) in self._variables:
            return [variable]
        return self._written(target.value) if isinstance(target, ast.Subscript) else []

    def _statements(self, calls: list[ast.Call], origin: ast.AST) -> list[ast.stmt]:
        """Returns calls as statements on the line of `origin`."""
        return [ast.copy_location(ast.Expr(call), origin) for call in calls]


class _DeviceHooks(_Hooks):
    """Maps devices to the CPU, and makes `module.forward(...)` count as a call of the module.

    Patching torch's functions instead would slow them, and stop TorchScript from compiling them.
    """

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        for keyword in node.keywords:
            if keyword.arg in _DEVICE_KEYWORDS:
                keyword.value = _hook("on_cpu", keyword.value)
        match node.func:
            case ast.Attribute(attr="cuda") as method:
                method.attr, node.args, node.keywords = "cpu", [], []
            case ast.Attribute(attr="forward"):
                node.func = _hook("forward", node.func)
            case ast.Attribute(attr=name) if name in _DEVICE_FUNCTIONS and node.args:
                if not isinstance(node.args[0], ast.Starred):
                    node.args[0] = _hook("on_cpu", node.args[0])
        return node


class _LoopHooks(_Hooks):
    """Asks at the exits of each function's outermost loops whether the loop is to go on."""

    def __init__(self, file: str) -> None:
        self._file = file

    def visit_While(self, node: ast.While) -> Any:
        if not isinstance(node.test, ast.Constant):
            conditions: list[ast.expr] = [
                ast.BoolOp(ast.Or(), [part, _hook("goes_on", self._exit(node, part))])
                for part in _operands(node.test, ast.And)
            ]
            node.test = ast.BoolOp(ast.And(), [*conditions, ast.Constant(True)])
        self._hook_breaks(node, node.body)
        return node

    def visit_For(self, node: ast.For) -> Any:
        numbers = node.iter
        if isinstance(numbers, ast.Call) and "tqdm" in ast.unparse(numbers.func) and numbers.args:
            numbers = numbers.args[0]
        if isinstance(numbers, ast.Call) and ast.unparse(numbers.func) in ("range", "trange"):
            node.iter = _hook("count", self._exit(node, numbers, is_count=True), node.iter)
        self._hook_breaks(node, node.body)
        return node

    def _hook_breaks(self, loop: ast.stmt, body: list[ast.stmt]) -> None:
        """Adds the question to each `if ...: break` in a loop's body."""
        for statement in body:
            match statement:
                case ast.If(test=test, body=[*_, ast.Break()]):
                    conditions: list[ast.expr] = []
                    for part in _operands(test, ast.Or):
                        stops = ast.UnaryOp(ast.Not(), _hook("goes_on", self._exit(loop, part)))
                        conditions.append(ast.BoolOp(ast.And(), [part, stops]))
                    statement.test = ast.BoolOp(ast.Or(), [*conditions, ast.Constant(False)])
                case ast.If() | ast.With() | ast.Try():
                    self._hook_breaks(loop, statement.body)

    def _exit(self, loop: ast.stmt, condition: ast.expr, *, is_count: bool = False) -> Any:
        """Returns the fields of the `LoopExit` for one condition."""
        compared = [part for part in ast.walk(condition) if isinstance(part, ast.Compare)]
        is_duration = is_count or any(_DURATION_WORDS.search(ast.unparse(c)) for c in compared)
        lines = loop.lineno, loop.end_lineno
        return self._file, condition.lineno, condition.col_offset, lines, is_duration


def _operands(test: ast.expr, operator: type[ast.boolop]) -> list[ast.expr]:
    """Returns the conditions that an operator joins, or else the one condition."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, operator):
        return test.values
    return [test]

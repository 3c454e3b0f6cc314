"""Writes clients/policyfuzz/__init__.pyi, which shows the Python API to editors and type checkers.

The functions get their signatures from models at run time, where such tools cannot see them.
"""

import inspect
import re
import subprocess
import sys
import textwrap
import types
import typing
from pathlib import Path

import policyfuzz

FILE = Path(__file__).parents[1] / "clients" / "policyfuzz" / "__init__.pyi"
_HEADER = "# Written by `make reference`, from the signatures that the package has at run time.\n"


def stub() -> str:
    """Returns the text of the stub."""
    imports: set[str] = set()
    definitions = [_definition(name, imports) for name in policyfuzz.__all__]
    text = "\n".join([_HEADER, *imports, "", f"__all__ = {policyfuzz.__all__}", *definitions])
    for step in (["check", "--fix-only", "--quiet"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "--stdin-filename", FILE]
        text = subprocess.run(
            command, input=text, text=True, capture_output=True, check=True, cwd=FILE.parents[2]
        ).stdout
    return text


def _definition(name: str, imports: set[str]) -> str:
    """Returns the stub of a public name, and adds what that needs to `imports`."""
    value = getattr(policyfuzz, name)
    if not inspect.isclass(value):
        return _function(name, value, imports)
    methods = {key: each for key, each in vars(value).items() if hasattr(each, "__signature__")}
    if not methods:
        imports.add(f"from {value.__module__} import {name}")
        return ""
    # The subclass exists only here, to spell out the keywords of these methods.
    imports.add(f"from {value.__module__} import {name} as _{name}")
    body = "\n".join(_function(key, method, imports) for key, method in methods.items())
    body = re.sub(r"^(def \w+\()", r"\1  # type: ignore[override]\n", body, flags=re.MULTILINE)
    docstring = f'"""{inspect.getdoc(value)}\n"""'
    return f"class {name}(_{name}):\n" + textwrap.indent(f"{docstring}\n{body}", " " * 4)


def _function(name: str, function: object, imports: set[str]) -> str:
    """Returns a function's signature and docstring as source code."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=_Source(_annotation(parameter.annotation, imports)))
        if parameter.annotation is not parameter.empty
        else parameter
        for parameter in signature.parameters.values()
    ]
    returns = _Source(_annotation(signature.return_annotation, imports))
    header = signature.replace(parameters=parameters, return_annotation=returns)
    docstring = textwrap.indent(f'"""{inspect.getdoc(function)}\n"""', " " * 4)
    return f"def {name}{header}:\n{docstring}"


def _annotation(annotation: object, imports: set[str]) -> str:
    """Returns a type as source code, and adds the names in it to `imports`."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (None, type(None)):
        return "None"
    if isinstance(annotation, list):
        return f"[{', '.join(_annotation(each, imports) for each in annotation)}]"
    if origin in (typing.Union, types.UnionType):
        return " | ".join(_annotation(each, imports) for each in inner)
    if origin is typing.Literal:
        return f"{_annotation(origin, imports)}{list(inner)}"
    if origin:
        return _annotation(origin, imports) + _annotation(list(inner), imports)
    # Python 3.13 defines Path in a private submodule.
    module = annotation.__module__.partition("._")[0]
    if module != "builtins":
        imports.add(f"from {module} import {annotation.__name__}")
    return annotation.__name__


class _Source(str):
    """A text that `inspect` prints without quotes."""

    __repr__ = str.__str__

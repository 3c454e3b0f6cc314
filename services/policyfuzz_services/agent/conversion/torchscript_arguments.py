"""Finds what feeds each argument of a TorchScript module, and in which shape, by trying it.

The file records the arguments' names and types, but no shapes.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from policyfuzz_services.agent.conversion.formats import EXPORT_ADVICE
from policyfuzz_services.agent.conversion.input_layouts import join_parts, stated_history_axis
from policyfuzz_services.agent.conversion.pipeline_builder import (
    Assignment,
    PipelineBuilder,
    history_axis_error,
)
from policyfuzz_services.agent.pipeline import Argument, Feed, InputPart, Signature
from policyfuzz_services.agent.torchscript_policy import (
    call_arguments,
    error_cause,
    select_output,
)
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError

_TENSOR_TYPES = ("Tensor", "Optional[Tensor]")
_MAX_TRIED_SHAPES = 200


class ArgumentsError(SetupError):
    """A module runs on none of the shapes in which the set-up could feed it."""


@dataclass(frozen=True)
class ModuleCall:
    """A way to call a module that works, with the one feed that all its arguments share."""

    signature: Signature
    feed: Feed
    order: Array
    output_size: int


@dataclass(frozen=True)
class _Form:
    """One shape and type in which an argument may take its values, and their order in it."""

    argument: Argument
    order: Array


class ArgumentFinder:
    """Tries a module on the vectors of a pipeline."""

    def __init__(
        self,
        path: Path,
        load: Callable[[], Any],
        builder: PipelineBuilder,
        is_actor: bool,
        output: int | str | None = None,
    ) -> None:
        """`load` returns a new copy of the module, and `output` selects what an encoder returns."""
        self._path, self._load, self._builder = path, load, builder
        self._is_actor, self._output = is_actor, output
        self._declared = {each.name: each for each in load().forward.schema.arguments[1:]}
        names = [name for name, each in self._declared.items() if not each.has_default_value()]
        self.required = names or list(self._declared)[:1]
        """The names of the arguments that must be fed."""
        self._problems: list[str] = []

    def find_call(self, stated: Assignment) -> ModuleCall:
        """Returns the one call that fits the stated inputs, and raises if none or several do."""
        path, declared = self._path, self._declared
        for name in self.required:
            if str(declared[name].type) not in (*_TENSOR_TYPES, "int"):
                raise SetupError(
                    f"{path.name} takes the {declared[name].type} {name}, but only tensors and "
                    f"integers can be fed; {EXPORT_ADVICE}."
                )
        assignment = self._builder.assign(
            path,
            {name: name for name in declared},
            stated,
            lambda choice: any(self._working_calls(choice)),
            declared.keys() - self.required,
        )
        self._problems.clear()
        calls = self._working_calls(assignment)
        if not (found := next(calls, None)):
            given = ", ".join(
                f"{' and '.join(part.name for part in parts)} as {name}"
                for name, parts in assignment.items()
            )
            problem = f"{path.name} does not run on {given} ({self._problems[0]:.200})"
            raise ArgumentsError(str(self._builder.misfit_error(problem, list(assignment))))
        call, forms = found
        for index, (name, parts) in enumerate(assignment.items()):
            if forms[index].order.ndim == 2 and not stated_history_axis(parts):
                self._refuse_if_transposable(assignment, forms, index, name)
        return call

    def _working_calls(self, assignment: Assignment) -> Iterator[tuple[ModuleCall, list[_Form]]]:
        """Yields the calls on which the module runs, beginning with the most usual shapes."""
        for has_batch_axis in (True, False):
            choices = [list(self._forms(*pair, has_batch_axis)) for pair in assignment.items()]
            for forms in itertools.islice(itertools.product(*choices), _MAX_TRIED_SHAPES):
                if call := self._try(assignment, list(forms)):
                    yield call, list(forms)

    def _forms(self, name: str, parts: list[InputPart], has_batch_axis: bool) -> Iterator[_Form]:
        """Yields the shapes and types in which an argument may take the parts."""
        vector = join_parts(parts, self._builder.vectors)
        if str(self._declared[name].type) == "int":
            yield _Form(
                Argument(name=name, shape=(vector.size,), kind="int"), np.arange(vector.size)
            )
            return
        for order in vector.arrangements(stated_history_axis(parts)):
            shape = (1, *order.shape) if has_batch_axis else order.shape
            yield _Form(Argument(name=name, shape=shape), order)
            if vector.size == 1:
                # An index into a table, with or without an axis of its own.
                yield _Form(Argument(name=name, shape=shape[:-1], kind="long"), order)
                yield _Form(Argument(name=name, shape=shape, kind="long"), order)

    def _refuse_if_transposable(
        self, assignment: Assignment, forms: list[_Form], index: int, name: str
    ) -> None:
        """Refuses a history with which the module also runs when its two axes are swapped."""
        argument, order = forms[index].argument, forms[index].order.T
        swapped = _Form(argument.replace(shape=(*argument.shape[:-2], *order.shape)), order)
        if self._try(assignment, [*forms[:index], swapped, *forms[index + 1 :]]):
            raise history_axis_error(self._path, name, assignment[name])

    def _try(self, assignment: Assignment, forms: list[_Form]) -> ModuleCall | None:
        """Calls a new copy of the module on zeros, and returns the call if that works."""
        signature = Signature(arguments=[form.argument for form in forms])
        try:
            with torch.no_grad():
                returned = call_arguments(
                    self._load(), signature, torch.zeros(sum(signature.sizes))
                )
            signature = signature.replace(output=self._wanted_output(returned))
            size = select_output(returned, signature.output).numel()
        except (RuntimeError, TypeError, IndexError, ValueError, torch.jit.Error) as error:
            self._problems.append(error_cause(error))
            return None
        action = self._builder.spaces.action
        # A layer takes the steps of a history for a batch, and then gives an action for each.
        if self._is_actor and action.kind == "box" and size != action.size:
            self._problems.append(f"it gives {size} actions, and not {action.size}")
            return None
        *offsets, total = np.cumsum([0, *signature.sizes]).tolist()
        orders = [form.order.ravel() + offset for form, offset in zip(forms, offsets, strict=True)]
        feed = Feed(parts=list(itertools.chain(*assignment.values())), shape=(total,))
        return ModuleCall(signature, feed, np.concatenate(orders), size)

    def _wanted_output(self, returned: Any) -> int | str | None:
        """Returns the position or key of an encoder's output, which is stated if it has several."""
        if self._is_actor:
            return None
        keys: list[int | str | None] = [None]
        if isinstance(returned, dict | tuple | list):
            keys = list(returned if isinstance(returned, dict) else range(len(returned)))
        if len(keys) == 1 and self._output in (None, 0):
            return keys[0]
        if self._output not in keys:
            outputs = "one output" if keys == [None] else f"the outputs {keys!s:.200}"
            raise SetupError(
                f"{self._path.name} has {outputs}; name the one that goes to the actor as the "
                "encoder's `output`."
            )
        return self._output

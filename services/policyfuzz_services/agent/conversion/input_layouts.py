"""The vectors that can feed a network, and how a history in them is arranged for its input."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.agent.conversion.onnx_ports import Shape
from policyfuzz_services.agent.conversion.target_environment import TargetEnvironment
from policyfuzz_services.agent.pipeline import InputPart
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.spaces import OBSERVATION, TensorSpec
from policyfuzz_services.robot.terms.spec import ObservationGroup


@dataclass(frozen=True, eq=False)
class Vector:
    """An observation tensor, an encoder's output or a joining of those, for one episode."""

    shape: tuple[int, ...]
    steps: Array | None = None
    """The index of each value of a history of whole frames, as (history, frame)."""
    is_irregular: bool = False
    """Whether the values are of several steps, but make no whole frames."""

    @property
    def size(self) -> int:
        """The number of values."""
        return int(np.prod(self.shape))

    def __str__(self) -> str:
        return str(self.size) if self.steps is None else "{} x {}".format(*self.steps.shape)

    def arrangements(self, history_axis: str | None) -> list[Array]:
        """Returns the arrays of indices in which a network may take the values, flat ones first."""
        flat = np.arange(self.size)
        if len(self.shape) > 2:
            return [flat.reshape(self.shape)]
        if self.steps is None:
            return [flat]
        if history_axis is None:
            return [flat, self.steps, self.steps.T]
        stated = self.steps if history_axis == "first" else self.steps.T
        return [stated.ravel(), stated]


def observed_vector(spec: TensorSpec, target: TargetEnvironment, frame_stack: int) -> Vector:
    """Returns one of the target's observation tensors, after the policy's frame stack."""
    shape = (*spec.shape[:-1], spec.shape[-1] * frame_stack) if spec.shape else ()
    if len(shape) == 2:
        return Vector(shape, np.arange(np.prod(shape)).reshape(shape))
    if len(shape) != 1:
        return Vector(shape)
    ages = element_ages(target, spec, frame_stack)
    if not np.ptp(ages):
        return Vector(shape)
    steps = history_steps(np.arange(len(ages)), ages)
    return Vector(shape, steps, is_irregular=steps is None)


def element_ages(target: TargetEnvironment, spec: TensorSpec, frame_stack: int) -> Array:
    """Returns how many steps behind the newest frame each element of a flat observation lies."""
    ages = np.zeros(spec.size, np.int64)
    if (robot := target.robot) and target.info and target.info.robot:
        sizes = iter(target.info.robot.term_sizes)
        for name, group in robot.groups.items():
            widths = list(itertools.islice(sizes, len(group.terms)))
            if (name or OBSERVATION) == spec.name:
                ages = _group_ages(group, widths)
    return np.asarray((np.arange(frame_stack)[::-1, None] + ages).ravel())


def history_steps(positions: Array, ages: Array) -> Array | None:
    """Returns the positions with a row for each of their ages, or None if those are no frames."""
    order = list(dict.fromkeys(ages[positions].tolist()))
    steps = [positions[ages[positions] == age] for age in order]
    is_in_order = sorted(order) in (order, order[::-1])
    return np.stack(steps) if is_in_order and len(set(map(len, steps))) == 1 else None


def join_parts(parts: Sequence[InputPart], vectors: Mapping[str, Vector]) -> Vector:
    """Returns the vector that the parts make, and refuses a part that its source cannot give.

    Histories of one length are also joined frame by frame, for an input that has an axis for them.
    """
    taken = [_taken_vector(part, vectors) for part in parts]
    joined = taken[0]
    if len(taken) > 1:
        *offsets, size = np.cumsum([0, *(vector.size for vector in taken)]).tolist()
        pairs = zip(taken, offsets, strict=True)
        steps = [vector.steps + offset for vector, offset in pairs if vector.steps is not None]
        if len(steps) == len(taken) and len(set(map(len, steps))) == 1:
            joined = Vector((size,), np.hstack(steps))
        else:
            joined = Vector((size,), None, bool(steps) or any(v.is_irregular for v in taken))
    if joined.steps is None and stated_history_axis(parts):
        names = ", ".join(part.name for part in parts)
        raise SetupError(f"The input [{names}] is no history of frames, so it has no history_axis.")
    return joined


def stated_history_axis(parts: Sequence[InputPart]) -> str | None:
    """Returns the `history_axis` that the parts of one input state, if any does."""
    stated = {part.history_axis for part in parts if part.history_axis}
    if len(stated) > 1:
        raise SetupError("The parts of one input should not differ in their history_axis.")
    return stated.pop() if stated else None


def fit_declared_shape(
    vector: Vector, history_axis: str | None, declared: Shape
) -> list[tuple[Array, tuple[int, ...]]]:
    """Returns each order of the values that fits a graph's input, with its shape for one episode.

    More than one means that the shape does not show which axis is the history's.
    """
    # Some graphs are exported for a fixed number of episodes.
    has_fixed_batch = len(declared) > 1 and (declared[0] or 1) > 1
    for axes in [declared, (1, *declared[1:])] if has_fixed_batch else [declared]:
        fits = []
        for order in vector.arrangements(history_axis):
            if (shape := _fill_axes(order.shape, axes)) is not None:
                fits.append((order.ravel(), shape))
                if order.ndim == 1:
                    break
        shape = tuple(size or 1 for size in axes)
        is_plain = len(vector.shape) < 2 and vector.steps is None and not vector.is_irregular
        if is_plain and not fits and np.prod(shape) == vector.size:
            fits.append((np.arange(vector.size), shape))
        if fits:
            return [(order, shape[1:] if shape[:1] == (1,) else shape) for order, shape in fits]
    return []


def _fill_axes(sizes: tuple[int, ...], declared: Shape) -> tuple[int, ...] | None:
    """Returns the declared shape with `sizes` on its axes, in order, and 1 on the others.

    The result is None if they do not fit. The last axes are preferred, since the first is usually
    the batch's.
    """
    sizes = tuple(size for size in sizes if size != 1)
    # Of two free axes behind the batch's, neither is meant for a flat vector.
    if len(sizes) == 1 and declared[1:].count(None) > 1 and sizes[0] not in declared:
        return None
    for places in reversed(list(itertools.combinations(range(len(declared)), len(sizes)))):
        by_axis = dict(zip(places, sizes, strict=True))
        shape = tuple(by_axis.get(axis, 1) for axis in range(len(declared)))
        if all(wanted in (None, size) for wanted, size in zip(declared, shape, strict=True)):
            return shape
    return None


def _taken_vector(part: InputPart, vectors: Mapping[str, Vector]) -> Vector:
    """Returns what one part takes from its source."""
    if part.name not in vectors:
        raise SetupError(
            f"There is no observation group or earlier encoder {part.name!r:.60}; "
            f"{suggest(part.name, vectors)}"
        )
    source = vectors[part.name]
    stop = part.stop or source.size
    if not part.start < stop <= source.size:
        raise SetupError(
            f"{part.name} has {source.size} values, so a part of it cannot have the start "
            f"{part.start} and the stop {stop}."
        )
    if len(part.scale) not in (1, size := stop - part.start):
        raise SetupError(f"{part.name} gives {size} values, but its scale has {len(part.scale)}.")
    if size == source.size:
        return source
    if source.steps is None:
        return Vector((size,), is_irregular=source.is_irregular)
    ages = np.argsort(source.steps.ravel()) // source.steps.shape[1]
    steps = history_steps(np.arange(size), ages[part.start : stop])
    return Vector((size,), steps if steps is not None and len(steps) > 1 else None, steps is None)


def _group_ages(group: ObservationGroup, widths: Sequence[int]) -> Array:
    """Returns the age of each element of a group whose terms have the sizes `widths`.

    A term's own `age` counts only against a younger copy of that term, and not where whole frames
    are stacked: a term that is merely delayed still belongs to the newest frame.
    """
    order = -1 if group.history_order == "oldest_first" else 1
    values = [term.replace(history=1, age=0).model_dump() for term in group.terms]
    term_ages = []
    for term, value, width in zip(group.terms, values, widths, strict=True):
        youngest = min(
            t.age for t, other in zip(group.terms, values, strict=True) if other == value
        )
        delay = term.age - youngest if group.history == 1 else 0
        term_ages.append(delay + np.arange(term.history)[::order].repeat(width))
    return np.asarray((np.arange(group.history)[::order, None] + np.concatenate(term_ages)).ravel())

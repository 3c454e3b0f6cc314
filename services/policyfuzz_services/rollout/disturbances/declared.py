"""One disturbance as a spec declares it: its kind, found by name, and its parameters' values."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import PolicyfuzzError, SetupError, suggest
from policyfuzz_services.domain.events import SEQUENCE_KEYS, event_name
from policyfuzz_services.domain.input_space import Coordinate, Varying
from policyfuzz_services.domain.model import as_list
from policyfuzz_services.domain.physics import Only, Physics
from policyfuzz_services.domain.spec import DisturbanceSpec
from policyfuzz_services.domain.times import Clock, parse_duration
from policyfuzz_services.rollout.disturbances.base import BatchContext, Disturbance, Parameter
from policyfuzz_services.runtime.user_code import find_plugin, list_plugins

_GROUP = "policyfuzz.disturbances"
_BUILT_IN = {
    kind: f"policyfuzz_services.{module}:{kind.title().replace('_', '')}"
    for module, kinds in {
        "rollout.disturbances.noise": (
            *("observation_noise", "action_noise", "observation_bias", "action_scale"),
            "observation_drift",
        ),
        "rollout.disturbances.delays": (
            *("observation_delay", "action_delay", "observation_dropout", "action_dropout"),
        ),
        "rollout.disturbances.calibration": ("encoder_offset", "imu_tilt"),
        "rollout.disturbances.physical": (
            *("attribute", "push", "kick", "friction", "mass", "motor_strength", "damping"),
            *("slope", "soft_ground"),
        ),
        "rollout.disturbances.motors": (
            *("gains", "armature", "joint_friction", "motor_lag", "torque_speed"),
        ),
        "robot.physics.kinds": ("command", "rough_ground", "steps"),
    }.items()
    for kind in kinds
}

_AMOUNT_KEYS = ("range", "normal", "choices", "step", "nominal")
_TIME_FORMS = "a whole number of steps, or a time such as 0.5s or 40ms"


def is_built_in_disturbance(name: str) -> bool:
    """Returns whether policyfuzz itself has a kind of disturbance with this name."""
    return name in _BUILT_IN


def find_disturbance_kind(name: str) -> type[Disturbance]:
    """Returns the class of a built-in or installed kind of disturbance, or refuses the name."""
    entry = find_plugin(name, _GROUP, _BUILT_IN)
    if entry is None:
        raise SetupError(f"There is no such kind; {suggest(name, list_plugins(_GROUP, _BUILT_IN))}")
    kind = entry.load()
    if not (isinstance(kind, type) and issubclass(kind, Disturbance)):
        raise SetupError(f"Its plug-in {entry.value} should be a subclass of Disturbance.")
    return kind


class ParameterValue:
    """What a spec gives for one parameter of a disturbance: a fixed value, or one that varies."""

    def __init__(self, name: str, parameter: Parameter, written: Any, clock: Clock) -> None:
        """Parses and checks a parameter as it is written: a fixed value, a range or choices."""
        self._name, self._parameter, self._clock = name, parameter, clock
        self.varies = isinstance(written, dict)
        if isinstance(written, list) and not parameter.takes_any:
            raise SetupError(
                f"{name!r} should be a number; to vary it, write {{range: {written!r:.60}}} or "
                f"{{choices: {written!r:.60}}}."
            )
        keys = dict(written) if self.varies else {"choices": [written]}
        amounts = [amount for key in _AMOUNT_KEYS if key in keys for amount in as_list(keys[key])]
        self.in_seconds = parameter.is_time and any(parse_duration(a) is not None for a in amounts)
        self._labels = as_list(keys.get("choices", []))
        if not (parameter.takes_any and self._labels):
            for key in _AMOUNT_KEYS:
                if keys.get(key) is not None:
                    numbers = [self._parse_number(value, key) for value in as_list(keys[key])]
                    keys[key] = numbers if isinstance(keys[key], list) else numbers[0]
        if parameter.is_time and not self.in_seconds and not self._labels:
            keys["integer"] = True
        self._varying = self._check_limits(Varying.parse(keys, f"In {name!r}"))
        if parameter.refuses_too_short:
            self._refuse_too_short()

    def coordinate(self, name: str, neutral: Any) -> Coordinate:
        """Returns the parameter's coordinate, by default nominal at the value nearest `neutral`."""
        varying, parameter = self._varying, self._parameter
        if self.in_seconds and varying.choices:
            labels = [f"{seconds:g}s" for seconds in varying.choices]
        else:
            labels = [f"{c:.15g}" if isinstance(c, float) else "" for c in varying.choices]
        coordinate = varying.coordinate(name)
        coordinate = coordinate.replace(
            labels=[new or old for new, old in zip(labels, coordinate.labels, strict=True)],
            role="circumstance" if parameter.is_circumstance else "disturbance",
            unit="s" if self.in_seconds else "",
        )
        if parameter.is_circumstance or coordinate.nominal is not None:
            return coordinate
        return coordinate.replace(nominal=self._nearest_stored_value(neutral))

    def column(self, stored: Array) -> Array:
        """Converts elements of inputs into the disturbance's values, with times in steps.

        A fixed value takes zeros as its elements.
        """
        values = stored
        if choices := self._varying.choices:
            table = np.fromiter(choices, object if self._parameter.takes_any else np.float64)
            values = table[stored.astype(np.int64)]
        elif self._varying.integer and self._parameter.takes_any:
            values = stored.astype(np.int64)
        if not self._parameter.is_time:
            return values
        if self._parameter.is_continuous:
            return values if self.in_seconds else values * self._clock.step_seconds
        parts = self._clock.substeps if self._parameter.is_delay else 1
        return self._clock.to_steps(values, self.in_seconds, parts)

    @property
    def is_neutral_at_nominal(self) -> bool:
        """Whether the value does nothing when it is nominal, in any environment."""
        if (neutral := self._parameter.neutral) is None:
            return False
        nominal = self.coordinate("", neutral).nominal
        return nominal is not None and bool(self._varying.value(nominal) == neutral)

    def extremes(self) -> Array:
        """Returns the elements of inputs that are worth a trial: each choice, or both bounds."""
        choices = self._varying.choices
        return np.arange(len(choices), dtype=float) if choices else np.array(self._varying.bounds)

    def _parse_number(self, value: Any, key: str) -> float:
        """Reads one number of the declaration; in seconds if any of its times has a unit."""
        if self.in_seconds and (seconds := parse_duration(value)) is not None:
            return seconds
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        is_time = self._parameter.is_time
        if not math.isfinite(number) or (is_time and key != "normal" and not number.is_integer()):
            expected = _TIME_FORMS if is_time else "a number"
            raise SetupError(f"{self._name!r} should be {expected}, not {value!r:.60}.")
        return number * self._clock.step_seconds if self.in_seconds and number else number

    def _check_limits(self, varying: Varying) -> Varying:
        """Returns the values with a normal distribution cut to the limits; refuses any beyond."""
        if self._parameter.takes_any:
            return varying
        step = self._clock.step_seconds if self.in_seconds else 1
        least, most = self._parameter.least * step, self._parameter.most * step
        if varying.normal and not varying.range and least <= varying.normal[0] <= most:
            low, high = varying.bounds
            varying = varying.replace(range=[max(low, least), min(high, most)])
        numbers: Any = varying.choices or varying.bounds
        if min(numbers) < least or max(numbers) > most:
            unit = "s" if self.in_seconds else ""
            span = f"from {least:g} to {most:g}{unit}" if most < math.inf else f"{least:g} or more"
            worst = min(numbers) if min(numbers) < least else max(numbers)
            raise SetupError(f"{self._name!r} should be {span}, not {worst:g}{unit}.")
        return varying

    def _refuse_too_short(self) -> None:
        """Refuses a delay whose longest time is not 0, and yet is rounded to 0."""
        numbers: Any = self._varying.choices or self._varying.bounds
        if max(numbers) > 0 and not self.column(self.extremes()).any():
            tick = 1_000 * self._clock.step_seconds / self._clock.substeps
            raise SetupError(
                f"{self._name!r} would do nothing, since delays are rounded to {tick:g} ms here."
            )

    def _nearest_stored_value(self, neutral: Any) -> float | None:
        """Returns the element of an input whose value lies nearest to `neutral`."""
        varying = self._varying
        if neutral in varying.choices:
            return float(varying.choices.index(neutral))
        choices: Any = varying.choices
        if not all(isinstance(choice, int | float) for choice in (neutral, *choices)):
            return 0.0 if choices else None
        if choices:
            return float(np.argmin(np.abs(np.array(choices, dtype=float) - neutral)))
        return float(np.clip(round(neutral) if varying.integer else neutral, *varying.bounds))


@contextmanager
def naming_errors(name: str, kind: str) -> Iterator[None]:
    """Returns a context that puts a disturbance's name and kind before an error's text."""
    try:
        yield
    except PolicyfuzzError as error:
        subject = f"The disturbance {name!r} of the kind {kind!r:.60}"
        raise type(error)(f"{subject} is refused. {error}") from error


class DeclaredDisturbance:
    """One disturbance of a spec, or one of its events, checked against its kind."""

    def __init__(self, name: str, spec: DisturbanceSpec, clock: Clock, number: int = 0) -> None:
        """Looks up the disturbance's kind, and parses and checks the keys that it is given."""
        self.disturbance, self.number, self.kind_name = name, number, spec.kind
        self.name = event_name(name, number)
        self.kind = kind = find_disturbance_kind(spec.kind)
        written = spec.parameters
        self._parameters = {**kind.parameters_for(written), **kind.window}
        self._check_keys(written)
        self._text = {k: _parse_text(k, written[k]) for k in kind.settings if k in written}
        self._only = _parse_only(written["only"]) if "only" in written else ()
        self._amounts = {
            key: ParameterValue(key, parameter, written[key], clock)
            for key, parameter in self._parameters.items()
            if key in written
        }
        self._sizes = [key for key in self._amounts if not self._parameters[key].is_circumstance]
        self._varying = [key for key, amount in self._amounts.items() if amount.varies]
        self.coordinates: list[Coordinate] = []
        """A coordinate of the input space for each parameter that varies, after `try_out`."""

    @property
    def dim(self) -> int:
        """The number of parameters that vary."""
        return len(self._varying)

    @property
    def is_neutral_at_nominal(self) -> bool:
        """Whether it has amounts, and does nothing when they are all nominal."""
        amounts = [self._amounts[key] for key in self._sizes]
        return bool(amounts) and all(amount.is_neutral_at_nominal for amount in amounts)

    def has_amount(self, values: Arrays) -> Array:
        """Marks the episodes in which not every amount is neutral, or all if it has no amounts."""
        is_off = [values[key] != self._parameters[key].neutral for key in self._sizes]
        return np.asarray(np.any(is_off, axis=0) if is_off else np.ones(len(values["at"]), bool))

    def try_out(
        self, physics: Physics, new_context: Callable[[Array], BatchContext], earliest: int = 0
    ) -> Disturbance:
        """Finds the coordinates, and returns the disturbance after a trial at their extremes.

        The trial finds errors early. `new_context` makes a batch's context from its seeds, and
        `earliest` is the first step at which the events before this one let it start.
        """
        with naming_errors(self.disturbance, self.kind_name):
            for key in self._varying:
                neutral = self._parameters[key].neutral
                if neutral is None:
                    neutral = self.kind.neutral(key, physics, {**self._text, "only": self._only})
                self.coordinates.append(
                    self._amounts[key].coordinate(f"{self.name}.{key}", neutral)
                )
            inputs = self.extremes()
            context = new_context(np.zeros(len(inputs), np.uint64))
            trial = self.start(context, self.values(inputs))
            if (start := max(earliest, trial.starts.min())) >= context.horizon:
                subject = f"Its event {self.number}" if self.number else "It"
                raise SetupError(
                    f"{subject} would never act: it starts at step {start:,}, and episodes end "
                    f"after {context.horizon:,} steps."
                )
            if (trial.ends == trial.starts).all():
                raise SetupError("It would never act: 'lasts' is no more than half a step.")
            for row in range(len(inputs)):
                trial.try_out(row, physics)
        return trial

    def start(self, context: BatchContext, values: Arrays) -> Disturbance:
        """Returns the disturbance set up for one batch, whose episodes have these `values`."""
        return self.kind(self.name, context, values, list(self._amounts), self._text, self._only)

    def values(self, inputs: Array) -> Arrays:
        """Returns each given or default parameter's values, as a column over the episodes."""
        stored, count = dict(zip(self._varying, inputs.T, strict=True)), len(inputs)
        columns = {
            key: np.full(count, parameter.neutral, np.int64 if parameter.is_time else np.float64)
            for key, parameter in self._parameters.items()
            if parameter.neutral is not None
        }
        zeros = np.zeros(count)
        return columns | {k: a.column(stored.get(k, zeros)) for k, a in self._amounts.items()}

    def extremes(self) -> Array:
        """Returns inputs in which each coordinate takes each of its choices, or both its bounds."""
        ends = [self._amounts[key].extremes() for key in self._varying]
        count = max(map(len, ends), default=1)
        return np.array([np.resize(column, count) for column in ends]).reshape(len(ends), count).T

    def _check_keys(self, written: dict[str, Any]) -> None:
        """Refuses unknown, missing and conflicting keys, and a declaration that does nothing."""
        kind = self.kind
        window = kind.window if kind.takes_window else ()
        known = [*kind.parameters_for(written), *window, *kind.settings]
        if kind.takes_window:
            known += SEQUENCE_KEYS
        if kind.takes_only:
            known.append("only")
        for key in written:
            if key not in known:
                raise SetupError(f"It takes no {key!r:.60}; {suggest(key, known)}")
        for key, is_required in kind.settings.items():
            if is_required and key not in written:
                raise SetupError(f"{key!r} is missing.")
        if len(both := [key for key in kind.alternatives if key in written]) > 1:
            raise SetupError(f"Give only one of {' and '.join(both)}.")
        amounts = [key for key, value in kind.parameters.items() if not value.is_circumstance]
        if amounts and not any(key in written for key in amounts):
            raise SetupError(f"It would do nothing; give {' or '.join(amounts)}.")


def _parse_text(key: str, value: Any) -> str:
    """Returns the value of a key that takes text, and refuses anything else."""
    if not isinstance(value, str):
        raise SetupError(f"{key!r} should be text, and cannot vary; {value!r:.60} is not.")
    return value


def _parse_only(written: Any) -> Only:
    """Returns the indices and names under `only` as a list, and refuses anything else."""
    only = as_list(written)
    if not only or not all(type(pick) in (int, str) for pick in only):
        raise SetupError(f"'only' should list indices or names, not {written!r:.60}.")
    return only

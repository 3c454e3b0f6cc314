"""A user's script, kept open to be traced and to run episodes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.harness.live import LiveEpisodes, as_speeds
from policyfuzz_services.robot.scripts.harness.messages import (
    TORQUE_SQUARES,
    Changes,
    LiveRequest,
    LoopExit,
    Plan,
    Report,
    ScriptEndedError,
    TraceRequest,
)
from policyfuzz_services.robot.scripts.harness.planning import make_plan
from policyfuzz_services.robot.scripts.harness.processes import ScriptProcesses
from policyfuzz_services.robot.scripts.harness.variables import speeds_by_variable
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.scripts.trace import Excitation, Trace
from policyfuzz_services.runtime.forks import CAN_FORK

_OUTLINE_CALLS = 12
_DURATION_NOISES = (0.0, 0.03)


class Script:
    """A script that has been started, and whose policy steps have been found."""

    def __init__(
        self,
        spec: ScriptSpec,
        *,
        step_timeout: float = 60.0,
        forks: bool | None = None,
        finds_variables: bool = False,
    ) -> None:
        """Starts the script, or raises `SetupError`.

        Without `forks`, the script starts anew for each episode. With `finds_variables`, all
        variables that are named like a command are watched.
        """
        if forks is None:
            forks = CAN_FORK and not os.environ.get("POLICYFUZZ_NO_FORK")
        self.spec, self._variables = spec, speeds_by_variable(spec.command)
        self.forks = forks
        self._models: dict[int, Any] = {}
        self._processes = ScriptProcesses(
            spec, step_timeout, forks=forks, finds_variables=finds_variables
        )
        self.name = self._processes.name
        try:
            self._plan, self.survey = make_plan(self._processes)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Script":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def action_output(self) -> str:
        """The key of the action among the actor's outputs."""
        return self._plan.action_output

    @cached_property
    def outline(self) -> Trace:
        """A short undisturbed trace, for the model and the shapes of the networks."""
        return self.trace([Excitation(calls=_OUTLINE_CALLS)])[0]

    def trace(
        self,
        excitations: Sequence[Excitation],
        command: Sequence[str] | None = None,
        *,
        ignores_stops: bool = True,
    ) -> list[Trace]:
        """Returns a trace of one run for each excitation.

        `command` names watched variables that take the place of the spec's. With `ignores_stops`,
        the main loop goes on past a safety stop.
        """
        variables = self._variables if command is None else speeds_by_variable(command)
        return [
            self._trace(excitation, variables, ignores_stops=ignores_stops)
            for excitation in excitations
        ]

    def start(
        self,
        seeds: Sequence[int] | Array,
        *,
        fields: Sequence[str] = ("qpos", "qvel"),
        stops: Sequence[int] = (-1,),
        commands: Array | None = None,
        changes: Mapping[int, Changes] | None = None,
    ) -> LiveEpisodes:
        """Starts an episode for each seed, and returns when all are at their first policy step.

        `fields` are those of `MjData` to report, and `stops` the networks whose inputs may be
        changed. `changes` are made before the first physics step.
        """
        outline, shapes = self.outline, self._field_shapes(fields)
        report = Report(
            fields={name: int(np.prod(shape)) for name, shape in shapes.items()},
            inputs=[
                {name: values[0].size for name, values in network.inputs.items()}
                for network in outline.networks
            ],
            action=outline.actions.shape[1],
        )
        requests = [
            LiveRequest(
                seed=int(seed),
                variables=self._variables,
                plan=self._plan,
                report=report,
                stops=frozenset(stop % len(outline.networks) for stop in stops),
                command=None if commands is None else as_speeds(commands[row]),
                changes=(changes or {}).get(row),
            )
            for row, seed in enumerate(seeds)
        ]
        return LiveEpisodes(self._processes, requests, report, shapes)

    def close(self) -> None:
        """Ends the script's processes, and removes all that they have written."""
        self._processes.close()

    def _field_shapes(self, fields: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of these fields of the data."""
        others = {"warning": self._data.warning.number, TORQUE_SQUARES: self._data.qvel}
        return {
            name: np.shape(others[name] if name in others else getattr(self._data, name))
            for name in fields
        }

    @cached_property
    def _data(self) -> Any:
        """Data of the script's model, for the shapes of its fields."""
        return mujoco.MjData(self.outline.model)

    def _trace(
        self, excitation: Excitation, variables: dict[str, int], *, ignores_stops: bool = True
    ) -> Trace:
        """Returns one trace, for which the script's main loop goes on if it would end sooner.

        Only the end of the script's duration stays ignored afterwards. A live episode obeys every
        other exit, such as a safety stop, and so does this run without `ignores_stops`.
        """
        plan, first_end = self._plan, None
        while True:
            try:
                return self._run(excitation, variables, plan)
            except SetupError as error:
                first_end = first_end or error
                way_out = error.loop if isinstance(error, ScriptEndedError) else None
                if not way_out or way_out in plan.ignored_exits:
                    raise first_end from None
                if self._is_duration(way_out, excitation.calls):
                    self._plan = _ignoring(self._plan, way_out)
                elif not ignores_stops:
                    raise
                plan = _ignoring(plan, way_out)

    def _run(self, excitation: Excitation, variables: dict[str, int], plan: Plan) -> Trace:
        """Returns the trace of one run under a plan."""
        request = TraceRequest(
            seed=excitation.seed,
            variables=variables,
            plan=plan,
            excitation=excitation,
            known_models=frozenset(self._models),
        )
        answer: tuple[int, Trace] = self._processes.ask(request)
        model_hash, trace = answer
        return replace(trace, model=self._models.setdefault(model_hash, trace.model))

    def _is_duration(self, way_out: LoopExit, calls: int) -> bool:
        """Whether an exit reads like a duration, and ends runs that differ at the same step."""
        if not way_out.is_named_like_duration:
            return False
        ends = set()
        for noise in _DURATION_NOISES:
            try:
                self._run(Excitation(calls=calls, action_noise=noise), {}, self._plan)
            except ScriptEndedError as ended:
                ends.add((ended.loop, ended.calls))
            else:
                return False
        return [loop for loop, _ in ends] == [way_out]


def _ignoring(plan: Plan, way_out: LoopExit) -> Plan:
    """Returns a plan in which the main loop does not end on this condition."""
    return replace(plan, ignored_exits=plan.ignored_exits | {way_out})

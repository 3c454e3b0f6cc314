"""The episodes that run by themselves, and then send a record: a survey and a trace."""

import copy
import sys
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np
import xxhash

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.robot.scripts.harness.child import places
from policyfuzz_services.robot.scripts.harness.child.calls import NetworkCall
from policyfuzz_services.robot.scripts.harness.child.episode import Episode, PlannedEpisode
from policyfuzz_services.robot.scripts.harness.child.stand_ins import missing_modules
from policyfuzz_services.robot.scripts.harness.messages import (
    Survey,
    SurveyedCall,
    SurveyRequest,
    TraceRequest,
)
from policyfuzz_services.robot.scripts.trace import DATA_FIELDS, Network, Trace

if TYPE_CHECKING:
    from policyfuzz_services.robot.scripts.harness.child.control import Control

_LEAST_ROUNDS = 6
_MOST_CALLS_AT_ONCE = 5_000
_NUDGE = 0.05

_Columns = dict[str, list[Any]]


class SurveyEpisode(Episode):
    """Lists the calls of all networks, and counts the steps of every `MjData`."""

    def __init__(self, control: "Control", request: SurveyRequest) -> None:
        super().__init__(control, request)
        self._request, control.brightness = request, request.brightness
        self._calls: list[SurveyedCall] = []
        self._rounds: dict[int, float] = {}
        """The time of each physics step before which a network was called."""
        self._steps: Counter[Any] = Counter()
        self._calls_at_once = 0

    def adopts(self, data: Any) -> bool:
        self.data = data
        return True

    def after_step(self) -> None:
        self._steps[self.data] += 1
        self._calls_at_once = 0

    def call_network(self, call: NetworkCall) -> None:
        request = self._request
        self.stack = places.stack_of(sys._getframe())
        self._rounds[self.substeps] = self.seconds
        if len(self._rounds) > _LEAST_ROUNDS:
            _, start, *_ = self._rounds.values()
            if self.seconds - start >= request.seconds:
                self._finish()
        self._calls_at_once += 1
        if self._calls_at_once > _MOST_CALLS_AT_ONCE:
            self.control.fail(
                f"calls its policy{places.here()}, but never steps MuJoCo in that thread with "
                "mj_step, or with mj_step1 and mj_step2."
            )
        call.run()
        if len(self._calls) in request.nudged_calls and request.nudged_output in call.outputs:
            output = call.outputs[request.nudged_output]
            # Toward zero, so that a clip does not hide it.
            call.replace_output(request.nudged_output, output / 2 + _NUDGE)
        sizes = {name: v.size for name, v in call.outputs.items() if v.dtype.kind == "f"}
        self._calls.append(
            SurveyedCall(
                substep=self.substeps,
                signature=call.signature,
                stack=self.stack,
                output_sizes=sizes,
            )
        )
        self.control.command.give(None)
        self.count_call()
        self.show_progress()

    def _finish(self) -> None:
        """Sends the survey."""
        control, command = self.control, self.control.command
        data = self._steps.most_common(1)[0][0]
        constant = {n: v.size for n, v in command.last_reads.items() if n not in command.varying}
        control.finish(
            Survey(
                calls=self._calls,
                data=control.index_of(data),
                control_count=data.model.nu,
                final_state=data.qpos.tobytes() + data.qvel.tobytes(),
                has_rendered=control.has_rendered,
                uses_torch=bool(control.shortcuts),
                constant_variables=constant,
                missing_modules=missing_modules(),
            )
        )


class TracedEpisode(PlannedEpisode):
    """Stirs a run up as an excitation says, and records it."""

    def __init__(self, control: "Control", request: TraceRequest) -> None:
        super().__init__(control, request)
        self._excitation = request.excitation
        self._generator = np.random.default_rng(request.excitation.seed % 2**64)
        self._known_models, self._model_hash = request.known_models, 0
        self._model: Any = None
        self._kick: Any = None
        self._at_calls: _Columns = defaultdict(list)
        self._before_substeps: _Columns = defaultdict(list)
        self._inputs: list[_Columns] = [defaultdict(list) for _ in self.plan.networks]
        self._outputs: list[_Columns] = [defaultdict(list) for _ in self.plan.networks]
        self._sources: list[set[tuple[str, str | None]]] = [set() for _ in self.plan.networks]
        self._exported: dict[int, bytes | None] = {}
        self._commands: list[Array | None] = []
        self._substep_of_call: list[int] = []
        control.command.give(self._excitation.commands.get(0))

    def before_step(self, model: Any) -> None:
        self._start = {
            name: np.array(getattr(self.data, name)) for name in ("time", "qpos", "qvel")
        }

    def after_step(self) -> None:
        # A callback sets the controls within the step.
        used = {"ctrl": self.data.ctrl, "qfrc_applied": self.data.qfrc_applied}
        _append(self._before_substeps, self._start | used)
        if self._kick is not None:
            self._apply_kick()

    def call_planned(self, call: NetworkCall, place: int, *, is_actor: bool) -> None:
        if not place:
            self._begin_step()
        _append(self._inputs[place], call.inputs)
        self._sources[place].add((call.kind, call.file))
        if self._excitation.exports and place not in self._exported:
            self._exported[place] = call.export()
        call.run()
        if is_actor:
            self._excite(call)
        _append(self._outputs[place], call.outputs)

    def _begin_step(self) -> None:
        """Records the state at a policy step, or sends the trace if there have been enough."""
        if self.calls >= self._excitation.calls:
            self.control.finish((self._model_hash, self._trace()))
        if not self.calls:
            self._model_hash = _hash_model(self.data.model)
            if self._model_hash not in self._known_models:
                self._model = copy.copy(self.data.model)
        self.stack = places.stack_of(sys._getframe())
        _append(self._at_calls, {name: getattr(self.data, name) for name in DATA_FIELDS})
        self._substep_of_call.append(self.substeps)
        self._commands.append(self.control.command.present_speeds())
        self.show_progress()

    def _excite(self, call: NetworkCall) -> None:
        """Changes the action, and sets the kick and the command for the coming step."""
        excitation, name = self._excitation, self.plan.action_output
        action = call.outputs[name]
        if size := excitation.forced_actions.get(self.calls):
            call.replace_output(
                name, size * np.asarray(self._generator.uniform(-1, 1, action.shape))
            )
        elif excitation.action_noise:
            noise = self._generator.normal(0, excitation.action_noise, action.shape)
            call.replace_output(name, action + noise)
        self._kick = excitation.kicks.get(self.calls)
        self.control.command.give(excitation.commands.get(self.calls + 1))

    def _apply_kick(self) -> None:
        """Adds the kick to the velocity of the first free joint, if there is one."""
        model = self.data.model
        for first in model.jnt_dofadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value][:1]:
            self.data.qvel[first : first + 3] += self._kick
        self._kick = None

    def _trace(self) -> Trace:
        """Returns the trace of the policy steps so far."""
        networks: list[Network] = []
        for sources, inputs, outputs in zip(
            self._sources, self._inputs, self._outputs, strict=True
        ):
            kind, file = next(iter(sources))
            networks.append(
                Network(
                    kind=kind,
                    # A script that switches between networks has no one file.
                    file=file if len(sources) == 1 else None,
                    inputs=_stacked(inputs),
                    outputs=_stacked(outputs),
                    exported=self._exported.get(len(networks)),
                )
            )
        scene_file = self.control.scene_files.get(self.data.model)
        known = {scene_file, *(network.file for network in networks)}
        commands = [speeds for speeds in self._commands if speeds is not None]
        return Trace(
            model=self._model,
            scene_file=scene_file,
            networks=networks,
            actions=networks[-1].outputs[self.plan.action_output].reshape(self.calls, -1),
            commands=np.array(commands) if len(commands) == self.calls else None,
            at_calls=_stacked(self._at_calls),
            before_substeps=_stacked(self._before_substeps),
            substep_of_call=np.array(self._substep_of_call),
            files_read=[file for file in self.control.files.read if file not in known],
        )


def _hash_model(model: Any) -> int:
    """Returns a hash of a model's arrays and options, without copying them."""
    hasher = xxhash.xxh3_64()
    for owner in (model, model.opt):
        for name in dir(owner):
            if isinstance(value := getattr(owner, name), np.ndarray | int | float):
                hasher.update(np.ravel(value).data)
    return hasher.intdigest()


def _append(columns: _Columns, values: Arrays) -> None:
    """Adds a copy of each array to its column."""
    for name, value in values.items():
        columns[name].append(np.array(value))


def _stacked(columns: _Columns) -> Arrays:
    """Returns each column as one array."""
    return {name: np.array(values) for name, values in columns.items()}

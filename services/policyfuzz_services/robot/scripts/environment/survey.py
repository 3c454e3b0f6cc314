"""A script that is kept running, with all that its traces have shown."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary, finalize

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import ScriptInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.derivation.controls import fit_controls
from policyfuzz_services.robot.scripts.derivation.excitations import control_runs, trace_runs
from policyfuzz_services.robot.scripts.environment.columns import InputColumns, column_probe
from policyfuzz_services.robot.scripts.environment.keys import CONTROL_KEYS
from policyfuzz_services.robot.scripts.harness.commands import check_command
from policyfuzz_services.robot.scripts.harness.messages import ScriptEndedError
from policyfuzz_services.robot.scripts.harness.script import Script
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.scripts.trace import Excitation, Trace

_INCLUDE = re.compile(rb"""<(?:include|model)\s[^>]*file\s*=\s*["']([^"']+)""")


class SurveyedScript:
    """One running script, which all the environments of a process that name it share."""

    def __init__(self, spec: ScriptSpec, step_timeout: float) -> None:
        """Starts the script, and refuses a command's variable that has no effect."""
        self.script = script = Script(spec, step_timeout=step_timeout)
        finalize(self, script.close)
        self.outline = self._longest = script.outline
        self.obeyed_speeds = check_command(script)
        """Whether each of the three speeds reaches the networks."""

    @cached_property
    def columns(self) -> InputColumns:
        """What the inputs of the script's networks show."""
        try:
            (trace,) = self.script.trace([column_probe(bool(self.script.spec.command))])
        except SetupError:
            # A script may stop itself at the probe's large actions.
            trace = self._longest
        return InputColumns(trace)

    @cached_property
    def control_keys(self) -> dict[str, Any] | str:
        """The fitted keys that say how the script drives its joints, or else why there are none."""
        try:
            fitted = fit_controls([run.trace for run in trace_runs(self.script, control_runs())])
        except SetupError as error:
            return str(error)
        return {key: fitted[key] for key in CONTROL_KEYS if key in fitted}

    @cached_property
    def holds_robot(self) -> bool:
        """Whether, in each of its first steps, the script pins its robot or applies a force."""
        if _pins_base(self.outline):
            return True
        model, forces = self.outline.model, self.outline.before_substeps["qfrc_applied"]
        is_free = model.jnt_type[model.dof_jntid] == mujoco.mjtJoint.mjJNT_FREE.value
        if forces[self.outline.substep_of_call[1] :, is_free].any(axis=1).all():
            return True
        with closing(self.script.start([0], fields=("xfrc_applied",), stops=())) as live:
            for _ in self.outline.actions[1:]:
                live.step([0])
                if not live.state["xfrc_applied"].any():
                    return False
        return True

    def undisturbed(self, steps: int) -> Trace:
        """Returns a run of at least so many steps, and refuses a script that ends sooner."""
        if len(self._longest.actions) < steps:
            try:
                (self._longest,) = self.script.trace([Excitation(calls=steps)])
            except ScriptEndedError as error:
                raise SetupError(
                    f"{error} An episode has {steps:,} steps; set env.horizon to "
                    f"{max(error.calls - 1, 1):,} or less, or let the script run longer."
                ) from error
        return self._longest

    def own_command(self, steps: int) -> Array | None:
        """Returns the script's own speed command; None unless it is known and always the same."""
        commands = self.undisturbed(steps).commands
        if commands is None or self._other_seed.commands is None:
            return None
        commands = np.nan_to_num(np.vstack([commands[:steps], self._other_seed.commands]))
        return None if np.ptp(commands, axis=0).any() else np.asarray(commands[0])

    def info(self) -> ScriptInfo:
        """Returns the files that the script has read so far."""
        trace, spec = self._longest, self.script.spec
        folder = Path(spec.folder or ".").absolute()
        names = [spec.file, *(network.file for network in trace.networks), *trace.files_read]
        files = [folder / name for name in names if name]
        # ONNX Runtime opens a graph's separate weights unseen.
        files += [file.with_name(f"{file.name}.data") for file in files if file.suffix == ".onnx"]
        if trace.scene_file:
            files += _with_includes(folder / trace.scene_file)
        actor = trace.networks[-1].file
        return ScriptInfo(
            files=sorted({str(file.resolve()) for file in files if file.is_file()}),
            actor_file=actor and str(folder / actor),
        )

    @cached_property
    def _other_seed(self) -> Trace:
        """A short run with other random numbers."""
        return self.script.trace([Excitation(calls=len(self.outline.actions), seed=1)])[0]


_running: WeakValueDictionary[tuple[str, float], SurveyedScript] = WeakValueDictionary()


def survey_script(spec: ScriptSpec, step_timeout: float) -> SurveyedScript:
    """Returns the running script, and starts it unless another environment has done so."""
    key = spec.model_dump_json(), step_timeout
    _running[key] = surveyed = _running.get(key) or SurveyedScript(spec, step_timeout)
    return surveyed


def _pins_base(trace: Trace) -> bool:
    """Whether the height, the orientation or the spin of the base is the same in every step.

    No simulated robot keeps one of them to the last bit, unless the script writes it.
    """
    model, states = trace.model, trace.before_substeps
    is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value
    steps = trace.substep_of_call[1:-1]
    if not is_free.any() or len(steps) < 2:
        return False
    # The robot is the heaviest of the free bodies; another may be an object at rest.
    joint = np.argmax(is_free * model.body_subtreemass[model.jnt_bodyid])
    pose = states["qpos"][steps, model.jnt_qposadr[joint] :]
    velocity = states["qvel"][steps, model.jnt_dofadr[joint] :]
    parts = pose[:, 2], pose[:, 3:7], velocity[:, 3:6]
    return any((part == part[0]).all() for part in parts)


def _with_includes(scene: Path) -> Iterator[Path]:
    """Yields a scene's file and those that it includes, which MuJoCo opens unseen."""
    waiting, seen = [scene], set()
    while waiting:
        if (file := waiting.pop().resolve()) not in seen:
            seen.add(file)
            yield file
            with suppress(OSError):
                names = [name.decode() for name in _INCLUDE.findall(file.read_bytes())]
                waiting += [root / name for name in names for root in (scene.parent, file.parent)]

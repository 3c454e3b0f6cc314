"""Derives a robot's keys from a script, and collects the fresh runs on which they are proved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.scene.base import Base
from policyfuzz_services.robot.scripts.derivation import excitations, scene_keys
from policyfuzz_services.robot.scripts.derivation.columns import Column, explain_columns
from policyfuzz_services.robot.scripts.derivation.controls import ControlFit
from policyfuzz_services.robot.scripts.derivation.excitations import Run, trace_runs
from policyfuzz_services.robot.scripts.derivation.fitting import (
    NotDerivedError,
    agree,
    fit_line,
)
from policyfuzz_services.robot.scripts.derivation.layout import Keys, TermWriter
from policyfuzz_services.robot.scripts.derivation.networks import Wiring
from policyfuzz_services.robot.scripts.derivation.sources import Samples
from policyfuzz_services.robot.scripts.derivation.unexplained import Unexplained
from policyfuzz_services.robot.scripts.harness.script import Script
from policyfuzz_services.robot.scripts.replay import Replay, load_setup, new_batch
from policyfuzz_services.robot.scripts.trace import Excitation
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT, lacks_rate

_FITTED_SECONDS, _PROVED_SECONDS = 12, 30
_FIT_SEED, _PROOF_SEED = 0, 1
_FASTEST_COMMAND = 5
# In m or rad. A speed counts as the way that it covers in `_START_SECONDS`.
_SAME_START, _SIMILAR_START, _START_SECONDS = 1e-5, 0.1, 0.05
_RAMP_STEPS, _SHORTEST_RAMP = 10, 20


@dataclass(kw_only=True)
class _Explanation:
    """The columns of each group, as one choice of a task and of the action's clip explains them."""

    task: Keys
    controls: ControlFit
    samples: Samples
    columns: dict[str, list[Column]]

    @property
    def unexplained(self) -> int:
        """The number of columns that have no explanation."""
        return sum(bool(c.reading.problem) for columns in self.columns.values() for c in columns)


@dataclass(kw_only=True)
class Derivation(Assumptions):
    """What is known of a script's adapter. Each step adds to it, or raises `NotDerivedError`."""

    script: Script
    progress: Callable[[str], None]
    robot: Keys = field(default_factory=dict)
    """The robot's keys, as far as they have been found. Only a proof shows that they hold."""
    command_limits: dict[int, list[float]] = field(default_factory=dict)
    """The bounds to which the script clips each of the speeds, if it does."""
    _thresholds: set[float] = field(default_factory=set)

    def fit_controls(self) -> None:
        """Finds the keys of the joints, their gains and the action."""
        self.progress("the joints, the gains and the action's scale")
        self._runs = trace_runs(self.script, excitations.control_runs(_FIT_SEED))
        if not self._runs:
            raise NotDerivedError("The script stops as soon as its actions are disturbed.")
        self._first = first = self._runs[0].trace
        self._scene, self._scene_keys = scene_keys.load_scene(first)
        self._control_traces = [run.trace for run in self._runs]
        self._controls = self._fit_controls(clips_actions=True)
        # A residual term means nothing without its motion, which only the observation shows.
        self.robot = {} if self._controls.is_residual else self._controls.keys()

    def fit_observation(self) -> None:
        """Finds the keys of the scene, the task, the observation and the start."""
        first = self._first
        if not self._scene:
            raise NotDerivedError("The script builds its model in Python, and not from one file.")
        in_python = self._controls.servos.runs_in_python
        self._physics = {
            **self._scene_keys,
            **scene_keys.timing_keys(self._control_traces),
            **scene_keys.changed_model_keys(first.model, self._scene, in_python),
        }
        self.progress("the observation")
        self._runs += self._stir(_FIT_SEED, _FITTED_SECONDS, excitations.USUAL_THRESHOLDS)
        noisy = max(self._control_traces, key=lambda trace: len(trace.actions))
        self.wiring = Wiring(noisy, self.script.action_output, self._holds_motion)
        best = self._best_explanation()
        self.robot = best.task | best.controls.keys()
        self._note_commands(best)
        if best.unexplained:
            raise NotDerivedError.of(list(self._unexplained(best)))
        everything = [column for columns in best.columns.values() for column in columns]
        writer, groups = TermWriter(best.samples.setup.robot, everything), {}
        for name, stretch in self.wiring.groups.items():
            starts = np.array([stretch.values(run.trace)[0] for run in self._runs])
            groups[name] = writer.group(best.columns[name], np.abs(starts).max(axis=0))
        robot = self._physics | best.task | best.controls.keys(writer.pose)
        robot |= self._start_keys(robot) | ({"clip": writer.clip} if writer.clip else {})
        if plain := groups.get(OBSERVATION):
            terms = plain.pop("terms")
            robot |= plain | {"observation": terms}
        self.robot = robot if plain is not None else robot | {"observation_groups": groups}
        self._note_constants(best)

    def fresh_runs(self) -> list[Run]:
        """Returns runs with other commands and disturbances than those that were fitted."""
        self.progress("fresh runs for the proof")
        thresholds = sorted({0.07, *self._thresholds})
        runs = self._stir(_PROOF_SEED, _PROVED_SECONDS, thresholds)
        return runs + trace_runs(self.script, excitations.control_runs(_PROOF_SEED))

    def policy_files(self, runs: Sequence[Run]) -> list[Path | bytes]:
        """Returns the file of each network in some runs, or its export if it is built in Python."""
        networks = self._first.networks
        if any(network.kind == "module" for network in networks):
            networks = self.script.trace([Excitation(calls=1, exports=True)])[0].networks
        files: list[Path | bytes] = []
        for place, network in enumerate(networks):
            if any(run.trace.networks[place].file != network.file for run in runs):
                raise NotDerivedError("The script switches between several policies.")
            if not (file := Path(network.file) if network.file else network.exported):
                raise NotDerivedError(
                    "The script's network is not that of one file, and could not be exported; "
                    "export it to ONNX or TorchScript, and have the script load that."
                )
            files.append(file)
        return files

    @property
    def _holds_motion(self) -> bool:
        """Whether the actor is a tracking graph, which holds its own motion."""
        actor = self._first.networks[-1]
        return actor.kind == "onnx" and TIME_INPUT in actor.inputs and bool(actor.file)

    def _fit_controls(self, clips_actions: bool) -> ControlFit:
        """Returns the control law of the runs with noisy and with very large actions."""
        traces, scene = self._control_traces, self._scene or self._first.model
        return ControlFit(traces, scene, clips_actions=clips_actions, allows_residual=True)

    def _stir(self, seed: int, seconds: float, thresholds: Sequence[float]) -> list[Run]:
        """Traces runs with commands, kicks and late times."""
        step_seconds = self._physics["timestep"] * self._physics["decimation"]
        passed = thresholds if self.script.spec.command else None
        return trace_runs(
            self.script, excitations.stirring_runs(seed, step_seconds, seconds, passed)
        )

    def _load(self, keys: Keys) -> RobotSetup:
        """Sets a robot up from keys that may have no observation yet."""
        keys = keys | {
            "scene": str(keys["scene"]),
            "assets": list(map(str, keys.get("assets", ()))),
        }
        if "file" in keys.get("motion", {}):
            keys["motion"] = keys["motion"] | {"file": str(keys["motion"]["file"])}
        actor = self._first.networks[-1].file
        return load_setup(RobotSpec.parse(keys, "The derived adapter"), Path(actor or "."))

    def _tasks(self, controls: Keys) -> Iterator[Keys]:
        """Yields the keys of each task that the script may have, the likeliest first."""
        model = self._first.model
        driven = np.array([model.joint(name).id for name in controls["joints"]])
        if not (Base(model, driven).can_fall or self._controls.is_residual):
            yield {"task": "manipulation"}
            return
        files = [Path(f) for f in self._first.files_read if f.lower().endswith((".npz", ".csv"))]
        motions: list[Keys] = [{}] if self._holds_motion else []
        rate = round(1 / (self._physics["timestep"] * self._physics["decimation"]), 9)
        for file in files:
            with suppress(SetupError):
                motions += [{"file": file, "fps": fps} for fps in (30, rate) if lacks_rate(file)]
                motions += [] if lacks_rate(file) else [{"file": file}]
        for motion in motions:
            keys = {"task": "tracking"} | ({"motion": motion} if motion else {})
            try:
                robot = self._load(self._physics | controls | keys).robot
            except SetupError:
                continue
            yield keys
            yield from (keys | {"motion": motion | {"anchor": b}} for b in robot.trunk_bodies())
        if self._controls.is_residual:
            return
        if not self.script.spec.command and (steps := self._ramp_steps()):
            yield {"task": "tracking", "motion": {"duration": f"{steps / rate:.7g}s"}}
        yield {}

    def _ramp_steps(self) -> float | None:
        """Returns the steps in which a column rises steadily from 0 to 1, as a phase does."""
        trace = max((run.trace for run in self._runs), key=lambda trace: len(trace.actions))
        steps = np.arange(_RAMP_STEPS, min(len(trace.actions), _SHORTEST_RAMP))
        for stretch in self.wiring.groups.values() if len(steps) > 2 else ():
            for column in stretch.values(trace)[steps].T.astype(np.float64):
                slope, start = np.polyfit(steps, column, 1)
                is_line = agree(100 * (start + slope * steps - column), 0).all()
                if is_line and 1e-5 < slope < 1 / _SHORTEST_RAMP and abs(start) < 3 * slope:
                    return fit_line(column, steps.astype(np.float64))[0]
        return None

    def _best_explanation(self) -> _Explanation:
        """Returns the explanation that leaves the fewest columns open."""
        fits, tried = [self._controls], []
        if self._controls.action_clip:
            fits.append(self._fit_controls(clips_actions=False))
        for task in self._tasks(self._controls.keys()):
            for controls in fits:
                tried.append(self._explain(task, controls))
                if not tried[-1].unexplained:
                    return tried[-1]
        if not tried:
            raise NotDerivedError(
                "The script adds its action to angles that change with time, and reads no motion "
                "that could hold them."
            )
        return min(tried, key=lambda explanation: explanation.unexplained)

    def _explain(self, task: Keys, controls: ControlFit) -> _Explanation:
        """Explains the columns of all groups for one task and one control law."""
        keys = self._physics | task | controls.keys()
        if task.get("task") != "tracking" or "duration" in task.get("motion", {}):
            # The start decides the height of a fall, and the first targets.
            keys["start"] = next(self._start_candidates(keys))
        setup = self._load(keys)
        samples = Samples([Replay(setup, run.trace) for run in self._runs])
        groups = self.wiring.groups
        observed = [
            samples.join([s.values(run.trace) for run in self._runs]) for s in groups.values()
        ]
        explained = iter(explain_columns(np.hstack(observed), samples))
        columns = {
            name: [next(explained) for _ in range(stretch.start, stretch.stop)]
            for name, stretch in groups.items()
        }
        return _Explanation(task=task, controls=controls, samples=samples, columns=columns)

    def _unexplained(self, explanation: _Explanation) -> Iterator[Unexplained]:
        """Yields the columns that nothing explains, by their input and their problem."""
        for name, columns in explanation.columns.items():
            by_problem: dict[str, list[int]] = {}
            for index, column in enumerate(columns, self.wiring.groups[name].start):
                by_problem.setdefault(column.reading.problem, []).append(index)
            for problem, indices in by_problem.items():
                if problem:
                    yield Unexplained(input=name, columns=indices, reason=problem)

    def _note_commands(self, explanation: _Explanation) -> None:
        """Keeps the sizes at which the script starts to heed its command, and stops to."""
        for reading in {c.reading for columns in explanation.columns.values() for c in columns}:
            for switched in filter(None, [reading.clock, *reading.matches[:1]]):
                self._thresholds |= {switched.gate.threshold} if switched.gate else set()
            for match in reading.matches[:1]:
                bounds = sorted(float(f"{value / match.scale:.6g}") for value in reading.extremes)
                is_limit = all(match.is_clipped) and max(map(abs, bounds)) <= _FASTEST_COMMAND
                if match.source.keys == {"term": "command"} and is_limit and not match.offset:
                    self.command_limits[match.element] = bounds

    def _note_constants(self, explanation: _Explanation) -> None:
        """Says which values never varied in the script's runs, though a user may vary them."""
        groups = self.robot.get(
            "observation_groups", {"": {"terms": self.robot.get("observation")}}
        )
        terms = [term for group in groups.values() for term in group["terms"]]
        if any(isinstance(term, dict) and term.get("term") == "constant" for term in terms):
            self.remarks.append(
                "The constants in the observation never changed in the script's runs. If a key or "
                "a stick sets one, such as a gait or a height, only this value is tested."
            )
        if explanation.samples.setup.robot.model.nmocap and "task" in explanation.task:
            self.remarks.append(
                "The script never moves a mocap body. If one is a goal that you let vary under "
                "start.bodies, see to it that the observation names it."
            )

    def _start_candidates(self, keys: Keys) -> Iterator[Keys]:
        """Yields the keys of each start that may be the script's."""
        pose = np.resize(keys["default_pose"], len(keys["joints"]))
        return scene_keys.start_candidates(self._first, keys["joints"], pose)

    def _start_keys(self, keys: Keys) -> Keys:
        """Returns the `start` that is nearest to the script's, and notes any difference."""
        if keys.get("task") == "tracking" and "duration" not in keys.get("motion", {}):
            if self._start_error(keys) > _SIMILAR_START:
                self.remarks.append(
                    "The script does not start at rest in the motion's first pose, so the step "
                    "from its own start into the motion is tested only with --keep-script."
                )
            return {}
        starts = [{"start": start} for start in self._start_candidates(keys)]
        errors = [self._start_error(keys | start) for start in starts]
        best = 0 if errors[0] < _SAME_START else int(np.argmin(errors))
        if errors[best] > _SIMILAR_START:
            self.guesses["start"] = (
                "The script's robot is moving, or is placed at random, when its policy is first "
                "called. The adapter's starts at rest, in the pose of one of the script's runs."
            )
        elif errors[best] > _SAME_START:
            self.remarks.append(
                "The start is close to the script's but not the same, and so is an undisturbed "
                "episode."
            )
        return starts[best]

    def _start_error(self, keys: Keys) -> float:
        """Returns the largest difference between an adapter's first state and the script's."""
        state = new_batch(self._load(keys), 1).reset()
        return max(
            weight * float(np.abs(run.trace.at_calls[name][0] - getattr(state, name)[0]).max())
            for run in self._runs
            for name, weight in (("qpos", 1), ("qvel", _START_SECONDS))
        )

"""A batch of robots that a script's processes simulate.

The batch's own back end is never stepped. It mirrors the processes: their states are copied into
it, so that signals read it as on any robot, and what disturbances write to it is sent to them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import EpisodeError, SetupError, UnstableError
from policyfuzz_services.domain.physics import Rows
from policyfuzz_services.physics import mujoco_model, mujoco_warnings
from policyfuzz_services.robot.batch import RobotBatch
from policyfuzz_services.robot.scripts.environment.contacts import (
    SHAPE_FIELDS,
    ContactFinder,
    GroundContacts,
)
from policyfuzz_services.robot.scripts.environment.delays import ActionDelayFilters
from policyfuzz_services.robot.scripts.environment.setup import ScriptSetup
from policyfuzz_services.robot.scripts.harness.live import LiveEpisodes
from policyfuzz_services.robot.scripts.harness.messages import TORQUE_SQUARES, Changes
from policyfuzz_services.robot.state import RobotState

_FREE = mujoco.mjtJoint.mjJNT_FREE.value
# In metres, or in a part of a quaternion.
_LEAST_JUMP = 0.1


@contextmanager
def blaming_episodes() -> Iterator[None]:
    """Turns a failure of some processes into the error of those episodes alone."""
    try:
        yield
    except UnstableError:
        raise
    except (EpisodeError, SetupError) as error:
        # The other processes are sound, so the worker and its script need not start again.
        if rows := getattr(error, "rows", ()):
            raise UnstableError(str(error), list(rows)) from error
        raise EpisodeError(str(error)) from error


class ScriptBatch(RobotBatch):
    """The robots of many episodes, each in a process of its own."""

    setup: ScriptSetup
    live: LiveEpisodes
    """The processes, after the reset."""
    advance_recorded: Callable[[Array], None] | None = None
    """Takes the place of their `step`, once they run ahead."""

    def __init__(self, setup: ScriptSetup, amounts: Arrays, seeds: Array) -> None:
        super().__init__(setup, amounts, seeds)
        model = self.robot.model
        self._changed: dict[int, set[str]] = defaultdict(set)
        self._mirrored = ("qpos", "qvel", *(("mocap_pos", "mocap_quat") if model.nmocap else ()))
        self._reported = ("sensordata", *(("actuator_velocity",) if setup.has_torque_curve else ()))
        if TORQUE_SQUARES in setup.substep_fields:
            self._reported += (TORQUE_SQUARES,)
            self._last_substep[TORQUE_SQUARES] = np.zeros((len(seeds), model.nv))
        self._free_places = np.ravel(
            model.jnt_qposadr[model.jnt_type == _FREE, None] + np.arange(7)
        )
        self._has_ended, self.has_stopped = np.zeros((2, len(seeds)), bool)
        """Marks the episodes whose script has ended, or has reset its robot."""
        self._contacts: tuple[RobotState, GroundContacts] | None = None

    def reset(self) -> RobotState:
        """Starts the processes, and returns their state at the script's first policy step."""
        survey, rows = self.setup.survey, np.arange(len(self.steps))
        with blaming_episodes():
            self.live = survey.script.start(
                self._seeds.astype(np.uint32),
                fields=(
                    *self._mirrored,
                    *self._reported,
                    "qfrc_actuator",
                    "qfrc_applied",
                    "warning",
                ),
                stops=range(len(survey.outline.networks)),
                commands=self.commands.values if self.setup.gives_commands else None,
                changes=self.take_changes(rows),
            )
        self.live.has_ended = self._has_ended
        self._mirror(rows)
        self.physics.forward()
        angles = self._qpos[:, self.robot.positions]
        self.targets.reset(angles, self.setup.task.starts_moving)
        self.start_state = self.state
        return self.state

    def step(self, rows: Array, actions: Array) -> RobotState:
        """Hands each script its action, and returns the state at its next policy step."""
        before = self.state if np.array_equal(rows, self.state.rows) else self._make_state(rows)
        if self.setup.knows_targets:
            clip = self.setup.spec.action_clip
            self.targets.update(before, actions.clip(clip[0], clip[1]) if clip else actions)
        commands = self.commands.values[rows] if self.setup.gives_commands else None
        given, changes = self.delays.apply(rows, actions), self.take_changes(rows)
        if self.action_shifts.any():
            self.delays.given[rows] = given = given + self.action_shifts[rows]
        if self.advance_recorded:
            self.advance_recorded(rows)
        else:
            with blaming_episodes():
                self.live.step(rows, given, commands, changes)
        self.steps[rows] += 1
        self._mirror(rows)
        self.has_stopped |= self._has_ended
        self._note_resets(before)
        return self.state

    @cached_property
    def action_shifts(self) -> Array:
        """What is added to the action that each script gets, so that it aims as its encoders do."""
        return np.zeros_like(self.delays.given)

    @cached_property
    def delays(self) -> ActionDelayFilters:
        """The object that delays actions by parts of a step."""
        size = self.setup.survey.outline.actions.shape[1]
        return ActionDelayFilters(len(self.steps), size, self.robot.decimation)

    def mean_square_torques(self, state: RobotState) -> Array:
        self.setup.substep_fields[TORQUE_SQUARES] = None
        # Only the set-up's trial starts its processes before they are asked to report these.
        squares = state.last_substep.get(TORQUE_SQUARES, state.last_substep["qfrc_actuator"] ** 2)
        return squares[:, self.robot.velocities]

    def count_contacts(self, signal: str, state: RobotState) -> Array:
        return self._finder.count(signal, self._ground_contacts(state), len(state.rows))

    def foot_slip(self, state: RobotState) -> Array:
        return self._finder.foot_slip(self._ground_contacts(state), state)

    def note_change(self, name: str, rows: Rows) -> None:
        """Notes that a field of MuJoCo's has to be sent to these episodes."""
        if name in MODEL_FIELDS or name in DATA_FIELDS:
            for row in np.atleast_1d(rows).tolist():
                self._changed[row].add(name)

    def close(self) -> None:
        if live := vars(self).get("live"):
            live.close()
        super().close()

    @cached_property
    def _finder(self) -> ContactFinder:
        """The object that finds contacts."""
        return ContactFinder(self.robot)

    def _ground_contacts(self, state: RobotState) -> GroundContacts:
        """Returns the contacts in a state, which are found once."""
        if not self._contacts or self._contacts[0] is not state:
            varied = {name: self.physics.varied_field(name) for name in SHAPE_FIELDS}
            shapes = {name: values for name, values in varied.items() if values is not None}
            reads_slip = any("foot_slip" in text for text in self.setup.texts)
            self._contacts = state, self._finder.find(state, shapes, reads_slip)
        return self._contacts[1]

    def take_changes(self, rows: Array) -> dict[int, Changes]:
        """Returns what disturbances have done to each of these episodes since the last step."""
        if not (self._changed or self.kicks):
            return {}
        physics, changes = self.physics, {}
        kicks: dict[int, Array] = defaultdict(lambda: np.zeros(self.robot.model.nv))
        for kick in self.kicks:
            kicks[kick.row][list(kick.changes)] += list(kick.changes.values())
        self.kicks.clear()
        for row in (self._changed.keys() | kicks.keys()) & set(rows.tolist()):
            names = sorted(self._changed.pop(row, ()))
            changes[row] = Changes(
                model={n: physics.model_field(n)[row].copy() for n in names if n in MODEL_FIELDS},
                data={n: physics.state(n)[row].copy() for n in names if n not in MODEL_FIELDS},
                set_constants=any(map(mujoco_model.affects_constants, names)),
                kick=kicks.get(row),
            )
        if any(SHAPE_FIELDS & change.model.keys() for change in changes.values()):
            # So that heights follow a ground that has moved.
            physics.forward()
        return changes

    def _mirror(self, rows: Array) -> None:
        """Copies the state of these processes into the batch, and refuses one that blew up."""
        fields = self.live.state
        if (warnings := fields["warning"][rows]).any():
            mujoco_warnings.refuse_warnings(rows, warnings)
        self.physics.take_state(rows, {name: fields[name][rows] for name in self._mirrored})
        # Some scripts drive their joints past the actuators.
        torques = fields["qfrc_actuator"][rows] + fields["qfrc_applied"][rows]
        self._last_substep["qfrc_actuator"][rows] = torques
        for name in self._reported:
            self._last_substep[name][rows] = fields[name][rows]
        self.state = self._make_state(rows)

    def _note_resets(self, before: RobotState) -> None:
        """Marks the episodes whose script has put its robot or an object back."""
        if (is_moved := self.live.was_moved[before.rows]).any():
            jumps = np.abs(self.state.qpos - before.qpos)[:, self._free_places]
            has_jumped = jumps.max(axis=1, initial=0) > _LEAST_JUMP
            self.has_stopped[before.rows[is_moved & has_jumped]] = True

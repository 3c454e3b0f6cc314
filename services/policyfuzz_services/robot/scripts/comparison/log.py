"""Turns a deployment's log into a trace of the campaign file's robot, with what it leaves open."""

from pathlib import Path

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.robot.rotations import rotate_vectors
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.scripts.comparison.log_files import REQUIRED, Columns, read_log
from policyfuzz_services.robot.scripts.comparison.recording import Recording, other_commands
from policyfuzz_services.robot.scripts.trace import Network, Trace
from policyfuzz_services.robot.values import name_stem

_FEWEST_STEPS, _MOST_STEPS = 20, 3_000
_BLURRED_COPIES = 4
_MOST_DIGITS = 9
_AXES = {"quat": "wxyz", "gyro": "xyz", "lin_vel": "xyz"}
_SPEED_LABELS = (
    {"x", "vx", "forward", "vel_x", "lin_vel_x"},
    {"y", "vy", "sideways", "vel_y", "lin_vel_y"},
    {"z", "wz", "yaw", "turn", "dyaw", "vyaw", "yaw_rate", "ang_vel_z", "ang_vel_yaw"},
)
_TIME_UNITS = (1, 1e-3, 1e-6, 1e-9)
_LONGEST_STEP_SECONDS = 0.5


def record_log(path: Path, robot: RobotModel) -> Recording:
    """Returns the longest unbroken run in a log, as the states of this robot."""
    fields = read_log(path)
    try:
        log = _Log(fields, robot)
    except SetupError as error:
        raise type(error)(f"{path}: {error}") from error
    rng = np.random.default_rng(0)
    trace = log.trace(log.values)
    blurred = [log.trace(log.blurred(rng)) for _ in range(_BLURRED_COPIES)]
    return Recording(
        source="log",
        traces=[trace],
        blurred=[[copy] for copy in blurred],
        guessed=[other_commands(log.trace(log.values, rng), trace.commands is None)],
        logged=log.by_dof(log.values),
        rounding=log.by_dof(log.rounding),
        times=log.values["time"][:, 0] if "time" in log.values else None,
        remarks=log.remarks,
    )


class _Log:
    """A log's fields with their columns in a known order, for one run of the policy."""

    def __init__(self, fields: dict[str, Columns], robot: RobotModel) -> None:
        """Checks the fields against the robot, and keeps one row for each policy step."""
        self._robot, self._joints = robot, dict[str, Array]()
        self.remarks: list[str] = []
        """How the log was read, where that was not the only way."""
        values = {name: self._ordered(name, columns) for name, columns in fields.items()}
        values = {name: columns for name, columns in values.items() if columns.size}
        rounding = {name: _rounding(columns) for name, columns in values.items()}
        if "cmd" in rounding:
            # A command such as 0.5 shows fewer digits than it was printed with.
            rounding["cmd"] = np.minimum(rounding["cmd"], np.median(rounding["dq"]) + 1e-7)
        values = {name: columns.astype(np.float64) for name, columns in values.items()}
        if "quat" in values and not np.allclose(
            np.linalg.norm(values["quat"], axis=1), 1, atol=0.05
        ):
            raise SetupError("Its `quat` is no unit quaternion in every row.")
        rows = self._choose_rows(values)
        _refuse_previous_actions(values, rows)
        self.values = {name: columns[rows] for name, columns in values.items()}
        self.rounding = {name: columns[rows] for name, columns in rounding.items()}
        """The most by which each value is off, given the digits that it was stored with."""

    def blurred(self, rng: np.random.Generator) -> Arrays:
        """Returns the fields with each value moved by as much as it may be off."""
        return {
            name: values
            + rng.choice([-1, 1], values.shape)
            * self.rounding[name]
            * (name != "cmd" or values != 0)
            for name, values in self.values.items()
        }

    def by_dof(self, fields: Arrays) -> Arrays:
        """Returns any targets and torques with a column for each degree of freedom, or NaN."""
        model, spread = self._robot.model, {}
        for name in {"target", "tau"} & fields.keys():
            spread[name] = np.full((len(fields[name]), model.nv), np.nan)
            spread[name][:, model.jnt_dofadr[self._joints[name]]] = fields[name]
        return spread

    def trace(self, fields: Arrays, guesses: np.random.Generator | None = None) -> Trace:
        """Returns the fields as a trace. What they lack is as at the start, or else is guessed."""
        model, base, count = self._robot.model, self._robot.base, len(fields["action"])
        qpos, qvel = np.tile(self._robot.start.qpos, (count, 1)), np.zeros((count, model.nv))
        start = self._robot.start
        others = {"sensordata": np.zeros((count, model.nsensordata))}
        others |= {
            n: np.tile(getattr(start, n), (count, 1, 1)) for n in ("mocap_pos", "mocap_quat")
        }
        if guesses:
            for values in (qpos, qvel, *others.values()):
                values += guesses.uniform(-0.3, 0.3, values.shape)
        for field, state, places in (
            ("q", qpos, model.jnt_qposadr),
            ("dq", qvel, model.jnt_dofadr),
        ):
            state[:, places[self._joints[field]] if field in self._joints else slice(None)] = (
                fields[field]
            )
        if base.free_position is not None:
            pose, velocity = qpos[:, base.free_position :], qvel[:, base.free_velocity :]
            attitudes = fields.get("quat", pose[:, 3:7])
            pose[:, 3:7] = attitudes / np.linalg.norm(attitudes, axis=1, keepdims=True)
            velocity[:, 3:6] = fields.get("gyro", velocity[:, 3:6])
            if "lin_vel" in fields:
                velocity[:, :3] = rotate_vectors(pose[:, 3:7], fields["lin_vel"])
        inputs = {n[4:] or "obs": values for n, values in fields.items() if n.startswith("obs")}
        network = Network(kind="log", file=None, inputs=inputs, outputs={"0": fields["action"]})
        return Trace(
            model=model,
            scene_file=None,
            networks=[network],
            actions=fields["action"],
            commands=fields.get("cmd"),
            at_calls={"qpos": qpos, "qvel": qvel, **others},
            before_substeps={},
            substep_of_call=np.zeros(count, int),
        )

    def _ordered(self, field: str, columns: Columns) -> Array:
        """Returns a field's values with the axes in their usual order, and notes its joints."""
        values, labels = columns.values, [label.lower() for label in columns.labels]
        if field in ("q", "dq", "target", "tau"):
            return self._of_joints(field, columns)
        if field == "cmd":
            wanted = [{*names} for names in _SPEED_LABELS]
        elif field in _AXES:
            wanted = [{axis} for axis in _AXES[field]]
        else:
            return values
        if labels:
            places = [[i for i, label in enumerate(labels) if label in names] for names in wanted]
            if all(len(found) == 1 for found in places):
                return values[:, np.ravel(places)]
        elif values.shape[1] == len(wanted):
            if field == "quat":
                self.remarks.append(
                    "Its quaternion's columns have no names, and were read as wxyz."
                )
            return values
        suffixes = _AXES.get(field, "xyz")
        names = ", ".join(f"{field}_{suffix}" for suffix in suffixes)
        raise SetupError(f"Its `{field}` should be the {len(wanted)} columns {names}.")

    def _of_joints(self, field: str, columns: Columns) -> Array:
        """Returns a field that has a column for each joint, and notes which joints those are."""
        robot, values, labels = self._robot, columns.values, columns.labels
        every, size = robot.joints_named([".*"]), values.shape[1]
        if size == {"q": robot.model.nq, "dq": robot.model.nv}.get(field) != len(every):
            # A deployment in a simulator may log MuJoCo's whole state.
            return values
        if labels:
            if len(labels) != size:
                raise SetupError(
                    f"It has {len(labels)} joint_names for {size} columns of `{field}`."
                )
            ids = {name_stem(robot.joint_names[joint]): joint for joint in every}
            # Other columns may begin alike, as `tau_est_0` does.
            places = [place for place, label in enumerate(labels) if name_stem(label) in ids]
            joints = np.array([ids[name_stem(labels[place])] for place in places], int)
            missing = [robot.joint_names[joint] for joint in robot.joints if joint not in joints]
            if missing and field in REQUIRED:
                advice = suggest(missing[0], labels)
                raise SetupError(f"Its `{field}` lacks the joint {missing[0]!r}; {advice}")
            values = values[:, places]
        elif size in (len(robot.joints), len(every)):
            joints = np.sort(robot.joints) if size == len(robot.joints) else every
            remark = "Its joints have no names, and were read in the scene's order."
            if (np.diff(robot.joints) < 0).any() and remark not in self.remarks:
                self.remarks.append(remark)
        else:
            raise SetupError(
                f"Its `{field}` has {size} columns, but the file has {len(robot.joints)} joints; "
                f"name each column after its joint, as {field}_{robot.names[0]}."
            )
        self._joints[field] = joints
        return values

    def _choose_rows(self, values: Arrays) -> Array:
        """Returns one row for each policy step of the longest run in which no step is missing."""
        policy = np.hstack([v for name, v in values.items() if name.startswith(("obs", "action"))])
        # A motor loop that is faster than the policy repeats its last step, or zeros before it.
        is_new = np.append(True, np.diff(policy, axis=0).any(axis=1)) & policy.any(axis=1)
        rows = np.flatnonzero(is_new)
        runs = [rows]
        if "time" in values and len(rows) > 1:
            steps = np.diff(values["time"][rows, 0])
            if (usual := np.median(steps)) <= 0:
                raise SetupError("Its time does not increase; print it with more digits.")
            values["time"] *= next((u for u in _TIME_UNITS if u * usual < _LONGEST_STEP_SECONDS), 1)
            runs = np.split(rows, np.flatnonzero((steps <= 0) | (steps > 1.75 * usual)) + 1)
        longest = max(runs, key=len)
        if len(longest) < _FEWEST_STEPS:
            raise SetupError(
                f"It has {len(longest)} successive policy steps, and needs {_FEWEST_STEPS}; "
                "record some seconds in which the robot moves."
            )
        if len(runs) > 1:
            self.remarks.append(
                f"Its time jumps {len(runs) - 1} times, so only its longest run was compared."
            )
        if len(longest) > _MOST_STEPS:
            self.remarks.append(f"Its first {_MOST_STEPS:,} policy steps were compared.")
        return longest[:_MOST_STEPS]


def _refuse_previous_actions(values: Arrays, rows: Array) -> None:
    """Refuses a log that was written before the policy's call, so that its actions are late."""
    observed = np.hstack([v[rows] for name, v in values.items() if name.startswith("obs")])
    columns = {column.tobytes() for column in observed.T if np.ptp(column)}
    if all(column.tobytes() in columns for column in values["action"][rows].T):
        raise SetupError(
            "Each row's `obs` already holds that row's `action`; write the row after the policy's "
            "call, with the input that it got and the output that it gave."
        )


def _rounding(values: Array) -> Array:
    """Returns the most by which each value was rounded, judged by the digits of all of them.

    A program prints either so many decimals, or so many significant digits.
    """
    precision = np.finfo(values.dtype if values.dtype == np.float16 else np.float32).eps
    sizes = np.abs(values, dtype=np.float64)
    leading = 10.0 ** np.floor(np.log10(np.where(sizes > 0, sizes, 1e-30)))
    rounding = float(precision) * sizes
    for unit in (np.ones_like(sizes), leading):
        for digits in range(2, _MOST_DIGITS):
            counts = sizes / unit * 10**digits
            if np.allclose(counts, counts.round(), rtol=float(precision) / 2, atol=1e-6):
                rounding = np.maximum(rounding, 0.5 * unit / 10**digits)
                break
    return np.asarray(rounding)

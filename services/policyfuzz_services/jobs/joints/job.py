"""Runs some of a campaign's tests again, to name the hottest joint and the first to shake."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import MET_CRASH_RULE, margin_name
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.joints.episodes import JointEpisode, JointRecorder, scale_disturbances
from policyfuzz_services.jobs.joints.models import (
    Basis,
    Hottest,
    JointFigures,
    Joints,
    Shaking,
    Situation,
    Size,
)
from policyfuzz_services.jobs.joints.onset import Onset, find_onset
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.metrics.store.directory import IS_CRASH, IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_from_table
from policyfuzz_services.reporting.coordinate_words import describe_coordinate
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.terms.commands import has_speed_commands

_LEAST_EPISODES, _MOST_EPISODES, _MOST_TRACED_TESTS = 32, 200, 3
_CASE_COLUMNS = ["id", "input", "env_seed"]


def measure_joints(directory: CampaignDirectory, context: JobContext, episodes: int) -> Joints:
    """Measures the joints of a campaign's robot in about so many episodes."""
    episodes = int(np.clip(episodes, _LEAST_EPISODES, _MOST_EPISODES))
    manifest = context.campaign_evaluator(directory).manifest
    with context.counting("measuring the joints", episodes):
        return _Measurement(directory, manifest, context, episodes).result()


class _Measurement:
    """The episodes of a robot in each situation, and what follows from them."""

    def __init__(
        self, directory: CampaignDirectory, manifest: Manifest, context: JobContext, budget: int
    ) -> None:
        """Runs stored tests, some of them again without their disturbances, and standing still."""
        self._recorder = recorder = JointRecorder(manifest, context, directory.path)
        self._budget, calm_count = budget, budget // 16
        random = _random_tests(directory, budget // 4)
        self._tests = Cases.concatenate([random, _shakiest_tests(directory, calm_count, random)])
        calm = scale_disturbances(random[:calm_count], recorder.info.input_space, 0)
        both = recorder.run(Cases.concatenate([self._tests, calm]))
        self._stored = both[: len(self._tests)]
        self._episodes: dict[Situation, list[JointEpisode]] = {
            "undisturbed": both[len(self._tests) :]
        }
        self._calm: dict[Situation, tuple[JointRecorder, Cases]] = {"undisturbed": (recorder, calm)}
        if still := _standing_manifest(manifest):
            standing = JointRecorder(still, context, directory.path)
            cases = standing.evaluator.draw_sample_block(2, 0)
            cases = scale_disturbances(cases, standing.info.input_space, 0)
            self._calm["standing"], self._episodes["standing"] = (
                (standing, cases),
                standing.run(cases),
            )
        self._episodes["disturbed"] = self._stored[: len(random)]

    def result(self) -> Joints:
        """Ranks the joints, and traces any shaking to its cause."""
        joints, shaking = self._figures(), self._undisturbed_shaking() or self._disturbed_shaking()
        bases: list[Basis] = ["continuous_torque", "torque_limit", "none"]
        basis = next(basis for basis in bases if any(joint.reference(basis) for joint in joints))
        nearest = max(joints, key=lambda joint: joint.shaking_share)
        random = [episode for episode in self._episodes["disturbed"] if len(episode.shares)]
        return Joints(
            episodes=self._episodes_run,
            step_seconds=self._recorder.step_seconds,
            joints=joints,
            ranked_by=basis,
            hottest=_hottest(joints, basis),
            shaking_cases=Share(count=sum(episode.shakes for episode in random), of=len(random)),
            shakes_first=shaking,
            nearest_to_shaking=nearest.name if nearest.shaking_share and not shaking else None,
        )

    @property
    def _episodes_run(self) -> int:
        """The number of episodes so far."""
        return sum(recorder.episodes for recorder, _ in self._calm.values())

    def _figures(self) -> list[JointFigures]:
        """Returns the figures of each joint."""
        robot = self._recorder.info.robot
        assert robot
        torques: dict[Situation, Array] = {}
        for situation, episodes in self._episodes.items():
            if (squares := np.vstack([episode.settled_squares for episode in episodes])).size:
                torques[situation] = np.sqrt(squares.mean(axis=0))
        sustained = np.array([episode.sustained_torques for episode in self._stored])
        everything = [*self._stored, *(e for some in self._episodes.values() for e in some)]
        levels = np.max([episode.levels for episode in everything], axis=0)
        peaks = np.vstack([episode.shares for episode in everything]).max(axis=0, initial=0)
        return [
            JointFigures(
                name=name,
                continuous_torque=robot.continuous_torques[joint] or None,
                torque_limit=robot.torque_limits[joint] or None,
                rms_torques={situation: values[joint] for situation, values in torques.items()},
                worst_torque=sustained[:, joint].max() if torques else None,
                worst_test=self._tests.ids[sustained[:, joint].argmax()] if torques else None,
                shaking_share=levels[joint],
                peak_shaking_share=peaks[joint],
            )
            for joint, name in enumerate(robot.joints)
        ]

    def _undisturbed_shaking(self) -> Shaking | None:
        """Returns the strongest shaking that needs no disturbance, if there is any."""
        for situation, (recorder, cases) in self._calm.items():
            episodes = self._episodes[situation]
            row = int(np.argmax([episode.levels.max() for episode in episodes]))
            if episodes[row].shakes:
                onset = Onset(cases[row : row + 1], episodes[row], [], [], cases.inputs[row])
                return self._describe(recorder, onset, situation)
        return None

    def _disturbed_shaking(self) -> Shaking | None:
        """Returns the shaking that the mildest disturbances bring about, if there is any."""
        # A joint that starts to shake in some test may have a cause of its own.
        rows: dict[int, int] = {}
        for row in np.argsort([-e.levels.max() for e in self._stored], kind="stable").tolist():
            if self._stored[row].shakes:
                rows.setdefault(self._stored[row].onset[1], row)
        onsets: list[tuple[Onset, int]] = []
        for row in list(rows.values())[:_MOST_TRACED_TESTS]:
            has_budget = not onsets or self._episodes_run < self._budget
            if has_budget and (onset := find_onset(self._recorder, self._tests[row : row + 1])):
                onsets.append((onset, row))
        if not onsets:
            return None
        severity = self._recorder.info.input_space.severity
        onset, row = min(onsets, key=lambda o: (severity(o[0].case.inputs)[0], len(o[0].causes)))
        return self._describe(
            self._recorder, onset, "disturbed" if onset.causes else "undisturbed", row
        )

    def _describe(
        self, recorder: JointRecorder, onset: Onset, situation: Situation, row: int | None = None
    ) -> Shaking:
        """Measures the frequency at an onset, which was found in the stored test at `row`."""
        (step, joint), shares = onset.episode.onset, onset.episode.shares
        levels = np.array([episode.levels[joint] for episode in self._stored])
        if (row is None or levels[row] < 1) and levels.max() >= 1 and not onset.keeps_others:
            row = int(levels.argmax())
        return Shaking(
            joint=recorder.names[joint],
            hertz=recorder.frequency(onset.case, onset.episode, joint),
            may_be_alias=recorder.is_script,
            seconds=round((step + 1) * recorder.step_seconds, 6),
            situation=situation,
            causes=onset.causes,
            keeps_others=onset.keeps_others,
            sizes=[_size(recorder, onset, column) for column in onset.columns],
            test=None if row is None else self._tests.ids[row],
            shares=shares[:, joint].round(3).tolist(),
            other_shares=np.delete(shares, joint, 1).max(axis=1, initial=0).round(3).tolist(),
        )


def _size(recorder: JointRecorder, onset: Onset, column: int) -> Size:
    """Returns one coordinate's values on either side of an onset."""
    coordinate = recorder.info.input_space.coordinates[column]
    meaning, unit = describe_coordinate(recorder.evaluator.manifest.spec.env, coordinate.name)
    shakes_at, quiet_at = (
        coordinate.show(value) if coordinate.labels else value
        for value in (onset.case.inputs[0, column], onset.quiet_input[column])
    )
    return Size(
        coordinate=coordinate.name,
        meaning=meaning,
        unit=unit or coordinate.unit,
        shakes_at=shakes_at,
        quiet_at=quiet_at,
    )


def _hottest(joints: Sequence[JointFigures], basis: Basis) -> Hottest | None:
    """Returns the joint and the situation with the highest RMS torque for the basis."""
    ranked = [
        (torque / reference, joint.name, situation, torque)
        for joint in joints
        if (reference := joint.reference(basis))
        for situation, torque in joint.rms_torques.items()
    ]
    if not ranked:
        return None
    share, name, situation, torque = max(ranked, key=lambda entry: entry[0])
    return Hottest(
        joint=name, situation=situation, rms_torque=torque, share=None if basis == "none" else share
    )


def _random_tests(directory: CampaignDirectory, count: int) -> Cases:
    """Returns the first tests that were drawn at random; if there are none, the first of any."""
    tables = []
    for where in (pc.field("origin") == "random", IS_PASS | IS_CRASH, None):
        for table in directory.tables(_CASE_COLUMNS, where):
            tables.append(table)
            if sum(map(len, tables)) >= count:
                break
        if any(map(len, tables)):
            break
    return cases_from_table(pa.concat_tables(tables)[:count], directory.manifest.environment)


def _shakiest_tests(directory: CampaignDirectory, count: int, chosen: Cases) -> Cases:
    """Returns further tests with the least margins of `no_shaking`, half of them without a fall."""
    margin, ended = f"extra_{margin_name('no_shaking')}", f"extra_{MET_CRASH_RULE}"
    if margin not in directory.columns():
        return chosen[:0]
    is_new, tables = (IS_PASS | IS_CRASH) & ~pc.field("id").isin(chosen.ids.tolist()), []
    order, columns = [(margin, "ascending"), ("id", "ascending")], [*_CASE_COLUMNS, margin]
    for has_ended in (0, 1):
        found = directory.tables(columns, is_new & (pc.field(ended) == has_ended))
        if least := [table.sort_by(order)[: count // 2] for table in found if len(table)]:
            tables.append(pa.concat_tables(least).sort_by(order)[: count // 2])
    if not tables:
        return chosen[:0]
    return cases_from_table(pa.concat_tables(tables), directory.manifest.environment)


def _standing_manifest(manifest: Manifest) -> Manifest | None:
    """Returns the manifest with every speed command at 0; None if the robot takes none."""
    env, robot = manifest.spec.env, manifest.environment.robot
    settings = robot_settings(env)
    takes_speeds = bool(env.script.command) if env.script else has_speed_commands(settings)
    if not (robot and robot.task == "locomotion" and takes_speeds):
        return None
    zeros = dict.fromkeys(SPEED_COMMANDS, 0.0)
    # A change of command stays, at no speed, since another disturbance may come `after` it.
    still = {
        name: entry.replace(parameters={k: zeros.get(k, v) for k, v in entry.parameters.items()})
        for name, entry in env.disturbances.items()
        if entry.kind == "command"
    }
    keys = (env.robot or RobotSpec()).replace(command=settings.command | zeros)
    return manifest.with_spec(env=env.replace(robot=keys, disturbances=env.disturbances | still))

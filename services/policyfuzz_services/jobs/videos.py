"""Films one test: the agent beside the validator, on the same case."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from policyfuzz_services.domain.actions_only import of_actions
from policyfuzz_services.domain.environment import Footage
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.notices.explanations import NO_PICTURES
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.observation_names import state_labels
from policyfuzz_services.domain.records import Needs, Outcome, Trajectories
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import actions_of, cases_of, trajectories_of
from policyfuzz_services.reporting import video
from policyfuzz_services.rollout.runner import Runner


@dataclass(frozen=True)
class _Take:
    role: str
    env: EnvironmentSpec
    path: Trajectories
    ending: str

    @property
    def steps(self) -> int:
        return len(self.path.actions) - 1


def refuse_unknown_formats(video_file: str | None, plot_file: str | None) -> None:
    if video_file:
        video.refuse_unknown_format(Path(video_file))
    if plot_file and Path(plot_file).suffix.lower() != ".png":
        raise SetupError(f"A plot is written as .png, not as {Path(plot_file).name!r}.")


def film(directory: CampaignDirectory, test: pa.Table, runner: Runner, file: Path) -> list[Notice]:
    """Writes a video. If the environment cannot be drawn, plots stand in, as a notice says."""
    case = cases_of(test, directory.manifest.environment)
    takes = list(_takes(directory, test, runner))
    shots = video.shots_for(max(take.steps for take in takes))

    def write(footage: list[Footage]) -> None:
        panes = [
            video.Pane(t.role, t.steps, t.ending, f) for t, f in zip(takes, footage, strict=True)
        ]
        video.write_side_by_side(panes, shots, file)

    try:
        with ExitStack() as opened:
            footage = []
            for take in takes:
                footage.append(runner.simulation.film(take.env, case, take.path.actions[1:], shots))
                opened.callback(footage[-1].pictures.close)
            write(footage)
    except (SetupError, EpisodeError) as error:
        # Late, since Matplotlib is slow to import.
        from policyfuzz_services.reporting.state_plots import state_plots

        steps = [shots.steps(take.steps, video.MOST_FPS) for take in takes]
        labels = state_labels(takes[0].env, directory.manifest.environment)
        plots = state_plots([take.path.states for take in takes], steps, labels, video.HEIGHT)
        write([Footage(video.MOST_FPS, pictures) for pictures in plots])
        return [NO_PICTURES(pictures="pictures", cause=error)]
    return []


def _takes(directory: CampaignDirectory, test: pa.Table, runner: Runner) -> Iterator[_Take]:
    spec, info = directory.manifest.spec, directory.manifest.environment
    cases, recorded = cases_of(test, info), trajectories_of(test, info)
    for role, policy in zip(("agent", "validator"), spec.policies, strict=False):
        env = spec.env.seen_by(policy)
        if role == "agent" and recorded.lengths[0]:
            yield _Take(role, env, recorded, test["outcome"][0].as_py())
            continue
        results = runner.run(spec.env, policy, cases, needs=Needs(trajectories="all"))
        (actions,) = actions_of(test, info)
        repeats = results.trajectory_hashes[0] == test["trajectory_hash"].to_numpy()[0]
        if role == "agent" and actions is not None and not repeats:
            yield _Take(role, env, of_actions(actions, info.state_size), "crash")
            continue
        if results.errors[0] or results.trajectories is None:
            raise EpisodeError(f"The {role} cannot be filmed. {results.errors[0]}")
        yield _Take(role, env, results.trajectories, Outcome(results.outcomes[0]).name.lower())

"""Makes the pictures of the modes, and keeps them by name."""

from collections.abc import Sequence

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import PolicyfuzzError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Results
from policyfuzz_services.jobs.replay.notices import NO_PICTURES
from policyfuzz_services.jobs.replay.plot_case import plot_case
from policyfuzz_services.jobs.triage import plots as triage_pictures
from policyfuzz_services.jobs.triage.episodes import EpisodeRunner
from policyfuzz_services.jobs.triage.models import Example, Trait, picture_name


class Pictures:
    def __init__(self, episode_runner: EpisodeRunner) -> None:
        self.by_name: dict[str, bytes] = {}
        self.notices: list[Notice] = []
        self._episode_runner = episode_runner

    def picture(
        self,
        example: Example,
        results: Results,
        endings: Array,
        own: Array,
        traits: Sequence[Trait],
    ) -> str:
        """Names a clip of the example, or else a plot of the endings that `own` marks."""
        # What could not be filmed once is not tried again.
        if results.crashed[0] and results.trajectories is not None and not self.notices:
            runner, actions = self._episode_runner, results.trajectories.actions[1:]
            try:
                footage = runner.runner.simulation.film(
                    runner.env, example.cases, actions, triage_pictures.SHOTS
                )
                return self._kept(triage_pictures.clip(footage), ".gif")
            except PolicyfuzzError as error:
                self.notices.append(NO_PICTURES(pictures="clips", cause=error))
        return self._kept(triage_pictures.plot(endings, own, traits), ".png")

    def signals(self, example: Example) -> str:
        """Names a plot of the example's signals, if the environment records any."""
        manifest = self._episode_runner.manifest
        if not manifest.environment.recorded_signals:
            return ""
        return self._kept(plot_case(manifest, example.cases, self._episode_runner.runner), ".png")

    def _kept(self, data: bytes, suffix: str) -> str:
        self.by_name[name := picture_name(data, suffix)] = data
        return name

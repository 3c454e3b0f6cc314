"""Runs a campaign's agent on the cases of a triage, and counts episodes and errors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from policyfuzz_services.campaign.engine import Tester
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import failure_steps
from policyfuzz_services.domain.records import Cases, Needs, Results
from policyfuzz_services.domain.services import never_stop
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.triage.failures import Checks
from policyfuzz_services.rollout.evaluator import split_for_memory
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.validation.service import LocalValidation


def episodes_of(results: Results) -> list[Array]:
    """The states of each episode until it failed; none for one that was not kept."""
    paths = results.trajectories
    assert paths is not None
    states = np.nan_to_num(paths.states, posinf=0, neginf=0)
    ends = failure_steps(results.extras, results.steps) + 1
    return [states[span][:end] for span, end in zip(paths.spans(), ends.tolist(), strict=True)]


class EpisodeRunner:
    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        self.manifest, self.runner = manifest, runner
        self.env = manifest.spec.env.seen_by(manifest.spec.agent)
        self.episodes = 0
        self.errors: list[str] = []

    def run(self, cases: Cases, needs: Needs | None = None, **how: Any) -> Results:
        spec = self.manifest.spec
        results = self.runner.run(spec.env, spec.agent, cases, needs=needs, **how)
        return self._counted(cases, results)

    def failures(
        self, cases: Cases, listener: Callable[[Cases, Results], None] | None = None
    ) -> Checks:
        info = self.manifest.environment
        results = Results.concatenate(
            [self.test(block, Needs()) for block in split_for_memory(cases, info)]
        )
        if listener:
            listener(cases, results)
        return Checks.of(results, info)

    def test(self, cases: Cases, needs: Needs | None = None) -> Results:
        """As a campaign does: crashes get a verdict, and by default keep their trajectories."""
        tester = Tester(
            manifest=self.manifest,
            runner=self.runner,
            validation=LocalValidation(self.runner.simulation),
            needs=needs or Needs(trajectories="crashes"),
            judge=never_stop,
        )
        return self._counted(cases, self.runner.map(tester, cases))

    def _counted(self, cases: Cases, results: Results) -> Results:
        self.episodes += len(cases)
        self.errors += [
            f"On {self.manifest.environment.show_case(cases, row)}: {error}"
            for row, error in enumerate(results.errors)
            if error
        ]
        return results

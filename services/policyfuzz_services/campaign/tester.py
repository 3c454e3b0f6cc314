"""Runs the agent on a shard of cases, and the validator on its crashes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases, Needs, Prefixes, Results
from policyfuzz_services.domain.services import Claim, Validation
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.rollout.runner import Runner


@dataclass(frozen=True, kw_only=True)
class Tester:
    manifest: Manifest
    runner: Runner
    validation: Validation
    needs: Needs
    judge: Callable[[Prefixes], Array]

    def __call__(self, cases: Cases) -> Results:
        spec = self.manifest.spec
        results = self.runner.rollout(
            spec.env, spec.agent, cases, needs=self.needs, judge=self.judge
        )
        return self._validated(spec.validator, cases, results) if spec.validator else results

    def _validated(self, validator: PolicySpec, cases: Cases, results: Results) -> Results:
        names = self.manifest.environment.verdict_extras
        extras = {name: np.full(len(cases), np.nan) for name in names}
        verdicts, errors = results.verdicts.copy(), list(results.errors)
        if len(rows := np.flatnonzero(results.crashed)):
            claim = Claim(
                env=self.manifest.spec.env,
                validator=validator,
                cases=cases[rows],
                extras={name: column[rows] for name, column in results.extras.items()},
            )
            answer = self.runner.finish(lambda: self.validation.validate(claim))
            verdicts[rows] = answer.verdicts
            for name in names:
                extras[name][rows] = answer.extras.get(name, np.nan)
            for row, error in zip(rows.tolist(), answer.errors, strict=True):
                errors[row] = error and f"With the validator: {error}"
        return replace(results, verdicts=verdicts, errors=errors, extras=results.extras | extras)

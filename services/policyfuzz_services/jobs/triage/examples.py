"""The mildest example of each mode."""

from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import broken_requirement_names
from policyfuzz_services.domain.records import Cases, Results, Verdict
from policyfuzz_services.jobs.triage.boxes import Box, in_any
from policyfuzz_services.jobs.triage.crash_sample import StoredCrashes
from policyfuzz_services.jobs.triage.episodes import EpisodeRunner
from policyfuzz_services.jobs.triage.models import Example
from policyfuzz_services.jobs.triage.modes import Group
from policyfuzz_services.jobs.triage.probing import Search, finish, together
from policyfuzz_services.jobs.triage.shrinking import Shrinker
from policyfuzz_services.jobs.triage.variation import Variation

_CIRCUMSTANCE_DIGITS = 3


@dataclass(frozen=True, eq=False)
class Examples:
    crashes: StoredCrashes
    variation: Variation
    episode_runner: EpisodeRunner

    def mildest(self, groups: list[Group], budget: int) -> list[tuple[Example, Results]]:
        """Shrinks a crash of each group with at most `budget` episodes, and runs it once more."""
        searches = [
            self._shrunk(
                group,
                [o.box for o in groups if o.box and o is not group and o.failure == group.failure],
                budget,
            )
            for group in groups
        ]
        cases = Cases.concatenate(finish(together(searches), self.episode_runner.failures))
        return [self._example(cases[row : row + 1]) for row in range(len(cases))]

    def _shrunk(self, group: Group, others: list[Box], budget: int) -> Search[Cases]:
        """The case's id is the row of the crash that it comes from."""
        own = self.variation

        def misfit(inputs: Array) -> Array:
            """An example should lie under its mode's rule, and under no other."""
            outside = ~group.trigger.rule.holds(inputs, own.space) if group.trigger else False
            return np.asarray(2 * outside + in_any(others, inputs))

        cases = replace(self.crashes.cases[group.rows], ids=group.rows)
        cases = Cases.concatenate([cases, group.shrunk]) if group.shrunk else cases
        offsets = np.abs(np.nan_to_num(cases.inputs - own.nominal)) / own.scale
        offsets = np.where(own.categorical, offsets > 0, offsets)
        misfits = misfit(cases.inputs)
        best = np.lexsort((offsets.sum(axis=1), (offsets > 0).sum(axis=1), misfits))[0]
        case, target = cases[best : best + 1], own.nominal
        if group.box and group.box.holds(case.inputs)[0]:
            target = group.box.nearest(target)
        shrinker = Shrinker(
            own.space, case, target, group.failure, budget, lambda x: misfit(x) <= misfits[best]
        )
        yield from shrinker.reset()
        yield from shrinker.slide(shrinker.differing)
        return replace(case, inputs=shrinker.best[None])

    def _example(self, case: Cases) -> tuple[Example, Results]:
        info, own = self.episode_runner.manifest.environment, self.variation
        stored, point = self.crashes.cases[case.ids], case.inputs[0]
        results = self.episode_runner.test(Cases.of(case.inputs, case.env_seeds))
        differing = np.flatnonzero(own.sides(point))
        example = Example(
            test=stored.ids[0],
            input=point.tolist(),
            env_seed=case.env_seeds[0],
            text=info.show_case(case, 0),
            brief=self._brief(point),
            off_nominal_before=len(np.flatnonzero(own.sides(stored.inputs[0]))),
            off_nominal=[own.space.coordinates[column].name for column in differing],
            verdict=Verdict(results.verdicts[0]).name.lower(),
            steps=results.steps[0],
            trajectory_hash=f"{results.trajectory_hashes[0]:016x}",
            broken=broken_requirement_names(info.requirements, results.extras, 1)[0],
        )
        return example, results

    def _brief(self, point: Array) -> str:
        own = self.variation
        named = list(zip(own.space.coordinates, point, strict=True))
        differs = own.sides(point) != 0
        parts = [
            f"{named[i][0].name}={named[i][0].show(point[i])}" for i in np.flatnonzero(differs)
        ]
        if own.space.mutable.any() and not parts:
            parts = ["the nominal input"]
        circumstances = [
            f"{coordinate.name}={coordinate.show(value, _CIRCUMSTANCE_DIGITS)}"
            for (coordinate, value), varies in zip(named, own.circumstances, strict=True)
            if varies
        ]
        return ", with ".join(filter(None, [", ".join(parts), ", ".join(circumstances)]))

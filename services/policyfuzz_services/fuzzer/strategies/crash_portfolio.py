"""A portfolio with named arms: a bandit shares the tests among them by their distinct crashes.

A test is rewarded only for a crash that counts and has a new trajectory, and the less the more
earlier crashes behaved alike. The arms share one initial phase, and then each learns from its own
tests.
"""

from typing import Any

import numpy as np
from pydantic import JsonValue

from policyfuzz_services.domain import state
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Needs, Origin, Prefixes, Proposals, Results
from policyfuzz_services.fuzzer.arms import PortfolioSettings, build_arm, yields_remark
from policyfuzz_services.fuzzer.entries import Entries
from policyfuzz_services.fuzzer.initial import Notes
from policyfuzz_services.fuzzer.models.bandit import Bandit
from policyfuzz_services.fuzzer.strategies.screening import Screening
from policyfuzz_services.fuzzer.strategy import Context, Strategy

_SCREENING = "screening"
_MEMORY_BATCHES = 100


class _Arms(dict[str, Strategy[Any]]):
    """Strategies by name, as one part of a snapshot."""

    def get_state(self) -> dict[str, bytes]:
        return {name: state.save(arm) for name, arm in self.items()}

    def set_state(self, saved: dict[str, bytes]) -> None:
        for name, arm in self.items():
            state.restore(arm, saved[name])


class CrashPortfolio(Strategy[PortfolioSettings]):
    settings_type = PortfolioSettings
    saved = ("_named", "_bandit", "_tests", "_rewarded")

    def __init__(self, context: Context, settings: PortfolioSettings) -> None:
        assert settings.arms is not None
        if "portfolio" in settings.arms:
            raise SetupError("A portfolio cannot be one of its own arms.")
        arms = _Arms()
        wanted: dict[str, dict[str, JsonValue]] = {"random": {}, _SCREENING: {}, **settings.arms}
        for number, (name, own) in enumerate(wanted.items()):
            kind = Screening if name == _SCREENING else None
            arms[name] = build_arm(kind, name, context, number, own)
        settled = {name: arm.settings.model_dump(mode="json") for name, arm in arms.items()}
        super().__init__(context, settings.replace(arms=settled))
        self._named, self._arms = arms, list(arms.values())
        screening = arms[_SCREENING]
        assert isinstance(screening, Screening)
        self._screening = screening
        self._bandit = Bandit(len(arms), _MEMORY_BATCHES * context.batch_size)
        self._tests, self._rewarded = np.zeros((2, len(arms)), dtype=np.int64)

    @property
    def needs(self) -> Needs:
        needs = [arm.needs for arm in self._arms]
        pauses = {need.pause_step for need in needs if need.pause_step}
        if len(pauses) > 1:
            raise SetupError("The arms of 'portfolio' should pause episodes at the same step.")
        kept = max((need.trajectories for need in needs), key=["none", "crashes", "all"].index)
        return Needs(trajectories=kept, descriptors=True, pause_step=min(pauses, default=None))

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        if batch := self.initial.ask(count):
            return batch[0], {}
        if not self._tests.any():
            for arm in self._arms:
                arm.initial.close()
        unguided = self.rng.binomial(count, self.settings.random_share)
        shares = self._bandit.share(count - unguided, self.rng)
        shares[0] += unguided
        batches: list[Proposals] = []
        pulls = []
        # An arm may have fewer to offer than its share. Screening comes last and takes the rest.
        for number in [*range(2, len(shares)), 0, 1]:
            wanted = count - sum(map(len, batches)) if number == 1 else int(shares[number])
            proposals, notes = self._arms[number].ask(wanted) if wanted else (None, {})
            if proposals:
                batches.append(proposals)
                pulls.append((number, proposals.cases.ids[0], len(proposals), notes))
                self._tests[number] += len(proposals)
        return Proposals.concatenate(batches or [self.case_factory.nothing()]), {"pulls": pulls}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        reward = self._screening.learn(proposals, results)
        if "pulls" not in notes:
            self._tell_initial(proposals, results)
            return
        numbers = np.zeros(len(proposals), dtype=np.int64)
        for number, first, count, own in notes["pulls"]:
            rows = slice(start := first - proposals.cases.ids[0], start + count)
            numbers[rows] = number
            if self._arms[number] is not self._screening:
                self._arms[number].tell(proposals[rows], results[rows], own)
        self._bandit.learn(numbers, reward)
        self._rewarded = self._rewarded + np.bincount(
            numbers[reward > 0], minlength=len(self._arms)
        )

    def judge(self, prefixes: Prefixes, notes: Notes) -> Array:
        stop = super().judge(prefixes, notes)
        for number, first, count, own in notes.get("pulls", ()):
            if (rows := (first <= prefixes.ids) & (prefixes.ids < first + count)).any():
                stop[rows] = self._arms[number].judge(prefixes[rows], own)
        return stop

    def remarks(self) -> list[str]:
        if not self.settings.show_yields:
            return []
        return yields_remark("Distinct crashes", self._named, self._rewarded, self._tests)

    def _tell_initial(self, proposals: Proposals, results: Results) -> None:
        self.initial.tell(proposals)
        if proposals.origins[0] == Origin.RANDOM:
            self.initial.probe(Entries.of(proposals, results)[results.complete])
        for arm in self._arms[2:]:
            rows, notes = arm.initial.adopt(proposals)
            if len(rows):
                arm.tell(proposals[rows], results[rows], notes)

"""The portfolio with named arms, among which a bandit shares the tests by their distinct crashes.

An *arm* is one search strategy within the portfolio.

A test is rewarded only for a crash that counts and has a new trajectory, and the less the more
earlier crashes behaved alike. The arms share one initial phase, and then each learns from its own
tests. The default portfolio shares this module's settings and its way of building arms.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from pydantic import BeforeValidator, JsonValue

from policyfuzz_services.domain import state
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.domain.records import Needs, Origin, Prefixes, Proposals, Results
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.fuzzer.entries import Entries
from policyfuzz_services.fuzzer.registry import build_strategy
from policyfuzz_services.fuzzer.strategies.screening import Screening
from policyfuzz_services.fuzzer.strategy import Context, Notes, Share, Strategy

StrategyT = TypeVar("StrategyT", bound=Strategy[Any])

_SCREENING = "screening"
_MEMORY_BATCHES = 100

# In pulls. An arm about which all is forgotten is taken for an average one, with this confidence.
_PRIOR_PULLS = 20


def _normalise_arms(arms: Any) -> Any:
    """Turns arms that are given as text, a list or a mapping into settings by arm name."""
    if isinstance(arms, str):
        arms = arms.replace(",", " ").split()
    if isinstance(arms, list) and all(isinstance(name, str) for name in arms):
        arms = dict.fromkeys(arms)
    if isinstance(arms, dict):
        return {name: settings or {} for name, settings in arms.items()}
    return arms


class PortfolioSettings(Model):
    """The settings of `portfolio`, with or without named arms."""

    arms: Annotated[dict[str, dict[str, JsonValue]] | None, BeforeValidator(_normalise_arms)] = None
    """Names, each perhaps with settings. With them it seeks many crashes, not rare ones."""
    random_share: Share = 0.1
    """Tests that go to `random` besides its share."""
    show_yields: bool = False
    """Adds each arm's tests and rewarded crashes to the summary's remarks."""


class _Arms(dict[str, Strategy[Any]]):
    """A portfolio's strategies by name, as one part of a checkpoint."""

    def get_state(self) -> dict[str, bytes]:
        """Returns the serialised state of each arm."""
        return {name: state.save(arm) for name, arm in self.items()}

    def set_state(self, saved: dict[str, bytes]) -> None:
        """Restores each arm from what `get_state` returned."""
        for name, arm in self.items():
            state.restore(arm, saved[name])


class CrashPortfolio(Strategy[PortfolioSettings]):
    """Shares each batch among random cases, screening and the named arms, by a bandit."""

    settings_type = PortfolioSettings
    saved = stored_keys(arms="_by_name", bandit="_bandit", tests="_tests", rewarded="_rewarded")

    def __init__(self, context: Context, settings: PortfolioSettings) -> None:
        """Builds each arm's strategy, with random and screening always among them."""
        assert settings.arms is not None
        if "portfolio" in settings.arms:
            raise SetupError("A portfolio cannot be one of its own arms.")
        arms = _Arms()
        wanted: dict[str, dict[str, JsonValue]] = {"random": {}, _SCREENING: {}, **settings.arms}
        for number, (name, arm_settings) in enumerate(wanted.items()):
            kind = Screening if name == _SCREENING else None
            arms[name] = build_arm(kind, name, context, number, arm_settings)
        resolved = {name: arm.settings.model_dump(mode="json") for name, arm in arms.items()}
        super().__init__(context, settings.replace(arms=resolved))
        self._by_name, self._arms = arms, list(arms.values())
        self._screening = cast(Screening, arms[_SCREENING])
        self._bandit = Bandit(len(arms), _MEMORY_BATCHES * context.batch_size)
        self._tests, self._rewarded = np.zeros((2, len(arms)), dtype=np.int64)

    @property
    def needs(self) -> Needs:
        """The union of the arms' needs."""
        needs = [arm.needs for arm in self._arms]
        pauses = {need.pause_step for need in needs if need.pause_step}
        if len(pauses) > 1:
            raise SetupError("The arms of 'portfolio' should pause episodes at the same step.")
        kept = max((need.trajectories for need in needs), key=["none", "crashes", "all"].index)
        return Needs(trajectories=kept, descriptors=True, pause_step=min(pauses, default=None))

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Proposes the shared initial phase, and then asks each arm for the bandit's share."""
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
        """Gives each arm the results of its own tests, and the bandit their rewards."""
        reward = self._screening.learn(proposals, results)
        if "pulls" not in notes:
            self._tell_initial(proposals, results)
            return
        numbers = np.zeros(len(proposals), dtype=np.int64)
        for number, first, count, arm_notes in notes["pulls"]:
            rows = slice(start := first - proposals.cases.ids[0], start + count)
            numbers[rows] = number
            if self._arms[number] is not self._screening:
                self._arms[number].tell(proposals[rows], results[rows], arm_notes)
        self._bandit.learn(numbers, reward)
        self._rewarded += np.bincount(numbers[reward > 0], minlength=len(self._arms))

    def judge(self, prefixes: Prefixes, notes: Notes) -> Array:
        """Lets each arm decide which of its own paused episodes to stop."""
        stop = super().judge(prefixes, notes)
        for number, first, count, arm_notes in notes.get("pulls", ()):
            if (rows := (first <= prefixes.ids) & (prefixes.ids < first + count)).any():
                stop[rows] = self._arms[number].judge(prefixes[rows], arm_notes)
        return stop

    def remarks(self) -> list[str]:
        """Returns each arm's yield of distinct crashes, if `show_yields` is set."""
        if not self.settings.show_yields:
            return []
        return describe_yields("Distinct crashes", self._by_name, self._rewarded, self._tests)

    def _tell_initial(self, proposals: Proposals, results: Results) -> None:
        """Passes a batch of the shared initial phase to each named arm, as if it were its own."""
        self.initial.tell(proposals)
        if proposals.origins[0] == Origin.RANDOM:
            self.initial.probe(Entries.of(proposals, results)[results.complete])
        for arm in self._arms[2:]:
            rows, notes = arm.initial.adopt(proposals)
            if len(rows):
                arm.tell(proposals[rows], results[rows], notes)


class Bandit:
    """A multi-armed bandit by Thompson sampling, whose memory fades since arms' yields fall."""

    saved = stored_keys(pulls="_pulls", reward="_reward", squared_reward="_squared_reward")

    def __init__(self, arms: int, memory: int) -> None:
        """Sets up the arms. Evidence that is `memory` pulls old counts about a third."""
        self._memory = memory
        self._pulls, self._reward = np.zeros(arms), np.zeros(arms)
        self._squared_reward = 0.0

    def share(self, count: int, rng: np.random.Generator) -> Array:
        """Returns how many of `count` pulls go to each arm."""
        usual = (self._reward.sum() + 1) / (self._pulls.sum() + 2)
        won = self._reward + _PRIOR_PULLS * usual
        lost = self._pulls - self._reward + _PRIOR_PULLS * (1 - usual)
        # The beta law is for rewards of 0 or 1. Many small ones of the same sum are surer evidence.
        weight = (self._reward.sum() + 1) / (self._squared_reward + 1)
        best = rng.beta(weight * won, weight * lost, (count, len(won))).argmax(axis=1)
        return np.bincount(best, minlength=len(won))

    def learn(self, arms: Array, reward: Array) -> None:
        """Updates the arms' fading totals from the arm of each pull and its reward from 0 to 1."""
        decay, size = np.exp(-len(arms) / self._memory), len(self._pulls)
        self._pulls = decay * self._pulls + np.bincount(arms, minlength=size)
        self._reward = decay * self._reward + np.bincount(arms, reward, minlength=size)
        self._squared_reward = decay * self._squared_reward + float(reward @ reward)


def build_arm(
    kind: type[StrategyT] | None,
    name: str,
    context: Context,
    number: int,
    settings: Mapping[str, Any] = {},
) -> StrategyT:
    """Builds the strategy `name` as a portfolio's arm, with a random stream for its `number`."""
    seed = stream_rng(context.seed, RandomStream.PORTFOLIO_ARM, number).integers(2**63)
    return cast(StrategyT, build_strategy(name, settings, replace(context, seed=int(seed)), kind))


def describe_yields(what: str, names: Iterable[str], rewarded: Array, tests: Array) -> list[str]:
    """Returns a remark on how many tests of each arm were rewarded, or no remark if none was."""
    if not rewarded.any():
        return []
    ranked = sorted(zip(rewarded, tests, names, strict=True), reverse=True)
    yields = ", ".join(f"{name} {hits:,} in {total:,}" for hits, total, name in ranked if total)
    return [f"{what} in the tests of each arm: {yields}."]

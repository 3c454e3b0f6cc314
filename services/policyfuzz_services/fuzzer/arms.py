"""What the two portfolios share: their settings, and how they build and report their arms."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, JsonValue

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.fuzzer.registry import build
from policyfuzz_services.fuzzer.strategy import Context, Share, Strategy

StrategyT = TypeVar("StrategyT", bound=Strategy[Any])


def _with_settings(arms: Any) -> Any:
    names = arms.replace(",", " ").split() if isinstance(arms, str) else arms
    pairs = names.items() if isinstance(names, dict) else None
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        pairs = dict.fromkeys(names).items()
    return arms if pairs is None else {name: settings or {} for name, settings in pairs}


class PortfolioSettings(Model):
    arms: Annotated[dict[str, dict[str, JsonValue]] | None, BeforeValidator(_with_settings)] = None
    """Names, each perhaps with settings. With them it seeks many crashes, not rare ones."""
    random_share: Share = 0.1
    """Tests that go to `random` besides its share."""
    show_yields: bool = False
    """Adds each arm's tests and rewarded crashes to the summary's remarks."""


def build_arm(
    kind: type[StrategyT] | None,
    name: str,
    context: Context,
    number: int,
    settings: Mapping[str, Any] = {},
) -> StrategyT:
    """Each `number` has a random stream of its own."""
    seed = stream_rng(context.seed, RandomStream.PORTFOLIO_ARM, number).integers(2**63)
    return cast(StrategyT, build(name, settings, replace(context, seed=int(seed)), kind))


def yields_remark(what: str, names: Iterable[str], rewarded: Array, tests: Array) -> list[str]:
    ranked = sorted(zip(rewarded, tests, names, strict=True), reverse=True)
    yields = ", ".join(f"{name} {own:,} in {of:,}" for own, of, name in ranked if of)
    return [f"{what} in the tests of each arm: {yields}."] * bool(rewarded.any())

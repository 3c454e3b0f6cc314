"""Builds the strategy that a spec names."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint
from typing import Any, cast

from policyfuzz_services.domain.errors import SetupError, describe, suggest
from policyfuzz_services.domain.services import FuzzerSetup
from policyfuzz_services.fuzzer.case_factory import CaseFactory
from policyfuzz_services.fuzzer.strategy import Context, Strategy
from policyfuzz_services.runtime.user_code import find_plugin, list_plugins

_StrategyClass = type[Strategy[Any]]
_GROUP = "policyfuzz.strategies"
_PACKAGE = "policyfuzz_services.fuzzer.strategies"
_BUILT_IN = {
    "random": f"{_PACKAGE}.random:Random",
    "mdpfuzz": f"{_PACKAGE}.mdpfuzz:MdpFuzz",
    "mdpfuzz-gmm": f"{_PACKAGE}.mdpfuzz:MdpFuzzGmm",
    "curefuzz": f"{_PACKAGE}.curefuzz:CureFuzz",
    "gmodel": f"{_PACKAGE}.gmodel:GModel",
    "seqdivfuzz": f"{_PACKAGE}.seqdivfuzz:SeqDivFuzz",
    "qdfuzz": f"{_PACKAGE}.qdfuzz:QdFuzz",
    "cma-es": f"{_PACKAGE}.cma_es:CmaEs",
    "severe": f"{_PACKAGE}.severe:Severe",
    "portfolio": f"{_PACKAGE}.portfolio:Portfolio",
}


def strategies() -> dict[str, EntryPoint]:
    """Returns the entry point of each built-in or installed strategy, by name."""
    return list_plugins(_GROUP, _BUILT_IN)


def make_strategy(setup: FuzzerSetup, case_factory: CaseFactory) -> Strategy[Any]:
    """Builds the strategy that a campaign's spec names, if it suits the environment."""
    spec, environment, name = setup.spec, setup.environment, setup.spec.strategy
    for other in spec.settings:
        _find_entry_point(other)
    if _load_strategy_class(name).needs_coordinates and not environment.input_space.mutable.any():
        raise SetupError(
            f"The strategy {name!r} searches near earlier inputs, but the input of "
            f"{spec.env.name!r} is only a seed or cannot vary; declare env.inputs in a campaign "
            "file, or use --strategy random."
        )
    context = Context(
        environment=environment,
        case_factory=case_factory,
        seed=spec.seed,
        batch_size=spec.batch_size,
        initial_size=spec.initial_size,
    )
    return build_strategy(name, spec.settings.get(name, {}), context)


def build_strategy(
    name: str, settings: Mapping[str, Any], context: Context, kind: _StrategyClass | None = None
) -> Strategy[Any]:
    """Builds the strategy `name`, with `settings` overriding the environment's own for it.

    `kind` gives the class of a strategy that is not registered.
    """
    merged = context.environment.strategy_settings.get(name, {}) | dict(settings)
    kind = (kind or _load_strategy_class(name)).for_settings(merged)
    return kind(context, kind.settings_type.parse(merged, f"The settings of {name!r}"))


def _find_entry_point(name: str) -> EntryPoint:
    """Returns the entry point of the strategy `name`, or raises `SetupError` with a suggestion."""
    if (entry := find_plugin(name, _GROUP, _BUILT_IN)) is None:
        raise SetupError(f"There is no strategy {name!r}; {suggest(name, strategies())}")
    return entry


def _load_strategy_class(name: str) -> _StrategyClass:
    """Imports and returns the class of the strategy `name`."""
    entry = _find_entry_point(name)
    try:
        return cast(_StrategyClass, entry.load())
    except Exception as error:
        raise SetupError(f"Cannot load the strategy {name!r}: {describe(error)}.") from error

"""Builds the strategy that a spec names."""

from importlib.metadata import EntryPoint
from typing import Any

from policyfuzz_services.core.errors import SetupError, describe, suggest
from policyfuzz_services.core.plugins import registered
from policyfuzz_services.core.services import FuzzerSetup
from policyfuzz_services.fuzzer.issuer import Issuer
from policyfuzz_services.fuzzer.strategy import Context, Strategy

_PACKAGE = "policyfuzz_services.fuzzer.strategies"
_BUILT_IN = {
    "random": f"{_PACKAGE}.random:Random",
    "mdpfuzz": f"{_PACKAGE}.mdpfuzz:MdpFuzz",
    "mdpfuzz-gmm": f"{_PACKAGE}.mdpfuzz_gmm:MdpFuzzGmm",
    "curefuzz": f"{_PACKAGE}.curefuzz:CureFuzz",
    "gmodel": f"{_PACKAGE}.gmodel:GModel",
    "seqdivfuzz": f"{_PACKAGE}.seqdivfuzz:SeqDivFuzz",
    "qdfuzz": f"{_PACKAGE}.qdfuzz:QdFuzz",
}


def strategies() -> dict[str, EntryPoint]:
    return registered("policyfuzz.strategies", _BUILT_IN)


def make_strategy(setup: FuzzerSetup, issuer: Issuer) -> Strategy[Any]:
    spec, environment, known = setup.spec, setup.environment, strategies()
    for name in (spec.strategy, *spec.settings):
        if name not in known:
            raise SetupError(f"There is no strategy {name!r}; {suggest(name, known)}")
    name = spec.strategy
    try:
        kind: type[Strategy[Any]] = known[name].load()
    except Exception as error:
        raise SetupError(f"Cannot load the strategy {name!r}: {describe(error)}.") from error
    if kind.needs_coordinates and not environment.input_space.mutable.any():
        raise SetupError(
            f"The strategy {name!r} searches near earlier inputs, but the input of "
            f"{spec.env.name!r} is only a seed or cannot vary; declare env.inputs in a campaign "
            "file, or use --strategy random."
        )
    given = environment.strategy_settings.get(name, {}) | spec.settings.get(name, {})
    context = Context(
        environment=environment,
        issuer=issuer,
        seed=spec.seed,
        batch_size=spec.batch_size,
        initial_size=spec.initial_size,
    )
    return kind(context, kind.settings_type.parse(given, f"The settings of {name!r}"))

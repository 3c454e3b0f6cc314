"""Sorts the campaigns of studies into benchmarks.

A benchmark is an environment, an agent, a validator and a budget, with the same environment seed,
batch size, lag and corpus size, and under a budget in time the same workers. A campaign that two
studies hold counts once.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.metrics.analysis.comparison import Benchmark, Comparison, conditions
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.studies import StudyDirectory

# What may differ between the campaigns of one benchmark.
_FREE = (
    "accept",
    "strategy",
    "settings",
    "seed",
    "force",
    "keep_megabytes",
    "memory_gigabytes",
    "max_errors",
)


@dataclass(frozen=True)
class Gathered:
    benchmarks: list[Benchmark]
    planned: int
    unfinished: int
    unpaired: int
    """Finished campaigns that are left out, since their repeat lacks a strategy."""
    repeated: int
    """Campaigns that are left out, since another study holds the same one."""

    def pools(self) -> list[Comparison]:
        """Budgets in tests and in time answer different questions, so they are never pooled."""
        kinds = defaultdict(list)
        for benchmark in self.benchmarks:
            kinds["tests" if benchmark.spec.tests else "time"].append(benchmark)
        pools = [
            Comparison(f"{len(own)} pooled benchmarks under equal {kind}", own)
            for kind, own in kinds.items()
        ]
        return [pool for pool in pools if len(pool.benchmarks) > 1 and len(pool.strategies) > 1]


def gather(
    studies: Sequence[StudyDirectory],
    profiles: Callable[[list[CampaignDirectory]], list[Profile]],
) -> Gathered:
    """Studies of one benchmark merge: other seeds add repeats, and other strategies add rows."""
    grids: dict[str, dict[int, dict[str, CampaignDirectory]]] = defaultdict(dict)
    strategies: dict[str, dict[str, None]] = defaultdict(dict)
    planned = finished = repeated = 0
    for study in studies:
        names = dict.fromkeys(study.read().strategies)
        for slot in study.slots():
            planned += 1
            if (summary := slot.summary()) and summary.status == "finished":
                finished += 1
                spec = slot.directory.manifest.spec
                key = _benchmark_key(spec)
                strategies[key] |= names
                repeat = grids[key].setdefault(spec.seed, {})
                _refuse_other_settings(slot.directory, grids[key])
                repeated += spec.strategy in repeat
                repeat.setdefault(spec.strategy, slot.directory)
    whole = {
        key: [
            {name: repeat[name] for name in strategies[key]}
            for _, repeat in sorted(grid.items())
            if repeat.keys() == strategies[key].keys()
        ]
        for key, grid in grids.items()
    }
    used = [own for repeats in whole.values() for repeat in repeats for own in repeat.values()]
    made = dict(zip(used, profiles(used), strict=True))
    tables = [
        [{name: made[own] for name, own in repeat.items()} for repeat in repeats]
        for repeats in whole.values()
        if repeats
    ]
    titles = _names([next(iter(table[0].values())).manifest.spec for table in tables])
    return Gathered(
        benchmarks=[Benchmark(*parts) for parts in zip(titles, tables, strict=True)],
        planned=planned,
        unfinished=planned - finished,
        unpaired=finished - repeated - len(used),
        repeated=repeated,
    )


def _benchmark_key(spec: ResolvedSpec) -> str:
    free = (*_FREE, "workers") if spec.tests else _FREE
    return conditions(spec, *(key for key in ResolvedSpec.model_fields if key not in free))


def _refuse_other_settings(
    new: CampaignDirectory, grid: dict[int, dict[str, CampaignDirectory]]
) -> None:
    spec = new.manifest.spec
    other = next(
        (repeat[spec.strategy] for repeat in grid.values() if spec.strategy in repeat), new
    )
    if other.manifest.spec.settings != spec.settings:
        raise ConflictError(
            f"{other.path} and {new.path} ran {spec.strategy} with different settings, so they "
            "are not repeats of each other; report their studies one by one."
        )


def _names(specs: list[ResolvedSpec]) -> list[str]:
    names = [
        f"{spec.env.name} in " + (f"{spec.tests:,} tests" if spec.tests else f"{spec.time:,g} s")
        for spec in specs
    ]
    counts = Counter(names)
    return [
        f"{name} ({names[: index + 1].count(name)})" if counts[name] > 1 else name
        for index, name in enumerate(names)
    ]

"""What a comparison shows, and what it cannot show, in plain sentences."""

from policyfuzz_services.domain.intervals import ALPHA
from policyfuzz_services.domain.jobs.study import BASELINE
from policyfuzz_services.metrics.analysis.benchmarks import Gathered
from policyfuzz_services.metrics.analysis.comparison import Benchmark, Comparison
from policyfuzz_services.reporting.phrases import counted, listed, number
from policyfuzz_services.reporting.study_design import least_p

HEADLINE = "distinct_crashes"
_VARIETY = "behaviour_coverage"


def leader(benchmark: Benchmark) -> str:
    means = dict(zip(benchmark.strategies, benchmark.values(HEADLINE).mean(axis=0), strict=True))
    most, baseline = max(means.values()), means[BASELINE]
    leaders = [name for name, mean in means.items() if mean == most]
    start = f"On {benchmark.name},"
    average = f"{number(most)} on average over {counted(len(benchmark.repeats), 'repeat')}"
    if not most:
        return f"{start} no strategy found a crash that counts."
    if len(leaders) == len(means):
        return f"{start} all strategies found equally many distinct crashes: {average}."
    if BASELINE in leaders:
        return f"{start} no strategy found more distinct crashes than {BASELINE}: {average}."
    times = f", or {most / baseline:.2f} times as many" if baseline else ""
    return (
        f"{start} {listed(leaders)} found the most distinct crashes: {average}, against "
        f"{number(baseline)} for {BASELINE}{times}."
    )


def pooled_leader(pool: Comparison) -> str:
    ranks = pool.rankings[HEADLINE].mean_ranks
    best = min(ranks.values())
    leaders = [name for name, rank in ranks.items() if rank == best]
    return (
        f"Over {pool.name}, {listed(leaders)} did best at finding distinct crashes, with a mean "
        f"rank of {number(best)} among {len(ranks)} strategies."
    )


def against_baseline(comparison: Comparison) -> str:
    ranking = comparison.rankings[HEADLINE]
    if least_p(ranking.pairs) > ALPHA:
        return "The repeats are too few to tell that from chance."
    verdicts: dict[str, list[str]] = {"better": [], "worse": [], "unclear": []}
    for name in ranking.mean_ranks:
        if name != BASELINE:
            contrast = ranking.contrasts[name, BASELINE]
            direction = "better" if contrast.effect > 0 else "worse"
            verdicts[direction if contrast.significant else "unclear"].append(name)
    if not verdicts["better"] and not verdicts["worse"]:
        return f"No strategy differs significantly from {BASELINE}."
    starts = {
        "better": f"Significantly better than {BASELINE}",
        "worse": f"Significantly worse than {BASELINE}",
        "unclear": "Not shown to differ from it",
    }
    return " ".join(f"{starts[key]}: {listed(names)}." for key, names in verdicts.items() if names)


def variety(alone: Comparison) -> str:
    (benchmark,), ranking = alone.benchmarks, alone.rankings.get(_VARIETY)
    if not ranking or (clusters := benchmark.coverages[_VARIETY].clusters) < 2:
        return ""
    covered = benchmark.values(_VARIETY).mean(axis=0)
    reach = (
        f"On average the strategies reach from {number(covered.min())} to {number(covered.max())} "
        f"of {clusters} clusters of behaviour before a crash"
    )
    if narrow := [name for name, letter in ranking.letters.items() if letter != "a"]:
        return f"{reach}. Less varied than {ranking.best}, the best: {listed(narrow)}."
    return f"{reach}; none is shown to be the most varied."


def omissions(gathered: Gathered) -> list[str]:
    reasons = {
        "Not finished": gathered.unfinished,
        "Left out, since their repeat lacks a strategy": gathered.unpaired,
        "Counted once, since several studies hold them": gathered.repeated,
    }
    return [
        f"{reason}: {count:,} of {counted(gathered.planned, 'campaign')}."
        for reason, count in reasons.items()
        if count
    ]

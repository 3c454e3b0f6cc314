"""The tables of a study's report."""

import itertools
from collections.abc import Sequence

from policyfuzz_services.domain.jobs.study import BASELINE
from policyfuzz_services.metrics.analysis import statistics
from policyfuzz_services.metrics.analysis.comparison import Benchmark, Comparison
from policyfuzz_services.metrics.analysis.measures import METRICS
from policyfuzz_services.reporting import common
from policyfuzz_services.reporting.phrases import NO_VALUE, counted
from policyfuzz_services.reporting.study_text import HEADLINE
from policyfuzz_services.reporting.tables import Cell, Score, Table

_CRASHES = ("distinct_crashes", "unique_crashes", "crash_ratio", "tests", "seconds")
_EFFICIENCY = (
    *("tests_to_first_crash", "tests_per_crash", "discovery_area"),
    *("ud_auc", "generations_per_crash"),
)
_DIVERSITY = (
    *("input_coverage", "behaviour_coverage", "input_diversity", "input_silhouette"),
    *("output_diversity", "output_silhouette"),
)
_CONTRAST_COLUMNS = ("Won", "Tied", "Lost", "Effect", "Size", "p", "Adjusted p")
_LETTERS = (
    "Group a is the best; a new letter begins with a strategy that differs significantly from "
    "the first of the group before (Wilcoxon signed-rank test, Benjamini-Hochberg, 0.05)."
)


def score_tables(alone: Comparison) -> list[Table]:
    (benchmark,) = alone.benchmarks
    joint = [
        f"{METRICS[key].title} is out of {counted(own.clusters, 'cluster')}, from up to "
        f"{own.sample_size} crashes of each campaign."
        for key, own in benchmark.coverages.items()
        if own.clusters
    ]
    spreads = (
        "Cells are the mean ± the relative standard deviation over the repeats, and rows are in "
        f"order of mean rank for distinct crashes. {_LETTERS}"
    )
    costs = (
        "Lower is better for tests and generations. A mean is over the repeats that have a value, "
        "and says so if some have none; in the ranking, finding no crash costs the most tests."
    )
    clusters = " ".join([*joint, common.diversity_note(benchmark.profiles)])
    return [
        _scores(alone, "crashes", "Crashes", _CRASHES, spreads),
        _scores(alone, "efficiency", "Efficiency", _EFFICIENCY, costs),
        _scores(alone, "diversity", "Diversity", _DIVERSITY, clusters),
    ]


def baseline_table(alone: Comparison) -> Table:
    (benchmark,), ranking = alone.benchmarks, alone.rankings[HEADLINE]
    rows: list[list[Cell]] = []
    for name in (name for name in ranking.mean_ranks if name != BASELINE):
        gains = benchmark.values(HEADLINE, [name]) - benchmark.values(HEADLINE, [BASELINE])
        mean, half = float(gains.mean()), float(statistics.margin(gains)[0])
        contrast = ranking.contrasts[name, BASELINE]
        rows.append([name, mean, mean - half, mean + half, *_contrast_cells(contrast)])
    columns = ["Strategy", "Mean gain", "95% from", "95% to", *_CONTRAST_COLUMNS]
    note = (
        "The interval is Student's, for this one difference and with no correction. The effect is "
        "the rank-biserial correlation, from -1 (lost every repeat) to 1 (won every one)."
    )
    return Table("baseline", f"Distinct crashes against {BASELINE}", columns, rows, note)


def rank_table(comparison: Comparison, folded: bool) -> Table:
    rows: list[list[Cell]] = []
    for key, ranking in comparison.rankings.items():
        ranks = ranking.mean_ranks
        cells = {
            name: f"{contrast.effect:.2f} {contrast.size[0].upper()}"
            for (name, other), contrast in ranking.contrasts.items()
            if other == ranking.best
        } | {name: "best" for name, rank in ranks.items() if rank == ranks[ranking.best]}
        row = (
            f"{ranking.letters[name]}, {cells[name]}" if name in cells else NO_VALUE
            for name in comparison.strategies
        )
        rows.append([METRICS[key].title, *row])
    note = (
        f"{_LETTERS} The number is the rank-biserial correlation against the strategy with the "
        "best mean rank: L is large (0.5 or more), M medium (0.3), S small (0.1), N negligible."
    )
    columns = ["Metric", *comparison.strategies]
    return Table("groups", "Groups and effect sizes", columns, rows, note, folded)


def pair_table(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [METRICS[key].title, *pair, *_contrast_cells(ranking.contrasts[pair])]
        for key, ranking in comparison.rankings.items()
        for pair in itertools.combinations(ranking.mean_ranks, 2)
    ]
    columns = ["Metric", "Strategy", "Against", *_CONTRAST_COLUMNS]
    return Table("pairs", "Every pair of strategies", columns, rows, folded=True)


def overlap_table(benchmark: Benchmark) -> Table | None:
    if not (overlap := benchmark.overlap) or not overlap.regions:
        return None
    rows: list[list[Cell]] = [
        [*p.strategies, *(overlap.totals[name] for name in p.strategies), p.observed, p.expected]
        for p in overlap.pairs
    ]
    columns = ["First", "Second", "Under the first", "Under the second", "Under both", "By chance"]
    return Table("overlap", "Initial inputs that led to a crash, by pairs", columns, rows, "", True)


def campaign_table(benchmark: Benchmark) -> Table:
    values = [benchmark.values(key).ravel().tolist() for key in METRICS]
    rows: list[list[Cell]] = [
        [own.summary.strategy, str(own.manifest.spec.seed), own.summary.reason, *row]
        for own, *row in zip(benchmark.profiles, *values, strict=True)
    ]
    columns = ["Strategy", "Seed", "Ended by", *(metric.title for metric in METRICS.values())]
    return Table("campaigns", "Every campaign", columns, rows, folded=True)


def metric_table() -> Table:
    rows = [[metric.title, metric.meaning] for metric in METRICS.values()]
    return Table("metrics", "What the metrics mean", ["Metric", "Meaning"], rows)


def _scores(alone: Comparison, name: str, caption: str, keys: Sequence[str], note: str) -> Table:
    (benchmark,) = alone.benchmarks

    def score(key: str, strategy: str) -> Score:
        letters = alone.rankings[key].letters if key in alone.rankings else {}
        spread = statistics.spread(benchmark.values(key, [strategy]).ravel())
        return Score(spread, len(benchmark.repeats), letters.get(strategy, ""))

    rows: list[list[Cell]] = [
        [strategy, *(score(key, strategy) for key in keys)]
        for strategy in alone.rankings[HEADLINE].mean_ranks
    ]
    return Table(name, caption, ["Strategy", *(METRICS[key].title for key in keys)], rows, note)


def _contrast_cells(own: statistics.Contrast) -> list[Cell]:
    return [own.wins, own.ties, own.losses, own.effect, own.size, own.p, own.adjusted_p]

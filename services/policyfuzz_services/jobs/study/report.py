"""The report of one study, or of several together.

What a comparison shows, and what it cannot show, in plain sentences.

The tables of a study's report.
"""

import itertools
from collections.abc import Iterator, Sequence

from policyfuzz_services.domain.notices.campaigns import WEAK_COMPARISON
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.jobs.report import findings as common
from policyfuzz_services.jobs.report import plots as fall_plots
from policyfuzz_services.jobs.report import plots as input_plots
from policyfuzz_services.jobs.report import plots as search_plots
from policyfuzz_services.jobs.report.report import report_lines
from policyfuzz_services.jobs.study.models import BASELINE, Study
from policyfuzz_services.jobs.study.power import power_warning, smallest_p_value
from policyfuzz_services.metrics.analysis import statistics
from policyfuzz_services.metrics.analysis.comparison import Benchmark, BenchmarkSet, Comparison
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.page import Block, Page, Section
from policyfuzz_services.reporting.phrases import NO_VALUE, format_count, format_number, join_words
from policyfuzz_services.reporting.tables import Cell, Score, Table

HEADLINE = "distinct_crashes"
_VARIETY = "behaviour_coverage"


def leader(benchmark: Benchmark) -> str:
    means = dict(zip(benchmark.strategies, benchmark.values(HEADLINE).mean(axis=0), strict=True))
    most, baseline = max(means.values()), means[BASELINE]
    leaders = [name for name, mean in means.items() if mean == most]
    start = f"On {benchmark.name},"
    average = (
        f"{format_number(most)} on average over {format_count(len(benchmark.repeats), 'repeat')}"
    )
    if not most:
        return f"{start} no strategy found a crash that counts."
    if len(leaders) == len(means):
        return f"{start} all strategies found equally many distinct crashes: {average}."
    if BASELINE in leaders:
        return f"{start} no strategy found more distinct crashes than {BASELINE}: {average}."
    times = f", or {most / baseline:.2f} times as many" if baseline else ""
    return (
        f"{start} {join_words(leaders)} found the most distinct crashes: {average}, against "
        f"{format_number(baseline)} for {BASELINE}{times}."
    )


def pooled_leader(pool: Comparison) -> str:
    ranks = pool.rankings[HEADLINE].mean_ranks
    best = min(ranks.values())
    leaders = [name for name, rank in ranks.items() if rank == best]
    return (
        f"Over {pool.name}, {join_words(leaders)} did best at finding distinct crashes, with a mean "
        f"rank of {format_number(best)} among {len(ranks)} strategies."
    )


def against_baseline(comparison: Comparison) -> str:
    ranking = comparison.rankings[HEADLINE]
    if smallest_p_value(ranking.pairs) > ALPHA:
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
    return " ".join(
        f"{starts[key]}: {join_words(names)}." for key, names in verdicts.items() if names
    )


def variety(alone: Comparison) -> str:
    (benchmark,), ranking = alone.benchmarks, alone.rankings.get(_VARIETY)
    if not ranking or (clusters := benchmark.coverages[_VARIETY].clusters) < 2:
        return ""
    covered = benchmark.values(_VARIETY).mean(axis=0)
    reach = (
        f"On average the strategies reach from {format_number(covered.min())} to {format_number(covered.max())} "
        f"of {clusters} clusters of behaviour before a crash"
    )
    if narrow := [name for name, letter in ranking.letters.items() if letter != "a"]:
        return f"{reach}. Less varied than {ranking.best}, the best: {join_words(narrow)}."
    return f"{reach}; none is shown to be the most varied."


def omissions(gathered: BenchmarkSet) -> list[str]:
    reasons = {
        "Not finished": gathered.unfinished,
        "Left out, since their repeat lacks a strategy": gathered.unpaired,
        "Counted once, since several studies hold them": gathered.repeated,
    }
    return [
        f"{reason}: {count:,} of {format_count(gathered.planned, 'campaign')}."
        for reason, count in reasons.items()
        if count
    ]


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
        f"{METRICS[key].title} is out of {format_count(own.clusters, 'cluster')}, from up to "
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
        mean, half = float(gains.mean()), float(statistics.mean_interval_half_width(gains)[0])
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


_ILLUSTRATOR = "qdfuzz"


@canvas.plot_style()
def study_page(gathered: BenchmarkSet) -> Page:
    benchmarks, pools = gathered.benchmarks, gathered.pools()
    singles = [Comparison(benchmark.name, [benchmark]) for benchmark in benchmarks]
    several = len(benchmarks) > 1
    finding = [f"{pooled_leader(pool)} {against_baseline(pool)}" for pool in pools]
    sections = [
        Section(pool.name, _statistics(pool, folded=False)).prefixed(f"pooled-{number}-")
        for number, pool in enumerate(pools, 1)
    ]
    for number, (benchmark, alone) in enumerate(zip(benchmarks, singles, strict=True), 1):
        sentences = [leader(benchmark)]
        if benchmark.values(HEADLINE).any():
            sentences += filter(None, [against_baseline(alone), variety(alone)])
        own = _benchmark_sections(benchmark, alone)
        if several:
            blocks = [block for section in own for block in section.blocks]
            own = [Section(benchmark.name, blocks).prefixed(f"benchmark-{number}-")]
        finding += [" ".join(sentences)] if several else sentences
        sections += own
    weaknesses = [*omissions(gathered), *_weaknesses(benchmarks, singles, pools)]
    environments = list(dict.fromkeys(benchmark.spec.env.name for benchmark in benchmarks))
    return Page(
        title=f"Study: strategies compared on {join_words(environments)}"
        if benchmarks
        else "Study",
        finding=finding or ["No repeat is complete yet, so there is nothing to compare."],
        notices=[
            *(WEAK_COMPARISON(text=text) for text in weaknesses),
            *_of_campaigns(benchmarks),
            *common.validity_notices([own for each in benchmarks for own in each.profiles]),
        ],
        sections=[*sections, Section("Metrics", [metric_table()])],
    )


def _benchmark_sections(benchmark: Benchmark, alone: Comparison) -> list[Section]:
    strategies = {name: benchmark.of(name) for name in benchmark.strategies}
    # The published heatmaps are of QDFuzz's falls, since it seeks different behaviours.
    illustrated = max(
        benchmark.profiles,
        key=lambda own: (len(own.falls), own.summary.strategy == _ILLUSTRATOR, own.recorded),
    )
    results = [*score_tables(alone), baseline_table(alone)]
    searches = [
        search_plots.discovery_curves(strategies),
        search_plots.generation_boxes(strategies),
        search_plots.overlap_regions(benchmark.overlap),
        overlap_table(benchmark),
    ]
    crashes = [*input_plots.crash_places(strategies), fall_plots.concept_heatmaps(illustrated)]
    details = [*common.setup_tables(benchmark.profiles), campaign_table(benchmark)]
    return [
        Section("Results", [*results, *_statistics(alone, folded=True)]),
        Section("The searches", searches),
        Section("The crashes", crashes),
        Section("Details", details),
    ]


def _statistics(comparison: Comparison, folded: bool) -> list[Block]:
    return [rank_table(comparison, folded), pair_table(comparison)]


def _weaknesses(
    benchmarks: list[Benchmark], singles: list[Comparison], pools: list[Comparison]
) -> list[str]:
    several = len(benchmarks) > 1
    cautions = [
        f"{comparison.name}: " * several + weakness
        for comparison in pools + singles
        if (weakness := power_warning(comparison.pairs, len(comparison.strategies)))
    ]
    cautions += [
        f"{pool.name}: some of them share their environment, agent and seeds, so the pairs are "
        "not independent and the pooled p-values are too small."
        for pool in pools
        if not pool.is_independent
    ]
    return cautions


def _of_campaigns(benchmarks: list[Benchmark]) -> Iterator[Notice]:
    """Yields the notices of the first campaign of each strategy that has any."""
    for benchmark in benchmarks:
        for name in benchmark.strategies:
            if remarked := [own.summary for own in benchmark.of(name) if own.summary.notices]:
                first, *others = remarked
                where = f"{benchmark.name}, " * (len(benchmarks) > 1) + f"campaign {first.id}"
                more = f" (remarks in {format_count(len(others), 'more repeat')})" * bool(others)
                for notice in first.notices:
                    yield notice.replace(message=f"From {where}{more}: {notice.message}")


def study_lines(done: Study) -> list[str]:
    return report_lines(done.report)

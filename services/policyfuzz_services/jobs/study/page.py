"""The HTML report of one study, or of several together: its sentences, tables and sections."""

import itertools
from collections.abc import Iterator, Sequence

from policyfuzz_services.domain.notices.campaigns import WEAK_COMPARISON
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import BASELINE
from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.domain.text import NO_VALUE
from policyfuzz_services.jobs.report import findings, plots
from policyfuzz_services.jobs.study.report import power_warning, smallest_p_value
from policyfuzz_services.metrics.analysis import statistics
from policyfuzz_services.metrics.analysis.comparison import Benchmark, BenchmarkSet, Comparison
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.page import Page, Section
from policyfuzz_services.reporting.phrases import format_count, format_number, join_words
from policyfuzz_services.reporting.tables import Cell, Score, Table

_HEADLINE = "distinct_crashes"
_VARIETY = "behaviour_coverage"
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
_ILLUSTRATOR = "qdfuzz"


@canvas.plot_style()
def study_page(benchmark_set: BenchmarkSet) -> Page:
    """Returns the report that compares the strategies on each benchmark, and on their pools."""
    benchmarks, pools = benchmark_set.benchmarks, benchmark_set.pools()
    singles = [Comparison(benchmark.name, [benchmark]) for benchmark in benchmarks]
    several = len(benchmarks) > 1
    finding = [f"{_pooled_leader_sentence(pool)} {_baseline_sentence(pool)}" for pool in pools]
    sections = []
    for number, pool in enumerate(pools, 1):
        tables = [_rank_table(pool, folded=False), _pair_table(pool)]
        sections.append(Section(pool.name, tables).with_table_prefix(f"pooled-{number}-"))
    for number, (benchmark, comparison) in enumerate(zip(benchmarks, singles, strict=True), 1):
        sentences = [_leader_sentence(benchmark)]
        if benchmark.values(_HEADLINE).any():
            sentences += [_baseline_sentence(comparison), *_variety_sentences(comparison)]
        parts = _benchmark_sections(benchmark, comparison)
        if several:
            blocks = [block for section in parts for block in section.blocks]
            parts = [Section(benchmark.name, blocks).with_table_prefix(f"benchmark-{number}-")]
        finding += [" ".join(sentences)] if several else sentences
        sections += parts
    weaknesses = _omission_sentences(benchmark_set) + _design_warnings(singles, pools)
    environments = join_words(list(dict.fromkeys(b.spec.env.name for b in benchmarks)))
    profiles = [profile for benchmark in benchmarks for profile in benchmark.profiles]
    meanings = [[metric.title, metric.meaning] for metric in METRICS.values()]
    glossary = Table("metrics", "What the metrics mean", ["Metric", "Meaning"], meanings)
    return Page(
        title=f"Study: strategies compared on {environments}" if benchmarks else "Study",
        finding=finding or ["No repeat is complete yet, so there is nothing to compare."],
        notices=[
            *(WEAK_COMPARISON(text=text) for text in weaknesses),
            *_campaign_notices(benchmarks),
            *findings.validity_notices(profiles),
        ],
        sections=[*sections, Section("Metrics", [glossary])],
    )


def _leader_sentence(benchmark: Benchmark) -> str:
    """Returns the sentence that says which strategy found the most distinct crashes."""
    means = dict(zip(benchmark.strategies, benchmark.values(_HEADLINE).mean(axis=0), strict=True))
    most, baseline = max(means.values()), means[BASELINE]
    leaders = [name for name, mean in means.items() if mean == most]
    start = f"On {benchmark.name},"
    repeats = format_count(len(benchmark.repeats), "repeat")
    average = f"{format_number(most)} on average over {repeats}"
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


def _pooled_leader_sentence(pool: Comparison) -> str:
    """Returns the sentence that says which strategy has the best mean rank over a pool."""
    ranks = pool.rankings[_HEADLINE].mean_ranks
    best = min(ranks.values())
    leaders = [name for name, rank in ranks.items() if rank == best]
    return (
        f"Over {pool.name}, {join_words(leaders)} did best at finding distinct crashes, with a "
        f"mean rank of {format_number(best)} among {len(ranks)} strategies."
    )


def _baseline_sentence(comparison: Comparison) -> str:
    """Returns which strategies are significantly better or worse than random search."""
    ranking = comparison.rankings[_HEADLINE]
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


def _variety_sentences(comparison: Comparison) -> list[str]:
    """Returns a sentence on the strategies' behaviour coverage, or none if it shows nothing."""
    (benchmark,), ranking = comparison.benchmarks, comparison.rankings.get(_VARIETY)
    if not ranking or (clusters := benchmark.coverages[_VARIETY].clusters) < 2:
        return []
    covered = benchmark.values(_VARIETY).mean(axis=0)
    reach = (
        f"On average the strategies reach from {format_number(covered.min())} to "
        f"{format_number(covered.max())} of {clusters} clusters of behaviour before a crash"
    )
    if narrow := [name for name, letter in ranking.letters.items() if letter != "a"]:
        return [f"{reach}. Less varied than {ranking.best}, the best: {join_words(narrow)}."]
    return [f"{reach}; none is shown to be the most varied."]


def _omission_sentences(benchmark_set: BenchmarkSet) -> list[str]:
    """Returns a sentence for each reason for which campaigns were left out of the comparison."""
    reasons = {
        "Not finished": benchmark_set.unfinished,
        "Left out, since their repeat lacks a strategy": benchmark_set.unpaired,
        "Counted once, since several studies hold them": benchmark_set.repeated,
    }
    return [
        f"{reason}: {count:,} of {format_count(benchmark_set.planned, 'campaign')}."
        for reason, count in reasons.items()
        if count
    ]


def _score_tables(comparison: Comparison) -> list[Table]:
    """Returns one benchmark's tables of crashes, of efficiency and of diversity."""
    (benchmark,) = comparison.benchmarks
    joint = [
        f"{METRICS[key].title} is out of {format_count(coverage.clusters, 'cluster')}, from up to "
        f"{coverage.sample_size} crashes of each campaign."
        for key, coverage in benchmark.coverages.items()
        if coverage.clusters
    ]
    spreads = (
        "Cells are the mean ± the relative standard deviation over the repeats, and rows are in "
        f"order of mean rank for distinct crashes. {_LETTERS}"
    )
    costs = (
        "Lower is better for tests and generations. A mean is over the repeats that have a value, "
        "and says so if some have none; in the ranking, finding no crash costs the most tests."
    )
    clusters = " ".join([*joint, findings.diversity_note(benchmark.profiles)])
    return [
        _score_table(comparison, "crashes", "Crashes", _CRASHES, spreads),
        _score_table(comparison, "efficiency", "Efficiency", _EFFICIENCY, costs),
        _score_table(comparison, "diversity", "Diversity", _DIVERSITY, clusters),
    ]


def _baseline_table(comparison: Comparison) -> Table:
    """Returns the table of each strategy's gain in distinct crashes over random search."""
    (benchmark,), ranking = comparison.benchmarks, comparison.rankings[_HEADLINE]
    rows: list[list[Cell]] = []
    for name in (name for name in ranking.mean_ranks if name != BASELINE):
        gains = benchmark.values(_HEADLINE, [name]) - benchmark.values(_HEADLINE, [BASELINE])
        mean, half = float(gains.mean()), float(statistics.mean_interval_half_width(gains)[0])
        contrast = ranking.contrasts[name, BASELINE]
        rows.append([name, mean, mean - half, mean + half, *_contrast_cells(contrast)])
    columns = ["Strategy", "Mean gain", "95% from", "95% to", *_CONTRAST_COLUMNS]
    note = (
        "The interval is Student's, for this one difference and with no correction. The effect is "
        "the rank-biserial correlation, from -1 (lost every repeat) to 1 (won every one)."
    )
    return Table("baseline", f"Distinct crashes against {BASELINE}", columns, rows, note)


def _rank_table(comparison: Comparison, folded: bool) -> Table:
    """Returns the table of each strategy's letter group and effect size on each metric."""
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


def _pair_table(comparison: Comparison) -> Table:
    """Returns the table of significance tests between all pairs of strategies, by metric."""
    rows: list[list[Cell]] = [
        [METRICS[key].title, *pair, *_contrast_cells(ranking.contrasts[pair])]
        for key, ranking in comparison.rankings.items()
        for pair in itertools.combinations(ranking.mean_ranks, 2)
    ]
    columns = ["Metric", "Strategy", "Against", *_CONTRAST_COLUMNS]
    return Table("pairs", "Every pair of strategies", columns, rows, folded=True)


def _overlap_table(benchmark: Benchmark) -> Table | None:
    """Returns the table of initial inputs that led to crashes under two strategies, or None."""
    if not (overlap := benchmark.overlap) or not overlap.regions:
        return None
    rows: list[list[Cell]] = [
        [*p.strategies, *(overlap.totals[name] for name in p.strategies), p.observed, p.expected]
        for p in overlap.pairs
    ]
    columns = ["First", "Second", "Under the first", "Under the second", "Under both", "By chance"]
    return Table("overlap", "Initial inputs that led to a crash, by pairs", columns, rows, "", True)


def _campaign_table(benchmark: Benchmark) -> Table:
    """Returns the table of all metrics of every campaign of a benchmark."""
    values = [benchmark.values(key).ravel().tolist() for key in METRICS]
    rows: list[list[Cell]] = [
        [profile.summary.strategy, str(profile.manifest.spec.seed), profile.summary.reason, *row]
        for profile, *row in zip(benchmark.profiles, *values, strict=True)
    ]
    columns = ["Strategy", "Seed", "Ended by", *(metric.title for metric in METRICS.values())]
    return Table("campaigns", "Every campaign", columns, rows, folded=True)


def _score_table(
    comparison: Comparison, name: str, caption: str, keys: Sequence[str], note: str
) -> Table:
    """Returns a table of the metrics in `keys`, with a row for each strategy of one benchmark."""
    (benchmark,) = comparison.benchmarks

    def score(key: str, strategy: str) -> Score:
        """Returns the cell of one metric and one strategy."""
        letters = comparison.rankings[key].letters if key in comparison.rankings else {}
        spread = statistics.measure_spread(benchmark.values(key, [strategy]).ravel())
        return Score(*spread, len(benchmark.repeats), letters.get(strategy, ""))

    rows: list[list[Cell]] = [
        [strategy, *(score(key, strategy) for key in keys)]
        for strategy in comparison.rankings[_HEADLINE].mean_ranks
    ]
    return Table(name, caption, ["Strategy", *(METRICS[key].title for key in keys)], rows, note)


def _contrast_cells(test: statistics.Contrast) -> list[Cell]:
    """Returns the cells of one comparison: wins, ties, losses, effect, size and both p-values."""
    return [test.wins, test.ties, test.losses, test.effect, test.size, test.p, test.adjusted_p]


def _benchmark_sections(benchmark: Benchmark, comparison: Comparison) -> list[Section]:
    """Returns one benchmark's sections: its results, searches, crashes and details."""
    strategies = {name: benchmark.profiles_of(name) for name in benchmark.strategies}
    # The published heatmaps are of QDFuzz's falls, since it seeks different behaviours.
    illustrated = max(
        benchmark.profiles,
        key=lambda p: (len(p.falls), p.summary.strategy == _ILLUSTRATOR, p.recorded),
    )
    results = [*_score_tables(comparison), _baseline_table(comparison)]
    searches = [
        plots.plot_discovery_curves(strategies),
        plots.plot_generations(strategies),
        plots.plot_overlap(benchmark.overlap),
        _overlap_table(benchmark),
    ]
    crashes = [*plots.plot_crash_inputs(strategies), plots.plot_walker_falls(illustrated)]
    details = [*findings.setup_tables(benchmark.profiles), _campaign_table(benchmark)]
    return [
        Section(
            "Results", [*results, _rank_table(comparison, folded=True), _pair_table(comparison)]
        ),
        Section("The searches", searches),
        Section("The crashes", crashes),
        Section("Details", details),
    ]


def _design_warnings(singles: list[Comparison], pools: list[Comparison]) -> list[str]:
    """Returns a sentence for each comparison whose repeats are too few, or not independent."""
    cautions = [
        f"{comparison.name}: {weakness}" if len(singles) > 1 else weakness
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


def _campaign_notices(benchmarks: list[Benchmark]) -> Iterator[Notice]:
    """Yields the notices of the first campaign of each strategy that has any."""
    for benchmark in benchmarks:
        for name in benchmark.strategies:
            summaries = [profile.summary for profile in benchmark.profiles_of(name)]
            if remarked := [summary for summary in summaries if summary.notices]:
                first, *others = remarked
                where = f"campaign {first.id}"
                if len(benchmarks) > 1:
                    where = f"{benchmark.name}, {where}"
                more = f" (remarks in {format_count(len(others), 'more repeat')})" if others else ""
                for notice in first.notices:
                    yield notice.replace(message=f"From {where}{more}: {notice.message}")

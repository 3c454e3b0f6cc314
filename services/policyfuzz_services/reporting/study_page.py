"""The report of one study, or of several together."""

from collections.abc import Iterator

from policyfuzz_services.domain.notices.campaigns import WEAK_COMPARISON
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.metrics.analysis.benchmarks import Gathered
from policyfuzz_services.metrics.analysis.comparison import Benchmark, Comparison
from policyfuzz_services.reporting import canvas, common, fall_plots, input_plots, search_plots
from policyfuzz_services.reporting import study_tables as tables
from policyfuzz_services.reporting import study_text as words
from policyfuzz_services.reporting.page import Block, Page, Section
from policyfuzz_services.reporting.phrases import counted, listed
from policyfuzz_services.reporting.study_design import power

_ILLUSTRATOR = "qdfuzz"


@canvas.drawing()
def study_page(gathered: Gathered) -> Page:
    benchmarks, pools = gathered.benchmarks, gathered.pools()
    singles = [Comparison(benchmark.name, [benchmark]) for benchmark in benchmarks]
    several = len(benchmarks) > 1
    finding = [f"{words.pooled_leader(pool)} {words.against_baseline(pool)}" for pool in pools]
    sections = [
        Section(pool.name, _statistics(pool, folded=False)).prefixed(f"pooled-{number}-")
        for number, pool in enumerate(pools, 1)
    ]
    for number, (benchmark, alone) in enumerate(zip(benchmarks, singles, strict=True), 1):
        sentences = [words.leader(benchmark)]
        if benchmark.values(words.HEADLINE).any():
            sentences += filter(None, [words.against_baseline(alone), words.variety(alone)])
        own = _benchmark_sections(benchmark, alone)
        if several:
            blocks = [block for section in own for block in section.blocks]
            own = [Section(benchmark.name, blocks).prefixed(f"benchmark-{number}-")]
        finding += [" ".join(sentences)] if several else sentences
        sections += own
    weaknesses = [*words.omissions(gathered), *_weaknesses(benchmarks, singles, pools)]
    environments = list(dict.fromkeys(benchmark.spec.env.name for benchmark in benchmarks))
    return Page(
        title=f"Study: strategies compared on {listed(environments)}" if benchmarks else "Study",
        finding=finding or ["No repeat is complete yet, so there is nothing to compare."],
        notices=[
            *(WEAK_COMPARISON(text=text) for text in weaknesses),
            *_of_campaigns(benchmarks),
            *common.validity_notices([own for each in benchmarks for own in each.profiles]),
        ],
        sections=[*sections, Section("Metrics", [tables.metric_table()])],
    )


def _benchmark_sections(benchmark: Benchmark, alone: Comparison) -> list[Section]:
    strategies = {name: benchmark.of(name) for name in benchmark.strategies}
    # The published heatmaps are of QDFuzz's falls, since it seeks different behaviours.
    illustrated = max(
        benchmark.profiles,
        key=lambda own: (len(own.falls), own.summary.strategy == _ILLUSTRATOR, own.recorded),
    )
    results = [*tables.score_tables(alone), tables.baseline_table(alone)]
    searches = [
        search_plots.discovery_curves(strategies),
        search_plots.generation_boxes(strategies),
        search_plots.overlap_regions(benchmark.overlap),
        tables.overlap_table(benchmark),
    ]
    crashes = [*input_plots.crash_places(strategies), fall_plots.concept_heatmaps(illustrated)]
    details = [*common.setup_tables(benchmark.profiles), tables.campaign_table(benchmark)]
    return [
        Section("Results", [*results, *_statistics(alone, folded=True)]),
        Section("The searches", searches),
        Section("The crashes", crashes),
        Section("Details", details),
    ]


def _statistics(comparison: Comparison, folded: bool) -> list[Block]:
    return [tables.rank_table(comparison, folded), tables.pair_table(comparison)]


def _weaknesses(
    benchmarks: list[Benchmark], singles: list[Comparison], pools: list[Comparison]
) -> list[str]:
    several = len(benchmarks) > 1
    cautions = [
        f"{comparison.name}: " * several + weakness
        for comparison in pools + singles
        if (weakness := power(comparison.pairs, len(comparison.strategies)))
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
                more = f" (remarks in {counted(len(others), 'more repeat')})" * bool(others)
                for notice in first.notices:
                    yield notice.replace(message=f"From {where}{more}: {notice.message}")

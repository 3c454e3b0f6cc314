"""The report of one study, or of several together."""

from collections.abc import Callable
from dataclasses import replace

from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.metrics.analysis.benchmarks import Gathered
from policyfuzz_services.metrics.analysis.comparison import Benchmark, Comparison
from policyfuzz_services.reporting import canvas, common, fall_plots, input_plots, search_plots
from policyfuzz_services.reporting import study_tables as tables
from policyfuzz_services.reporting import study_text as words
from policyfuzz_services.reporting.page import Block, Page, Section
from policyfuzz_services.reporting.phrases import counted, listed
from policyfuzz_services.reporting.study_design import power
from policyfuzz_services.reporting.tables import Table

_ILLUSTRATOR = "qdfuzz"


@canvas.drawing()
def study_page(gathered: Gathered) -> Page:
    benchmarks, pools = gathered.benchmarks, gathered.pools()
    singles = [Comparison(benchmark.name, [benchmark]) for benchmark in benchmarks]
    several = len(benchmarks) > 1
    finding = [f"{words.pooled_leader(pool)} {words.against_baseline(pool)}" for pool in pools]
    sections = [
        _prefixed(Section(pool.name, _statistics(pool, folded=False)), f"pooled-{number}-")
        for number, pool in enumerate(pools, 1)
    ]
    for number, (benchmark, alone) in enumerate(zip(benchmarks, singles, strict=True), 1):
        sentences = [words.leader(benchmark)]
        if benchmark.values(words.HEADLINE).any():
            sentences += filter(None, [words.against_baseline(alone), words.variety(alone)])
        own = _benchmark_sections(benchmark, alone)
        if several:
            blocks = [block for section in own for block in section.blocks]
            own = [_prefixed(Section(benchmark.name, blocks), f"benchmark-{number}-")]
        finding += [" ".join(sentences)] if several else sentences
        sections += own
    environments = list(dict.fromkeys(benchmark.spec.env.name for benchmark in benchmarks))
    return Page(
        title=f"Study: strategies compared on {listed(environments)}" if benchmarks else "Study",
        finding=finding or ["No repeat is complete yet, so there is nothing to compare."],
        cautions=words.omissions(gathered) + _cautions(benchmarks, singles, pools),
        information=_of_campaigns(benchmarks, lambda summary: summary.information),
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


def _prefixed(section: Section, prefix: str) -> Section:
    """Keeps the files of equal tables apart."""
    blocks = [
        replace(block, name=prefix + block.name) if isinstance(block, Table) else block
        for block in section.blocks
    ]
    return replace(section, blocks=blocks)


def _cautions(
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
    cautions += _of_campaigns(benchmarks, lambda summary: summary.cautions)
    return cautions + common.validity_cautions([own for b in benchmarks for own in b.profiles])


def _of_campaigns(benchmarks: list[Benchmark], said: Callable[[Summary], list[str]]) -> list[str]:
    """What the first campaign of each strategy that has anything to say has said."""
    sentences = []
    for benchmark in benchmarks:
        for name in benchmark.strategies:
            if remarked := [own.summary for own in benchmark.of(name) if said(own.summary)]:
                first, *others = remarked
                where = f"{benchmark.name}, " * (len(benchmarks) > 1) + f"campaign {first.id}"
                more = f" (remarks in {counted(len(others), 'more repeat')})" * bool(others)
                sentences.append(f"From {where}{more}: {' '.join(said(first))}")
    return sentences

"""Makes the report of a campaign or of studies. Nothing here runs any code that they name."""

import math
from dataclasses import replace
from pathlib import Path

from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.jobs.report.evidence import read_evidence
from policyfuzz_services.jobs.report.models import Measured, Report, ReportSpec
from policyfuzz_services.jobs.report.page import campaign_page
from policyfuzz_services.jobs.study.page import study_page
from policyfuzz_services.metrics.analysis.comparison import BenchmarkSet, gather_benchmarks
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.metrics.analysis.profile import Profile, build_profile
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import (
    default_report_path,
    refuse_non_report_file,
)
from policyfuzz_services.metrics.store.studies import StudyDirectory
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.page import Page, Section, SectionSource

_ANALYSING = "analysing campaigns"


def report(parameters: ReportSpec, context: JobContext) -> Report:
    """Writes the HTML report of one campaign, or of one or more studies, and its tables."""
    paths = list({path.resolve(): path for path in map(Path, parameters.folders)}.values())
    out, exact = Path(parameters.out) if parameters.out else None, parameters.exact
    context.progress(_ANALYSING)
    campaign = _single_campaign(paths)
    file = _report_path(paths, out)
    if campaign:
        return campaign_report(campaign, file, exact)
    studies = [StudyDirectory(path) for path in paths]
    benchmark_set = gather_benchmarks(
        studies, lambda directories: _build_profiles(directories, exact, context)
    )
    page = study_page(benchmark_set)
    if len(paths) == 1:
        *comparisons, details = page.sections
        job_sections = _job_sections(SectionSource(paths[0]))
        page = replace(page, sections=[*comparisons, *job_sections, details])
    return _write_report(page, file, _metrics_of_studies(benchmark_set))


def campaign_report(campaign: CampaignDirectory, file: Path, exact: bool = False) -> Report:
    """Writes the report of one campaign, with all that jobs have stored in its folder."""
    profile, evidence = build_profile(campaign, exact), read_evidence(campaign.path)
    deciding = [result for result in (evidence.estimate, evidence.envelope) if result]
    space = profile.manifest.environment.input_space
    job_sections = _job_sections(SectionSource(campaign.path, deciding, space))
    page = campaign_page(campaign, profile, evidence, job_sections)
    measured = _campaign_metrics(profile, profile.summary.env, profile.metrics)
    return _write_report(page, file, [measured])


def _write_report(page: Page, file: Path, measured: list[Measured]) -> Report:
    """Writes a page and its tables, and returns the job's result that describes them."""
    return Report(
        file=str(file),
        tables=str(page.write(file)),
        finding=page.finding,
        gate=page.gate,
        notices=page.notices,
        campaigns=measured,
    )


def _job_sections(source: SectionSource) -> list[Section]:
    """Returns the section of each job that has something to show, in the registry's order."""
    with canvas.plot_style():
        sections = [job.load(job.section)(source) for job in JOBS.values() if job.section]
    return [section for section in sections if section]


def _single_campaign(paths: list[Path]) -> CampaignDirectory | None:
    """Returns the campaign if the paths name one, None if they name studies; refuses a mix."""
    if not paths:
        raise SetupError("Name the folder of a campaign or a study to report.")
    for path in paths:
        if StudyDirectory(path).exists:
            continue
        if not (campaign := CampaignDirectory(path)).exists:
            raise NotFoundError(f"There is no campaign or study in {path}.")
        if len(paths) > 1:
            raise SetupError(
                f"{path} is a campaign, and only studies are reported together; report it alone, "
                "or compare strategies with policyfuzz study."
            )
        return campaign
    return None


def _report_path(paths: list[Path], out: Path | None) -> Path:
    """Returns the file to write the report to, and refuses one that must not be overwritten."""
    if out is None and len(paths) > 1:
        raise SetupError("Name the file for a report of several studies, such as --out all.html.")
    file = out or default_report_path(paths[0])
    # No file of a campaign or a study ends so, and thus none can be overwritten.
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise SetupError(f"{file} should be a file whose name ends in .html, such as report.html.")
    refuse_non_report_file(file)
    return file


def _build_profiles(
    directories: list[CampaignDirectory], exact: bool, context: JobContext
) -> list[Profile]:
    """Analyses each campaign in turn, and reports the progress."""
    profiles: list[Profile] = []
    for directory in directories:
        context.progress(_ANALYSING, len(profiles) / len(directories))
        profiles.append(build_profile(directory, exact))
    context.progress("drawing the report")
    return profiles


def _metrics_of_studies(benchmark_set: BenchmarkSet) -> list[Measured]:
    """Returns the metrics of every campaign in the benchmarks, the joint coverages included."""
    measured = []
    for benchmark in benchmark_set.benchmarks:
        columns = {key: benchmark.values(key).ravel() for key in METRICS}
        for row, profile in enumerate(benchmark.profiles):
            metrics = {key: float(column[row]) for key, column in columns.items()}
            measured.append(_campaign_metrics(profile, benchmark.name, metrics))
    return measured


def _campaign_metrics(profile: Profile, benchmark: str, metrics: dict[str, float]) -> Measured:
    """Returns a campaign's entry in the job's result, with None for each undefined metric."""
    return Measured(
        directory=str(profile.path),
        benchmark=benchmark,
        strategy=profile.summary.strategy,
        seed=profile.manifest.spec.seed,
        errors=profile.summary.errors,
        metrics={key: value if math.isfinite(value) else None for key, value in metrics.items()},
    )

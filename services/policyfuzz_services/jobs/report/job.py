"""Makes the report of a campaign or of studies. Nothing here runs any code that they name."""

import math
from dataclasses import replace
from pathlib import Path

from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.monitor.report import monitor_section
from policyfuzz_services.jobs.repair.report import repair_section
from policyfuzz_services.jobs.report.evidence import read_evidence
from policyfuzz_services.jobs.report.models import Measured, Report, ReportSpec
from policyfuzz_services.jobs.report.report import campaign_page
from policyfuzz_services.jobs.study.report import study_page
from policyfuzz_services.jobs.triage.report import triage_section
from policyfuzz_services.metrics.analysis.comparison import BenchmarkSet, gather_benchmarks
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.metrics.analysis.profile import Profile, build_profile
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import (
    default_report_path,
    refuse_non_report_file,
)
from policyfuzz_services.metrics.store.studies import StudyDirectory
from policyfuzz_services.reporting.page import Page, Section

_ANALYSING = "analysing campaigns"


def report(work: ReportSpec, context: JobContext) -> Report:
    paths = list({path.resolve(): path for path in map(Path, work.folders)}.values())
    out, exact = Path(work.out) if work.out else None, work.exact
    context.progress(_ANALYSING)
    campaign = _only_campaign(paths)
    file = _destination(paths, out)
    if campaign:
        return campaign_report(campaign, file, exact)
    studies = [StudyDirectory(path) for path in paths]
    gathered = gather_benchmarks(
        studies, lambda directories: _profiles(directories, exact, context)
    )
    page = study_page(gathered)
    if len(paths) == 1:
        *comparisons, details = page.sections
        page = replace(page, sections=[*comparisons, *_later_work(paths[0]), details])
    return _written(page, file, _all_measured(gathered))


def campaign_report(campaign: CampaignDirectory, file: Path, exact: bool = False) -> Report:
    own = build_profile(campaign, exact)
    page = campaign_page(own, read_evidence(campaign.path), _later_work(campaign.path))
    return _written(page, file, [_measured(own, own.summary.env, own.metrics)])


def _written(page: Page, file: Path, measured: list[Measured]) -> Report:
    return Report(
        file=str(file),
        tables=str(page.write(file)),
        finding=page.finding,
        gate=page.gate,
        notices=page.notices,
        campaigns=measured,
    )


def _later_work(folder: Path) -> list[Section]:
    """What triage, repair and monitor have stored."""
    later = (triage_section(folder), repair_section(folder), monitor_section(folder))
    return list(filter(None, later))


def _only_campaign(paths: list[Path]) -> CampaignDirectory | None:
    """Returns None if the paths are studies."""
    if not paths:
        raise SetupError("Name the folder of a campaign or a study to report.")
    for path in paths:
        if StudyDirectory(path).exists:
            continue
        if not (campaign := CampaignDirectory(path)).manifest_file.is_file():
            raise NotFoundError(f"There is no campaign or study in {path}.")
        if len(paths) > 1:
            raise SetupError(
                f"{path} is a campaign, and only studies are reported together; report it alone, "
                "or compare strategies with policyfuzz study."
            )
        return campaign
    return None


def _destination(paths: list[Path], out: Path | None) -> Path:
    if out is None and len(paths) > 1:
        raise SetupError("Name the file for a report of several studies, such as --out all.html.")
    file = out or default_report_path(paths[0])
    # No file of a campaign or a study ends so, and thus none can be overwritten.
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise SetupError(f"{file} should be a file whose name ends in .html, such as report.html.")
    refuse_non_report_file(file)
    return file


def _profiles(
    directories: list[CampaignDirectory], exact: bool, context: JobContext
) -> list[Profile]:
    profiles: list[Profile] = []
    for directory in directories:
        context.progress(_ANALYSING, len(profiles) / len(directories))
        profiles.append(build_profile(directory, exact))
    context.progress("drawing the report")
    return profiles


def _all_measured(gathered: BenchmarkSet) -> list[Measured]:
    measured = []
    for benchmark in gathered.benchmarks:
        columns = {key: benchmark.values(key).ravel() for key in METRICS}
        for row, own in enumerate(benchmark.profiles):
            metrics = {key: float(column[row]) for key, column in columns.items()}
            measured.append(_measured(own, benchmark.name, metrics))
    return measured


def _measured(own: Profile, benchmark: str, metrics: dict[str, float]) -> Measured:
    return Measured(
        directory=str(own.path),
        benchmark=benchmark,
        strategy=own.summary.strategy,
        seed=own.manifest.spec.seed,
        errors=own.summary.errors,
        metrics={key: value if math.isfinite(value) else None for key, value in metrics.items()},
    )

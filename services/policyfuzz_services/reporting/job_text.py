"""The result of each kind of job as text for a terminal.

What is slow to import is imported by the one function that needs it.
"""

from policyfuzz_services.domain.model import Model
from policyfuzz_services.jobs.compare.models import Ranking
from policyfuzz_services.jobs.compare.report import format_ranking
from policyfuzz_services.jobs.envelope.models import Envelope
from policyfuzz_services.jobs.envelope.report import format_envelope
from policyfuzz_services.jobs.estimate.models import Estimate
from policyfuzz_services.jobs.estimate.report import format_estimate
from policyfuzz_services.jobs.monitor.models import Evaluations
from policyfuzz_services.jobs.monitor.report import monitor_lines
from policyfuzz_services.jobs.regress import report as regress_text
from policyfuzz_services.jobs.regress.models import Regression
from policyfuzz_services.jobs.repair.models import Repair
from policyfuzz_services.jobs.repair.report import repair_lines
from policyfuzz_services.jobs.replay.models import Replay
from policyfuzz_services.jobs.replay.report import replay_lines
from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.jobs.report.report import report_lines
from policyfuzz_services.jobs.signoff.models import Signoff
from policyfuzz_services.jobs.signoff.report import format_signoff
from policyfuzz_services.jobs.study.models import Study
from policyfuzz_services.jobs.study.report import study_lines
from policyfuzz_services.jobs.triage.models import ExampleReplay, Triage
from policyfuzz_services.jobs.triage.report import example_replay_lines, triage_lines


def text_of(result: Model) -> str:
    kinds = {
        Regression: regress_text.format_regression,
        Estimate: format_estimate,
        Envelope: format_envelope,
        Ranking: format_ranking,
        Signoff: format_signoff,
        Replay: replay_lines,
        Triage: triage_lines,
        ExampleReplay: example_replay_lines,
        Report: report_lines,
        Study: study_lines,
        Repair: repair_lines,
        Evaluations: monitor_lines,
    }
    return "\n".join(kinds[type(result)](result))

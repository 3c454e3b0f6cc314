"""The jobs that train and score a safety monitor. See docs/monitor.md."""

from typing import Any

from policyfuzz_services.domain.exit_status import GateFlags
from policyfuzz_services.jobs.declaration import Job, SpecT
from policyfuzz_services.jobs.monitor.models import (
    Evaluation,
    Evaluations,
    MonitorEvaluationSpec,
    MonitorTrainingSpec,
)


class _MonitorJob(Job[SpecT, Evaluations]):
    """A job whose answer is a list with one evaluation for each monitor."""

    result = Evaluations
    text = "report:monitor_lines"
    is_resumable = True
    command_group_help = "Train and evaluate monitors that warn of a crash."

    def document(self, result: Evaluations, flags: GateFlags) -> list[dict[str, Any]]:
        """Returns the monitors' evaluations as a list, for `--json`."""
        return [evaluation.model_dump(mode="json") for evaluation in result.evaluations]

    def return_value(self, result: Evaluations) -> list[Evaluation]:
        """Returns the monitors' evaluations as a list, for the Python function."""
        return list(result.evaluations)


class MonitorTrainingJob(_MonitorJob[MonitorTrainingSpec]):
    """Train a monitor on a campaign or a study, and score it on held-out episodes."""

    name = "train_monitor"
    command = "monitor train"
    spec = MonitorTrainingSpec
    work = "job:train_monitor"
    section = "report:monitor_section"


class MonitorEvaluationJob(_MonitorJob[MonitorEvaluationSpec]):
    """Score monitors, by default those in DIR, on episodes that they have never seen."""

    name = "evaluate_monitor"
    command = "monitor evaluate"
    spec = MonitorEvaluationSpec
    work = "job:evaluate_monitor"

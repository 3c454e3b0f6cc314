from policyfuzz.cli import progress
from tests.support.waiting import until


def test_a_log_names_a_long_stage_that_reports_only_at_its_start(monkeypatch):
    lines = []
    monkeypatch.setattr(progress, "say", lines.append)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    with progress.progress_bar() as show:
        show("measuring", 0)
        until(lambda: lines)
        show("training", 0.5)
        until(lambda: len(lines) > 1)
    assert lines == ["  0%  measuring", " 50%  training"]


def test_a_short_command_logs_nothing(capsys):
    with progress.progress_bar() as show:
        show("measuring", 0)
    assert not capsys.readouterr().err

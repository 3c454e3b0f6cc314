"""TODO."""

from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.jobs.replay.models import Replay
from policyfuzz_services.jobs.replay.notices import REPLAY_DIFFERS
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import written_file_lines

_SHOWN = 10


def replay_lines(done: Replay) -> list[str]:
    lines = [f"{done.identical:,} of {done.replayed:,} identical; {done.crashed:,} crashed."]
    if not done.replayed:
        lines = ["The campaign holds no crash to replay."]
    if done.replayed and not done.repeatable:
        lines = [
            f"{done.recurred:,} of {done.stored_crashes:,} crashes recurred; {done.identical:,} of "
            f"{done.replayed:,} episodes were identical, which this simulator does not promise."
        ]
    elif done.differing:
        more = ", ..." if len(done.differing) > _SHOWN else ""
        lines += [
            f"Different: {', '.join(map(str, done.differing[:_SHOWN]))}{more}. Under their "
            f"recorded actions {done.crashed_with_recorded_actions:,} of these crash.",
            "Another kind of CPU, other library versions or a changed environment can cause this.",
        ]
    for test, margins in done.broken.items():
        each = ", ".join(f"{name} (margin {margin:.3g})" for name, margin in margins.items())
        lines.append(f"Test {test} breaks {each}.")
    for test, count in done.crashes_in_reruns.items():
        lines.append(f"Test {test} crashes in {count} of {done.reruns} reruns.")
    return [
        *lines,
        *written_file_lines(done.video),
        *written_file_lines(done.plot),
        *notice_text.lines(done.notices),
    ]


def recording_notices(done: Replay) -> list[Notice]:
    """Returns what limits the video and the plot of one test."""
    return [REPLAY_DIFFERS(), *done.notices] if done.differing else done.notices

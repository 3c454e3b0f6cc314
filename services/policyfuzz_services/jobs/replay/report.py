"""A replay as text for a terminal."""

from policyfuzz_services.domain.failures import ending_verb
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.jobs.replay.models import Replay
from policyfuzz_services.jobs.replay.notices import REPLAY_DIFFERS
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import join_words, written_file_lines

_MOST_LISTED = 10


def replay_lines(replay: Replay) -> list[str]:
    """Returns a replay as lines for a terminal: what repeated, what broke, and the files."""
    lines = _repetition_lines(replay)
    for test, endings in replay.ended.items():
        lines.append(f"Test {test} {join_words(list(map(ending_verb, endings)))}.")
    for test, margins in replay.broken.items():
        broken = ", ".join(f"{name} (margin {margin:.3g})" for name, margin in margins.items())
        lines.append(f"Test {test} breaks {broken}.")
    for test, count in replay.crashes_in_reruns.items():
        lines.append(f"Test {test} crashes in {count} of {replay.reruns} reruns.")
    return (
        lines
        + written_file_lines(replay.video, replay.plot)
        + notice_text.format_notices(replay.notices)
    )


def recording_notices(replay: Replay) -> list[Notice]:
    """Returns the notices that go with the video and the plot of one replayed test."""
    return [REPLAY_DIFFERS(), *replay.notices] if replay.differing else replay.notices


def _repetition_lines(replay: Replay) -> list[str]:
    """Returns how many of the tests came out as stored, and which did not."""
    if not replay.replayed:
        return ["The campaign holds no crash to replay."]
    identical = f"{replay.identical:,} of {replay.replayed:,}"
    if not replay.repeatable:
        return [
            f"{replay.recurred:,} of {replay.stored_crashes:,} crashes recurred; {identical} "
            "episodes were identical, which this simulator does not promise."
        ]
    lines = [f"{identical} identical; {replay.crashed:,} crashed."]
    if replay.differing:
        more = ", ..." if len(replay.differing) > _MOST_LISTED else ""
        lines += [
            f"Different: {', '.join(map(str, replay.differing[:_MOST_LISTED]))}{more}. Under their "
            f"recorded actions {replay.crashed_with_recorded_actions:,} of these crash.",
            "Another kind of CPU, other library versions or a changed environment can cause this.",
        ]
    return lines

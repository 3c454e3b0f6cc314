"""Whole campaigns on sim2sim scripts and on the adapters derived from them, beside each script."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import policyfuzz
from benchmarks.measuring import Sheet, campaign
from tests.scripts.catalogue import FOLDER, STYLES, Style

_CALLS = 500
# The files are as init writes them, but the slower campaign is shorter.
_SCRIPT_TESTS, _DERIVED_TESTS = "--tests=256", "--tests=1000"


def measure(sheet: Sheet) -> None:
    if not (data := os.environ.get("POLICYFUZZ_TEST_DATA")):
        print("  skipped, since POLICYFUZZ_TEST_DATA is not set")
        return
    style, robots = STYLES["legged_gym"], Path(data, "robots").resolve()
    with tempfile.TemporaryDirectory() as scratch, _alone(style, robots) as alone:
        kept, derived = Path(scratch, "script.yaml"), Path(scratch, "derived.yaml")
        _init(style, robots, kept, "script")
        sheet.below("init, with the proof", _init(style, robots, derived, "declared"), "s", 60)

        for label, file, tests, bound in (
            ("the script's campaign", kept, _SCRIPT_TESTS, 1.5),
            ("the derived adapter's campaign", derived, _DERIVED_TESTS, 5),
        ):
            run = campaign(file, tests, "--trust-code", baselines=[alone])
            sheet.figure("the script alone, without viewer and sleeps", run.baselines[0], "steps/s")
            sheet.figure(label, run.action_rate, "steps/s")
            sheet.at_least(
                "  over the script alone", run.action_rate / run.baselines[0], "times", bound
            )


@contextmanager
def _alone(style: Style, robots: Path) -> Iterator[Callable[[], float]]:
    """Yields a function that gives the script's own steps per second, without its start."""
    program = [sys.executable, FOLDER.parent / "alone.py", "--timed", str(_CALLS), style.file]
    pipe = subprocess.PIPE
    with subprocess.Popen([*program, *style.args(robots)], stdin=pipe, stdout=pipe) as process:

        def rate() -> float:
            assert process.stdin and process.stdout
            process.stdin.write(b"\n")
            process.stdin.flush()
            return _CALLS / float(process.stdout.readline())

        rate()
        yield rate


def _init(style: Style, robots: Path, out: Path, adapter: str) -> float:
    """Writes a campaign file with this kind of adapter, and returns the seconds that it took."""
    started = time.perf_counter()
    result = policyfuzz.init(
        style.file,
        out,
        args=style.args(robots),
        keep_script=adapter == "script",
        trust_code=True,
    )
    if result.adapter != adapter:
        raise SystemExit(f"No adapter was derived from {style.file}.")
    return time.perf_counter() - started

"""Whole campaigns on sim2sim scripts and on the adapters derived from them, beside each script."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import yaml

import policyfuzz
from benchmarks.measuring import WORKERS, Sheet, campaign
from tests.scripts.catalogue import FOLDER, STYLES, Style

_CALLS = 300
# The least budgets with full batches. The slower campaigns with the suite get a third of them.
_TESTS = {"script": 384, "declared": 2304}
_LEAST_RATIOS = {"script": 1.5, "declared": 5}
# The suite makes the physics itself dearer, so the required ratios are those under a kick,
# friction, a load and a delay, which leave the script's own work as it is.
_DISTURBANCES = {
    "shove": {
        "kind": "kick",
        "velocity_x": {"range": [-0.4, 0.4]},
        "velocity_y": {"range": [-0.4, 0.4]},
        "at": {"range": ["1s", "4s"]},
    },
    "floor": {"kind": "friction", "value": {"range": [0.4, 1.2]}},
    "load": {"kind": "mass", "scale": {"range": [0.9, 1.2]}},
    "lag": {"kind": "action_delay", "by": {"range": ["0ms", "20ms"]}},
}


def measure(sheet: Sheet) -> None:
    if not (data := os.environ.get("POLICYFUZZ_TEST_DATA")):
        print("  skipped, since POLICYFUZZ_TEST_DATA is not set")
        return
    style, robots = STYLES["legged_gym"], Path(data, "robots").resolve()
    with tempfile.TemporaryDirectory() as scratch, _copies(style, robots) as copies:
        alone = partial(_steps_per_second, copies[:1])
        ratios = [_steps_per_second(copies) / alone() for _ in range(9)]
        sheet.figure("two copies of the script, over one alone", statistics.median(ratios), "times")
        for adapter, tests in _TESTS.items():
            file = Path(scratch, f"{adapter}.yaml")
            seconds = _init(style, robots, file, adapter)
            if adapter == "declared":
                sheet.below("init, with the proof", seconds, "s", 60)

            run = campaign(
                _without_suite(file), f"--tests={tests}", "--trust-code", baselines=[alone]
            )
            sheet.figure("the script alone, without viewer and sleeps", run.baselines[0], "steps/s")
            sheet.figure(f"a campaign with the adapter {adapter}", run.action_rate, "steps/s")
            ratio = run.action_rate / run.baselines[0]
            sheet.at_least("  over the script alone", ratio, "times", _LEAST_RATIOS[adapter])

            run = campaign(file, f"--tests={tests // 3}", "--trust-code", baselines=[alone])
            sheet.figure("  with the suite hardware", run.action_rate / run.baselines[0], "times")


@contextmanager
def _copies(style: Style, robots: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Yields a warmed-up process of the script alone for each core."""
    program = [sys.executable, FOLDER.parent / "alone.py", "--timed", str(_CALLS), style.file]
    pipe = subprocess.PIPE
    with ExitStack() as stack:
        copies = [
            stack.enter_context(
                subprocess.Popen([*program, *style.args(robots)], stdin=pipe, stdout=pipe)
            )
            for _ in range(WORKERS)
        ]
        _steps_per_second(copies)
        yield copies


def _steps_per_second(copies: list[subprocess.Popen[bytes]]) -> float:
    """Runs these copies of the script at once, and returns their joint rate without their start."""
    for process in copies:
        process.stdin.write(b"\n")
        process.stdin.flush()
    return sum(_CALLS / float(process.stdout.readline()) for process in copies)


def _without_suite(file: Path) -> Path:
    """Writes a copy of a campaign file with four disturbances in place of its suite."""
    keys, copy = yaml.safe_load(file.read_text()), file.with_stem(f"{file.stem}-four")
    del keys["env"]["suite"]
    keys["env"]["disturbances"] = _DISTURBANCES
    copy.write_text(yaml.safe_dump(keys, sort_keys=False))
    return copy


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

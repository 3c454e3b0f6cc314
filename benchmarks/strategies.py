"""Each strategy's tests per second beside those of `random`, with default settings."""

from benchmarks.measuring import Sheet, campaign, walker_options

_LEARNING = ("mdpfuzz-gmm", "curefuzz", "gmodel", "seqdivfuzz")
_MOUNTAIN_CAR_PERCENT = {"mdpfuzz": 60, "qdfuzz": 60, **dict.fromkeys(_LEARNING, 10)}
_WALKER_PERCENT = dict.fromkeys(_MOUNTAIN_CAR_PERCENT, 70)


def measure(sheet: Sheet) -> None:
    _compare(sheet, "MountainCar", ["--env=mountain-car", "--tests=50000"], _MOUNTAIN_CAR_PERCENT)
    _compare(sheet, "walker", [*walker_options(), "--tests=3000"], _WALKER_PERCENT)


def _compare(sheet: Sheet, label: str, options: list[str], least: dict[str, int]) -> None:
    baseline = campaign(*options, "--strategy=random").rate
    sheet.figure(f"{label}, random", baseline, "tests/s")
    for strategy, percent in least.items():
        run = campaign(*options, f"--strategy={strategy}")
        sheet.figure(f"{label}, {strategy}", run.rate, "tests/s")
        sheet.at_least("  past its initial phase", 100 * run.past_initial_phase, "%", 50)
        sheet.at_least("  of random's rate", 100 * run.rate / baseline, "%", percent)
        if stopped := run.summary["stopped"]:
            sheet.figure("  stopped early", 100 * stopped / run.summary["tests"], "%")

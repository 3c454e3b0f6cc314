"""Each strategy's tests per second beside those of `random`, with default settings."""

from statistics import fmean

from benchmarks.measuring import Sheet, campaign, walker_options

_LEARNING = ("mdpfuzz-gmm", "curefuzz", "gmodel", "seqdivfuzz")
_MOUNTAIN_CAR_PERCENT = {"mdpfuzz": 60, "qdfuzz": 60, **dict.fromkeys(_LEARNING, 10)}
_WALKER_PERCENT = dict.fromkeys(_MOUNTAIN_CAR_PERCENT, 70)


def measure(sheet: Sheet) -> None:
    compare_rates(
        sheet, "MountainCar", ["--env=mountain-car", "--tests=50000"], _MOUNTAIN_CAR_PERCENT
    )
    compare_rates(sheet, "walker", [*walker_options(), "--tests=3000"], _WALKER_PERCENT)


def compare_rates(sheet: Sheet, label: str, options: list[str], least: dict[str, int]) -> None:
    """Prints each strategy's tests per second, and requires the percentage `least` of random's."""

    def random_rate() -> float:
        rate = campaign(*options, "--strategy=random").rate
        sheet.figure(f"{label}, random", rate, "tests/s")
        return rate

    # A machine's speed drifts over minutes, so `random` runs on both sides of each strategy.
    before = random_rate()
    for strategy, percent in least.items():
        run = campaign(*options, f"--strategy={strategy}")
        sheet.figure(f"{label}, {strategy}", run.rate, "tests/s")
        sheet.at_least("  past its initial phase", 100 * run.past_initial_phase, "%", 50)
        if stopped := run.summary["stopped"]:
            sheet.figure("  stopped early", 100 * stopped / run.summary["tests"], "%")
        after = random_rate()
        share = run.rate / fmean([before, after])
        sheet.at_least(f"  {strategy}, of random's rate", 100 * share, "%", percent)
        before = after

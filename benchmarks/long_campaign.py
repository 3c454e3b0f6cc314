"""Whether mdpfuzz keeps its pace, and within what memory, as its pool and its seen set grow."""

from benchmarks.measuring import Sheet, campaign


def measure(sheet: Sheet) -> None:
    options = ("--env=mountain-car", "--strategy=mdpfuzz")
    short, long = campaign(*options, "--tests=200000"), campaign(*options, "--tests=2000000")
    sheet.figure("200,000 tests", short.rate, "tests/s")
    sheet.figure("2,000,000 tests", long.rate, "tests/s")
    sheet.at_least("  of the shorter campaign's rate", 100 * long.rate / short.rate, "%", 80)
    sheet.below("  the largest process", max(map(max, long.megabytes)), "MB", 1_500)

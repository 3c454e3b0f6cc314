"""Whether a worker's memory stays flat while it makes and drops 20,000 Box2D worlds."""

import numpy as np

from benchmarks.measuring import WORKERS, Sheet, campaign, walker_options


def measure(sheet: Sheet) -> None:
    run = campaign(*walker_options(), "--strategy=random", "--tests=20000")
    samples = np.array([sample for sample in run.megabytes if len(sample) == 1 + WORKERS])
    # The first fifth includes the start-up.
    early, late = (np.median(fifth, axis=0) for fifth in np.array_split(samples, 5)[1::3])
    sheet.figure("random, 20,000 tests", run.rate, "tests/s")
    for name, before, after in zip(
        ("main process", "worker 1", "worker 2"), early, late, strict=True
    ):
        sheet.figure(f"{name}, second fifth", before, "MB")
        sheet.below("  growth by the last fifth", 100 * (after / before - 1), "%", 5)

"""Whether a worker's memory stays flat over 20,000 episodes of the walker."""

import numpy as np

from benchmarks.measuring import WORKERS, Sheet, campaign, walker_options


def measure(sheet: Sheet) -> None:
    run = campaign(*walker_options(), "--strategy=random", "--tests=20000")
    # The workers are the largest children; the others only watch over them.
    samples = np.array(
        [[main, *sorted(rest)[-WORKERS:]] for main, *rest in run.megabytes if len(rest) >= WORKERS]
    )
    # The first fifth includes the start-up.
    early, late = (np.median(fifth, axis=0) for fifth in np.array_split(samples, 5)[1::3])
    sheet.figure("random, 20,000 tests", run.rate, "tests/s")
    for name, before, after in zip(
        ("main process", "smaller worker", "larger worker"), early, late, strict=True
    ):
        sheet.figure(f"{name}, second fifth", before, "MB")
        sheet.below("  growth by the last fifth", 100 * (after / before - 1), "%", 5)

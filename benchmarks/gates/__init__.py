"""How often each gate passes wrongly, on problems whose answers are known."""

from benchmarks.gates import envelope, estimate, regress, screening
from benchmarks.measuring import Sheet


def measure(sheet: Sheet) -> None:
    for gate in (estimate, envelope, screening, regress):
        print(f" {gate.__name__.rpartition('.')[2]}", flush=True)
        gate.measure(sheet)
